//! The sections of the settings file, with their defaults.
//!
//! Each section has a twin in which every key is optional, so that a database can override single keys.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;

use super::choices::*;
use super::places::{FileMode, Host, Roots};
use super::value::{Auto, Batching, Given, List, PerSecond, Value, above_zero};
use crate::admission::{Backoff, Rate};

pub trait Setting: Sized {
    type Patch: Clone;

    fn apply(&mut self, patch: Self::Patch);

    /// Makes its relative paths start from this folder.
    fn anchor_paths(&mut self, folder: &Path);

    fn anchored(mut self, folder: &Path) -> Self {
        self.anchor_paths(folder);
        self
    }

    fn patched(mut self, patch: &Option<Self::Patch>) -> Self {
        patch.iter().cloned().for_each(|patch| self.apply(patch));
        self
    }
}

impl<T: Value> Setting for T {
    type Patch = Given<T>;

    fn apply(&mut self, patch: Given<T>) {
        *self = patch.0;
    }

    fn anchor_paths(&mut self, folder: &Path) {
        self.anchor(folder);
    }
}

impl<T: Value> Setting for Vec<T> {
    type Patch = List<T>;

    fn apply(&mut self, patch: List<T>) {
        *self = patch.0;
    }

    fn anchor_paths(&mut self, _: &Path) {}
}

/// A certificate chain and its private key.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityEntry {
    cert: Given<PathBuf>,
    key: Given<PathBuf>,
}

impl Setting for Vec<Identity> {
    type Patch = Vec<IdentityEntry>;

    fn apply(&mut self, patch: Self::Patch) {
        *self = patch.into_iter().map(|entry| Identity { cert: entry.cert.0, key: entry.key.0 }).collect();
    }

    fn anchor_paths(&mut self, folder: &Path) {
        self.iter_mut().flat_map(|one| [&mut one.cert, &mut one.key]).for_each(|path| path.anchor(folder));
    }
}

macro_rules! sections {
    ($($name:ident, $patch:ident { $($(#[$check:meta])* $key:ident: $kind:ty $(= $default:literal)?,)* })*) => {$(
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name { $(pub $key: $kind,)* }

        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $patch { $($(#[$check])* pub(super) $key: Option<<$kind as Setting>::Patch>,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: sections!(@default $($default)?),)* }
            }
        }

        impl Setting for $name {
            type Patch = $patch;

            fn apply(&mut self, patch: $patch) {
                $(patch.$key.into_iter().for_each(|patch| self.$key.apply(patch));)*
            }

            fn anchor_paths(&mut self, folder: &Path) {
                $(self.$key.anchor_paths(folder);)*
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $text:literal) => { Value::parse($text).expect("defaults are valid") };
}

sections! {
    PoolConfig, PoolPatch {
        mode: Mode = "transaction",
        size: NonZeroUsize = "20",
        min: usize = "0",
        #[serde(default, deserialize_with = "above_zero")]
        max_lifetime: Duration = "1h",
        #[serde(default, deserialize_with = "above_zero")]
        idle_timeout: Duration = "10m",
        batch: Batching = "true",
        merge: bool = "true",
        statement_timeout: Option<Duration> = "off",
        transaction_timeout: Option<Duration> = "off",
        idle_in_transaction_timeout: Option<Duration> = "off",
        client_idle_timeout: Option<Duration> = "off",
    }
    AdmissionConfig, AdmissionPatch {
        transactions: TransactionsConfig,
        logins: LoginsConfig,
        connects: ConnectsConfig,
        queue: QueueConfig,
        backoff: BackoffConfig,
        retry_budget: f64 = "0.1",
        adaptive: bool = "true",
        server_budget: Auto<NonZeroUsize> = "auto",
    }
    UserAdmissionConfig, UserAdmissionPatch {
        transactions: TransactionsConfig,
    }
    TransactionsConfig, TransactionsPatch {
        rate: Option<PerSecond> = "unlimited",
        burst: Auto<NonZeroU32> = "auto",
    }
    LoginsConfig, LoginsPatch {
        rate: Option<PerSecond> = "2000",
        burst: Auto<NonZeroU32> = "200",
        jitter: Duration = "250ms",
    }
    ConnectsConfig, ConnectsPatch {
        rate: Option<PerSecond> = "50",
        burst: Auto<NonZeroU32> = "5",
    }
    QueueConfig, QueuePatch {
        #[serde(default, deserialize_with = "above_zero")]
        max_wait: Duration = "15s",
        max_length: usize = "20000",
    }
    BackoffConfig, BackoffPatch {
        #[serde(default, deserialize_with = "above_zero")]
        base: Duration = "50ms",
        #[serde(default, deserialize_with = "above_zero")]
        cap: Duration = "1s",
    }
    BreakerConfig, BreakerPatch {
        enabled: bool = "true",
        #[serde(default, deserialize_with = "above_zero")]
        trip_after: Duration = "5s",
        #[serde(default, deserialize_with = "above_zero")]
        slow_call: Auto<Duration> = "auto",
        answer_select_1: bool = "false",
    }
    NotifyConfig, NotifyPatch {
        jitter: Duration = "0s",
    }
    HttpConfig, HttpPatch {
        listen: Option<SocketAddr> = "off",
    }
    LogConfig, LogPatch {
        format: LogFormat = "text",
        level: tracing::Level = "info",
        file: Option<PathBuf> = "off",
    }
    TlsConfig, TlsPatch {
        cert: Option<PathBuf> = "off",
        key: Option<PathBuf> = "off",
        ca: Option<PathBuf> = "off",
        mode: ClientTlsMode = "allow",
        min_version: TlsVersion = "1.2",
        sni: Vec<Identity>,
    }
    ServerTlsConfig, ServerTlsPatch {
        mode: SslMode = "prefer",
        ca: Option<Roots> = "off",
        cert: Option<PathBuf> = "off",
        key: Option<PathBuf> = "off",
        min_version: TlsVersion = "1.2",
        negotiation: Negotiation = "postgres",
        channel_binding: ChannelBinding = "prefer",
    }
    AuthConfig, AuthPatch {
        method: AuthMethod = "scram-sha-256",
        hba_file: Option<PathBuf> = "off",
        ident_file: Option<PathBuf> = "off",
        userlist: Option<PathBuf> = "off",
        allow_unlisted: Auto<bool> = "auto",
        query: Option<String> = "off",
        user: Option<String> = "off",
        dbname: Option<String> = "off",
        #[serde(default, deserialize_with = "above_zero")]
        timeout: Duration = "60s",
    }
    LookupConfig, LookupPatch {
        query: Option<String>,
        user: Option<String>,
        dbname: Option<String>,
    }
    AdminConfig, AdminPatch {
        users: Vec<String>,
        readonly_users: Vec<String>,
    }
    FleetConfig, FleetPatch {
        max_connections: Option<NonZeroUsize> = "off",
        peers: Vec<Host>,
        start_jitter: Auto<Duration> = "auto",
    }
    ProxyProtocolConfig, ProxyProtocolPatch {
        trusted: Vec<IpNet>,
    }
    UnixSocketConfig, UnixSocketPatch {
        mode: FileMode = "0777",
        group: Option<String> = "off",
        port: Auto<std::num::NonZeroU16> = "auto",
    }
}

macro_rules! buckets {
    ($($name:ident),*) => {$(
        impl $name {
            /// `None` if it is unlimited. An automatic burst is a tenth of a second's worth.
            pub fn bucket(&self) -> Option<Rate> {
                let PerSecond(per_second) = self.rate?;
                let automatic = NonZeroU32::new((per_second / 10.0) as u32).unwrap_or(NonZeroU32::MIN);
                Some(Rate { per_second, burst: self.burst.0.unwrap_or(automatic) })
            }
        }
    )*};
}

buckets!(TransactionsConfig, LoginsConfig, ConnectsConfig);

impl From<&BackoffConfig> for Backoff {
    fn from(config: &BackoffConfig) -> Self {
        Self { base: config.base, cap: config.cap }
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
