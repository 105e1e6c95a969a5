//! A token bucket: governor's, on a clock that the caller supplies.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use governor::clock::Clock;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub per_second: f64,
    pub burst: NonZeroU32,
}

#[derive(Clone, Default)]
struct GivenTime(Arc<AtomicU64>);

impl Clock for GivenTime {
    type Instant = Nanos;

    fn now(&self) -> Nanos {
        self.0.load(Relaxed).into()
    }
}

pub struct Bucket {
    limiter: RateLimiter<NotKeyed, InMemoryState, GivenTime, NoOpMiddleware<Nanos>>,
    start: Instant,
}

impl Bucket {
    /// Starts full.
    pub fn new(rate: Rate, now: Instant) -> Self {
        let period = Duration::from_secs_f64(1.0 / rate.per_second).max(Duration::from_nanos(1));
        // governor multiplies the two, in 64 bits of nanoseconds.
        let most = NonZeroU32::new((1e18 / period.as_nanos() as f64) as u32).unwrap_or(NonZeroU32::MIN);
        let quota = Quota::with_period(period).expect("the period is not zero").allow_burst(rate.burst.min(most));
        Self { limiter: RateLimiter::direct_with_clock(quota, GivenTime::default()), start: now }
    }

    /// For a log line that could come in floods.
    pub fn for_log() -> Self {
        Self::new(Rate { per_second: 0.5, burst: NonZeroU32::MIN.saturating_add(4) }, Instant::now())
    }

    /// Takes a token, or says how long after `now` there is one.
    pub fn take(&self, now: Instant) -> Result<(), Duration> {
        let now = now.saturating_duration_since(self.start).as_nanos() as u64;
        self.limiter.clock().0.fetch_max(now, Relaxed);
        self.limiter.check().map_err(|refused| refused.wait_time_from(now.into()))
    }
}
