//! The sections on TLS and on who may log in. They hold only the paths of certificates and rule files.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;

use super::choices::{AuthMethod, ChannelBinding, ClientTlsMode, Negotiation, SslMode, TlsVersion};
use super::places::Roots;
use super::setting::*;
use super::value::{Auto, Given, Value, above_zero};

sections! {
    TlsConfig, TlsPatch {
        /// The certificate chain, in PEM. TLS is off without it.
        cert: Option<PathBuf> = "off",
        /// Its private key, in PEM.
        key: Option<PathBuf> = "off",
        /// The authorities that sign clients' certificates.
        ca: Option<PathBuf> = "off",
        /// From `require` on, clients must use TLS; from `verify-ca` on, with a certificate. Unix sockets are exempt.
        mode: ClientTlsMode = "allow",
        /// The oldest version that clients may use.
        min_version: TlsVersion = "1.2",
        /// Further certificates, picked by the server name that a client asks for.
        sni: Vec<Identity>,
    }
    ServerTlsConfig, ServerTlsPatch {
        /// As libpq's `sslmode`.
        mode: SslMode = "prefer",
        /// The authorities that sign servers' certificates; the system's unless set. Once it is set, `require` verifies
        /// the signature too.
        ca: Option<Roots> = "off",
        /// A client certificate to show to servers, in PEM.
        cert: Option<PathBuf> = "off",
        /// The client certificate's private key, in PEM.
        key: Option<PathBuf> = "off",
        /// The oldest version that servers may use.
        min_version: TlsVersion = "1.2",
        /// `direct` saves a round trip, and needs PostgreSQL 17.
        negotiation: Negotiation = "postgres",
        /// Ties a SCRAM login to the server's certificate.
        channel_binding: ChannelBinding = "prefer",
    }
    AuthConfig, AuthPatch {
        /// For all clients, when there is no `hba_file`.
        method: AuthMethod = "scram-sha-256",
        /// Rules in the format of `pg_hba.conf`.
        hba_file: Option<PathBuf> = "off",
        /// User name maps in the format of `pg_ident.conf`.
        ident_file: Option<PathBuf> = "off",
        /// Credentials in the format of PgBouncer's `userlist.txt`.
        userlist: Option<PathBuf> = "off",
        /// Whether a user without credentials here may log in, to be checked by the server. `auto` is true unless
        /// `userlist`, `query` or `user` is set.
        allow_unlisted: Auto<bool> = "auto",
        /// Returns the name and the password of the user `$1`. With only `user` set, `pg_shadow` is read.
        query: Option<String> = "off",
        /// The service user, who runs `query`.
        user: Option<String> = "off",
        /// The database on the server that `query` runs in; the client's own unless set.
        dbname: Option<String> = "off",
        /// How long a client may take to log in.
        #[serde(default, deserialize_with = "above_zero")]
        timeout: Duration = "60s",
    }
    LookupConfig, LookupPatch {
        /// Overrides `auth.query`.
        query: Option<String>,
        /// Overrides `auth.user`.
        user: Option<String>,
        /// Overrides `auth.dbname`.
        dbname: Option<String>,
    }
    AdminConfig, AdminPatch {
        /// They may run every command.
        users: Vec<String>,
        /// They may run SHOW.
        readonly_users: Vec<String>,
    }
    ProxyProtocolConfig, ProxyProtocolPatch {
        /// The only sources whose PROXY header is believed.
        trusted: Vec<IpNet>,
    }
}

/// A certificate chain and its private key.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

entries! {
    pub struct IdentityEntry {
        /// A certificate chain, for the names that it lists.
        cert: Given<PathBuf>,
        /// That certificate's private key.
        key: Given<PathBuf>,
    }
}

impl Setting for Vec<Identity> {
    type Patch = Vec<IdentityEntry>;

    fn apply(&mut self, patch: Self::Patch) {
        *self = patch.into_iter().map(|entry| Identity { cert: entry.cert.0, key: entry.key.0 }).collect();
    }

    fn anchor_paths(&mut self, folder: &Path) {
        self.iter_mut().flat_map(|one| [&mut one.cert, &mut one.key]).for_each(|path| path.anchor(folder));
    }

    fn list(&self, key: &str, rows: &mut Rows) {
        self.iter().map(|one| one.cert.clone()).collect::<Vec<_>>().list(key, rows);
    }
}

impl TlsConfig {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.cert.is_some() != self.key.is_some() {
            Err("tls.cert and tls.key go together".into())
        } else if self.cert.is_none() && (self.mode >= ClientTlsMode::Require || !self.sni.is_empty()) {
            Err("tls.cert and tls.key are needed, since TLS is off without them".into())
        } else if self.ca.is_none() && self.mode >= ClientTlsMode::VerifyCa {
            Err("this tls.mode needs tls.ca, to verify clients' certificates with".into())
        } else {
            Ok(())
        }
    }
}

impl ServerTlsConfig {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.cert.is_some() != self.key.is_some() {
            Err("server_tls.cert and server_tls.key (sslcert and sslkey) go together".into())
        } else if self.negotiation == Negotiation::Direct && self.mode < SslMode::Require {
            Err("direct TLS negotiation needs a server_tls.mode (sslmode) of require or stronger".into())
        } else if self.channel_binding == ChannelBinding::Require && self.mode == SslMode::Disable {
            Err("channel binding cannot be required while server_tls.mode (sslmode) is disable".into())
        } else {
            Ok(())
        }
    }
}
