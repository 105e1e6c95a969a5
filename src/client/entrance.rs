//! What a connection meets before its login, as the settings have it: TLS, trusted load balancers, and peers.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Context;
use ipnet::IpNet;

use super::peers::Peers;
use crate::admission::{Bucket, Rate};
use crate::config::{ClientTlsMode, Config};
use crate::net::tls::Acceptor;
use crate::net::{Address, Origin, Wire};
use crate::protocol::{PgError, code};

const MIN_SPARE_RATE: f64 = 10.0;
const SPARE_BURST: NonZeroU32 = NonZeroU32::MIN.saturating_add(3);

pub struct Entrance {
    pub tls: Option<Acceptor>,
    mode: ClientTlsMode,
    balancers: Vec<IpNet>,
    pub(super) peers: Peers,
    /// Handshakes that may go ahead of the logins that are waiting.
    spare_handshakes: Option<Bucket>,
    /// How many have asked for one.
    arrivals: AtomicU32,
}

impl Entrance {
    /// Reads every file that TLS needs, on the servers' side too. It changes nothing.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let mut checked = Vec::new();
        for (name, database) in &config.databases {
            for address in Address::all_of(database) {
                if !checked.contains(&address) {
                    address.check_tls().with_context(|| format!("server_tls of database `{name}`"))?;
                    checked.push(address);
                }
            }
        }
        // Clients that reconnect in a loop come back at the login rate, and must leave some over.
        let spare = |logins: Rate| Rate {
            per_second: (logins.per_second * 1.5).max(MIN_SPARE_RATE),
            burst: NonZeroU32::new(logins.burst.get() / 4).unwrap_or(SPARE_BURST).max(SPARE_BURST),
        };
        Ok(Self {
            tls: Acceptor::new(&config.tls).context("tls")?,
            mode: config.tls.mode,
            balancers: config.proxy_protocol.trusted.clone(),
            peers: Peers::new(config),
            arrivals: AtomicU32::new(0),
            spare_handshakes: config.admission.logins.bucket().map(|rate| Bucket::new(spare(rate), Instant::now())),
        })
    }

    pub(super) fn is_balancer(&self, origin: &Origin) -> bool {
        origin.remote().is_some_and(|remote| self.balancers.iter().any(|network| network.contains(&remote.ip())))
    }

    /// Only the latest few arrivals wait for one, so that these never form a backlog of their own.
    pub(super) async fn spare_handshake(&self) -> Option<()> {
        let (bucket, number) = (self.spare_handshakes.as_ref()?, self.arrivals.fetch_add(1, Relaxed));
        while self.arrivals.load(Relaxed).wrapping_sub(number) <= SPARE_BURST.get() {
            let Err(wait) = bucket.take(Instant::now()) else { return Some(()) };
            tokio::time::sleep(wait).await;
        }
        None
    }

    /// Whether `tls.mode` lets this connection log in. Cancels are not asked: most drivers send them unencrypted.
    pub(super) fn permit(&self, wire: &Wire, origin: &Origin) -> Result<(), PgError> {
        let refusal = |cause, hint| Err(PgError::fatal(code::INVALID_AUTHORIZATION, cause).with_hint(hint));
        match wire.tls() {
            None if self.mode >= ClientTlsMode::Require && !origin.is_unix() => {
                refusal("TLS is required", "Connect with sslmode=require or stronger.")
            }
            Some(tls) if self.mode >= ClientTlsMode::VerifyCa && tls.certificate().is_none() => {
                refusal("connection requires a valid client certificate", "Connect with sslcert and sslkey.")
            }
            _ => Ok(()),
        }
    }
}
