//! Carries out the choice of hosts: gives work to some, ends the connections to others, and holds clients while
//! there is none.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, counter, gauge};
use parking_lot::Mutex;

use super::choice::{Choice, Report, Standing};
use super::link::Link;
use super::registry::ServerConfig;
use crate::admission::{RAMP, Trouble};
use crate::config::Target;

/// A standby that comes back is given one more backend this often.
const REBALANCE_EVERY: Duration = Duration::from_millis(250);

pub struct Steering {
    target: Target,
    failover_wait: Duration,
    state: Mutex<State>,
    /// There is a host, and no ramp. Spares the hot path the lock.
    is_steady: AtomicBool,
    failovers: Counter,
    labels: [(&'static str, String); 2],
    primaries: Gauge,
}

struct State {
    choice: Choice,
    standings: Vec<Standing>,
    /// The last there was, and its timeline.
    primary: Option<(usize, u32)>,
    is_disputed: bool,
    has_asked: bool,
    lacking_since: Option<Instant>,
    ramp_from: Option<Instant>,
    rebalanced: Instant,
}

impl Steering {
    pub fn new(config: &ServerConfig, name: &str) -> Self {
        let labels = [("hosts", name.to_string()), ("target", config.target.to_string())];
        Self {
            target: config.target,
            failover_wait: config.failover_wait,
            state: Mutex::new(State {
                choice: Choice::new(config.hosts.len(), config.target, config.max_lag),
                standings: vec![Standing::Unheard; config.hosts.len()],
                primary: None,
                is_disputed: false,
                has_asked: false,
                lacking_since: None,
                ramp_from: None,
                rebalanced: Instant::now(),
            }),
            is_steady: AtomicBool::new(false),
            failovers: counter!("pgsluice_failovers_total", &labels),
            primaries: gauge!("pgsluice_primaries", &labels),
            labels,
        }
    }

    /// How much of each pool may be in use: nothing while clients are held.
    #[inline]
    pub fn share(&self, links: &[Link], now: Instant) -> Result<f64, Trouble> {
        let ramp = if self.is_steady.load(Relaxed) { 1.0 } else { self.unsteady_share(now)? };
        let shares = links.iter().filter(|link| link.is_wanted()).map(|link| link.host.health.share(now));
        let best = shares.reduce(|a, b| if b.unwrap_or(-1.0) > a.unwrap_or(-1.0) { b } else { a });
        Ok(best.unwrap_or(Ok(0.0))?.min(ramp))
    }

    fn unsteady_share(&self, now: Instant) -> Result<f64, Trouble> {
        let state = self.state.lock();
        if state.lacking_since.is_some_and(|since| now >= since + self.failover_wait) && state.choice.is_informed(now) {
            return Err(if state.is_disputed { Trouble::TwoPrimaries } else { Trouble::NoHost });
        }
        Ok(state.ramp_from.map_or(1.0, |from| now.saturating_duration_since(from).div_duration_f64(RAMP)))
    }

    pub fn is_informed(&self) -> bool {
        self.state.lock().choice.is_informed(Instant::now())
    }

    pub fn view(&self, host: usize) -> (Option<Report>, Option<Duration>) {
        self.state.lock().choice.view(host)
    }

    /// `None` if the host could not be asked. That says nothing of one that still answers, such as a full one.
    pub fn heard(&self, links: &[Link], host: usize, report: Option<Report>) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.has_asked = true;
        match report {
            Some(report) => state.choice.heard(host, report, now),
            None if state.choice.view(host).0.is_none() => state.choice.lost(host, now),
            None => {}
        }
        self.steer(state, links, now);
        let ((report, lag), labels) = (state.choice.view(host), [("server", links[host].host.name.clone())]);
        gauge!("pgsluice_server_primary", &labels).set(u8::from(report.is_some_and(|report| report.is_primary())));
        if let Some(report) = report {
            gauge!("pgsluice_server_timeline", &labels).set(report.timeline);
            gauge!("pgsluice_server_lag_seconds", &labels).set(lag.unwrap_or_default());
        }
    }

    /// Sends the host nothing more until it has been asked again.
    pub fn doubt(&self, links: &[Link], host: usize) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.choice.lost(host, now);
        self.steer(state, links, now);
    }

    pub fn start_afresh(&self, links: &[Link]) {
        let state = &mut *self.state.lock();
        state.choice.start_afresh();
        state.lacking_since = None;
        self.steer(state, links, Instant::now());
    }

    pub fn tick(&self, links: &[Link], now: Instant) {
        let state = &mut *self.state.lock();
        self.steer(state, links, now);
        if now >= state.rebalanced + REBALANCE_EVERY {
            state.rebalanced = now;
            rebalance(links);
        }
    }

    fn steer(&self, state: &mut State, links: &[Link], now: Instant) {
        for (host, _) in links.iter().enumerate().filter(|(_, link)| link.host.health.is_absent()) {
            state.choice.lost(host, now);
        }
        self.follow_primary(state, links, now);
        let standings = state.choice.standings(|host| links[host].host.health.is_tripped(), now);
        let in_use = standings.iter().filter(|standing| **standing == Standing::Wanted).count();
        state.lacking_since = (in_use == 0 && state.has_asked).then(|| state.lacking_since.unwrap_or(now));
        state.ramp_from.take_if(|from| now >= *from + RAMP);
        self.is_steady.store(in_use > 0 && state.ramp_from.is_none(), Relaxed);
        // Hosts that nobody has needed yet are no cause for an alert.
        if state.has_asked {
            gauge!("pgsluice_hosts_in_use", &self.labels).set(in_use as f64);
        }
        // The old primary is cut off before the new one gets anything.
        for is_wanted in [false, true] {
            for ((link, before), standing) in links.iter().zip(&state.standings).zip(&standings) {
                if standing != before && (*standing == Standing::Wanted) == is_wanted {
                    self.apply(link, *standing);
                }
            }
        }
        state.standings = standings;
    }

    fn follow_primary(&self, state: &mut State, links: &[Link], now: Instant) {
        let claimants = state.choice.claimants(now);
        self.primaries.set(claimants.len() as f64);
        if !std::mem::replace(&mut state.is_disputed, claimants.len() > 1) && state.is_disputed {
            let hosts: Vec<_> = claimants.iter().map(|host| &links[*host].host.name).collect();
            tracing::error!(?hosts, "several hosts have an equal claim to be the primary, so none gets writes");
        }
        let Some(host) = state.choice.primary(now) else { return };
        let timeline = state.choice.view(host).0.map_or(0, |report| report.timeline);
        if state.primary.replace((host, timeline)).is_some_and(|before| before != (host, timeline)) {
            tracing::warn!(server = %links[host].host.name, timeline, "there is a new primary");
            self.failovers.increment(1);
            links[host].note_change();
            state.ramp_from = (self.target != Target::Standby).then_some(now);
        }
    }

    fn apply(&self, link: &Link, standing: Standing) {
        let server = &link.host.name;
        let was_wanted = link.is_wanted();
        // The clients of a primary that is unheard are held, and its backends will do if it comes back.
        let is_awaited = standing == Standing::Unheard && self.target == Target::Primary;
        let is_given_up = standing != Standing::Wanted && !is_awaited;
        link.set_use(standing == Standing::Wanted, is_given_up);
        if was_wanted || standing == Standing::Wanted {
            tracing::info!(%server, target = %self.target, is_used = !was_wanted, "the hosts in use have changed");
        }
        match standing {
            Standing::Deposed => {
                let cut = link.tethers.cut("its host is no longer the primary");
                if self.target != Target::Standby {
                    tracing::warn!(%server, cut, "a host that has been the primary is outranked or disputed");
                }
            }
            _ if is_given_up => link.tethers.retire("its host is no longer in use"),
            _ => {}
        }
    }
}

/// Moves a backend from the host that has most to one that has room and far fewer.
fn rebalance(links: &[Link]) {
    let wanted = links.iter().filter(|link| link.is_wanted());
    let open = wanted.clone().filter(|link| link.budget().has_room() && !link.host.health.has_just_failed_a_connect());
    if let Some(fullest) = wanted.max_by_key(|link| link.tethers.backends())
        && open.map(|link| link.tethers.backends()).min().is_some_and(|least| least + 1 < fullest.tethers.backends())
    {
        fullest.tethers.retire_one("another host has fewer backends");
    }
}
