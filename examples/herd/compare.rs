//! Sends the same burst directly and through the pooler, while watching the server, and prints both outcomes.

use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Config};

use crate::outcome::Outcome;
use crate::shop;
use crate::worker::{self, Load, Worker};

const SAMPLE_EVERY: Duration = Duration::from_millis(20);
const SETTLE_WITHIN: Duration = Duration::from_secs(30);

struct Run {
    outcome: Outcome,
    elapsed: Duration,
    peak_connections: i64,
}

pub async fn run(direct: &Config, pooled: &Config, workers: usize, load: Load) -> anyhow::Result<()> {
    // Opened first: the herd will leave no room for it.
    let observer = worker::connect(direct).await?;
    shop::create(&observer).await?;
    let limit: String = observer.query_one("SHOW max_connections", &[]).await?.get(0);
    println!(
        "\n{workers} app workers, each with a pool of {}, start cold and get {} requests each at once.",
        load.connections, load.requests
    );
    println!("PostgreSQL allows {limit} connections.\n");

    let at_rest = connections(&observer).await?;
    let direct = measure(&observer, direct, workers, load).await?;
    timeout(SETTLE_WITHIN, settle(&observer, at_rest))
        .await
        .context("the first herd's connections did not close")??;
    let pooled = measure(&observer, pooled, workers, load).await?;
    print(&direct, &pooled);
    Ok(())
}

async fn measure(observer: &Client, database: &Config, workers: usize, load: Load) -> anyhow::Result<Run> {
    let start = Instant::now();
    let mut bursts = JoinSet::new();
    for seed in 0..workers as u64 {
        let worker = Worker::new(database, load)?;
        // A worker that has finished keeps its connections, as a real one would.
        bursts.spawn(async move { (worker.burst(seed).await, worker) });
    }
    let mut peak_connections = 0;
    let finished = tokio::select! {
        finished = bursts.join_all() => finished,
        Err(error) = watch(observer, &mut peak_connections) => return Err(error),
    };
    let elapsed = start.elapsed();
    peak_connections = peak_connections.max(connections(observer).await?);
    let outcome = finished.into_iter().map(|(outcome, _)| outcome).fold(Outcome::default(), Outcome::merge);
    Ok(Run { outcome, elapsed, peak_connections })
}

async fn connections(observer: &Client) -> anyhow::Result<i64> {
    let others = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()";
    Ok(observer.query_typed_one(others, &[]).await?.get(0))
}

async fn watch(observer: &Client, peak: &mut i64) -> anyhow::Result<()> {
    loop {
        *peak = connections(observer).await?.max(*peak);
        sleep(SAMPLE_EVERY).await;
    }
}

async fn settle(observer: &Client, at_rest: i64) -> anyhow::Result<()> {
    while connections(observer).await? > at_rest {
        sleep(SAMPLE_EVERY).await;
    }
    Ok(())
}

fn print(direct: &Run, pooled: &Run) {
    let line = |label: &str, left: &str, right: &str| println!("  {label:<30}{left:>10}{right:>19}");
    let row = |label, value: fn(&Run) -> String| line(label, &value(direct), &value(pooled));
    line("", "direct", "through pgsluice");
    row("succeeded", |run| run.outcome.succeeded().to_string());
    row("refused: too many clients", |run| run.outcome.too_many_clients.to_string());
    row("failed otherwise", |run| run.outcome.other_failures.values().sum::<usize>().to_string());
    row("latency of successes, p50", |run| run.outcome.latency(50));
    row("latency of successes, p99", |run| run.outcome.latency(99));
    row("whole burst", |run| format!("{} ms", run.elapsed.as_millis()));
    row("peak server connections", |run| run.peak_connections.to_string());
    for (name, run) in [("direct", direct), ("through pgsluice", pooled)] {
        for (cause, count) in &run.outcome.other_failures {
            println!("  {name}, {count} failed: {cause}");
        }
    }
}
