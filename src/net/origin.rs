//! The two ends of a connection and its encryption, in few bytes: every client has one.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::{fmt, io};

use tokio::net::TcpStream;

use super::Stream;
use super::tls::Cipher;

/// Half the size of a `SocketAddr`. IPv4 is kept mapped.
#[derive(Clone, Copy, Debug)]
pub struct End(Ipv6Addr, u16);

impl From<SocketAddr> for End {
    fn from(address: SocketAddr) -> Self {
        match address.ip() {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped(), address.port()),
            IpAddr::V6(ip) => Self(ip, address.port()),
        }
    }
}

impl From<End> for SocketAddr {
    fn from(End(ip, port): End) -> Self {
        Self::new(ip.to_canonical(), port)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Tcp { remote: End, local: End, is_loopback: bool, cipher: Option<Cipher> },
    Unix { uid: u32 },
}

impl Origin {
    pub fn of(stream: &Stream) -> io::Result<Self> {
        let tcp = |socket: &TcpStream, cipher| {
            let (remote, local) = (socket.peer_addr()?, socket.local_addr()?);
            Ok(Self::Tcp { remote: remote.into(), local: local.into(), is_loopback: is_loopback(remote), cipher })
        };
        match stream {
            Stream::Tcp(socket) => tcp(socket, None),
            Stream::Tls(tls) => tcp(&tls.socket, tls.cipher()),
            Stream::Unix(socket) => Ok(Self::Unix { uid: socket.peer_cred()?.uid() }),
        }
    }

    /// As a load balancer reports it. It is loopback only if both hops are.
    pub fn proxied(self, remote: SocketAddr, local: SocketAddr) -> Self {
        let is_loopback = self.is_loopback() && is_loopback(remote);
        Self::Tcp { remote: remote.into(), local: local.into(), is_loopback, cipher: self.cipher() }
    }

    pub fn encrypted(mut self, with: Option<Cipher>) -> Self {
        if let Self::Tcp { cipher, .. } = &mut self {
            *cipher = with;
        }
        self
    }

    pub fn remote(&self) -> Option<SocketAddr> {
        if let Self::Tcp { remote, .. } = *self { Some(remote.into()) } else { None }
    }

    pub fn local(&self) -> Option<SocketAddr> {
        if let Self::Tcp { local, .. } = *self { Some(local.into()) } else { None }
    }

    pub fn cipher(&self) -> Option<Cipher> {
        if let Self::Tcp { cipher, .. } = *self { cipher } else { None }
    }

    /// The user of the process at the other end of a Unix socket.
    pub fn uid(&self) -> Option<u32> {
        if let Self::Unix { uid } = *self { Some(uid) } else { None }
    }

    pub fn is_unix(&self) -> bool {
        self.uid().is_some()
    }

    pub fn is_tls(&self) -> bool {
        self.cipher().is_some()
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Tcp { is_loopback: true, .. })
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.remote() {
            Some(remote) => remote.fmt(f),
            None => f.write_str("[local]"),
        }
    }
}
