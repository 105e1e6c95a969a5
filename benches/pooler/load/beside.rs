//! The latency of a light load of point reads, while other clients make trouble. Those others may be refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::looping::Crowd;
use super::{Request, Run, WARM_UP};
use crate::sample::Sample;

const READERS: usize = 20;
const READ: Request = Request::Prepared(1);
const PAUSE: Duration = Duration::from_millis(50);

pub async fn run(run: &Run<'_>, others: usize, request: Request) -> Result<Sample> {
    let mut readers = Crowd::connect(run, READERS).await?;
    readers.repeat(READ, WARM_UP, PAUSE).await?;

    let served = Arc::new(AtomicU32::new(0));
    let mut trouble = JoinSet::new();
    for mut client in Crowd::connect(run, others).await?.clients {
        let (address, served) = (run.address.clone(), Arc::clone(&served));
        trouble.spawn(async move {
            loop {
                match request.send(&mut client, &address).await {
                    Ok(()) => _ = served.fetch_add(1, Relaxed),
                    Err(_) => sleep(PAUSE).await,
                }
            }
        });
    }
    sleep(run.lead_in()).await;

    served.store(0, Relaxed);
    let started = Instant::now();
    let sample = readers.measure(run, READ, PAUSE).await?;
    let rate = f64::from(served.load(Relaxed)) / started.elapsed().as_secs_f64();
    // The pooler's CPU went mostly to the others, so it says nothing about a read.
    Ok(Sample { cpu_us: None, note: Some((rate, "a second for the other clients")), ..sample })
}
