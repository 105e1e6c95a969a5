//! Measures pgsluice beside direct PostgreSQL and other poolers, all on loopback, and prints a Markdown table.
//!
//! Every run gets a fresh pooler and a tidied database. Contenders take turns in rotating order, so that drift in the
//! machine's speed falls on all alike. To add a workload, add an entry to `workloads.rs`.

mod client;
mod contender;
mod delay;
mod expiry;
mod load;
mod meter;
mod options;
mod plot;
mod postgres;
mod process;
mod report;
mod retry;
mod sample;
mod setup;
mod tls;
mod workloads;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use contender::{Contender, Kind};
use load::{Load, Run};
use options::Options;
use postgres::Postgres;
use sample::{Outcome, Sample};
use workloads::Workload;

/// What a run may take beyond its load, to log thousands of clients in and to drain them.
const GRACE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    // `cargo bench` passes this flag and `cargo test` does not.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let options = Options::parse();
    if options.workloads.iter().any(|name| name == "list") {
        report::list(&workloads::all());
        return Ok(());
    }
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // Dropping the comparison stops its servers and removes their files.
    let finished = tokio::select! {
        result = compare(&options) => Some(result),
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
        _ = hangup.recv() => None,
    };
    finished.context("interrupted")?
}

async fn compare(options: &Options) -> Result<()> {
    let workloads = workloads::select(&options.workloads)?;
    let contenders = options.contenders()?;
    process::raise_file_limit()?;
    let postgres = Postgres::start().await?;
    if !workloads.is_empty() {
        report::heading(options, &postgres, &contenders).await?;
    }

    let mut goodput = Vec::new();
    let mut failed = Vec::new();
    for workload in &workloads {
        let outcomes = take_turns(options, &postgres, workload, &contenders).await;
        report::rows(workload, &contenders, &outcomes);
        for (contender, outcome) in contenders.iter().zip(&outcomes) {
            match (outcome, &workload.load) {
                (Outcome::Failed(_), _) if matches!(contender.kind, Kind::Pgsluice(_)) => {
                    failed.push(format!("{} on {}", contender.name, workload.name));
                }
                (Outcome::Measured(Sample { rate: Some(rate), .. }), &Load::Overload(offered)) => {
                    let served = rate / load::capacity(&postgres).await?;
                    goodput.push(plot::Point { contender: &contender.name, offered, served });
                }
                _ => {}
            }
        }
    }
    if !goodput.is_empty() {
        options.write_plot("overload.svg", &plot::overload(&goodput)?)?;
    }
    if options.workloads.iter().any(|name| name == expiry::NAME || name == "all") {
        expiry::run(options, &postgres).await?;
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// One outcome for each contender. One that fails a round has failed the workload, and runs no more rounds.
async fn take_turns(options: &Options, postgres: &Postgres, workload: &Workload, all: &[Contender]) -> Vec<Outcome> {
    let mut results: Vec<Result<Vec<Sample>>> = all.iter().map(|_| Ok(Vec::new())).collect();
    for round in 0..options.rounds as usize {
        for turn in (0..all.len()).map(|place| (round + place) % all.len()) {
            let Ok(samples) = &mut results[turn] else { continue };
            if matches!(all[turn].kind, Kind::Direct) && workload.setup.poolers_only {
                continue;
            }
            match retry::if_peer(all[turn].is_peer(), async || run_once(options, postgres, workload, &all[turn]).await)
                .await
            {
                Ok(sample) => samples.push(sample),
                Err(error) => results[turn] = Err(error),
            }
        }
    }
    results.into_iter().map(Outcome::of).collect()
}

async fn run_once(options: &Options, postgres: &Postgres, workload: &Workload, who: &Contender) -> Result<Sample> {
    postgres.tidy(&workload.setup).await?;
    let target = who.start(postgres, &workload.setup).await?;
    let length = Duration::from_secs(options.seconds.into());
    let run = Run {
        postgres,
        address: &target.address,
        databases: workload.setup.databases(),
        pooler: target.pid(),
        peer: who.is_peer(),
        length,
    };
    let limit = 2 * length + GRACE;
    timeout(limit, workload.load.run(&run)).await.with_context(|| format!("hung for {} s", limit.as_secs()))?
}
