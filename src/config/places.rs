//! Values that say where something is: hosts, networks and files.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::value::Value;

pub const POSTGRES_PORT: u16 = 5432;
pub const POOLER_PORT: u16 = 6432;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// A name, an address, or the folder of a Unix socket.
    pub name: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, port } = self;
        if name.parse::<Ipv6Addr>().is_ok() { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
    }
}

/// Another instance of the pooler.
impl Value for Host {
    fn parse(text: &str) -> Result<Self, String> {
        HostEntry::parse(text).map(|entry| entry.or_port(POOLER_PORT))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// A host as written: `name`, `name:port`, `[::1]:port` or `/folder`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostEntry {
    pub name: String,
    pub port: Option<NonZeroU16>,
}

impl HostEntry {
    pub fn or_port(self, port: u16) -> Host {
        Host { name: self.name, port: self.port.map_or(port, NonZeroU16::get) }
    }
}

impl Value for HostEntry {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if !text.starts_with('/') && text.contains(['/', '@', ',', ' ']) {
            // It is not repeated, since it may be a URL with a password.
            return Err(
                "a host is one name, address or absolute folder: use `url` for a URL, `hosts` for a list".into()
            );
        }
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if name.ends_with(']') || !name.contains(':') => (name, Some(Value::parse(port)?)),
            _ => (text, None),
        };
        let name = String::parse(name.trim_matches(['[', ']']))?;
        if name.is_empty() { Err("the host's name is empty".into()) } else { Ok(Self { name, port }) }
    }

    fn show(&self) -> String {
        self.port.map_or(self.name.clone(), |port| self.clone().or_port(port.get()).to_string())
    }
}

impl Value for IpNet {
    fn parse(text: &str) -> Result<Self, String> {
        let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(Self::from));
        network.map_err(|_| format!("`{text}` is not an address or a network, such as 10.0.0.0/8"))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// The authorities that may sign a server's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Roots {
    System,
    File(PathBuf),
}

impl Value for Roots {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("system") { Ok(Self::System) } else { PathBuf::parse(text).map(Self::File) }
    }

    fn anchor(&mut self, folder: &Path) {
        if let Self::File(path) = self {
            path.anchor(folder);
        }
    }

    fn show(&self) -> String {
        match self {
            Self::System => "system".into(),
            Self::File(path) => path.show(),
        }
    }
}

/// Permission bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileMode(pub u32);

impl Value for FileMode {
    fn parse(text: &str) -> Result<Self, String> {
        let bits = u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok().filter(|&bits| bits <= 0o777);
        bits.map(Self).ok_or(format!("`{text}` is not a mode in octal, such as 0770"))
    }

    fn show(&self) -> String {
        format!("{:04o}", self.0)
    }
}

impl Value for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        let address = text.trim().replacen("*:", "0.0.0.0:", 1).to_socket_addrs().ok().and_then(Iterator::min);
        address.ok_or(format!("`{text}` is not an address with a port, such as 127.0.0.1:6432"))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    Tcp(SocketAddr),
    /// The folder for a Unix socket.
    Unix(PathBuf),
}

impl Value for Listen {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains('/') { Ok(Self::Unix(text.into())) } else { SocketAddr::parse(text).map(Self::Tcp) }
    }

    fn show(&self) -> String {
        match self {
            Self::Tcp(address) => address.show(),
            Self::Unix(folder) => folder.show(),
        }
    }
}

impl std::str::FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }
}
