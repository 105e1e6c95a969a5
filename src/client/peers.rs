//! Passes on the cancels that a load balancer has sent to the wrong instance.
//!
//! Each process draws a tag and puts it in the pids that it gives out. A roll call of `fleet.peers` finds who has which
//! tag, and a cancel goes only to a peer that has its tag. So a made-up key costs next to nothing: all of them share
//! at most one roll call a second. A peer answers with its tag, and never passes anything on.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::iter;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout};

use crate::admission::{Gate, Rate};
use crate::config::{Config, ServerTlsConfig};
use crate::net::Address;
use crate::protocol::startup::{CancelKey, FIRST_PID};

/// Of a pid's 30 free bits, these tell clients apart, and the rest are the tag.
const CLIENT_BITS: u32 = 20;
const MAX_PEERS: usize = 256;
/// Each of the two: for cancels, and for a roll call.
const MAX_CONNECTIONS: usize = 16;
const FORWARDS: Rate = Rate { per_second: 500.0, burst: std::num::NonZeroU32::MIN.saturating_add(99) };
const MAX_WAITING: usize = 256;
const BETWEEN_ROLL_CALLS: Duration = Duration::from_secs(1);
/// After this, a name may have stopped pointing at an address.
const ROLL_LIFETIME: Duration = Duration::from_secs(30);
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(5);

static TAG: LazyLock<u16> = LazyLock::new(|| tag_of(rand::random_range(FIRST_PID..=i32::MAX)));

fn tag_of(pid: i32) -> u16 {
    (pid >> CLIENT_BITS) as u16
}

pub fn new_pid() -> i32 {
    i32::from(*TAG) << CLIENT_BITS | rand::random_range(0..1 << CLIENT_BITS)
}

pub fn write_answer(is_found: bool, out: &mut Vec<u8>) {
    out.push(if is_found { b'Y' } else { b'N' });
    out.extend(TAG.to_be_bytes());
}

#[derive(Default)]
struct Roll {
    /// When the latest roll call began, or will.
    called_at: Option<Instant>,
    is_calling: bool,
    answers: Vec<(u16, Address, Instant)>,
}

pub struct Peers {
    names: Arc<[Address]>,
    roll: watch::Sender<Roll>,
    /// For cancels that wait for a roll call, so that made-up keys keep out none whose owner is known.
    room: Semaphore,
    forwards: Gate,
    connections: Semaphore,
}

impl Peers {
    pub fn new(config: &Config) -> Self {
        Self {
            names: config.fleet.peers.iter().map(|peer| Address::new(&peer.name, peer.port)).collect(),
            roll: watch::Sender::default(),
            room: Semaphore::new(MAX_WAITING),
            forwards: Gate::new("fleet.peers", "", FORWARDS, MAX_WAITING),
            connections: Semaphore::new(MAX_CONNECTIONS),
        }
    }

    /// Returns once the owner has the cancel, or none can be found. A key that came encrypted goes on that way.
    pub async fn forward(&self, key: &CancelKey, is_encrypted: bool) {
        if self.names.is_empty() || key.pid < FIRST_PID {
            return;
        }
        let outcome = match timeout(FORWARD_TIMEOUT, self.find_owner(key, is_encrypted)).await {
            Ok(Some(true)) => "delivered",
            Ok(Some(false)) => "unclaimed",
            Ok(None) | Err(_) => "dropped",
        };
        metrics::counter!("pgsluice_cancels_forwarded_total", "outcome" => outcome).increment(1);
    }

    /// `None` if a limit was reached.
    async fn find_owner(&self, key: &CancelKey, is_encrypted: bool) -> Option<bool> {
        let (arrival, mut changes) = (Instant::now(), self.roll.subscribe());
        let (mut tried, mut place) = (Vec::new(), None);
        loop {
            let (candidate, is_complete) = {
                let roll = changes.borrow_and_update();
                let mut fresh = roll.answers.iter().filter(|(.., heard)| *heard + ROLL_LIFETIME > arrival);
                let candidate = fresh.find(|(tag, peer, _)| *tag == tag_of(key.pid) && !tried.contains(peer));
                (candidate.map(|(_, peer, _)| peer.clone()), !roll.is_calling && roll.called_at >= Some(arrival))
            };
            if let Some(peer) = candidate {
                self.forwards.pass((arrival + FORWARD_TIMEOUT).into_std()).await.ok()?;
                let _connection = self.connections.acquire().await.ok()?;
                if ask(&peer, key, is_encrypted).await.is_some_and(|(is_found, _)| is_found) {
                    return Some(true);
                }
                tried.push(peer);
            } else if is_complete {
                return Some(false);
            } else {
                place = Some(place.or_else(|| self.room.try_acquire().ok())?);
                self.start_roll_call();
                changes.changed().await.ok()?;
            }
        }
    }

    fn start_roll_call(&self) {
        self.roll.send_if_modified(|roll| {
            if !std::mem::replace(&mut roll.is_calling, true) {
                let now = Instant::now();
                let start = roll.called_at.map_or(now, |last| now.max(last + BETWEEN_ROLL_CALLS));
                roll.called_at = Some(start);
                tokio::spawn(call_roll(self.names.clone(), self.roll.clone(), start));
            }
            false
        });
    }
}

/// Each answer is published as it comes, so that a dead peer holds up no cancel for a live one.
async fn call_roll(names: Arc<[Address]>, roll: watch::Sender<Roll>, start: Instant) {
    sleep_until(start).await;
    metrics::counter!("pgsluice_peer_roll_calls_total").increment(1);
    let mut seen = HashSet::new();
    let found = join_all(names.iter().map(Address::spread)).await.into_iter().flatten().flatten();
    let peers: Vec<_> = found.filter(|peer| seen.insert(peer.place.clone())).take(MAX_PEERS).collect();
    iter(peers).for_each_concurrent(MAX_CONNECTIONS, |peer| call(peer, &roll)).await;
    roll.send_modify(|roll| roll.is_calling = false);
}

async fn call(peer: Address, roll: &watch::Sender<Roll>) {
    let answer = ask(&peer, &CancelKey::default(), false).await;
    roll.send_modify(|roll| {
        roll.answers.retain(|(_, known, heard)| *known != peer && heard.elapsed() < ROLL_LIFETIME);
        roll.answers.extend(answer.map(|(_, tag)| (tag, peer, Instant::now())));
    });
}

/// Whether the peer knows the key, and its tag.
async fn ask(peer: &Address, key: &CancelKey, is_encrypted: bool) -> Option<(bool, u16)> {
    let address = if is_encrypted { peer.clone().with_tls(&ServerTlsConfig::default()) } else { peer.clone() };
    let exchange = async {
        let (mut wire, _) = address.connect().await?;
        key.write_peer_request(wire.output.tail());
        wire.flush().await?;
        loop {
            match wire.input[..] {
                [found @ (b'Y' | b'N'), high, low] => return Ok((found == b'Y', u16::from_be_bytes([high, low]))),
                [_, _, _, ..] => return Err(io::Error::other("it is not pgsluice, or is full")),
                _ => wire.fill().await?,
            }
        }
    };
    let answer = timeout(PEER_TIMEOUT, exchange).await.map_err(io::Error::from).flatten();
    answer.inspect_err(|error| tracing::debug!(%peer, %error, "a peer did not answer")).ok()
}
