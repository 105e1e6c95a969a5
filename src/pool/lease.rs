//! The use of one backend by one holder.
//!
//! A lease that is dropped in use, even by a panic, closes its backend and frees the slot.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::traffic::{Holder, Listed};
use super::{Backends, PinReason, State};
use crate::admission::{Ending, Ticket};
use crate::backend::{Backend, Failure};
use crate::server::{Meter, Place};
use crate::sql::Shape;

/// A server reports its statistics, and another pooler shares its backend, only between transactions.
const MOST_HANDOVERS: u8 = 16;

pub struct Pooled {
    pub backend: Backend,
    pub meter: Arc<Meter>,
    pub(super) place: Place,
    pub(super) listed: Listed,
    pub(super) expires: Instant,
    pub(super) idle_since: Instant,
    /// In its last lease.
    pub(super) has_been_lane: bool,
    /// Its last client's transaction has yet to be rolled back. That client waits until this is dropped.
    pub left_open: Option<oneshot::Sender<()>>,
    /// How many leases in a row have begun so.
    pub(super) handovers: u8,
}

impl Pooled {
    pub async fn end_what_was_left_open(&mut self) -> Result<(), Failure> {
        if let Some(_last_client) = self.left_open.take() {
            self.backend.insist("ROLLBACK").await?.succeeded()?;
        }
        Ok(())
    }
}

pub struct Lease {
    pool: Arc<Backends>,
    pooled: Option<Box<Pooled>>,
    /// Until the first transaction ends.
    ticket: Option<Ticket>,
    pub(super) permits: Vec<OwnedSemaphorePermit>,
    /// The first statement, if its time shows whether its shape suits batching.
    timed_read: Option<Arc<Shape>>,
    stage: Stage,
    pinned_for: Option<PinReason>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unused,
    InUse { is_given_up: bool },
    Released { is_given_up: bool },
}

impl Lease {
    pub(super) fn new(pool: Arc<Backends>, pooled: Box<Pooled>, ticket: Ticket) -> Self {
        pooled.listed.0.set_holder(Holder::Pooler);
        Self {
            pool,
            pooled: Some(pooled),
            ticket: Some(ticket),
            permits: Vec::new(),
            timed_read: None,
            stage: Stage::Unused,
            pinned_for: None,
        }
    }

    /// Takes back a lease that nobody received, under the pool's lock.
    pub(super) fn undo(mut self, state: &mut State, now: Instant) {
        self.end_ticket(state, now);
        state.leased -= 1;
        self.listed.0.set_holder(Holder::Nobody);
        state.idle.extend(self.pooled.take());
    }

    /// Readies the backend for use on this thread.
    pub async fn begin(self) -> Result<Self, Failure> {
        let mut lease = self.take_over()?;
        lease.end_what_was_left_open().await?;
        Ok(lease)
    }

    /// The same, for a holder that deals with `left_open` itself.
    #[inline]
    pub fn take_over(mut self) -> std::io::Result<Self> {
        self.handovers = if self.left_open.is_some() { self.handovers.saturating_add(1) } else { 0 };
        self.stage = Stage::InUse { is_given_up: false };
        if !self.backend.wire.is_home() {
            let (slot, mut pooled) = self.split();
            pooled.backend.wire = pooled.backend.wire.rehome()?;
            return Ok(slot.rejoin(pooled));
        }
        Ok(self)
    }

    fn split(mut self) -> (Slot, Box<Pooled>) {
        let pooled = self.pooled.take().expect("a lease has its backend until it ends");
        (Slot(Some(self)), pooled)
    }

    pub fn pool(&self) -> &Backends {
        &self.pool
    }

    pub fn time_read(&mut self, shape: &Arc<Shape>) {
        self.timed_read = Some(shape.clone());
    }

    /// The client has cancelled, or left in mid-request.
    pub fn give_up(&mut self) {
        self.stage = Stage::InUse { is_given_up: true };
    }

    #[inline]
    pub fn serve_client(&self, pid: i32) {
        self.listed.0.set_holder(Holder::Client(pid));
    }

    /// The client keeps the backend between transactions, for a pin or else for its session.
    #[inline]
    pub fn keep_for(&mut self, reason: Option<PinReason>) {
        if std::mem::replace(&mut self.pinned_for, reason) != reason {
            *self.listed.0.pin.lock() = reason.map(|reason| (reason, Instant::now()));
        }
        self.keep();
    }

    /// It is not scheduled again.
    fn keep(&mut self) {
        if self.ticket.is_some() {
            self.permits.clear();
            let pool = self.pool.clone();
            self.end_ticket(&mut pool.state.lock(), Instant::now());
        }
    }

    /// Hands the backend on. It must be at rest, and hold nothing of its last client's beyond what it records.
    #[inline]
    pub fn release(mut self) {
        self.stage = Stage::Released { is_given_up: self.stage == Stage::InUse { is_given_up: true } };
    }

    pub fn may_hand_over(&self) -> bool {
        self.handovers < MOST_HANDOVERS
    }

    /// Leaves the ROLLBACK to the next holder. The receiver fails once it has run.
    pub fn leave_open(&mut self) -> oneshot::Receiver<()> {
        let (last_client, ended) = oneshot::channel();
        self.left_open = Some(last_client);
        ended
    }

    /// Closes a backend that is at rest but cannot be handed on.
    pub fn discard(mut self, reason: &'static str) {
        self.end(|pool, _, pooled, _| pool.retire(pooled, true, reason));
    }

    /// Closes the backend but keeps its place in the pool, for a connection of another kind.
    pub async fn into_slot(mut self) -> (Slot, Place) {
        self.keep();
        let (slot, pooled) = self.split();
        pooled.backend.close(true).await;
        (slot, pooled.place)
    }

    #[inline]
    fn end_ticket(&mut self, state: &mut State, now: Instant) {
        let Some(ticket) = self.ticket.take() else { return };
        let is_given_up =
            matches!(self.stage, Stage::InUse { is_given_up: true } | Stage::Released { is_given_up: true });
        let meter = state.meters[ticket.0].take();
        let busy = meter.as_ref().and_then(|meter| meter.close(is_given_up || self.stage == Stage::Unused));
        let ending = match busy {
            _ if is_given_up => Ending::GivenUp,
            Some(busy) if !busy.is_zero() => Ending::Answered(busy),
            _ => Ending::Unmeasured,
        };
        if let (Some(shape), Some(meter), Ending::Answered(busy)) = (&self.timed_read, meter, ending) {
            shape.pace.took(busy.saturating_sub(meter.round_trip()));
        }
        state.scheduler.finish(ticket, ending, now);
    }

    #[inline]
    fn end(&mut self, dispose: impl FnOnce(&Arc<Backends>, &mut State, Box<Pooled>, Instant)) {
        if let Some(pooled) = self.pooled.take() {
            let (pool, now) = (self.pool.clone(), Instant::now());
            let state = &mut pool.state.lock();
            self.end_ticket(state, now);
            pooled.meter.excuse();
            pooled.listed.0.set_holder(Holder::Nobody);
            if self.pinned_for.is_some() {
                pooled.listed.0.pin.lock().take();
            }
            state.leased -= 1;
            dispose(&pool, state, pooled, now);
        }
    }
}

/// A lease whose backend is gone.
pub struct Slot(Option<Lease>);

impl Slot {
    fn rejoin(mut self, pooled: Box<Pooled>) -> Lease {
        let mut lease = self.0.take().expect("a slot has its lease until it ends");
        lease.pooled = Some(pooled);
        lease
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(mut lease) = self.0.take() {
            lease.keep();
            lease.pool.state.lock().leased -= 1;
            lease.pool.free_slot();
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.stage {
            Stage::InUse { .. } => self.end(|pool, _, pooled, _| {
                // A holder that unwinds has had no chance to stop its statement.
                if std::thread::panicking() {
                    tokio::spawn(pooled.backend.canceller.clone().cancel());
                }
                pool.retire(pooled, false, "it was left in mid-request")
            }),
            _ => self.end(|pool, state, pooled, now| pool.put(state, pooled, now)),
        }
    }
}

impl std::ops::Deref for Lease {
    type Target = Pooled;

    #[inline]
    fn deref(&self) -> &Pooled {
        self.pooled.as_ref().expect("a lease has its backend until it ends")
    }
}

impl std::ops::DerefMut for Lease {
    #[inline]
    fn deref_mut(&mut self) -> &mut Pooled {
        self.pooled.as_mut().expect("a lease has its backend until it ends")
    }
}
