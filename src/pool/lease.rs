//! The use of one backend by one holder.
//!
//! A lease that is dropped in use, even by a panic, closes its backend and frees the slot.

use std::sync::Arc;
use std::time::Instant;

use super::Pool;
use crate::backend::Backend;
use crate::server::Meter;

pub struct Pooled {
    pub backend: Backend,
    pub meter: Meter,
    pub(super) expires: Instant,
    pub(super) idle_since: Instant,
}

pub struct Lease {
    pool: Arc<Pool>,
    pooled: Option<Box<Pooled>>,
    /// Nothing has been sent on it.
    is_unused: bool,
}

impl Lease {
    pub(super) fn new(pool: Arc<Pool>, pooled: Box<Pooled>) -> Self {
        Self { pool, pooled: Some(pooled), is_unused: true }
    }

    /// Undoes `new`, for a lease that was never counted.
    pub(super) fn into_unused(mut self) -> Option<Box<Pooled>> {
        self.pooled.take()
    }

    /// Readies the backend for use on this thread.
    #[inline]
    pub fn begin(mut self) -> std::io::Result<Self> {
        self.is_unused = false;
        if let Some(mut pooled) = self.pooled.take_if(|pooled| !pooled.backend.wire.is_home()) {
            let rehomed = pooled.backend.wire.rehome();
            pooled.backend.wire = rehomed.inspect_err(|_| drop(Slot(self.pool.clone())))?;
            self.pooled = Some(pooled);
        }
        Ok(self)
    }

    /// Hands the backend on. It must be at rest, and hold nothing of its last client's beyond what it records.
    #[inline]
    pub fn release(mut self) {
        self.is_unused = true;
    }

    /// Closes a backend that is at rest but cannot be handed on.
    pub fn discard(mut self, reason: &'static str) {
        self.end(|pool, _, pooled| pool.retire(pooled, true, reason));
    }

    /// Closes the backend but keeps its place in the pool, for a connection of another kind.
    pub async fn into_slot(mut self) -> Slot {
        let (slot, pooled) = (Slot(self.pool.clone()), self.pooled.take());
        if let Some(pooled) = pooled {
            pooled.backend.close(true).await;
        }
        slot
    }

    #[inline]
    fn end(&mut self, dispose: impl FnOnce(&Arc<Pool>, &mut super::State, Box<Pooled>)) {
        if let Some(pooled) = self.pooled.take() {
            pooled.meter.excuse();
            let mut state = self.pool.state.lock();
            state.leased -= 1;
            dispose(&self.pool, &mut state, pooled);
        }
    }
}

/// A lease whose backend is gone.
pub struct Slot(Arc<Pool>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.state.lock().leased -= 1;
        self.0.free_slot();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_unused {
            self.end(|pool, state, pooled| pool.put(state, pooled, Instant::now()));
        } else {
            self.end(|pool, _, pooled| pool.retire(pooled, false, "it was left in mid-request"));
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
