//! The settings file as a whole, and the sections on pooling and admission, with their defaults.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use super::cache::CacheConfig;
use super::choices::{LogFormat, Mode};
use super::classes::{ClassConfig, ClassEntry};
use super::database::{Database, DatabaseEntry};
use super::places::{FileMode, Host, Listen};
use super::security::{AdminConfig, AuthConfig, ProxyProtocolConfig, ServerTlsConfig, TlsConfig};
use super::setting::*;
use super::source::Source;
use super::user::{User, UserEntry};
use super::value::{Auto, Batching, Given, PerSecond, above_zero};
use crate::admission::{Backoff, Rate};

pub type Entries<T> = BTreeMap<Given<String>, Located<T>>;

sections! {
    Config, File {
        /// Where clients connect: addresses with a port, and folders for a Unix socket.
        listen: Vec<Listen>,
        /// An upper bound: threads are used only when they are needed. `auto` is the number of cores.
        threads: Auto<NonZeroUsize> = "auto",
        /// How many threads are in use however light the load.
        min_threads: NonZeroUsize = "1",
        /// The most clients at once. `auto` is what the open-file limit allows.
        max_clients: Auto<NonZeroUsize> = "auto",
        /// Lets other processes listen on the same port, so that a new one can start while the old one drains.
        reuse_port: bool = "false",
        /// After TERM, how long new clients are still accepted while `/readyz` fails.
        shutdown_delay: Duration = "0s",
        /// How long a shutdown waits for work in progress.
        shutdown_grace: Duration = "25s",
        /// A file to write the process ID to.
        pid_file: Option<PathBuf> = "off",
        /// There is one pool for each database and user.
        pool: PoolConfig,
        /// Token buckets and queues. Rates are per second.
        admission: AdmissionConfig,
        /// There is one circuit breaker for each server.
        breaker: BreakerConfig,
        /// LISTEN and NOTIFY.
        notify: NotifyConfig,
        /// The result cache holds nothing unless a hint or a rule asks.
        cache: CacheConfig,
        /// TLS from clients.
        tls: TlsConfig,
        /// TLS to servers. The parameters of a database's `url` go before these.
        server_tls: ServerTlsConfig,
        /// How clients log in.
        auth: AuthConfig,
        /// Who may use the console.
        admin: AdminConfig,
        /// Several instances in front of the same servers.
        fleet: FleetConfig,
        /// Clients' addresses behind a load balancer.
        proxy_protocol: ProxyProtocolConfig,
        /// For the folders in `listen`.
        unix_socket: UnixSocketConfig,
        /// Metrics, health checks and the status page.
        http: HttpConfig,
        /// The log.
        log: LogConfig,
    } + {
        pub databases: BTreeMap<String, Database>,
        pub users: BTreeMap<String, User>,
        pub classes: Vec<ClassConfig>,
        pub(super) source: Source,
    } from {
        /// By the name that clients ask for; `"*"` serves any other name. This is the only required setting.
        pub(super) databases: Option<Entries<DatabaseEntry>>,
        /// By the name that clients log in with.
        pub(super) users: Option<Entries<UserEntry>>,
        /// A request takes the class that its hint names, or else the first that matches.
        pub(super) classes: Option<Vec<Located<ClassEntry>>>,
        /// What `pgsluice import` could not carry over. A file is refused until this key is deleted.
        pub(super) not_imported: Option<Located<Vec<Given<String>>>>,
    }
    PoolConfig, PoolPatch {
        /// For how long a client holds a backend.
        mode: Mode = "transaction",
        /// A hard cap on connections that carry clients' statements.
        size: NonZeroUsize = "20",
        /// A ceiling on `size`, wherever that is given. A user's replaces the overall one, and a database's holds as well.
        max_size: Option<NonZeroUsize> = "off",
        /// Backends that are kept open however light the load.
        min: usize = "0",
        /// When a backend is replaced. Each draws its own time from the last fifth of this.
        #[serde(default, deserialize_with = "above_zero")]
        max_lifetime: Duration = "1h",
        /// Closes unused backends, down to `min`.
        #[serde(default, deserialize_with = "above_zero")]
        idle_timeout: Duration = "10m",
        /// Sends several clients' quick pure reads to one backend at once. `always` does so even if it does not help.
        batch: Batching = "true",
        /// Runs identical pure reads that are waiting only once.
        merge: bool = "true",
        /// Cancels a statement that runs for longer.
        statement_timeout: Option<Duration> = "off",
        /// Disconnects a client whose transaction lasts longer.
        transaction_timeout: Option<Duration> = "off",
        /// Disconnects a client that is idle inside a transaction for longer.
        idle_in_transaction_timeout: Option<Duration> = "off",
        /// Disconnects a client that is idle outside a transaction for longer.
        client_idle_timeout: Option<Duration> = "off",
    }
    AdmissionConfig, AdmissionPatch {
        /// Paces transactions.
        transactions: TransactionsConfig,
        /// Paces clients' logins.
        logins: LoginsConfig,
        /// Paces new backend connections, for each server.
        connects: ConnectsConfig,
        /// For each bucket and each pool.
        queue: QueueConfig,
        /// For connects and the breaker's probes.
        backoff: BackoffConfig,
        /// Retries of connects as a share of first tries. Two a second are always allowed.
        retry_budget: f64 = "0.1",
        /// Fair shares, bulkheads, shedding and the adaptive limit.
        adaptive: bool = "true",
        /// This instance's connections to one server. `auto` stays below the server's `max_connections`.
        server_budget: Auto<NonZeroUsize> = "auto",
    }
    UserAdmissionConfig, UserAdmissionPatch {
        /// A bucket of the user's own, as well as the database's and the overall one.
        transactions: TransactionsConfig,
    }
    TransactionsConfig, TransactionsPatch {
        /// Transactions a second.
        rate: Option<PerSecond> = "unlimited",
        /// How many transactions may start at once. `auto` is a tenth of the rate.
        burst: Auto<NonZeroU32> = "auto",
    }
    LoginsConfig, LoginsPatch {
        /// Logins a second.
        rate: Option<PerSecond> = "2000",
        /// How many logins may start at once.
        burst: Auto<NonZeroU32> = "200",
        /// The most that a login is delayed at random once the bucket is empty.
        jitter: Duration = "250ms",
    }
    ConnectsConfig, ConnectsPatch {
        /// Connects a second.
        rate: Option<PerSecond> = "50",
        /// How many connects may start at once.
        burst: Auto<NonZeroU32> = "5",
    }
    QueueConfig, QueuePatch {
        /// A request that has waited this long is refused.
        #[serde(default, deserialize_with = "above_zero")]
        max_wait: Duration = "15s",
        /// A request that finds this many waiting is refused.
        max_length: usize = "20000",
    }
    BackoffConfig, BackoffPatch {
        /// The delay that retries start from.
        #[serde(default, deserialize_with = "above_zero")]
        base: Duration = "50ms",
        /// The longest delay.
        #[serde(default, deserialize_with = "above_zero")]
        cap: Duration = "1s",
    }
    BreakerConfig, BreakerPatch {
        /// Without it, clients wait for `admission.queue.max_wait` while a server is down.
        enabled: bool = "true",
        /// How long the database must be down or slowed before clients are refused.
        #[serde(default, deserialize_with = "above_zero")]
        trip_after: Duration = "5s",
        /// The time that most statements must exceed for the database to count as slowed. `auto` learns it for each
        /// statement shape.
        #[serde(default, deserialize_with = "above_zero")]
        slow_call: Auto<Duration> = "auto",
        /// Answers `SELECT 1` during an outage, so that Django keeps its connections.
        answer_select_1: bool = "false",
    }
    NotifyConfig, NotifyPatch {
        /// Delays each listener's notifications by up to this, at random.
        jitter: Duration = "0s",
    }
    FleetConfig, FleetPatch {
        /// Connections to each server, of all instances together.
        max_connections: Option<NonZeroUsize> = "off",
        /// The instances that a cancel request may be passed on to. A name stands for all of its addresses.
        peers: Vec<Host>,
        /// The most that a start is delayed at random. `auto` is 2s in a fleet, and else none.
        start_jitter: Auto<Duration> = "auto",
    }
    UnixSocketConfig, UnixSocketPatch {
        /// The socket's permissions.
        mode: FileMode = "0777",
        /// The socket's group.
        group: Option<String> = "off",
        /// The number in the socket's name. `auto` is the first TCP port in `listen`, or else 6432.
        port: Auto<NonZeroU16> = "auto",
    }
    HttpConfig, HttpPatch {
        /// Where to serve `/`, `/metrics`, `/healthz` and `/readyz`, such as `127.0.0.1:9127`.
        listen: Option<SocketAddr> = "off",
    }
    LogConfig, LogPatch {
        /// Lines for people, or one JSON object for each event.
        format: LogFormat = "text",
        /// The least important events that are logged.
        level: tracing::Level = "info",
        /// A file to append to. A reload opens it again, for log rotation.
        file: Option<PathBuf> = "off",
        /// Whether the log goes to standard error, with or without a `file`.
        stderr: bool = "true",
    }
}

macro_rules! buckets {
    ($($name:ident),*) => {$(
        impl $name {
            /// `None` if it is unlimited. An automatic burst is a tenth of a second's worth.
            pub fn bucket(&self) -> Option<Rate> {
                let PerSecond(per_second) = self.rate?;
                let automatic = NonZeroU32::new((per_second / 10.0) as u32).unwrap_or(NonZeroU32::MIN);
                Some(Rate { per_second, burst: self.burst.0.unwrap_or(automatic) })
            }
        }
    )*};
}

buckets!(TransactionsConfig, LoginsConfig, ConnectsConfig);

impl From<&BackoffConfig> for Backoff {
    fn from(config: &BackoffConfig) -> Self {
        Self { base: config.base, cap: config.cap }
    }
}
