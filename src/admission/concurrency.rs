//! How many of a pool's backends work at once: fewer while more only add latency, more while they add throughput.
//!
//! Time is measured against each shape's own usual time, so a change of mix does not look like congestion. Latency
//! only suggests a cut; throughput decides whether it stays.

use std::time::{Duration, Instant};

use super::climber::{Climber, Margins};

const FLOOR: usize = 2;
const SHORTEST_WINDOW: Duration = Duration::from_millis(150);
const FEWEST_SAMPLES: usize = 8;
/// A window goes on until it has this many samples, or is this long.
const GOOD_WINDOW: (usize, Duration) = (32, Duration::from_millis(600));
/// Work that takes this many times its usual time is congested.
const CONGESTED: f64 = 2.5;
const UNCONGESTED: f64 = 1.5;
/// Work that is quicker than this has no latency worth saving.
const QUICK: f64 = 0.008;
/// A pool that has been full for this long may never have seen its usual times, so a cut is tried regardless.
const BLIND_AFTER: Duration = Duration::from_secs(30);
/// A cut by a third that keeps less than this has plainly not helped.
const PLAIN_LOSS: f64 = 0.8;

/// One finished lease. Times are in seconds.
pub struct Sample {
    pub granted: Instant,
    /// How many were working when it started, itself included.
    pub active: usize,
    pub held: f64,
    /// The time that the server spent on it, and what that usually is.
    pub busy: f64,
    pub usual: f64,
    /// Its shape's cost, on a scale that is fixed during a trial.
    pub weight: f64,
    pub had_waited: bool,
}

#[derive(Default)]
struct Window {
    samples: usize,
    active: usize,
    waited: usize,
    held: f64,
    busy: f64,
    usual: f64,
    weight: f64,
    abandoned: usize,
}

pub struct Concurrency {
    pub cap: usize,
    climber: Climber,
    window: Window,
    opened: Instant,
    last_unsaturated: Instant,
    useless_cuts: u32,
    /// Changes when shapes' weights may be brought up to date.
    pub epoch: u32,
}

impl Concurrency {
    pub fn new(cap: usize, now: Instant) -> Self {
        let climber = Climber::new(cap, Margins { up: 1.07, down: 0.92 });
        Self { cap, climber, window: Window::default(), opened: now, last_unsaturated: now, useless_cuts: 0, epoch: 1 }
    }

    pub fn limit(&self) -> usize {
        self.climber.value()
    }

    /// Work is slow, and doing less of it at once has not made it faster: the cause is not this pool.
    pub fn cuts_are_useless(&self) -> bool {
        self.useless_cuts >= 2
    }

    #[inline]
    pub fn record(&mut self, sample: &Sample) {
        if sample.granted >= self.opened {
            let window = &mut self.window;
            window.samples += 1;
            window.active += sample.active;
            window.waited += usize::from(sample.had_waited);
            window.held += sample.held;
            window.busy += sample.busy;
            window.usual += sample.usual;
            window.weight += sample.weight;
        }
    }

    /// A client gave up on work that had started promptly, and would usually have finished by then.
    pub fn record_abandoned(&mut self) {
        self.window.abandoned += 1;
    }

    pub fn tick(&mut self, now: Instant) {
        let enough = FEWEST_SAMPLES.max(self.limit().min(2 * self.window.active / self.window.samples.max(1)));
        if self.window.abandoned >= FEWEST_SAMPLES.max(self.window.samples) {
            self.climber.restart((self.limit() / 2).max(FLOOR).min(self.cap));
        } else if self.window.samples >= enough
            && now >= self.opened + if self.window.samples >= GOOD_WINDOW.0 { SHORTEST_WINDOW } else { GOOD_WINDOW.1 }
        {
            self.judge(now);
        } else {
            return;
        }
        (self.window, self.opened) = (Window::default(), now);
    }

    fn judge(&mut self, now: Instant) {
        let window = &self.window;
        let (stretch, active) = (window.busy / window.usual, window.active as f64 / window.samples as f64);
        let is_quick = window.held < QUICK * window.samples as f64;
        let is_saturated = window.waited * 2 > window.samples;
        let is_blind = now >= self.last_unsaturated + BLIND_AFTER;
        if !is_saturated {
            self.last_unsaturated = now;
        }
        if stretch < CONGESTED {
            self.useless_cuts = 0;
        }
        let is_congested = !is_quick && (stretch >= CONGESTED || is_blind);
        if !self.climber.is_on_trial() {
            self.epoch += 1;
            if stretch < UNCONGESTED && !is_blind {
                let limit = self.limit();
                return self
                    .climber
                    .restart(if is_saturated { limit + limit.div_ceil(2) } else { limit + 1 }.min(self.cap));
            }
            if !is_saturated && is_congested {
                // A cut means nothing unless it starts from what is in use.
                self.climber.restart((active.ceil() as usize).clamp(FLOOR.min(self.cap), self.limit()));
            }
        }
        if stretch >= 2.0 * CONGESTED && !is_quick && self.useless_cuts < 2 {
            self.climber.hurry();
        }
        let limit = self.limit();
        let may_rise = (is_saturated && !is_congested) || self.useless_cuts > 0;
        let allowed = (if is_congested { FLOOR } else { limit })..=(if may_rise { self.cap } else { limit });
        if let Some(kept) = self.climber.observe(active * window.weight / window.held, allowed) {
            self.useless_cuts = if kept < PLAIN_LOSS { self.useless_cuts + 1 } else { 0 };
            if is_blind && self.limit() > limit {
                self.last_unsaturated = now + BLIND_AFTER;
            }
        }
    }
}
