//! Counts the backends that clients keep between transactions, and keeps them from becoming the whole pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use tokio::sync::{Mutex, Notify};

use super::Pool;
use crate::admission::{OnOverload, Refusal};
use crate::protocol::PgError;

const RULE: &str = "the limit on pinned backends";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinReason {
    AdvisoryLock,
    TemporaryObject,
    HeldCursor,
    /// One that is too large, over a client's limit, or made by opaque code.
    PreparedStatement,
    /// In a client encoding that the shared connection cannot serve.
    Listen,
    /// Something that cannot be seen or reset.
    HiddenState,
    Replication,
}

impl PinReason {
    pub fn label(self) -> &'static str {
        match self {
            Self::AdvisoryLock => "advisory_lock",
            Self::TemporaryObject => "temporary_object",
            Self::HeldCursor => "held_cursor",
            Self::PreparedStatement => "prepared_statement",
            Self::Listen => "listen",
            Self::HiddenState => "hidden_state",
            Self::Replication => "replication",
        }
    }
}

#[derive(Default)]
pub(super) struct Pins {
    count: AtomicUsize,
    /// Fair, so that waiters are served in order.
    turn: Mutex<()>,
    freed: Notify,
}

impl Pins {
    pub fn limit_changed(&self) {
        self.freed.notify_one();
    }
}

/// One backend that is pinned, or is about to be.
pub struct Pin {
    pool: Arc<Pool>,
    reason: Option<PinReason>,
}

impl Pool {
    /// For a statement that visibly pins: waits until that would leave a backend for everyone else.
    pub async fn reserve_pin(self: &Arc<Self>, arrival: Instant) -> Result<Pin, PgError> {
        self.reserve_pin_by(self.deadline(arrival), OnOverload::Auto).await
    }

    pub(super) async fn reserve_pin_by(
        self: &Arc<Self>,
        deadline: Instant,
        on_overload: OnOverload,
    ) -> Result<Pin, PgError> {
        if on_overload != OnOverload::Wait {
            self.limit(Instant::now())?;
        }
        let most = || (self.size() - 1).max(1);
        if on_overload == OnOverload::Refuse && self.pins.count.load(SeqCst) >= most() {
            return Err(self.refuse(Refusal::NoRoom(RULE)));
        }
        let wait = async {
            let _turn = self.pins.turn.lock().await;
            while self.pins.count.load(SeqCst) >= most() {
                self.pins.freed.notified().await;
            }
            Ok(self.pin())
        };
        let pin = tokio::time::timeout_at(deadline.into(), self.unless_superseded(wait)).await;
        pin.map_err(|_| self.refuse(Refusal::WaitedTooLong(RULE)))?
    }

    /// Whether a pin that could be refused would leave half of the backends to everyone else.
    pub fn can_spare_pin(&self) -> bool {
        self.pins.count.load(SeqCst) * 2 < self.size()
    }

    /// For work that is admitted already, and so cannot be made to wait.
    pub fn pin(self: &Arc<Self>) -> Pin {
        self.pins.count.fetch_add(1, SeqCst);
        Pin { pool: self.clone(), reason: None }
    }
}

impl Pin {
    pub fn reason(&self) -> Option<PinReason> {
        self.reason
    }

    /// Whether the backend may have statements that the pooler does not know.
    pub fn has_statements(&self) -> bool {
        self.reason == Some(PinReason::PreparedStatement)
    }

    /// Records what the server has confirmed.
    pub fn confirm(&mut self, reason: PinReason) {
        if self.reason != Some(reason) {
            let stats = &self.pool.stats;
            self.reason.replace(reason).into_iter().for_each(|old| stats.unpinned(old));
            stats.pinned(reason, self.pool.pins.count.load(SeqCst));
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.reason.into_iter().for_each(|reason| self.pool.stats.unpinned(reason));
        self.pool.pins.count.fetch_sub(1, SeqCst);
        self.pool.pins.freed.notify_one();
    }
}
