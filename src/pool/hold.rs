//! What stops a pool from lending: an operator's pause, or a reload that has replaced it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::time::timeout_at;

use super::{Backends, Pool, State};
use crate::admission::{Demand, OnOverload, Refusal};
use crate::protocol::{PgError, code};

pub(super) const PAUSE: &str = "a database that is paused";

fn moved() -> PgError {
    PgError::error(code::CANNOT_CONNECT_NOW, "the settings changed while it waited").with_hint("Retry.")
}

/// Whether an error only says that the request, of which nothing has run, belongs with the pool's successor.
pub fn is_move(error: &PgError) -> bool {
    error.is(code::CANNOT_CONNECT_NOW) && *error == moved()
}

/// Counts a request among those that a pause holds.
struct Held<'a>(&'a Backends);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.state.lock().held -= 1;
    }
}

impl Pool {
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

    /// Whether what was learned or cached here may be of another database than its clients now ask for.
    pub fn is_replaced(&self) -> bool {
        self.is_held() && self.state.lock().is_replaced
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

    /// Waits outside the scheduler, which would take a pause for overload.
    pub(super) async fn wait_out_hold(&self, demand: &mut Demand) -> Result<(), PgError> {
        loop {
            let changed = self.hold_changed.notified();
            let _held = match &mut *self.state.lock() {
                State { is_replaced: true, .. } => return Err(moved()),
                State { is_paused: false, .. } => return Ok(()),
                _ if demand.on_overload == OnOverload::Refuse => return Err(self.refuse(Refusal::NoRoom(PAUSE))),
                state if state.held >= state.max_waiting => return Err(self.refuse(Refusal::QueueFull(PAUSE))),
                state => {
                    state.held += 1;
                    Held(self)
                }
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
