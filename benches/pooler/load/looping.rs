//! Closed-loop load: each client sends its next request when the last is answered. Any error fails the run.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;

use super::{Request, Run, WARM_UP};
use crate::client::{Address, Client};
use crate::sample::Sample;
use crate::{meter, retry};

pub async fn run(run: &Run<'_>, clients: usize, request: Request) -> Result<Sample> {
    let mut crowd = Crowd::connect(run, clients).await?;
    crowd.repeat(request, WARM_UP, Duration::ZERO).await?;
    crowd.measure(run, request, Duration::ZERO).await
}

pub struct Crowd {
    pub clients: Vec<Client>,
    address: Address,
}

impl Crowd {
    /// Clients that have logged in and run one query, spread over the run's databases.
    pub async fn connect(run: &Run<'_>, clients: usize) -> Result<Self> {
        const AT_ONCE: usize = 50;
        let login = async |database: &str| {
            let mut client = Client::connect(run.address, database).await?;
            client.query("SELECT 1").await?;
            anyhow::Ok(client)
        };
        let databases = run.databases.iter().cycle().take(clients);
        let logins = databases.map(|database| retry::if_peer(run.peer, async || login(database).await));
        let clients = stream::iter(logins).buffer_unordered(AT_ONCE).try_collect().await?;
        Ok(Self { clients, address: run.address.clone() })
    }

    pub async fn measure(&mut self, run: &Run<'_>, request: Request, pause: Duration) -> Result<Sample> {
        let started = Instant::now();
        let (latencies, usage) = meter::during(run.pooler, self.repeat(request, run.length, pause)).await;
        let latencies = latencies?;
        Ok(Sample::new(latencies.len(), started.elapsed(), &latencies, &usage))
    }

    /// Requests in flight at the end are waited for, so that the slowest are not left out. `pause` is a mean.
    pub async fn repeat(&mut self, request: Request, length: Duration, pause: Duration) -> Result<Vec<Duration>> {
        let end = Instant::now() + length;
        let mut tasks = JoinSet::new();
        for mut client in self.clients.drain(..) {
            let address = self.address.clone();
            tasks.spawn(async move {
                let mut latencies = Vec::new();
                while Instant::now() < end {
                    if !pause.is_zero() {
                        tokio::time::sleep(pause.mul_f64(rand::random_range(0.0..2.0))).await;
                    }
                    let sent = Instant::now();
                    request.send(&mut client, &address).await?;
                    latencies.push(sent.elapsed());
                }
                anyhow::Ok((client, latencies))
            });
        }
        let mut all = Vec::new();
        while let Some(task) = tasks.join_next().await {
            let (client, latencies) = task??;
            self.clients.push(client);
            all.extend(latencies);
        }
        Ok(all)
    }
}
