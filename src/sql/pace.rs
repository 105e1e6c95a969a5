//! What has been seen of a read's speed and size, which decides whether it shares a backend or a statement.
//!
//! Updates may race and be lost. These are only estimates.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// A read that takes longer than this would hold up a batch.
const QUICK: Duration = Duration::from_millis(4);
/// A read that always takes longer than this gains nothing from a batch, and more from being merged.
const CHEAP_MICROS: u32 = 1000;
const CREDIT_TO_BATCH: i32 = 8;
const MOST_CREDIT: i32 = 48;
/// A shape that misbehaves must run this many times, quickly and alone, to be tried again.
const PENALTY: i32 = 1000;
const RUNS_TO_FORGIVE: i32 = 64;
/// A shape whose reused statement is slower runs this many times without it.
const REUSE_PENALTY: i32 = 20_000;

#[derive(Debug, Default)]
pub struct Pace {
    credit: AtomicI32,
    /// The last penalty for a stall, times `RUNS_TO_FORGIVE`, less the quick runs since.
    suspicion: AtomicI32,
    /// Its least recent time in microseconds, which load does not inflate. Zero until it has run.
    least: AtomicU32,
    reuse_debt: AtomicI32,
    /// Averages in nanoseconds: when parsed afresh, and when a server-side statement is reused.
    fresh: AtomicU32,
    reused: AtomicU32,
    /// Shared executions to skip, after a result that was too large to share.
    too_large: AtomicU32,
    /// Runs to keep out of other shapes' transactions, after it failed or may have slowed one.
    unsociable: AtomicU32,
}

fn average(cell: &AtomicU32, sample: u32) -> u32 {
    let old = cell.load(Relaxed);
    let new = if old == 0 { sample } else { old - old / 64 + sample / 64 };
    cell.store(new, Relaxed);
    new
}

/// Counts a penalty down.
#[inline]
fn has_served(runs: &AtomicU32) -> bool {
    runs.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
}

impl Pace {
    #[inline]
    pub fn is_quick(&self) -> bool {
        self.credit.load(Relaxed) >= CREDIT_TO_BATCH && self.least.load(Relaxed) <= CHEAP_MICROS
    }

    #[inline]
    pub fn took(&self, time: Duration) {
        let (least, micros) = (self.least.load(Relaxed), time.as_micros().clamp(1, 1 << 30) as u32);
        self.least.store(if least == 0 { micros } else { micros.min(least + least / 64 + 1) }, Relaxed);
        let credit = self.credit.load(Relaxed);
        let new = if time <= QUICK { (credit + 1).min(MOST_CREDIT) } else { (credit - 4).max(credit.min(0)) };
        if new != credit {
            self.credit.store(new, Relaxed);
        } else if new == MOST_CREDIT {
            _ = self.suspicion.fetch_update(Relaxed, Relaxed, |left| (left > 0).then_some(left - 1));
        }
    }

    /// It has held up a batch. Once could be the machine's doing, so the penalty grows as it keeps happening.
    pub fn stalled(&self) {
        let penalty = (self.suspicion.load(Relaxed) / RUNS_TO_FORGIVE * 4 + CREDIT_TO_BATCH).min(PENALTY);
        self.suspicion.store(penalty * RUNS_TO_FORGIVE, Relaxed);
        self.credit.fetch_min(-penalty, Relaxed);
    }

    pub fn misbehaved(&self) {
        self.credit.store(-PENALTY, Relaxed);
    }

    /// Whether its next run may share a server-side statement or a query with others.
    #[inline]
    pub fn may_reuse(&self) -> bool {
        self.reuse_debt.load(Relaxed) <= 0 || self.reuse_debt.fetch_sub(1, Relaxed) <= 0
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

    pub fn keep_apart(&self, runs: u32) {
        self.unsociable.fetch_max(runs, Relaxed);
    }

    #[inline]
    pub fn may_have_company(&self) -> bool {
        has_served(&self.unsociable)
    }

    pub fn was_too_large(&self) {
        self.too_large.store(PENALTY as u32, Relaxed);
    }

    /// Whether its result is likely to be small enough to share.
    pub fn may_share(&self) -> bool {
        has_served(&self.too_large)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(runs: &[(usize, u64)]) -> Pace {
        let pace = Pace::default();
        runs.iter().for_each(|&(count, micros)| (0..count).for_each(|_| pace.took(Duration::from_micros(micros))));
        pace
    }

    #[test]
    fn only_a_read_that_has_proved_cheap_is_batched() {
        assert!(!after(&[(3, 50)]).is_quick());
        assert!(after(&[(20, 50), (20, 3000), (1, 9000)]).is_quick());
        assert!(!after(&[(100, 2000)]).is_quick());
        assert!(!after(&[(100, 50), (20, 9000)]).is_quick());
    }

    fn runs_alone(pace: &Pace) -> i32 {
        (0..).take_while(|_| !pace.is_quick()).inspect(|_| pace.took(Duration::from_micros(50))).count() as i32
    }

    #[test]
    fn a_shape_that_misbehaves_must_earn_its_way_back() {
        let pace = after(&[(100, 50)]);
        pace.misbehaved();
        assert_eq!(runs_alone(&pace), PENALTY + CREDIT_TO_BATCH);
    }

    #[test]
    fn rare_stalls_cost_a_few_runs_and_frequent_ones_the_whole_penalty() {
        for (runs_between, penalty) in [(1000, CREDIT_TO_BATCH), (100, PENALTY)] {
            let pace = Pace::default();
            let stall = |_| {
                (0..runs_between).for_each(|_| pace.took(Duration::from_micros(50)));
                pace.stalled();
                runs_alone(&pace)
            };
            assert_eq!((0..6).map(stall).max(), Some(penalty + CREDIT_TO_BATCH));
        }
    }

    #[test]
    fn reuse_stops_when_it_is_slower_than_parsing_afresh() {
        for (reused, may_reuse) in [(60, true), (400, false)] {
            let pace = Pace::default();
            for _ in 0..100 {
                pace.unnamed_took(Duration::from_micros(100), false);
                pace.unnamed_took(Duration::from_micros(reused), true);
            }
            assert_eq!(pace.may_reuse(), may_reuse);
        }
    }
}
