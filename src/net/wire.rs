//! A stream with a buffer in each direction. Buffers take memory only while they hold bytes.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

use super::tls::TlsStream;
use super::{Stream, threads};
use crate::protocol::frame::{Header, Message};

/// Small reads go through one buffer for each thread, and only what arrived is kept.
const SMALL_READ: usize = 16 << 10;
/// A connection that keeps filling small reads gets room of its own, which grows to this.
pub(super) const LARGE_READ: usize = 256 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(SMALL_READ));
}

#[derive(Debug, Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl Buffer {
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.bytes.len() {
            self.bytes.clear();
            self.start = 0;
        }
    }

    pub fn clear(&mut self) {
        self.consume(self.len());
    }

    /// For appending.
    #[inline]
    pub fn tail(&mut self) -> &mut Vec<u8> {
        if self.start > self.len() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        } else if self.bytes.capacity() == 0 {
            self.bytes.reserve(256);
        }
        &mut self.bytes
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.tail().extend_from_slice(bytes);
    }

    /// Moves the first `len` bytes to the end of `to`.
    #[inline]
    pub fn pass(&mut self, len: usize, to: &mut Self) {
        if len >= SMALL_READ && len == self.len() && to.is_empty() {
            std::mem::swap(self, to);
        } else {
            to.push(&self[..len]);
            self.consume(len);
        }
    }

    pub(super) fn trim(&mut self, keep: usize) {
        if self.is_empty() && self.bytes.capacity() > keep {
            *self = Self::default();
        }
    }
}

#[derive(Debug)]
pub struct Wire {
    stream: Stream,
    pub input: Buffer,
    pub output: Buffer,
    /// The thread that the socket is registered with.
    home: u16,
    /// The bytes of the large reads that have come in a row, up to `LARGE_READ`.
    streak: u32,
}

impl Wire {
    pub fn new(stream: Stream) -> Self {
        Self { stream, input: Buffer::default(), output: Buffer::default(), home: threads::current(), streak: 0 }
    }

    pub fn is_home(&self) -> bool {
        self.home == threads::current()
    }

    pub fn rehome(self) -> io::Result<Self> {
        Ok(Self { stream: self.stream.rehome()?, home: threads::current(), ..self })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn tls(&self) -> Option<&TlsStream> {
        if let Stream::Tls(tls) = &self.stream { Some(tls) } else { None }
    }

    /// The stream, and what has been read from it and not consumed.
    pub(super) fn into_parts(self) -> (Stream, Buffer) {
        (self.stream, self.input)
    }

    /// Output that has not been flushed is never sent.
    pub fn shut_down_writing(&mut self) {
        if let Stream::Tls(tls) = &mut self.stream {
            tls.say_goodbye();
        }
        self.stream.shut_down_writing();
    }

    /// Frees empty buffers that are larger than `keep`.
    #[inline]
    pub fn trim(&mut self, keep: usize) {
        self.input.trim(keep);
        self.output.trim(keep);
        if self.input.is_empty() {
            self.streak = 0;
        }
    }

    /// Reads once. The end of the stream is an error.
    #[inline]
    pub fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let read = ready!(match &mut self.stream {
            Stream::Tcp(socket) => poll_plain(socket, cx, &mut self.input, self.streak as usize),
            Stream::Unix(socket) => poll_plain(socket, cx, &mut self.input, self.streak as usize),
            Stream::Tls(tls) => tls.poll_read(cx, &mut self.input),
        })?;
        self.streak = if read >= SMALL_READ / 2 { (self.streak as usize + read).min(LARGE_READ) as u32 } else { 0 };
        Poll::Ready(if read == 0 { Err(closed()) } else { Ok(()) })
    }

    /// Bytes leave `output` only once the kernel has them, with or without TLS.
    #[inline]
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            let written = ready!(match &mut self.stream {
                Stream::Tcp(socket) => Pin::new(socket).poll_write(cx, &self.output),
                Stream::Unix(socket) => Pin::new(socket).poll_write(cx, &self.output),
                Stream::Tls(tls) => tls.poll_write(cx, &self.output),
            })?;
            self.output.consume(written);
        }
        Poll::Ready(Ok(()))
    }

    pub async fn fill(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Sends what is waiting, and takes the next message whole. Cancel-safe.
    pub async fn receive(&mut self, max_size: usize) -> io::Result<Received> {
        let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
        self.flush().await?;
        loop {
            match Header::peek(&self.input).map_err(|malformed| invalid(malformed.to_string()))? {
                Some(header) if header.size > max_size => return Err(invalid("message too long".into())),
                Some(header) if header.size <= self.input.len() => {
                    let message = self.input[..header.size].to_vec();
                    self.input.consume(header.size);
                    return Ok(Received(message));
                }
                _ => self.fill().await?,
            }
        }
    }
}

#[inline]
fn poll_plain(
    socket: &mut (impl AsyncRead + Unpin),
    cx: &mut Context,
    input: &mut Buffer,
    streak: usize,
) -> Poll<io::Result<usize>> {
    if streak >= SMALL_READ {
        let (tail, room) = (input.tail(), (4 * streak).min(LARGE_READ));
        if tail.capacity() - tail.len() < room / 2 {
            tail.reserve(room);
        }
        return poll_read_buf(Pin::new(socket), cx, tail);
    }
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.clear();
        poll_read_buf(Pin::new(socket), cx, scratch).map_ok(|read| {
            input.push(scratch);
            read
        })
    })
}

pub(super) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed")
}

pub struct Received(Vec<u8>);

impl Received {
    pub fn message(&self) -> Message<'_> {
        Message(&self.0)
    }

    pub fn parts(&self) -> (u8, &[u8]) {
        (self.message().tag(), self.message().body())
    }
}
