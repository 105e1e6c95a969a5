//! Files of secrets: a `password_file`, and PgBouncer's `userlist.txt` with `"name" "password"` on each line.
//!
//! Errors never quote a line.

use std::collections::BTreeMap;
use std::path::Path;

use super::files::{numbered_lines, quoted, read_text};
use super::{Password, Value};

pub fn read_password(path: &Path) -> Result<Password, String> {
    let text = read_text(path).map_err(|cause| format!("{} {cause}", path.display()))?;
    Password::parse(text.trim_end_matches(['\r', '\n'])).map_err(|cause| format!("{}: {cause}", path.display()))
}

/// A user listed with an empty password has none, and so cannot log in with one. Of two lines for a user the last
/// holds, as in PgBouncer.
pub fn parse(text: &str) -> Result<BTreeMap<String, Option<Password>>, String> {
    let lines = numbered_lines(text).map(|(number, line)| (number, line.trim()));
    let entries = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with([';', '#']));
    entries.map(|(number, line)| entry(line).map_err(|cause| format!("line {number}: {cause}"))).collect()
}

fn entry(line: &str) -> Result<(String, Option<Password>), String> {
    let (name, rest) = quoted(line, '"').ok_or("the user's name must be in plain double quotes")?;
    let (password, rest) =
        quoted(rest.trim_start(), '"').ok_or("a password in plain double quotes must follow the name")?;
    // Further fields are allowed, and mean nothing.
    if !rest.is_empty() && !rest.starts_with(char::is_whitespace) {
        return Err("a double quote in a password must be written twice".into());
    }
    Ok((String::parse(&name)?, (!password.is_empty()).then(|| Password::parse(&password)).transpose()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_entry_is_read_under_any_line_ending() {
        let text = "; note\n\"a\" \"old\"\n\n \"b \"\"c\"\"\"\t\"\" \"extra\"\n\"a\" \"p\"\"w #;\" \n";
        let expected =
            BTreeMap::from([("a".into(), Some(Password::Plain("p\"w #;".into()))), ("b \"c\"".into(), None)]);
        for ending in ["\n", "\r\n", "\r"] {
            assert!(parse(&text.replace('\n', ending)).unwrap() == expected);
        }
    }

    #[test]
    fn the_example_has_each_kind_of_secret() {
        let secrets: Vec<_> = parse(include_str!("../../config/userlist.txt")).unwrap().into_values().collect();
        assert!(matches!(
            secrets[..],
            [Some(Password::Scram(_)), Some(Password::Plain(_)), Some(Password::Md5(_)), None]
        ));
    }

    #[test]
    fn a_broken_line_is_named_but_not_shown() {
        for line in
            ["a hunter2", "\"a\" hunter2", "\"a\" \"hunter2", "\"a\" \"x\"hunter2\"", "\"a\" \"SCRAM-SHA-256$hunter2\""]
        {
            let error = parse(&format!("\n{line}")).unwrap_err();
            assert!(error.starts_with("line 2: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
