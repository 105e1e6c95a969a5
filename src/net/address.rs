//! Where a server is, and opening a connection to it under libpq's rules for TLS.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::tls::{Connector, TlsError};
use super::{Stream, Wire, stream};
use crate::config::{Database, Negotiation, ServerTlsConfig, SslMode};
use crate::protocol::startup::write_tls_request;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For a name whose last addresses are known.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Host(String, u16),
    Resolved(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub place: Place,
    tls: Option<Arc<Connector>>,
    /// That of the settings, until `allow` or `prefer` has been settled one way or the other.
    mode: SslMode,
    last_lookup: LastLookup,
}

/// It is no part of what an address is.
#[derive(Clone, Debug, Default)]
struct LastLookup(Arc<Mutex<Vec<SocketAddr>>>);

impl PartialEq for LastLookup {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub fn socket_path(folder: &Path, port: u16) -> PathBuf {
    folder.join(format!(".s.PGSQL.{port}"))
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::Resolved(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.place.fmt(f)
    }
}

impl Address {
    /// Without TLS. As in libpq, a host that starts with a slash is the folder of a Unix socket.
    pub fn new(host: &str, port: u16) -> Self {
        let is_unix = host.starts_with('/');
        let place =
            if is_unix { Place::Unix(socket_path(host.as_ref(), port)) } else { Place::Host(host.into(), port) };
        Self { place, tls: None, mode: SslMode::Disable, last_lookup: LastLookup::default() }
    }

    /// Each host of a database.
    pub fn all_of(database: &Database) -> impl Iterator<Item = Self> {
        database.hosts.iter().map(|host| Self::new(&host.name, host.port).with_tls(&database.server_tls))
    }

    /// The files that the settings name are read when they are needed. A Unix socket is never encrypted.
    pub fn with_tls(self, settings: &ServerTlsConfig) -> Self {
        let (name, mode) = match &self.place {
            Place::Host(host, _) => (host.clone(), settings.mode),
            Place::Resolved(address) => (address.ip().to_string(), settings.mode),
            Place::Unix(_) => (String::new(), SslMode::Disable),
        };
        Self { tls: Some(Arc::new(Connector::new(name, settings))), mode, ..self }
    }

    pub fn tls_settings(&self) -> Option<&ServerTlsConfig> {
        self.tls.as_deref().map(Connector::settings)
    }

    /// Reads the files that TLS will need.
    pub fn check_tls(&self) -> Result<(), TlsError> {
        self.tls.iter().filter(|_| self.mode != SslMode::Disable).try_for_each(|tls| tls.check())
    }

    /// The same server at one of its name's addresses. Its certificate is still checked against the name.
    pub fn at(&self, address: SocketAddr) -> Self {
        Self { place: Place::Resolved(address), ..self.clone() }
    }

    /// Empty for a Unix socket.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(match &self.place {
            Place::Unix(_) => Vec::new(),
            Place::Resolved(address) => vec![*address],
            Place::Host(host, port) => {
                let found = timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((&**host, *port))).await??.collect();
                self.last_lookup.0.lock().clone_from(&found);
                found
            }
        })
    }

    /// An outage of DNS is not one of the server.
    async fn resolve_or_recall(&self) -> io::Result<Vec<SocketAddr>> {
        let last = self.last_lookup.0.lock().clone();
        if last.is_empty() {
            return self.resolve().await;
        }
        Ok(timeout(LOOKUP_PATIENCE, self.resolve()).await.ok().and_then(Result::ok).unwrap_or(last))
    }

    /// One for each address of its name.
    pub async fn spread(&self) -> io::Result<Vec<Self>> {
        match self.place {
            Place::Host(..) => Ok(self.resolve().await?.into_iter().map(|address| self.at(address)).collect()),
            _ => Ok(vec![self.clone()]),
        }
    }

    /// Tries each address of a name in turn. Also returns the way that worked, which is the way that cancels must go.
    pub async fn connect(&self) -> io::Result<(Wire, Self)> {
        if let Place::Unix(path) = &self.place {
            return Ok((Wire::new(Stream::Unix(UnixStream::connect(path).await?)), self.clone()));
        }
        let mut failure = io::Error::other("the name has no address");
        for candidate in self.resolve_or_recall().await? {
            match self.connect_to(candidate).await {
                Ok(wire) => {
                    let mode = if wire.tls().is_some() { SslMode::Require } else { SslMode::Disable };
                    return Ok((wire, Self { mode, ..self.at(candidate) }));
                }
                // It says more than that nothing listens at the name's other addresses.
                Err(_) if TlsError::within(&failure).is_some() => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// What `allow` and `prefer` try next, after the server has turned away the connection that `reached` it.
    pub fn fallback(&self, reached: &Self) -> Option<Self> {
        let mode = match (self.mode, reached.mode) {
            (SslMode::Allow, SslMode::Disable) => SslMode::Require,
            (SslMode::Prefer, SslMode::Require) => SslMode::Disable,
            _ => return None,
        };
        Some(Self { mode, ..reached.clone() })
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<Wire> {
        let wire = connect_tcp(address).await?;
        let Some(tls) = self.tls.as_ref().filter(|_| self.mode >= SslMode::Prefer) else { return Ok(wire) };
        match timeout(HANDSHAKE_TIMEOUT, Box::pin(self.negotiate(wire, tls))).await? {
            Err(error) if self.mode == SslMode::Prefer && TlsError::within(&error).is_some() => {
                tracing::warn!(server = %self, %error, "connecting without TLS, as server_tls.mode prefer allows");
                connect_tcp(address).await
            }
            outcome => outcome,
        }
    }

    async fn negotiate(&self, mut wire: Wire, tls: &Connector) -> io::Result<Wire> {
        if tls.settings().negotiation == Negotiation::Postgres {
            write_tls_request(wire.output.tail());
            wire.flush().await?;
            wire.fill().await?;
            match wire.input[..] {
                [b'S'] => wire.input.clear(),
                [b'N'] if self.mode == SslMode::Prefer => return Ok(Wire::new(wire.into_parts().0)),
                [b'N'] => return Err(TlsError::new("the server does not offer TLS, which is required").into()),
                // Anyone could have written its text, so that is not passed on.
                [b'E', ..] => return Err(io::Error::other("the server answered the request for TLS with an error")),
                _ => return Err(io::Error::other("the server answered the request for TLS with unencrypted data")),
            }
        }
        match tls.connect(wire).await {
            // Some servers hang up rather than say what they dislike.
            Err(error) if self.mode == SslMode::Prefer => Err(TlsError::new(error).into()),
            outcome => outcome,
        }
    }
}

async fn connect_tcp(address: SocketAddr) -> io::Result<Wire> {
    let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    stream::tune(SockRef::from(&socket))?;
    Ok(Wire::new(Stream::Tcp(socket)))
}
