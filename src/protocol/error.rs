//! ErrorResponse: the server's, kept byte for byte, or one of our own.

use std::borrow::Cow;
use std::fmt::{self, Display};

use super::backend;
use super::frame::{self, put_text};

pub mod code {
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const IN_FAILED_TRANSACTION: &str = "25P02";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const INVALID_PASSWORD: &str = "28P01";
    pub const UNKNOWN_DATABASE: &str = "3D000";
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const SYNTAX_ERROR: &str = "42601";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const LIMIT_EXCEEDED: &str = "54000";
    pub const REFUSED: &str = "55000";
    pub const CANCELLED: &str = "57014";
    pub const TERMINATED: &str = "57P01";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
}

/// The body of an ErrorResponse or a NoticeResponse.
#[derive(Clone, PartialEq, Eq)]
pub struct PgError(Vec<u8>);

impl PgError {
    pub fn from_body(body: &[u8]) -> Self {
        Self(body.to_vec())
    }

    /// An error of the pooler's own, after which the connection stays usable.
    pub fn error(code: &str, message: impl Display) -> Self {
        Self::verbatim(code, format_args!("pgsluice: {message}"))
    }

    /// An error of the pooler's own that ends the connection.
    pub fn fatal(code: &str, message: impl Display) -> Self {
        Self::error(code, message).into_fatal()
    }

    /// An error that PostgreSQL would have raised, in its words, since drivers match on some of them.
    pub fn verbatim(code: &str, message: impl Display) -> Self {
        Self(vec![0]).with(b'S', "ERROR").with(b'V', "ERROR").with(b'C', code).with(b'M', message)
    }

    pub fn into_fatal(self) -> Self {
        self.with(b'S', "FATAL").with(b'V', "FATAL")
    }

    pub fn with_hint(self, hint: impl Display) -> Self {
        self.with(b'H', hint)
    }

    /// Drivers look for this routine's name to know that preparing again will help.
    pub fn asking_to_prepare_again(self) -> Self {
        self.with(b'R', "RevalidateCachedQuery")
    }

    /// Sets one field.
    pub fn with(self, kind: u8, value: impl Display) -> Self {
        self.with_bytes(kind, value.to_string().replace('\0', " ").as_bytes())
    }

    fn with_bytes(&self, kind: u8, value: &[u8]) -> Self {
        let mut body = Vec::with_capacity(self.0.len() + value.len() + 2);
        let added = self.field(kind).is_none().then_some((kind, value));
        for (field, old) in self.fields().chain(added) {
            body.push(field);
            put_text(&mut body, if field == kind { value } else { old });
        }
        body.push(0);
        Self(body)
    }

    /// Replaces the first `from` in the message.
    pub fn renaming(self, from: &[u8], to: &[u8]) -> Self {
        let message = self.field(b'M').unwrap_or_default();
        match memchr::memmem::find(message, from) {
            Some(at) => self.with_bytes(b'M', &[&message[..at], to, &message[at + from.len()..]].concat()),
            None => self,
        }
    }

    fn fields(&self) -> impl Iterator<Item = (u8, &[u8])> {
        self.0.split(|&byte| byte == 0).filter_map(|field| field.split_first().map(|(&kind, value)| (kind, value)))
    }

    pub fn field(&self, kind: u8) -> Option<&[u8]> {
        self.fields().find(|field| field.0 == kind).map(|field| field.1)
    }

    pub fn is(&self, code: &str) -> bool {
        self.field(b'C') == Some(code.as_bytes())
    }

    pub fn is_fatal(&self) -> bool {
        matches!(self.field(b'V').or(self.field(b'S')), Some(b"FATAL" | b"PANIC"))
    }

    pub fn message(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.field(b'M').unwrap_or_default())
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_as(backend::ERROR, out);
    }

    pub fn write_as(&self, tag: u8, out: &mut Vec<u8>) {
        frame::write(out, tag, |out| out.extend_from_slice(&self.0));
    }
}

impl Display for PgError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let code = String::from_utf8_lossy(self.field(b'C').unwrap_or(b"no SQLSTATE"));
        // Messages quote users' text, which must not start a log line of its own.
        write!(f, "{} ({code})", self.message().replace(char::is_control, " "))
    }
}

impl fmt::Debug for PgError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for PgError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_error_without_a_sqlstate_is_usable() {
        let error = PgError::from_body(b"Mout of memory\0\0");
        assert!(!error.is(code::CANCELLED) && !error.is_fatal());
        assert_eq!(error.to_string(), "out of memory (no SQLSTATE)");
    }

    #[test]
    fn users_text_cannot_add_a_field() {
        let error = PgError::fatal(code::UNKNOWN_DATABASE, "x\0C00000");
        assert!(error.is(code::UNKNOWN_DATABASE) && error.is_fatal());
        assert_eq!(error.fields().count(), 4);
    }
}
