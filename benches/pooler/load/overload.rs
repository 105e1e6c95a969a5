//! Open-loop load: requests arrive at random, whatever became of the earlier ones, and hang up when they tire of
//! waiting. Only an answer that comes in time counts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::looping::{self, Crowd};
use super::{Request, Run, WARM_UP};
use crate::client::{Address, Client, Refused};
use crate::meter;
use crate::postgres::Postgres;
use crate::sample::Sample;
use crate::setup::{APP, POOL_SIZE, cores};

/// Tens of milliseconds of CPU, with a parameter so that no two requests can share an answer.
const HEAVY: Request = Request::Query("SELECT count(md5((n + :aid)::text)) FROM generate_series(1, 40000) n");
const PATIENCE: Duration = Duration::from_secs(1);

/// Requests a second that PostgreSQL serves at best. Measured once, so that all contenders are offered the same.
pub async fn capacity(postgres: &Postgres) -> Result<f64> {
    static CAPACITY: OnceCell<f64> = OnceCell::const_new();
    let measure = async || {
        let length = Duration::from_secs(3);
        let direct = Run {
            postgres,
            address: &postgres.address,
            databases: vec![APP.into()],
            pooler: None,
            peer: false,
            length,
        };
        anyhow::Ok(looping::run(&direct, POOL_SIZE.min(2 * cores()), HEAVY).await?.rate.unwrap_or_default())
    };
    CAPACITY.get_or_try_init(measure).await.copied()
}

pub async fn run(run: &Run<'_>, times: f64) -> Result<Sample> {
    let capacity = capacity(run.postgres).await?;
    let mut first = Crowd::connect(run, 2).await?;
    first.repeat(HEAVY, WARM_UP, Duration::ZERO).await?;
    let app = Arc::new(App { address: run.address.clone(), idle: Mutex::new(first.clients) });

    let (answers, usage) = meter::during(run.pooler, arrivals(run, &app, capacity * times)).await;
    let sample = Sample::new(answers.len(), run.length, &answers, &usage);
    let note = sample.rate.map(|rate| (100.0 * rate / capacity, "% of capacity"));
    // The pooler's CPU went to refusals and logins as much as to answers.
    Ok(Sample { cpu_us: None, note, ..sample })
}

/// The latencies of the timely answers that came in the measured time. Arrivals go on to its very end.
async fn arrivals(run: &Run<'_>, app: &Arc<App>, rate: f64) -> Vec<Duration> {
    let mut due = Instant::now();
    let measured = due + run.lead_in()..due + run.lead_in() + run.length;
    let mut requests = JoinSet::new();
    while due < measured.end {
        sleep_until(due).await;
        let (app, measured) = (Arc::clone(app), measured.clone());
        requests.spawn(async move {
            timeout_at(due + PATIENCE, app.request()).await.ok()?.ok()?;
            let latency = due.elapsed();
            (latency <= PATIENCE && measured.contains(&Instant::now())).then_some(latency)
        });
        due += Duration::from_secs_f64(-(1.0 - rand::random::<f64>()).ln() / rate);
    }
    requests.join_all().await.into_iter().flatten().collect()
}

/// Like an application with an unbounded pool of its own: it logs in only when no connection is idle.
struct App {
    address: Address,
    idle: Mutex<Vec<Client>>,
}

impl App {
    async fn request(&self) -> Result<()> {
        let idle = self.idle.lock().pop();
        let mut client = match idle {
            Some(client) => client,
            None => Client::connect(&self.address, APP).await?,
        };
        let result = HEAVY.send(&mut client, &self.address).await;
        if result.as_ref().err().is_none_or(|error| error.is::<Refused>()) {
            self.idle.lock().push(client);
        }
        result
    }
}
