//! A TLS connection that behaves as a plain one does: one system call for a read or a write, no buffer while it is
//! idle, no decrypted bytes held back, and nothing reported as written until the kernel has it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use rustls::pki_types::CertificateDer;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::records::{End, Engine, Records};
use super::{ALPN, Cipher, Subject, TlsError, certificate, signers};
use crate::net::wire::{LARGE_READ, closed};
use crate::net::{Buffer, Stream, Wire};

/// Room for the headers and tags of a large write's records.
const OVERHEAD: usize = 4 << 10;
/// Twice the longest handshake message that rustls takes.
const MAX_PARTIAL: usize = 128 << 10;
const HANDSHAKE_READ: usize = 2 << 10;

thread_local! {
    /// Encrypted bytes on their way in or out.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; LARGE_READ + OVERHEAD].into());
}

pub struct TlsStream {
    pub(in crate::net) socket: TcpStream,
    records: Box<Records>,
    /// How many of the writer's bytes the unsent records stand for.
    sealed: usize,
    pub(super) binding: Option<Arc<[u8]>>,
}

impl fmt::Debug for TlsStream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("TlsStream").field(&self.socket).finish()
    }
}

impl TlsStream {
    /// The wire's input is taken for the start of the handshake. Steps that `is_costly` picks run on another thread.
    /// Also returns what the other side has sent since.
    pub(super) async fn handshake(
        wire: Wire,
        engine: Engine,
        is_costly: impl Fn(&rustls::CommonState) -> bool,
    ) -> io::Result<(Self, Buffer)> {
        let (Stream::Tcp(socket), input) = wire.into_parts() else { return Err(io::ErrorKind::Unsupported.into()) };
        let records = Box::new(Records::new(engine, input.to_vec()));
        let (mut tls, mut plain) = (Self { socket, records, sealed: 0, binding: None }, Buffer::default());
        loop {
            let (mut records, mut byte) = (tls.records, [0]);
            let is_apart = !records.partial.is_empty() && is_costly(records.state());
            let is_under_way = records.state().handshake_kind().is_some();
            let step = move || {
                let mut arrived = std::mem::take(&mut records.partial);
                records.open(&mut arrived, &mut plain);
                (records, plain)
            };
            (tls.records, plain) = if is_apart {
                tokio::select! {
                    done = signers::run(step, is_under_way) => done?,
                    Ok(0) | Err(_) = tls.socket.peek(&mut byte) => return Err(closed()),
                }
            } else {
                step()
            };
            let sent = poll_fn(|cx| tls.poll_send(cx)).await;
            if !tls.records.state().is_handshaking() {
                return sent.map(|()| (tls, plain));
            }
            tls.check_input()?;
            sent?;
            tls.records.partial.reserve(HANDSHAKE_READ);
            if tls.records.end.is_some() || tls.socket.read_buf(&mut tls.records.partial).await? == 0 {
                return Err(closed());
            }
        }
    }

    pub(super) fn into_wire(self, input: Buffer) -> Wire {
        let mut wire = Wire::new(Stream::Tls(Box::new(self)));
        wire.input = input;
        wire
    }

    pub fn cipher(&self) -> Option<Cipher> {
        Cipher::of(self.records.state())
    }

    /// Whether both sides said that they speak PostgreSQL's protocol.
    pub fn has_alpn(&self) -> bool {
        self.records.state().alpn_protocol() == Some(ALPN)
    }

    /// The hash of the server's certificate, for `tls-server-end-point`, unless its kind of signature defines none.
    pub fn channel_binding(&self) -> Option<&[u8]> {
        self.binding.as_deref()
    }

    /// The other side's. A client's has been verified, or the handshake would have failed.
    pub fn certificate(&self) -> Option<&CertificateDer<'static>> {
        self.records.state().peer_certificates()?.first()
    }

    /// Whom a client's certificate names.
    pub fn client_subject(&self) -> Option<Subject> {
        certificate::parse(self.certificate()?).ok().as_ref().map(Subject::of)
    }

    /// Whether something has left the socket that a read has yet to report.
    pub(in crate::net) fn has_input(&self) -> bool {
        self.records.end.is_some() || !self.records.partial.is_empty()
    }

    fn check_input(&self) -> io::Result<()> {
        match &self.records.end {
            Some(End::Failed(error)) => Err(TlsError::from((**error).clone()).into()),
            _ if self.records.partial.len() > MAX_PARTIAL => {
                Err(TlsError::new("a handshake message is too long").into())
            }
            _ => Ok(()),
        }
    }

    /// Returns how much was added to `input`, which is nothing only at the end of the stream.
    pub(in crate::net) fn poll_read(&mut self, cx: &mut Context, input: &mut Buffer) -> Poll<io::Result<usize>> {
        let known = input.len();
        SCRATCH.with_borrow_mut(|scratch| {
            while input.len() == known {
                self.check_input()?;
                if self.records.end.is_some() {
                    break;
                }
                let held = self.records.partial.len();
                let mut room = ReadBuf::new(&mut scratch[held..LARGE_READ]);
                ready!(Pin::new(&mut self.socket).poll_read(cx, &mut room))?;
                let len = held + room.filled().len();
                if len == held {
                    break;
                }
                scratch[..held].copy_from_slice(&self.records.partial);
                input.tail().reserve(len);
                self.records.open(&mut scratch[..len], input);
            }
            Poll::Ready(Ok(input.len() - known))
        })
    }

    /// After `Pending`, the next call must start with the same bytes.
    pub(in crate::net) fn poll_write(&mut self, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.sealed == 0 {
            ready!(self.poll_send(cx))?;
            let plain = &bytes[..bytes.len().min(LARGE_READ)];
            SCRATCH.with_borrow_mut(|scratch| {
                let len = self.records.seal(Some(plain), scratch).map_err(TlsError::from)?;
                let sent = Pin::new(&mut self.socket).poll_write(cx, &scratch[..len])?;
                let sent = if let Poll::Ready(sent) = sent { sent } else { 0 };
                if sent < len {
                    self.records.unsent.push(&scratch[sent..len]);
                }
                io::Result::Ok(())
            })?;
            self.sealed = plain.len();
        }
        ready!(self.poll_send(cx))?;
        Poll::Ready(Ok(std::mem::take(&mut self.sealed).min(bytes.len())))
    }

    fn poll_send(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let unsent = &mut self.records.unsent;
        while !unsent.is_empty() {
            let sent = ready!(Pin::new(&mut self.socket).poll_write(cx, unsent))?;
            unsent.consume(sent);
        }
        unsent.trim(0);
        Poll::Ready(Ok(()))
    }

    /// Sends close_notify, if that can be done without waiting.
    pub(in crate::net) fn say_goodbye(&mut self) {
        let mut record = [0; 128];
        if self.records.unsent.is_empty()
            && let Ok(len) = self.records.seal(None, &mut record)
        {
            _ = SockRef::from(&self.socket).send(&record[..len]);
        }
    }
}
