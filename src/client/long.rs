//! Reads a long statement, which must be whole before it can be judged. All clients share the room for such statements.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{timeout, timeout_at};

use super::incoming::MAX_STATEMENT;
use super::{Client, Exit, HIGH_WATER, Incoming};
use crate::protocol::frame::Header;
use crate::protocol::{PgError, code, frontend};

pub const ROOM: usize = 48 << 20;
/// A client that takes longer than this to send its statement gives up its room, if that is short.
const PATIENCE: Duration = Duration::from_secs(5);

impl Client {
    /// The size of the statement at the start of the input, if it is long and has yet to arrive.
    #[inline]
    pub(super) fn long_statement(&self) -> Option<usize> {
        let Header { tag, size } = Header::peek(&self.wire.input).ok()??;
        let is_long = (HIGH_WATER..=MAX_STATEMENT).contains(&size) && size > self.wire.input.len();
        (is_long && matches!(tag, frontend::QUERY | frontend::PARSE)).then_some(size)
    }

    /// Replies to earlier requests go first, since the client may be waiting for them.
    #[inline]
    pub(super) fn awaits_long_statement(&self) -> bool {
        self.wire.output.is_empty() && self.long_statement().is_some()
    }

    /// The room is to be held until the request has a backend, since those are bounded too.
    pub(super) async fn read_long_statement(&mut self, size: usize) -> Result<OwnedSemaphorePermit, Exit> {
        let no_room =
            |cause| Exit::Fatal(PgError::fatal(code::LIMIT_EXCEEDED, cause).with_hint("Reconnect and retry."));
        let room = self.seat.frontend.long_statements.clone();
        let taken = timeout_at(self.pool.deadline(Instant::now()).into(), room.clone().acquire_many_owned(size as u32));
        let Ok(Ok(permit)) = taken.await else { return Err(no_room("too many long statements are waiting")) };
        loop {
            let whole = poll_fn(|cx| {
                self.poll_signals(cx)?;
                while Incoming::peek(&self.wire.input)?.is_none() {
                    std::task::ready!(self.poll_fill(cx)).map_err(|_| Exit::Vanished)?;
                }
                Poll::Ready(Ok(()))
            });
            match timeout(PATIENCE, whole).await {
                Ok(read) => return read.map(|()| permit),
                Err(_) if room.available_permits() >= MAX_STATEMENT => {}
                Err(_) => return Err(no_room("a long statement was sent too slowly, while others waited")),
            }
        }
    }
}
