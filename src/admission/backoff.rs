//! How soon, and how often, something that failed may be tried again.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub base: Duration,
    pub cap: Duration,
}

impl Backoff {
    /// Full jitter: `random(0, min(cap, base × 2^attempt))`, for a `random` in `0..1`.
    pub fn delay(self, attempt: u32, random: f64) -> Duration {
        self.base.saturating_mul(2_u32.saturating_pow(attempt)).min(self.cap).mul_f64(random)
    }
}

const FREE_RETRIES_PER_SECOND: f64 = 2.0;
const MAX_EARNED: f64 = 10.0;

/// Lets retries be a fraction of first tries, and always two a second.
#[derive(Debug)]
pub struct RetryBudget {
    ratio: f64,
    earned: f64,
    next_free: Instant,
}

impl RetryBudget {
    pub fn new(ratio: f64, now: Instant) -> Self {
        Self { ratio, earned: 0.0, next_free: now }
    }

    pub fn first_try(&mut self) {
        self.earned = (self.earned + self.ratio).min(MAX_EARNED);
    }

    /// Books a retry, and returns when it may start.
    pub fn book_retry(&mut self, now: Instant) -> Instant {
        if now < self.next_free && self.earned >= 1.0 {
            self.earned -= 1.0;
            return now;
        }
        let start = now.max(self.next_free);
        self.next_free = start + Duration::from_secs_f64(1.0 / FREE_RETRIES_PER_SECOND);
        start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_doubles_up_to_the_cap_and_the_floor_is_zero() {
        let backoff = Backoff { base: Duration::from_millis(50), cap: Duration::from_secs(1) };
        assert_eq!(
            [0, 1, 4, 5, 900].map(|attempt| backoff.delay(attempt, 1.0).as_millis()),
            [50, 100, 800, 1000, 1000]
        );
        assert_eq!(backoff.delay(9, 0.0), Duration::ZERO);
    }

    #[test]
    fn retries_beyond_those_earned_come_two_a_second() {
        let now = Instant::now();
        let mut budget = RetryBudget::new(0.25, now);
        (0..8).for_each(|_| budget.first_try());
        let starts = [(); 5].map(|()| (budget.book_retry(now) - now).as_millis());
        assert_eq!(starts, [0, 0, 0, 500, 1000]);
    }
}
