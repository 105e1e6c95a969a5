//! SHOW STATS and its kin: each database's totals, and its averages over the last minute or two.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Console;
use super::table::{Cell, Row, row};
use crate::pool::Totals;

const PERIOD: Duration = Duration::from_secs(60);
/// As SHOW TOTALS names the figures of `in_all` and `on_average`.
const NAMES: [&str; 11] = [
    "server_assignment_count",
    "xact_count",
    "query_count",
    "client_bytes",
    "server_bytes",
    "xact_time",
    "query_time",
    "wait_time",
    "ps_client_parse_count",
    "ps_server_parse_count",
    "ps_bind_count",
];

type Sample = (Instant, HashMap<String, Totals>);

/// The last two samples. Averages run from the older one until now.
pub struct History(Mutex<[Sample; 2]>);

impl Default for History {
    fn default() -> Self {
        Self(Mutex::new([(); 2].map(|()| (Instant::now(), HashMap::new()))))
    }
}

pub async fn keep_history(console: Arc<Console>) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let totals = console.frontend.pools.traffic().into_iter().map(|(name, traffic)| (name, traffic.totals()));
        let sample = (Instant::now(), totals.collect());
        let [older, newer] = &mut *console.history.0.lock();
        *older = std::mem::replace(newer, sample);
    }
}

struct Figures {
    total: Totals,
    recent: Totals,
    period: Duration,
}

/// Parse and Bind messages are not counted.
fn cells(counted: [u64; 8]) -> Row {
    counted.map(Cell::from).into_iter().chain([Cell::Null, Cell::Null, Cell::Null]).collect()
}

impl Figures {
    fn in_all(&self) -> Row {
        let Totals { assignments, transactions, requests, received, sent, transaction_time, request_time, wait_time } =
            self.total;
        cells([assignments, transactions, requests, received, sent, transaction_time, request_time, wait_time])
    }

    /// Counts are for a second, and times for one transaction, query or assignment.
    fn on_average(&self) -> Row {
        let recent = &self.recent;
        let rate = |count: u64| (count as f64 / self.period.as_secs_f64()).round() as u64;
        let each = |time: u64, count: u64| time.checked_div(count).unwrap_or(0);
        cells([
            rate(recent.assignments),
            rate(recent.transactions),
            rate(recent.requests),
            rate(recent.received),
            rate(recent.sent),
            each(recent.transaction_time, recent.transactions),
            each(recent.request_time, recent.requests),
            each(recent.wait_time, recent.assignments),
        ])
    }
}

fn by_database(console: &Console) -> Vec<(String, Figures)> {
    let (traffic, history) = (console.frontend.pools.traffic(), console.history.0.lock());
    let (since, earlier) = &history[0];
    let figures = |name: &String, total: Totals| Figures {
        total,
        recent: total.combine(earlier.get(name).copied().unwrap_or_default(), u64::saturating_sub),
        period: since.elapsed(),
    };
    traffic.iter().map(|(name, traffic)| (name.clone(), figures(name, traffic.totals()))).collect()
}

fn each_database(console: &Console, cells: impl Fn(&Figures) -> Row) -> Vec<Row> {
    by_database(console).iter().map(|(name, figures)| [row![name], cells(figures)].concat()).collect()
}

pub fn stats(console: &Console) -> Vec<Row> {
    each_database(console, |figures| [figures.in_all(), figures.on_average(), row![figures.total.requests]].concat())
}

pub fn stats_totals(console: &Console) -> Vec<Row> {
    each_database(console, Figures::in_all)
}

pub fn stats_averages(console: &Console) -> Vec<Row> {
    each_database(console, Figures::on_average)
}

pub fn totals(console: &Console) -> Vec<Row> {
    let nothing = Figures { total: Totals::default(), recent: Totals::default(), period: PERIOD };
    let all = by_database(console).into_iter().fold(nothing, |sum, (_, more)| Figures {
        total: sum.total.plus(more.total),
        recent: sum.recent.plus(more.recent),
        ..more
    });
    let named = |(prefix, cells): (&'static str, Row)| {
        NAMES.iter().zip(cells).map(move |(name, cell)| row![format!("{prefix}_{name}"), cell])
    };
    [("total", all.in_all()), ("avg", all.on_average())].into_iter().flat_map(named).collect()
}
