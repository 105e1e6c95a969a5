//! How far behind a standby is, in time.
//!
//! A standby lags from the moment of the first write that it has not replayed, so an idle primary makes no lag. One
//! that is cut off cannot know what it is missing, and lags from then on.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MAX_MARKS: usize = 512;
const PAGE: u64 = 8 << 10;
const LONG_RECORD: u64 = 8 * PAGE;

#[derive(Default)]
pub struct Lag {
    /// Positions in the log that it has yet to replay, and when each is known to have been written.
    marks: VecDeque<(u64, Instant)>,
    cut_off_since: Option<Instant>,
    is_known: bool,
}

/// What a standby says of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub received: u64,
    pub replayed: u64,
    pub is_streaming: bool,
    /// The age of the last transaction that it replayed.
    pub replay_age: Option<Duration>,
}

impl Lag {
    /// The log had reached `position` by this time.
    pub fn written(&mut self, position: u64, at: Instant) {
        // Whole pages are flushed even in the middle of a record, which cannot be replayed until its end follows.
        let position = if position.is_multiple_of(PAGE) { position.saturating_sub(LONG_RECORD) } else { position };
        if self.marks.back().is_some_and(|(last, _)| *last >= position) {
            return;
        }
        if self.marks.len() == MAX_MARKS {
            // Each pair becomes one mark that errs on the side of lag.
            let pairs = self.marks.make_contiguous().chunks_exact(2);
            self.marks = pairs.map(|pair| (pair[1].0, pair[0].1)).collect();
        }
        self.marks.push_back((position, at));
    }

    /// Takes the standby's report, and returns its lag.
    pub fn measure(&mut self, progress: Progress, now: Instant) -> Duration {
        // What it was missing before we first looked may be as old as the last thing that it replayed.
        let age = progress.replay_age.filter(|_| !std::mem::replace(&mut self.is_known, true));
        let since = age.and_then(|age| now.checked_sub(age)).unwrap_or(now);
        self.written(progress.received, now);
        self.marks.retain(|(position, _)| *position > progress.replayed);
        self.marks.front_mut().into_iter().for_each(|(_, at)| *at = since.min(*at));
        self.cut_off_since = (!progress.is_streaming).then(|| self.cut_off_since.unwrap_or(since));
        let behind_since = self.marks.front().map(|(_, at)| *at).into_iter().chain(self.cut_off_since).min();
        behind_since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// Positions on one primary's timeline mean nothing on the next one's.
    pub fn forget_marks(&mut self) {
        self.marks.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn at(position: u64) -> Progress {
        Progress { received: position, replayed: position, is_streaming: true, replay_age: Some(SECOND * 60) }
    }

    #[test]
    fn an_idle_primary_makes_no_lag_and_its_next_write_starts_from_none() {
        let (mut lag, now) = (Lag::default(), Instant::now());
        lag.written(7, now);
        assert_eq!(lag.measure(at(7), now + SECOND * 100), Duration::ZERO);
        lag.written(8, now + SECOND * 200);
        assert_eq!(lag.measure(at(7), now + SECOND * 201), SECOND);
    }

    #[test]
    fn a_steady_delay_reads_as_that_delay() {
        let (mut lag, start) = (Lag::default(), Instant::now());
        let lags = (0..2000_u32).map(|second| {
            lag.written(second.into(), start + SECOND * second);
            lag.measure(at(second.saturating_sub(4).into()), start + SECOND * second)
        });
        assert!(lags.skip(4).all(|lag| lag == SECOND * 3));
    }

    #[test]
    fn a_standby_that_is_cut_off_lags_although_it_has_replayed_all_it_got() {
        let (mut lag, now) = (Lag::default(), Instant::now());
        lag.measure(at(7), now);
        let cut_off = Progress { is_streaming: false, ..at(7) };
        assert_eq!([1, 9].map(|second| lag.measure(cut_off, now + SECOND * second)), [Duration::ZERO, SECOND * 8]);
        assert_eq!(lag.measure(at(7), now + SECOND * 10), Duration::ZERO);
    }

    #[test]
    fn one_found_behind_lags_from_its_last_transaction_and_a_long_stall_keeps_few_marks() {
        let (mut lag, start) = (Lag::default(), Instant::now() + SECOND * 60);
        for second in 0..5000_u32 {
            let stalled = Progress { received: (8 + second).into(), ..at(7) };
            assert_eq!(lag.measure(stalled, start + SECOND * second), SECOND * (60 + second));
        }
        assert!(lag.marks.len() <= MAX_MARKS);
    }

    #[test]
    fn a_record_that_is_only_partly_flushed_is_no_lag() {
        let (mut lag, now) = (Lag::default(), Instant::now());
        lag.written(100 * PAGE, now);
        let stuck = Progress { received: 100 * PAGE, ..at(100 * PAGE - 560) };
        assert_eq!([0, 60].map(|seconds| lag.measure(stuck, now + SECOND * seconds)), [Duration::ZERO; 2]);
    }
}
