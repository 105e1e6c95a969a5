//! The settings that a session starts with, from the parameters of a login.

use super::Settings;
use crate::protocol::{PgError, code};

/// These belong to one transaction, so at login they do nothing, and they cannot be reset.
pub const OF_ONE_TRANSACTION: [&str; 3] = ["transaction_isolation", "transaction_read_only", "transaction_deferrable"];
/// These act once, as a server process starts.
const OF_A_NEW_PROCESS: [&str; 3] = ["seed", "session_preload_libraries", "local_preload_libraries"];

impl Settings {
    /// `parameters` are in the order that they apply.
    pub fn at_login(parameters: &[(String, Vec<u8>)]) -> Result<Self, PgError> {
        let mut settings: Vec<(String, Vec<u8>)> = Vec::new();
        for (name, value) in parameters.iter().filter(|(name, _)| !OF_ONE_TRANSACTION.contains(&&**name)) {
            let value = match &**name {
                name if OF_A_NEW_PROCESS.contains(&name) && !value.is_empty() => {
                    let cause = format_args!("parameter \"{name}\" cannot be given at login to a shared backend");
                    return Err(PgError::fatal(code::NOT_SUPPORTED, cause).with_hint("Use ALTER ROLE to set it."));
                }
                "datestyle" => match settings.iter().rfind(|(earlier, _)| earlier == name) {
                    Some((_, earlier)) => date_style(earlier, value),
                    None => value.clone(),
                },
                // The server takes a name in any encoding at login, and escapes it, but not in a SET.
                "application_name" if str::from_utf8(value).is_err() => value.iter().flat_map(escaped).collect(),
                _ => value.clone(),
            };
            settings.push((name.clone(), value));
        }
        Ok(settings.into_iter().collect())
    }
}

fn escaped(byte: &u8) -> Vec<u8> {
    if byte.is_ascii() { vec![*byte] } else { byte.escape_ascii().collect() }
}

/// A DateStyle has a format and an order, and one that gives only one of them keeps the other.
fn date_style(earlier: &[u8], later: &[u8]) -> Vec<u8> {
    let parts = |value: &[u8]| -> (Vec<String>, Vec<String>) {
        let value = String::from_utf8_lossy(value).to_lowercase();
        let words = value.split(',').map(|word| word.trim().trim_matches('"').to_string());
        let is_format =
            |word: &String| ["iso", "sql", "postgres", "german"].iter().any(|known| word.starts_with(known));
        let (format, mut order): (Vec<_>, Vec<_>) =
            words.filter(|word| !word.is_empty() && word != "default").partition(is_format);
        if order.is_empty() && format == ["german"] {
            order.push("dmy".into());
        }
        (format, order)
    };
    let ((old_format, old_order), (format, order)) = (parts(earlier), parts(later));
    let words = [if format.is_empty() { old_format } else { format }, if order.is_empty() { old_order } else { order }];
    Some(words.concat().join(", ").into_bytes()).filter(|merged| !merged.is_empty()).unwrap_or(later.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_date_style_keeps_the_part_that_it_leaves_out() {
        let cases = [
            ("ISO,DMY", "ISO", "iso, dmy"),
            ("German", "ISO", "iso, dmy"),
            ("SQL, MDY", "euro", "sql, euro"),
            ("SQL, MDY", "German", "german, dmy"),
            ("German", "default, ISO", "iso, dmy"),
        ];
        for (earlier, later, merged) in cases {
            assert_eq!(date_style(earlier.as_bytes(), later.as_bytes()), merged.as_bytes());
        }
    }
}
