//! The certificate that the server and every pooler present, and the client's side of TLS.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::BytesMut;
use rcgen::{CertificateParams, KeyPair, PKCS_RSA_SHA256};
use rustls::client::Resumption;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::process::Scratch;

const NAME: &str = "localhost";

pub struct Identity {
    certificate: String,
    key: String,
    pub client_config: Arc<ClientConfig>,
}

impl Identity {
    /// RSA of 2,048 bits, the commonest kind.
    pub fn new() -> Result<Self> {
        let key = KeyPair::generate_for(&PKCS_RSA_SHA256)?;
        let certificate = CertificateParams::new([NAME.into()])?.self_signed(&key)?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.der().clone())?;
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let mut config =
            builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        // libpq never resumes a session.
        config.resumption = Resumption::disabled();
        Ok(Self { certificate: certificate.pem(), key: key.serialize_pem(), client_config: Arc::new(config) })
    }

    /// Returns the files of the certificate and of the key.
    pub fn write(&self, scratch: &Scratch) -> Result<[PathBuf; 2]> {
        let key = scratch.write("server.key", &self.key)?;
        std::fs::set_permissions(&key, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        Ok([scratch.write("server.crt", &self.certificate)?, key])
    }
}

pub async fn start(mut stream: TcpStream, config: &Arc<ClientConfig>) -> Result<TlsStream<TcpStream>> {
    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    ensure!(stream.read_u8().await? == b'S', "TLS was refused");
    Ok(TlsConnector::from(config.clone()).connect(NAME.try_into()?, stream).await?)
}
