//! A listening socket.

use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, UnixListener};

use super::stream::{self, Stream};

/// The kernel lowers it to its own limit.
const BACKLOG: u32 = 65_535;

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl Listener {
    pub fn tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        if address.is_ipv6() {
            SockRef::from(&socket).set_only_v6(true)?;
        }
        stream::tune(SockRef::from(&socket))?;
        socket.bind(address)?;
        socket.listen(BACKLOG).map(Self::Tcp)
    }

    /// Makes the socket that libpq looks for in `folder`, replacing one that a dead process left.
    pub fn unix(folder: &Path, port: u16) -> io::Result<Self> {
        let path = stream::socket_path(folder.into(), port);
        let is_socket = fs::symlink_metadata(&path).is_ok_and(|file| file.file_type().is_socket());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && std::os::unix::net::UnixStream::connect(&path).is_err_and(is_refused) {
            fs::remove_file(&path)?;
        }
        let listener = UnixListener::bind(&path)?;
        // As with PostgreSQL, the login decides who gets in.
        fs::set_permissions(&path, Permissions::from_mode(0o777))?;
        Ok(Self::Unix(listener, path))
    }

    /// The TCP port, if it has one.
    pub fn port(&self) -> Option<u16> {
        let Self::Tcp(listener) = self else { return None };
        listener.local_addr().ok().map(|address| address.port())
    }

    pub async fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(listener) => Ok(Stream::Tcp(listener.accept().await?.0)),
            Self::Unix(listener, _) => Ok(Stream::Unix(listener.accept().await?.0)),
        }
    }
}

impl std::fmt::Display for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Tcp(listener) => listener.local_addr().map_err(|_| std::fmt::Error)?.fmt(f),
            Self::Unix(_, path) => path.display().fmt(f),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            _ = fs::remove_file(path);
        }
    }
}
