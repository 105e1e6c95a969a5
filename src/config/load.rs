//! Turns a file or a URL into complete, checked settings.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde_saphyr::Spanned;

use super::cache::{CacheConfig, CacheEntry};
use super::choices::AuthMethod;
use super::classes::{ClassConfig, ClassEntry, Matcher};
use super::database::{Database, DatabaseEntry};
use super::schema::*;
use super::url::Url;
use super::value::{Auto, Given, List, Listen, Password, Value, given, mark_references};

const DEFAULT_PORT: u16 = 6432;
const ANY_DATABASE: &str = "*";
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: Vec<Listen>,
    pub threads: Auto<NonZeroUsize>,
    pub min_threads: NonZeroUsize,
    pub max_clients: Auto<NonZeroUsize>,
    pub databases: BTreeMap<String, Database>,
    pub users: BTreeMap<String, User>,
    pub admission: AdmissionConfig,
    pub classes: Vec<ClassConfig>,
    pub cache: CacheConfig,
    pub shutdown_grace: Duration,
    pub http: HttpConfig,
    pub log: LogConfig,
    pub tls: TlsConfig,
    pub auth: AuthConfig,
    pub admin: AdminConfig,
    pub fleet: FleetConfig,
    pub proxy_protocol: ProxyProtocolConfig,
    pub reuse_port: bool,
    pub unix_socket: UnixSocketConfig,
    pub shutdown_delay: Duration,
    pub pid_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub password: Option<Password>,
    pub password_file: Option<PathBuf>,
    pub max_clients: Option<NonZeroUsize>,
    pub admission: UserAdmissionConfig,
    pool: Option<PoolPatch>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}{cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct ConfigError {
    line: Option<u64>,
    cause: String,
}

impl From<String> for ConfigError {
    fn from(cause: String) -> Self {
        Self { line: None, cause }
    }
}

impl From<serde_saphyr::Error> for ConfigError {
    fn from(error: serde_saphyr::Error) -> Self {
        // Without the snippet of the file, which could show a password.
        let cause = match error.without_snippet() {
            serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => {
                let nearest = expected.iter().min_by_key(|key| strsim::damerau_levenshtein(key, &field.to_lowercase()));
                format!("unknown key `{}`; did you mean `{}`?", field.escape_debug(), nearest.unwrap_or(&""))
            }
            other => {
                let text = other.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).to_string()
            }
        };
        Self { line: error.location().map(|location| location.line()), cause }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    listen: Option<List<Listen>>,
    threads: Option<Given<Auto<NonZeroUsize>>>,
    min_threads: Option<Given<NonZeroUsize>>,
    max_clients: Option<Given<Auto<NonZeroUsize>>>,
    databases: Option<BTreeMap<Given<String>, Spanned<DatabaseEntry>>>,
    users: Option<BTreeMap<Given<String>, Spanned<UserEntry>>>,
    pub pool: Option<PoolPatch>,
    pub admission: Option<AdmissionPatch>,
    pub breaker: Option<BreakerPatch>,
    pub notify: Option<NotifyPatch>,
    classes: Option<Vec<Spanned<ClassEntry>>>,
    cache: Option<Spanned<CacheEntry>>,
    shutdown_grace: Option<Given<Duration>>,
    http: Option<HttpPatch>,
    log: Option<LogPatch>,
    tls: Option<Spanned<TlsPatch>>,
    pub server_tls: Option<ServerTlsPatch>,
    auth: Option<Spanned<AuthPatch>>,
    admin: Option<AdminPatch>,
    fleet: Option<FleetPatch>,
    proxy_protocol: Option<ProxyProtocolPatch>,
    reuse_port: Option<Given<bool>>,
    unix_socket: Option<UnixSocketPatch>,
    shutdown_delay: Option<Given<Duration>>,
    pid_file: Option<Given<Option<PathBuf>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UserEntry {
    password: Option<Given<Password>>,
    password_file: Option<Given<PathBuf>>,
    max_clients: Option<Given<NonZeroUsize>>,
    admission: Option<UserAdmissionPatch>,
    pool: Option<PoolPatch>,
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

/// Resolves each entry of a map, giving its name and line to any error.
fn resolve_each<Entry, Resolved>(
    kind: &str,
    entries: &Option<BTreeMap<Given<String>, Spanned<Entry>>>,
    resolve: impl Fn(&Entry) -> Result<Resolved, String>,
) -> Result<BTreeMap<String, Resolved>, ConfigError> {
    let resolve = |(Given(name), entry): (&Given<String>, &Spanned<Entry>)| match resolve(&entry.value) {
        Ok(resolved) => Ok((name.clone(), resolved)),
        Err(cause) => {
            Err(ConfigError { line: Some(entry.referenced.line()), cause: format!("{kind} `{name}`: {cause}") })
        }
    };
    entries.iter().flatten().map(resolve).collect()
}

impl Config {
    pub fn from_file(path: &Path) -> Result<Self, ConfigError> {
        let path = std::path::absolute(path).map_err(|cause| cause.to_string())?;
        Self::from_yaml(&read_text(&path)?, path.parent().unwrap_or(&path))
    }

    /// Relative paths in the text start from `folder`.
    pub fn from_yaml(text: &str, folder: &Path) -> Result<Self, ConfigError> {
        let file = serde_saphyr::from_str::<Option<File>>(&mark_references(text))?.unwrap_or_default();
        let databases = resolve_each("database", &file.databases, |entry| entry.resolve(&file, folder))?;
        let users = resolve_each("user", &file.users, |entry| entry.resolve(folder))?;
        if databases.is_empty() {
            return Err("`databases` is required, for example `databases: {app: {host: 127.0.0.1}}`"
                .to_string()
                .into());
        }
        if file.listen.as_ref().is_some_and(|listen| listen.0.is_empty()) {
            return Err("`listen` has no address".to_string().into());
        }
        file.complete(databases, users, folder)
    }

    /// Serves the URL's database, or every database if it names none.
    pub fn from_url(text: &str) -> Result<Self, ConfigError> {
        let url = Url::parse(text)?;
        if url.password.is_none() {
            return Err("the URL needs a user and a password: clients log in with them".to_string().into());
        }
        let (name, file) = (url.dbname.clone().unwrap_or(ANY_DATABASE.into()), File::default());
        let database = DatabaseEntry::from(url).resolve(&file, Path::new(""))?;
        file.complete([(name, database)].into(), BTreeMap::new(), Path::new(""))
    }

    /// The entry that serves a database name, and the entry's own name.
    pub fn database(&self, name: &str) -> Option<(&String, &Database)> {
        self.databases.get_key_value(name).or_else(|| self.databases.get_key_value(ANY_DATABASE))
    }

    pub fn password<'a>(&'a self, database: Option<&'a Database>, user: &str) -> Option<&'a Password> {
        let in_url = database.and_then(|database| database.login.as_ref()).filter(|login| login.0 == user);
        in_url.map(|login| &login.1).or_else(|| self.users.get(user)?.password.as_ref())
    }

    /// The database's `pool`, with the user's overrides.
    pub fn pool_of(&self, database: &Database, user: &str) -> PoolConfig {
        let pool = self.users.get(user).iter().fold(database.pool.clone(), |pool, user| pool.patched(&user.pool));
        PoolConfig { min: pool.min.min(pool.size.get()), ..pool }
    }

    /// Whether users may exist that these settings do not name.
    fn has_unlisted_users(&self) -> bool {
        let AuthConfig { method, hba_file, userlist, .. } = &self.auth;
        let is_looked_up = self.databases.values().any(|entry| entry.auth.user.is_some());
        let needs_no_password = matches!(method, AuthMethod::Cert | AuthMethod::Peer | AuthMethod::Trust);
        is_looked_up || needs_no_password || hba_file.is_some() || userlist.is_some()
    }

    /// The users that have credentials for a database.
    pub fn users_of<'a>(&'a self, database: &'a Database) -> impl Iterator<Item = &'a String> {
        let in_url = database.login.as_ref().map(|login| &login.0);
        let listed = self.users.iter().filter(move |(name, user)| user.password.is_some() && Some(*name) != in_url);
        in_url.into_iter().chain(listed.map(|(name, _)| name))
    }

    /// A misspelt name would leave the class's limits off without a word.
    fn check_matcher(&self, class: &ClassConfig) -> Result<(), String> {
        let is_user = |name: &String| {
            self.has_unlisted_users()
                || self.users.contains_key(name)
                || self.databases.values().flat_map(|entry| self.users_of(entry)).any(|user| user == name)
        };
        let unknown = |kind, name| Err(format!("class `{}`: there is no {kind} `{name}` to match", class.name));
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

impl File {
    pub fn auth(&self) -> AuthConfig {
        AuthConfig::default().patched(&self.auth.as_ref().map(|auth| auth.value.clone()))
    }

    fn complete(
        self,
        databases: BTreeMap<String, Database>,
        users: BTreeMap<String, User>,
        folder: &Path,
    ) -> Result<Config, ConfigError> {
        let mut classes: Vec<ClassConfig> = Vec::new();
        for entry in self.classes.iter().flatten() {
            let at_line = |cause| ConfigError { line: Some(entry.referenced.line()), cause };
            let class = entry.value.resolve().map_err(at_line)?;
            if classes.iter().any(|other| other.name.eq_ignore_ascii_case(&class.name)) {
                return Err(at_line(format!("there is already a class `{}`", class.name)));
            }
            classes.push(class);
        }
        let cache_line = self.cache.as_ref().map(|cache| cache.referenced.line());
        let in_cache = |cause| ConfigError { line: cache_line, cause };
        let default_listen = || vec![Listen::Tcp(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)))];
        let config = Config {
            classes,
            auth: self.auth().anchored(folder),
            tls: TlsConfig::default().patched(&self.tls.as_ref().map(|tls| tls.value.clone())).anchored(folder),
            admin: AdminConfig::default().patched(&self.admin),
            fleet: FleetConfig::default().patched(&self.fleet),
            proxy_protocol: ProxyProtocolConfig::default().patched(&self.proxy_protocol),
            reuse_port: false.patched(&self.reuse_port),
            unix_socket: UnixSocketConfig::default().patched(&self.unix_socket),
            shutdown_delay: Duration::ZERO.patched(&self.shutdown_delay),
            pid_file: given(&self.pid_file).flatten().anchored(folder),
            cache: self.cache.map(|cache| cache.value).unwrap_or_default().resolve().map_err(in_cache)?,
            listen: self.listen.map_or_else(default_listen, |listen| listen.0),
            threads: Auto(None).patched(&self.threads),
            min_threads: NonZeroUsize::MIN.patched(&self.min_threads),
            max_clients: Auto(None).patched(&self.max_clients),
            databases,
            users,
            admission: AdmissionConfig::default().patched(&self.admission),
            shutdown_grace: Duration::from_secs(25).patched(&self.shutdown_grace),
            http: HttpConfig::default().patched(&self.http),
            log: LogConfig::default().patched(&self.log).anchored(folder),
        };
        config.tls.check().map_err(|cause| ConfigError { line: self.tls.map(|tls| tls.referenced.line()), cause })?;
        if config.auth.method == AuthMethod::Cert && config.auth.hba_file.is_none() && config.tls.ca.is_none() {
            let cause = "auth.method cert needs tls.ca, to verify clients' certificates with".into();
            return Err(ConfigError { line: self.auth.map(|auth| auth.referenced.line()), cause });
        }
        for warm in &config.cache.warm {
            let database = config.database(&warm.database).map(|(_, entry)| entry);
            if database.is_none() || (config.password(database, &warm.user).is_none() && !config.has_unlisted_users()) {
                return Err(in_cache(format!(
                    "cache.warm: user `{}` cannot log in to database `{}`",
                    warm.user, warm.database
                )));
            }
        }
        for (class, entry) in config.classes.iter().zip(self.classes.iter().flatten()) {
            config.check_matcher(class).map_err(|cause| ConfigError { line: Some(entry.referenced.line()), cause })?;
        }
        Ok(config)
    }
}

impl UserEntry {
    fn resolve(&self, folder: &Path) -> Result<User, String> {
        let password = match (given(&self.password), given(&self.password_file)) {
            (Some(_), Some(_)) => return Err("give `password` or `password_file`, not both".into()),
            (password, None) => password,
            (None, Some(path)) => {
                let text = read_text(&folder.join(&path)).map_err(|cause| format!("{} {cause}", path.display()))?;
                Some(Password::parse(text.trim_end_matches(['\r', '\n']))?)
            }
        };
        Ok(User {
            password,
            password_file: given(&self.password_file).anchored(folder),
            max_clients: given(&self.max_clients),
            admission: UserAdmissionConfig::default().patched(&self.admission),
            pool: self.pool.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(error.unwrap_err(), format!("line 2: class `c`: there is no {kind} `b` to match"));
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
        assert!(config.password(None, "u") == Some(&Password::Plain("0012.50".into())));
        assert!(!format!("{config:?}").contains("0012"));
        assert!(!load("users: {u: {password: hunter2, x: [}}").unwrap_err().contains("hunter2"));
        assert!(!Config::from_url("postgres://u:hunter2/x@h/d").unwrap_err().to_string().contains("hunter2"));
    }

    #[test]
    fn a_url_alone_is_enough() {
        let config = Config::from_url("postgresql://app:p%40ss@[::1]:5433/shop?sslmode=prefer").unwrap();
        let database = &config.databases["shop"];
        assert_eq!((&*database.hosts[0].name, database.hosts[0].port), ("::1", 5433));
        assert!(config.password(Some(database), "app") == Some(&Password::Plain("p@ss".into())));
        assert!(config.password(None, "app").is_none());
    }

    #[test]
    fn the_example_shows_the_defaults() {
        let text = include_str!("../../config/pgsluice.yaml").replace("${APP_PASSWORD}", "secret");
        let (example, bare) =
            (load(&text.replace('\n', "\r\n")).unwrap(), load("databases: {app: {host: h}}").unwrap());
        let sections = |config: &Config| {
            let Database { pool, admission, breaker, notify, .. } = &config.databases["app"];
            format!(
                "{pool:?} {admission:?} {breaker:?} {notify:?} {:?} {:?} {:?}",
                config.listen, config.shutdown_grace, config.cache
            )
        };
        assert_eq!(sections(&example), sections(&bare));
        assert_eq!(sections(&load(&text.replace('\n', "\r")).unwrap()), sections(&bare));
    }
}
