//! A herd of app workers, each with its own connection pool, whose requests all arrive at once.
//!
//! It is an ordinary tokio-postgres and deadpool application: all it knows of pgsluice is `DATABASE_URL`.

#[path = "herd/compare.rs"]
mod compare;
#[path = "herd/outcome.rs"]
mod outcome;
#[path = "herd/shop.rs"]
mod shop;
#[path = "herd/worker.rs"]
mod worker;

use std::num::NonZeroUsize;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tokio_postgres::Config;

use worker::{Load, Worker};

/// Sends bursts of a small shop's requests to DATABASE_URL. Its tables are in the schema `herd`.
#[derive(Parser)]
enum Command {
    /// Send one burst to DIRECT_URL, then the same one to DATABASE_URL, and show both outcomes
    Compare {
        /// App workers
        #[arg(long, default_value = "40")]
        workers: NonZeroUsize,
        #[command(flatten)]
        load: Load,
    },
    /// Be one worker, and send bursts until stopped
    Work {
        /// Seconds between bursts
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        every: u32,
        #[command(flatten)]
        load: Load,
    },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    let database = url_from("DATABASE_URL")?;
    match command {
        Command::Compare { workers, load } => {
            compare::run(&url_from("DIRECT_URL")?, &database, workers.get(), load).await
        }
        Command::Work { every, load } => {
            // A container's first process ignores the signals that it does not handle.
            let mut terminate = signal(SignalKind::terminate())?;
            tokio::select! {
                result = work(&database, Duration::from_secs(every.into()), load) => result,
                _ = terminate.recv() => Ok(()),
                _ = tokio::signal::ctrl_c() => Ok(()),
            }
        }
    }
}

fn url_from(variable: &'static str) -> anyhow::Result<Config> {
    std::env::var(variable).context(variable)?.parse().context(variable)
}

async fn work(database: &Config, period: Duration, load: Load) -> anyhow::Result<()> {
    shop::create(&worker::connect(database).await?).await?;
    let worker = Worker::new(database, load)?;
    loop {
        // Going by the wall clock makes every worker fire at the same moment, as cron jobs do.
        let into_period = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() % period.as_nanos();
        tokio::time::sleep(period - Duration::from_nanos(into_period.try_into()?)).await;
        println!("{}", worker.burst(rand::random()).await);
    }
}
