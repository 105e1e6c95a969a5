//! The circuit breaker of one server.
//!
//! It hears from two sources: health checks, and samples of how clients' statements are doing. Trouble from either
//! that lasts `trip_after` opens it. A good health check half-opens it, and traffic then ramps back up.

use std::time::{Duration, Instant};

pub const RAMP: Duration = Duration::from_secs(2);
/// Trouble during the ramp reopens the breaker this much sooner.
const RELAPSE_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Down,
    Silent,
    Slow,
    /// An operator has opened it.
    Forced,
    /// For longer than `failover_wait`, no host has been of the kind wanted, or two have claimed to be the primary.
    NoHost,
    TwoPrimaries,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    Closed,
    Open(Trouble),
    HalfOpen,
}

#[derive(Debug)]
pub struct Breaker {
    /// `None` if it is disabled.
    trip_after: Option<Duration>,
    state: BreakerState,
    entered: Instant,
    unhealthy: Option<(Trouble, Instant)>,
    slow_since: Option<Instant>,
    /// Statements that began before this are no evidence: they would reopen the breaker that they opened.
    evidence_from: Instant,
    /// Whether an operator holds it open or closed.
    forced_open: Option<bool>,
}

impl Breaker {
    pub fn new(trip_after: Option<Duration>, now: Instant) -> Self {
        Self {
            trip_after,
            state: BreakerState::Closed,
            entered: now,
            unhealthy: None,
            slow_since: None,
            evidence_from: now,
            forced_open: None,
        }
    }

    pub fn state(&self) -> BreakerState {
        self.state
    }

    pub fn is_healthy(&self) -> bool {
        self.unhealthy.is_none()
    }

    pub fn evidence_from(&self) -> Instant {
        self.evidence_from
    }

    pub fn forced_open(&self) -> Option<bool> {
        self.forced_open
    }

    /// Holds it open or closed. When it is let go from open, traffic ramps up.
    pub fn force(&mut self, is_open: Option<bool>, now: Instant) {
        match (std::mem::replace(&mut self.forced_open, is_open), is_open) {
            (_, Some(true)) => self.enter(BreakerState::Open(Trouble::Forced), now),
            (_, Some(false)) => self.enter(BreakerState::Closed, now),
            (Some(true), None) => self.half_open(now),
            (_, None) => {}
        }
    }

    /// Forgets all trouble, but not what an operator has asked for.
    pub fn start_afresh(&mut self, now: Instant) {
        let forced_open = self.forced_open;
        *self = Self::new(self.trip_after, now);
        self.force(forced_open, now);
    }

    /// The server has been down or silent since `since`.
    pub fn check_failed(&mut self, trouble: Trouble, since: Instant) {
        self.unhealthy = Some((trouble, self.unhealthy.map_or(since, |(_, earlier)| earlier.min(since))));
    }

    pub fn check_passed(&mut self, now: Instant) {
        self.unhealthy = None;
        let (BreakerState::Open(trouble), Some(trip_after)) = (self.state, self.trip_after) else { return };
        // A slow server passes checks, so it is given a rest, and time to finish what it is running.
        let rest = if self.slow_since.is_some() { trip_after } else { trip_after.min(RELAPSE_AFTER) };
        if trouble != Trouble::Forced && (trouble != Trouble::Slow || now >= self.entered + rest) {
            self.half_open(now);
        }
    }

    fn half_open(&mut self, now: Instant) {
        (self.slow_since, self.evidence_from) = (None, now);
        self.enter(if self.trip_after.is_some() { BreakerState::HalfOpen } else { BreakerState::Closed }, now);
    }

    pub fn sample(&mut self, is_slow: bool, now: Instant) {
        self.slow_since = is_slow.then(|| self.slow_since.unwrap_or(now));
    }

    pub fn tick(&mut self, now: Instant) {
        let (Some(trip_after), None) = (self.trip_after, self.forced_open) else { return };
        let patience = match self.state {
            BreakerState::Open(_) => return,
            BreakerState::Closed => trip_after,
            BreakerState::HalfOpen => trip_after.min(RELAPSE_AFTER),
        };
        let troubles = [self.unhealthy, self.slow_since.map(|since| (Trouble::Slow, since))];
        if let Some((trouble, _)) = troubles.into_iter().flatten().find(|(_, since)| now >= *since + patience) {
            self.enter(BreakerState::Open(trouble), now);
        } else if self.state == BreakerState::HalfOpen && troubles == [None, None] && now >= self.entered + RAMP {
            self.enter(BreakerState::Closed, now);
        }
    }

    /// How much of each pool may be in use, from 0 to 1.
    pub fn share(&self, now: Instant) -> f64 {
        match self.state {
            BreakerState::Closed => 1.0,
            BreakerState::Open(_) => 0.0,
            BreakerState::HalfOpen => now.saturating_duration_since(self.entered).div_duration_f64(RAMP).min(1.0),
        }
    }

    fn enter(&mut self, state: BreakerState, now: Instant) {
        (self.state, self.entered) = (state, now);
    }
}

#[cfg(test)]
mod tests {
    use super::BreakerState::*;
    use super::*;

    struct Scene(Breaker, Instant);

    impl Scene {
        fn new() -> Self {
            let now = Instant::now();
            Self(Breaker::new(Some(Duration::from_secs(5)), now), now)
        }

        fn after(&mut self, millis: u64) -> BreakerState {
            self.1 += Duration::from_millis(millis);
            self.0.tick(self.1);
            self.0.state()
        }

        fn opened() -> Self {
            let mut scene = Self::new();
            scene.0.check_failed(Trouble::Down, scene.1);
            assert_eq!([scene.after(4999), scene.after(1)], [Closed, Open(Trouble::Down)]);
            scene
        }
    }

    #[test]
    fn an_outage_shorter_than_trip_after_is_ridden_out() {
        let mut scene = Scene::new();
        scene.0.check_failed(Trouble::Down, scene.1);
        scene.after(4000);
        scene.0.check_passed(scene.1);
        assert_eq!(scene.after(9000), Closed);
    }

    #[test]
    fn recovery_ramps_up_and_then_closes() {
        let mut scene = Scene::opened();
        scene.0.check_passed(scene.1);
        assert_eq!((scene.after(500), scene.0.share(scene.1)), (HalfOpen, 0.25));
        assert_eq!(scene.after(1500), Closed);
    }

    #[test]
    fn trouble_during_the_ramp_reopens_it_quickly() {
        let mut scene = Scene::opened();
        scene.0.check_passed(scene.1);
        scene.0.check_failed(Trouble::Silent, scene.1);
        assert_eq!(scene.after(1000), Open(Trouble::Silent));
    }

    #[test]
    fn slowness_opens_it_although_checks_pass_but_not_for_ever() {
        let mut scene = Scene::new();
        let mut states = Vec::new();
        for _ in 0..11 {
            scene.0.sample(true, scene.1);
            scene.0.check_passed(scene.1);
            states.push(scene.after(1000));
        }
        assert_eq!(states[3..], [&[Closed][..], &[Open(Trouble::Slow); 6], &[HalfOpen]].concat());
    }

    #[test]
    fn a_forced_breaker_ignores_the_server_until_it_is_let_go() {
        let mut scene = Scene::opened();
        scene.0.force(Some(false), scene.1);
        assert_eq!(scene.after(60_000), Closed);
        scene.0.force(Some(true), scene.1);
        scene.0.check_passed(scene.1);
        assert_eq!(scene.after(60_000), Open(Trouble::Forced));
        scene.0.force(None, scene.1);
        assert_eq!([scene.after(0), scene.after(2000)], [HalfOpen, Closed]);
    }

    #[test]
    fn a_disabled_breaker_never_opens() {
        let mut scene = Scene::new();
        scene.0.trip_after = None;
        scene.0.check_failed(Trouble::Down, scene.1);
        assert_eq!(scene.after(60_000), Closed);
    }
}
