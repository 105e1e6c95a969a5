//! How long an entry is served, and when it is refreshed. Time and randomness are arguments.

use std::time::{Duration, Instant};

/// How old an answer may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub ttl: Duration,
    /// For this much longer it is served while it is being refreshed, or while the database cannot be asked.
    pub stale: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    pub sent: Instant,
    expires: Instant,
    unusable: Instant,
    fill_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    /// Still fresh, and due for a refresh.
    Ageing,
    Stale,
    Unusable,
}

impl Lifetime {
    /// `shortening` is the share of the `ttl` that jitter takes off.
    pub fn new(policy: Policy, sent: Instant, filled: Instant, shortening: f64) -> Self {
        let expires = sent + policy.ttl.mul_f64(1.0 - shortening);
        Self { sent, expires, unusable: expires + policy.stale, fill_time: filled - sent }
    }

    /// `random` is in `0..1`.
    pub fn freshness(&self, now: Instant, random: impl FnOnce() -> f64) -> Freshness {
        if now >= self.expires {
            return if now < self.unusable { Freshness::Stale } else { Freshness::Unusable };
        }
        let (left, life) = (self.expires - now, self.expires - self.sent);
        // Refresh-ahead: a key that is read in its last tenth is hot. A slow fill must start sooner to end in time.
        let is_near_end = left <= (life / 10).max(2 * self.fill_time).min(life / 2);
        // XFetch with β = 1: the costlier the fill and the more readers, the sooner one of them refreshes.
        let is_picked = || left <= life / 2 && self.fill_time.as_secs_f64() * -random().ln() >= left.as_secs_f64();
        if is_near_end || is_picked() { Freshness::Ageing } else { Freshness::Fresh }
    }
}

#[cfg(test)]
mod tests {
    use super::Freshness::*;
    use super::*;

    fn freshness(fill_millis: u64, shortening: f64, at_millis: u64, random: f64) -> Freshness {
        let (sent, policy) = (Instant::now(), Policy { ttl: Duration::from_secs(10), stale: Duration::from_secs(5) });
        let lifetime = Lifetime::new(policy, sent, sent + Duration::from_millis(fill_millis), shortening);
        lifetime.freshness(sent + Duration::from_millis(at_millis), || random)
    }

    #[test]
    fn age_counts_from_when_the_fill_was_sent_and_jitter_only_shortens() {
        assert_eq!(
            [8000, 9100, 10_000, 15_000].map(|at| freshness(100, 0.0, at, 0.9)),
            [Fresh, Ageing, Stale, Unusable]
        );
        assert_eq!([6000, 7000, 12_000].map(|at| freshness(100, 0.3, at, 0.9)), [Fresh, Stale, Unusable]);
    }

    #[test]
    fn a_costly_fill_is_refreshed_early_by_chance() {
        assert_eq!([0.5, 0.01].map(|random| freshness(1000, 0.0, 6000, random)), [Fresh, Ageing]);
        assert_eq!(freshness(10, 0.0, 6000, 0.01), Fresh);
    }
}
