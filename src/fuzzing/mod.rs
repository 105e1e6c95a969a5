//! What `fuzz/` runs: for each parser, a function that panics if any input breaks one of its properties.
//!
//! The ordinary tests run each on its files in `fuzz/seeds`, which include every finding.

mod text;
mod wire;

pub use text::{console, hba, ini, sql, userlist};
pub use wire::{from_client, from_server, proxy, scram, startup};

/// Cuts an input in `N`, at a byte that UTF-8 never has.
fn parts<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut parts = input.splitn(N, |&byte| byte == 0xff);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! seeds {
        ($($target:ident),*) => { [$((stringify!($target), $target as fn(&[u8]))),*] };
    }

    #[test]
    fn every_target_holds_on_its_seeds_and_on_every_start_of_them() {
        for (name, target) in seeds!(console, from_client, from_server, hba, ini, proxy, scram, sql, startup, userlist)
        {
            let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(name);
            for file in folder.read_dir().unwrap() {
                let seed = std::fs::read(file.unwrap().path()).unwrap();
                (0..=seed.len()).for_each(|len| target(&seed[..len]));
            }
        }
    }
}
