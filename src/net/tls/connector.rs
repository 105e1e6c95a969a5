//! Our side of a handshake with a server.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::{fmt, io};

use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, NamedGroup};

use super::files::{self, Watched};
use super::records::Engine;
use super::trust::{Authorities, ServerVerifier};
use super::{ALPN, TlsError, TlsStream, certificate, versions};
use crate::config::{Negotiation, Roots, ServerTlsConfig, SslMode};
use crate::net::Wire;

pub struct Connector {
    host: String,
    settings: ServerTlsConfig,
    loaded: Watched<ClientConfig>,
}

impl PartialEq for Connector {
    fn eq(&self, other: &Self) -> bool {
        self.host == other.host && self.settings == other.settings
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Connector").field(&self.host).field(&self.settings).finish()
    }
}

impl Connector {
    pub fn new(host: String, settings: &ServerTlsConfig) -> Self {
        let roots = if let Some(Roots::File(path)) = &settings.ca { Some(path) } else { None };
        let loaded = Watched::new(settings.cert.iter().chain(&settings.key).chain(roots));
        Self { host, settings: settings.clone(), loaded }
    }

    pub fn settings(&self) -> &ServerTlsConfig {
        &self.settings
    }

    pub fn check(&self) -> Result<(), TlsError> {
        self.loaded.current(|| self.load()).map(drop)
    }

    pub async fn connect(&self, wire: Wire) -> io::Result<Wire> {
        // An address is not sent as SNI, and so neither is a host that is no proper name.
        let name = ServerName::try_from(self.host.clone()).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let connection = UnbufferedClientConnection::new(self.loaded.current(|| self.load())?, name);
        let engine = Engine::Client(connection.map_err(TlsError::from)?);
        let (mut tls, input) = TlsStream::handshake(wire, engine, |_| false).await?;
        if self.settings.negotiation == Negotiation::Direct && !tls.has_alpn() {
            return Err(TlsError::new("the server took a direct TLS connection without ALPN").into());
        }
        tls.binding = tls.certificate().and_then(|der| certificate::end_point_hash(der));
        Ok(tls.into_wire(input))
    }

    fn load(&self) -> Result<ClientConfig, TlsError> {
        let ServerTlsConfig { mode, ca, cert, key, min_version, .. } = &self.settings;
        // As in libpq, a file of authorities is heeded in every mode.
        let roots = match ca {
            Some(file @ Roots::File(_)) => Some(file),
            Some(Roots::System) => (*mode >= SslMode::Require).then_some(&Roots::System),
            None => (*mode >= SslMode::VerifyCa).then_some(&Roots::System),
        };
        // Anyone can get a certificate from a public authority, so one proves nothing without its name.
        let needs_name = *mode == SslMode::VerifyFull || roots == Some(&Roots::System);
        let authorities = roots.map(Authorities::load).transpose()?;
        let verifier = ServerVerifier { authorities, host: needs_name.then(|| self.host.clone()) };
        // Before version 18 PostgreSQL takes no other group, and offering another first costs a round trip.
        let mut provider = aws_lc_rs::default_provider();
        provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::secp256r1);
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_protocol_versions(versions(*min_version))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match cert {
            Some(cert) => {
                let identity = files::read_identity(cert, key.as_ref().unwrap_or(cert))?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![ALPN.into()];
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}
