//! Decides from clients' statements whether a server has slowed.

use std::time::{Duration, Instant};

/// With nothing running and nothing finished for this long, the server is not slow: it is unused.
const UNUSED_AFTER: Duration = Duration::from_secs(1);
/// How long a sighting of lock waits explains slowness.
const LOCKS_EXPLAIN: Duration = Duration::from_millis(1500);
/// When the threshold is learned, it takes more than a long report or two.
const FEWEST_SLOW: u64 = 3;

/// One tick's statements.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub finished_fast: u64,
    pub finished_slow: u64,
    pub running: u64,
    /// Of those running.
    pub overdue: u64,
}

#[derive(Debug)]
pub struct Votes {
    is_learned: bool,
    /// Slow statements that have finished since the server last looked well.
    slow_finished: u64,
    last_vote: Instant,
    explained_until: Instant,
}

impl Votes {
    pub fn new(is_learned: bool, now: Instant) -> Self {
        Self { is_learned, slow_finished: 0, last_vote: now, explained_until: now }
    }

    /// Statements are waiting for locks, which is the application's doing and no sign of a slow server.
    pub fn saw_lock_waits(&mut self, now: Instant) {
        self.explained_until = now + LOCKS_EXPLAIN;
    }

    /// Whether most statements are slow. `None` if this tick does not tell.
    pub fn count(&mut self, tally: Tally, now: Instant) -> Option<bool> {
        let slow = tally.finished_slow + tally.overdue;
        if slow + tally.finished_fast == 0 && (tally.running > 0 || now < self.last_vote + UNUSED_AFTER) {
            return None;
        }
        self.last_vote = now;
        let is_slow = slow > tally.finished_fast && now >= self.explained_until;
        self.slow_finished = if is_slow { self.slow_finished + tally.finished_slow } else { 0 };
        Some(is_slow && (!self.is_learned || self.slow_finished + tally.overdue >= FEWEST_SLOW))
    }
}
