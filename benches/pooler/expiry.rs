//! Database load over time when keys that were filled together expire together, with each defence off and on.
//!
//! Every answer carries the time at which the database ran it, so the distinct answers are the database's work.

use std::collections::HashSet;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::client::Address;
use crate::contender::{Contender, Kind};
use crate::options::Options;
use crate::plot;
use crate::postgres::Postgres;
use crate::setup::{APP, Setup};

pub const NAME: &str = "expiry";
pub const ABOUT: &str = "database load as 100 keys expire together, with each defence off and on";

const KEYS: u32 = 100;
const CLIENTS: u32 = 40;
/// The mean, between one client's reads.
const PAUSE: Duration = Duration::from_millis(20);
const LENGTH: Duration = Duration::from_millis(6500);
const STEP: Duration = Duration::from_millis(100);

/// A name, the hint, `ttl_jitter` and `refresh_ahead`.
const DEFENCES: [(&str, &str, f64, bool); 6] = [
    ("no cache", "ttl=0s", 0.0, false),
    ("single flight only", "ttl=2s", 0.0, false),
    ("with jitter", "ttl=2s", 0.3, false),
    ("with refresh-ahead", "ttl=2s", 0.0, true),
    ("with stale", "ttl=2s stale=10s", 0.0, false),
    ("with all three", "ttl=2s stale=10s", 0.3, true),
];

/// Times are since the Unix epoch, on the one clock that the database and the clients share.
struct Answer {
    key: u32,
    asked: Duration,
    ran: Duration,
}

pub async fn run(options: &Options, postgres: &Postgres) -> Result<()> {
    println!("\n| Defence | Statements a second | At the peak | Reads that waited for the database |");
    println!("|---|--:|--:|--:|");
    let (setup, mut series) = (Setup::default(), Vec::new());
    postgres.tidy(&setup).await?;
    for (name, hint, jitter, refresh_ahead) in DEFENCES {
        let settings = json!({"cache": {"ttl_jitter": jitter, "refresh_ahead": refresh_ahead}});
        let pooler = Contender::pooler(name, Kind::Pgsluice(settings), &options.pgsluice)?;
        let target = pooler.start(postgres, &setup).await?;
        let (start, answers) = read_keys(&target.address, hint).await?;

        let mut rates = vec![0.0; LENGTH.div_duration_f64(STEP).round() as usize];
        let executions: HashSet<_> = answers.iter().map(|answer| (answer.key, answer.ran)).collect();
        for since in executions.iter().filter_map(|(_, ran)| ran.checked_sub(start)) {
            let rate = rates.get_mut(since.div_duration_f64(STEP) as usize);
            rate.into_iter().for_each(|rate| *rate += 1.0 / STEP.as_secs_f64());
        }
        let (mean, peak) = (rates.iter().sum::<f64>() / rates.len() as f64, rates.iter().copied().fold(0.0, f64::max));
        let waited = answers.iter().filter(|answer| answer.ran >= answer.asked).count();
        println!("| {name} | {mean:.0} | {peak:.0} | {waited} of {} |", answers.len());
        series.push((name, rates));
    }
    options.write_plot("expiry.svg", &plot::expiry(&series, STEP.as_secs_f64())?)
}

/// Fills every key at once, and then reads them at random. Returns when the reading began.
async fn read_keys(address: &Address, hint: &str) -> Result<(Duration, Vec<Answer>)> {
    let clients = try_join_all((0..CLIENTS).map(|_| connect(address))).await?;
    // Opens the backends with other keys, so that the fills are not spread out by that.
    for keys in [KEYS..2 * KEYS, 0..KEYS] {
        try_join_all(keys.zip(clients.iter().cycle()).map(|(key, client)| read(client, key, hint))).await?;
    }
    let (start, end) = (UNIX_EPOCH.elapsed()?, Instant::now() + LENGTH);
    let keep_reading = async |client| {
        let mut answers = Vec::new();
        while Instant::now() < end {
            tokio::time::sleep(PAUSE.mul_f64(rand::random_range(0.0..2.0))).await;
            answers.push(read(client, rand::random_range(0..KEYS), hint).await?);
        }
        anyhow::Ok(answers)
    };
    Ok((start, try_join_all(clients.iter().map(keep_reading)).await?.into_iter().flatten().collect()))
}

async fn connect(address: &Address) -> Result<Client> {
    let mut config = tokio_postgres::Config::new();
    config.host("127.0.0.1").port(address.port).user(APP).password(&address.password).dbname(APP);
    let (client, connection) = config.connect(NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn read(client: &Client, key: u32, hint: &str) -> Result<Answer> {
    let sql = format!(
        "SELECT extract(epoch FROM statement_timestamp()), sum(abalance) FROM pgbench_accounts \
         WHERE aid BETWEEN {key} * 1000 AND {key} * 1000 + 999 /* pgsluice: {hint} */"
    );
    let asked = UNIX_EPOCH.elapsed()?;
    let seconds = client.simple_query(&sql).await?.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
        _ => None,
    });
    Ok(Answer { key, asked, ran: Duration::from_secs_f64(seconds.context("no row")?) })
}
