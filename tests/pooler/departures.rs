//! Cancels, and clients that leave.

use crate::support::message::*;
use crate::support::{Client, Database, Postgres, eventually, setup};

const BACKEND: &str = "SELECT pg_backend_pid() + 0";

fn start_sleeping(database: &Database, client: &mut Client) {
    client.send(&[query("SELECT pg_sleep(60)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
}

#[test]
fn a_cancel_that_races_the_end_of_its_statement_never_hits_another_client() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut canceller, mut bystander) = (pooler.connect(), pooler.connect());
    for round in 0..100 {
        canceller.send(&[query(format!("SELECT pg_sleep({})", f64::from(round % 4) / 2000.0))]);
        bystander.send(&[query("SELECT 'safe' FROM pg_sleep(0.004)")]);
        canceller.cancel();
        canceller.until(b'Z');
        assert_eq!(bystander.until(b'Z').value(), "safe");
    }
}

#[test]
fn a_cancel_with_a_wrong_key_does_nothing() {
    let (database, pooler) = setup("");
    let (mut client, mut locker) = (pooler.connect(), database.direct());
    locker.run("SELECT pg_advisory_lock(1)");
    client.send(&[query("SELECT pg_advisory_xact_lock(1)")]);
    database.await_processes(1, "wait_event = 'advisory'");
    let mut key = client.cancel_key().to_vec();
    key[4] ^= 1;
    let mut connection = pooler.endpoint().open();
    connection.send(&[packet(&[&80_877_102_u32.to_be_bytes(), &key])]);
    connection.until_closed();
    drop(locker);
    assert_eq!(client.until(b'Z').tags(), "TDCZ");
}

#[test]
fn a_queued_statement_does_not_run_once_its_client_has_left_or_cancelled() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let [mut holder, mut leaver, mut canceller] = [(); 3].map(|()| pooler.connect());
    holder.run("CREATE TABLE t (n int); COMMIT; BEGIN");
    leaver.send(&[query("INSERT INTO t VALUES (1)")]);
    canceller.send(&[query("INSERT INTO t VALUES (2)")]);
    pooler.await_metric("pgsluice_queue_length", 2);
    drop(leaver);
    pooler.await_metric("pgsluice_clients", 2);
    canceller.cancel();
    assert_eq!(canceller.until(b'Z').sqlstate(), "57014");
    holder.run("COMMIT");
    assert_eq!(canceller.value("SELECT count(*) FROM t"), "0");
}

#[test]
fn the_work_of_a_client_that_vanishes_is_undone_and_its_backend_reused() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut next = pooler.connect();
    next.run("CREATE TABLE t (n int)");
    let backend = next.value(BACKEND);
    let insert = extended("INSERT INTO t VALUES (1)", &[]);
    let moments = [
        ("mid-transaction", query("BEGIN; INSERT INTO t VALUES (1)"), b'Z'),
        ("before its Sync", [insert.clone(), flush()].concat(), b'C'),
        ("mid-statement", [insert, flush(), extended("SELECT pg_sleep(60)", &[]), sync()].concat(), b'C'),
        ("mid-row", query("INSERT INTO t VALUES (1); SELECT repeat('x', 5000000) FROM generate_series(1, 9999)"), b'T'),
        ("mid-copy", [query("COPY t FROM STDIN"), copy_data("1\n")].concat(), b'G'),
    ];
    for (moment, request, last_seen) in moments {
        let mut client = pooler.connect();
        client.send(&[request]);
        client.until(last_seen);
        drop(client);
        assert_eq!([next.value("SELECT count(*) FROM t"), next.value(BACKEND)], ["0", &backend], "{moment}");
    }
}

#[test]
fn half_a_message_commits_nothing() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut next) = (pooler.connect(), pooler.connect());
    client.run("CREATE TABLE t (v text)");
    let half = bind("", "", &[&"x".repeat(200_000)])[..100_000].to_vec();
    client.send(&[extended("INSERT INTO t VALUES ($1)", &["whole"]), flush(), half]);
    client.until(b'C');
    drop(client);
    assert_eq!(next.value("SELECT count(*) FROM t"), "0");
}

#[test]
fn an_index_build_finishes_though_its_client_has_vanished() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut writer) = (pooler.connect(), database.direct());
    writer.run("CREATE TABLE t (n int); COMMIT; BEGIN; INSERT INTO t VALUES (1)");
    client.send(&[query("CREATE INDEX CONCURRENTLY i ON t (n)")]);
    database.await_processes(1, "wait_event_type = 'Lock'");
    drop(client);
    pooler.await_metric("pgsluice_abandoned_total", 1);
    let mut next = pooler.connect();
    next.send(&[query("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass")]);
    pooler.await_metric("pgsluice_queue_length", 1);
    writer.run("COMMIT");
    assert_eq!(next.until(b'Z').value(), "t");
}

#[test]
fn a_statement_followed_by_terminate_completes() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut observer) = (pooler.connect(), database.direct());
    client.run("CREATE TABLE t (n int)");
    client.send(&[query("INSERT INTO t SELECT 1 FROM pg_sleep(0.2)"), query("INSERT INTO t VALUES (2)"), terminate()]);
    drop(client);
    eventually("both rows are there", || observer.value("SELECT count(*) FROM t") == "2");
}

#[test]
fn a_clients_pid_cancels_and_terminates_it_without_queueing() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut target, mut caller) = (pooler.connect(), pooler.connect());
    let pid = target.value("SELECT pg_backend_pid()");
    assert!(pid == target.pid().to_string() && target.pid() > 1 << 22);
    start_sleeping(&database, &mut target);
    assert_eq!(caller.exchange(&[extended("SELECT pg_cancel_backend($1)", &[&pid]), sync()]).value(), "t");
    assert_eq!(target.until(b'Z').sqlstate(), "57014");
    start_sleeping(&database, &mut target);
    assert_eq!(caller.value(&format!("SELECT pg_terminate_backend({pid})")), "t");
    assert_eq!(target.until_closed().sqlstate(), "57P01");
    database.await_processes(0, "wait_event = 'PgSleep'");
}

#[test]
fn signalling_a_client_takes_the_permission_that_postgresql_asks_for() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut target, mut caller, role) = (pooler.connect(), pooler.connect(), database.role("guest"));
    let terminate = format!("SELECT pg_terminate_backend({})", target.pid());
    caller.run(&format!("SET ROLE {role}"));
    assert_eq!(caller.query(&terminate).sqlstate(), "42501");
    assert_eq!(target.value("SELECT 1"), "1");
    database.superuser().run(&format!("GRANT pg_signal_backend TO {role}"));
    assert_eq!(caller.value(&terminate), "t");
    assert_eq!(target.until_closed().sqlstate(), "57P01");
}

#[test]
fn a_role_taken_on_inside_a_transaction_limits_signalling_too() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut target, mut caller) = (pooler.connect(), pooler.connect());
    caller.run(&format!("BEGIN; SET LOCAL ROLE {}", database.role("guest")));
    assert_eq!(caller.query(&format!("SELECT pg_terminate_backend({})", target.pid())).sqlstate(), "42501");
    caller.run("ROLLBACK");
    assert_eq!(target.value("SELECT 1"), "1");
}

#[test]
fn a_cancel_gets_through_at_max_clients() {
    let (database, pooler) = setup("max_clients: 1");
    let mut client = pooler.connect();
    assert_eq!(pooler.endpoint().try_connect().err().unwrap().field('C'), "53300");
    start_sleeping(&database, &mut client);
    client.cancel();
    assert_eq!(client.until(b'Z').sqlstate(), "57014");
}

#[test]
fn a_cancel_frees_a_client_that_waits_out_an_outage() {
    let database = Postgres::start().database();
    let pooler = database.pooler("breaker: {trip_after: 1h}\nadmission: {queue: {max_wait: 1h}}");
    let mut client = pooler.connect();
    database.server.stop("fast");
    pooler.await_metric("pgsluice_backends", 0);
    client.send(&[query("SELECT 1")]);
    pooler.await_metric("pgsluice_queue_length", 1);
    client.cancel();
    assert_eq!(client.until(b'Z').sqlstate(), "57014");
}
