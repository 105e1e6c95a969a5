//! One app worker: a client-side pool, and a burst of requests that share it. Nothing is retried.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Context;
use deadpool_postgres::{Manager, Pool};
use futures_util::future::join_all;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::time::timeout;
use tokio_postgres::{Client, Config, NoTls};

use crate::outcome::Outcome;
use crate::shop::Request;

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, clap::Args)]
pub struct Load {
    /// Connections in each worker's own pool
    #[arg(long, default_value = "10")]
    pub connections: NonZeroUsize,
    /// Requests that reach each worker in one burst
    #[arg(long, default_value = "50")]
    pub requests: NonZeroUsize,
}

pub struct Worker {
    pool: Pool,
    requests: usize,
}

impl Worker {
    pub fn new(database: &Config, load: Load) -> anyhow::Result<Self> {
        let pool = Pool::builder(Manager::new(database.clone(), NoTls)).max_size(load.connections.get()).build()?;
        Ok(Self { pool, requests: load.requests.get() })
    }

    /// The same seed gives the same requests. Latency includes waiting for a connection, and logging in.
    pub async fn burst(&self, seed: u64) -> Outcome {
        let mut random = StdRng::seed_from_u64(seed);
        let start = Instant::now();
        let requests = (0..self.requests).map(|_| Request::draw(&mut random)).map(|request| async move {
            timeout(DEADLINE, self.serve(request)).await??;
            Ok(start.elapsed())
        });
        join_all(requests).await.into_iter().collect()
    }

    async fn serve(&self, request: Request) -> anyhow::Result<()> {
        Ok(request.run(&mut self.pool.get().await?).await?)
    }
}

/// A connection outside any pool.
pub async fn connect(database: &Config) -> anyhow::Result<Client> {
    let (client, connection) = database.connect(NoTls).await.context("cannot connect to the database")?;
    tokio::spawn(connection);
    Ok(client)
}
