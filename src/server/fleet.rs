//! This instance's membership of the fleet on one server. `shares` decides; this publishes and reads.
//!
//! The claim is the `application_name` of one connection that no client ever uses. Every user can read it in
//! `pg_stat_activity`, from any database, and it goes when the connection does.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::gauge;
use parking_lot::Mutex;

use super::budget::Budget;
use super::errand::{Connection, Errand, Slot};
use super::link::Link;
use super::place::Purpose;
use super::shares::{Claim, GRACE, Roll, Shares};
use crate::backend::{Failure, Login};

const NAME: &str = "pgsluice fleet";
/// The server ends the membership of an instance that has frozen or been cut off.
const SILENCE_LIMIT: &[u8] = b"15s";
const ROLL: &str = "SET LOCAL search_path = pg_catalog; \
    SELECT count(*), extract(epoch FROM now())::int8, \
    string_agg(application_name, ',') FILTER (WHERE application_name ~ '^pgsluice fleet [0-9a-f/ ]+$') \
    FROM pg_stat_get_activity(NULL) WHERE datid IS NOT NULL AND usesysid IS NOT NULL";
/// Several database entries may be checking one server.
const LEAST_BETWEEN_ROLLS: Duration = Duration::from_millis(100);
const KNOCK_AGAIN: Duration = Duration::from_secs(1);

/// What the process's memberships have in common.
pub struct Crew {
    /// The end of the start-up jitter.
    pub starts_at: Instant,
    /// By server, and as of when.
    sizes: Mutex<HashMap<String, (usize, Instant)>>,
    largest: AtomicUsize,
}

pub struct Fleet {
    pub budget: Arc<Budget>,
    pub address: String,
    pub(super) slot: Slot,
    pub crew: Arc<Crew>,
    id: u64,
    is_on: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// `None` unless `fleet.max_connections` is set.
    shares: Option<Shares>,
    is_enrolled: bool,
    /// The server is not asked before this.
    next_roll: Instant,
}

impl Crew {
    pub fn new(jitter: Duration) -> Arc<Self> {
        let starts_at = Instant::now() + jitter.mul_f64(rand::random());
        Arc::new(Self { starts_at, sizes: Mutex::default(), largest: AtomicUsize::new(1) })
    }

    /// How many instances share the rates that are not any one server's.
    #[inline]
    pub fn size(&self) -> usize {
        self.largest.load(Relaxed)
    }

    fn count(&self, server: &str, size: Option<usize>) {
        let mut sizes = self.sizes.lock();
        sizes.remove(server);
        if let Some(size) = size {
            // A server that can be asked knows better than one that cannot.
            sizes.retain(|_, (_, at)| at.elapsed() < GRACE);
            sizes.insert(server.into(), (size, Instant::now()));
        }
        self.largest.store(sizes.values().map(|(size, _)| *size).max().unwrap_or(1), Relaxed);
    }
}

fn name_of(id: u64, claim: Claim) -> String {
    format!("{NAME} {id:016x} {}/{}", claim.used, claim.claimed)
}

fn read_name(name: &str) -> Option<(u64, Claim)> {
    let (id, claim) = name.strip_prefix(NAME)?.trim_start().split_once(' ')?;
    let (used, claimed) = claim.split_once('/')?;
    let count = |text: &str| text.parse::<u32>().ok().map(|count| count as usize);
    Some((u64::from_str_radix(id, 16).ok()?, Claim { claimed: count(claimed)?, used: count(used)? }))
}

fn read_roll(row: &[String]) -> Option<Roll> {
    let [connections, seconds, names] = row else { return None };
    let mut claims: Vec<_> = names.split(',').filter_map(read_name).collect();
    // An instance that has reconnected may be there twice, and its larger claim stands.
    claims.sort_by_key(|(_, claim)| claim.claimed);
    let mut roll = Roll { connections: connections.parse().ok()?, seconds: seconds.parse().ok()?, ..Roll::default() };
    roll.claims.extend(claims);
    Some(roll)
}

impl Fleet {
    pub fn new(address: String, crew: Arc<Crew>) -> Arc<Self> {
        let state = Mutex::new(State { shares: None, is_enrolled: false, next_roll: Instant::now() });
        let (budget, slot, is_on) = (Budget::new(&address), Slot::default(), AtomicBool::new(false));
        Arc::new(Self { budget, address, slot, crew, id: rand::random(), is_on, state })
    }

    pub fn configure(&self, total: Option<usize>) {
        let mut state = self.state.lock();
        match (&mut state.shares, total) {
            (Some(shares), Some(total)) => shares.total = total,
            (None, None) => {}
            (shares, _) => {
                *shares = total.map(|total| Shares::new(self.id, total));
                self.is_on.store(total.is_some(), Relaxed);
                self.crew.count(&self.address, None);
                self.lapse(&mut state);
            }
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Whether it has a share, or needs none.
    pub fn is_ready(&self) -> bool {
        !self.is_on() || self.state.lock().is_enrolled
    }

    pub fn is_settling(&self) -> bool {
        self.state.lock().shares.as_ref().is_some_and(Shares::is_below_its_part)
    }

    pub fn instances(&self) -> usize {
        self.state.lock().shares.as_ref().map_or(1, Shares::instances)
    }

    pub async fn await_start(&self) {
        if self.is_on() {
            tokio::time::sleep_until(self.crew.starts_at.into()).await;
        }
    }

    /// No connection may be opened until the share has been won again.
    fn lapse(&self, state: &mut State) {
        state.is_enrolled = false;
        state.shares.iter_mut().for_each(Shares::lapse);
        self.budget.set_share(state.shares.as_ref().map(|shares| (shares.share(), Instant::now())));
    }

    /// The member's connection, if it is to this database.
    pub(super) async fn lend<'a>(&'a self, link: &'a Link, database: &str) -> Option<Errand<'a>> {
        if !self.is_on() {
            return None;
        }
        let mut slot = self.slot.lock().await;
        let suits = slot.as_mut().is_some_and(|open| open.login.database == database && open.is_usable());
        suits.then(|| Errand::new(link, slot, true))
    }

    /// Closes the connection of a fleet that the settings no longer ask for.
    pub async fn leave(&self) {
        if let Some(connection) = self.slot.lock().await.take() {
            connection.close(true).await;
        }
    }

    /// Joins if need be, and renews the share. `None` while the fleet has no room for this instance.
    pub(super) async fn attend<'a>(
        &'a self,
        link: &'a Link,
        login: &Arc<Login>,
    ) -> Result<Option<Errand<'a>>, Failure> {
        let mut slot = self.slot.lock().await;
        slot.take_if(|open| !open.is_usable());
        let is_due = Instant::now() >= self.state.lock().next_roll;
        if slot.is_none() {
            self.lapse(&mut self.state.lock());
            if !is_due {
                return Ok(None);
            }
            *slot = Some(self.knock(link, login).await?);
        }
        let mut errand = Errand::new(link, slot, true);
        if is_due {
            // A larger share takes a second roll, which is read after the bid for it is published.
            for _ in 0..2 {
                if !self.call_roll(&mut errand).await? {
                    break;
                }
            }
        }
        if !self.is_ready() {
            errand.close().await;
            return Ok(None);
        }
        Ok(Some(errand))
    }

    fn name(&self) -> Option<String> {
        Some(name_of(self.id, self.state.lock().shares.as_ref()?.claim(self.budget.used())))
    }

    async fn knock(&self, link: &Link, login: &Arc<Login>) -> Result<Connection, Failure> {
        link.host.pace_connect(0).await;
        let place = link.place(Purpose::Service, self.budget.take());
        let name = self.name().unwrap_or_default();
        let parameters = [("application_name", name.as_bytes()), ("idle_session_timeout", SILENCE_LIMIT)];
        Connection::open(link, place, login, &parameters).await
    }

    /// Returns whether it has a larger share to bid for.
    async fn call_roll(&self, errand: &mut Errand<'_>) -> Result<bool, Failure> {
        let (Some(name), asked) = (self.name(), Instant::now()) else { return Ok(false) };
        let outcome = errand.run(&format!("SET application_name = '{name}'; {ROLL}")).await?.succeeded()?;
        let roll = read_roll(&outcome.rows.concat()).ok_or(crate::protocol::frame::Malformed)?;
        let (state, server, now) = (&mut *self.state.lock(), &self.address, Instant::now());
        let Some(shares) = &mut state.shares else { return Ok(false) };
        let before = shares.instances();
        state.is_enrolled = shares.heard(&roll, self.budget.used(), now);
        let (instances, share, total) = (shares.instances(), shares.share(), shares.total);
        if state.is_enrolled {
            self.budget.set_share(Some((share, asked + GRACE)));
            state.next_roll = now + LEAST_BETWEEN_ROLLS;
        } else {
            tracing::warn!(%server, instances, total, "fleet.max_connections has no room for this instance");
            state.next_roll = now + KNOCK_AGAIN.mul_f64(1.0 + rand::random::<f64>());
        }
        if instances != before {
            tracing::info!(%server, instances, total, "the fleet has changed");
        }
        self.crew.count(server, Some(instances));
        let figures =
            [("pgsluice_fleet_instances", instances), ("pgsluice_fleet_share", share), ("pgsluice_fleet_total", total)];
        figures.into_iter().for_each(|(name, value)| gauge!(name, "server" => server.clone()).set(value as f64));
        Ok(shares.is_bidding())
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.crew.count(&self.address, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roll_keeps_each_instances_largest_claim_and_ignores_other_names() {
        let (small, large) = (Claim { claimed: 2, used: 1 }, Claim { claimed: 9, used: 3 });
        let names = [name_of(7, large), name_of(7, small), format!("{NAME} 1 1/99999999999"), format!("{NAME} 2")];
        let roll = read_roll(&["5".into(), "60".into(), names.join(",")]).unwrap();
        assert_eq!(Vec::from_iter(roll.claims), [(7, large)]);
    }
}
