//! What all clients share: the count of their connections, and the registry through which they are found by pid.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use metrics::{Counter, counter};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use crate::admission::{Bucket, Gate};
use crate::auth::Authenticator;
use crate::cache::Cache;
use crate::config::{Config, LoginsConfig};
use crate::net::{Stream, Threads, Wire};
use crate::pool::{Pool, Pools};
use crate::protocol::PgError;
use crate::protocol::startup::{CancelKey, FIRST_PID};
use crate::session::{Mailbox, Signals};

type Registered = (Arc<Mailbox>, Arc<Pool>);

pub struct Frontend {
    pub pools: Pools,
    pub authenticator: Authenticator,
    pub threads: Arc<Threads>,
    pub cache: Arc<Cache>,
    max_clients: usize,
    /// Above `max_clients`, to leave room for cancels and for telling the rest why not.
    max_connections: usize,
    connections: AtomicUsize,
    clients: AtomicUsize,
    /// The overall gate under the empty name, and one for each database that sets its own.
    login_gates: HashMap<String, Gate>,
    /// In a storm each user's logins form a line, and the lines take turns. Unknown users share the one with no name.
    login_lines: HashMap<String, tokio::sync::Mutex<()>>,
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

fn too_many_clients() -> PgError {
    crate::pool::too_many_clients("max_clients", "the pooler")
}

impl Frontend {
    pub fn new(config: Arc<Config>, threads: Arc<Threads>, max_clients: usize, max_connections: usize) -> Self {
        let overall = &config.admission.logins;
        let gate = |(scope, logins): (&str, &LoginsConfig)| {
            Some((
                scope.into(),
                Gate::new("admission.logins", scope, logins.bucket()?, config.admission.queue.max_length),
            ))
        };
        let own = config.databases.iter().map(|(name, entry)| (&**name, &entry.admission.logins));
        let users = config.databases.values().flat_map(|entry| config.users_of(entry)).cloned();
        Self {
            login_gates: own.filter(|(_, logins)| *logins != overall).chain([("", overall)]).filter_map(gate).collect(),
            login_lines: users.chain([String::new()]).map(|user| (user, Default::default())).collect(),
            cache: Cache::new(&config.cache),
            pools: Pools::new(config.clone()),
            authenticator: Authenticator::default(),
            threads,
            max_clients,
            max_connections,
            connections: AtomicUsize::new(0),
            clients: AtomicUsize::new(0),
            registry: Mutex::default(),
            logins: counter!("pgsluice_logins_total"),
            failed_logins: counter!("pgsluice_login_failures_total"),
            failure_log: Bucket::for_log(),
            cancels: counter!("pgsluice_cancels_total"),
        }
    }

    pub fn accept(self: &Arc<Self>, stream: Stream) {
        let is_full = self.connections.fetch_add(1, Relaxed) >= self.max_connections;
        let seat = Seat { frontend: self.clone(), is_client: false, pid: 0 };
        if is_full {
            let mut refusal = Vec::new();
            self.refuse_login(&too_many_clients(), &mut refusal);
            return stream.send_and_close(&refusal);
        }
        tokio::spawn(super::login::log_in(Wire::new(stream), seat));
    }

    pub(super) fn refuse_login(&self, error: &PgError, out: &mut Vec<u8>) {
        self.failed_logins.increment(1);
        if self.failure_log.take(std::time::Instant::now()).is_ok() {
            tracing::warn!(%error, "refused a login");
        }
        error.write(out);
    }

    /// The gate that logins to a database pass, if any, and its settings.
    pub(super) fn login_gate(&self, database: &str) -> Option<(&Gate, &LoginsConfig)> {
        let config = &self.pools.config;
        match config.database(database).filter(|(_, entry)| entry.admission.logins != config.admission.logins) {
            Some((name, entry)) => Some((self.login_gates.get(name)?, &entry.admission.logins)),
            None => Some((self.login_gates.get("")?, &config.admission.logins)),
        }
    }

    pub(super) fn login_line(&self, user: &str) -> Option<&tokio::sync::Mutex<()>> {
        self.login_lines.get(user).or_else(|| self.login_lines.get(""))
    }

    pub(super) fn find(&self, pid: i32) -> Option<Registered> {
        self.registry.lock().get(&pid).cloned()
    }

    pub(super) fn cancel(&self, key: &CancelKey) {
        if let Some((mailbox, _)) =
            self.find(key.pid).filter(|(mailbox, _)| mailbox.key.secret.ct_eq(&key.secret).into())
        {
            self.cancels.increment(1);
            mailbox.raise(Signals::CANCEL);
        }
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
        let Frontend { clients, max_clients, .. } = &*self.frontend;
        self.is_client =
            clients.fetch_update(Relaxed, Relaxed, |count| (count < *max_clients).then_some(count + 1)).is_ok();
        if self.is_client { Ok(()) } else { Err(too_many_clients()) }
    }

    /// Gives the client a pid and a cancel key.
    pub fn register(&mut self, pool: &Arc<Pool>, secret_len: usize) -> Result<Arc<Mailbox>, PgError> {
        pool.client_arrived()?;
        let mut secret: Box<[u8]> = vec![0; secret_len].into();
        rand::fill(&mut secret);
        let mut registry = self.frontend.registry.lock();
        while self.pid == 0 || registry.contains_key(&self.pid) {
            self.pid = rand::random_range(FIRST_PID..=i32::MAX);
        }
        let mailbox = Arc::new(Mailbox::new(CancelKey { pid: self.pid, secret }));
        registry.insert(self.pid, (mailbox.clone(), pool.clone()));
        Ok(mailbox)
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
