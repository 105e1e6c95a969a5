//! The figures of one run, and their medians over the rounds.

use std::time::Duration;

use anyhow::Result;

use crate::meter::Usage;

/// A figure that does not apply is `None`.
#[derive(Default)]
pub struct Sample {
    /// Transactions a second.
    pub rate: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    /// For each transaction.
    pub cpu_us: Option<f64>,
    pub memory_kib: Option<f64>,
    /// One more figure, and what it means.
    pub note: Option<(f64, &'static str)>,
}

impl Sample {
    pub fn new(done: usize, elapsed: Duration, latencies: &[Duration], usage: &Usage) -> Self {
        let mut latencies: Vec<f64> = latencies.iter().map(|latency| latency.as_secs_f64() * 1e3).collect();
        Self {
            rate: Some(done as f64 / elapsed.as_secs_f64()),
            p50_ms: quantile(&mut latencies, 0.5),
            p99_ms: quantile(&mut latencies, 0.99),
            cpu_us: usage.cpu_seconds.filter(|_| done > 0).map(|seconds| seconds * 1e6 / done as f64),
            memory_kib: usage.peak_kib,
            note: None,
        }
    }
}

pub enum Outcome {
    Measured(Sample),
    Failed(anyhow::Error),
    Skipped,
}

impl Outcome {
    pub fn of(rounds: Result<Vec<Sample>>) -> Self {
        let samples = match rounds {
            Ok(samples) if samples.is_empty() => return Self::Skipped,
            Ok(samples) => samples,
            Err(error) => return Self::Failed(error),
        };
        let median =
            |figure: fn(&Sample) -> Option<f64>| quantile(&mut Vec::from_iter(samples.iter().filter_map(figure)), 0.5);
        Self::Measured(Sample {
            rate: median(|sample| sample.rate),
            p50_ms: median(|sample| sample.p50_ms),
            p99_ms: median(|sample| sample.p99_ms),
            cpu_us: median(|sample| sample.cpu_us),
            memory_kib: median(|sample| sample.memory_kib),
            note: median(|sample| Some(sample.note?.0)).zip(samples[0].note.map(|(_, meaning)| meaning)),
        })
    }
}

/// Interpolates between the two nearest values.
fn quantile(values: &mut [f64], share: f64) -> Option<f64> {
    values.sort_unstable_by(f64::total_cmp);
    let place = values.len().checked_sub(1)? as f64 * share;
    let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
    Some(below + (above - below) * place.fract())
}
