//! Times clients' statements, those still running included, for the breaker and the scheduler.
//!
//! With `slow_call` set, each statement is judged by it. With `auto`, each lease is judged by its shape's usual time.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::admission::{Tally, Votes};

const NEVER: u64 = u64::MAX;

/// Times are in microseconds, from `origin` where they are instants.
pub struct Calls {
    slow_call: Option<u64>,
    origin: Instant,
    meters: Mutex<Vec<Weak<Meter>>>,
    votes: Mutex<Votes>,
    evidence_from: AtomicU64,
    fast: AtomicU64,
    slow: AtomicU64,
    /// Statements that were running at the last sample.
    active: AtomicUsize,
    is_suspect: AtomicBool,
    /// Leases that are open, where hosts are balanced.
    load: AtomicUsize,
    /// The least time that a statement has taken lately, which is mostly the way there and back.
    quickest: AtomicU64,
    /// When a statement last finished.
    last_reply: AtomicU64,
}

/// Times the work of one backend. Only its lease writes to it.
pub struct Meter {
    calls: Arc<Calls>,
    pid: i32,
    adds_to_load: bool,
    /// When the running statement began.
    began: AtomicU64,
    /// Time spent on the lease's earlier statements, or `NEVER` if some of it was spent waiting for the client.
    spent: AtomicU64,
    /// When the lease started, and the time past which it is slow.
    leased: AtomicU64,
    slow_after: AtomicU64,
    pub usage: super::usage::Usage,
}

impl Calls {
    pub fn new(slow_call: Option<Duration>, origin: Instant) -> Self {
        let (meters, evidence_from, fast, slow, active, is_suspect, load) = Default::default();
        let (votes, slow_call) =
            (Mutex::new(Votes::new(slow_call.is_none(), origin)), slow_call.map(|limit| limit.as_micros() as u64));
        Self {
            slow_call,
            origin,
            meters,
            votes,
            evidence_from,
            fast,
            slow,
            active,
            is_suspect,
            load,
            quickest: AtomicU64::new(NEVER),
            last_reply: AtomicU64::new(0),
        }
    }

    #[inline]
    fn micros(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.origin).as_micros() as u64
    }

    pub fn meter(self: &Arc<Self>, pid: i32, adds_to_load: bool) -> Arc<Meter> {
        let [began, spent, leased, slow_after] = [NEVER, 0, 0, NEVER].map(AtomicU64::new);
        let usage = Default::default();
        let meter = Arc::new(Meter { calls: self.clone(), pid, adds_to_load, began, spent, leased, slow_after, usage });
        self.meters.lock().push(Arc::downgrade(&meter));
        meter
    }

    #[inline]
    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    fn working(&self) -> Vec<Arc<Meter>> {
        let mut meters = self.meters.lock();
        meters.retain(|meter| meter.strong_count() > 0);
        meters.iter().filter_map(Weak::upgrade).filter(|meter| meter.is_working()).collect()
    }

    /// Whether most statements since the last sample were slow. `None` if it is too early to tell.
    pub fn sample(&self, now: Instant, evidence_from: Instant) -> Option<bool> {
        let (working, from) = (self.working(), self.micros(evidence_from));
        self.evidence_from.store(from, Relaxed);
        self.active.store(working.len(), Relaxed);
        self.quickest.store(self.quickest.load(Relaxed).saturating_add(1), Relaxed);
        let mut tally = Tally {
            finished_fast: self.fast.swap(0, Relaxed),
            finished_slow: self.slow.swap(0, Relaxed),
            ..Tally::default()
        };
        for meter in working {
            let began = meter.began.load(Relaxed);
            let age = self.micros(now).saturating_sub(began);
            let is_slow = match self.slow_call {
                Some(limit) => (began >= from).then_some(age > limit),
                None => meter.judge_lease(age),
            };
            tally.running += u64::from(is_slow.is_some());
            tally.overdue += u64::from(is_slow == Some(true));
        }
        self.is_suspect
            .store(self.slow_call.is_none() && tally.overdue + tally.finished_slow > tally.finished_fast, Relaxed);
        self.votes.lock().count(tally, now)
    }

    /// The backends to ask about, if the server looks slowed and lock waits could be the reason.
    pub fn suspects(&self) -> Vec<i32> {
        let working = if self.is_suspect.load(Relaxed) { self.working() } else { Vec::new() };
        working.iter().map(|meter| meter.pid).collect()
    }

    /// Takes the microseconds of any exchange with the server.
    #[inline]
    pub fn note_exchange(&self, took: u64) {
        if took < self.quickest.load(Relaxed) {
            self.quickest.store(took, Relaxed);
        }
    }

    pub fn last_reply(&self) -> Instant {
        self.origin + Duration::from_micros(self.last_reply.load(Relaxed))
    }

    pub fn saw_lock_waits(&self) {
        self.votes.lock().saw_lock_waits(Instant::now());
    }

    #[inline]
    fn vote(&self, is_slow: bool, statements: u64) {
        (if is_slow { &self.slow } else { &self.fast }).fetch_add(statements, Relaxed);
    }
}

impl Meter {
    /// About how many of our statements its host is running.
    #[inline]
    pub fn active(&self) -> usize {
        self.calls.active.load(Relaxed)
    }

    /// How many leases its host has, where hosts are balanced.
    #[inline]
    pub fn load(&self) -> usize {
        self.calls.load()
    }

    /// How much of any statement's time is the server's distance, as far as batching makes allowance for it.
    #[inline]
    pub fn round_trip(&self) -> Duration {
        const FARTHEST: u64 = 10_000;
        Duration::from_micros(self.calls.quickest.load(Relaxed).min(FARTHEST))
    }

    #[inline]
    pub fn open(&self, slow_after: Option<Duration>, now: Instant) {
        if self.adds_to_load {
            self.calls.load.fetch_add(1, Relaxed);
        }
        self.usage.reset();
        self.spent.store(0, Relaxed);
        self.leased.store(self.calls.micros(now), Relaxed);
        self.slow_after.store(slow_after.map_or(NEVER, |limit| limit.as_micros() as u64), Relaxed);
    }

    #[inline]
    pub fn is_working(&self) -> bool {
        self.began.load(Relaxed) != NEVER
    }

    /// Starts the clock, unless it is running.
    #[inline]
    pub fn start(&self) {
        if !self.is_working() {
            self.began.store(self.calls.micros(Instant::now()), Relaxed);
            self.usage.begin(self.began.load(Relaxed));
        }
    }

    #[inline]
    pub fn finish(&self) {
        self.finish_many(1);
    }

    /// For a batch, whose statements each take their share of the time.
    #[inline]
    pub fn finish_many(&self, statements: u64) {
        let (calls, began) = (&self.calls, self.began.load(Relaxed));
        if began != NEVER {
            self.began.store(NEVER, Relaxed);
            let took = calls.micros(Instant::now()).saturating_sub(began);
            self.spent.store(self.spent.load(Relaxed).saturating_add(took), Relaxed);
            self.usage.end(statements, || began + took);
            calls.note_exchange(took);
            calls.last_reply.store(began + took, Relaxed);
            match calls.slow_call {
                Some(limit) if began >= calls.evidence_from.load(Relaxed) => {
                    calls.vote(took > limit * statements, statements)
                }
                _ => {}
            }
        } else {
            self.usage.end(statements, || calls.micros(Instant::now()));
        }
    }

    /// Stops the clock with no verdict: the statement is waiting for its client, not for the server.
    #[inline]
    pub fn excuse(&self) {
        self.began.store(NEVER, Relaxed);
        self.spent.store(NEVER, Relaxed);
    }

    /// Whether the lease is slow, given this much more time, if it has a vote.
    #[inline]
    fn judge_lease(&self, more: u64) -> Option<bool> {
        let (spent, slow_after) = (self.spent.load(Relaxed), self.slow_after.load(Relaxed));
        let is_evidence = self.leased.load(Relaxed) >= self.calls.evidence_from.load(Relaxed);
        (spent != NEVER && slow_after != NEVER && is_evidence).then(|| spent + more > slow_after)
    }

    /// Ends the timing of a lease. Returns the time that the server spent on it, if that is known.
    #[inline]
    pub fn close(&self, was_cut_short: bool) -> Option<Duration> {
        if self.adds_to_load {
            self.calls.load.fetch_sub(1, Relaxed);
        }
        match self.judge_lease(0) {
            Some(is_slow) if self.calls.slow_call.is_none() && (is_slow || !was_cut_short) => {
                self.calls.vote(is_slow, 1)
            }
            _ => {}
        }
        let spent = self.spent.load(Relaxed);
        self.excuse();
        (spent != NEVER).then(|| Duration::from_micros(spent))
    }
}
