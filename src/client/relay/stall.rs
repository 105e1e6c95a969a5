//! Keeps clients that stop reading, or stop sending in mid-message, from taking the whole pool.
//!
//! PostgreSQL waits for such a client for ever, and so does the relay, unless others are paying for it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::Relay;
use crate::client::{Exit, HIGH_WATER};
use crate::config::Mode;
use crate::pool::Backends;
use crate::protocol::{PgError, code};

const STALLED_AFTER: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// A wait for the client, which lasts until any byte moves.
pub struct Stall {
    timer: Pin<Box<Sleep>>,
    /// The client's unwritten bytes, and those of its message that have yet to come.
    stands_at: (usize, usize),
    counted_in: Option<Arc<Backends>>,
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.counted_in.iter().for_each(|pool| _ = pool.stalled.fetch_sub(1, Relaxed));
    }
}

impl Relay<'_> {
    /// For when nothing can move.
    #[inline]
    pub(super) fn poll_stall(&mut self, cx: &mut Context) -> Result<(), Exit> {
        let stands_at = (self.client.wire.output.len(), self.flow.upstream);
        let awaits_client = stands_at.0 >= HIGH_WATER || (stands_at.1 > 0 && self.client.wire.input.is_empty());
        self.stall.take_if(|stall| stall.stands_at != stands_at);
        let pool = &self.client.pool;
        if !awaits_client || pool.config.pool.mode == Mode::Session {
            return Ok(());
        }
        let begin = || Stall { timer: Box::pin(sleep(STALLED_AFTER)), stands_at, counted_in: None };
        let stall = self.stall.get_or_insert_with(begin);
        while stall.timer.as_mut().poll(cx).is_ready() {
            if stall.counted_in.replace(Arc::clone(pool)).is_none() {
                pool.stalled.fetch_add(1, Relaxed);
            }
            if pool.stalled.load(Relaxed) * 2 > pool.size() && pool.has_waiters() {
                self.stall = None;
                pool.stats.timed_out("a stalled client");
                let cause = "terminating a connection that has stalled in mid-request while others wait";
                return Err(self.evict(Exit::Fatal(PgError::fatal(code::TERMINATED, cause))));
            }
            stall.timer.set(sleep(LOOK_EVERY));
        }
        Ok(())
    }
}
