//! The syntax that `pg_hba.conf` and `pg_ident.conf` share: comments, quotes, lists, continued lines, `@files` and
//! includes.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use regex_lite::{Regex, RegexBuilder};

use crate::config::files::{numbered_lines, read_text};

/// PostgreSQL's own limit, which also ends a cycle.
const MAX_DEPTH: usize = 10;
/// Files that each name the next many times would otherwise multiply without end.
const MAX_READS: usize = 10_000;
const MAX_BYTES: usize = 32 << 20;

/// Where the text comes from, so that parsing needs no disk.
pub trait Files {
    fn read(&self, path: &Path) -> Result<String, String>;
    fn exists(&self, path: &Path) -> bool;
    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>, String>;
}

pub struct Disk;

impl Files for Disk {
    fn read(&self, path: &Path) -> Result<String, String> {
        read_text(path)
    }

    /// A file that we may not look at is there, and reading it will say so.
    fn exists(&self, path: &Path) -> bool {
        path.try_exists().unwrap_or(true)
    }

    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>, String> {
        let paths = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        paths.map_err(|cause| format!("cannot be read: {cause}"))
    }
}

/// Names and texts.
impl<const N: usize> Files for [(&str, &str); N] {
    fn read(&self, path: &Path) -> Result<String, String> {
        self.iter().find(|file| path == file.0).map(|file| file.1.into()).ok_or("is not there".into())
    }

    fn exists(&self, path: &Path) -> bool {
        self.read(path).is_ok()
    }

    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>, String> {
        Ok(self.iter().map(|file| PathBuf::from(file.0)).filter(|path| path.parent() == Some(folder)).collect())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub text: String,
    /// It starts with a quote, so it is no keyword.
    is_quoted: bool,
}

impl Token {
    /// The text, if it could be a keyword.
    pub fn bare(&self) -> Option<&str> {
        (!self.is_quoted).then_some(&self.text)
    }

    /// `Some` if it starts with a slash.
    pub fn regex(&self) -> Option<Result<Regex, String>> {
        let pattern = self.text.strip_prefix('/')?;
        let regex = RegexBuilder::new(pattern).dot_matches_new_line(true).build().map_err(|cause| cause.to_string());
        // To PostgreSQL these two are a backspace and a backslash.
        let differs = pattern.replace(r"\\", "").to_lowercase().contains(r"\b");
        let regex = if differs { Err(r"\b and \B are not supported".into()) } else { regex };
        Some(regex.map_err(|cause| format!("the regular expression {self} cannot be used: {cause}")))
    }
}

impl Display for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "`{}`", self.text.escape_debug())
    }
}

/// Values with commas between them.
pub type Field = Vec<Token>;

pub struct Record {
    /// The file and the line.
    pub place: String,
    pub fields: std::vec::IntoIter<Field>,
}

impl Record {
    pub fn list(&mut self, what: &str) -> Result<Field, String> {
        self.fields.next().ok_or(format!("the line ends before its {what}"))
    }

    pub fn single(&mut self, what: &str) -> Result<Token, String> {
        let [token] = self.list(what)?.try_into().map_err(|_| format!("there can only be one {what}"))?;
        Ok(token)
    }
}

/// Reads a file and all that it includes, giving each record's place to any error.
pub fn parse_each<T>(
    path: &Path,
    files: &impl Files,
    parse: impl Fn(&mut Record) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let records = Reader { files, reads: 0, bytes: 0 }.records(path, 0)?;
    let parse = |mut record| parse(&mut record).map_err(|cause| format!("{}: {cause}", record.place));
    records.into_iter().map(parse).collect()
}

struct Reader<'a, F> {
    files: &'a F,
    reads: usize,
    bytes: usize,
}

impl<F: Files> Reader<'_, F> {
    fn records(&mut self, path: &Path, depth: usize) -> Result<Vec<Record>, String> {
        let mut records = Vec::new();
        for (number, line) in joined_lines(&self.text(path, depth)?) {
            let place = format!("{}, line {number}", path.display());
            let read = self.line(&line, &place, path.parent().unwrap_or(path), depth + 1);
            records.extend(read.map_err(|cause| format!("{place}: {cause}"))?);
        }
        Ok(records)
    }

    fn line(&mut self, line: &str, place: &str, folder: &Path, depth: usize) -> Result<Vec<Record>, String> {
        let mut fields = Vec::new();
        for field in split(line)? {
            fields.push(self.expand(field, folder, depth)?);
        }
        let paths = match &fields[..] {
            [] => Vec::new(),
            [directive, name] if directive.len() == 1 && name.len() == 1 => {
                self.included(&directive[0].text, folder.join(&name[0].text))?
            }
            _ => return Ok(vec![Record { place: place.into(), fields: fields.into_iter() }]),
        };
        let mut records = Vec::new();
        for path in paths {
            records.extend(self.records(&path, depth)?);
        }
        Ok(records)
    }

    fn included(&self, directive: &str, path: PathBuf) -> Result<Vec<PathBuf>, String> {
        match &*directive.to_ascii_lowercase() {
            "include_if_exists" if !self.files.exists(&path) => Ok(Vec::new()),
            "include" | "include_if_exists" => Ok(vec![path]),
            "include_dir" => {
                let mut paths = self.files.list(&path).map_err(|cause| format!("{} {cause}", path.display()))?;
                let is_wanted = |name: &[u8]| name.ends_with(b".conf") && !name.starts_with(b".");
                paths.retain(|path| path.file_name().is_some_and(|name| is_wanted(name.as_encoded_bytes())));
                paths.sort();
                Ok(paths)
            }
            _ => Err("the line ends after two fields".into()),
        }
    }

    /// Puts the names in a file in the place of each `@file`.
    fn expand(&mut self, field: Field, folder: &Path, depth: usize) -> Result<Field, String> {
        let mut expanded = Vec::new();
        for token in field {
            let Some(name) = token.bare().and_then(|text| text.strip_prefix('@')).filter(|name| !name.is_empty())
            else {
                expanded.push(token);
                continue;
            };
            let path = folder.join(name);
            for (number, line) in joined_lines(&self.text(&path, depth)?) {
                let names = split(&line)
                    .and_then(|fields| self.expand(fields.concat(), path.parent().unwrap_or(&path), depth + 1));
                expanded.extend(names.map_err(|cause| format!("{}, line {number}: {cause}", path.display()))?);
            }
        }
        Ok(expanded)
    }

    fn text(&mut self, path: &Path, depth: usize) -> Result<String, String> {
        let text = self.files.read(path).map_err(|cause| format!("{} {cause}", path.display()))?;
        (self.reads, self.bytes) = (self.reads + 1, self.bytes + text.len());
        if depth > MAX_DEPTH || self.reads > MAX_READS || self.bytes > MAX_BYTES {
            return Err(format!("{} is included too deeply or too often", path.display()));
        }
        Ok(text)
    }
}

/// Each line with the number at which it starts. A backslash at the end continues it, even in a comment.
fn joined_lines(text: &str) -> Vec<(usize, String)> {
    let mut joined: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    for (number, line) in numbered_lines(text) {
        let start = line.strip_suffix('\\').unwrap_or(line);
        match joined.last_mut().filter(|_| continues) {
            Some((_, last)) => *last += start,
            None => joined.push((number, start.into())),
        }
        continues = start.len() < line.len();
    }
    joined
}

fn split(line: &str) -> Result<Vec<Field>, String> {
    let is_gap = |c: &char| matches!(c, ' ' | '\t' | ',');
    let mut chars = line.chars().peekable();
    let mut fields: Vec<Field> = Vec::new();
    let mut continues = false;
    loop {
        while chars.next_if(is_gap).is_some() {}
        let Some(&first) = chars.peek().filter(|&&c| c != '#') else { return Ok(fields) };
        let (mut token, mut is_inside) = (Token { text: String::new(), is_quoted: first == '"' }, false);
        while let Some(c) = chars.next_if(|c| is_inside || !(is_gap(c) || *c == '#')) {
            match c {
                '"' if is_inside && chars.next_if_eq(&'"').is_some() => token.text.push('"'),
                '"' => is_inside = !is_inside,
                // Taken into a name, one of these would keep a rule from ever matching.
                '\u{2018}'..='\u{201e}' | '\u{200b}' | '\u{feff}' if !is_inside => return Err(stray(c)),
                _ if !is_inside && (c.is_whitespace() || c.is_control()) => return Err(stray(c)),
                _ => token.text.push(c),
            }
        }
        if is_inside {
            return Err("a double quote is not closed".into());
        }
        match fields.last_mut().filter(|_| continues) {
            Some(field) => field.push(token),
            None => fields.push(vec![token]),
        }
        continues = chars.peek() == Some(&',');
    }
}

fn stray(c: char) -> String {
    format!("it has the character U+{:04X}: use plain spaces and plain double quotes", u32::from(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: impl Files) -> Result<Vec<String>, String> {
        let show = |field: Field| field.iter().map(|token| &*token.text).collect::<Vec<_>>().join("+");
        parse_each(Path::new("a"), &files, |record| Ok(record.fields.by_ref().map(show).collect::<Vec<_>>().join("|")))
    }

    #[test]
    fn quotes_lists_comments_and_continued_lines_read_as_in_postgresql() {
        let text = "# note \\\n still a note\nx a,b, c \"d e#\",\"f\"\"g\" \\\r\n  k=\"v,w\"# end\n\n";
        assert_eq!(read([("a", text)]).unwrap(), ["x|a+b+c|d e#+f\"g|k=v,w"]);
    }

    #[test]
    fn files_are_included_in_order_and_from_their_own_folder() {
        let files = [
            ("a", "include_dir d\ninclude_if_exists nothing\nx @d/names,z \"@d/names\""),
            ("d/2.conf", "two 2 2"),
            ("d/1.conf", "include more"),
            ("d/more", "one 1 1"),
            ("d/.hidden.conf", "no no no"),
            ("d/names", "p q # note\n@last"),
            ("d/last", "r"),
        ];
        assert_eq!(read(files).unwrap(), ["one|1|1", "two|2|2", "x|p+q+r+z|@d/names"]);
    }

    #[test]
    fn an_error_names_each_line_that_leads_to_it() {
        let error = read([("a", "\ninclude b"), ("b", "x \"y z")]).unwrap_err();
        assert_eq!(error, "a, line 2: b, line 1: a double quote is not closed");
        assert_eq!(read([("a", "x y @b")]).unwrap_err(), "a, line 1: b is not there");
        assert!(read([("a", "x\u{a0}y z")]).unwrap_err().contains("U+00A0"));
    }

    #[test]
    fn cycles_and_files_that_multiply_are_refused() {
        assert!(read([("a", "include a")]).unwrap_err().ends_with("too deeply or too often"));
        let many = |name: &str| format!("{name} ").repeat(200);
        let error = read([("a", "x y @b"), ("b", &many("@c")), ("c", &many("@d")), ("d", "z")]).unwrap_err();
        assert!(error.ends_with("too deeply or too often"));
    }
}
