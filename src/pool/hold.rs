//! What stops a pool from lending: an operator's pause, a reload that has replaced it, or the lack of a host.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::time::timeout_at;

use super::{Backends, Pool, State};
use crate::admission::{Demand, OnOverload, Refusal};
use crate::protocol::{PgError, code};

pub(super) const PAUSE: &str = "a database that is paused";
pub(super) const FAILOVER: &str = "a host to use (failover_wait)";

fn moved() -> PgError {
    PgError::error(code::CANNOT_CONNECT_NOW, "the settings changed while it waited").with_hint("Retry.")
}

/// Whether an error only says that the request, of which nothing has run, belongs with the pool's successor.
pub fn is_move(error: &PgError) -> bool {
    error.is(code::CANNOT_CONNECT_NOW) && *error == moved()
}

/// Counts a request among those that a pause holds.
struct Held<'a>(&'a Backends, Instant);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.state.lock().held -= 1;
        self.0.traffic.add_wait(self.1.elapsed());
    }
}

impl Pool {
    /// New settings may let a request wait for longer.
    pub(super) async fn wait_while_held(&self, demand: &mut Demand) -> Result<(), PgError> {
        self.unless_superseded(self.wait_out_hold(demand)).await
    }

    /// Breaks off a wait under limits that no longer hold.
    pub(super) async fn unless_superseded<T>(
        &self,
        wait: impl Future<Output = Result<T, PgError>>,
    ) -> Result<T, PgError> {
        let superseded = self.superseded.notified();
        if self.is_superseded() {
            return Err(moved());
        }
        tokio::select! {
            biased;
            outcome = wait => outcome,
            () = superseded => Err(moved()),
        }
    }
}

impl Backends {
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }

    pub(super) fn set_paused(self: &Arc<Self>, is_paused: bool) {
        let state = &mut *self.state.lock();
        if std::mem::replace(&mut state.is_paused, is_paused) != is_paused {
            self.apply_hold(state);
        }
    }

    /// Returns false if they were replaced already.
    pub(super) fn set_replaced(self: &Arc<Self>) -> bool {
        let state = &mut *self.state.lock();
        let was_replaced = std::mem::replace(&mut state.is_replaced, true);
        self.apply_hold(state);
        !was_replaced
    }

    fn apply_hold(self: &Arc<Self>, state: &mut State) {
        self.is_held.store(state.is_paused || state.is_replaced, Relaxed);
        // Those that are in use now must not outlast a pause.
        (state.generation, state.failures) = (state.generation + 1, 0);
        self.review_idle(state);
        state.scheduler.drain();
        self.hold_changed.notify_waiters();
    }

    /// Holds requests while the server has no host, and lets them go when it has one or they have waited enough.
    pub(super) fn follow_server(self: &Arc<Self>, state: &mut State, now: Instant) {
        let server = &self.site.server;
        if server.is_pressed() {
            self.review_idle(state);
        }
        if server.lacks_host() {
            state.scheduler.drain();
        }
        if state.held > 0 && !self.is_held() && server.share(now) != Ok(0.0) {
            self.hold_changed.notify_waiters();
        }
    }

    fn count_held(&self, state: &mut State, demand: &Demand, rule: &'static str) -> Result<Held<'_>, PgError> {
        if demand.on_overload == OnOverload::Refuse {
            return Err(self.refuse(Refusal::NoRoom(rule)));
        } else if state.held >= state.max_waiting {
            return Err(self.refuse(Refusal::QueueFull(rule)));
        }
        state.held += 1;
        Ok(Held(self, Instant::now()))
    }

    pub(super) async fn wait_for_host(&self, demand: &mut Demand) -> Result<(), PgError> {
        let (server, start) = (&self.site.server, Instant::now());
        // The server's refusal, which names the cause, comes before this.
        let deadline = demand.deadline.max(start + server.config.failover_wait + Duration::from_secs(1));
        loop {
            let changed = self.hold_changed.notified();
            if self.is_held() || !server.lacks_host() {
                // Being held does not count as waiting in the queue.
                let held_for = start.elapsed();
                (demand.arrival, demand.deadline) = (demand.arrival + held_for, demand.deadline + held_for);
                return Ok(());
            } else if demand.on_overload != OnOverload::Wait {
                self.limit(Instant::now())?;
            }
            let _held = {
                let state = &mut *self.state.lock();
                if state.held == 0 {
                    self.site.service.check_as(&state.login);
                }
                self.count_held(state, demand, FAILOVER)?
            };
            timeout_at(deadline.into(), changed).await.map_err(|_| self.refuse(Refusal::WaitedTooLong(FAILOVER)))?;
        }
    }

    /// Waits outside the scheduler, which would take a pause or a failover for overload.
    pub(super) async fn wait_out_hold(&self, demand: &mut Demand) -> Result<(), PgError> {
        self.wait_for_host(demand).await?;
        loop {
            let changed = self.hold_changed.notified();
            let _held = match &mut *self.state.lock() {
                State { is_replaced: true, .. } => return Err(moved()),
                State { is_paused: false, .. } => return Ok(()),
                state => self.count_held(state, demand, PAUSE)?,
            };
            timeout_at(demand.deadline.into(), changed)
                .await
                .map_err(|_| self.refuse(Refusal::WaitedTooLong(PAUSE)))?;
            // Its wait for a backend starts afresh.
            let now = Instant::now();
            (demand.arrival, demand.deadline) = (now, now + (demand.deadline - demand.arrival));
        }
    }
}
