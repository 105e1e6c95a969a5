//! Opens and closes a pool's backends, and ends waits that have run out.
//!
//! Deadlines are checked by one task for each pool, since a timer for each request costs more than relaying it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::{Pool, Pooled, RULE, State};
use crate::admission::Refusal;
use crate::backend::Backend;

const WATCH_TICK: Duration = Duration::from_millis(10);
const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// A lifetime is drawn from the last fifth of `max_lifetime`, so that backends opened together do not close together.
const LIFETIME_JITTER: f64 = 0.2;
const VACATE_FOR: Duration = Duration::from_secs(10);

pub(super) async fn run(pool: Weak<Pool>, has_waiters: Arc<Notify>) {
    let mut swept = Instant::now();
    while let Some(pool) = pool.upgrade() {
        let now = Instant::now();
        let is_watched = {
            let mut state = pool.state.lock();
            pool.expire_waiters(&mut state, now);
            if now >= swept + SWEEP_EVERY {
                swept = now;
                state.is_watched = !state.waiters.is_empty();
                pool.sweep(&mut state, now);
            }
            pool.dispatch(&mut state, now);
            pool.stats.publish(state.idle.len(), state.leased, state.open, state.waiters.len());
            state.is_watched
        };
        drop(pool);
        if is_watched { sleep(WATCH_TICK).await } else { _ = timeout(SWEEP_EVERY, has_waiters.notified()).await }
    }
}

impl Pool {
    fn expire_waiters(&self, state: &mut State, now: Instant) {
        let open_breaker = self.allowance(now).err();
        for waiter in std::mem::take(&mut state.waiters) {
            match open_breaker.or((now >= waiter.deadline).then_some(Refusal::WaitedTooLong(RULE))) {
                _ if waiter.grant.is_closed() => {}
                Some(refusal) => _ = waiter.grant.send(Err(self.refuse(refusal))),
                None => state.waiters.push_back(waiter),
            }
        }
    }

    fn sweep(self: &Arc<Self>, state: &mut State, now: Instant) {
        let mut spare = state.open.saturating_sub(self.config.pool.min);
        for mut pooled in std::mem::take(&mut state.idle) {
            let (is_at_rest, reason) = if !pooled.backend.is_alive() {
                (false, "the server closed it")
            } else if now >= pooled.expires {
                (true, "it reached pool.max_lifetime")
            } else if spare > 0 && now >= pooled.idle_since + self.config.pool.idle_timeout {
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
        let keeps_min = state.vacated_until.is_none_or(|until| Instant::now() >= until);
        let for_min = if keeps_min { self.config.pool.min.saturating_sub(state.open - state.connecting) } else { 0 };
        state.waiters.len().min(self.room(state, limit)).saturating_sub(state.idle.len()).max(for_min)
    }

    #[inline]
    pub(super) fn grow(self: &Arc<Self>, state: &mut State, limit: usize) {
        // While connects are failing, one at a time is enough to find out when they work.
        while state.open < self.config.pool.size.get()
            && state.connecting < self.shortfall(state, limit)
            && (state.failures == 0 || state.connecting == 0)
        {
            state.open += 1;
            state.connecting += 1;
            tokio::spawn(self.clone().connect(state.failures));
        }
    }

    async fn connect(self: Arc<Self>, failures: u32) {
        let server = &self.site.server;
        server.pace_connect(failures).await;
        let is_wanted = {
            let state = self.state.lock();
            let has_failed_since = state.failures > failures;
            !has_failed_since && self.allowance(Instant::now()).is_ok_and(|limit| self.shortfall(&state, limit) > 0)
        };
        let connected = if is_wanted { Some(server.connect(&self.login, &[]).await) } else { None };
        let mut state = self.state.lock();
        state.connecting -= 1;
        match connected {
            Some(Ok(backend)) => return self.take_in(&mut state, backend),
            Some(Err(failure)) => {
                if state.failures == 0 && !failure.is_outage() {
                    tracing::warn!(database = ?self.login.database, user = ?self.login.user, %failure, "cannot open a backend");
                }
                state.failures = state.failures.saturating_add(1);
                match failure.refusal() {
                    Some(refusal) => self.login_refused(&mut state, refusal),
                    None => self.site.service.check_as(&self.login),
                }
            }
            None => {}
        }
        state.open -= 1;
        self.dispatch(&mut state, Instant::now());
    }

    fn login_refused(&self, state: &mut State, refusal: &crate::protocol::PgError) {
        self.greetings.revoke();
        // Waiters are better served late by the backends that are open than not at all.
        if state.leased == 0 && state.idle.is_empty() {
            state.waiters.drain(..).for_each(|waiter| _ = waiter.grant.send(Err(refusal.clone().into_fatal())));
        }
    }

    /// The backend must be counted in `open` already.
    pub(super) fn take_in(self: &Arc<Self>, state: &mut State, backend: Backend) {
        state.failures = 0;
        self.site.service.check_as(&self.login);
        let now = Instant::now();
        let lifetime = self.config.pool.max_lifetime.mul_f64(1.0 - LIFETIME_JITTER * rand::random::<f64>());
        state.idle.push(Box::new(Pooled {
            backend,
            meter: self.site.server.meter(),
            expires: now + lifetime,
            idle_since: now,
        }));
        self.dispatch(state, now);
    }

    /// Closes a backend. Its slot is free once the server process has gone.
    pub(super) fn retire(self: &Arc<Self>, pooled: Box<Pooled>, is_at_rest: bool, reason: &'static str) {
        tracing::debug!(pid = pooled.backend.canceller.key.pid, reason, "closing a backend");
        let pool = self.clone();
        tokio::spawn(async move {
            pooled.backend.close(is_at_rest).await;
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
        self.greetings.revoke();
        let mut state = self.state.lock();
        state.vacated_until = Some(Instant::now() + VACATE_FOR);
        for pooled in std::mem::take(&mut state.idle) {
            self.retire(pooled, true, "its database is being dropped or copied");
        }
    }
}
