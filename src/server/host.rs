//! One PostgreSQL host: the pace of connects to it, and what the entries that lead there share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, counter};
use parking_lot::Mutex;

use super::calls::Calls;
use super::fleet::Fleet;
use super::health::Health;
use crate::admission::{Backoff, Gate, RetryBudget};
use crate::backend::{Backend, Failure, Login};
use crate::config::{self, BackoffConfig, BreakerConfig, ConnectsConfig, Database, ServerTlsConfig};
use crate::net::Address;
use crate::protocol::startup::FIRST_PID;

const TICK: Duration = Duration::from_millis(100);

/// The settings that belong to a host. Databases that agree on them share it; those that do not still share
/// its budget.
#[derive(Clone, PartialEq)]
pub struct HostConfig {
    pub host: config::Host,
    pub breaker: BreakerConfig,
    tls: ServerTlsConfig,
    connects: ConnectsConfig,
    backoff: BackoffConfig,
    retry_budget: f64,
}

impl HostConfig {
    pub fn all_of(database: &Database) -> Vec<Self> {
        let of = |host: &config::Host| Self {
            host: host.clone(),
            breaker: database.breaker.clone(),
            tls: database.server_tls.clone(),
            connects: database.admission.connects.clone(),
            backoff: database.admission.backoff.clone(),
            retry_budget: database.admission.retry_budget,
        };
        database.hosts.iter().map(of).collect()
    }
}

pub struct Host {
    pub config: HostConfig,
    pub address: Address,
    /// In metrics and logs.
    pub name: String,
    pub fleet: Arc<Fleet>,
    pub calls: Arc<Calls>,
    pub health: Health,
    is_pooler: AtomicBool,
    connects: Option<Gate>,
    retries: Mutex<RetryBudget>,
    connected: Counter,
    connect_failures: Counter,
    connect_retries: Counter,
}

impl Host {
    pub fn start(config: HostConfig, name: String, fleet: Arc<Fleet>) -> Arc<Self> {
        let now = Instant::now();
        let labels = [("server", name.clone())];
        let calls = Arc::new(Calls::new(config.breaker.slow_call.0, now));
        let host = Arc::new(Self {
            address: Address::new(&config.host.name, config.host.port).with_tls(&config.tls),
            connects: config.connects.bucket().map(|rate| Gate::new("admission.connects", &name, rate, usize::MAX)),
            retries: Mutex::new(RetryBudget::new(config.retry_budget, now)),
            health: Health::new(&name, &config.breaker, calls.clone()),
            is_pooler: AtomicBool::new(false),
            calls,
            connected: counter!("pgsluice_connects_total", &labels),
            connect_failures: counter!("pgsluice_connect_failures_total", &labels),
            connect_retries: counter!("pgsluice_connect_retries_total", &labels),
            config,
            name,
            fleet,
        });
        tokio::spawn(crate::net::vital(super::monitor::every(TICK, Arc::downgrade(&host), |host, now| {
            host.health.tick(now)
        })));
        host
    }

    /// Whether it is another pgsluice, to judge by the pids that it gives out.
    pub fn is_pooler(&self) -> bool {
        self.is_pooler.load(Relaxed)
    }

    pub fn backoff(&self, attempt: u32) -> Duration {
        Backoff::from(&self.config.backoff).delay(attempt, rand::random())
    }

    /// Waits until a connect may be tried, after so many have failed in a row.
    pub async fn pace_connect(&self, failures: u32) {
        if let Some(attempt) = failures.checked_sub(1) {
            tokio::time::sleep(self.backoff(attempt)).await;
            let start = self.retries.lock().book_retry(Instant::now());
            tokio::time::sleep_until(start.into()).await;
            self.connect_retries.increment(1);
        } else {
            self.retries.lock().first_try();
        }
        if let Some(gate) = &self.connects {
            gate.share_among(self.fleet.instances());
            // Pools bound the number of connects that wait, and their clients have deadlines of their own.
            while gate.pass(Instant::now() + Duration::from_secs(3600)).await.is_err() {}
        }
    }

    /// Connects now; `pace_connect` comes first.
    pub async fn connect(&self, login: &Login, parameters: &[(&str, &[u8])]) -> Result<Backend, Failure> {
        let connected = self.health.observe(Backend::connect(&self.address, login, parameters)).await;
        self.health.note_connect(connected.is_ok());
        match &connected {
            Ok(backend) => {
                self.connected.increment(1);
                self.is_pooler.store(backend.canceller.key.pid >= FIRST_PID, Relaxed);
            }
            Err(failure) => {
                self.connect_failures.increment(1);
                tracing::debug!(server = %self.address, user = ?login.user, %failure, "connect failed");
            }
        }
        connected
    }
}
