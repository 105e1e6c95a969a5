//! Load from pgbench. Throughput comes from its summary and percentiles from its sampled log.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Run, WARM_UP};
use crate::meter;
use crate::postgres::ACCOUNTS;
use crate::process::output;
use crate::sample::Sample;
use crate::setup::cores;

/// Enough for a p99, and too few for the logging to slow pgbench.
const LOGGED: f64 = 20_000.0;

pub async fn run(run: &Run<'_>, flags: &str, scripts: &[(u32, String)]) -> Result<Sample> {
    let folder = tempfile::tempdir()?;
    let mut files = Vec::new();
    for (n, (weight, script)) in scripts.iter().enumerate() {
        fs::write(folder.path().join(format!("{n}.sql")), format!("\\set aid random(1, {ACCOUNTS})\n{script}\n"))?;
        files.push(format!("--file={n}.sql@{weight}"));
    }
    let pgbench = |limit: String| {
        let mut command = run.address.pgbench(&run.postgres.bin);
        command.current_dir(&folder).args(flags.split(' ')).args(&files).arg("--no-vacuum");
        command.args([format!("--jobs={}", cores().div_ceil(2)), limit]);
        command
    };

    // pgbench's time limit includes its first logins, so slow ones, such as 200 new backends, need an allowance.
    let started = Instant::now();
    output(pgbench("--transactions=1".into())).await?;
    let logins = started.elapsed().mul_f64(1.5);
    let timed = |length: Duration| pgbench(format!("--time={}", (length + logins).as_secs()));

    let expected = figure(&output(timed(WARM_UP)).await?, "tps = ")? * run.length.as_secs_f64();
    let mut measured = timed(run.length);
    measured.args(["--log", "--log-prefix=log", &format!("--sampling-rate={}", (LOGGED / expected).min(1.0))]);
    let (summary, usage) = meter::during(run.pooler, output(measured)).await;
    let summary = summary?;
    let done = figure(&summary, "actually processed: ")?;
    ensure!(done > 0.0, "no transaction finished");

    let mut latencies = Vec::new();
    for file in fs::read_dir(&folder)?.flatten().filter(|file| file.file_name().to_string_lossy().starts_with("log")) {
        for line in fs::read_to_string(file.path())?.lines() {
            let micros = line.split(' ').nth(2).and_then(|field| field.parse().ok());
            latencies.push(Duration::from_micros(micros.with_context(|| format!("pgbench logged `{line}`"))?));
        }
    }
    // pgbench's own rate leaves out the first logins.
    let elapsed = Duration::try_from_secs_f64(done / figure(&summary, "tps = ")?)?;
    Ok(Sample::new(done as usize, elapsed, &latencies, &usage))
}

fn figure(summary: &str, label: &str) -> Result<f64> {
    let word = summary.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).with_context(|| format!("pgbench did not print `{label}`"))
}
