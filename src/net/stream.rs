//! A TCP or Unix connection.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWrite;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Notices a vanished peer in about a minute.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Host(String, u16),
    Resolved(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// As in libpq, a host that starts with a slash is the folder of a Unix socket.
    pub fn new(host: &str, port: u16) -> Self {
        if host.starts_with('/') { Self::Unix(socket_path(host.into(), port)) } else { Self::Host(host.into(), port) }
    }
}

pub fn socket_path(folder: PathBuf, port: u16) -> PathBuf {
    folder.join(format!(".s.PGSQL.{port}"))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::Resolved(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

#[derive(Debug)]
pub enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! either {
    ($stream:expr, $inner:ident => $body:expr) => {
        match $stream {
            Stream::Tcp($inner) => $body,
            Stream::Unix($inner) => $body,
        }
    };
}

impl Stream {
    /// Tries each address of a name in turn. Also returns the one that answered, which is where cancels must go.
    pub async fn connect(address: &Address) -> io::Result<(Self, Address)> {
        let candidates = match address {
            Address::Unix(path) => return Ok((Self::Unix(UnixStream::connect(path).await?), address.clone())),
            Address::Resolved(address) => vec![*address],
            Address::Host(host, port) => {
                timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((&**host, *port))).await??.collect()
            }
        };
        let mut failure = io::Error::other("the name has no address");
        for candidate in candidates {
            match timeout(CONNECT_TIMEOUT, TcpStream::connect(candidate)).await.map_err(io::Error::from).flatten() {
                Ok(stream) => {
                    tune(SockRef::from(&stream))?;
                    return Ok((Self::Tcp(stream), Address::Resolved(candidate)));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Registers the socket with the current thread, so that its events wake no other.
    pub fn rehome(self) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(stream) => Self::Tcp(TcpStream::from_std(stream.into_std()?)?),
            Self::Unix(stream) => Self::Unix(UnixStream::from_std(stream.into_std()?)?),
        })
    }

    /// Asks the kernel, where a read would go by the events that this thread has seen.
    pub fn has_input(&self) -> bool {
        let peeked = either!(self, stream => SockRef::from(stream).peek(&mut [std::mem::MaybeUninit::uninit()]));
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    #[inline]
    pub fn poll_read(&mut self, cx: &mut Context, buffer: &mut impl bytes::BufMut) -> Poll<io::Result<usize>> {
        either!(self, stream => tokio_util::io::poll_read_buf(Pin::new(stream), cx, buffer))
    }

    #[inline]
    pub fn poll_write(&mut self, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        either!(self, stream => AsyncWrite::poll_write(Pin::new(stream), cx, bytes))
    }

    /// For a few bytes on a new connection, which cannot block.
    pub fn send_and_close(self, bytes: &[u8]) {
        either!(&self, stream => {
            // Closing with unread input would reset the connection, and the peer might never see the bytes.
            _ = SockRef::from(stream).recv(&mut [std::mem::MaybeUninit::uninit(); 1024]);
            _ = SockRef::from(stream).send(bytes);
        });
    }

    pub fn shut_down_writing(&self) {
        _ = either!(self, stream => SockRef::from(stream).shutdown(std::net::Shutdown::Write));
    }
}

/// Sockets that a listener accepts inherit these options from it.
pub fn tune(socket: SockRef) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)
}
