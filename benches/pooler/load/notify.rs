//! Fan-out: one client notifies, and does so again once every listener has heard. A delivery counts as a transaction.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::looping::Crowd;
use super::{Run, WARM_UP};
use crate::client::Client;
use crate::meter;
use crate::sample::Sample;
use crate::setup::APP;

const LOST_AFTER: Duration = Duration::from_secs(5);

pub async fn run(run: &Run<'_>, listeners: usize) -> Result<Sample> {
    let mut sender = Client::connect(run.address, APP).await?;
    let mut listeners = Crowd::connect(run, listeners).await?.clients;
    try_join_all(listeners.iter_mut().map(|listener| listener.query("LISTEN news"))).await?;
    broadcast(&mut sender, &mut listeners, WARM_UP).await?;
    let started = Instant::now();
    let (latencies, usage) = meter::during(run.pooler, broadcast(&mut sender, &mut listeners, run.length)).await;
    let latencies = latencies?;
    Ok(Sample::new(latencies.len(), started.elapsed(), &latencies, &usage))
}

async fn broadcast(sender: &mut Client, listeners: &mut [Client], length: Duration) -> Result<Vec<Duration>> {
    let started = Instant::now();
    let mut latencies = Vec::new();
    while started.elapsed() < length {
        let sent = Instant::now();
        let heard = listeners.iter_mut().map(async |listener| listener.notification().await.map(|()| sent.elapsed()));
        let round = async { tokio::try_join!(sender.query("NOTIFY news, 'something changed'"), try_join_all(heard)) };
        latencies.extend(timeout(LOST_AFTER, round).await.context("a notification did not arrive")??.1);
    }
    Ok(latencies)
}
