//! Decides which of a database's hosts get work, from what each last said of itself. Time is an argument.
//!
//! The primary is the one host that claims to be it on the highest timeline seen. That depends on nothing but the
//! servers, so every instance comes to the same answer, however long it has been running.

use std::time::{Duration, Instant};

use super::lag::{Lag, Progress};
use crate::config::Target;

/// The first claimant waits this long for the hosts that have yet to be heard from, since one may outrank it.
const FIRST_ROUND: Duration = Duration::from_millis(500);
/// A rival that stops answering is still one for this long, so that one lost probe does not settle a dispute.
const RIVAL_MEMORY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// With the position to which it has written its log.
    Primary(u64),
    Standby(Progress),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    pub role: Role,
    /// Timelines compare only within one system. Both are 0 if the server does not tell.
    pub system: i64,
    pub timeline: u32,
    /// When it started, which tells two names for one server from two servers.
    pub started: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Wanted,
    /// It answers, and may finish what it has.
    Spare,
    Unheard,
    /// It takes writes, or did when last heard, and must get no more.
    Deposed,
}

#[derive(Default)]
struct Seen {
    /// Kept while it is away: its timeline still rules out an older primary.
    report: Option<Report>,
    is_live: bool,
    lost_at: Option<Instant>,
    meter: Lag,
    lag: Option<Duration>,
    is_lagging: bool,
    /// On an older timeline it has replayed more than the primary has written, so it follows a deposed one.
    has_diverged: bool,
}

pub struct Choice {
    target: Target,
    max_lag: Option<Duration>,
    hosts: Vec<Seen>,
    first_answer: Option<Instant>,
}

impl Choice {
    pub fn new(hosts: usize, target: Target, max_lag: Option<Duration>) -> Self {
        Self { target, max_lag, hosts: (0..hosts).map(|_| Seen::default()).collect(), first_answer: None }
    }

    pub fn heard(&mut self, host: usize, report: Report, now: Instant) {
        self.first_answer.get_or_insert(now);
        let seen = &mut self.hosts[host];
        let before = seen.report.replace(report);
        (seen.is_live, seen.lost_at) = (true, None);
        match report.role {
            Role::Standby(progress) => {
                let is_streaming = progress.is_streaming && !seen.has_diverged;
                let lag = seen.meter.measure(Progress { is_streaming, ..progress }, now);
                // It comes back only well within the limit, so that one near it does not flap.
                seen.is_lagging = self.max_lag.is_some_and(|most| lag > if seen.is_lagging { most / 2 } else { most });
                seen.lag = Some(lag);
            }
            Role::Primary(position) => {
                (seen.meter, seen.lag, seen.is_lagging) = Default::default();
                if self.claimants(now) == [host] {
                    let is_new = before.is_none_or(|before| !before.is_primary() || before.timeline != report.timeline);
                    for seen in &mut self.hosts {
                        if is_new && before.is_some() {
                            seen.meter.forget_marks();
                        }
                        if seen.report.is_none_or(|other| other.system == report.system && !other.is_primary()) {
                            seen.meter.written(position, now);
                            seen.has_diverged = seen.report.is_some_and(|other| {
                                let is_ahead = matches!(other.role, Role::Standby(at) if at.replayed > position);
                                is_ahead && other.timeline < report.timeline
                            });
                        }
                    }
                }
            }
        }
    }

    /// Only a new report brings it back: it may return in another role.
    pub fn lost(&mut self, host: usize, now: Instant) {
        self.hosts[host].is_live = false;
        self.hosts[host].lost_at.get_or_insert(now);
    }

    /// What is known of each host is out of date, but for its timeline.
    pub fn start_afresh(&mut self) {
        self.first_answer = None;
        for seen in &mut self.hosts {
            *seen = Seen { report: seen.report, ..Seen::default() };
        }
    }

    /// Its last report, unless it has stopped answering, and its lag.
    pub fn view(&self, host: usize) -> (Option<Report>, Option<Duration>) {
        let seen = &self.hosts[host];
        (seen.report.filter(|_| seen.is_live), seen.lag.filter(|_| seen.is_live))
    }

    /// Every host has answered or failed, or has had its time.
    pub fn is_informed(&self, now: Instant) -> bool {
        // One that failed long before the first answered may be back too.
        let is_current = |lost_at: Instant| self.first_answer.is_none_or(|first| lost_at + FIRST_ROUND >= first);
        self.hosts.iter().all(|seen| seen.is_live || seen.lost_at.is_some_and(is_current))
            || self.first_answer.is_some_and(|first| now >= first + FIRST_ROUND)
    }

    fn is_outranked(&self, report: &Report) -> bool {
        let mut others = self.hosts.iter().filter_map(|seen| seen.report);
        others.any(|other| other.system == report.system && other.timeline > report.timeline)
    }

    /// The hosts with an equal claim to be the primary, one for each server.
    pub fn claimants(&self, now: Instant) -> Vec<usize> {
        let mut claimants: Vec<(usize, Report)> = Vec::new();
        let live_first = [true, false]
            .into_iter()
            .flat_map(|is_live| self.hosts.iter().enumerate().filter(move |(_, seen)| seen.is_live == is_live));
        for (host, seen) in live_first {
            let is_recent = seen.is_live || seen.lost_at.is_some_and(|at| now < at + RIVAL_MEMORY);
            if let Some(report) = seen.report.filter(|report| is_recent && report.is_primary())
                && !self.is_outranked(&report)
                && !claimants.iter().any(|(_, known)| known.is_same_server(&report))
            {
                claimants.push((host, report));
            }
        }
        claimants.into_iter().map(|(host, _)| host).collect()
    }

    pub fn primary(&self, now: Instant) -> Option<usize> {
        match self.claimants(now)[..] {
            [host] if self.hosts[host].is_live && self.is_informed(now) => Some(host),
            _ => None,
        }
    }

    /// `is_tripped` says whether a host's breaker is open.
    pub fn standings(&self, is_tripped: impl Fn(usize) -> bool, now: Instant) -> Vec<Standing> {
        let (primary, is_disputed) = (self.primary(now), self.claimants(now).len() > 1);
        let wanted = self.wanted(primary, is_tripped, now);
        let reigning = primary.and_then(|host| self.hosts[host].report);
        let is_deposed = |report: &Report| {
            let has_successor = reigning.is_some_and(|reigning| !reigning.is_same_server(report));
            report.is_primary() && (is_disputed || has_successor || self.is_outranked(report))
        };
        let standing = |(host, seen): (usize, &Seen)| match seen.report {
            _ if wanted.contains(&host) => Standing::Wanted,
            Some(report) if is_deposed(&report) => Standing::Deposed,
            _ if seen.is_live => Standing::Spare,
            _ => Standing::Unheard,
        };
        self.hosts.iter().enumerate().map(standing).collect()
    }

    fn wanted(&self, primary: Option<usize>, is_tripped: impl Fn(usize) -> bool, now: Instant) -> Vec<usize> {
        let is_fit = |seen: &Seen| seen.is_live && seen.lag.is_some() && !seen.is_lagging;
        let standbys: Vec<_> = (0..self.hosts.len()).filter(|host| is_fit(&self.hosts[*host])).collect();
        let primary = Vec::from_iter(primary);
        let tiers = match self.target {
            _ if !self.is_informed(now) => Vec::new(),
            Target::Primary => vec![primary],
            Target::Standby => vec![standbys],
            Target::PreferStandby => vec![standbys, primary],
            Target::Any => vec![[standbys, primary].concat()],
        };
        let untripped = tiers.iter().map(|tier| tier.iter().copied().filter(|host| !is_tripped(*host)).collect());
        // If all are tripped they stay wanted, so that clients are refused by the breaker rather than held.
        untripped.chain(tiers.iter().cloned()).find(|tier: &Vec<_>| !tier.is_empty()).unwrap_or_default()
    }
}

impl Report {
    pub fn is_primary(&self) -> bool {
        matches!(self.role, Role::Primary(_))
    }

    fn is_same_server(&self, other: &Self) -> bool {
        (self.system, self.timeline, self.started) == (other.system, other.timeline, other.started)
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::*;
    use super::*;

    struct Scene(Choice, Instant);

    impl Scene {
        fn new(hosts: usize, target: Target) -> Self {
            Self(Choice::new(hosts, target, Some(Duration::from_secs(10))), Instant::now())
        }

        fn says(&mut self, host: usize, role: Role, timeline: u32) -> &mut Self {
            self.0.heard(host, Report { role, system: 1, timeline, started: host as i64 }, self.1);
            self
        }

        fn primary(&mut self, host: usize, timeline: u32) -> &mut Self {
            self.says(host, Role::Primary(100), timeline)
        }

        fn standby(&mut self, host: usize, replayed: u64) -> &mut Self {
            let progress = Progress { received: replayed, replayed, is_streaming: true, replay_age: None };
            self.says(host, Role::Standby(progress), 1)
        }

        fn loses(&mut self, host: usize) -> &mut Self {
            self.0.lost(host, self.1);
            self
        }

        fn after(&mut self, millis: u64) -> Vec<Standing> {
            self.1 += Duration::from_millis(millis);
            self.0.standings(|_| false, self.1)
        }
    }

    #[test]
    fn a_promotion_is_followed_at_once_and_the_old_primary_never_returns() {
        let mut scene = Scene::new(2, Target::Primary);
        assert_eq!(scene.primary(0, 1).standby(1, 100).after(0), [Wanted, Spare]);
        assert_eq!(scene.loses(0).after(0), [Unheard, Spare]);
        assert_eq!(scene.primary(1, 2).after(0), [Deposed, Wanted]);
        assert_eq!(scene.primary(0, 1).after(0), [Deposed, Wanted]);
        assert_eq!(scene.loses(1).after(3_600_000), [Deposed, Unheard]);
    }

    #[test]
    fn a_standby_that_follows_the_deposed_primary_is_dropped_and_one_that_follows_the_new_is_not() {
        let mut scene = Scene::new(3, Target::Standby);
        for replayed in 500..520 {
            scene.standby(1, 100).standby(2, replayed).primary(0, 2).after(1000);
        }
        assert_eq!(scene.after(0), [Spare, Wanted, Spare]);
    }

    #[test]
    fn a_new_instance_waits_briefly_for_a_host_that_could_outrank_the_first_to_answer() {
        let mut scene = Scene::new(2, Target::Primary);
        assert_eq!(scene.primary(0, 1).after(499), [Spare, Unheard]);
        assert_eq!(scene.primary(1, 2).after(0), [Deposed, Wanted]);
        assert_eq!(Scene::new(2, Target::Primary).primary(1, 1).after(500), [Unheard, Wanted]);
        assert_eq!(Scene::new(2, Target::Primary).loses(0).primary(1, 1).after(0), [Unheard, Wanted]);
    }

    #[test]
    fn hosts_that_were_all_down_at_the_start_get_the_same_wait() {
        let mut scene = Scene::new(2, Target::Primary);
        scene.loses(0).loses(1).after(5000);
        assert_eq!([scene.primary(0, 1).after(499), scene.after(1)], [[Spare, Unheard], [Wanted, Unheard]]);
    }

    #[test]
    fn a_standby_on_a_later_timeline_shows_that_a_claimant_is_out_of_date() {
        let mut scene = Scene::new(3, Target::Primary);
        scene.primary(0, 1).loses(1).says(2, Role::Standby(Progress::default()), 2);
        assert_eq!(scene.after(0), [Deposed, Unheard, Spare]);
    }

    #[test]
    fn equal_claimants_get_nothing_until_one_has_been_gone_for_a_while() {
        let mut scene = Scene::new(2, Target::Primary);
        assert_eq!(scene.primary(0, 2).primary(1, 2).after(0), [Deposed, Deposed]);
        assert_eq!(scene.loses(0).after(1999), [Deposed, Deposed]);
        assert_eq!(scene.after(1), [Deposed, Wanted]);
    }

    #[test]
    fn unrelated_servers_are_rivals_but_two_names_for_one_server_are_not() {
        let report = Report { role: Role::Primary(100), system: 2, timeline: 9, started: 0 };
        let mut scene = Scene::new(2, Target::Primary);
        scene.primary(0, 1).0.heard(1, report, Instant::now());
        assert_eq!(scene.after(0), [Deposed, Deposed]);
        scene.0.heard(0, report, scene.1);
        assert_eq!(scene.after(0), [Wanted, Spare]);
        assert_eq!(scene.loses(0).after(0), [Unheard, Wanted]);
    }

    #[test]
    fn a_lagging_standby_is_left_out_until_it_has_caught_up() {
        let mut scene = Scene::new(3, Target::PreferStandby);
        assert_eq!(scene.primary(0, 1).standby(1, 100).standby(2, 99).after(10_001), [Spare, Wanted, Wanted]);
        assert_eq!(scene.standby(1, 100).standby(2, 99).after(0), [Spare, Wanted, Spare]);
        assert_eq!(scene.loses(1).after(0), [Wanted, Unheard, Spare]);
        assert_eq!(scene.standby(2, 100).after(0), [Spare, Unheard, Wanted]);
    }

    #[test]
    fn a_standby_whose_breaker_is_open_is_left_out_unless_all_are() {
        let mut scene = Scene::new(3, Target::Standby);
        scene.primary(0, 1).standby(1, 100).standby(2, 100);
        assert_eq!(scene.0.standings(|host| host == 1, scene.1), [Spare, Spare, Wanted]);
        assert_eq!(scene.0.standings(|_| true, scene.1), [Spare, Wanted, Wanted]);
    }
}
