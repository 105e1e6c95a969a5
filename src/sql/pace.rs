//! What has been seen of a read's speed and size, which decides whether it shares a backend or a statement.
//!
//! Updates may race and be lost. These are only estimates.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A read that takes longer than this would hold up a batch.
const QUICK: Duration = Duration::from_millis(4);
const CREDIT_TO_BATCH: i32 = 8;
const MOST_CREDIT: i32 = 48;
/// A shape that misbehaves must run this many times, quickly and alone, to be tried again.
const PENALTY: i32 = 1000;
/// A shape whose reused statement is slower runs this many times without it.
const REUSE_PENALTY: i32 = 20_000;

#[derive(Debug, Default)]
pub struct Pace {
    credit: AtomicI32,
    reuse_debt: AtomicI32,
    /// Averages in nanoseconds: when parsed afresh, and when a server-side statement is reused.
    fresh: AtomicU32,
    reused: AtomicU32,
    /// Shared executions to skip, after a result that was too large to share.
    too_large: AtomicU32,
}

fn average(cell: &AtomicU32, sample: u32) -> u32 {
    let old = cell.load(Relaxed);
    let new = if old == 0 { sample } else { old - old / 64 + sample / 64 };
    cell.store(new, Relaxed);
    new
}

impl Pace {
    #[inline]
    pub fn is_quick(&self) -> bool {
        self.credit.load(Relaxed) >= CREDIT_TO_BATCH
    }

    #[inline]
    pub fn took(&self, time: Duration) {
        let credit = self.credit.load(Relaxed);
        let new = if time <= QUICK { (credit + 1).min(MOST_CREDIT) } else { (credit - 4).max(credit.min(0)) };
        if new != credit {
            self.credit.store(new, Relaxed);
        }
    }

    /// It has held up a batch, which could also be the machine's doing.
    pub fn stalled(&self) {
        self.credit.fetch_min(0, Relaxed);
    }

    pub fn misbehaved(&self) {
        self.credit.store(-PENALTY, Relaxed);
    }

    /// Whether a server-side statement may be reused for `reads` more of it.
    #[inline]
    pub fn may_reuse(&self, reads: usize) -> bool {
        self.reuse_debt.load(Relaxed) <= 0 || self.reuse_debt.fetch_sub(reads as i32, Relaxed) <= 0
    }

    pub fn stop_reusing(&self) {
        self.reuse_debt.store(REUSE_PENALTY, Relaxed);
        self.reused.store(0, Relaxed);
    }

    /// A generic plan can be far worse than one made for the values.
    #[inline]
    pub fn unnamed_took(&self, time: Duration, was_reused: bool) {
        const SLACK: u32 = 30_000;
        let (sample, fresh) = (time.as_nanos().min(1_000_000_000) as u32, self.fresh.load(Relaxed));
        if !was_reused {
            average(&self.fresh, sample);
        } else if average(
            &self.reused,
            sample.min(fresh.saturating_mul(if self.reused.load(Relaxed) == 0 { 1 } else { 16 })),
        ) > fresh + fresh / 2 + SLACK
        {
            self.stop_reusing();
        }
    }

    pub fn was_too_large(&self) {
        self.too_large.store(PENALTY as u32, Relaxed);
    }

    /// Whether its result is likely to be small enough to share.
    pub fn may_share(&self) -> bool {
        self.too_large.fetch_update(Relaxed, Relaxed, |skips| skips.checked_sub(1)).is_err()
    }
}
