//! Whether the other side's certificate is to be believed.
//!
//! rustls's verifier decides, except for what libpq takes and the web's rules do not, all of which the recipes in
//! PostgreSQL's manual produce: a certificate that is its own root, one of version 1, one that is marked as an
//! authority, and a host that is named only in the common name. For those the chain is followed here.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use x509_cert::Version;
use x509_cert::der::oid::db::rfc5280::{ID_KP_CLIENT_AUTH, ID_KP_SERVER_AUTH};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{Any, Encode};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName};
use x509_cert::spki::AlgorithmIdentifierOwned;

use super::certificate::{Certificate, Names, parse};
use super::{TlsError, files};
use crate::config::Roots;

const MAX_INTERMEDIATES: usize = 6;

static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| aws_lc_rs::default_provider().signature_verification_algorithms);

#[derive(Debug)]
pub struct Authorities {
    store: Arc<RootCertStore>,
    roots: Vec<CertificateDer<'static>>,
}

impl Authorities {
    pub fn load(source: &Roots) -> Result<Self, TlsError> {
        let roots = match source {
            Roots::System => rustls_native_certs::load_native_certs().certs,
            Roots::File(path) => files::read_certificates(path)?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        match source {
            _ if !store.is_empty() => Ok(Self { store: Arc::new(store), roots }),
            Roots::System => Err(TlsError::new("this system has no root certificates: name a file in server_tls.ca")),
            Roots::File(path) => Err(files::fault(path, "its certificates are damaged")),
        }
    }

    /// Whether the web's rules would refuse it for its form alone.
    fn is_homemade(&self, der: &CertificateDer) -> bool {
        let has_odd_form = |leaf: Certificate| is_version_1(&leaf) || may_sign(&leaf, 0);
        self.roots.contains(der) || parse(der).is_ok_and(has_odd_form)
    }

    /// Errs on the side of refusing: a chain with any constraint that is not checked here fails.
    fn follow_chain(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        purpose: ObjectIdentifier,
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut current = parse(leaf)?;
        check_alone(&current, purpose, now)?;
        if self.roots.contains(leaf) {
            return Ok(());
        }
        for below in 0..=MAX_INTERMEDIATES {
            let is_issuer =
                |issuer: &Certificate| has_signed(issuer, &current) && check_alone(issuer, purpose, now).is_ok();
            let mut roots = self.roots.iter().flat_map(|der| parse(der));
            if roots.any(|root| (is_version_1(&root) || may_sign(&root, below)) && is_issuer(&root)) {
                return Ok(());
            }
            let mut offered = intermediates.iter().take(MAX_INTERMEDIATES).flat_map(|der| parse(der));
            let Some(issuer) = offered.find(|issuer| may_sign(issuer, below) && is_issuer(issuer)) else { break };
            current = issuer;
        }
        Err(CertificateError::UnknownIssuer.into())
    }
}

fn is_version_1(certificate: &Certificate) -> bool {
    certificate.tbs_certificate().version() == Version::V1
}

/// Whether it is an authority that may have this many others below it.
fn may_sign(certificate: &Certificate, below: usize) -> bool {
    let body = certificate.tbs_certificate();
    let allows =
        |limits: BasicConstraints| limits.ca && limits.path_len_constraint.is_none_or(|most| below <= most.into());
    body.get_extension().is_ok_and(|found| found.is_some_and(|(_, limits)| allows(limits)))
        && body.get_extension::<KeyUsage>().is_ok_and(|found| found.is_none_or(|(_, usage)| usage.key_cert_sign()))
}

/// Its dates, its purposes, and that it asks for nothing more.
fn check_alone(certificate: &Certificate, purpose: ObjectIdentifier, now: UnixTime) -> Result<(), CertificateError> {
    const UNDERSTOOD: [ObjectIdentifier; 4] =
        [BasicConstraints::OID, KeyUsage::OID, ExtendedKeyUsage::OID, SubjectAltName::OID];
    let body = certificate.tbs_certificate();
    let purposes = body.get_extension::<ExtendedKeyUsage>().map_err(|_| CertificateError::BadEncoding)?;
    let mut extensions = body.extensions().into_iter().flatten();
    if now.as_secs() < body.validity().not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > body.validity().not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else if purposes.is_some_and(|(_, purposes)| !purposes.0.contains(&purpose)) {
        Err(CertificateError::InvalidPurpose)
    } else if extensions
        .any(|it| it.extn_id == NameConstraints::OID || it.critical && !UNDERSTOOD.contains(&it.extn_id))
    {
        Err(CertificateError::UnhandledCriticalExtension)
    } else {
        Ok(())
    }
}

fn has_signed(issuer: &Certificate, certificate: &Certificate) -> bool {
    let (body, used) = (certificate.tbs_certificate(), certificate.signature_algorithm());
    let algorithms = ALGORITHMS.all.iter().filter(|algorithm| is_named(used, &algorithm.signature_alg_id()));
    issuer.tbs_certificate().subject() == body.issuer()
        && body.to_der().is_ok_and(|signed| verifies(issuer, algorithms, &signed, certificate.signature().raw_bytes()))
}

fn is_named(algorithm: &AlgorithmIdentifierOwned, name: &[u8]) -> bool {
    Any::encode_from(algorithm).is_ok_and(|encoded| encoded.value() == name)
}

fn verifies<'a>(
    signer: &Certificate,
    algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.tbs_certificate().subject_public_key_info();
    algorithms
        .filter(|algorithm| is_named(&key.algorithm, &algorithm.public_key_alg_id()))
        .any(|algorithm| algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok())
}

type Signed = Result<HandshakeSignatureValid, Error>;

/// The proof that the other side holds its certificate's key, which is checked in every mode.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(&self, message: &[u8], der: &CertificateDer, dss: &DigitallySignedStruct) -> Signed {
            if ParsedCertificate::try_from(der).is_ok() {
                return crypto::verify_tls12_signature(message, der, dss, &ALGORITHMS);
            }
            let schemes = ALGORITHMS.mapping.iter().filter(|(scheme, _)| *scheme == dss.scheme);
            let is_valid = verifies(&parse(der)?, schemes.flat_map(|(_, all)| *all), message, dss.signature());
            is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(&self, message: &[u8], der: &CertificateDer, dss: &DigitallySignedStruct) -> Signed {
            if ParsedCertificate::try_from(der).is_ok() {
                return crypto::verify_tls13_signature(message, der, dss, &ALGORITHMS);
            }
            let key = parse(der)?.tbs_certificate().subject_public_key_info().to_der();
            let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
            crypto::verify_tls13_signature_with_raw_key(message, &key, dss, &ALGORITHMS)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            ALGORITHMS.supported_schemes()
        }
    };
}

#[derive(Debug)]
pub struct ServerVerifier {
    /// Without them any certificate will do.
    pub authorities: Option<Authorities>,
    /// What the certificate must name, if that matters.
    pub host: Option<String>,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(authorities) = &self.authorities else { return Ok(ServerCertVerified::assertion()) };
        if !authorities.is_homemade(leaf) {
            let parsed = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &authorities.store, intermediates, now, ALGORITHMS.all)?;
            if self.host.is_none() || verify_server_name(&parsed, name).is_ok() {
                return Ok(ServerCertVerified::assertion());
            }
        }
        // Also for a match on the common name, to which rustls has not applied the authorities' name constraints.
        authorities.follow_chain(leaf, intermediates, ID_KP_SERVER_AUTH, now)?;
        match &self.host {
            Some(host) if !Names::of(&parse(leaf)?).cover(host) => {
                let cause = TlsError(format!("it is not for \"{host}\""));
                Err(CertificateError::Other(rustls::OtherError(Arc::new(cause))).into())
            }
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    handshake_signatures!();
}

/// As PostgreSQL does, it asks for a certificate, and lets a client without one go on to be judged at its login.
#[derive(Debug)]
pub struct ClientVerifier {
    authorities: Authorities,
    web: Arc<dyn ClientCertVerifier>,
}

impl ClientVerifier {
    pub fn new(authorities: Authorities) -> Result<Self, TlsError> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let web = WebPkiClientVerifier::builder_with_provider(authorities.store.clone(), provider).build();
        Ok(Self { authorities, web: web.map_err(TlsError::new)? })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.web.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if !self.authorities.is_homemade(leaf) {
            return self.web.verify_client_cert(leaf, intermediates, now);
        }
        self.authorities.follow_chain(leaf, intermediates, ID_KP_CLIENT_AUTH, now)?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}
