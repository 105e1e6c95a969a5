//! Reading certificates and keys, and reading them again when their files change.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_cert::der::Encode;

use super::{TlsError, certificate};
use crate::config::{Stamp, read_text};

pub fn fault(path: &Path, cause: impl Display) -> TlsError {
    TlsError(format!("{}: {cause}", path.display()))
}

/// There is at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let text = read_text(path).map_err(|error| fault(path, error))?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(fault(path, "it holds no certificate in PEM form")),
        Err(_) => Err(fault(path, "a certificate in it is cut short or damaged")),
    }
}

/// A certificate with its chain, and the key that belongs to it.
pub fn read_identity(chain_path: &Path, key_path: &Path) -> Result<Arc<CertifiedKey>, TlsError> {
    let chain = read_certificates(chain_path)?;
    let leaf = certificate::parse(&chain[0]).map_err(|_| fault(chain_path, "its certificate is damaged"))?;
    let text = read_text(key_path).map_err(|error| fault(key_path, error))?;
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| fault(key_path, "it holds no private key in PEM form without a passphrase"))?;
    let key = any_supported_type(&key)
        .map_err(|_| fault(key_path, "the key is not RSA of 2048 bits or more, ECDSA or Ed25519"))?;
    // rustls's own comparison refuses certificates of version 1.
    if key.public_key().as_deref() != leaf.tbs_certificate().subject_public_key_info().to_der().ok().as_deref() {
        return Err(fault(key_path, format_args!("it is not the key of {}", chain_path.display())));
    }
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}

type Loaded<T> = Result<Arc<T>, TlsError>;

/// Something made from files. They are looked at for each handshake, beside which that costs nothing.
pub struct Watched<T> {
    paths: Vec<PathBuf>,
    last: Mutex<Option<(Vec<Stamp>, Loaded<T>)>>,
}

impl<T> Watched<T> {
    pub fn new<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        Self { paths: paths.into_iter().cloned().collect(), last: Mutex::new(None) }
    }

    /// Calls `load` if the files have changed. If it fails, what was loaded before stays in force.
    pub fn current(&self, load: impl FnOnce() -> Result<T, TlsError>) -> Loaded<T> {
        let stamps: Vec<_> = self.paths.iter().map(Stamp::of).collect();
        let mut last = self.last.lock();
        let loaded = match last.take() {
            Some((known, Ok(old))) if known == stamps => Ok(old),
            Some((_, Ok(old))) => match load() {
                Ok(new) => {
                    tracing::info!(files = ?self.paths, "loaded changed TLS files");
                    Ok(Arc::new(new))
                }
                Err(error) => {
                    tracing::warn!(%error, "the TLS files have changed and cannot be used, so the old ones stay in force");
                    Ok(old)
                }
            },
            _ => load().map(Arc::new),
        };
        *last = Some((stamps, loaded.clone()));
        loaded
    }
}
