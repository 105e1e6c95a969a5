//! Our side of a handshake with a client.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustls::crypto::aws_lc_rs;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert, UnbufferedServerConnection};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CommonState, HandshakeKind, ServerConfig};

use super::certificate::{self, Names};
use super::files::{self, Watched};
use super::records::Engine;
use super::trust::{Authorities, ClientVerifier};
use super::{ALPN, Summary, TlsError, TlsStream, versions};
use crate::config::{ClientTlsMode, Identity, Roots, TlsConfig};
use crate::net::Wire;

pub struct Acceptor {
    settings: TlsConfig,
    /// The first is for clients whose name for us matches none.
    identities: Vec<Identity>,
    loaded: Watched<Loaded>,
}

struct Loaded {
    config: Arc<ServerConfig>,
    offers: Arc<[Offer]>,
}

/// A certificate of ours.
#[derive(Debug)]
struct Offer {
    key: Arc<CertifiedKey>,
    names: Names,
    binding: Option<Arc<[u8]>>,
}

/// Picks one connection's certificate by SNI, and remembers which for channel binding.
#[derive(Debug)]
struct Choice {
    offers: Arc<[Offer]>,
    made: AtomicUsize,
}

impl ResolvesServerCert for Choice {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let named = hello.server_name().and_then(|name| self.offers.iter().position(|offer| offer.names.cover(name)));
        self.made.store(named.unwrap_or(0), Relaxed);
        Some(self.offers[named.unwrap_or(0)].key.clone())
    }
}

impl Acceptor {
    /// `None` if TLS is off.
    pub fn new(settings: &TlsConfig) -> Result<Option<Self>, TlsError> {
        let Some(cert) = settings.cert.as_ref().filter(|_| settings.mode != ClientTlsMode::Disable) else {
            return Ok(None);
        };
        let first = Identity { cert: cert.clone(), key: settings.key.as_ref().unwrap_or(cert).clone() };
        let identities: Vec<_> = [first].into_iter().chain(settings.sni.iter().cloned()).collect();
        let paths = identities.iter().flat_map(|identity| [&identity.cert, &identity.key]).chain(&settings.ca);
        let acceptor = Self { loaded: Watched::new(paths), identities, settings: settings.clone() };
        acceptor.current()?;
        Ok(Some(acceptor))
    }

    /// Each of our certificates, with its file.
    pub fn certificates(&self) -> Result<Vec<(&Path, Summary)>, TlsError> {
        let loaded = self.current()?;
        let pairs = self.identities.iter().zip(loaded.offers.iter());
        Ok(pairs.filter_map(|(identity, offer)| Some((&*identity.cert, Summary::of(&offer.key.cert[0])?))).collect())
    }

    /// The wire's input is taken for the start of the handshake.
    pub async fn accept(&self, wire: Wire) -> io::Result<Wire> {
        let loaded = self.current()?;
        let choice = Arc::new(Choice { offers: loaded.offers.clone(), made: AtomicUsize::new(0) });
        let mut config = loaded.config.clone();
        if loaded.offers.len() > 1 {
            Arc::make_mut(&mut config).cert_resolver = choice.clone();
        }
        let engine = Engine::Server(UnbufferedServerConnection::new(config).map_err(TlsError::from)?);
        // Once we have signed, little is left to do unless the client may send a certificate.
        let is_costly =
            |state: &CommonState| self.settings.ca.is_some() || state.handshake_kind() != Some(HandshakeKind::Full);
        let (mut tls, input) = TlsStream::handshake(wire, engine, is_costly).await?;
        tls.binding = loaded.offers[choice.made.load(Relaxed)].binding.clone();
        Ok(tls.into_wire(input))
    }

    fn current(&self) -> Result<Arc<Loaded>, TlsError> {
        self.loaded.current(|| self.load())
    }

    fn load(&self) -> Result<Loaded, TlsError> {
        let offers: Arc<[Offer]> = self.identities.iter().map(Offer::load).collect::<Result<_, _>>()?;
        let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_protocol_versions(versions(self.settings.min_version))?;
        let builder = match &self.settings.ca {
            Some(path) => {
                let verifier = ClientVerifier::new(Authorities::load(&Roots::File(path.clone()))?)?;
                builder.with_client_cert_verifier(Arc::new(verifier))
            }
            None => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(offers[0].key.clone())));
        config.alpn_protocols = vec![ALPN.into()];
        // As in PostgreSQL, sessions are not resumed: its drivers do not try.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Loaded { config: Arc::new(config), offers })
    }
}

impl Offer {
    fn load(identity: &Identity) -> Result<Self, TlsError> {
        let key = files::read_identity(&identity.cert, &identity.key)?;
        let leaf = &key.cert[0];
        Ok(Self { names: Names::of(&certificate::parse(leaf)?), binding: certificate::end_point_hash(leaf), key })
    }
}
