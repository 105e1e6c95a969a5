//! Counts clients' statements that are slower than `breaker.slow_call`, those still running included.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const IDLE: u64 = u64::MAX;

pub struct Calls {
    slow_call: Option<Duration>,
    origin: Instant,
    /// For each backend, when its statement began, in microseconds from `origin`.
    running: Mutex<Vec<Weak<AtomicU64>>>,
    evidence_from: AtomicU64,
    fast: AtomicU64,
    slow: AtomicU64,
}

/// Times the statements of one backend.
pub struct Meter {
    calls: Arc<Calls>,
    began: Arc<AtomicU64>,
}

impl Calls {
    pub fn new(slow_call: Option<Duration>, origin: Instant) -> Self {
        let [evidence_from, fast, slow] = Default::default();
        Self { slow_call, origin, running: Mutex::default(), evidence_from, fast, slow }
    }

    fn micros(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.origin).as_micros() as u64
    }

    pub fn meter(self: &Arc<Self>) -> Meter {
        let began = Arc::new(AtomicU64::new(IDLE));
        self.running.lock().push(Arc::downgrade(&began));
        Meter { calls: self.clone(), began }
    }

    /// Whether most statements since the last sample were slow. `None` if it is too early to tell.
    pub fn sample(&self, now: Instant, evidence_from: Instant) -> Option<bool> {
        let mut running = self.running.lock();
        running.retain(|began| began.strong_count() > 0);
        let limit = self.slow_call?.as_micros() as u64;
        let (now, from) = (self.micros(now), self.micros(evidence_from));
        self.evidence_from.store(from, Relaxed);
        let began = running.iter().filter_map(Weak::upgrade).map(|began| began.load(Relaxed));
        let ages: Vec<_> = began.filter(|began| (from..=now).contains(began)).map(|began| now - began).collect();
        let slow = self.slow.swap(0, Relaxed) + ages.iter().filter(|&&age| age > limit).count() as u64;
        let fast = self.fast.swap(0, Relaxed);
        (slow + fast > 0 || ages.is_empty()).then_some(slow > fast)
    }
}

impl Meter {
    /// Starts the clock, unless it is running.
    #[inline]
    pub fn start(&self) {
        if self.calls.slow_call.is_some() && self.began.load(Relaxed) == IDLE {
            self.began.store(self.calls.micros(Instant::now()), Relaxed);
        }
    }

    #[inline]
    pub fn finish(&self) {
        let (calls, Some(slow_call)) = (&self.calls, self.calls.slow_call) else { return };
        let began = self.began.swap(IDLE, Relaxed);
        if (calls.evidence_from.load(Relaxed)..IDLE).contains(&began) {
            let is_slow = calls.micros(Instant::now()) - began > slow_call.as_micros() as u64;
            (if is_slow { &calls.slow } else { &calls.fast }).fetch_add(1, Relaxed);
        }
    }

    /// Stops the clock with no verdict: the statement is waiting for its client, not for the server.
    #[inline]
    pub fn excuse(&self) {
        self.began.store(IDLE, Relaxed);
    }
}
