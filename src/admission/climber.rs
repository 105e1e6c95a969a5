//! Finds a good number of backends by trying a few more or fewer, and keeping the change only if it pays.

use std::ops::RangeInclusive;

/// After this many windows without a trial, there is one, however badly the last ones went.
const LONGEST_REST: u32 = 32;

/// Throughput after a step, as a share of what it was before, that makes the step worth keeping.
#[derive(Clone, Copy, Debug)]
pub struct Margins {
    pub up: f64,
    pub down: f64,
}

#[derive(Debug)]
pub struct Climber {
    value: usize,
    margins: Margins,
    /// The value before the step that is on trial, and its throughput.
    trial: Option<(usize, f64)>,
    /// A step up must also beat a window after it, or a load that is rising anyway would pass for a gain.
    is_wary: bool,
    /// A step up that has passed its trial and been taken back for that window, and its throughput.
    promising: Option<(usize, f64)>,
    goes_up: bool,
    resting: u32,
    next_rest: u32,
}

impl Climber {
    pub fn new(value: usize, margins: Margins) -> Self {
        Self { value, margins, trial: None, is_wary: false, promising: None, goes_up: true, resting: 0, next_rest: 1 }
    }

    pub fn wary(self) -> Self {
        Self { is_wary: true, ..self }
    }

    pub fn value(&self) -> usize {
        self.value
    }

    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    /// Starts again from `value`.
    pub fn restart(&mut self, value: usize) {
        *self = Self { is_wary: self.is_wary, ..Self::new(value, self.margins) };
    }

    /// Cuts short the pause before the next trial.
    pub fn hurry(&mut self) {
        self.resting = self.resting.min(1);
    }

    /// Takes the throughput of one window. The next step stays within `allowed`.
    /// If the window ends the trial of a cut, returns the share of throughput that the cut kept.
    pub fn observe(&mut self, throughput: f64, allowed: RangeInclusive<usize>) -> Option<f64> {
        let mut cut_kept = None;
        if let Some((higher, its_throughput)) = self.promising.take() {
            match its_throughput >= throughput * self.margins.up {
                true => (self.value, self.next_rest) = (higher, 1),
                false => self.turn_back(self.value, true),
            }
            return None;
        }
        if let Some((before, baseline)) = self.trial.take() {
            let (kept, went_up) = (throughput / baseline, self.value > before);
            cut_kept = (!went_up).then_some(kept);
            if kept < if went_up { self.margins.up } else { self.margins.down } {
                self.turn_back(before, went_up);
                return cut_kept;
            } else if went_up && self.is_wary {
                self.promising = Some((std::mem::replace(&mut self.value, before), throughput));
                return None;
            }
            // Only a gain is a reason to hurry on; a cut that merely did no harm may have been luck.
            self.next_rest = if kept >= self.margins.up { 1 } else { self.next_rest };
        }
        if self.resting > 0 {
            self.resting -= 1;
            return cut_kept;
        }
        let up = (self.value + self.value.div_ceil(2)).min(*allowed.end()).max(self.value);
        let down = (self.value * 2 / 3).max(*allowed.start()).min(self.value);
        self.goes_up = down == self.value || (self.goes_up && up > self.value);
        let next = if self.goes_up { up } else { down };
        if next != self.value {
            self.trial = Some((std::mem::replace(&mut self.value, next), throughput));
        }
        cut_kept
    }

    fn turn_back(&mut self, before: usize, went_up: bool) {
        (self.value, self.goes_up, self.resting) = (before, !went_up, self.next_rest);
        self.next_rest = (self.next_rest * 2).min(LONGEST_REST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value that is in use most, and the average throughput, on a server that can do `knee` things at once.
    fn climb(start: usize, knee: usize) -> (usize, f64) {
        let mut climber = Climber::new(start, Margins { up: 1.1, down: 0.97 });
        let mut values = Vec::new();
        for _ in 0..400 {
            values.push(climber.value());
            climber.observe(climber.value().min(knee) as f64, 1..=40);
        }
        let average = values.iter().map(|&value| value.min(knee) as f64).sum::<f64>() / 400.0;
        values.sort_unstable();
        (values[200], average / knee as f64)
    }

    #[test]
    fn a_wary_one_follows_a_real_gain_but_not_a_load_that_rises_by_itself() {
        let highest = |throughput: fn(usize, i32) -> f64| {
            let mut climber = Climber::new(2, Margins { up: 1.1, down: 0.97 }).wary();
            let step = |window| {
                climber.observe(throughput(climber.value(), window), 2..=18);
                climber.value()
            };
            (0..20).map(step).max()
        };
        assert_eq!(highest(|value, _| value as f64), Some(18));
        assert_eq!(highest(|_, window| 1.3_f64.powi(window)), Some(3));
    }

    #[test]
    fn it_settles_near_the_knee_from_either_side_and_trials_cost_little() {
        for (start, knee) in [(40, 4), (2, 16), (2, 2)] {
            let (usual, share) = climb(start, knee);
            assert!((knee..=knee * 3 / 2).contains(&usual) && share > 0.97, "{start} {knee}: {usual} {share}");
        }
    }
}
