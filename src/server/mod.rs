//! One PostgreSQL host: its health and breaker, the pace of connects to it, and the service connections.

mod budget;
mod calls;
mod checkers;
mod monitor;
mod service;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use budget::{Budget, Place};
pub use calls::Meter;
use checkers::Checkers;
use metrics::{Counter, counter};
use parking_lot::Mutex;
pub use service::{Identity, Service};

use crate::admission::{Backoff, Breaker, BreakerState, Gate, RetryBudget, Trouble};
use crate::backend::{Backend, Failure, Login};
use crate::config::{BackoffConfig, BreakerConfig, ConnectsConfig, Database};
use crate::net::Address;
use crate::protocol::startup::FIRST_PID;

/// A server that takes longer than this over a health check or a login is not well.
const SLOW_CHECK: Duration = Duration::from_secs(1);

/// The settings that belong to a server. Databases that agree on them share it; those that do not still share
/// its budget.
#[derive(Clone, PartialEq)]
pub struct ServerConfig {
    pub address: Address,
    breaker: BreakerConfig,
    connects: ConnectsConfig,
    backoff: BackoffConfig,
    retry_budget: f64,
}

impl From<&Database> for ServerConfig {
    fn from(database: &Database) -> Self {
        Self {
            address: Address::new(&database.host, database.port).with_tls(&database.server_tls),
            breaker: database.breaker.clone(),
            connects: database.admission.connects.clone(),
            backoff: database.admission.backoff.clone(),
            retry_budget: database.admission.retry_budget,
        }
    }
}

pub struct Server {
    pub config: ServerConfig,
    /// In metrics and logs.
    name: String,
    pub budget: Arc<Budget>,
    /// It is another pgsluice, to judge by the pids that it gives out.
    is_pooler: AtomicBool,
    connects: Option<Gate>,
    retries: Mutex<RetryBudget>,
    breaker: Mutex<Breaker>,
    /// The breaker is closed. Spares the hot path the lock.
    is_closed: AtomicBool,
    /// Work has arrived since the monitor last looked.
    is_busy: AtomicBool,
    calls: Arc<calls::Calls>,
    checkers: Checkers,
    connected: Counter,
    connect_failures: Counter,
    connect_retries: Counter,
}

impl Server {
    pub fn start(config: ServerConfig, name: String, budget: Arc<Budget>) -> Arc<Self> {
        let now = Instant::now();
        let labels = [("server", name.clone())];
        let server = Arc::new(Self {
            connects: config.connects.bucket().map(|rate| Gate::new("admission.connects", &name, rate, usize::MAX)),
            retries: Mutex::new(RetryBudget::new(config.retry_budget, now)),
            breaker: Mutex::new(Breaker::new(config.breaker.enabled.then_some(config.breaker.trip_after), now)),
            is_closed: AtomicBool::new(true),
            is_busy: AtomicBool::new(false),
            is_pooler: AtomicBool::new(false),
            budget,
            calls: Arc::new(calls::Calls::new(config.breaker.slow_call.0, now)),
            checkers: Checkers::default(),
            connected: counter!("pgsluice_connects_total", &labels),
            connect_failures: counter!("pgsluice_connect_failures_total", &labels),
            connect_retries: counter!("pgsluice_connect_retries_total", &labels),
            config,
            name,
        });
        tokio::spawn(monitor::watch(server.clone()));
        server
    }

    /// How much of each pool may be in use, or why none may.
    #[inline]
    pub fn share(&self, now: Instant) -> Result<f64, Trouble> {
        if self.is_closed.load(Relaxed) {
            return Ok(1.0);
        }
        let breaker = self.breaker.lock();
        match breaker.state() {
            BreakerState::Open(trouble) => Err(trouble),
            _ => Ok(breaker.share(now)),
        }
    }

    /// False while the server is down, silent, or behind an open breaker.
    pub fn is_available(&self) -> bool {
        let breaker = self.breaker.lock();
        breaker.is_healthy() && !matches!(breaker.state(), BreakerState::Open(_))
    }

    /// False while the server is down or silent.
    pub fn is_answering(&self) -> bool {
        self.breaker.lock().is_healthy()
    }

    /// Keeps health checks going.
    #[inline]
    pub fn note_work(&self) {
        if !self.is_busy.load(Relaxed) {
            self.is_busy.store(true, Relaxed);
        }
    }

    pub fn meter(&self, backend: &Backend) -> Arc<Meter> {
        self.calls.meter(backend.canceller.key.pid)
    }

    /// About how many of our statements it is running.
    #[inline]
    pub fn active(&self) -> usize {
        self.calls.active()
    }

    pub fn is_pooler(&self) -> bool {
        self.is_pooler.load(Relaxed)
    }

    fn backoff(&self, attempt: u32) -> Duration {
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
            // Pools bound the number of connects that wait, and their clients have deadlines of their own.
            while gate.pass(Instant::now() + Duration::from_secs(3600)).await.is_err() {}
        }
    }

    /// Connects now; `pace_connect` comes first.
    pub async fn connect(&self, login: &Login, parameters: &[(&str, &[u8])]) -> Result<Backend, Failure> {
        let connected = self.observe(Backend::connect(&self.config.address, login, parameters)).await;
        match &connected {
            Ok(backend) => {
                self.connected.increment(1);
                self.is_pooler.store(backend.canceller.key.pid >= FIRST_PID, Relaxed);
            }
            Err(failure) => {
                self.connect_failures.increment(1);
                tracing::debug!(server = %self.config.address, user = ?login.user, %failure, "connect failed");
            }
        }
        connected
    }

    /// Logs in and out with a client's password. Neither the pace of connects nor the breaker hears of it.
    pub async fn try_login(&self, login: &Login) -> Result<(), Failure> {
        let _place = self.budget.take();
        Backend::connect(&self.config.address, login, &[]).await?.close(true).await;
        Ok(())
    }

    /// Runs something that a healthy server answers quickly, and tells the breaker how it went.
    async fn observe<T>(&self, exchange: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let start = Instant::now();
        let mut exchange = std::pin::pin!(exchange);
        let (result, is_late) = match tokio::time::timeout(SLOW_CHECK, &mut exchange).await {
            Ok(result) => (result, false),
            Err(_) => {
                self.check_failed(Trouble::Silent, start, &"no answer within a second");
                (exchange.await, true)
            }
        };
        match &result {
            _ if is_late => {}
            Err(failure) if failure.is_outage() => self.check_failed(Trouble::Down, Instant::now(), failure),
            Err(Failure::Io(_)) => {}
            _ => {
                let mut breaker = self.breaker.lock();
                if !breaker.is_healthy() {
                    tracing::info!(server = %self.config.address, "the server answers again");
                }
                breaker.check_passed(Instant::now());
            }
        }
        result
    }

    fn check_failed(&self, trouble: Trouble, since: Instant, cause: &dyn std::fmt::Display) {
        let mut breaker = self.breaker.lock();
        if breaker.is_healthy() {
            tracing::warn!(server = %self.config.address, %cause, "the server is not answering");
        }
        breaker.check_failed(trouble, since);
    }
}
