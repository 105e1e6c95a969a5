//! What all clients share: the count of their connections, and the registry through which they are found by pid.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use metrics::{Counter, counter};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::mpsc;

use super::Entrance;
use super::lobby::Lobby;
use crate::admission::Bucket;
use crate::auth::{Access, Authenticator};
use crate::cache::Cache;
use crate::config::Config;
use crate::net::{Origin, Stragglers, Stream, Threads, Wire};
use crate::pool::{Pool, Pools};
use crate::protocol::startup::{CancelKey, Replication, Startup};
use crate::protocol::{PgError, code};
use crate::session::{Mailbox, Signals};

const MAX_OPERATORS: usize = 100;

/// A connection that has logged in.
#[derive(Clone)]
pub struct Visitor {
    pub mailbox: Arc<Mailbox>,
    pub origin: Origin,
    pub replication: Option<Replication>,
}

#[derive(Clone)]
pub struct Registered {
    pub visitor: Visitor,
    pub pool: Arc<Pool>,
}

pub struct Frontend {
    pub pools: Arc<Pools>,
    pub authenticator: Authenticator,
    pub threads: Arc<Threads>,
    pub cache: Arc<Cache>,
    /// Where logins to the console go.
    pub console: OnceLock<mpsc::Sender<Operator>>,
    pub entrance: ArcSwap<Entrance>,
    pub(super) lobby: ArcSwap<Lobby>,
    pub(super) connections: AtomicUsize,
    clients: AtomicUsize,
    registry: Mutex<HashMap<i32, Registered>>,
    /// The console's clients, each with its user. It is locked after the registry.
    operators: Mutex<HashMap<i32, (Visitor, String)>>,
    /// Connections that have yet to log in, by whether they count against `max_clients`.
    pub(super) unseated: Stragglers,
    pub(super) seated: Stragglers,
    pub(super) logins: Counter,
    failed_logins: Counter,
    failure_log: Bucket,
    cancels: Counter,
}

/// One connection's place in the counts and the registry.
pub struct Seat {
    pub frontend: Arc<Frontend>,
    is_client: bool,
    pid: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    ReadOnly,
    Admin,
}

/// A client of the console.
pub struct Operator {
    _seat: Seat,
    pub wire: Wire,
    pub mailbox: Arc<Mailbox>,
    pub user: String,
    pub rights: Rights,
}

pub(super) fn too_many_clients() -> PgError {
    crate::pool::too_many_clients("max_clients", "the pooler")
}

impl Frontend {
    pub fn new(
        config: Arc<Config>,
        entrance: Entrance,
        access: Access,
        threads: Arc<Threads>,
        max_clients: usize,
        max_connections: usize,
    ) -> Self {
        Self {
            entrance: ArcSwap::from_pointee(entrance),
            lobby: ArcSwap::from_pointee(Lobby::new(config.clone(), max_clients, max_connections, None)),
            cache: Cache::new(&config.cache),
            pools: Arc::new(Pools::new(config.clone())),
            authenticator: Authenticator::new(access),
            threads,
            console: OnceLock::new(),
            connections: AtomicUsize::new(0),
            clients: AtomicUsize::new(0),
            registry: Mutex::default(),
            operators: Mutex::default(),
            unseated: Stragglers::older_than(Duration::from_secs(2)),
            seated: Stragglers::older_than(Duration::from_secs(5)),
            logins: counter!("pgsluice_logins_total"),
            failed_logins: counter!("pgsluice_login_failures_total"),
            failure_log: Bucket::for_log(),
            cancels: counter!("pgsluice_cancels_total"),
        }
    }

    /// The settings in force.
    pub fn config(&self) -> Arc<Config> {
        self.pools.config()
    }

    /// Puts new settings in force. Each client follows when it next has no backend.
    pub fn reload(&self, config: Arc<Config>, max_clients: usize, max_connections: usize) {
        let lobby = Lobby::new(config.clone(), max_clients, max_connections, Some(&self.lobby.load()));
        self.lobby.store(Arc::new(lobby));
        self.cache.reload(&config.cache);
        self.renew_pools(config);
    }

    /// Gives every pool these settings, and the secret that is now in force.
    pub fn renew_pools(&self, config: Arc<Config>) {
        self.pools.reload(config.clone(), |database, user| self.authenticator.secret(&config, database, user));
        self.cache.keep_only(&self.pools.all());
        self.pools.all().iter().for_each(|pool| self.appoint_service_user(pool));
        self.mailboxes().iter().for_each(|mailbox| mailbox.raise(Signals::empty()));
    }

    pub fn accept(self: &Arc<Self>, stream: Stream) {
        let is_full = self.connections.fetch_add(1, Relaxed) >= self.lobby.load().max_connections;
        let seat = Seat { frontend: self.clone(), is_client: false, pid: 0 };
        if is_full && !self.unseated.evict() && !self.seated.evict() {
            let mut refusal = Vec::new();
            self.refuse_login(None, &too_many_clients(), &mut refusal);
            return stream.send_and_close(&refusal);
        }
        tokio::spawn(super::login::log_in(Wire::new(stream), seat));
    }

    pub(super) fn refuse_login(&self, origin: Option<&Origin>, error: &PgError, out: &mut Vec<u8>) {
        self.failed_logins.increment(1);
        if self.failure_log.take(std::time::Instant::now()).is_ok() {
            tracing::warn!(client = origin.map(tracing::field::display), %error, "refused a login");
        }
        error.write(out);
    }

    /// Waits for a login's turn.
    pub(super) async fn pace_login(&self, database: &str, user: &str) -> Result<(), PgError> {
        self.lobby.load_full().pace(database, user).await
    }

    pub(super) fn find(&self, pid: i32) -> Option<Registered> {
        self.registry.lock().get(&pid).cloned()
    }

    /// Of a client of a pool or of the console.
    pub fn mailbox(&self, pid: i32) -> Option<Arc<Mailbox>> {
        let operator = || self.operators.lock().get(&pid).map(|(visitor, _)| visitor.clone());
        self.find(pid).map(|client| client.visitor).or_else(operator).map(|visitor| visitor.mailbox)
    }

    /// Returns whether the key is of a client here.
    pub(super) fn cancel(&self, key: &CancelKey) -> bool {
        let mailbox = self.mailbox(key.pid).filter(|mailbox| mailbox.key.secret.ct_eq(&key.secret).into());
        let Some(mailbox) = mailbox else { return false };
        self.cancels.increment(1);
        mailbox.raise(Signals::CANCEL);
        true
    }

    pub fn mailboxes(&self) -> Vec<Arc<Mailbox>> {
        self.registry.lock().values().map(|client| client.visitor.mailbox.clone()).collect()
    }

    pub fn clients(&self) -> Vec<Registered> {
        self.registry.lock().values().cloned().collect()
    }

    pub fn operators(&self) -> Vec<(Visitor, String)> {
        self.operators.lock().values().cloned().collect()
    }

    /// Those that are logging in, and the console's, included.
    pub fn connection_count(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub fn max_clients(&self) -> usize {
        self.lobby.load().max_clients
    }
}

impl Seat {
    /// Counts the connection against `max_clients`.
    pub fn claim(&mut self) -> Result<(), PgError> {
        let (clients, max_clients) = (&self.frontend.clients, self.frontend.lobby.load().max_clients);
        if clients.fetch_update(Relaxed, Relaxed, |count| (count < max_clients).then_some(count + 1)).is_err() {
            if !self.frontend.seated.evict() {
                return Err(too_many_clients());
            }
            clients.fetch_add(1, Relaxed);
        }
        self.is_client = true;
        Ok(())
    }

    /// Gives the client a pid and a cancel key.
    pub fn register(&mut self, pool: &Arc<Pool>, startup: &Startup, origin: Origin) -> Result<Arc<Mailbox>, PgError> {
        if self.frontend.pools.is_disabled(&pool.database) {
            let error = PgError::fatal(code::REFUSED, format_args!("database \"{}\" is disabled", pool.database));
            return Err(error.with_hint("Retry once an operator has run ENABLE on the console."));
        }
        pool.client_arrived()?;
        Ok(self.enrol(startup, origin, |registry, _, visitor| {
            registry.insert(visitor.mailbox.key.pid, Registered { visitor, pool: pool.clone() });
        }))
    }

    /// Hands over a connection that has been authenticated for the console, and has yet to be greeted.
    pub async fn into_console(mut self, wire: Wire, startup: Startup, origin: Origin, rights: Rights) {
        let frontend = self.frontend.clone();
        let Some(console) = frontend.console.get().filter(|_| frontend.operators.lock().len() < MAX_OPERATORS) else {
            let error = PgError::fatal(code::TOO_MANY_CONNECTIONS, "too many clients for the console");
            return super::login::refuse(wire, &frontend, &origin, &error).await;
        };
        let mailbox = self.enrol(&startup, origin, |_, operators, visitor| {
            operators.insert(visitor.mailbox.key.pid, (visitor, startup.user.clone()));
        });
        *mailbox.presence.settings.lock() = Some(startup.settings.into_iter().collect());
        _ = console.send(Operator { _seat: self, wire, mailbox, user: startup.user, rights }).await;
    }

    fn enrol(
        &mut self,
        startup: &Startup,
        origin: Origin,
        enter: impl FnOnce(&mut HashMap<i32, Registered>, &mut HashMap<i32, (Visitor, String)>, Visitor),
    ) -> Arc<Mailbox> {
        let mut secret: Box<[u8]> = vec![0; startup.cancel_secret_len()].into();
        rand::fill(&mut secret);
        let (mut registry, mut operators) = (self.frontend.registry.lock(), self.frontend.operators.lock());
        while self.pid == 0 || registry.contains_key(&self.pid) || operators.contains_key(&self.pid) {
            self.pid = super::peers::new_pid();
        }
        let mailbox = Arc::new(Mailbox::new(CancelKey { pid: self.pid, secret }));
        enter(
            &mut registry,
            &mut operators,
            Visitor { mailbox: mailbox.clone(), origin, replication: startup.replication },
        );
        mailbox
    }

    pub fn move_to(&self, pool: &Arc<Pool>) {
        if let Some(registered) = self.frontend.registry.lock().get_mut(&self.pid) {
            pool.client_moved_from(&registered.pool);
            registered.pool = pool.clone();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let registered = self.frontend.registry.lock().remove(&self.pid);
        match registered {
            Some(client) => {
                client.pool.client_left();
                if std::thread::panicking() {
                    client.pool.site.hub.forget(&client.visitor.mailbox);
                }
            }
            None => _ = self.frontend.operators.lock().remove(&self.pid),
        }
        self.frontend.clients.fetch_sub(self.is_client.into(), Relaxed);
        self.frontend.connections.fetch_sub(1, Relaxed);
    }
}
