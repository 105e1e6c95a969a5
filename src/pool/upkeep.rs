//! Opens and closes a pool's backends, and ends waits that have run out.
//!
//! Deadlines are checked by one task for each pool, since a timer for each request costs more than relaying it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::traffic::Listed;
use super::{Backends, Pooled, State};
use crate::admission::{Refusal, Ticket};
use crate::backend::Backend;
use crate::server::Place;

const WATCH_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(100);
const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// A lifetime is drawn from the last fifth of `max_lifetime`, so that backends opened together do not close together.
const LIFETIME_JITTER: f64 = 0.2;
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(30);
const VACATE_FOR: Duration = Duration::from_secs(10);

pub(super) async fn run(pool: Weak<Backends>, has_waiters: Arc<Notify>) {
    let mut swept = Instant::now();
    while let Some(pool) = pool.upgrade() {
        let now = Instant::now();
        let (pause, spent) = {
            let state = &mut *pool.state.lock();
            let rule = pool.holding_rule(state, now);
            if state.scheduler.waiting() > 0 {
                pool.stats.holding(rule);
            }
            let is_working = |ticket: Ticket| state.meters[ticket.0].as_ref().is_some_and(|meter| meter.is_working());
            state.scheduler.tick(now, is_working, pool.allowance(now).err(), |grant, refusal| {
                let refusal =
                    if let Refusal::WaitedTooLong(_) = refusal { Refusal::WaitedTooLong(rule) } else { refusal };
                _ = grant.send(Err(pool.refuse(refusal)));
            });
            let mut spent = None;
            if now >= swept + SWEEP_EVERY {
                swept = now;
                state.is_watched = state.scheduler.waiting() > 0;
                spent = Some(state.scheduler.take_spent());
                pool.sweep(state, now);
            }
            pool.follow_server(state, now);
            pool.dispatch(state, now);
            pool.stats.publish([
                state.idle.len(),
                state.leased,
                state.open,
                pool.queue_length(state, now),
                state.scheduler.limit(),
            ]);
            // A tick looks at every waiter, so a long queue is looked at less often.
            (state.is_watched.then(|| WATCH_TICK + Duration::from_micros(5) * state.scheduler.waiting() as u32), spent)
        };
        spent.into_iter().for_each(|spent| pool.stats.spent(spent));
        drop(pool);
        match pause {
            Some(pause) => sleep(pause).await,
            None => _ = timeout(IDLE_TICK, has_waiters.notified()).await,
        }
    }
}

impl State {
    /// How many of the backends that these replace are still open.
    #[inline]
    fn held_by_elders(&mut self) -> usize {
        let mut held = 0;
        self.elders.retain(|elder| {
            let open = elder.upgrade().map_or(0, |elder| elder.state.lock().open);
            held += open;
            open > 0
        });
        held
    }
}

impl Backends {
    fn sweep(self: &Arc<Self>, state: &mut State, now: Instant) {
        self.review_idle(state);
        let mut may_give_back = true;
        let mut spare = state.open.saturating_sub(state.config.min);
        for mut pooled in std::mem::take(&mut state.idle) {
            let (is_at_rest, reason) = if !pooled.backend.is_alive() {
                (false, "the server closed it")
            } else if now >= pooled.expires {
                (true, "it reached pool.max_lifetime")
            } else if pooled.place.is_overdrawn() && std::mem::take(&mut may_give_back) {
                (true, "the server's budget is overdrawn")
            } else if spare > 0 && now >= pooled.idle_since + state.config.idle_timeout {
                (true, "it reached pool.idle_timeout")
            } else {
                pooled.backend.wire.trim(4096);
                state.idle.push(pooled);
                continue;
            };
            spare = spare.saturating_sub(1);
            self.retire(pooled, is_at_rest, reason);
        }
    }

    /// How many backends are missing, those being opened included.
    fn shortfall(&self, state: &State, limit: usize) -> usize {
        let keeps_min = !self.is_held() && state.vacated_until.is_none_or(|until| Instant::now() >= until);
        let for_min = if keeps_min { state.config.min.saturating_sub(state.open - state.connecting) } else { 0 };
        state
            .scheduler
            .waiting()
            .min(state.scheduler.room(limit.saturating_sub(state.leased)))
            .saturating_sub(state.idle.len())
            .max(for_min)
    }

    #[inline]
    pub(super) fn grow(self: &Arc<Self>, state: &mut State, limit: usize) {
        let most = self.size().saturating_sub(state.held_by_elders());
        // While connects are failing, one at a time is enough to find out when they work.
        while state.open < most
            && state.connecting < self.shortfall(state, limit)
            && ((state.failures == 0 && !state.is_over_budget) || state.connecting == 0)
            && state.open + self.site.server.ghosts_of(&state.login) < most
        {
            state.open += 1;
            state.connecting += 1;
            tokio::spawn(self.clone().connect(state.failures));
        }
    }

    async fn connect(self: Arc<Self>, failures: u32) {
        let server = &self.site.server;
        let place = self.find_place().await;
        if let Some(place) = &place {
            server.pace(place, failures).await;
        }
        let (is_wanted, login, generation) = {
            let state = self.state.lock();
            let has_failed_since = state.failures > failures;
            let is_short = self.allowance(Instant::now()).is_ok_and(|limit| self.shortfall(&state, limit) > 0);
            let has_room = state.leased + state.idle.len() < self.size();
            (!has_failed_since && is_short && has_room, state.login.clone(), state.generation)
        };
        let connected = match place.filter(|_| is_wanted) {
            Some(mut place) => Some(server.connect(&mut place, &login, &[]).await.map(|backend| (backend, place))),
            None => None,
        };
        let mut state = self.state.lock();
        state.connecting -= 1;
        match connected {
            Some(Ok((backend, place))) => return self.enrol(&mut state, backend, place, generation),
            Some(Err(failure)) => {
                if state.failures == 0 && !failure.is_outage() {
                    tracing::warn!(database = ?login.database, user = ?login.user, %failure, "cannot open a backend");
                }
                state.failures = state.failures.saturating_add(1);
                match failure.refusal() {
                    Some(refusal) => self.login_refused(&mut state, refusal),
                    None => self.site.service.check_as(&login),
                }
            }
            None => {}
        }
        state.open -= 1;
        if state.scheduler.waiting() > 0 {
            self.dispatch(&mut state, Instant::now());
        }
    }

    fn login_refused(&self, state: &mut State, refusal: &crate::protocol::PgError) {
        self.greetings.revoke();
        // Waiters are better served late by the backends that are open than not at all.
        if state.leased == 0 && state.idle.is_empty() {
            state.scheduler.drain().into_iter().for_each(|grant| _ = grant.send(Err(refusal.clone().into_fatal())));
        }
    }

    /// The backend must be counted in `open` already.
    pub(super) fn take_in(self: &Arc<Self>, state: &mut State, backend: Backend, place: Place) {
        if state.open + state.held_by_elders() > self.size() {
            return self.retire(self.pooled(state, backend, place, state.generation), true, "its pool is full");
        }
        self.enrol(state, backend, place, state.generation);
    }

    fn enrol(self: &Arc<Self>, state: &mut State, backend: Backend, place: Place, generation: u32) {
        state.failures = 0;
        self.site.service.check_as(&state.login);
        let pooled = self.pooled(state, backend, place, generation);
        self.put(state, pooled, Instant::now());
    }

    fn pooled(self: &Arc<Self>, state: &State, backend: Backend, place: Place, generation: u32) -> Box<Pooled> {
        let now = Instant::now();
        let lifetime = state.config.max_lifetime.mul_f64(1.0 - LIFETIME_JITTER * rand::random::<f64>());
        let meter = self.site.server.meter(&backend, &place);
        Box::new(Pooled {
            listed: Listed::new(self, &backend, meter.clone(), generation),
            meter,
            backend,
            place,
            expires: now + lifetime,
            idle_since: now,
            has_been_lane: false,
            left_open: None,
            handovers: 0,
        })
    }

    /// Rolls back a transaction that was left for a waiter, when none has taken its backend after all.
    pub(super) fn end_unclaimed(self: &Arc<Self>, state: &mut State) {
        for mut pooled in state.idle.extract_if(.., |pooled| pooled.left_open.is_some()) {
            state.leased += 1;
            let pool = self.clone();
            tokio::spawn(async move {
                let ended = timeout(ROLLBACK_TIMEOUT, pooled.end_what_was_left_open()).await;
                let state = &mut *pool.state.lock();
                state.leased -= 1;
                match ended {
                    Ok(Ok(())) => pool.put(state, pooled, Instant::now()),
                    _ => pool.retire(pooled, false, "it did not roll back"),
                }
            });
        }
    }

    /// Closes a backend. Its slot is free once the server process has gone.
    pub(super) fn retire(self: &Arc<Self>, pooled: Box<Pooled>, is_at_rest: bool, reason: &'static str) {
        tracing::debug!(pid = pooled.backend.canceller.key.pid, reason, "closing a backend");
        let pool = self.clone();
        tokio::spawn(async move {
            pooled.backend.close(is_at_rest).await;
            drop(pooled.place);
            pool.free_slot();
        });
    }

    pub(super) fn free_slot(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.open -= 1;
        self.dispatch(&mut state, Instant::now());
    }

    /// Closes the idle backends, for a statement that needs the database to itself.
    pub(super) fn vacate(self: &Arc<Self>) {
        self.greetings.doubt();
        let mut state = self.state.lock();
        state.vacated_until = Some(Instant::now() + VACATE_FOR);
        for pooled in std::mem::take(&mut state.idle) {
            self.retire(pooled, true, "its database is being dropped or copied");
        }
    }
}
