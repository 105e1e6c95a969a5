//! The ways to put load on a contender. Each warms it up, then measures.

mod beside;
mod idle;
mod looping;
mod notify;
mod overload;
mod pgbench;
mod request;

use std::time::Duration;

use anyhow::Result;

use crate::client::Address;
use crate::postgres::Postgres;
use crate::sample::Sample;
pub use overload::capacity;
pub use request::Request;

/// Long enough to fill a pool.
const WARM_UP: Duration = Duration::from_secs(1);

pub enum Load {
    /// pgbench's flags, and scripts with their weights.
    Pgbench(&'static str, Vec<(u32, String)>),
    /// This many clients repeat a request as fast as it is answered.
    Looping(usize, Request),
    /// Memory for each of this many clients that have gone quiet.
    Idle(usize),
    /// Notifications to this many listeners.
    Notify(usize),
    /// Requests arrive at this multiple of the database's capacity, whether or not they are answered.
    Overload(f64),
    /// Point reads, while this many other clients repeat a request.
    Beside(usize, Request),
}

/// One run of one contender.
pub struct Run<'a> {
    pub postgres: &'a Postgres,
    pub address: &'a Address,
    pub databases: Vec<String>,
    pub pooler: Option<u32>,
    pub peer: bool,
    pub length: Duration,
}

impl Run<'_> {
    /// Unmeasured time in which queues build up and admission control reacts.
    fn lead_in(&self) -> Duration {
        self.length.min(Duration::from_secs(4))
    }
}

impl Load {
    pub async fn run(&self, run: &Run<'_>) -> Result<Sample> {
        match *self {
            Self::Pgbench(flags, ref scripts) => pgbench::run(run, flags, scripts).await,
            Self::Looping(clients, request) => looping::run(run, clients, request).await,
            Self::Idle(clients) => idle::run(run, clients).await,
            Self::Notify(listeners) => notify::run(run, listeners).await,
            Self::Overload(times) => overload::run(run, times).await,
            Self::Beside(others, request) => beside::run(run, others, request).await,
        }
    }
}
