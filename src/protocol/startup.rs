//! The first packet of a connection, which has a length but no tag.

use bytes::BufMut;

use super::frame::{self, Fields, Malformed, put_text};
use super::{PgError, backend, code};

/// PostgreSQL's own limit.
pub const MAX_PACKET_LEN: usize = 10_000;
/// The pids that the pooler gives its clients start here, above any that an operating system gives out.
pub const FIRST_PID: i32 = 1 << 30;
const MAJOR: u32 = 3;
const NEWEST_MINOR: u32 = 2;
const CANCEL_CODE: u32 = 80_877_102;
const SSL_CODE: u32 = 80_877_103;
const GSS_CODE: u32 = 80_877_104;
/// Ours, far from the codes that PostgreSQL has given out.
const PEER_CANCEL_CODE: u32 = 1234 << 16 | 6432;

#[derive(Debug)]
pub enum Packet {
    Startup(Startup),
    Cancel(CancelKey),
    /// A cancel that another instance passes on. It goes no further.
    PeerCancel(CancelKey),
    TlsRequest,
    GssRequest,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CancelKey {
    pub pid: i32,
    pub secret: Box<[u8]>,
}

#[derive(Debug, Default)]
pub struct Startup {
    minor: u32,
    pub user: String,
    pub database: String,
    pub replication: Option<Replication>,
    /// Names in lower case, in the order that they apply: `options` first.
    pub settings: Vec<(String, Vec<u8>)>,
    unknown_extensions: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replication {
    Logical,
    Physical,
}

impl Replication {
    /// As in PostgreSQL, any start of a word for true or false will do.
    fn read(value: &str) -> Result<Option<Self>, PgError> {
        let word = value.to_ascii_lowercase();
        let starts = |words: [&str; 4]| !["", "o"].contains(&&*word) && words.iter().any(|all| all.starts_with(&word));
        match value {
            "database" => Ok(Some(Self::Logical)),
            _ if starts(["true", "yes", "on", "1"]) => Ok(Some(Self::Physical)),
            _ if starts(["false", "no", "off", "0"]) => Ok(None),
            _ => {
                let message = format_args!("invalid value for parameter \"replication\": \"{value}\"");
                Err(PgError::verbatim("22023", message).into_fatal())
            }
        }
    }

    pub fn parameter(self) -> &'static [u8] {
        if self == Self::Logical { b"database" } else { b"true" }
    }
}

impl Packet {
    /// Reads a packet, without its length.
    pub fn read(body: &[u8]) -> Result<Self, PgError> {
        let mut fields = Fields(body);
        match fields.int()? as u32 {
            SSL_CODE => Ok(Self::TlsRequest),
            GSS_CODE => Ok(Self::GssRequest),
            PEER_CANCEL_CODE => Ok(Self::PeerCancel(CancelKey::read(fields.0)?)),
            CANCEL_CODE => Ok(Self::Cancel(CancelKey::read(fields.0)?)),
            version if version >> 16 == MAJOR => Startup::read(version & 0xffff, fields).map(Self::Startup),
            version => Err(PgError::fatal(
                code::NOT_SUPPORTED,
                format_args!("unsupported frontend protocol {}.{}: use 3.0 or 3.2", version >> 16, version & 0xffff),
            )),
        }
    }
}

impl CancelKey {
    pub fn read(body: &[u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        Ok(Self { pid: fields.int()?, secret: fields.0.into() })
    }

    fn put(&self, out: &mut Vec<u8>) {
        out.put_i32(self.pid);
        out.put_slice(&self.secret);
    }

    pub fn write_key_data(&self, out: &mut Vec<u8>) {
        frame::write(out, backend::KEY_DATA, |out| self.put(out));
    }

    pub fn write_request(&self, out: &mut Vec<u8>) {
        self.write_packet(out, CANCEL_CODE);
    }

    pub fn write_peer_request(&self, out: &mut Vec<u8>) {
        self.write_packet(out, PEER_CANCEL_CODE);
    }

    fn write_packet(&self, out: &mut Vec<u8>, code: u32) {
        frame::write_untagged(out, |out| {
            out.put_u32(code);
            self.put(out);
        });
    }
}

impl Startup {
    fn read(minor: u32, mut fields: Fields) -> Result<Self, PgError> {
        let lossy = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut startup = Self { minor, ..Self::default() };
        let mut options = Vec::new();
        while let name @ [_, ..] = fields.text()? {
            let value = fields.text()?;
            match name {
                b"user" => startup.user = lossy(value),
                b"database" => startup.database = lossy(value),
                b"options" => options = read_options(value)?,
                b"replication" => startup.replication = Replication::read(&lossy(value))?,
                _ if name.starts_with(b"_pq_.") => startup.unknown_extensions.push(lossy(name)),
                _ => startup.settings.push((lossy(name).to_ascii_lowercase(), value.to_vec())),
            }
        }
        if startup.user.is_empty() {
            return Err(PgError::fatal(code::INVALID_AUTHORIZATION, "no user name in the startup packet"));
        }
        if startup.database.is_empty() {
            startup.database.clone_from(&startup.user);
        }
        startup.settings.splice(..0, options);
        // A replication connection's settings go in a startup packet, where these would say who logs in.
        let is_reserved = |name: &str| ["", "user", "database", "replication", "options"].contains(&name);
        if let Some((name, _)) = startup.settings.iter().find(|(name, _)| is_reserved(name)) {
            let message = format_args!("unrecognized configuration parameter \"{name}\"");
            return Err(PgError::verbatim("42704", message).into_fatal());
        }
        Ok(startup)
    }

    pub fn cancel_secret_len(&self) -> usize {
        if self.minor >= 2 { 32 } else { 4 }
    }

    /// Tells the client if it asked for more of the protocol than we speak.
    pub fn write_negotiation(&self, out: &mut Vec<u8>) {
        if self.minor > NEWEST_MINOR || !self.unknown_extensions.is_empty() {
            frame::write(out, backend::NEGOTIATE_VERSION, |out| {
                out.put_u32(MAJOR << 16 | self.minor.min(NEWEST_MINOR));
                out.put_u32(self.unknown_extensions.len() as u32);
                self.unknown_extensions.iter().for_each(|name| put_text(out, name.as_bytes()));
            });
        }
    }
}

pub fn write_tls_request(out: &mut Vec<u8>) {
    frame::write_untagged(out, |out| out.put_u32(SSL_CODE));
}

/// Writes a protocol 3.0 StartupMessage.
pub fn write_startup<'a>(out: &mut Vec<u8>, parameters: impl IntoIterator<Item = (&'a str, &'a [u8])>) {
    frame::write_untagged(out, |out| {
        out.put_u32(MAJOR << 16);
        for (name, value) in parameters {
            put_text(out, name.as_bytes());
            put_text(out, value);
        }
        out.push(0);
    });
}

/// Reads `-c name=value` and `--name=value` out of the `options` parameter.
pub fn read_options(options: &[u8]) -> Result<Vec<(String, Vec<u8>)>, PgError> {
    let mut words = split_words(options).into_iter();
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let setting = match &word[..] {
            b"-c" => words.next().unwrap_or_default(),
            [b'-', b'c' | b'-', setting @ ..] => setting.to_vec(),
            _ => Vec::new(),
        };
        let Some(equals) = memchr::memchr(b'=', &setting) else {
            let message = format!("invalid startup option \"{}\"", String::from_utf8_lossy(&word));
            return Err(PgError::fatal(code::SYNTAX_ERROR, message).with_hint("Write options as -c name=value."));
        };
        let name = String::from_utf8_lossy(&setting[..equals]).to_ascii_lowercase().replace('-', "_");
        settings.push((name, setting[equals + 1..].to_vec()));
    }
    Ok(settings)
}

/// Splits at white space; a backslash escapes the next byte.
fn split_words(text: &[u8]) -> Vec<Vec<u8>> {
    let (mut words, mut word) = (Vec::new(), Vec::new());
    let mut bytes = text.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_take_every_spelling() {
        let settings = read_options(br"-c a=1  -cB=2 --work-mem=3MB -c path=x,\ y\\").unwrap();
        let shown: Vec<_> = settings.iter().map(|(k, v)| format!("{k}:{}", String::from_utf8_lossy(v))).collect();
        assert_eq!(shown, ["a:1", "b:2", "work_mem:3MB", r"path:x, y\"]);
    }

    #[test]
    fn an_option_that_is_not_a_setting_is_refused() {
        for options in ["-c", "-c name", "stray"] {
            assert!(read_options(options.as_bytes()).unwrap_err().is(code::SYNTAX_ERROR));
        }
    }
}
