//! All that is known of how a host is, and its breaker.
//!
//! | It is | When | So |
//! |---|---|---|
//! | not answering | Its last check failed or was late | The breaker counts towards `trip_after`. |
//! | absent | The same, until a late answer comes | Another host is looked for. |
//! | mute | It has said nothing at all, not even to refuse | In the end its connections are cut. |
//! | tripped | Its breaker is open | Its clients are refused. |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, counter, gauge};
use parking_lot::Mutex;

use super::calls::Calls;
use crate::admission::{Breaker, BreakerState, Trouble};
use crate::backend::Failure;
use crate::config::BreakerConfig;

/// A server that takes longer than this over a health check or a login is not well.
const SLOW_CHECK: Duration = Duration::from_secs(1);
const FAILURE_MEMORY: Duration = Duration::from_secs(2);

pub struct Health {
    server: String,
    calls: Arc<Calls>,
    state: Mutex<State>,
    /// The breaker is closed. Spares the hot path the lock.
    is_closed: AtomicBool,
    trips: Counter,
    state_gauge: Gauge,
    up: Gauge,
}

struct State {
    breaker: Breaker,
    published: BreakerState,
    mute_since: Option<Instant>,
    is_absent: bool,
    connect_failed: Option<Instant>,
}

impl Health {
    pub fn new(server: &str, config: &BreakerConfig, calls: Arc<Calls>) -> Self {
        let labels = [("server", server.to_string())];
        let breaker = Breaker::new(config.enabled.then_some(config.trip_after), Instant::now());
        let state =
            State { published: breaker.state(), breaker, mute_since: None, is_absent: false, connect_failed: None };
        let health = Self {
            server: server.into(),
            calls,
            state: Mutex::new(state),
            is_closed: AtomicBool::new(true),
            trips: counter!("pgsluice_breaker_trips_total", &labels),
            state_gauge: gauge!("pgsluice_breaker_state", &labels),
            up: gauge!("pgsluice_server_up", &labels),
        };
        health.up.set(1);
        health.state_gauge.set(0);
        health
    }

    pub fn tick(&self, now: Instant) {
        self.change_breaker(|breaker| {
            if let Some(is_slow) = self.calls.sample(now, breaker.evidence_from()) {
                breaker.sample(is_slow, now);
            }
            breaker.tick(now);
        });
    }

    pub fn change_breaker(&self, change: impl FnOnce(&mut Breaker)) {
        let (mut state, server) = (self.state.lock(), &self.server);
        change(&mut state.breaker);
        self.up.set(u8::from(state.breaker.is_healthy()));
        let position = state.breaker.state();
        self.is_closed.store(position == BreakerState::Closed, Relaxed);
        match position {
            _ if std::mem::replace(&mut state.published, position) == position => {}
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
        read(&self.state.lock().breaker)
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

    pub fn is_answering(&self) -> bool {
        self.breaker(Breaker::is_healthy)
    }

    pub fn is_available(&self) -> bool {
        self.is_answering() && !self.is_tripped()
    }

    pub fn is_absent(&self) -> bool {
        self.state.lock().is_absent
    }

    pub fn mute_for(&self, now: Instant) -> Duration {
        let since = self.state.lock().mute_since.map(|since| since.max(self.calls.last_reply()));
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    pub fn note_connect(&self, has_worked: bool) {
        self.state.lock().connect_failed = (!has_worked).then(Instant::now);
    }

    pub fn has_just_failed_a_connect(&self) -> bool {
        self.state.lock().connect_failed.is_some_and(|at| at.elapsed() < FAILURE_MEMORY)
    }

    pub fn excuse(&self) {
        self.heard(false);
        self.change_breaker(|breaker| breaker.start_afresh(Instant::now()));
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
                    tracing::info!(server = %self.server, "the server answers again");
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
        let mut state = self.state.lock();
        (state.mute_since, state.is_absent) = (None, says_it_is_down);
    }

    fn check_failed(&self, trouble: Trouble, since: Instant, cause: &dyn std::fmt::Display) {
        let mut state = self.state.lock();
        if state.breaker.is_healthy() {
            tracing::warn!(server = %self.server, %cause, "the server is not answering");
        }
        state.mute_since.get_or_insert(since);
        state.is_absent = true;
        state.breaker.check_failed(trouble, since);
    }
}
