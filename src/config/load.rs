//! Turns what was read into complete, checked settings, and answers questions about them.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;

use super::choices::AuthMethod;
use super::classes::{ClassConfig, Matcher};
use super::database::Database;
use super::error::{ConfigError, without_credentials};
use super::places::{Listen, POOLER_PORT};
use super::schema::{Config, Entries, File, PoolConfig};
use super::security::AuthConfig;
use super::setting::{Located, Setting};
use super::source::Source;
use super::value::Given;

pub const ANY_DATABASE: &str = "*";

/// Resolves each entry of a map, giving its name and line to any error.
fn resolve_each<Entry, Resolved>(
    kind: &str,
    entries: &Option<Entries<Entry>>,
    resolve: impl Fn(&Given<String>, &Entry) -> Result<Resolved, String>,
) -> Result<BTreeMap<String, Resolved>, ConfigError> {
    let resolve = |(name, entry): (&Given<String>, &Located<Entry>)| match resolve(name, &entry.value) {
        Ok(resolved) => Ok((name.0.clone(), resolved)),
        Err(cause) => Err(ConfigError::at(Some(entry), format!("{kind} `{}`: {cause}", without_credentials(&name.0)))),
    };
    entries.iter().flatten().map(resolve).collect()
}

impl Config {
    pub(super) fn defaults() -> Self {
        Self { listen: vec![Listen::Tcp(SocketAddr::from((Ipv4Addr::LOCALHOST, POOLER_PORT)))], ..Self::default() }
    }

    /// Flags go before the file, and changes before both.
    pub(super) fn resolve(source: Source) -> Result<Self, ConfigError> {
        let Source { file, flags, changes, folder, .. } = &source;
        if let Some(refused) = &file.not_imported {
            let cause = "deal with what `not_imported` lists, and then delete that key";
            return Err(ConfigError::at(Some(refused), cause));
        }
        let mut config = Self::defaults();
        config.apply(File::clone(file).into());
        if !flags.listen.is_empty() {
            config.listen = flags.listen.clone();
        }
        config.http.listen = flags.http.or(config.http.listen);
        config.log.stderr &= !flags.is_quiet;
        if flags.is_verbose {
            config.log.level = tracing::Level::DEBUG;
        }
        changes.values().for_each(|change| config.apply(change.clone().into()));
        config.anchor_paths(folder);
        config.databases = resolve_each("database", &file.databases, |name, entry| {
            let changes = changes.values().filter_map(|change| Some(&change.databases.as_ref()?.get(name)?.value));
            entry.resolve(&config, &changes.collect::<Vec<_>>(), folder)
        })?;
        config.users = resolve_each("user", &file.users, |_, entry| entry.resolve(folder))?;
        config.check(file)?;
        for entry in file.classes.iter().flatten() {
            let class = entry.value.resolve().and_then(|class| config.check_class(&class).map(|()| class));
            config.classes.push(class.map_err(|cause| ConfigError::at(Some(entry), cause))?);
        }
        Ok(Self { source, ..config })
    }

    fn check(&self, file: &File) -> Result<(), ConfigError> {
        if self.databases.is_empty() {
            return Err("`databases` is required, for example `databases: {app: {host: 127.0.0.1}}`"
                .to_string()
                .into());
        }
        if self.listen.is_empty() {
            return Err("`listen` has no address".to_string().into());
        }
        self.tls.check().map_err(|cause| ConfigError::at(file.tls.as_ref(), cause))?;
        if self.auth.method == AuthMethod::Cert && self.auth.hba_file.is_none() && self.tls.ca.is_none() {
            let cause = "auth.method cert needs tls.ca, to verify clients' certificates with";
            return Err(ConfigError::at(file.auth.as_ref(), cause));
        }
        if self.cache.ttl_jitter >= 1.0 {
            return Err(ConfigError::at(file.cache.as_ref(), "cache.ttl_jitter must be below 1"));
        }
        for warm in &self.cache.warm {
            let may_log_in = |entry| self.has_unlisted_users() || self.users_of(entry).any(|user| *user == warm.user);
            if !self.database(&warm.database).is_some_and(|(_, entry)| may_log_in(entry)) {
                let cause = format!("cache.warm: user `{}` cannot log in to database `{}`", warm.user, warm.database);
                return Err(ConfigError::at(file.cache.as_ref(), cause));
            }
        }
        Ok(())
    }

    /// The entry that serves a database name, and the entry's own name.
    pub fn database(&self, name: &str) -> Option<(&String, &Database)> {
        self.databases.get_key_value(name).or_else(|| self.databases.get_key_value(ANY_DATABASE))
    }

    /// The database's `pool`, with the user's overrides, and within the ceilings of both.
    pub fn pool_of(&self, database: &Database, user: &str) -> PoolConfig {
        let pool = self.users.get(user).iter().fold(database.pool.clone(), |pool, user| pool.patched(&user.pool));
        let size = database.pool.max_size.into_iter().chain(self.ceiling_of(user)).fold(pool.size, Ord::min);
        PoolConfig { size, min: pool.min.min(size.get()), ..pool }
    }

    /// The user's own `pool.max_size`, or else the overall one.
    pub fn ceiling_of(&self, user: &str) -> Option<NonZeroUsize> {
        self.users.get(user).map_or(self.pool.max_size, |user| self.pool.clone().patched(&user.pool).max_size)
    }

    /// For users without overrides.
    pub fn usual_pool(&self, database: &Database) -> PoolConfig {
        self.pool_of(database, "")
    }

    /// Whether users may exist that these settings do not name.
    fn has_unlisted_users(&self) -> bool {
        let AuthConfig { method, hba_file, userlist, allow_unlisted, .. } = &self.auth;
        let is_looked_up = self.databases.values().any(|entry| entry.auth.user.is_some());
        let needs_no_password = matches!(method, AuthMethod::Cert | AuthMethod::Peer | AuthMethod::Trust);
        is_looked_up || needs_no_password || hba_file.is_some() || userlist.is_some() || allow_unlisted.0 == Some(true)
    }

    /// The users that have credentials for a database.
    pub fn users_of<'a>(&'a self, database: &'a Database) -> impl Iterator<Item = &'a String> {
        let in_url = database.user_in_url();
        let listed = self.users.iter().filter(move |(name, user)| user.password.is_some() && Some(*name) != in_url);
        in_url.into_iter().chain(listed.map(|(name, _)| name))
    }

    fn check_class(&self, class: &ClassConfig) -> Result<(), String> {
        if self.classes.iter().any(|other| other.name.eq_ignore_ascii_case(&class.name)) {
            return Err(format!("there is already a class `{}`", class.name));
        }
        // A misspelt name would leave the class's limits off without a word.
        let is_user = |name: &String| {
            self.has_unlisted_users()
                || self.users.contains_key(name)
                || self.databases.values().flat_map(|entry| self.users_of(entry)).any(|user| user == name)
        };
        let unknown =
            |kind, name| Err(format!("class `{}`: there is no {kind} `{name}` in `{kind}s` to match", class.name));
        match &class.matcher {
            Some(Matcher { user: Some(name), .. }) if !is_user(name) => unknown("user", name),
            Some(Matcher { database: Some(name), .. }) if self.database(name).is_none() => unknown("database", name),
            _ => Ok(()),
        }
    }

    /// The entries that are for one database name.
    pub fn named_databases(&self) -> impl Iterator<Item = (&String, &Database)> {
        self.databases.iter().filter(|(name, _)| *name != ANY_DATABASE)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::Flags;
    use crate::config::Password;

    fn load(text: &str) -> Result<Config, String> {
        Config::from_yaml(text, Path::new(".")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_database_overrides_single_keys_but_does_not_inherit_the_overall_bucket() {
        let config = load(
            "pool: {size: 7, min: 2}\nadmission: {transactions: {rate: 50}}\n\
             databases: {a: {host: h, port: ${PGSLUICE_UNSET:-6000}, pool: {size: 3, mode: SESSION}}}",
        );
        let database = &config.unwrap().databases["a"];
        assert_eq!((database.hosts[0].port, database.pool.size.get(), database.pool.min), (6000, 3, 2));
        assert_eq!(database.admission.transactions.bucket(), None);
    }

    #[test]
    fn errors_give_the_line_and_the_cause() {
        let error = |rest: &str| load(&format!("databases:\n  a: {{host: h}}\n{rest}")).unwrap_err();
        assert_eq!(error("pool:\n  sise: 3"), "line 4: unknown key `sise`; did you mean `size`?");
        assert_eq!(error("pool:\n  min: 1\n  size: 0"), "line 5: `0` is not a whole number above zero");
        assert_eq!(error("  b: {port: 1}"), "line 3: database `b`: it needs a `host`, `hosts` or a `url`");
        assert!(error("pool:\n  size:3").starts_with("line 4: expected `key: value`"));
        assert!(error("shutdown_grace: 5").starts_with("line 3: `5` is not a duration"));
        assert!(error("  a: {host: again}").starts_with("line 3: "));
    }

    #[test]
    fn a_time_of_zero_turns_a_limit_off_and_is_refused_where_it_is_ambiguous() {
        let load = |rest: &str| load(&format!("databases: {{a: {{host: h}}}}\n{rest}"));
        for zero in ["0", "0s", "0m", "off"] {
            let config = load(&format!("pool: {{statement_timeout: {zero}}}")).unwrap();
            assert_eq!(config.databases["a"].pool.statement_timeout, None);
        }
        for rest in
            ["admission: {queue: {max_wait: 0}}", "breaker: {slow_call: 0s}", "classes: [{name: c, max_wait: 0s}]"]
        {
            assert!(load(rest).unwrap_err().starts_with("line 2: this time cannot be zero"));
        }
    }

    #[test]
    fn a_class_cannot_match_an_unknown_user_or_database() {
        for kind in ["user", "database"] {
            let error = load(&format!("databases: {{a: {{host: h}}}}\nclasses: [{{name: c, match: {{{kind}: b}}}}]"));
            assert_eq!(error.unwrap_err(), format!("line 2: class `c`: there is no {kind} `b` in `{kind}s` to match"));
        }
    }

    #[test]
    fn the_job_queue_example_waits_rather_than_refuses() {
        let config = load(&include_str!("../../config/job-queue.yaml").replace("${", "x$${")).unwrap();
        assert_eq!(config.classes[0].on_overload, crate::admission::OnOverload::Wait);
    }

    #[test]
    fn a_password_is_taken_as_written_and_never_shown() {
        let config = load("databases: {a: {host: h}}\nusers: {u: {password: 0012.50}}").unwrap();
        assert!(config.users["u"].password == Some(Password::Plain("0012.50".into())));
        assert!(!format!("{config:?}").contains("0012"));
        for slip in [
            "{u: {password:hunter2}}",
            "{u: {password: a,hunter2}}",
            "{'postgres://u:hunter2@h': {password: a, password_file: b}}",
        ] {
            let error = load(&format!("databases: {{a: {{host: h}}}}\nusers: {slip}")).unwrap_err();
            assert!(error.starts_with("line 2: ") && !error.contains("hunter2"), "{error}");
        }
        assert!(!load("users: {u: {password: hunter2, x: [}}").unwrap_err().contains("hunter2"));
        assert!(
            !Config::from_url("postgres://u:hunter2/x@h/d", Flags::default())
                .unwrap_err()
                .to_string()
                .contains("hunter2")
        );
    }

    #[test]
    fn a_url_alone_is_enough() {
        let config =
            Config::from_url("postgresql://app:p%40ss@[::1]:5433/shop?sslmode=prefer", Flags::default()).unwrap();
        let database = &config.databases["shop"];
        assert_eq!((&*database.hosts[0].name, database.hosts[0].port), ("::1", 5433));
        assert_eq!(database.login, Some(("app".into(), Password::Plain("p@ss".into()))));
        assert!(config.users.is_empty());
    }

    #[test]
    fn the_example_shows_the_defaults() {
        let text = include_str!("../../config/pgsluice.yaml").replace("${APP_PASSWORD}", "secret");
        let (example, bare) =
            (load(&text.replace('\n', "\r\n")).unwrap(), load("databases: {app: {host: h}}").unwrap());
        assert_eq!(example.listing(), bare.listing());
        assert_eq!(load(&text.replace('\n', "\r")).unwrap().listing(), bare.listing());
    }
}
