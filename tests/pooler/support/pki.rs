//! Certificates, made with `openssl` as PostgreSQL's manual makes them, and psql to try them with.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;

use super::{Endpoint, Postgres, eventually};

pub const AUTHORITY: &str = "basicConstraints=critical,CA:TRUE";
const EC_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256";

/// A folder of `NAME.crt` and `NAME.key`. It starts with the authority `ca`, and `server`, which is for `localhost`.
pub struct Pki(TempDir);

impl Default for Pki {
    fn default() -> Self {
        let pki = Self(tempfile::tempdir().unwrap());
        pki.self_signed("ca", "Test authority", EC_KEY);
        pki.issue("server", "ca", "server", "subjectAltName=DNS:localhost");
        pki
    }
}

impl Pki {
    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// It is marked as an authority. `options` say at least what key it has.
    pub fn self_signed(&self, name: &str, common_name: &str, options: &str) {
        self.openssl(&format!("req -x509 -nodes {options} -keyout {name}.key -out {name}.crt"), Some(common_name));
    }

    /// Without extensions, OpenSSL before 3.2 makes a certificate of version 1. The file includes any intermediates.
    pub fn issue(&self, name: &str, issuer: &str, common_name: &str, extensions: &str) {
        self.issue_for(30, name, issuer, common_name, extensions);
    }

    pub fn issue_for(&self, days: i32, name: &str, issuer: &str, common_name: &str, extensions: &str) {
        self.openssl(&format!("req -new -nodes {EC_KEY} -keyout {name}.key -out request"), Some(common_name));
        fs::write(self.path("extensions"), extensions).unwrap();
        let extend = if extensions.is_empty() { "" } else { " -extfile extensions" };
        let signer = format!("-CA {issuer}.crt -CAkey {issuer}.key -CAcreateserial");
        self.openssl(&format!("x509 -req -in request -days {days} {signer} -out {name}.crt{extend}"), None);
        if issuer != "ca" {
            let chain = [name, issuer].map(|name| fs::read(self.path(&format!("{name}.crt"))).unwrap());
            fs::write(self.path(&format!("{name}.crt")), chain.concat()).unwrap();
        }
    }

    fn openssl(&self, arguments: &str, common_name: Option<&str>) {
        let subject = common_name.into_iter().flat_map(|name| ["-subj".into(), format!("/CN={name}")]);
        let output = Command::new("openssl").current_dir(&self.0).args(arguments.split(' ')).args(subject).output();
        let output = output.expect("openssl is installed");
        assert!(output.status.success(), "openssl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// `cert: …, key: …`, for a section of the settings.
    pub fn pair(&self, name: &str) -> String {
        format!("cert: {0}.crt, key: {0}.key", self.path(name))
    }

    /// The same for libpq.
    pub fn libpq_pair(&self, name: &str) -> String {
        format!("sslcert={0}.crt sslkey={0}.key", self.path(name))
    }

    /// For `Endpoint::tls`. It trusts `ca`.
    pub fn client_config(&self, alpn: &[&str]) -> Arc<ClientConfig> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.path("ca.crt")).unwrap()).unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let mut config =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().into()).collect();
        Arc::new(config)
    }

    /// Makes a server of the test's own present this certificate, take those of `ca` from clients, and follow these
    /// lines of pg_hba.conf.
    pub fn secure(&self, server: &Postgres, name: &str, rules: &str) {
        let data = server.folder.join("data");
        let copies = [(format!("{name}.crt"), "server.crt"), (format!("{name}.key"), "server.key")];
        for (from, to) in copies.into_iter().chain([("ca.crt".into(), "root.crt")]) {
            fs::copy(self.path(&from), data.join(to)).unwrap();
            fs::set_permissions(data.join(to), Permissions::from_mode(0o600)).unwrap();
            std::os::unix::fs::chown(data.join(to), Some(data.metadata().unwrap().uid()), None).unwrap();
        }
        fs::write(data.join("pg_hba.conf"), format!("local all all trust\n{rules}\n")).unwrap();
        let mut superuser = server.superuser("postgres");
        let loaded_at = superuser.value("SELECT pg_conf_load_time()");
        superuser.run("ALTER SYSTEM SET ssl = on");
        superuser.run("ALTER SYSTEM SET ssl_ca_file = 'root.crt'");
        superuser.run("SELECT pg_reload_conf()");
        eventually("the server has reloaded", || superuser.value("SELECT pg_conf_load_time()") != loaded_at);
    }
}

impl Endpoint {
    /// What psql prints, or its complaint. `options` are libpq's, and the host is `localhost` unless they name one.
    pub fn psql(&self, options: &str, sql: &str) -> Result<String, String> {
        let (port, user) = (self.address.as_socket().unwrap().port(), &self.parameters["user"]);
        let login = format!("user={user} dbname={} password={}", self.parameters["database"], self.password);
        let output = Command::new(Postgres::program("psql"))
            .env("HOME", "/nonexistent")
            .args(["-XAtwc", sql, &format!("host=localhost hostaddr=127.0.0.1 port={port} {login} {options}")])
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_string();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }
}
