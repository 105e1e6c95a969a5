//! One entry of `databases`: its own keys go before its URL's, and those before the file's overall ones.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::Path;
use std::time::Duration;

use super::choices::Target;
use super::places::{Host, HostEntry, POSTGRES_PORT};
use super::schema::*;
use super::security::*;
use super::setting::{Located, Setting, entries};
use super::url::Url;
use super::value::{Given, List, Password, given};

#[derive(Clone, Debug, PartialEq)]
pub struct Database {
    /// Never empty.
    pub hosts: Vec<Host>,
    pub target: Target,
    pub max_lag: Option<Duration>,
    pub failover_wait: Duration,
    /// The name on the server, if it is not the one that clients ask for.
    pub dbname: Option<String>,
    /// The credentials in its URL, which hold for this database only.
    pub login: Option<(String, Password)>,
    /// Every client reaches the server as this user.
    pub user: Option<String>,
    /// That user's password, for the server only.
    pub password: Option<Password>,
    /// Defaults for its clients' sessions, with names in lower case.
    pub settings: Vec<(String, Vec<u8>)>,
    pub max_clients: Option<NonZeroUsize>,
    pub auth: LookupConfig,
    pub server_tls: ServerTlsConfig,
    /// Without any user's overrides, or any ceiling applied: see `Config::pool_of`. Here `max_size` is its own.
    pub pool: PoolConfig,
    /// Here `transactions` is the database's own bucket, in addition to the overall one.
    pub admission: AdmissionConfig,
    pub breaker: BreakerConfig,
    pub notify: NotifyConfig,
}

entries! {
    #[derive(Default)]
    pub struct DatabaseEntry {
        /// A `postgres://` URL, in place of the keys that it covers. Its user may log in to this entry with its password.
        url: Option<Given<Url>>,
        /// A name, an address, or the folder of a Unix socket.
        host: Option<Given<HostEntry>>,
        /// Several servers, each as `host` or `host:port`.
        hosts: Option<List<HostEntry>>,
        /// For hosts without one of their own; 5432 unless set.
        port: Option<Given<NonZeroU16>>,
        /// Which of the hosts may serve; `primary` with several hosts and `any` with one, unless set.
        target: Option<Given<Target>>,
        /// A standby that is further behind is not used; 10s unless set.
        max_lag: Option<Given<Option<Duration>>>,
        /// How long clients are held while there is no primary; 30s unless set.
        failover_wait: Option<Given<Duration>>,
        /// The name on the server, if it differs.
        dbname: Option<Given<String>>,
        /// Every client reaches the server as this user.
        user: Option<Given<String>>,
        /// That user's password on the server, if it is not in `users`.
        password: Option<Given<Password>>,
        /// Defaults for its clients' sessions, such as `timezone`.
        settings: Option<BTreeMap<Given<String>, Given<String>>>,
        /// The most clients at once in this entry.
        max_clients: Option<Given<NonZeroUsize>>,
        /// How its users are looked up.
        auth: Option<Located<LookupPatch>>,
        /// Overrides for TLS to its servers.
        server_tls: Option<Located<ServerTlsPatch>>,
        /// Overrides for its pools.
        pool: Option<Located<PoolPatch>>,
        /// Overrides. Here `transactions` is a bucket of its own, as well as the overall one.
        admission: Option<Located<AdmissionPatch>>,
        /// Overrides for its breaker.
        breaker: Option<Located<BreakerPatch>>,
        /// Overrides for its listeners.
        notify: Option<Located<NotifyPatch>>,
    }
}

impl Database {
    pub fn user_in_url(&self) -> Option<&String> {
        self.login.as_ref().map(|(user, _)| user)
    }
}

/// Defaults for a session, as a client would send them.
pub(super) fn session_settings(
    given: &Option<BTreeMap<Given<String>, Given<String>>>,
) -> impl Iterator<Item = (String, Vec<u8>)> {
    given.iter().flatten().map(|(name, value)| (name.0.to_lowercase(), value.0.clone().into()))
}

impl From<Url> for DatabaseEntry {
    fn from(url: Url) -> Self {
        Self { url: Some(Given(url)), ..Self::default() }
    }
}

impl DatabaseEntry {
    fn hosts(&self, url: &Url) -> Result<Vec<Host>, String> {
        let port = given(&self.port);
        let entries = match (given(&self.host), &self.hosts) {
            (Some(_), Some(_)) => return Err("give `host` or `hosts`, not both".into()),
            (Some(HostEntry { port: Some(_), .. }), _) => {
                return Err("`host` cannot have a port in it: use `port`".into());
            }
            (Some(host), None) => {
                vec![HostEntry { port: port.or(url.hosts.first().and_then(|host| host.port)), ..host }]
            }
            (None, Some(List(hosts))) => hosts.clone(),
            (None, None) => {
                url.hosts.iter().map(|host| HostEntry { port: port.or(host.port), ..host.clone() }).collect()
            }
        };
        let port = port.map_or(POSTGRES_PORT, NonZeroU16::get);
        let hosts: Vec<_> = entries.into_iter().map(|entry| entry.or_port(port)).collect();
        match hosts.iter().enumerate().find(|(index, host)| hosts[..*index].contains(host)) {
            Some((_, host)) => Err(format!("{host} is listed twice")),
            None if hosts.is_empty() => Err("it needs a `host`, `hosts` or a `url`".into()),
            None => Ok(hosts),
        }
    }

    /// Of `changes`, only the sections that tune a database count.
    pub(super) fn resolve(&self, overall: &Config, changes: &[&Self], folder: &Path) -> Result<Database, String> {
        let url = given(&self.url).unwrap_or_default();
        let hosts = self.hosts(&url)?;
        let inherited = overall.admission.clone();
        let AuthConfig { query, user, dbname, .. } = overall.auth.clone();
        let settings = url.settings.into_iter().chain(session_settings(&self.settings));
        let mut server_tls = overall.server_tls.clone().patched(&Some(url.tls.into()));
        server_tls.mode = server_tls.mode.max(url.least_mode.unwrap_or(server_tls.mode));
        let mut database = Database {
            target: given(&self.target).or(url.target).unwrap_or(if hosts.len() > 1 {
                Target::Primary
            } else {
                Target::Any
            }),
            hosts,
            max_lag: Some(Duration::from_secs(10)).patched(&self.max_lag),
            failover_wait: Duration::from_secs(30).patched(&self.failover_wait),
            dbname: given(&self.dbname).or(url.dbname),
            login: url.user.zip(url.password),
            user: given(&self.user),
            password: given(&self.password),
            settings: BTreeMap::from_iter(settings).into_iter().collect(),
            max_clients: given(&self.max_clients),
            auth: LookupConfig { query, user, dbname }.patched(&self.auth),
            server_tls: server_tls.patched(&self.server_tls).anchored(folder),
            pool: PoolConfig { max_size: None, ..overall.pool.clone() },
            admission: AdmissionConfig { transactions: Default::default(), ..inherited },
            breaker: overall.breaker.clone(),
            notify: overall.notify.clone(),
        };
        for layer in [self].iter().chain(changes) {
            database.pool = database.pool.patched(&layer.pool);
            database.admission = database.admission.patched(&layer.admission);
            database.breaker = database.breaker.patched(&layer.breaker);
            database.notify = database.notify.patched(&layer.notify);
        }
        database.server_tls.check()?;
        if database.password.is_some() && database.user.is_none() {
            return Err("`password` needs a `user` beside it".into());
        }
        if database.pool.min > database.pool.size.get() {
            return Err(format!("pool.min ({}) is above pool.size ({})", database.pool.min, database.pool.size));
        }
        Ok(database)
    }
}
