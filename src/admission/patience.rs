//! Learns how long a group of clients waits before it gives up.
//!
//! The evidence is the latest requests that either were given up, or outlasted the age at which others were. Only one
//! of each counts in any instant, so that one process dying with a thousand connections proves nothing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const EVIDENCE: usize = 16;
const INSTANT: Duration = Duration::from_millis(20);
/// With this many give-ups among the evidence the newest are served first; with more, the rest are refused early.
const TO_REORDER: usize = 5;
const TO_REFUSE: usize = 12;
/// A request that is dropped sooner than this was not dropped for being slow, and none is refused this young.
const SHORTEST: Duration = Duration::from_millis(50);
const FORGET_AFTER: Duration = Duration::from_secs(5);
/// This often, a request that would be refused is left to wait, to see whether its client still gives up.
const SCOUT_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Patience {
    /// The age of each give-up, or `None` for a request that outlasted them.
    evidence: VecDeque<Option<Duration>>,
    last_gave_up: Option<Instant>,
    last_outlasted: Option<Instant>,
    last_scout: Option<Instant>,
    give_ups: usize,
    /// The ages at which clients start to give up, and by which they have.
    shortest: Duration,
    longest: Duration,
}

fn is_due(last: &mut Option<Instant>, period: Duration, now: Instant) -> bool {
    let is_due = last.is_none_or(|last| now >= last + period);
    if is_due {
        *last = Some(now);
    }
    is_due
}

impl Patience {
    pub fn gave_up(&mut self, age: Duration, now: Instant) {
        if age >= SHORTEST && is_due(&mut self.last_gave_up, INSTANT, now) {
            self.add(Some(age));
        }
    }

    #[inline]
    pub fn answered(&mut self, age: Duration, now: Instant) {
        if self.give_ups > 0 && age > self.shortest && is_due(&mut self.last_outlasted, INSTANT, now) {
            self.add(None);
        }
    }

    fn add(&mut self, event: Option<Duration>) {
        self.evidence.truncate(EVIDENCE - 1);
        self.evidence.push_front(event);
        let mut ages: Vec<_> = self.evidence.iter().flatten().copied().collect();
        ages.sort_unstable();
        self.give_ups = ages.len();
        self.shortest = ages.get(ages.len() / 4).copied().unwrap_or_default();
        self.longest = ages.get(ages.len() * 3 / 4).map_or(Duration::ZERO, |age| age.mul_f64(1.25) + 2 * INSTANT);
    }

    pub fn tick(&mut self, now: Instant) {
        if self.last_gave_up.is_some_and(|last| now > last + FORGET_AFTER + self.longest) {
            *self = Self::default();
        }
    }

    pub fn is_known(&self) -> bool {
        self.give_ups > 0
    }

    /// Whether the newest request should be served before one that has waited this long.
    /// One that has outlasted those who give up has shown that it will wait, and gets its turn.
    #[inline]
    pub fn prefers_newest(&self, oldest: Duration) -> bool {
        self.give_ups >= TO_REORDER && oldest <= self.longest
    }

    /// Whether a request of this age can no longer be answered in time.
    pub fn is_hopeless(&self, age: Duration) -> bool {
        self.give_ups >= TO_REFUSE && age > SHORTEST.max(self.shortest / 2) && age <= self.longest
    }

    pub fn wants_scout(&mut self, now: Instant) -> bool {
        is_due(&mut self.last_scout, SCOUT_EVERY, now)
    }
}
