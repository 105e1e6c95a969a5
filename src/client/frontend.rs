//! What all clients share: the count of their connections, and the registry through which they are found by pid.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use futures_util::future::OptionFuture;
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
use crate::net::{Origin, Stream, Threads, Wire};
use crate::pool::{Pool, Pools};
use crate::protocol::PgError;
use crate::protocol::startup::{CancelKey, Startup};
use crate::session::{Mailbox, Signals};

type Registered = (Arc<Mailbox>, Arc<Pool>);

pub struct Frontend {
    pub pools: Pools,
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
    pub seat: Seat,
    pub wire: Wire,
    pub startup: Startup,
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
            pools: Pools::new(config.clone()),
            authenticator: Authenticator::new(access),
            threads,
            console: OnceLock::new(),
            connections: AtomicUsize::new(0),
            clients: AtomicUsize::new(0),
            registry: Mutex::default(),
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
        self.mailboxes().iter().for_each(|mailbox| mailbox.raise(Signals::empty()));
    }

    pub fn accept(self: &Arc<Self>, stream: Stream) {
        let is_full = self.connections.fetch_add(1, Relaxed) >= self.lobby.load().max_connections;
        let seat = Seat { frontend: self.clone(), is_client: false, pid: 0 };
        if is_full {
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

    /// Returns whether the key is of a client here.
    pub(super) fn cancel(&self, key: &CancelKey) -> bool {
        if let Some((mailbox, _)) =
            self.find(key.pid).filter(|(mailbox, _)| mailbox.key.secret.ct_eq(&key.secret).into())
        {
            self.cancels.increment(1);
            mailbox.raise(Signals::CANCEL);
            return true;
        }
        false
    }

    pub fn mailboxes(&self) -> Vec<Arc<Mailbox>> {
        self.registry.lock().values().map(|(mailbox, _)| mailbox.clone()).collect()
    }

    pub fn client_count(&self) -> usize {
        self.clients.load(Relaxed)
    }
}

impl Seat {
    /// Counts the connection against `max_clients`.
    pub fn claim(&mut self) -> Result<(), PgError> {
        let (clients, max_clients) = (&self.frontend.clients, self.frontend.lobby.load().max_clients);
        self.is_client =
            clients.fetch_update(Relaxed, Relaxed, |count| (count < max_clients).then_some(count + 1)).is_ok();
        if self.is_client { Ok(()) } else { Err(too_many_clients()) }
    }

    /// Gives the client a pid and a cancel key.
    pub fn register(&mut self, pool: &Arc<Pool>, secret_len: usize) -> Result<Arc<Mailbox>, PgError> {
        pool.client_arrived()?;
        let mut secret: Box<[u8]> = vec![0; secret_len].into();
        rand::fill(&mut secret);
        let mut registry = self.frontend.registry.lock();
        while self.pid == 0 || registry.contains_key(&self.pid) {
            self.pid = super::peers::new_pid();
        }
        let mailbox = Arc::new(Mailbox::new(CancelKey { pid: self.pid, secret }));
        registry.insert(self.pid, (mailbox.clone(), pool.clone()));
        Ok(mailbox)
    }

    /// Hands over a connection that has been authenticated for the console, and has yet to be greeted.
    pub async fn into_console(self, wire: Wire, startup: Startup, rights: Rights) {
        let console = self.frontend.console.get().cloned();
        OptionFuture::from(
            console.as_ref().map(|console| console.send(Operator { seat: self, wire, startup, rights })),
        )
        .await;
    }

    pub fn move_to(&self, pool: &Arc<Pool>) {
        if let Some((_, registered)) = self.frontend.registry.lock().get_mut(&self.pid) {
            pool.client_moved_from(registered);
            *registered = pool.clone();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let registered = self.frontend.registry.lock().remove(&self.pid);
        registered.iter().for_each(|(_, pool)| pool.client_left());
        self.frontend.clients.fetch_sub(self.is_client.into(), Relaxed);
        self.frontend.connections.fetch_sub(1, Relaxed);
    }
}
