//! The client has gone, or must go: stops its work, rolls it back, and reuses the backend.
//!
//! Nothing that the client did not finish sending may commit, and nothing that must finish is cancelled.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use tokio::time::timeout;

use super::Relay;
use super::note::{Note, Sequel};
use crate::client::Exit;
use crate::protocol::backend::Status;
use crate::protocol::frame::{self, put_text};
use crate::protocol::frontend;
use crate::sql::Effects;

/// A cancel that arrives before its statement has started is ignored, so it is repeated, less and less often.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_secs(5);

impl Relay<'_> {
    /// Returns what is left for the client's own goodbye to say, which is nothing.
    pub(super) async fn abandon(mut self, exit: Exit) -> Exit {
        tracing::debug!(pid = self.client.mailbox.key.pid, ?exit, "client left with a backend");
        let is_mid_reply = self.flow.downstream > 0 && !self.flow.downstream_is_hidden;
        self.client.hang_up(if is_mid_reply { &Exit::Vanished } else { &exit }).await;
        self.client.stop_listening(None);
        if !self.is_at_rest() && matches!(exit, Exit::Vanished) {
            self.client.pool.stats.abandoned.increment(1);
            self.lease.give_up();
        }
        let is_usable = !self.is_broken && self.wind_down().await.is_ok();
        if self.footprint.has(Effects::DDL) {
            self.client.pool.site.catalog.invalidate();
        }
        if is_usable {
            self.release();
        }
        Exit::Vanished
    }

    async fn wind_down(&mut self) -> Result<(), Exit> {
        if self.flow.upstream > 0 {
            // Half a message cannot be finished. The server rolls back, and exits, when it reads the end of the stream.
            self.lease.backend.wire.shut_down_writing();
            self.lease.backend.wire.output.clear();
            self.drain(!self.flow.must_finish).await?;
            return Err(Exit::Vanished);
        }
        self.hold();
        self.drain(!self.flow.must_finish).await?;
        self.finish_harvest().await?;
        if self.ledger.is_unsynced() {
            // A Sync alone would commit what has run.
            if !self.ledger.is_skipping() {
                self.send_own(b"ROLLBACK", |_| Sequel::None);
            }
            self.sync(Note::hidden(Sequel::None));
            self.drain(false).await?;
        }
        if self.status != Status::Idle {
            self.lease.backend.insist("ROLLBACK").await?.succeeded()?;
        }
        self.footprint.resolve(&self.client.pool).await;
        if self.footprint.has(Effects::TAINTS) {
            self.spoiled = Some("it holds state that cannot be reset");
        } else if self.keeps_backend() || self.has_unsettled_business() {
            self.lease.backend.has_temporary_schema |= self.keeps_backend() || self.footprint.has(Effects::OPAQUE);
            self.lease.backend.discard_all().await?;
            self.footprint.needs_scrub = false;
        }
        Ok(())
    }

    /// Reads and drops replies until nothing is owed.
    async fn drain(&mut self, cancels: bool) -> Result<(), Exit> {
        let mut pause = FIRST_PAUSE;
        // What is nearly done is cheaper to wait for than to cancel.
        let mut wait = Duration::from_millis(2);
        loop {
            let drained = poll_fn(|cx| {
                loop {
                    self.client.wire.output.clear();
                    if std::mem::take(&mut self.flow.is_copying_in) && self.flow.upstream == 0 {
                        frame::write(self.out(), frontend::COPY_FAIL, |out| put_text(out, b"the client left"));
                    }
                    let has_moved = self.poll_cancel(cx) | self.poll_backend(cx)?;
                    if self.is_drained() {
                        return Poll::Ready(Ok(()));
                    } else if !has_moved {
                        return Poll::Pending;
                    }
                }
            });
            if let Ok(drained) = timeout(wait, drained).await {
                return drained;
            }
            if cancels && !self.ledger.is_empty() {
                self.cancel();
            }
            (wait, pause) = (pause, (pause * 4).min(LAST_PAUSE));
        }
    }
}
