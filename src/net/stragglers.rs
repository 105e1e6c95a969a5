//! Connections that may be stalling. When there is no room for a new one, the oldest of them makes way.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub struct Stragglers {
    least_age: Duration,
    watched: Mutex<BTreeMap<u64, (Instant, oneshot::Sender<()>)>>,
    count: AtomicU64,
}

struct Watched<'a>(&'a Stragglers, u64);

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        self.0.watched.lock().remove(&self.1);
    }
}

impl Stragglers {
    pub fn older_than(least_age: Duration) -> Self {
        Self { least_age, watched: Mutex::default(), count: AtomicU64::new(0) }
    }

    /// `None` if it had to make way.
    pub async fn watch<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        let ((eviction, evicted), watched) = (oneshot::channel(), Watched(self, self.count.fetch_add(1, Relaxed)));
        self.watched.lock().insert(watched.1, (Instant::now(), eviction));
        tokio::select! {
            biased;
            _ = evicted => None,
            outcome = step => Some(outcome),
        }
    }

    /// Returns whether one was old enough.
    pub fn evict(&self) -> bool {
        let mut watched = self.watched.lock();
        let oldest = watched.first_entry().filter(|oldest| oldest.get().0.elapsed() >= self.least_age);
        oldest.map(|oldest| oldest.remove()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_oldest_makes_way_and_only_once_it_is_old() {
        let stragglers = Stragglers::older_than(Duration::from_secs(2));
        let evict_after = async |seconds| {
            sleep(Duration::from_secs(seconds)).await;
            stragglers.evict()
        };
        let stall = || stragglers.watch(sleep(Duration::from_secs(9)));
        let outcomes = tokio::join!(biased; stall(), stall(), evict_after(1), evict_after(3), evict_after(10));
        assert_eq!(outcomes, (None, Some(()), false, true, false));
    }
}
