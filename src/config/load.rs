//! Turns a file or a URL into complete, checked settings.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde_saphyr::Spanned;

use super::cache::{CacheConfig, CacheEntry};
use super::classes::{ClassConfig, ClassEntry, Matcher};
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
}

#[derive(Clone, Debug)]
pub struct Database {
    /// A name, an address, or the folder of a Unix socket.
    pub host: String,
    pub port: u16,
    /// The name on the server, if it is not the one that clients ask for.
    pub dbname: Option<String>,
    /// The credentials in its URL, which hold for this database only.
    pub login: Option<(String, Password)>,
    pub max_clients: Option<NonZeroUsize>,
    pub pool: PoolConfig,
    /// Here `transactions` is the database's own bucket, in addition to the overall one.
    pub admission: AdmissionConfig,
    pub breaker: BreakerConfig,
    pub notify: NotifyConfig,
}

#[derive(Clone, Debug)]
pub struct User {
    pub password: Option<Password>,
    pub max_clients: Option<NonZeroUsize>,
    pub admission: UserAdmissionConfig,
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
struct File {
    listen: Option<List<Listen>>,
    threads: Option<Given<Auto<NonZeroUsize>>>,
    min_threads: Option<Given<NonZeroUsize>>,
    max_clients: Option<Given<Auto<NonZeroUsize>>>,
    databases: Option<BTreeMap<Given<String>, Spanned<DatabaseEntry>>>,
    users: Option<BTreeMap<Given<String>, Spanned<UserEntry>>>,
    pool: Option<PoolPatch>,
    admission: Option<AdmissionPatch>,
    breaker: Option<BreakerPatch>,
    notify: Option<NotifyPatch>,
    classes: Option<Vec<Spanned<ClassEntry>>>,
    cache: Option<Spanned<CacheEntry>>,
    shutdown_grace: Option<Given<Duration>>,
    http: Option<HttpPatch>,
    log: Option<LogPatch>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct DatabaseEntry {
    url: Option<Given<Url>>,
    host: Option<Given<String>>,
    port: Option<Given<NonZeroU16>>,
    dbname: Option<Given<String>>,
    max_clients: Option<Given<NonZeroUsize>>,
    pool: Option<PoolPatch>,
    admission: Option<AdmissionPatch>,
    breaker: Option<BreakerPatch>,
    notify: Option<NotifyPatch>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UserEntry {
    password: Option<Given<Password>>,
    password_file: Option<Given<PathBuf>>,
    max_clients: Option<Given<NonZeroUsize>>,
    admission: Option<UserAdmissionPatch>,
}

fn read_text(path: &Path) -> Result<String, String> {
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
        Self::from_yaml(&read_text(path)?, path.parent().unwrap_or(path))
    }

    /// Relative paths in the text start from `folder`.
    pub fn from_yaml(text: &str, folder: &Path) -> Result<Self, ConfigError> {
        let file = serde_saphyr::from_str::<Option<File>>(&mark_references(text))?.unwrap_or_default();
        let databases = resolve_each("database", &file.databases, |entry| entry.resolve(&file))?;
        let users = resolve_each("user", &file.users, |entry| entry.resolve(folder))?;
        if databases.is_empty() {
            return Err("`databases` is required, for example `databases: {app: {host: 127.0.0.1}}`"
                .to_string()
                .into());
        }
        if file.listen.as_ref().is_some_and(|listen| listen.0.is_empty()) {
            return Err("`listen` has no address".to_string().into());
        }
        file.complete(databases, users)
    }

    /// Serves the URL's database, or every database if it names none.
    pub fn from_url(text: &str) -> Result<Self, ConfigError> {
        let url = Url::parse(text)?;
        if url.password.is_none() {
            return Err("the URL needs a user and a password: clients log in with them".to_string().into());
        }
        let (name, file) = (url.dbname.clone().unwrap_or(ANY_DATABASE.into()), File::default());
        let database = DatabaseEntry { url: Some(Given(url)), ..DatabaseEntry::default() }.resolve(&file)?;
        file.complete([(name, database)].into(), BTreeMap::new())
    }

    /// The entry that serves a database name, and the entry's own name.
    pub fn database(&self, name: &str) -> Option<(&String, &Database)> {
        self.databases.get_key_value(name).or_else(|| self.databases.get_key_value(ANY_DATABASE))
    }

    pub fn password<'a>(&'a self, database: Option<&'a Database>, user: &str) -> Option<&'a Password> {
        let in_url = database.and_then(|database| database.login.as_ref()).filter(|login| login.0 == user);
        in_url.map(|login| &login.1).or_else(|| self.users.get(user)?.password.as_ref())
    }

    /// The users that have credentials for a database.
    pub fn users_of<'a>(&'a self, database: &'a Database) -> impl Iterator<Item = &'a String> {
        let in_url = database.login.as_ref().map(|login| &login.0);
        let listed = self.users.iter().filter(move |(name, user)| user.password.is_some() && Some(*name) != in_url);
        in_url.into_iter().chain(listed.map(|(name, _)| name))
    }

    /// A misspelt name would leave the class's limits off without a word.
    fn check_matcher(&self, class: &ClassConfig) -> Result<(), String> {
        let is_user =
            |name: &String| self.databases.values().flat_map(|entry| self.users_of(entry)).any(|user| user == name);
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
    fn complete(
        self,
        databases: BTreeMap<String, Database>,
        users: BTreeMap<String, User>,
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
            log: LogConfig::default().patched(&self.log),
        };
        for warm in &config.cache.warm {
            let database = config.database(&warm.database).map(|(_, entry)| entry);
            if database.is_none() || config.password(database, &warm.user).is_none() {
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

impl DatabaseEntry {
    fn resolve(&self, file: &File) -> Result<Database, String> {
        let url = given(&self.url).unwrap_or_default();
        let inherited = AdmissionConfig::default().patched(&file.admission);
        let database = Database {
            host: given(&self.host)
                .or(url.host)
                .filter(|host| !host.is_empty())
                .ok_or("it needs a `host` or a `url`")?,
            port: given(&self.port).or(url.port).map_or(5432, NonZeroU16::get),
            dbname: given(&self.dbname).or(url.dbname),
            login: url.user.zip(url.password),
            max_clients: given(&self.max_clients),
            pool: PoolConfig::default().patched(&file.pool).patched(&self.pool),
            admission: AdmissionConfig { transactions: Default::default(), ..inherited }.patched(&self.admission),
            breaker: BreakerConfig::default().patched(&file.breaker).patched(&self.breaker),
            notify: NotifyConfig::default().patched(&file.notify).patched(&self.notify),
        };
        if database.host.matches(':').count() == 1 {
            return Err("`host` cannot have a port in it: use `port`".into());
        }
        if database.pool.min > database.pool.size.get() {
            return Err(format!("pool.min ({}) is above pool.size ({})", database.pool.min, database.pool.size));
        }
        Ok(database)
    }
}

impl UserEntry {
    fn resolve(&self, folder: &Path) -> Result<User, String> {
        let password = match (given(&self.password), given(&self.password_file)) {
            (Some(_), Some(_)) => return Err("give `password` or `password_file`, not both".into()),
            (None, None) if self.admission.is_none() && self.max_clients.is_none() => {
                return Err("it needs a `password` or a `password_file`".into());
            }
            (password, None) => password,
            (None, Some(path)) => {
                let text = read_text(&folder.join(&path)).map_err(|cause| format!("{} {cause}", path.display()))?;
                Some(Password::parse(text.trim_end_matches(['\r', '\n']))?)
            }
        };
        Ok(User {
            password,
            max_clients: given(&self.max_clients),
            admission: UserAdmissionConfig::default().patched(&self.admission),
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
        assert_eq!((database.port, database.pool.size.get(), database.pool.min), (6000, 3, 2));
        assert_eq!(database.admission.transactions.bucket(), None);
    }

    #[test]
    fn errors_give_the_line_and_the_cause() {
        let error = |rest: &str| load(&format!("databases:\n  a: {{host: h}}\n{rest}")).unwrap_err();
        assert_eq!(error("pool:\n  sise: 3"), "line 4: unknown key `sise`; did you mean `size`?");
        assert_eq!(error("pool:\n  min: 1\n  size: 0"), "line 5: `0` is not a whole number above zero");
        assert_eq!(error("  b: {port: 1}"), "line 3: database `b`: it needs a `host` or a `url`");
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
        assert_eq!((&*database.host, database.port), ("::1", 5433));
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
