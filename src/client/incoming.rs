//! The next message from a client, once enough of it has arrived to act on.

use crate::protocol::frame::{HEADER_LEN, Header, Malformed};
use crate::protocol::frontend::*;

/// A longer statement is streamed unread, and is opaque.
pub const MAX_STATEMENT: usize = 4 << 20;
/// How much of any other long message is looked at.
const LONG_MESSAGE_START: usize = 32 << 10;
/// PostgreSQL's limit on messages that carry only a name.
const MAX_SHORT_MESSAGE: usize = 10_001;

#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub tag: u8,
    /// The message as far as it has arrived.
    pub bytes: &'a [u8],
    pub size: usize,
}

impl<'a> Incoming<'a> {
    #[inline]
    pub fn peek(input: &'a [u8]) -> Result<Option<Self>, Malformed> {
        let Some(Header { tag, size }) = Header::peek(input)? else { return Ok(None) };
        let needed = match tag {
            QUERY | PARSE if size <= MAX_STATEMENT => size,
            QUERY | PARSE | BIND => size.min(LONG_MESSAGE_START),
            COPY_DATA | FUNCTION_CALL => HEADER_LEN,
            DESCRIBE | EXECUTE | CLOSE | SYNC | FLUSH | COPY_DONE | COPY_FAIL | TERMINATE
                if size <= MAX_SHORT_MESSAGE =>
            {
                size
            }
            _ => return Err(Malformed),
        };
        Ok((input.len() >= needed).then(|| Self { tag, bytes: &input[..size.min(input.len())], size }))
    }

    pub fn body(&self) -> &'a [u8] {
        &self.bytes[HEADER_LEN..]
    }

    pub fn unread(&self) -> usize {
        self.size - self.bytes.len()
    }

    /// For a Query or a Parse.
    pub fn is_too_long_to_read(&self) -> bool {
        self.size > MAX_STATEMENT
    }
}
