//! The backends of one database and user, and the requests waiting for them. They last through reloads.
//!
//! `open` counts a backend from before its connect until its server process has gone. None is opened while that, with
//! what is left of the backends that these replace, has reached `pool.size`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot};

use super::stats::Stats;
use super::traffic::Traffic;
use super::{KnownSettings, Lease, Pooled, Site, batch, greeting, pins, upkeep};
use crate::admission::{Demand, OnOverload, POOL_RULE, Refusal, Scheduler, Ticket, Waiter};
use crate::backend::Login;
use crate::config::{Database, Mode, PoolConfig};
use crate::protocol::PgError;
use crate::server::{Meter, Place};
use crate::session::{Settings, Texts};

/// How many idle backends are searched for one that has the client's settings.
const AFFINITY_DEPTH: usize = 8;
const LONG_STATEMENT_BYTES: usize = 32 << 20;

pub struct Backends {
    /// The name that clients ask for.
    pub database: String,
    /// The entry of `databases` that serves it.
    pub entry_name: String,
    pub server_user: String,
    pub site: Arc<Site>,
    pub texts: Texts,
    pub known_settings: KnownSettings,
    pub stats: Stats,
    pub traffic: Arc<Traffic>,
    /// Differs for every set of backends that the process makes.
    pub id: u64,
    /// Leases whose clients have stopped reading or sending.
    pub stalled: AtomicUsize,
    /// A permit for each byte of the long statements that may be read while they have no backend.
    pub long_statements: Arc<Semaphore>,
    size: AtomicUsize,
    /// They are paused or replaced, so nothing is lent. It changes only under the lock.
    pub(super) is_held: AtomicBool,
    pub(super) hold_changed: Notify,
    pub(super) greetings: greeting::Greetings,
    pub(super) pins: pins::Pins,
    pub(super) batches: batch::Batches,
    pub(super) state: Mutex<State>,
    has_waiters: Arc<Notify>,
}

pub(super) struct State {
    pub config: PoolConfig,
    pub max_waiting: usize,
    pub login: Arc<Login>,
    /// The most recently used is last, and is used first.
    #[expect(clippy::vec_box, reason = "a backend moves with every lease")]
    pub idle: Vec<Box<Pooled>>,
    pub scheduler: Scheduler<Grant>,
    /// By ticket.
    pub meters: Vec<Option<Arc<Meter>>>,
    pub open: usize,
    pub leased: usize,
    pub connecting: usize,
    /// Connects that have failed in a row.
    pub failures: u32,
    /// Upkeep is ticking quickly, and needs no telling that there are waiters.
    pub is_watched: bool,
    /// `pool.min` is not kept before this.
    pub vacated_until: Option<Instant>,
    /// A connect is waiting for a place in the server's budget.
    pub is_over_budget: bool,
    /// Another pool is owed the next backend that comes free.
    pub heir: Option<oneshot::Sender<Place>>,
    /// The backends that these replace, while any is open. Their locks are taken under this one.
    pub elders: Vec<Weak<Backends>>,
    /// Backends of an earlier generation are closed when they come free.
    pub generation: u32,
    pub is_paused: bool,
    pub is_replaced: bool,
    /// Requests that wait for the pause to end.
    pub held: usize,
}

/// Dropped unanswered, it tells the request to look again at what holds the pool.
type Grant = oneshot::Sender<Result<Lease, PgError>>;

impl Waiter for Grant {
    fn has_left(&self) -> bool {
        self.is_closed()
    }
}

fn is_adaptive(entry: &Database) -> bool {
    entry.admission.adaptive && entry.pool.mode != Mode::Session
}

impl State {
    fn new(entry: &Database, login: Arc<Login>) -> Self {
        Self {
            config: entry.pool.clone(),
            max_waiting: entry.admission.queue.max_length,
            login,
            idle: Vec::new(),
            scheduler: Scheduler::new(entry.pool.size.get(), is_adaptive(entry), Instant::now()),
            meters: Vec::new(),
            open: 0,
            leased: 0,
            connecting: 0,
            failures: 0,
            is_watched: false,
            vacated_until: None,
            is_over_budget: false,
            heir: None,
            elders: Vec::new(),
            generation: 0,
            is_paused: false,
            is_replaced: false,
            held: 0,
        }
    }
}

impl Backends {
    pub(super) fn start(
        id: u64,
        database: &str,
        (entry_name, entry): (&str, &Database),
        site: Arc<Site>,
        login: &Arc<Login>,
        (stats, traffic): (Stats, Arc<Traffic>),
    ) -> Arc<Self> {
        let backends = Arc::new(Self {
            database: database.into(),
            entry_name: entry_name.into(),
            server_user: login.user.clone(),
            site,
            texts: Default::default(),
            known_settings: Default::default(),
            stats,
            traffic,
            id,
            stalled: 0.into(),
            long_statements: Arc::new(Semaphore::new(LONG_STATEMENT_BYTES)),
            size: entry.pool.size.get().into(),
            is_held: false.into(),
            hold_changed: Notify::new(),
            greetings: Default::default(),
            pins: Default::default(),
            batches: Default::default(),
            state: Mutex::new(State::new(entry, login.clone())),
            has_waiters: Default::default(),
        });
        let mut siblings = backends.site.siblings.lock();
        siblings.retain(|sibling| sibling.strong_count() > 0);
        siblings.push(Arc::downgrade(&backends));
        drop(siblings);
        backends
    }

    /// Starts opening backends and ending waits.
    pub(super) fn begin_upkeep(self: &Arc<Self>) {
        tokio::spawn(crate::net::vital(upkeep::run(Arc::downgrade(self), self.has_waiters.clone())));
    }

    /// Takes new settings. Backends beyond a smaller size are closed as they come free.
    pub(super) fn configure(self: &Arc<Self>, entry: &Database, login: &Arc<Login>) {
        let (state, size) = (&mut *self.state.lock(), entry.pool.size.get());
        if !Arc::ptr_eq(&state.login, login) {
            self.greetings.doubt();
            (state.login, state.failures) = (login.clone(), 0);
        }
        if state.config.max_lifetime > entry.pool.max_lifetime {
            state.generation += 1;
        }
        (state.config, state.max_waiting) = (entry.pool.clone(), entry.admission.queue.max_length);
        self.size.store(size, Relaxed);
        state.scheduler.configure(size, is_adaptive(entry), Instant::now());
        self.pins.limit_changed();
        self.review_idle(state);
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    pub fn statement_timeout(&self) -> Option<Duration> {
        self.state.lock().config.statement_timeout
    }

    pub(super) fn queue_length(&self, state: &State, now: Instant) -> usize {
        state.scheduler.waiting() + state.held + self.batches.queued(now)
    }

    pub fn has_waiters(&self) -> bool {
        self.state.lock().scheduler.waiting() > 0
    }

    /// Whether a request would have to wait for another client to finish.
    pub fn is_exhausted(&self) -> bool {
        let state = self.state.lock();
        state.scheduler.waiting() > 0 || (state.idle.is_empty() && state.open >= self.size())
    }

    /// Whether it is short of `pool.min`, and on its way there.
    pub fn is_opening_minimum(&self) -> bool {
        let (state, server) = (self.state.lock(), &self.site.server);
        let is_short = state.open - state.connecting < state.config.min.min(self.size());
        is_short && state.failures == 0 && !self.is_held() && server.is_available() && server.may_grow()
    }

    /// Whether a request would get a backend at once.
    pub fn has_idle_backend(&self) -> bool {
        let state = self.state.lock();
        state.scheduler.waiting() == 0 && !state.idle.is_empty() && state.scheduler.running() < state.scheduler.limit()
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
    pub(super) fn allowance(&self, now: Instant) -> Result<usize, Refusal> {
        if self.is_held() {
            return Ok(0);
        }
        let share = self.site.server.share(now).map_err(Refusal::BreakerOpen)?;
        Ok(((self.size() as f64 * share) as usize).max(usize::from(share > 0.0)))
    }

    /// Leases a backend when the scheduler says so. A caller that stops waiting loses nothing.
    /// `None` if the pool has been paused or replaced meanwhile.
    pub(super) async fn lease(self: &Arc<Self>, demand: Demand, settings: &Settings) -> Result<Option<Lease>, PgError> {
        self.site.server.note_work();
        let now = Instant::now();
        let limit =
            if demand.on_overload == OnOverload::Wait { self.allowance(now).unwrap_or(0) } else { self.limit(now)? };
        let mut granted = None;
        {
            let state = &mut *self.state.lock();
            if self.is_held() || (limit == 0 && self.site.server.lacks_host()) {
                return Ok(None);
            }
            let (waiting, free) = (state.scheduler.waiting(), limit.saturating_sub(state.leased));
            if demand.on_overload == OnOverload::Refuse && waiting >= free {
                return Err(self.refuse(Refusal::NoRoom(POOL_RULE)));
            }
            if waiting >= state.max_waiting + free {
                return Err(self.refuse(Refusal::QueueFull(POOL_RULE)));
            }
            let pooled =
                (waiting == 0).then(|| self.take_idle(state, Some(settings), batch::is_lane(&demand))).flatten();
            let grant = || {
                let (grant, receiver) = oneshot::channel();
                granted = Some(receiver);
                grant
            };
            match (state.scheduler.arrive(demand, free, pooled.is_some(), grant, now), pooled) {
                (Some(ticket), Some(pooled)) => return Ok(Some(self.lend(state, pooled, ticket, now))),
                (_, pooled) => state.idle.extend(pooled),
            }
            if !std::mem::replace(&mut state.is_watched, true) {
                self.has_waiters.notify_one();
            }
            self.dispatch(state, now);
        }
        let Some(granted) = granted else { return Ok(None) };
        let Ok(lease) = granted.await else { return Ok(None) };
        let wait = now.elapsed();
        self.traffic.add_wait(wait);
        lease.inspect(|_| self.stats.waited(wait)).map(Some)
    }

    /// Names what the waiting requests are waiting for.
    pub(super) fn holding_rule(&self, state: &State, now: Instant) -> &'static str {
        match self.allowance(now) {
            _ if state.is_paused => super::hold::PAUSE,
            _ if state.held > 0 => super::hold::FAILOVER,
            _ if state.leased >= self.size() => POOL_RULE,
            Ok(limit) if state.leased >= limit => "the breaker's ramp",
            Err(_) => "breaker",
            _ if !state.idle.is_empty() => state.scheduler.holding_rule(),
            _ if state.is_over_budget => "admission.server_budget",
            _ if state.connecting > 0 => "a connection to the server",
            _ => POOL_RULE,
        }
    }

    #[inline]
    fn lend(self: &Arc<Self>, state: &mut State, mut pooled: Box<Pooled>, ticket: Ticket, now: Instant) -> Lease {
        pooled.has_been_lane = false;
        state.leased += 1;
        pooled.meter.open(state.scheduler.slow_after(ticket, pooled.meter.active()), now);
        if state.meters.len() <= ticket.0 {
            state.meters.resize(ticket.0 + 1, None);
        }
        state.meters[ticket.0] = Some(pooled.meter.clone());
        Lease::new(self.clone(), pooled, ticket)
    }

    /// Lanes keep to a few backends, which have the plans of their statements.
    fn take_idle(
        self: &Arc<Self>,
        state: &mut State,
        settings: Option<&Settings>,
        is_lane: bool,
    ) -> Option<Box<Pooled>> {
        loop {
            let is_alike = |pooled: &Pooled| pooled.backend.applied.as_ref() == settings;
            let recent = state.idle.iter().enumerate().rev();
            let best = match self.site.server.is_balanced() {
                true => recent.min_by_key(|(_, pooled)| (pooled.meter.load(), !is_alike(pooled))),
                false if is_lane => recent.min_by_key(|(_, pooled)| (!is_alike(pooled), !pooled.has_been_lane)),
                false => recent.take(AFFINITY_DEPTH).find(|(_, pooled)| is_alike(pooled)),
            };
            let mut pooled = state.idle.remove(best.map(|(index, _)| index).or(state.idle.len().checked_sub(1))?);
            if let Some(reason) = self.unwanted(state, &pooled) {
                self.retire(pooled, true, reason);
                continue;
            }
            // The last client's timeout must not go off under the next.
            let timeout = pooled.backend.applied.as_ref().and_then(Settings::idle_session_timeout);
            if pooled.backend.is_alive() && timeout.is_none_or(|timeout| pooled.idle_since.elapsed() < timeout / 2) {
                return Some(pooled);
            }
            self.retire(pooled, false, "the server has closed it, or is about to");
        }
    }

    /// Why a backend that is neither idle nor leased is not to be used again.
    #[inline]
    pub(super) fn unwanted(&self, state: &State, pooled: &Pooled) -> Option<&'static str> {
        if self.is_held() {
            Some("its pool is paused or replaced")
        } else if pooled.listed.0.generation != state.generation {
            Some("its pool is reconnecting")
        } else if state.leased + state.idle.len() >= self.size() {
            Some("pool.size has shrunk")
        } else {
            pooled.place.must_go()
        }
    }

    /// Closes the idle backends that are no longer wanted.
    pub(super) fn review_idle(self: &Arc<Self>, state: &mut State) {
        for pooled in std::mem::take(&mut state.idle) {
            match self.unwanted(state, &pooled) {
                Some(reason) => self.retire(pooled, true, reason),
                None => state.idle.push(pooled),
            }
        }
    }

    /// Takes back a backend that is at rest.
    #[inline]
    pub(super) fn put(self: &Arc<Self>, state: &mut State, mut pooled: Box<Pooled>, now: Instant) {
        let is_left_open = pooled.left_open.is_some();
        if let Some(heir) = state.heir.take().filter(|heir| !heir.is_closed()) {
            self.bequeath(pooled, heir);
        } else if let Some(reason) = self.unwanted(state, &pooled) {
            self.retire(pooled, true, reason);
        } else if now >= pooled.expires {
            self.retire(pooled, true, "it reached pool.max_lifetime");
        } else {
            pooled.idle_since = now;
            // Other work comes to a lane's backend last.
            let place = if pooled.has_been_lane { 0 } else { state.idle.len() };
            state.idle.insert(place, pooled);
        }
        if state.scheduler.waiting() > 0 {
            self.dispatch(state, now);
        }
        if is_left_open {
            self.end_unclaimed(state);
        }
    }

    /// Gives idle backends to waiters, and opens more if they are needed.
    pub(super) fn dispatch(self: &Arc<Self>, state: &mut State, now: Instant) {
        let Ok(limit) = self.allowance(now) else { return };
        while state.scheduler.waiting() > 0 && state.leased < limit {
            let Some(pooled) = self.take_idle(state, None, false) else { break };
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
