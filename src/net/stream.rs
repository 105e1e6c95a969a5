//! A TCP, TLS or Unix connection.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::tls::TlsStream;

/// Notices a vanished peer in about a minute.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);

#[derive(Debug)]
pub enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream>),
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(socket) => socket.as_fd(),
            Self::Unix(socket) => socket.as_fd(),
            Self::Tls(tls) => tls.socket.as_fd(),
        }
    }
}

impl Stream {
    /// Registers the socket with the current thread, so that its events wake no other.
    pub fn rehome(self) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(socket) => Self::Tcp(TcpStream::from_std(socket.into_std()?)?),
            Self::Unix(socket) => Self::Unix(UnixStream::from_std(socket.into_std()?)?),
            Self::Tls(mut tls) => {
                tls.socket = TcpStream::from_std(tls.socket.into_std()?)?;
                Self::Tls(tls)
            }
        })
    }

    /// Asks the kernel, where a read would go by the events that this thread has seen.
    pub fn has_input(&self) -> bool {
        let peeked = SockRef::from(self).peek(&mut [MaybeUninit::uninit()]);
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            || matches!(self, Self::Tls(tls) if tls.has_input())
    }

    /// For a few bytes on a new connection, which cannot block and is not yet encrypted.
    pub fn send_and_close(self, bytes: &[u8]) {
        // Closing with unread input would reset the connection, and the peer might never see the bytes.
        _ = SockRef::from(&self).recv(&mut [MaybeUninit::uninit(); 1024]);
        _ = SockRef::from(&self).send(bytes);
    }

    /// Says nothing in TLS, which `Wire::shut_down_writing` does.
    pub fn shut_down_writing(&self) {
        _ = SockRef::from(self).shutdown(std::net::Shutdown::Write);
    }
}

/// Sockets that a listener accepts inherit these options from it.
pub fn tune(socket: SockRef) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Otherwise megabytes wait in the kernel, and a peer that reads slowly looks as if it did not read at all.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(256 << 10)?;
    socket.set_tcp_keepalive(&KEEPALIVE)
}
