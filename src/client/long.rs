//! Reads a long statement, which must be whole before it can be judged. A pool's clients share the room for such statements.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{timeout, timeout_at};

use super::incoming::MAX_STATEMENT;
use super::{Client, Exit, HIGH_WATER, Incoming};
use crate::admission::Refusal;
use crate::protocol::frame::Header;
use crate::protocol::{PgError, code, frontend};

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
    /// `None` if the statement has been refused or skipped.
    pub(super) async fn read_long_statement(&mut self, size: usize) -> Result<Option<OwnedSemaphorePermit>, Exit> {
        if self.session.skipping {
            self.discard_input(size);
            return Ok(None);
        }
        let room = self.pool.long_statements.clone();
        let taken = match room.clone().try_acquire_many_owned(size as u32) {
            Ok(permit) => Ok(permit),
            Err(_) => self.await_room(size).await?,
        };
        let permit = match taken {
            Ok(permit) => permit,
            Err(error) => return self.refuse(error, None).map(|()| None),
        };
        loop {
            let whole = poll_fn(|cx| {
                self.poll_signals(cx)?;
                while Incoming::peek(&self.wire.input)?.is_none() {
                    std::task::ready!(self.poll_fill(cx)).map_err(|_| Exit::Vanished)?;
                }
                Poll::Ready(Ok(()))
            });
            match timeout(PATIENCE, whole).await {
                Ok(read) => return read.map(|()| Some(permit)),
                Err(_) if room.available_permits() >= MAX_STATEMENT => {}
                Err(_) => {
                    let cause = "a long statement was sent too slowly, while others waited";
                    return Err(Exit::Fatal(PgError::fatal(code::LIMIT_EXCEEDED, cause)));
                }
            }
        }
    }

    /// Unlike other waits, it does not read ahead.
    async fn await_room(&mut self, size: usize) -> Result<Result<OwnedSemaphorePermit, PgError>, Exit> {
        let deadline = self.pool.claim(None, &self.session.settings, Instant::now()).deadline();
        let room = self.pool.long_statements.clone().acquire_many_owned(size as u32);
        let mut room = pin!(timeout_at(deadline.into(), room));
        poll_fn(|cx| match self.poll_cancel(cx)? {
            Some(error) => Poll::Ready(Ok(Err(error))),
            None => room.as_mut().poll(cx).map(|taken| {
                let refusal = || self.pool.refuse(Refusal::WaitedTooLong("room for long statements"));
                Ok(taken.ok().and_then(Result::ok).ok_or_else(refusal))
            }),
        })
        .await
    }
}
