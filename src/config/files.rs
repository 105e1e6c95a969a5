//! Reading a file that the settings name, noticing that it has changed, and the syntax that such files share.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A file's inode, size and time of change, if it is there.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    pub fn of(path: impl AsRef<Path>) -> Self {
        Self(std::fs::metadata(path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())))
    }
}

/// An error reads on from the file's name.
pub fn read_text(path: &Path) -> Result<String, String> {
    let file = std::fs::File::open(path).map(|file| std::io::Read::take(file, MAX_FILE_BYTES + 1));
    let text = file.and_then(std::io::read_to_string).map_err(|cause| format!("cannot be read: {cause}"))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Lines may end with LF, CRLF or CR.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r')))
}

/// What stands between quotes at the start, where a doubled quote is one, and the rest.
pub fn quoted(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut inside, mut rest) = (String::new(), text.strip_prefix(quote)?);
    loop {
        let (part, after) = rest.split_once(quote)?;
        inside += part;
        let Some(after) = after.strip_prefix(quote) else { return Some((inside, after)) };
        inside.push(quote);
        rest = after;
    }
}
