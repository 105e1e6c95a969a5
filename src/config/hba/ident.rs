//! `pg_ident.conf`: which database users a Unix user or a certificate's name may log in as.

use std::path::Path;

use super::names::Name;
use super::records::{Files, Record, parse_each};

const CAPTURE: &str = r"\1";

#[derive(Debug, Default)]
pub struct Maps(Vec<Mapping>);

#[derive(Debug)]
struct Mapping {
    map: String,
    /// Exact, or a pattern.
    identity: Name,
    user: Name,
}

impl Maps {
    pub fn parse(path: &Path, files: &impl Files) -> Result<Self, String> {
        parse_each(path, files, Mapping::parse).map(Self)
    }

    pub fn contains(&self, map: &str) -> bool {
        self.0.iter().any(|mapping| mapping.map == map)
    }

    /// With no map, the names must be the same.
    pub fn allows(&self, map: Option<&str>, identity: &str, user: &str) -> bool {
        let Some(map) = map else { return identity == user };
        self.0.iter().any(|mapping| mapping.map == map && mapping.allows(identity, user))
    }
}

impl Mapping {
    fn parse(record: &mut Record) -> Result<Self, String> {
        let (map, identity) = (record.single("map name")?.text, record.single("system user")?);
        let user = Name::user(&record.single("database user")?)?;
        if record.fields.next().is_some() {
            return Err("there is more after the database user".into());
        }
        let identity = match (identity.regex().transpose()?, &user) {
            (Some(regex), Name::Exact(user)) if user.contains(CAPTURE) && regex.captures_len() < 2 => {
                return Err(format!("{identity} has no group in parentheses for {CAPTURE} to stand for"));
            }
            (Some(regex), _) => Name::Pattern(regex),
            (None, _) => Name::Exact(identity.text),
        };
        Ok(Self { map, identity, user })
    }

    fn allows(&self, identity: &str, user: &str) -> bool {
        match (&self.identity, &self.user) {
            (Name::Pattern(regex), Name::Exact(template)) if template.contains(CAPTURE) => {
                let captured = regex.captures(identity).and_then(|groups| groups.get(1));
                captured.is_some_and(|captured| template.replacen(CAPTURE, captured.as_str(), 1) == user)
            }
            _ => self.identity.matches(identity, user) && self.user.matches(user, user),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Maps, String> {
        Maps::parse(Path::new("ident"), &[("ident", text)])
    }

    #[test]
    fn a_map_takes_names_patterns_and_captures() {
        let maps = parse("m ann app\nm /^(.*)@example\\.com$ \\1\nm root all\nm bob /^ro_\nother eve app").unwrap();
        let allows = |identity, user| maps.allows(Some("m"), identity, user);
        assert!(
            allows("ann", "app") && allows("kim@example.com", "kim") && allows("root", "x") && allows("bob", "ro_1")
        );
        assert!(!allows("ann", "ann") && !allows("eve", "app") && !allows("bob", "rw_1"));
        assert!(!allows("all@example.com", "app"), "what is captured is never a keyword");
        assert!(maps.allows(None, "ann", "ann") && !maps.allows(None, "ann", "app"));
    }

    #[test]
    fn a_line_that_cannot_be_honoured_is_refused() {
        for (line, cause) in [("m a +staff", "role membership"), ("m /a \\1", "no group"), ("m a b c", "there is more")]
        {
            let error = parse(line).unwrap_err();
            assert!(error.starts_with("ident, line 1: ") && error.contains(cause), "{error}");
        }
    }
}
