//! What the console shows of a client. Only the client's own task writes it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Settings;

const IS_BUSY: u64 = 1;

pub struct Presence {
    pub connected: Instant,
    /// When its last request arrived, in nanoseconds from `connected`, with `IS_BUSY` until it is answered.
    request: AtomicU64,
    pub settings: Mutex<Option<Settings>>,
}

impl Default for Presence {
    fn default() -> Self {
        Self { connected: Instant::now(), request: 0.into(), settings: Mutex::default() }
    }
}

impl Presence {
    #[inline]
    pub fn note_request(&self, at: Instant) {
        self.request.store(at.saturating_duration_since(self.connected).as_nanos() as u64 | IS_BUSY, Relaxed);
    }

    #[inline]
    pub fn note_answer(&self) {
        self.request.store(self.request.load(Relaxed) & !IS_BUSY, Relaxed);
    }

    /// When the last request that found it without a backend arrived, and whether that is still under way.
    pub fn last_request(&self) -> (Instant, bool) {
        let request = self.request.load(Relaxed);
        (self.connected + Duration::from_nanos(request), request & IS_BUSY != 0)
    }
}
