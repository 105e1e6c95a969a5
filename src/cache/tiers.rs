//! Splits a `ttl` with the server, where that is another pgsluice.

use std::time::{Duration, Instant};

use super::Policy;

#[derive(Clone, Copy)]
pub struct Tiers {
    pub own: Policy,
    upstream: Option<Policy>,
}

impl Tiers {
    pub fn new(policy: Policy, is_behind_pooler: bool) -> Self {
        let half = Policy { ttl: policy.ttl / 2, stale: policy.stale / 2 };
        Self { own: if is_behind_pooler { half } else { policy }, upstream: is_behind_pooler.then_some(half) }
    }

    /// How old the server's answer may be. It does not know of our readers' writes, so after one it may not cache.
    pub fn upstream_age(&self, now: Instant, last_write: Option<Instant>) -> Duration {
        let age = self.upstream.map_or(Duration::ZERO, |policy| policy.ttl + policy.stale);
        if last_write.is_some_and(|write| write + age > now) { Duration::ZERO } else { age }
    }

    /// What to add to the statement, given `upstream_age`.
    pub fn hint(&self, age: Duration) -> Option<String> {
        let [ttl, stale] =
            self.upstream.map(|policy| [policy.ttl, policy.stale].map(|part| part.min(age).as_millis()))?;
        Some(format!("\n/* pgsluice: ttl={ttl}ms stale={stale}ms via=pgsluice */"))
    }
}
