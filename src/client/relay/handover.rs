//! Lets the ROLLBACK of a transaction that has only read go in the same write as the next client's request.
//!
//! ORMs wrap every read in BEGIN and ROLLBACK. While clients are waiting for backends, this halves the trips to the
//! server. Such a ROLLBACK cannot fail and has nothing to report, so its client only needs to hear when it has run.

use std::time::Duration;

use tokio::time::timeout;

use super::note::Sequel;
use super::{Pause, Preamble, Relay};
use crate::client::Exit;
use crate::protocol::backend::Status;
use crate::protocol::{Ask, frame, frontend};
use crate::session::Transaction;
use crate::sql::{Effects, Kind};

/// An older transaction could be about to meet a time limit of the server's, which would then hit the next client.
const YOUNG: Duration = Duration::from_millis(100);
/// If the next client's read turns out slow, the server has long since run the ROLLBACK, but holds back the reply.
const PATIENCE: Duration = Duration::from_millis(25);

impl Relay<'_> {
    /// Pauses if the request at the start of the input is a ROLLBACK that can be left to the backend's next holder.
    #[inline]
    pub(super) fn offer_handover(&mut self) -> Result<Option<Pause>, Exit> {
        if self.status != Status::InTransaction || self.footprint.may_write || !self.could_hand_over() {
            return Ok(None);
        }
        self.opening = self.client.opening()?;
        let Some(opening) = self.opening.as_ref().filter(|opening| {
            opening.runs && opening.sql.shape.kind == Kind::Rollback && !opening.sql.effects.contains(Effects::BEGINS)
        }) else {
            return Ok(None);
        };
        // Without a backend, the ROLLBACK of a failed transaction is answered locally.
        self.client.session.transaction = Transaction::Failed;
        if self.client.can_answer(opening) {
            return Ok(Some(Pause::Handover));
        }
        self.client.session.transaction = Transaction::None;
        Ok(None)
    }

    fn could_hand_over(&self) -> bool {
        const PLAIN: Effects = Effects::HARMLESS.union(Effects::BEGINS).union(Effects::IMPURE);
        let (footprint, session, pool) = (&self.footprint, &self.client.session, &self.client.pool);
        let is_between_requests = self.is_drained()
            && !(self.ledger.is_unsynced() || session.skipping || self.flow.is_mixed || self.flow.needs_preamble)
            && self.client.discarding == 0
            && self.lease.backend.wire.input.is_empty();
        let leaves_nothing = !(footprint.may_have(PLAIN.complement()) || footprint.has_failed || footprint.drops_cache)
            && session.channels.is_empty()
            && !(self.has_unsettled_business() || self.keeps_backend());
        let has_time_limit = || {
            ["idle_in_transaction_session_timeout", "transaction_timeout"]
                .iter()
                .any(|name| session.settings.contains(name))
        };
        is_between_requests
            && leaves_nothing
            && self.lease.may_hand_over()
            && footprint.judged.is_some_and(|at| at >= pool.site.catalog.changed_at() && at.elapsed() < YOUNG)
            && !has_time_limit()
            && pool.has_waiters()
    }

    /// Releases the backend, and waits until the transaction's locks are gone.
    pub(super) async fn hand_over(mut self) {
        let ended = self.lease.leave_open();
        self.client.pool.stats.handovers.increment(1);
        self.release();
        _ = timeout(PATIENCE, ended).await;
    }

    /// Starts the preamble with the end of the last client's transaction.
    pub(super) fn send_inherited_rollback(&mut self, is_last: bool) {
        self.flow.preamble = Preamble::Sent;
        self.send_own(b"ROLLBACK", |ask| Sequel::Preamble { is_last: is_last && ask == Ask::Close });
        if !self.flow.starts_quickly {
            frame::write_empty(self.out(), frontend::FLUSH);
        }
    }
}
