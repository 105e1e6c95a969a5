//! A database entry's server: one host or several, their health and budgets, and the service connections.
//!
//! With one host and `target: any`, all work goes there and nothing is asked of it but its health. Otherwise the
//! hosts are asked what they are, `choice` picks among them, and `steering` carries that out. In a fleet, `shares`
//! decides each host's budget and `fleet` carries that out.

mod budget;
mod calls;
mod checkers;
mod choice;
mod errand;
mod fleet;
mod health;
mod host;
mod lag;
mod link;
mod monitor;
mod place;
mod questions;
mod registry;
mod service;
mod shares;
mod status;
mod steering;
mod turn;
mod usage;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use calls::Meter;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use host::Host;
use link::Link;
pub use place::Place;
use place::Purpose;
pub use registry::{ServerConfig, Servers};
pub use service::{Identity, Service};
pub use status::HostStatus;
use steering::Steering;
pub use turn::Turn;

use crate::admission::Trouble;
use crate::backend::{Backend, Failure, Login};
use crate::config::Target;

/// How long a service connection waits for a host to be chosen, or for a share of it, after the start-up jitter.
const HOST_WAIT: Duration = Duration::from_secs(2);

pub struct Server {
    pub config: ServerConfig,
    /// Its hosts' addresses.
    pub name: String,
    links: Vec<Link>,
    steering: Option<Steering>,
    /// Work has arrived since the monitor last looked.
    is_busy: AtomicBool,
}

impl Server {
    fn start(config: ServerConfig, hosts: Vec<Arc<Host>>) -> Arc<Self> {
        let name = hosts.iter().map(|host| &*host.name).collect::<Vec<_>>().join(",");
        let steering = (hosts.len() > 1 || config.target != Target::Any).then(|| Steering::new(&config, &name));
        let links = hosts.into_iter().enumerate().map(|(index, host)| Link::new(index, host, steering.is_none()));
        let server = Arc::new(Self { links: links.collect(), config, name, steering, is_busy: false.into() });
        monitor::start(&server);
        server
    }

    fn wanted(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| link.is_wanted())
    }

    /// The host for service connections and LISTEN: the primary, if it is in use.
    fn lead(&self) -> Option<usize> {
        (0..self.links.len())
            .filter(|host| self.links[*host].is_wanted())
            .min_by_key(|host| self.links[*host].is_standby())
    }

    fn ready_host(&self) -> Option<usize> {
        self.lead().filter(|host| self.links[*host].host.fleet.is_ready())
    }

    fn is_always_asked(&self, link: &Link) -> bool {
        self.steering.is_some() || link.host.fleet.is_on()
    }

    async fn await_host(&self, login: &Arc<Login>) -> Result<usize, Failure> {
        let mut deadline = None;
        loop {
            if let Some(host) = self.ready_host() {
                return Ok(host);
            }
            if self.steering.as_ref().is_none_or(Steering::is_informed)
                && let Some(refusal) = self.links.iter().find_map(|link| link.checkers.refusal_of(login))
            {
                return Err(refusal.into());
            }
            self.links[0].host.fleet.await_start().await;
            if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + HOST_WAIT) {
                return Err(io::Error::other(format!("none of {} can be used", self.name)).into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// How much of each pool may be in use, or why none may. It is nothing while clients are held for a host.
    #[inline]
    pub fn share(&self, now: Instant) -> Result<f64, Trouble> {
        match &self.steering {
            None => self.links[0].host.health.share(now),
            Some(steering) => steering.share(&self.links, now),
        }
    }

    /// Whether there is no host for work to go to.
    #[inline]
    pub fn lacks_host(&self) -> bool {
        self.wanted().next().is_none()
    }

    /// A login that finds no host is held as requests are. The refusal that names the cause comes before this.
    pub fn login_deadline(&self, usual: Instant) -> Instant {
        let held_until = Instant::now() + self.config.failover_wait + HOST_WAIT * 2;
        if self.lacks_host() { usual.max(held_until) } else { usual }
    }

    /// False while the server is down, silent, or behind an open breaker.
    pub fn is_available(&self) -> bool {
        self.wanted().any(|link| link.host.health.is_available())
    }

    /// False while the server is down or silent.
    pub fn is_answering(&self) -> bool {
        self.wanted().any(|link| link.host.health.is_answering())
    }

    /// What the server said before this may be untrue: it has been promoted, restarted or replaced since.
    pub fn changed_at(&self) -> Instant {
        let changes = self.links.iter().filter(|link| link.is_wanted() || self.is_balanced()).map(Link::changed_at);
        changes.max().unwrap_or_else(|| self.links[0].changed_at())
    }

    /// Keeps health checks going.
    #[inline]
    pub fn note_work(&self) {
        if !self.is_busy.load(Relaxed) {
            self.is_busy.store(true, Relaxed);
        }
    }

    pub fn meter(&self, backend: &Backend, place: &Place) -> Arc<Meter> {
        self.links[place.host].host.calls.meter(backend.canceller.key.pid, self.is_balanced())
    }

    /// Whether several hosts may be in use at once, so that `Meter::load` is worth comparing.
    #[inline]
    pub fn is_balanced(&self) -> bool {
        self.links.len() > 1 && self.config.target != Target::Primary
    }

    pub fn is_pooler(&self) -> bool {
        self.links.iter().any(|link| link.host.is_pooler())
    }

    /// How many instances share the rates of transactions.
    #[inline]
    pub fn instances(&self) -> usize {
        self.links[0].host.fleet.crew.size()
    }

    pub fn shares_a_host_with(&self, other: &Self) -> bool {
        self.links.iter().any(|link| other.links.iter().any(|theirs| Arc::ptr_eq(link.budget(), theirs.budget())))
    }

    /// Whether the backends of another server can be in this one's way.
    pub fn competes_with(&self, other: &Self) -> bool {
        self.wanted().any(|link| other.wanted().any(|theirs| Arc::ptr_eq(link.budget(), theirs.budget())))
    }

    /// Whether idle backends should be looked over now, since a fleet needs some of their seats.
    pub fn is_pressed(&self) -> bool {
        self.links.iter().any(|link| link.budget().is_pressed())
    }

    /// How many backends of this login were cut off, and may still be running on the hosts in use.
    pub fn ghosts_of(&self, login: &Login) -> usize {
        self.wanted().map(|link| link.tethers.ghosts_of(login)).sum()
    }

    /// Whether another backend could be opened, now or once a fleet's newcomers have settled.
    pub fn may_grow(&self) -> bool {
        self.wanted().any(|link| link.budget().has_room() || link.host.fleet.is_settling())
    }

    /// A place for a pool's backend, on the least loaded host that has room.
    pub fn try_place(&self) -> Option<Place> {
        let mut links: Vec<_> = self.wanted().collect();
        links.sort_by_cached_key(|link| {
            (link.host.health.has_just_failed_a_connect(), link.host.calls.load() + link.tethers.places())
        });
        links.into_iter().find_map(|link| Some(link.place(Purpose::Backend, link.budget().try_take()?)))
    }

    /// Takes over the place of a backend that has closed, if it is on a host in use.
    pub fn inherit(&self, place: Place) -> Option<Place> {
        let seat = place.into_seat().filter(|seat| !seat.is_void())?;
        Some(self.wanted().find(|link| Arc::ptr_eq(link.budget(), &seat.budget))?.place(Purpose::Backend, seat))
    }

    /// Waits before a service connection is tried again, after so many have failed in a row.
    pub async fn pace_connect(&self, failures: u32) {
        self.links[self.lead().unwrap_or(0)].host.pace_connect(failures).await;
    }

    /// Waits until a connect may be tried in this place. Failures on another host do not count against it.
    pub async fn pace(&self, place: &Place, failures: u32) {
        let link = &self.links[place.host];
        let failures =
            if self.steering.is_none() || link.host.health.has_just_failed_a_connect() { failures } else { 0 };
        _ = link.while_wanted(link.host.pace_connect(failures).map(Ok)).await;
    }

    /// Connects now; `pace` comes first.
    pub async fn connect(
        &self,
        place: &mut Place,
        login: &Arc<Login>,
        parameters: &[(&str, &[u8])],
    ) -> Result<Backend, Failure> {
        let (host, link) = (place.host, &self.links[place.host]);
        let backend = link.while_wanted(link.connect(place, login, parameters)).await?;
        if let Some(steering) = self.steering.as_ref().filter(|_| self.config.target == Target::Primary)
            && link::is_in_hot_standby(&backend)
        {
            steering.doubt(&self.links, host);
            return Err(io::Error::other(format!("{} has become a standby", link.host.address)).into());
        }
        Ok(backend)
    }

    /// Puts a client's password to the server, unpaced and unknown to the breaker. Until a host has been chosen,
    /// whichever answers first decides.
    pub async fn try_login(&self, login: &Login) -> Result<(), Failure> {
        let lead = self.lead();
        let links = self.links.iter().enumerate().filter(|(host, _)| lead.is_none_or(|lead| lead == *host));
        let mut tries = FuturesUnordered::from_iter(links.map(|(_, link)| async move {
            let _place = link.reserve(Purpose::Service).await?;
            Backend::connect(&link.host.address, login, &[]).await?.close(true).await;
            Ok(())
        }));
        loop {
            match tries.next().await.unwrap_or_else(|| Err(io::Error::other("there is no host").into())) {
                Err::<_, Failure>(failure) if failure.refusal().is_none() && !tries.is_empty() => {}
                decided => return decided,
            }
        }
    }
}
