//! Message framing: a tag, a length, a body.

use bytes::BufMut;

use super::{PgError, code};

pub const HEADER_LEN: usize = 5;
/// PostgreSQL's own limit on one message.
const MAX_LEN: usize = (1 << 30) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid message format")]
pub struct Malformed;

impl From<Malformed> for PgError {
    fn from(malformed: Malformed) -> Self {
        PgError::fatal(code::PROTOCOL_VIOLATION, malformed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub tag: u8,
    /// The whole message, header included.
    pub size: usize,
}

impl Header {
    #[inline]
    pub fn peek(bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        let Some(&[tag, a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
        match u32::from_be_bytes([a, b, c, d]) as usize {
            len @ 4..=MAX_LEN => Ok(Some(Self { tag, size: len + 1 })),
            _ => Err(Malformed),
        }
    }
}

/// A whole message.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a>(pub &'a [u8]);

impl<'a> Message<'a> {
    pub fn tag(self) -> u8 {
        self.0[0]
    }

    pub fn body(self) -> &'a [u8] {
        &self.0[HEADER_LEN..]
    }
}

/// The whole messages at the start of some bytes; `.0` is what follows them.
#[derive(Clone)]
pub struct Messages<'a>(pub &'a [u8]);

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    #[inline]
    fn next(&mut self) -> Option<Message<'a>> {
        let header = Header::peek(self.0).ok()??;
        let (message, rest) = self.0.split_at_checked(header.size)?;
        self.0 = rest;
        Some(Message(message))
    }
}

/// Reads the fields of a body; `.0` is what is left.
#[derive(Clone)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| Malformed)
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn count(&mut self) -> Result<usize, Malformed> {
        Ok(self.array().map(u16::from_be_bytes)?.into())
    }

    pub fn int(&mut self) -> Result<i32, Malformed> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn text(&mut self) -> Result<&'a [u8], Malformed> {
        let text = self.take(memchr::memchr(0, self.0).ok_or(Malformed)?)?;
        self.0 = &self.0[1..];
        Ok(text)
    }

    pub fn end(self) -> Result<(), Malformed> {
        if self.0.is_empty() { Ok(()) } else { Err(Malformed) }
    }

    /// A length and that many bytes; `None` is NULL.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        usize::try_from(self.int()?).ok().map(|len| self.take(len)).transpose()
    }
}

#[inline]
pub fn write(out: &mut Vec<u8>, tag: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.push(tag);
    write_untagged(out, body);
}

#[inline]
pub fn write_untagged(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u32(0);
    body(out);
    let len = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&len.to_be_bytes());
}

#[inline]
pub fn write_empty(out: &mut Vec<u8>, tag: u8) {
    out.extend_from_slice(&[tag, 0, 0, 0, 4]);
}

#[inline]
pub fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.extend_from_slice(text);
    out.push(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_lengths_are_malformed() {
        assert_eq!(Header::peek(b"Q\0\0\0\x03"), Err(Malformed));
        assert_eq!(Header::peek(b"Q\x7f\xff\xff\xff"), Err(Malformed));
        assert_eq!(Header::peek(b"Q\0\0\0"), Ok(None));
    }

    #[test]
    fn iteration_stops_before_a_partial_message() {
        let mut messages = Messages(b"S\0\0\0\x04Q\0\0\0\x09ab");
        assert_eq!(messages.by_ref().map(Message::tag).collect::<Vec<_>>(), b"S");
        assert_eq!(messages.0.len(), 7);
    }
}
