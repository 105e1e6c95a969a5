//! The backends of one database and user, and the clients waiting for them.
//!
//! `open` counts a backend from before its connect until its server process has gone, and never exceeds `pool.size`.

mod admit;
mod batch;
mod classes;
mod greeting;
mod headcount;
mod known_settings;
mod lease;
mod pins;
mod reads;
mod registry;
mod runner;
mod sharing;
mod stats;
mod upkeep;

use std::sync::Arc;
use std::time::Instant;

pub use admit::Claim;
pub use headcount::too_many_clients;
pub use known_settings::{KnownSettings, SetOutcome};
pub use lease::Lease;
use lease::Pooled;
use parking_lot::Mutex;
pub use pins::{Pin, PinReason};
pub use reads::{Answer, ExtendedRead, Read, Reply};
pub use registry::{Pools, Site};
pub use runner::Runner;
use tokio::sync::{Notify, oneshot};

use crate::admission::{Demand, Gate, OnOverload, POOL_RULE, Refusal, Scheduler, Ticket, Waiter};
use crate::backend::Login;
use crate::config::Database;
use crate::protocol::PgError;
use crate::server::{Meter, Place};
use crate::session::{Settings, Texts};

/// How many idle backends are searched for one that has the client's settings.
const AFFINITY_DEPTH: usize = 8;

pub struct Pool {
    pub config: Database,
    pub login: Arc<Login>,
    pub site: Arc<Site>,
    pub texts: Texts,
    pub known_settings: KnownSettings,
    pub stats: stats::Stats,
    /// Differs for every pool that the process makes.
    pub id: u64,
    /// The transaction buckets that apply: the user's, the database's, the overall one.
    gates: Vec<Arc<Gate>>,
    classes: Vec<Arc<classes::Class>>,
    greetings: greeting::Greetings,
    headcounts: Vec<Arc<headcount::Headcount>>,
    pins: pins::Pins,
    batches: batch::Batches,
    state: Mutex<State>,
    has_waiters: Arc<Notify>,
}

struct State {
    /// The most recently used is last, and is used first.
    #[expect(clippy::vec_box, reason = "a backend moves with every lease")]
    idle: Vec<Box<Pooled>>,
    scheduler: Scheduler<Grant>,
    /// By ticket.
    meters: Vec<Option<Arc<Meter>>>,
    open: usize,
    leased: usize,
    connecting: usize,
    /// Connects that have failed in a row.
    failures: u32,
    /// Upkeep is ticking quickly, and needs no telling that there are waiters.
    is_watched: bool,
    /// `pool.min` is not kept before this.
    vacated_until: Option<Instant>,
    /// A connect is waiting for a place in the server's budget.
    is_over_budget: bool,
    /// Another pool is owed the next backend that comes free.
    heir: Option<oneshot::Sender<Place>>,
}

type Grant = oneshot::Sender<Result<Lease, PgError>>;

impl Waiter for Grant {
    fn has_left(&self) -> bool {
        self.is_closed()
    }
}

impl State {
    fn new(scheduler: Scheduler<Grant>) -> Self {
        let (idle, meters, open, leased, connecting, failures, is_watched, vacated_until, is_over_budget, heir) =
            Default::default();
        Self {
            idle,
            scheduler,
            meters,
            open,
            leased,
            connecting,
            failures,
            is_watched,
            vacated_until,
            is_over_budget,
            heir,
        }
    }
}

impl Pool {
    pub fn is_rate_limited(&self) -> bool {
        !self.gates.is_empty() || !self.classes.is_empty()
    }

    pub fn has_waiters(&self) -> bool {
        self.state.lock().scheduler.waiting() > 0
    }

    /// Whether a request would have to wait for another client to finish.
    pub fn is_exhausted(&self) -> bool {
        let state = self.state.lock();
        state.scheduler.waiting() > 0 || (state.idle.is_empty() && state.open >= self.config.pool.size.get())
    }

    /// Whether a request would get a backend at once.
    pub fn has_idle_backend(&self) -> bool {
        let state = self.state.lock();
        state.scheduler.waiting() == 0 && !state.idle.is_empty() && state.scheduler.running() < state.scheduler.limit()
    }

    pub fn deadline(&self, arrival: Instant) -> Instant {
        arrival + self.config.admission.queue.max_wait
    }

    /// Counts a refusal, and words it for the client.
    pub fn refuse(&self, refusal: Refusal) -> PgError {
        self.stats.refused(refusal);
        refusal.into()
    }

    pub fn statement_timed_out(&self) -> PgError {
        self.stats.timed_out("pool.statement_timeout");
        PgError::error(crate::protocol::code::CANCELLED, "canceling statement due to pool.statement_timeout")
    }

    /// How many backends may be leased now.
    pub fn limit(&self, now: Instant) -> Result<usize, PgError> {
        self.allowance(now).map_err(|refusal| self.refuse(refusal))
    }

    #[inline]
    fn allowance(&self, now: Instant) -> Result<usize, Refusal> {
        let share = self.site.server.share(now).map_err(Refusal::BreakerOpen)?;
        Ok(((self.config.pool.size.get() as f64 * share) as usize).max(1))
    }

    /// Leases a backend when the scheduler says so. A caller that stops waiting loses nothing.
    async fn lease(self: &Arc<Self>, demand: Demand, settings: &Settings) -> Result<Lease, PgError> {
        self.site.server.note_work();
        let now = Instant::now();
        let limit =
            if demand.on_overload == OnOverload::Wait { self.allowance(now).unwrap_or(0) } else { self.limit(now)? };
        let mut granted = None;
        {
            let state = &mut *self.state.lock();
            let (waiting, free) = (state.scheduler.waiting(), limit.saturating_sub(state.leased));
            if demand.on_overload == OnOverload::Refuse && waiting >= free {
                return Err(self.refuse(Refusal::NoRoom(POOL_RULE)));
            }
            if waiting >= self.config.admission.queue.max_length + free {
                return Err(self.refuse(Refusal::QueueFull(POOL_RULE)));
            }
            let pooled = (waiting == 0).then(|| self.take_idle(state, Some(settings))).flatten();
            let grant = || {
                let (grant, receiver) = oneshot::channel();
                granted = Some(receiver);
                grant
            };
            match (state.scheduler.arrive(demand, free, pooled.is_some(), grant, now), pooled) {
                (Some(ticket), Some(pooled)) => return Ok(self.lend(state, pooled, ticket, now)),
                (_, pooled) => state.idle.extend(pooled),
            }
            if !std::mem::replace(&mut state.is_watched, true) {
                self.has_waiters.notify_one();
            }
            self.dispatch(state, now);
        }
        let lease = match granted {
            Some(granted) => granted.await.ok(),
            None => None,
        };
        let lease = lease.unwrap_or_else(|| Err(self.refuse(Refusal::WaitedTooLong(POOL_RULE))))?;
        self.stats.waited(now.elapsed());
        Ok(lease)
    }

    /// Names what the waiting requests are waiting for.
    fn holding_rule(&self, state: &State, now: Instant) -> &'static str {
        match self.allowance(now) {
            _ if state.leased >= self.config.pool.size.get() => POOL_RULE,
            Ok(limit) if state.leased >= limit => "the breaker's ramp",
            Err(_) => "breaker",
            _ if !state.idle.is_empty() => state.scheduler.holding_rule(),
            _ if state.is_over_budget => "admission.server_budget",
            _ if state.connecting > 0 => "a connection to the server",
            _ => POOL_RULE,
        }
    }

    #[inline]
    fn lend(self: &Arc<Self>, state: &mut State, pooled: Box<Pooled>, ticket: Ticket, now: Instant) -> Lease {
        state.leased += 1;
        pooled.meter.open(state.scheduler.slow_after(ticket, self.site.server.active()), now);
        if state.meters.len() <= ticket.0 {
            state.meters.resize(ticket.0 + 1, None);
        }
        state.meters[ticket.0] = Some(pooled.meter.clone());
        Lease::new(self.clone(), pooled, ticket)
    }

    fn take_idle(self: &Arc<Self>, state: &mut State, settings: Option<&Settings>) -> Option<Box<Pooled>> {
        loop {
            let mut recent = state.idle.iter().enumerate().rev().take(AFFINITY_DEPTH);
            let alike = recent.find(|(_, pooled)| pooled.backend.applied.as_ref() == settings).map(|(index, _)| index);
            let mut pooled = state.idle.remove(alike.or(state.idle.len().checked_sub(1))?);
            // The last client's timeout must not go off under the next.
            let timeout = pooled.backend.applied.as_ref().and_then(Settings::idle_session_timeout);
            if pooled.backend.is_alive() && timeout.is_none_or(|timeout| pooled.idle_since.elapsed() < timeout / 2) {
                return Some(pooled);
            }
            self.retire(pooled, false, "the server has closed it, or is about to");
        }
    }

    /// Takes back a backend that is at rest.
    #[inline]
    fn put(self: &Arc<Self>, state: &mut State, mut pooled: Box<Pooled>, now: Instant) {
        if let Some(heir) = state.heir.take().filter(|heir| !heir.is_closed()) {
            self.bequeath(pooled, heir);
        } else if now >= pooled.expires {
            self.retire(pooled, true, "it reached pool.max_lifetime");
        } else {
            pooled.idle_since = now;
            state.idle.push(pooled);
        }
        if state.scheduler.waiting() > 0 {
            self.dispatch(state, now);
        }
    }

    /// Gives idle backends to waiters, and opens more if they are needed.
    fn dispatch(self: &Arc<Self>, state: &mut State, now: Instant) {
        let Ok(limit) = self.allowance(now) else { return };
        while state.scheduler.waiting() > 0 && state.leased < limit {
            let Some(pooled) = self.take_idle(state, None) else { break };
            let Some((ticket, grant)) = state.scheduler.next(limit - state.leased, now) else {
                state.idle.push(pooled);
                break;
            };
            if let Err(Ok(unwanted)) = grant.send(Ok(self.lend(state, pooled, ticket, now))) {
                unwanted.undo(state, now);
            }
        }
        self.grow(state, limit);
    }
}
