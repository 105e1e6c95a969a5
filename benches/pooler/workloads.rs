//! The table of workloads. In any statement, `:aid` is a random account.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::load::Load::{self, Beside, Idle, Looping, Notify, Overload, Pgbench};
use crate::load::Request::{CopyIn, Login, Prepared, Query};
use crate::setup::{Setup, Tls};

const READ: &str = "SELECT abalance FROM pgbench_accounts WHERE aid = :aid;";
const HIT: &str = "\\set aid random(1, 1000)
    SELECT abalance FROM pgbench_accounts WHERE aid = :aid /* pgsluice: ttl=1m */;";
/// What asyncpg sends, as one query, when a connection goes back to its pool.
const RESET: &str = r"SELECT pg_advisory_unlock_all()\; CLOSE ALL\; UNLISTEN *\; RESET ALL;";
const INSERT: &str = "INSERT INTO events (account, note) VALUES (:aid, 'signed in');";
const COPY_OUT: &str = "COPY (SELECT repeat('x', 99) FROM generate_series(1, 100000)) TO STDOUT";
/// Peers do not carry a SET over to the next transaction, so the read must not fail without it.
const TENANT: &str = "\\set tenant random(1, 1000)
    SET app.tenant = :tenant;
    SELECT abalance, current_setting('app.tenant', true) FROM pgbench_accounts WHERE aid = :aid;";

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    pub load: Load,
    pub setup: Setup,
    /// Runs when no workload is named.
    pub core: bool,
}

/// pgbench blocks while it prepares a statement, which deadlocks if its other clients hold the whole pool. So
/// transactions of several statements do not use `-Mprepared`. Nor does `login` use `-C`, whose latencies omit the login.
#[rustfmt::skip]
pub fn all() -> Vec<Workload> {
    let plain = Setup::default();
    let crowded = Setup { poolers_only: true, ..plain };
    let (tls, tls_throughout) = (Setup { tls: Tls::Clients, ..plain }, Setup { tls: Tls::ClientsAndServer, ..plain });
    let orm = format!("BEGIN;\n{READ}\nROLLBACK;");
    let pipeline = |reads| format!("\\startpipeline\n{}\\endpipeline", format!("{READ}\n").repeat(reads));
    let long = |size| format!("SELECT abalance, length('{}') FROM pgbench_accounts WHERE aid = :aid;", "x".repeat(size));
    let rows = |count: u32| format!("SELECT :aid, repeat('x', 10000) FROM generate_series(1, {count});");
    vec![
        core("prepared", "point reads, prepared, 200 clients", script("-Mprepared -c200", READ)),
        core("extended", "point reads, unnamed statements, 200 clients", script("-Mextended -c200", READ)),
        core("simple", "point reads, simple queries, 200 clients", script("-Msimple -c200", READ)),
        more("hits", "cached point reads of 1,000 keys, prepared, 200 clients", script("-Mprepared -c200", HIT)),
        core("one", "prepared reads, 1 client", script("-Mprepared -c1", READ)),
        more("two", "prepared reads, 2 clients", script("-Mprepared -c2", READ)),
        more("eight", "prepared reads, 8 clients", script("-Mprepared -c8", READ)),
        core("few", "prepared reads, 32 clients", script("-Mprepared -c32", READ)),
        more("many", "prepared reads, 2,000 clients", Looping(2_000, Prepared(1))).with(crowded),
        more("crowd", "prepared reads, 10,000 clients", Looping(10_000, Prepared(1))).with(crowded),
        core("tpcb", "pgbench's TPC-B, 200 clients", Pgbench("-Msimple -c200 -btpcb-like", vec![])),
        core("orm", "a read inside BEGIN and ROLLBACK, 200 clients", script("-Msimple -c200", &orm)),
        core("reset", "a read, then asyncpg's reset, 200 clients", script("-Msimple -c200", &format!("{READ}\n{RESET}"))),
        core("login", "a new connection for each query, 8 clients", Looping(8, Login))
            .with(Setup { full_scram: true, ..plain }),
        core("memory", "memory for each of 10,000 idle clients", Idle(10_000)).with(crowded),
        more("mix", "20 shapes of read with 10% writes, 200 clients", Pgbench("-Mextended -c200", mix())),
        more("insert", "inserts into a table with a serial column, 200 clients", script("-Mprepared -c200", INSERT)),
        core("wide", "1 MB results, 8 clients", script("-Mprepared -c8", &rows(100))),
        more("huge", "100 MB results, 2 clients", script("-Mprepared -c2", &rows(10_000))),
        more("copy-in", "COPY of 10 MB to the server, 4 clients", Looping(4, CopyIn(100_000))),
        more("copy-out", "COPY of 10 MB from the server, 4 clients", Looping(4, Query(COPY_OUT))),
        more("pipeline", "pipelines of 500 reads, 8 clients", script("-Mextended -c8", &pipeline(500))),
        more("unix", "prepared reads over a Unix socket, 200 clients", script("-Mprepared -c200", READ))
            .with(Setup { unix_socket: true, ..plain }),
        more("session", "prepared reads in session mode, 16 clients", script("-Mprepared -c16", READ))
            .with(Setup { session_mode: true, ..plain }),
        more("tenant", "a SET before each read, 200 clients; peers lose or leak it", script("-Msimple -c200", TENANT)),
        more("statements", "1,000 distinct prepared statements, 32 clients", Looping(32, Prepared(1_000))),
        more("long", "50 KB statements, 32 clients", script("-Mextended -c32", &long(50_000))),
        more("pools", "prepared reads, 500 pools of one client each", Looping(500, Prepared(1)))
            .with(Setup { aliases: 499, ..crowded }),
        more("notify", "deliveries to 200 listeners; peers in session mode", Notify(200))
            .with(Setup { peer_sessions: Some(220), ..plain }),
        more("far", "prepared reads, 200 clients, 1 ms more for each trip to the server", script("-Mprepared -c200", READ))
            .with(Setup { delay: Some(Duration::from_millis(1)), ..plain }),
        more("tenfold-huge", "1 GB results, 2 clients", script("-Mprepared -c2", &rows(100_000))),
        more("tenfold-copy", "COPY of 100 MB to the server, 4 clients", Looping(4, CopyIn(1_000_000))),
        more("tenfold-pipeline", "pipelines of 5,000 reads, 8 clients", script("-Mextended -c8", &pipeline(5_000))),
        more("tenfold-statements", "10,000 distinct prepared statements, 32 clients", Looping(32, Prepared(10_000))),
        more("tenfold-long", "500 KB statements, 32 clients", script("-Mextended -c32", &long(500_000))),
        more("tenfold-notify", "deliveries to 2,000 listeners, more than peers have sessions for", Notify(2_000)).with(crowded),
        more("overload-0.5x", "goodput of heavy reads that hang up after 1 s, at half of capacity", Overload(0.5)),
        more("overload-1x", "the same at capacity", Overload(1.0)),
        more("overload-1.5x", "the same at 1.5 times capacity", Overload(1.5)),
        more("overload-2x", "the same at twice capacity", Overload(2.0)),
        more("overload-3x", "the same at 3 times capacity", Overload(3.0)),
        more("overload-6x", "the same at 6 times capacity", Overload(6.0)),
        more("neighbour", "point reads beside 100 clients in pg_sleep(0.5)", Beside(100, Query("SELECT pg_sleep(0.5)"))),
        more("storm", "point reads beside 500 clients that keep logging in", Beside(500, Login)),
        core("tls-reads", "prepared reads, 200 clients with TLS", script("-Mprepared -c200", READ)).with(tls),
        more("tls-both", "the same with TLS to the server too", script("-Mprepared -c200", READ)).with(tls_throughout),
        more("tls-wide", "1 MB results, 8 clients, TLS on both sides", script("-Mprepared -c8", &rows(100)))
            .with(tls_throughout),
        core("tls-login", "a new TLS connection for each query, 200 clients", Looping(200, Login)).with(tls),
        more("tls-storm", "point reads beside 500 clients that keep logging in with TLS", Beside(500, Login)).with(tls),
        more("tls-memory", "memory for each of 5,000 idle TLS clients", Idle(5_000)).with(Setup { poolers_only: true, ..tls }),
    ]
}

pub fn select(names: &[String]) -> Result<Vec<Workload>> {
    let named = |workload: &Workload, name: &str| {
        name == "all" || name == workload.name || workload.name.split('-').next() == Some(name)
    };
    let mut workloads = all();
    for name in names {
        let is_known = name == crate::expiry::NAME || workloads.iter().any(|workload| named(workload, name));
        ensure!(is_known, "no workload `{name}`; `list` shows them");
    }
    workloads.retain(|workload| names.iter().any(|name| named(workload, name)) || names.is_empty() && workload.core);
    Ok(workloads)
}

/// Five projections by four filters, and two writes: weights of 20 × 9 against 2 × 10.
fn mix() -> Vec<(u32, String)> {
    let projections = ["abalance", "aid, bid, abalance", "*", "count(*)", "max(abalance), min(bid)"];
    let filters = [
        "WHERE aid = :aid",
        "WHERE aid BETWEEN :aid AND :aid + 9",
        "WHERE aid IN (:aid, :aid + 100, :aid + 200)",
        "JOIN pgbench_branches USING (bid) WHERE aid = :aid",
    ];
    let reads = projections
        .iter()
        .flat_map(|columns| filters.map(|filter| (9, format!("SELECT {columns} FROM pgbench_accounts {filter};"))));
    let writes = ["UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;", INSERT];
    reads.chain(writes.map(|write| (10, write.into()))).collect()
}

fn script(flags: &'static str, text: &str) -> Load {
    Pgbench(flags, vec![(1, text.into())])
}

fn core(name: &'static str, about: &'static str, load: Load) -> Workload {
    Workload { core: true, ..more(name, about, load) }
}

fn more(name: &'static str, about: &'static str, load: Load) -> Workload {
    Workload { name, about, load, setup: Setup::default(), core: false }
}

impl Workload {
    fn with(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }
}
