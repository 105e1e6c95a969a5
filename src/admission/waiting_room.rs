//! Bounds, counts and logs the waits for one rule.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use metrics::{Gauge, Histogram, gauge, histogram};
use tokio::time::{Instant, timeout_at};

use super::{Bucket, Refusal};

/// A wait this long is logged, even if it ends well.
pub const LONG_HOLD: Duration = Duration::from_secs(1);

pub struct WaitingRoom {
    rule: &'static str,
    scope: String,
    waiting: AtomicUsize,
    max_waiting: usize,
    queued: Gauge,
    waited: Histogram,
    log: Bucket,
}

struct Waiting<'a>(&'a WaitingRoom, Instant);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let (room, wait) = (self.0, self.1.elapsed());
        room.waiting.fetch_sub(1, Relaxed);
        room.queued.decrement(1);
        room.waited.record(wait);
        if wait >= LONG_HOLD && room.log.take(Instant::now().into_std()).is_ok() {
            tracing::info!(rule = room.rule, scope = room.scope, ?wait, "held a request");
        }
    }
}

impl WaitingRoom {
    pub fn new(rule: &'static str, scope: &str, max_waiting: usize) -> Self {
        let labels = [("bucket", rule.to_string()), ("scope", scope.to_string())];
        Self {
            rule,
            scope: scope.into(),
            waiting: AtomicUsize::new(0),
            max_waiting,
            queued: gauge!("pgsluice_bucket_waiting", &labels),
            waited: histogram!("pgsluice_bucket_wait_seconds", &labels),
            log: Bucket::for_log(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.load(Relaxed) == 0
    }

    pub async fn wait<T>(&self, turn: impl Future<Output = T>, deadline: std::time::Instant) -> Result<T, Refusal> {
        let ahead = self.waiting.fetch_add(1, Relaxed);
        self.queued.increment(1);
        let _waiting = Waiting(self, Instant::now());
        if ahead >= self.max_waiting {
            return Err(Refusal::QueueFull(self.rule));
        }
        timeout_at(deadline.into(), turn).await.map_err(|_| Refusal::WaitedTooLong(self.rule))
    }
}
