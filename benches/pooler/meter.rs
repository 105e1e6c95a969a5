//! A pooler's CPU time and memory, from Linux's /proc. Elsewhere these figures are left out.

use std::fs::read_to_string;
use std::pin::pin;
use std::time::Duration;

/// The unit of /proc/PID/stat.
const TICKS_PER_SECOND: f64 = 100.0;
/// Fewer ticks than this are mostly rounding, and are not reported.
const LEAST_TICKS: f64 = 5.0;

pub struct Usage {
    pub cpu_seconds: Option<f64>,
    pub peak_kib: Option<f64>,
}

/// What the pooler uses while `work` runs.
pub async fn during<T>(pooler: Option<u32>, work: impl Future<Output = T>) -> (T, Usage) {
    let before = cpu_ticks(pooler);
    let mut work = pin!(work);
    let mut peak_kib = None;
    loop {
        let finished = tokio::time::timeout(Duration::from_millis(50), &mut work).await;
        peak_kib = peak_kib.into_iter().chain(memory_kib(pooler)).reduce(f64::max);
        if let Ok(result) = finished {
            let ticks = cpu_ticks(pooler).zip(before).map(|(after, before)| after - before);
            let cpu_seconds = ticks.filter(|&ticks| ticks >= LEAST_TICKS).map(|ticks| ticks / TICKS_PER_SECOND);
            return (result, Usage { cpu_seconds, peak_kib });
        }
    }
}

/// Resident memory that no file backs, so the size of the binary does not count.
pub fn memory_kib(pooler: Option<u32>) -> Option<f64> {
    kib(&format!("{}/status", pooler?), "RssAnon")
}

pub fn kib(file: &str, name: &str) -> Option<f64> {
    field(file, name)?.strip_suffix(" kB")?.parse().ok()
}

/// The value on a `name: value` line of a file in /proc.
pub fn field(file: &str, name: &str) -> Option<String> {
    let text = read_to_string(format!("/proc/{file}")).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().into())
}

/// User and system time of all threads.
fn cpu_ticks(pooler: Option<u32>) -> Option<f64> {
    let stat = read_to_string(format!("/proc/{}/stat", pooler?)).ok()?;
    let fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().ok()).sum()
}
