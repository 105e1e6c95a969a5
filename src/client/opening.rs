//! What comes before a login: a PROXY header, TLS, cancel requests, and the startup packet.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::timeout;

use super::frontend::too_many_clients;
use super::login::refuse;
use super::{Entrance, Frontend, GOODBYE_TIMEOUT, peers};
use crate::auth::unless_gone;
use crate::backend::Failure;
use crate::net::tls::{Acceptor, TlsError, TlsStream};
use crate::net::{Origin, Wire};
use crate::protocol::proxy::Header;
use crate::protocol::startup::{MAX_PACKET_LEN, Packet, Startup};
use crate::protocol::{PgError, code};

const TLS_HANDSHAKE: u8 = 0x16;
/// For each of the steps that wait for the client, unless `auth.timeout` is shorter.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections that handshakes waiting for their turn must leave free.
const ROOM_FOR_CANCELS: usize = 16;

pub(super) struct Opened {
    pub wire: Wire,
    pub startup: Startup,
    pub origin: Origin,
    /// Its handshake has taken the token that its login would.
    pub is_paced: bool,
}

enum Next {
    Login(Startup),
    Handshake { is_direct: bool },
    Done,
}

fn violation(cause: &str) -> Failure {
    PgError::fatal(code::PROTOCOL_VIOLATION, cause).into()
}

/// `None` if the connection is no login, or has been refused.
pub(super) async fn open(mut wire: Wire, frontend: &Frontend) -> Option<Opened> {
    let entrance = frontend.entrance.load_full();
    let origin = Origin::of(wire.stream()).ok()?;
    let patience = STEP_TIMEOUT.min(frontend.config().auth.timeout);
    let mut opening = Opening { frontend, entrance: &entrance, origin, has_token: false, patience };
    let mut next = opening.start(&mut wire).await;
    if let (Ok(Next::Handshake { is_direct }), Some(acceptor)) = (&next, &entrance.tls) {
        let is_direct = *is_direct;
        wire = Box::pin(opening.shake_hands(wire, acceptor)).await?;
        next = match is_direct && !wire.tls().is_some_and(TlsStream::has_alpn) {
            true => Err(violation("a direct TLS connection must name \"postgresql\" with ALPN")),
            false => opening.read_requests(&mut wire).await,
        };
    }
    let Opening { origin, has_token, .. } = opening;
    match next {
        Ok(Next::Login(startup)) => {
            let is_paced = has_token && frontend.lobby.load().shares_gate("", &startup.database);
            return Some(Opened { wire, startup, origin, is_paced });
        }
        Err(Failure::Server(error)) => refuse(wire, frontend, &origin, &error).await,
        Ok(_) if origin.is_tls() => wire.shut_down_writing(),
        _ => {}
    }
    None
}

struct Opening<'a> {
    frontend: &'a Frontend,
    entrance: &'a Entrance,
    origin: Origin,
    has_token: bool,
    patience: Duration,
}

impl Opening<'_> {
    async fn start(&mut self, wire: &mut Wire) -> Result<Next, Failure> {
        timeout(self.patience, self.read_proxy_header(wire)).await??;
        if wire.input[0] != TLS_HANDSHAKE {
            return self.read_requests(wire).await;
        }
        // Such a client could not read a refusal.
        let may_start = self.offers_tls() && Box::pin(self.pace_handshake(wire)).await.is_ok();
        Ok(if may_start { Next::Handshake { is_direct: true } } else { Next::Done })
    }

    fn offers_tls(&self) -> bool {
        self.entrance.tls.is_some() && !self.origin.is_unix()
    }

    /// Returns once something that is no header has arrived.
    async fn read_proxy_header(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        let ends = loop {
            match Header::read(&wire.input) {
                Ok(Header::Absent) => return Ok(()),
                Ok(Header::Incomplete) => wire.fill().await?,
                _ if !self.entrance.is_balancer(&self.origin) => {
                    return Err(violation("a PROXY header from an address that is not in proxy_protocol.trusted"));
                }
                Ok(Header::Whole { len, ends }) => {
                    wire.input.consume(len);
                    break ends;
                }
                Err(_) => return Err(violation("invalid PROXY header")),
            }
        };
        if let Some((remote, local)) = ends {
            self.origin = self.origin.proxied(remote, local);
        }
        if wire.input.is_empty() {
            wire.fill().await?;
        }
        Ok(())
    }

    async fn read_requests(&mut self, wire: &mut Wire) -> Result<Next, Failure> {
        // A client may ask for GSSAPI encryption and then for TLS.
        for _ in 0..3 {
            match timeout(self.patience, read_packet(wire)).await?? {
                Packet::Startup(startup) => {
                    self.entrance.permit(wire, &self.origin)?;
                    return Ok(Next::Login(startup));
                }
                Packet::Cancel(key) => {
                    if !self.frontend.cancel(&key) {
                        Box::pin(self.entrance.peers.forward(&key, self.origin.is_tls())).await;
                    }
                    return Ok(Next::Done);
                }
                Packet::PeerCancel(key) => {
                    peers::write_answer(self.frontend.cancel(&key), wire.output.tail());
                    timeout(GOODBYE_TIMEOUT, wire.flush()).await??;
                    return Ok(Next::Done);
                }
                _ if self.origin.is_tls() => return Err(violation("an encryption request inside TLS")),
                request => {
                    let agrees = matches!(request, Packet::TlsRequest) && self.offers_tls();
                    if agrees && wire.input.is_empty() {
                        Box::pin(self.pace_handshake(wire)).await?;
                    }
                    if !wire.input.is_empty() {
                        return Err(violation("unencrypted data after an encryption request"));
                    }
                    wire.output.push(if agrees { b"S" } else { b"N" });
                    wire.flush().await?;
                    if agrees {
                        return Ok(Next::Handshake { is_direct: false });
                    }
                }
            }
        }
        Err(violation("too many encryption requests"))
    }

    /// A handshake takes its login's token. But it may be a cancel's, which must not wait for a backlog of logins, so
    /// some newcomers shake hands at once, and wait for a token afterwards if they turn out to need one.
    async fn pace_handshake(&mut self, wire: &mut Wire) -> Result<(), Failure> {
        let lobby = self.frontend.lobby.load_full();
        let Some((gate, _)) = lobby.gate("") else { return Ok(()) };
        let (entrance, connections) = (self.entrance, &self.frontend.connections);
        let turn = async {
            if connections.load(Relaxed) + ROOM_FOR_CANCELS > lobby.max_connections {
                return entrance.spare_handshake().await.map(|()| false).ok_or_else(too_many_clients);
            }
            tokio::select! {
                biased;
                Some(()) = entrance.spare_handshake() => Ok(false),
                paced = lobby.pace("", "") => paced.map(|()| true),
            }
        };
        self.has_token = gate.try_pass() || unless_gone(wire, turn).await?;
        Ok(())
    }

    async fn shake_hands(&mut self, wire: Wire, acceptor: &Acceptor) -> Option<Wire> {
        let outcome = timeout(self.patience, acceptor.accept(wire)).await.map_err(Into::into).flatten();
        let label = if outcome.is_ok() { "completed" } else { "failed" };
        metrics::counter!("pgsluice_tls_handshakes_total", "outcome" => label).increment(1);
        match outcome {
            Ok(wire) => {
                self.origin = self.origin.encrypted(wire.tls().and_then(TlsStream::cipher));
                return Some(wire);
            }
            Err(error) if TlsError::within(&error).is_some() => {
                let error =
                    PgError::fatal(code::PROTOCOL_VIOLATION, format_args!("TLS with the client failed: {error}"));
                self.frontend.refuse_login(Some(&self.origin), &error, &mut Vec::new());
            }
            Err(error) => tracing::debug!(client = %self.origin, %error, "a TLS handshake was not finished"),
        }
        None
    }
}

async fn read_packet(wire: &mut Wire) -> Result<Packet, Failure> {
    loop {
        match wire.input.first_chunk().map(|len| u32::from_be_bytes(*len) as usize) {
            Some(len) if !(8..=MAX_PACKET_LEN).contains(&len) => {
                return Err(violation("invalid length of startup packet"));
            }
            Some(len) if len <= wire.input.len() => {
                let packet = Packet::read(&wire.input[4..len])?;
                wire.input.consume(len);
                return Ok(packet);
            }
            _ => wire.fill().await?,
        }
    }
}
