//! Where settings came from, so that they can be read again, listed, and changed one key at a time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::environment::mark_references;
use super::error::{ConfigError, unknown};
use super::files::read_text;
use super::ini::{self, Import, Note};
use super::load::ANY_DATABASE;
use super::places::Listen;
use super::schema::{Config, File};
use super::setting::{Rows, Setting};
use super::url::Url;
use super::value::{Given, Value};

const NEED_RESTART: [&str; 7] = ["listen", "threads", "min_threads", "reuse_port", "unix_socket", "http", "pid_file"];
/// The sections of a database that can be changed alone.
const TUNABLE: [&str; 4] = ["pool", "admission", "breaker", "notify"];

/// What the command line overrides.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags {
    pub listen: Vec<Listen>,
    pub http: Option<SocketAddr>,
    pub is_quiet: bool,
    pub is_verbose: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Source {
    /// `None` for a URL.
    path: Option<PathBuf>,
    /// Relative paths start here.
    pub folder: PathBuf,
    pub file: Arc<File>,
    notes: Vec<Note>,
    pub flags: Flags,
    /// By their dotted keys.
    pub changes: BTreeMap<String, File>,
}

/// A setting in force. It is never a secret.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub key: String,
    pub value: String,
    pub default: String,
    pub is_changeable: bool,
}

impl File {
    pub(super) fn from_yaml(text: &str) -> Result<Self, ConfigError> {
        Ok(serde_saphyr::from_str::<Option<Self>>(&mark_references(text))?.unwrap_or_default())
    }

    /// A file that has only this one setting.
    pub(super) fn of_one(path: &[&str], value: serde_json::Value) -> Result<Self, ConfigError> {
        let tree = path.iter().rfold(value, |inner, key| serde_json::json!({*key: inner}));
        Self::from_yaml(&ini::to_yaml(&tree)?).map_err(ConfigError::without_line)
    }
}

impl Config {
    /// Reads YAML, or a `pgbouncer.ini`.
    pub fn from_file(path: &Path, flags: Flags) -> Result<Self, ConfigError> {
        let path = std::path::absolute(path).map_err(|cause| cause.to_string())?;
        let text = read_text(&path)?;
        let folder = path.parent().unwrap_or(&path).into();
        let source = Source { path: Some(path.clone()), folder, flags, ..Source::default() };
        if !ini::is_ini(&path, &text) {
            return Self::resolve(Source { file: File::from_yaml(&text)?.into(), ..source });
        }
        let Import { yaml, notes } = Import::of_text(&text, &source.folder)?.complete()?;
        // The lines are those of the YAML, which the operator never saw.
        let resolved =
            File::from_yaml(&yaml).and_then(|file| Self::resolve(Source { file: file.into(), notes, ..source }));
        resolved.map_err(ConfigError::without_line)
    }

    /// Relative paths in the text start from `folder`.
    pub fn from_yaml(text: &str, folder: &Path) -> Result<Self, ConfigError> {
        Self::resolve(Source { file: File::from_yaml(text)?.into(), folder: folder.into(), ..Source::default() })
    }

    /// Serves the URL's database, or every database if it names none.
    pub fn from_url(text: &str, flags: Flags) -> Result<Self, ConfigError> {
        let url = Url::parse(text)?;
        let name = Given(url.dbname.clone().unwrap_or(ANY_DATABASE.into()));
        let databases = Some([(name, super::database::DatabaseEntry::from(url).into())].into());
        Self::resolve(Source { file: File { databases, ..File::default() }.into(), flags, ..Source::default() })
    }

    /// What a `pgbouncer.ini` had that is not in force as it was written.
    pub fn notes(&self) -> &[Note] {
        &self.source.notes
    }

    /// Reads the source again, with the same flags and without the changes made by `with`.
    pub fn reload(&self) -> Result<Self, ConfigError> {
        match &self.source.path {
            Some(path) => Self::from_file(path, self.source.flags.clone()),
            None => Self::resolve(Source { changes: BTreeMap::new(), ..self.source.clone() }),
        }
    }

    /// These settings with one changed, by its dotted key or by PgBouncer's name for it.
    pub fn with(&self, key: &str, value: &str) -> Result<Self, ConfigError> {
        let (key, value) = match ini::translate(&key.to_lowercase(), value)? {
            Some((key, value)) => (key.to_string(), value),
            None if key.starts_with("databases.") => (key.to_string(), value.into()),
            None => (key.to_lowercase(), value.into()),
        };
        let path = self.path_of(&key)?;
        let value = match value {
            serde_json::Value::String(text) if is_list(&key) => ini::words(&text).into(),
            value => value,
        };
        let mut source = self.source.clone();
        source.changes.insert(key.clone(), File::of_one(&path, value)?);
        Self::resolve(source).map_err(ConfigError::without_line)
    }

    fn path_of<'a>(&self, key: &'a str) -> Result<Vec<&'a str>, String> {
        if !is_changeable(key) {
            return Err(format!("`{key}` cannot be changed without a restart"));
        }
        // A database's name may have dots of its own.
        for (name, entry) in &self.databases {
            let prefix = format!("databases.{name}");
            if entry.tunables(&prefix).iter().any(|row| row.0 == key) {
                let start = ["databases", &key["databases.".len()..prefix.len()]];
                return Ok(start.into_iter().chain(key[prefix.len() + 1..].split('.')).collect());
            }
        }
        let rows = self.rows("");
        if rows.iter().any(|row| row.0 == key) {
            return Ok(key.split('.').collect());
        }
        if ["databases", "users", "classes"].iter().any(|section| key.starts_with(section)) {
            let tunable = TUNABLE.join(", ");
            return Err(format!("`{key}` cannot be set alone, as the keys of a known database's {tunable} can"));
        }
        let ours = rows.iter().map(|row| &*row.0);
        Err(unknown("setting", key, ours.chain(ini::aliases(&rows).map(|alias| alias.name))))
    }

    /// The overall settings, what each database changes of them, and PgBouncer's names for them.
    pub fn listing(&self) -> Vec<Listed> {
        let row = |key: &str, ours: &str, value, default| Listed {
            key: key.into(),
            value,
            default,
            is_changeable: is_changeable(ours),
        };
        let (rows, defaults) = (self.rows(""), Self::defaults().rows(""));
        let aliases = ini::aliases(&rows).zip(ini::aliases(&defaults));
        let mut listing: Vec<_> =
            aliases.map(|(alias, default)| row(alias.name, alias.key, alias.value, default.value)).collect();
        listing
            .extend(rows.iter().zip(defaults).map(|((key, value), default)| row(key, key, value.clone(), default.1)));
        for (name, entry) in &self.databases {
            for (key, value) in entry.tunables("") {
                if let Some((_, overall)) = rows.iter().find(|overall| overall.0 == key && overall.1 != value) {
                    listing.push(row(&format!("databases.{name}.{key}"), &key, value, overall.clone()));
                }
            }
        }
        listing.sort_by(|a, b| a.key.cmp(&b.key));
        listing.dedup_by(|a, b| a.key == b.key);
        listing
    }

    /// The keys that differ in `new`, and that only a restart applies.
    pub fn needs_restart(&self, new: &Self) -> Vec<String> {
        let changed = self.rows("").into_iter().zip(new.rows("")).filter(|(old, new)| old != new);
        changed.map(|(old, _)| old.0).filter(|key| !is_changeable(key)).collect()
    }
}

impl super::Database {
    fn tunables(&self, prefix: &str) -> Rows {
        let [pool, admission, breaker, notify] = TUNABLE.map(|section| super::setting::dotted(prefix, section));
        [self.pool.rows(&pool), self.admission.rows(&admission), self.breaker.rows(&breaker), self.notify.rows(&notify)]
            .concat()
    }
}

fn is_changeable(key: &str) -> bool {
    !NEED_RESTART.contains(&key.split('.').next().unwrap_or(key))
}

/// Only lists are empty by default.
fn is_list(key: &str) -> bool {
    Config::defaults().rows("").contains(&(key.into(), String::new()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Mode;

    fn config() -> Config {
        let text = "databases:\n  a: {url: 'postgres://u:hunter2@h'}\n  b.c: {host: h, pool: {size: 3}}\n\
            users:\n  u: {pool: {mode: session, size: 1}}\n  bare: {}\npool: {min: 2}";
        Config::from_yaml(text, Path::new("/etc")).unwrap()
    }

    fn sizes(config: &Config) -> Vec<usize> {
        config.databases.values().map(|entry| entry.pool.size.get()).collect()
    }

    #[test]
    fn a_change_reaches_the_databases_that_do_not_override_it() {
        let changed = config().with("DEFAULT_POOL_SIZE", "7").unwrap();
        assert_eq!(sizes(&changed), [7, 3]);
        let changed = changed.with("databases.b.c.pool.size", "4").unwrap().with("pool.size", "8").unwrap();
        assert_eq!(sizes(&changed), [8, 4]);
        assert_eq!(changed.reload().unwrap(), config());
    }

    #[test]
    fn a_users_pool_goes_before_the_databases() {
        let config = config();
        let pool = |user| config.pool_of(&config.databases["b.c"], user);
        assert_eq!((pool("u").mode, pool("u").size.get(), pool("u").min), (Mode::Session, 1, 1));
        assert_eq!(pool("bare"), config.databases["b.c"].pool);
    }

    #[test]
    fn a_ceiling_outlasts_a_change_of_size() {
        let changed = config().with("max_user_connections", "4").unwrap().with("default_pool_size", "12").unwrap();
        let size = |config: &Config| config.pool_of(&config.databases["a"], "bare").size.get();
        assert_eq!((size(&changed), size(&changed.with("max_user_connections", "0").unwrap())), (4, 12));
    }

    #[test]
    fn a_changed_value_stays_text() {
        for text in ["${HOME}", "$${HOME}", "a\nb: c", "null", "'#", "007", " x "] {
            assert_eq!(config().with("auth.query", text).unwrap().auth.query.unwrap(), text);
        }
        assert_eq!(config().with("admin.users", "a, b").unwrap().admin.users, ["a", "b"]);
    }

    #[test]
    fn a_bad_change_says_why() {
        let error = |key, value| config().with(key, value).unwrap_err().to_string();
        assert_eq!(error("pool.sise", "1"), "unknown setting `pool.sise`; did you mean `pool.size`?");
        assert_eq!(error("pool.size", "x"), "`x` is not a whole number above zero");
        assert_eq!(error("pool.size", "1"), "database `a`: pool.min (2) is above pool.size (1)");
        assert_eq!(error("threads", "1"), "`threads` cannot be changed without a restart");
        assert!(error("pkt_buf", "1").starts_with("`pkt_buf` cannot be set: "));
    }

    #[test]
    fn the_listing_has_both_names_and_no_secret() {
        let listing = config().with("query_wait_timeout", "1.5").unwrap().listing();
        let row = |key| listing.iter().find(|row| row.key == key).map(|row| (&*row.value, &*row.default));
        assert_eq!(row("query_wait_timeout"), Some(("1.5", "15")));
        assert_eq!(row("admission.queue.max_wait"), Some(("1s 500ms", "15s")));
        assert_eq!(row("databases.b.c.pool.size"), Some(("3", "20")));
        assert!(!format!("{listing:?}").contains("hunter2"));
    }

    #[test]
    fn every_listed_value_can_be_set_again() {
        let config = config();
        for row in config.listing().iter().filter(|row| row.is_changeable) {
            let again = config.with(&row.key, &row.value).unwrap_or_else(|error| panic!("{}: {error}", row.key));
            assert_eq!(again.listing(), config.listing(), "{}", row.key);
        }
    }

    #[test]
    fn a_reload_knows_what_it_cannot_apply() {
        let new = Config::from_yaml("databases: {a: {host: h}}\nthreads: 2\nmax_clients: 5", Path::new("")).unwrap();
        assert_eq!(config().needs_restart(&new), ["threads"]);
    }
}
