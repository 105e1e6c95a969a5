//! Outages and slowdowns.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::*;
use crate::support::{DEADLINE, Endpoint, Postgres, eventually, setup};

const STATE: &str = "pgsluice_breaker_state";
const TRIPS: &str = "pgsluice_breaker_trips_total";

/// Keeps four clients repeating a statement while `watch` runs.
fn while_repeating(pooler: &Pooler, sql: &str, watch: impl FnOnce()) {
    let (is_done, start) = (AtomicBool::new(false), Instant::now());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut client = pooler.connect();
                while !is_done.load(Relaxed) && start.elapsed() < DEADLINE {
                    client.query(sql);
                }
            });
        }
        watch();
        is_done.store(true, Relaxed);
    });
}

fn await_transactions(pooler: &Pooler, count: u32) {
    eventually("the shape is learned", || pooler.metric("pgsluice_transactions_total") > count.into());
}

/// A function whose time the test sets.
fn create_nap(database: &Database) {
    database.direct().run(
        "CREATE TABLE delay AS SELECT 0.02 AS seconds;
         CREATE FUNCTION nap() RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(seconds) FROM delay'",
    );
}

#[test]
fn a_restart_is_ridden_out() {
    let database = Postgres::start().database();
    let pooler = database.pooler("breaker: {trip_after: 1h}\nadmission: {queue: {max_wait: 1h}}");
    let (mut idle, mut early) = (pooler.connect(), pooler.connect());
    idle.run("SET work_mem = '5MB'");
    early.run(WORK);
    database.server.stop("fast");
    pooler.await_metric("pgsluice_backends_idle", 0);
    let mut waiting = [sending(early, WORK), sending(pooler.connect(), WORK)];
    eventually("a connect is retried", || pooler.metric("pgsluice_connect_retries_total") > 0.0);
    database.server.start_again();
    waiting.iter_mut().for_each(|client| _ = client.until(b'Z').ok());
    assert_eq!(idle.value("SELECT current_setting('work_mem')"), "5MB");
}

#[test]
fn an_outage_refuses_work_but_not_logins_pings_or_a_class_that_waits() {
    let database = Postgres::start().database();
    let pooler = database.pooler("breaker: {trip_after: 300ms}\nclasses: [{name: jobs, on_overload: wait}]");
    pooler.connect().run(WORK);
    database.server.stop("fast");
    pooler.await_metric(STATE, 2);
    pooler.await_metric("pgsluice_backends", 0);
    assert!(Endpoint { password: "wrong".into(), ..pooler.endpoint() }.try_connect().is_err());
    let mut client = pooler.endpoint().with("application_name", "new").connect();
    ["", ";", "BEGIN", ";", "ROLLBACK", "SET work_mem = '5MB'"].into_iter().for_each(|sql| _ = client.run(sql));
    assert_refused(&client.query("SELECT 1"), "the breaker is open");
    assert_eq!((pooler.metric("pgsluice_server_up"), pooler.http("/readyz").0), (0.0, 200));
    let job = |sql| sending(pooler.connect(), &format!("/* pgsluice: class=jobs */ {sql}"));
    let mut jobs = [job(WORK), job("SELECT pg_advisory_lock(2)")];
    pooler.await_metric("pgsluice_queue_length", 2);
    database.server.start_again();
    jobs.iter_mut().for_each(|job| _ = job.until(b'Z').ok());
    pooler.await_metric(STATE, 0);
    assert_eq!(client.value("SELECT current_setting('work_mem')"), "5MB");
}

#[test]
fn statements_running_past_slow_call_open_the_breaker_and_still_finish() {
    let (database, pooler) = setup("breaker: {trip_after: 1s, slow_call: 500ms}");
    let (barrier, mut client) = (Barrier::raise(&database), pooler.connect());
    let mut slow = barrier.block(pooler.connect());
    pooler.await_metric(STATE, 2);
    assert_refused(&client.query(WORK), "the breaker is open");
    pooler.connect().run(";");
    barrier.lift();
    slow.until(b'Z').ok();
    pooler.await_metric(STATE, 0);
    client.run(WORK);
}

#[test]
fn a_twentyfold_slowdown_opens_the_breaker_with_no_threshold_set() {
    let (database, pooler) = setup("breaker: {trip_after: 1s}");
    create_nap(&database);
    while_repeating(&pooler, "SELECT nap()", || {
        await_transactions(&pooler, 100);
        database.direct().run("UPDATE delay SET seconds = seconds * 20");
        eventually("the breaker opens", || pooler.log().contains("trouble=Slow"));
        database.direct().run("UPDATE delay SET seconds = seconds / 20");
    });
    pooler.await_metric(STATE, 0);
    pooler.connect().run("SELECT nap()");
}

#[test]
fn a_held_lock_does_not_open_the_breaker_even_after_another_database_is_dropped() {
    let (database, pooler) = setup("breaker: {trip_after: 3s}");
    create_nap(&database);
    let (mut locker, spare) = (database.direct(), format!("{}_spare", database.name));
    while_repeating(&pooler, "SELECT nap()", || {
        await_transactions(&pooler, 100);
        let mut client = pooler.connect();
        client.run(&format!("CREATE DATABASE {spare} TEMPLATE template0"));
        pooler.endpoint().with("database", &spare).connect().run(WORK);
        client.run(&format!("DROP DATABASE {spare}"));
        locker.run("BEGIN; LOCK delay");
        std::thread::sleep(Duration::from_secs(5));
        assert_eq!(pooler.metric(TRIPS), 0.0);
        client.run(WORK);
        locker.run("COMMIT");
    });
}

#[test]
fn preparing_a_statement_does_not_count_as_a_run_of_it() {
    use crate::support::message::{parse, run, sync};
    let (_database, pooler) = setup("");
    let mut client = pooler.connect();
    for (name, seconds) in [("s", 0), ("t", 1), ("u", 2)] {
        client.exchange(&[parse(name, format!("SELECT pg_sleep({seconds})")), sync()]).ok();
    }
    client.exchange(&[run("s", &[]), sync()]).ok();
    pooler.await_row("SHAPES", &["shape", "runs"], "select pg_sleep ( ? )|1");
}
