//! The syntax of a `pgbouncer.ini` and of the connection strings in it. Errors quote no value: it may be a password.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::config::error::unknown;
use crate::config::files::{numbered_lines, quoted, read_text};

const MAX_NESTING: usize = 10;
const MAX_FILES: usize = 10_000;
const OWN_LINE: &str = "a comment needs a line of its own";
const SECTIONS: [&str; 4] = ["pgbouncer", "databases", "users", "peers"];

#[derive(Clone, Debug)]
pub struct Line {
    pub value: String,
    /// Such as `line 3`, with the file if it is an included one.
    pub place: String,
}

/// As in PgBouncer, the last of a repeated key counts.
pub type Keys = BTreeMap<String, Line>;

#[derive(Default)]
pub struct Ini {
    /// In the order of `SECTIONS`.
    pub sections: [Keys; 4],
    /// It carries into an included file, and back out of it.
    current: Option<usize>,
    files_read: usize,
}

pub fn is_ini(path: &Path, text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ini"))
        || first.is_some_and(|line| line.starts_with(['[', ';']) || line.starts_with("%include"))
}

/// PgBouncer starts a relative path from the working folder. Ours start from the file's, so that counts next.
pub fn locate(path: &str, folder: &Path) -> PathBuf {
    let as_pgbouncer = std::path::absolute(path).unwrap_or(path.into());
    let beside = folder.join(path);
    if !as_pgbouncer.exists() && beside.exists() { beside } else { as_pgbouncer }
}

impl Ini {
    pub fn read(text: &str, folder: &Path) -> Result<Self, String> {
        let mut ini = Self::default();
        ini.add(text, "", folder, 0)?;
        Ok(ini)
    }

    fn add(&mut self, text: &str, of_file: &str, folder: &Path, depth: usize) -> Result<(), String> {
        for (number, line) in numbered_lines(text) {
            let (line, place) = (line.trim(), format!("line {number}{of_file}"));
            let at_place = |cause| format!("{place}: {cause}");
            if let Some(name) = line.strip_prefix("%include").filter(|rest| rest.starts_with([' ', '\t'])) {
                self.files_read += 1;
                if depth == MAX_NESTING || self.files_read > MAX_FILES {
                    return Err(at_place("there are too many includes: does a file include itself?".into()));
                }
                let path = locate(name.trim(), folder);
                let text = read_text(&path).map_err(|cause| at_place(format!("{} {cause}", path.display())))?;
                self.add(&text, &format!(" of {}", path.display()), folder, depth + 1)?;
            } else {
                self.add_line(line, &place).map_err(at_place)?;
            }
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str, place: &str) -> Result<(), String> {
        if line.is_empty() || line.starts_with([';', '#']) {
            return Ok(());
        }
        if let Some(header) = line.strip_prefix('[') {
            let (name, rest) = header.split_once(']').ok_or("the section's name has no closing ]")?;
            let known = SECTIONS.iter().position(|section| section.eq_ignore_ascii_case(name.trim()));
            self.current = Some(known.ok_or_else(|| unknown("section", name, SECTIONS.into_iter()))?);
            return self.add_line(rest.trim(), place);
        }
        let is_bare = |c: char| c.is_alphanumeric() || "_.-*".contains(c);
        let (key, rest) = quoted(line, '\'').or(quoted(line, '"')).unwrap_or_else(|| {
            let (key, rest) = line.split_at(line.find(|c| !is_bare(c)).unwrap_or(line.len()));
            (key.into(), rest)
        });
        let value = rest.trim_start().strip_prefix('=').filter(|_| !key.is_empty());
        let value =
            value.ok_or("a line is `name = value`, a [section], an %include, or a comment that starts with ;")?;
        let section = self.current.ok_or("a setting must follow a section, such as [pgbouncer]")?;
        let key = if SECTIONS[section] == "pgbouncer" { key.to_lowercase() } else { key };
        let is_free_text = ["_query", "_message", "_options"].iter().any(|end| key.ends_with(end));
        if SECTIONS[section] == "pgbouncer" && !is_free_text && has_comment(value) {
            return Err(OWN_LINE.into());
        }
        self.sections[section].insert(key, Line { value: value.trim().into(), place: place.into() });
        Ok(())
    }
}

/// PgBouncer would take it for part of the value.
fn has_comment(value: &str) -> bool {
    value.split_whitespace().any(|word| word.starts_with([';', '#']))
}

impl Line {
    /// Reads `host=db port=5432 password='a b'`.
    pub fn pairs(&self) -> Result<Keys, String> {
        let malformed =
            || format!("{}: write key=value pairs, and put a value with spaces in single quotes", self.place);
        let (mut pairs, mut rest) = (Keys::new(), &*self.value);
        while !rest.is_empty() {
            if rest.starts_with([';', '#']) {
                return Err(format!("{}: {OWN_LINE}", self.place));
            }
            let (key, after) = rest.split_once('=').ok_or_else(malformed)?;
            let (key, after) = (key.trim(), after.trim_start());
            let (value, after) = if after.starts_with('\'') {
                quoted(after, '\'').ok_or_else(malformed)?
            } else {
                let (value, after) = after.split_once(char::is_whitespace).unwrap_or((after, ""));
                (value.into(), after)
            };
            if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(malformed());
            }
            pairs.insert(key.to_lowercase(), Self { value, place: self.place.clone() });
            rest = after.trim_start();
        }
        Ok(pairs)
    }
}
