//! One PostgreSQL host: its health and breaker, and the pace of connects to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, counter, gauge};
use parking_lot::Mutex;

use super::calls::Calls;
use super::fleet::Fleet;
use crate::admission::{Backoff, Breaker, BreakerState, Gate, RetryBudget, Trouble};
use crate::backend::{Backend, Failure, Login};
use crate::config::{self, BackoffConfig, BreakerConfig, ConnectsConfig, Database, ServerTlsConfig};
use crate::net::Address;
use crate::protocol::startup::FIRST_PID;

/// A server that takes longer than this over a health check or a login is not well.
const SLOW_CHECK: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);
const FAILURE_MEMORY: Duration = Duration::from_secs(2);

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
    /// It is another pgsluice, to judge by the pids that it gives out.
    pub is_pooler: AtomicBool,
    connects: Option<Gate>,
    retries: Mutex<RetryBudget>,
    health: Mutex<Health>,
    /// The breaker is closed. Spares the hot path the lock.
    is_closed: AtomicBool,
    connected: Counter,
    connect_failures: Counter,
    connect_retries: Counter,
    trips: Counter,
    state_gauge: Gauge,
    up: Gauge,
}

struct Health {
    breaker: Breaker,
    published: BreakerState,
    /// Since when it has said nothing at all, not even late or to refuse.
    mute_since: Option<Instant>,
    /// It is down or mute. One that answers late is not well, but is there.
    is_absent: bool,
    connect_failed: Option<Instant>,
}

impl Host {
    pub fn start(config: HostConfig, name: String, fleet: Arc<Fleet>) -> Arc<Self> {
        let now = Instant::now();
        let labels = [("server", name.clone())];
        let breaker = Breaker::new(config.breaker.enabled.then_some(config.breaker.trip_after), now);
        let host = Arc::new(Self {
            address: Address::new(&config.host.name, config.host.port).with_tls(&config.tls),
            connects: config.connects.bucket().map(|rate| Gate::new("admission.connects", &name, rate, usize::MAX)),
            retries: Mutex::new(RetryBudget::new(config.retry_budget, now)),
            health: Mutex::new(Health {
                published: breaker.state(),
                breaker,
                mute_since: None,
                is_absent: false,
                connect_failed: None,
            }),
            is_closed: AtomicBool::new(true),
            is_pooler: AtomicBool::new(false),
            calls: Arc::new(Calls::new(config.breaker.slow_call.0, now)),
            connected: counter!("pgsluice_connects_total", &labels),
            connect_failures: counter!("pgsluice_connect_failures_total", &labels),
            connect_retries: counter!("pgsluice_connect_retries_total", &labels),
            trips: counter!("pgsluice_breaker_trips_total", &labels),
            state_gauge: gauge!("pgsluice_breaker_state", &labels),
            up: gauge!("pgsluice_server_up", &labels),
            config,
            name,
            fleet,
        });
        host.up.set(1);
        host.state_gauge.set(0);
        tokio::spawn(super::monitor::every(TICK, Arc::downgrade(&host), Self::tick));
        host
    }

    fn tick(&self, now: Instant) {
        self.change_breaker(|breaker| {
            if let Some(is_slow) = self.calls.sample(now, breaker.evidence_from()) {
                breaker.sample(is_slow, now);
            }
            breaker.tick(now);
        });
    }

    pub fn change_breaker(&self, change: impl FnOnce(&mut Breaker)) {
        let (mut health, server) = (self.health.lock(), &self.name);
        change(&mut health.breaker);
        self.up.set(u8::from(health.breaker.is_healthy()));
        let state = health.breaker.state();
        self.is_closed.store(state == BreakerState::Closed, Relaxed);
        match state {
            _ if std::mem::replace(&mut health.published, state) == state => {}
            BreakerState::Closed => {
                self.state_gauge.set(0);
                tracing::info!(%server, "breaker closed");
            }
            BreakerState::HalfOpen => {
                self.state_gauge.set(1);
                tracing::info!(%server, "breaker half-open: ramping up");
            }
            BreakerState::Open(trouble) => {
                self.state_gauge.set(2);
                self.trips.increment(1);
                tracing::warn!(%server, ?trouble, "breaker opened");
            }
        }
    }

    pub fn breaker<T>(&self, read: impl FnOnce(&Breaker) -> T) -> T {
        read(&self.health.lock().breaker)
    }

    /// How much of each pool may be in use, or why none may.
    #[inline]
    pub fn share(&self, now: Instant) -> Result<f64, Trouble> {
        if self.is_closed.load(Relaxed) {
            return Ok(1.0);
        }
        self.breaker(|breaker| match breaker.state() {
            BreakerState::Open(trouble) => Err(trouble),
            _ => Ok(breaker.share(now)),
        })
    }

    pub fn is_tripped(&self) -> bool {
        self.breaker(|breaker| matches!(breaker.state(), BreakerState::Open(_)))
    }

    /// False while it is down or silent.
    pub fn is_answering(&self) -> bool {
        self.breaker(Breaker::is_healthy)
    }

    pub fn is_absent(&self) -> bool {
        self.health.lock().is_absent
    }

    pub fn mute_for(&self, now: Instant) -> Duration {
        let since = self.health.lock().mute_since.map(|since| since.max(self.calls.last_reply()));
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    pub fn has_just_failed_a_connect(&self) -> bool {
        self.health.lock().connect_failed.is_some_and(|at| at.elapsed() < FAILURE_MEMORY)
    }

    pub fn excuse(&self) {
        self.heard(false);
        self.change_breaker(|breaker| breaker.start_afresh(Instant::now()));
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
        let connected = self.observe(Backend::connect(&self.address, login, parameters)).await;
        self.health.lock().connect_failed = connected.is_err().then(Instant::now);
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

    /// Runs something that a healthy server answers quickly, and tells the breaker how it went.
    pub async fn observe<T>(&self, exchange: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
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
            _ => self.change_breaker(|breaker| {
                if !breaker.is_healthy() {
                    tracing::info!(server = %self.address, "the server answers again");
                }
                breaker.check_passed(Instant::now());
            }),
        }
        if !matches!(result, Err(Failure::Io(_))) {
            self.heard(result.as_ref().is_err_and(Failure::is_outage));
        }
        result
    }

    fn heard(&self, says_it_is_down: bool) {
        let mut health = self.health.lock();
        (health.mute_since, health.is_absent) = (None, says_it_is_down);
    }

    fn check_failed(&self, trouble: Trouble, since: Instant, cause: &dyn std::fmt::Display) {
        let mut health = self.health.lock();
        if health.breaker.is_healthy() {
            tracing::warn!(server = %self.address, %cause, "the server is not answering");
        }
        health.mute_since.get_or_insert(since);
        health.is_absent = true;
        health.breaker.check_failed(trouble, since);
    }
}
