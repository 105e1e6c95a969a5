//! Listening sockets, and handing them over to a new process.

use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rustix::io::Errno;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use super::address::socket_path;
use super::stream::{self, Stream};
use crate::config::{Config, Listen, UnixSocketConfig};

const DEFAULT_PORT: u16 = 6432;
/// The kernel lowers it to its own limit.
const BACKLOG: u32 = 65_535;
/// For TCP handshakes that are under way when a shared port is given up.
const LAST_CALL: Duration = Duration::from_millis(50);

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removed when dropped, unless another process has taken over the name.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

/// With `reuse_port`, other processes of the same user may listen there too.
pub fn bind_tcp(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(reuse_port)?;
    if address.is_ipv6() {
        SockRef::from(&socket).set_only_v6(true)?;
    }
    stream::tune(SockRef::from(&socket))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Listener {
    /// A Unix socket is named after the first TCP port, unless the settings give it another.
    pub fn open_all(config: &Config) -> anyhow::Result<Vec<Self>> {
        let (mut listeners, mut port) = (Vec::new(), config.unix_socket.port.0.map(u16::from));
        for (place, address) in config.listen.iter().enumerate() {
            // A name and its address may both be listed.
            if let Listen::Tcp(address) = *address
                && !config.listen[..place].contains(&Listen::Tcp(address))
            {
                let listener = match bind_tcp(address, config.reuse_port) {
                    // "Every address" is written as one of each family.
                    Err(error)
                        if is_unsupported(&error) && address.ip().is_unspecified() && config.listen.len() > 1 =>
                    {
                        tracing::warn!(%address, %error, "skipping an address of a kind that this system lacks");
                        continue;
                    }
                    bound => bound.with_context(|| format!("cannot listen on {address}"))?,
                };
                port.get_or_insert(listener.local_addr()?.port());
                listeners.push(Self::Tcp(listener));
            }
        }
        for address in &config.listen {
            if let Listen::Unix(folder) = address {
                let listener = Self::unix(socket_path(folder, port.unwrap_or(DEFAULT_PORT)), config);
                listeners.push(listener.with_context(|| format!("cannot listen in {}", folder.display()))?);
            }
        }
        Ok(listeners)
    }

    /// Replaces a socket that a dead process left, and with `reuse_port` that of a live one.
    fn unix(path: PathBuf, config: &Config) -> io::Result<Self> {
        if let Ok(file) = fs::symlink_metadata(&path) {
            let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
            let is_dead = || std::os::unix::net::UnixStream::connect(&path).is_err_and(is_refused);
            if !(file.file_type().is_socket() && (config.reuse_port || is_dead())) {
                return Err(Errno::ADDRINUSE.into());
            }
        }
        // It is made under another name, so that the real one never lacks a listener or its permissions.
        let draft = path.with_file_name(format!(".s.{:08x}", rand::random::<u32>()));
        let listener = UnixListener::bind(&draft)?;
        let mut file = SocketFile { inode: fs::symlink_metadata(&draft)?.ino(), path: draft };
        set_access(&file.path, &config.unix_socket)?;
        fs::rename(&file.path, &path)?;
        file.path = path;
        Ok(Self::Unix(listener, file))
    }

    /// Makes a Unix socket again if its file has gone, as when a successor took the name and then failed.
    pub fn mend(&mut self, config: &Config) {
        if let Self::Unix(_, file) = self
            && !file.path.exists()
            && let Ok(mended) = Self::unix(file.path.clone(), config)
        {
            *self = mended;
        }
    }

    pub async fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(listener) => Ok(Stream::Tcp(listener.accept().await?.0)),
            Self::Unix(listener, _) => Ok(Stream::Unix(listener.accept().await?.0)),
        }
    }

    /// Stops listening. Returns the connections that were waiting to be accepted, which would otherwise be reset.
    pub async fn close(self) -> Vec<Stream> {
        match self {
            Self::Tcp(listener) => {
                let socket = SockRef::from(&listener);
                if socket.reuse_port().unwrap_or(false) && ignore_newcomers(&socket).is_ok() {
                    tokio::time::sleep(LAST_CALL).await;
                }
                accept_waiting(&socket, |socket| TcpStream::from_std(socket.into()).map(Stream::Tcp))
            }
            Self::Unix(listener, file) => {
                drop(file);
                accept_waiting(&(&listener).into(), |socket| UnixStream::from_std(socket.into()).map(Stream::Unix))
            }
        }
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::AFNOSUPPORT)
}

fn accept_waiting(listener: &SockRef, register: impl Fn(socket2::Socket) -> io::Result<Stream>) -> Vec<Stream> {
    let accept = || {
        let (socket, _) = listener.accept()?;
        socket.set_nonblocking(true)?;
        register(socket)
    };
    std::iter::from_fn(|| accept().ok()).take(BACKLOG as usize).collect()
}

/// The kernel deals out connections among a port's listeners up to the moment that one closes, and resets those that
/// it holds then. So this one first drops each SYN, whose sender repeats it and reaches another listener.
#[cfg(target_os = "linux")]
fn ignore_newcomers(listener: &SockRef) -> io::Result<()> {
    use socket2::SockFilter;
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_SET: u16 = 0x45;
    const KEEP_BYTES: u16 = 0x06;
    const TCP_FLAGS: u32 = 13;
    const SYN: u32 = 2;
    listener.attach_filter(&[
        SockFilter::new(LOAD_BYTE, 0, 0, TCP_FLAGS),
        SockFilter::new(JUMP_IF_SET, 0, 1, SYN),
        SockFilter::new(KEEP_BYTES, 0, 0, 0),
        SockFilter::new(KEEP_BYTES, 0, 0, u32::MAX),
    ])
}

#[cfg(not(target_os = "linux"))]
fn ignore_newcomers(_: &SockRef) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The group of a Unix socket, given by name or by number.
pub fn group_id(group: &str) -> io::Result<u32> {
    let id = group.parse().ok().or_else(|| Some(uzers::get_group_by_name(group)?.gid()));
    id.ok_or_else(|| group_failure(group, "there is no such group"))
}

fn group_failure(group: &str, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("unix_socket.group `{group}`: {cause}"))
}

fn set_access(path: &Path, settings: &UnixSocketConfig) -> io::Result<()> {
    if let Some(group) = &settings.group {
        std::os::unix::fs::chown(path, None, Some(group_id(group)?)).map_err(|cause| group_failure(group, cause))?;
    }
    fs::set_permissions(path, Permissions::from_mode(settings.mode.0))
}

impl std::fmt::Display for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Tcp(listener) => listener.local_addr().map_err(|_| std::fmt::Error)?.fmt(f),
            Self::Unix(_, file) => file.path.display().fmt(f),
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            _ = fs::remove_file(&self.path);
        }
    }
}
