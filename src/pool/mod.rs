//! The backends of one database and user, and the clients waiting for them.
//!
//! `open` counts a backend from before its connect until its server process has gone, and never exceeds `pool.size`.

mod greeting;
mod known_settings;
mod lease;
mod pins;
mod registry;
mod stats;
mod upkeep;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

pub use known_settings::{KnownSettings, SetOutcome};
pub use lease::Lease;
use lease::Pooled;
use parking_lot::Mutex;
pub use pins::{Pin, PinReason};
pub use registry::{Pools, Site};
use tokio::sync::{Notify, oneshot};

use crate::admission::{Gate, Refusal};
use crate::backend::Login;
use crate::config::Database;
use crate::protocol::PgError;
use crate::session::{Settings, Texts};

const RULE: &str = "pool.size";
/// How many idle backends are searched for one that has the client's settings.
const AFFINITY_DEPTH: usize = 8;

pub struct Pool {
    pub config: Database,
    pub login: Arc<Login>,
    pub site: Arc<Site>,
    pub texts: Texts,
    pub known_settings: KnownSettings,
    pub stats: stats::Stats,
    /// The transaction buckets that apply: the user's, the database's, the overall one.
    gates: Vec<Arc<Gate>>,
    greetings: greeting::Greetings,
    pins: pins::Pins,
    state: Mutex<State>,
    has_waiters: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// The most recently used is last, and is used first.
    #[expect(clippy::vec_box, reason = "a backend moves with every lease")]
    idle: Vec<Box<Pooled>>,
    waiters: VecDeque<Waiter>,
    open: usize,
    leased: usize,
    connecting: usize,
    /// Connects that have failed in a row.
    failures: u32,
    /// Upkeep is ticking quickly, and needs no telling that there are waiters.
    is_watched: bool,
    /// `pool.min` is not kept before this.
    vacated_until: Option<Instant>,
}

struct Waiter {
    deadline: Instant,
    grant: oneshot::Sender<Result<Lease, PgError>>,
}

impl Pool {
    pub fn is_rate_limited(&self) -> bool {
        !self.gates.is_empty()
    }

    pub fn has_waiters(&self) -> bool {
        !self.state.lock().waiters.is_empty()
    }

    /// Whether a request would have to wait for another client to finish.
    pub fn is_exhausted(&self) -> bool {
        let state = self.state.lock();
        !state.waiters.is_empty() || (state.idle.is_empty() && state.open >= self.config.pool.size.get())
    }

    pub fn deadline(&self, arrival: Instant) -> Instant {
        arrival + self.config.admission.queue.max_wait
    }

    /// Counts a refusal, and words it for the client.
    pub fn refuse(&self, refusal: Refusal) -> PgError {
        self.stats.refused(refusal);
        refusal.into()
    }

    /// Takes a token from each transaction bucket.
    pub async fn pass_gates(&self, arrival: Instant) -> Result<(), PgError> {
        for gate in &self.gates {
            self.limit(arrival)?;
            gate.pass(self.deadline(arrival)).await.map_err(|refusal| self.refuse(refusal))?;
        }
        Ok(())
    }

    /// How many backends may be leased now.
    pub fn limit(&self, now: Instant) -> Result<usize, PgError> {
        self.allowance(now).map_err(|refusal| self.refuse(refusal))
    }

    fn allowance(&self, now: Instant) -> Result<usize, Refusal> {
        let share = self.site.server.share(now).map_err(Refusal::BreakerOpen)?;
        Ok(((self.config.pool.size.get() as f64 * share) as usize).max(1))
    }

    /// Leases a backend, first come first served. A caller that stops waiting loses nothing.
    pub async fn acquire(self: &Arc<Self>, settings: &Settings, arrival: Instant) -> Result<Lease, PgError> {
        self.site.server.note_work();
        let limit = self.limit(arrival)?;
        let granted = {
            let mut state = self.state.lock();
            if state.waiters.is_empty()
                && state.leased < limit
                && let Some(backend) = self.take_idle(&mut state, Some(settings))
            {
                state.leased += 1;
                self.stats.transactions.increment(1);
                return Ok(Lease::new(self.clone(), backend));
            }
            if state.waiters.len() >= self.config.admission.queue.max_length + self.room(&state, limit) {
                return Err(self.refuse(Refusal::QueueFull(RULE)));
            }
            let (grant, granted) = oneshot::channel();
            state.waiters.push_back(Waiter { deadline: self.deadline(arrival), grant });
            if !std::mem::replace(&mut state.is_watched, true) {
                self.has_waiters.notify_one();
            }
            self.grow(&mut state, limit);
            granted
        };
        let lease = granted.await.unwrap_or_else(|_| Err(self.refuse(Refusal::WaitedTooLong(RULE))))?;
        self.stats.admitted_after(arrival.elapsed());
        Ok(lease)
    }

    /// How many more backends could be leased, once they are open.
    fn room(&self, state: &State, limit: usize) -> usize {
        limit.saturating_sub(state.leased)
    }

    fn take_idle(self: &Arc<Self>, state: &mut State, settings: Option<&Settings>) -> Option<Box<Pooled>> {
        loop {
            let mut recent = state.idle.iter().enumerate().rev().take(AFFINITY_DEPTH);
            let alike = recent.find(|(_, pooled)| pooled.backend.applied.as_ref() == settings).map(|(index, _)| index);
            let mut pooled = state.idle.remove(alike.or(state.idle.len().checked_sub(1))?);
            if pooled.backend.is_alive() {
                return Some(pooled);
            }
            self.retire(pooled, false, "the server closed it");
        }
    }

    /// Takes back a backend that is at rest, or takes in a new one.
    fn put(self: &Arc<Self>, state: &mut State, mut pooled: Box<Pooled>, now: Instant) {
        if now >= pooled.expires {
            self.retire(pooled, true, "it reached pool.max_lifetime");
        } else {
            pooled.idle_since = now;
            state.idle.push(pooled);
        }
        self.dispatch(state, now);
    }

    /// Gives idle backends to waiters, and opens more if they are needed.
    fn dispatch(self: &Arc<Self>, state: &mut State, now: Instant) {
        let Ok(limit) = self.allowance(now) else { return };
        while !state.waiters.is_empty() && state.leased < limit {
            let Some(pooled) = self.take_idle(state, None) else { break };
            let Some(waiter) = state.waiters.pop_front() else { break };
            match waiter.grant.send(Ok(Lease::new(self.clone(), pooled))) {
                Ok(()) => state.leased += 1,
                Err(unwanted) => state.idle.extend(unwanted.ok().and_then(Lease::into_unused)),
            }
        }
        self.grow(state, limit);
    }
}
