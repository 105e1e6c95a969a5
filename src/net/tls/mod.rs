//! TLS towards clients and servers, on rustls.

mod acceptor;
mod certificate;
mod connector;
mod files;
mod records;
mod signers;
mod stream;
mod trust;

use std::{fmt, io};

pub use acceptor::Acceptor;
pub use certificate::{Subject, Summary};
pub use connector::Connector;
use rustls::{CertificateError, CipherSuite, ProtocolVersion, SupportedProtocolVersion};
pub use stream::TlsStream;

use crate::config::TlsVersion;

const ALPN: &[u8] = b"postgresql";

/// A fault in certificates or settings, ours or the other side's, which trying again would not cure.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

impl TlsError {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self(cause.to_string())
    }

    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<rustls::Error> for TlsError {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                Self::new("its certificate is not signed by a trusted authority")
            }
            rustls::Error::InvalidCertificate(CertificateError::Other(cause)) => {
                Self(format!("its certificate is not valid: {cause}"))
            }
            error => Self::new(error),
        }
    }
}

impl From<TlsError> for io::Error {
    fn from(error: TlsError) -> Self {
        Self::other(error)
    }
}

/// A connection's version of TLS and its cipher suite.
#[derive(Clone, Copy, Debug)]
pub struct Cipher {
    is_1_3: bool,
    suite: [u8; 2],
}

impl Cipher {
    fn of(state: &rustls::CommonState) -> Option<Self> {
        let suite = state.negotiated_cipher_suite()?.suite().to_array();
        Some(Self { is_1_3: state.protocol_version()? == ProtocolVersion::TLSv1_3, suite })
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let version = if self.is_1_3 { "1.3" } else { "1.2" };
        write!(f, "TLSv{version}/{:?}", CipherSuite::from(u16::from_be_bytes(self.suite)))
    }
}

fn versions(lowest: TlsVersion) -> &'static [&'static SupportedProtocolVersion] {
    static ONLY_1_3: &[&SupportedProtocolVersion] = &[&rustls::version::TLS13];
    match lowest {
        TlsVersion::V1_2 => rustls::ALL_VERSIONS,
        TlsVersion::V1_3 => ONLY_1_3,
    }
}
