//! Prints the results as Markdown, a workload at a time, so that an interrupted run keeps what it had.

use std::path::Path;

use anyhow::Result;

use crate::contender::{Contender, Kind};
use crate::options::Options;
use crate::postgres::{Postgres, SETTINGS};
use crate::process::output_of;
use crate::sample::{Outcome, Sample};
use crate::setup::{POOL_SIZE, cores};
use crate::workloads::Workload;
use crate::{expiry, meter};

/// A title, its figure, and how to pick the better of two.
type Column = (&'static str, fn(&Sample) -> Option<f64>, fn(f64, f64) -> f64);

const COLUMNS: [Column; 5] = [
    ("Per second", |sample| sample.rate, f64::max),
    ("p50, ms", |sample| sample.p50_ms, f64::min),
    ("p99, ms", |sample| sample.p99_ms, f64::min),
    ("CPU each, µs", |sample| sample.cpu_us, f64::min),
    ("Memory, KiB", |sample| sample.memory_kib, f64::min),
];

pub fn list(workloads: &[Workload]) {
    for Workload { name, about, core, .. } in workloads {
        println!("{name:<14} {} {about}", if *core { '*' } else { ' ' });
    }
    println!("{:<16} {}", expiry::NAME, expiry::ABOUT);
    println!("\n* is in the core set. A name also selects those that it starts, up to a dash: `overload`, `copy`.");
}

pub async fn heading(options: &Options, postgres: &Postgres, contenders: &[Contender]) -> Result<()> {
    use std::env::consts::{ARCH, OS};
    let processor = meter::field("cpuinfo", "model name").unwrap_or(ARCH.into());
    let memory = meter::kib("meminfo", "MemTotal").map(|kib| format!(", {:.0} GiB", kib / f64::from(1 << 20)));
    let (memory, kernel) = (memory.unwrap_or_default(), output_of("uname", &["-r"]).await?);
    println!("- Machine: {} cores of {processor}{memory}, {OS} {kernel}; it also runs the clients", cores());
    println!("- Server: {}, with {}", version(&postgres.bin.join("postgres")).await, SETTINGS.join(", "));
    for contender in contenders {
        let Some(binary) = &contender.binary else { continue };
        let extra = match &contender.kind {
            Kind::Pgsluice(extra) if contender.name != "pgsluice" => format!(", with `{extra}`"),
            _ => String::new(),
        };
        println!("- {}: {}{extra}", contender.name, version(binary).await);
    }
    println!("- Unless a workload differs: loopback TCP, SCRAM, transaction mode, a pool of {POOL_SIZE}");
    println!("- Medians of {} × {} s. CPU and peak memory are the pooler's own", options.rounds, options.seconds);
    if contenders.iter().any(Contender::is_peer) {
        println!("- In brackets: the ratio to the best peer in that column. A peer's failed run is tried again twice");
    }
    println!("\n| Workload | Contender | {} | Note |", COLUMNS.map(|(title, ..)| title).join(" | "));
    println!("|---|---|{}---|", "--:|".repeat(COLUMNS.len()));
    Ok(())
}

pub fn rows(workload: &Workload, contenders: &[Contender], outcomes: &[Outcome]) {
    let results = || contenders.iter().zip(outcomes);
    let peers = || {
        results().filter_map(|(contender, outcome)| match outcome {
            Outcome::Measured(sample) if contender.is_peer() => Some(sample),
            _ => None,
        })
    };
    for (contender, outcome) in results() {
        let (cells, note) = match outcome {
            Outcome::Skipped => continue,
            Outcome::Failed(error) => (COLUMNS.map(|_| "failed".into()), one_line(&format!("{error:#}"))),
            Outcome::Measured(sample) => {
                let cells = COLUMNS.map(|(_, figure, better)| {
                    let best = peers().filter_map(figure).reduce(better);
                    cell(figure(sample), best.filter(|_| matches!(contender.kind, Kind::Pgsluice(_))))
                });
                (cells, sample.note.map(|(value, meaning)| format!("{} {meaning}", number(value))).unwrap_or_default())
            }
        };
        println!("| {} | {} | {} | {note} |", workload.name, contender.name, cells.join(" | "));
    }
}

fn cell(value: Option<f64>, best: Option<f64>) -> String {
    match (value, best) {
        (Some(value), Some(best)) if best > 0.0 => format!("{} ({:.2}×)", number(value), value / best),
        (Some(value), _) => number(value),
        (None, _) => "–".into(),
    }
}

/// Three significant digits, or the whole number.
fn number(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "/").chars().take(300).collect()
}

async fn version(binary: &Path) -> String {
    let text = output_of(binary, &["--version"]).await.unwrap_or_default();
    text.lines().next().unwrap_or("unknown version").into()
}
