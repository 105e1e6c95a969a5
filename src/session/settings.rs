//! The settings that a session has changed from the server's defaults, and the SQL that moves a backend between two
//! such sets.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::sql::{Effects, parse_duration, quote};

/// In the order that they must be set. RESET ALL leaves them alone.
const IDENTITY: [&str; 2] = ["session_authorization", "role"];
/// A client with more than this is not moved between backends.
const MAX_NAMES: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
const APPLICATION_NAME: &str = "application_name";

/// Values are in the server's encoding. `None` is a custom setting that was set and then reset: it reads as '', where
/// one never set is an error.
type Entry = (Box<str>, Option<Box<[u8]>>);
type Entries = BTreeMap<Box<str>, Option<Box<[u8]>>>;

/// Immutable, and cheap to clone and to compare.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings(Arc<Inner>);

#[derive(Debug, PartialEq, Eq)]
struct Inner {
    hash: u64,
    entries: Box<[Entry]>,
    parse_context: Option<Arc<[u8]>>,
    statement_timeout: Option<Duration>,
    idle_session_timeout: Option<Duration>,
    /// The same without a plain `application_name`, if there is one.
    anonymous: Option<Settings>,
}

static HASHER: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);

impl Hash for Settings {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(Entries::new())
    }
}

impl FromIterator<(String, Vec<u8>)> for Settings {
    fn from_iter<I: IntoIterator<Item = (String, Vec<u8>)>>(pairs: I) -> Self {
        Self::new(pairs.into_iter().map(|(name, value)| (name.into(), Some(value.into()))).collect())
    }
}

impl Settings {
    fn new(entries: Entries) -> Self {
        let mut context = Vec::new();
        for (name, value) in &entries {
            if Effects::PARSING_SETTINGS.contains(&&**name) || IDENTITY.contains(&&**name) || &**name == "search_path" {
                context.extend([name.as_bytes(), b"=", value.as_deref().unwrap_or_default(), b"\0"].concat());
            }
        }
        let parse_context = (!context.is_empty()).then(|| context.into());
        let value = |name: &str| entries.get(name).and_then(Option::as_deref);
        let [statement_timeout, idle_session_timeout] = ["statement_timeout", "idle_session_timeout"].map(|name| {
            let text = String::from_utf8_lossy(value(name)?);
            let timeout = text.trim().parse().map(Duration::from_millis).ok().or_else(|| parse_duration(&text));
            timeout.filter(|timeout| !timeout.is_zero() && timeout.as_secs() < u32::MAX.into())
        });
        let anonymous = value(APPLICATION_NAME).filter(|name| is_plain_application_name(name)).map(|_| {
            let mut entries = entries.clone();
            entries.remove(APPLICATION_NAME);
            Self::new(entries)
        });
        Self(Arc::new(Inner {
            hash: HASHER.hash_one(&entries),
            entries: entries.into_iter().collect(),
            parse_context,
            statement_timeout,
            idle_session_timeout,
            anonymous,
        }))
    }

    fn edited(&self, edit: impl FnOnce(&mut Entries)) -> Self {
        let mut entries = self.0.entries.iter().cloned().collect();
        edit(&mut entries);
        Self::new(entries)
    }

    fn entry(&self, name: &str) -> Option<Option<&[u8]>> {
        let found = self.0.entries.binary_search_by(|entry| (*entry.0).cmp(name)).ok()?;
        Some(self.0.entries[found].1.as_deref())
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.entry(name).flatten()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entry(name).is_some()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.entries.iter().map(|entry| &*entry.0)
    }

    pub fn values(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.entries.iter().filter_map(|(name, value)| Some((&**name, value.as_deref()?)))
    }

    /// Equal for two sets under which any text parses to the same statement.
    pub fn parse_context(&self) -> &Option<Arc<[u8]>> {
        &self.0.parse_context
    }

    pub fn is_too_large(&self) -> bool {
        self.0.entries.len() > MAX_NAMES || self.values().map(|(_, value)| value.len()).sum::<usize>() > MAX_BYTES
    }

    pub fn has_identity(&self) -> bool {
        IDENTITY.iter().any(|name| self.contains(name))
    }

    pub fn application_name(&self) -> &[u8] {
        self.get(APPLICATION_NAME).unwrap_or_default()
    }

    /// These settings without `application_name`, if the server would take that name as it is.
    pub fn anonymous(&self) -> Self {
        self.0.anonymous.as_ref().unwrap_or(self).clone()
    }

    /// The settings that can matter to a pure read with these effects.
    pub fn as_seen_by(&self, effects: Effects) -> Self {
        if effects.contains(Effects::READS_SETTINGS) { self.clone() } else { self.anonymous() }
    }

    pub fn idle_session_timeout(&self) -> Option<Duration> {
        self.0.idle_session_timeout
    }

    pub fn statement_timeout(&self) -> Option<Duration> {
        self.0.statement_timeout
    }

    /// A value of `None` returns the setting to the server's default.
    pub fn with<'a>(&self, changes: impl IntoIterator<Item = (&'a str, Option<&'a [u8]>)>) -> Self {
        self.edited(|entries| {
            for (name, value) in changes {
                if value.is_some() || name.contains('.') {
                    entries.insert(name.into(), value.map(Into::into));
                } else {
                    entries.remove(name);
                }
            }
        })
    }

    /// The outcome of RESET ALL.
    pub fn reset_to(&self, startup: &Self) -> Self {
        if self == startup {
            return self.clone();
        }
        let names = self.names().chain(startup.names()).filter(|name| !IDENTITY.contains(name));
        self.with(names.map(|name| (name, startup.get(name))))
    }

    /// The outcome of DISCARD ALL.
    pub fn discard_to(&self, startup: &Self) -> Self {
        self.reset_to(startup).with(IDENTITY.map(|name| (name, startup.get(name))))
    }

    /// What puts back these startup values after the server has reset `name`, or all, to its own defaults.
    pub fn restoring(&self, name: Option<&str>, is_local: bool) -> Vec<String> {
        let is_reset = |known: &str| name.map_or(!IDENTITY.contains(&known), |name| name == known);
        self.values()
            .filter(|pair| is_reset(pair.0))
            .map(|(name, value)| assignment(name, Some(value), is_local))
            .collect()
    }

    /// The statements that bring a backend from `from`, or from an unknown state, to these settings.
    pub fn replay(&self, from: Option<&Self>) -> Vec<String> {
        let mut script = Vec::new();
        // Settings change under the login role: a role that was taken on may be allowed less.
        let dropped = IDENTITY.into_iter().filter(|name| from.is_none_or(|from| from.contains(name)));
        script.extend(dropped.map(|name| assignment(name, None, false)));
        let default = Self::default();
        let from = from.unwrap_or_else(|| {
            script.extend(["RESET ALL".into(), "DISCARD SEQUENCES".into()]);
            &default
        });
        for (name, old) in from.values().filter(|pair| !IDENTITY.contains(&pair.0)) {
            // A DateStyle may be partial, and then builds on the one in force.
            if !self.contains(name) || (name == "datestyle" && self.get(name) != Some(old)) {
                script.push(assignment(name, None, false));
            }
        }
        let changed = self.names().filter(|name| !IDENTITY.contains(name) && from.entry(name) != self.entry(name));
        let identity = IDENTITY.into_iter().filter(|name| self.contains(name));
        script.extend(changed.chain(identity).map(|name| assignment(name, self.get(name), false)));
        script
    }
}

/// The server shortens or escapes any other.
pub fn is_plain_application_name(name: &[u8]) -> bool {
    name.len() < 64 && name.iter().all(|byte| matches!(byte, b' '..=b'~'))
}

/// A statement in plain ASCII that sets or resets one setting.
pub fn assignment(name: &str, value: Option<&[u8]>, is_local: bool) -> String {
    // SET would quote each of these lists as one element.
    let is_list = matches!(name, "search_path" | "temp_tablespaces") || name.ends_with("_libraries");
    let is_plain = name.len() < 64 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte));
    let literal = value.map(quote::literal);
    if is_plain && !name.is_empty() && !(is_list && value.is_some()) {
        format!("SET {}\"{name}\" TO {}", if is_local { "LOCAL " } else { "" }, literal.as_deref().unwrap_or("DEFAULT"))
    } else {
        let name = quote::literal(name.as_bytes());
        format!("SELECT pg_catalog.set_config({name}, {}, {is_local})", literal.as_deref().unwrap_or("NULL"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Settings {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn a_replay_changes_only_what_differs_and_takes_the_role_last() {
        let from = settings(&[("a", "1"), ("b", "2"), ("role", "x")]);
        let to = settings(&[("b", "2"), ("role", "x"), ("z", "it's")]);
        let expected =
            [r#"SET "role" TO DEFAULT"#, r#"SET "a" TO DEFAULT"#, r#"SET "z" TO E'it''s'"#, r#"SET "role" TO E'x'"#];
        assert_eq!(to.replay(Some(&from)), expected);
    }

    #[test]
    fn reset_all_keeps_the_role_and_returns_to_startup_values() {
        let startup = settings(&[("a", "1")]);
        let reset = settings(&[("a", "2"), ("b", "3"), ("app.c", "4"), ("role", "x")]).reset_to(&startup);
        assert_eq!(reset, settings(&[("a", "1"), ("role", "x")]).with([("app.c", None)]));
    }

    #[test]
    fn only_settings_that_affect_parsing_separate_statements() {
        let base = settings(&[("timezone", "UTC")]);
        assert_eq!(base.parse_context(), base.with([("app.tenant", Some(&b"1"[..]))]).parse_context());
        assert_ne!(base.parse_context(), base.with([("role", Some(&b"x"[..]))]).parse_context());
    }
}
