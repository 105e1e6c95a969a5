//! The ways in: sockets, protocol versions and kinds of connection.

use crate::support::message::*;
use crate::support::{Endpoint, setup};

#[test]
fn a_client_is_served_over_a_unix_socket() {
    let (database, pooler) = setup("");
    let mut client = Endpoint::unix(pooler.folder.path(), pooler.port, &database.name, &database.name).connect();
    assert_eq!(client.value("SELECT current_user"), database.name);
    pooler.await_metric("pgsluice_logins_total", 1);
}

#[tokio::test]
async fn a_driver_prepares_and_runs_a_statement() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let client = pooler.endpoint().driver().await.unwrap();
    assert_eq!(client.query_one("SELECT $1::int + 1", &[&41]).await.unwrap().get::<_, i32>(0), 42);
}

#[test]
fn a_newer_protocol_and_unknown_options_get_one_negotiation() {
    let (_database, pooler) = setup("");
    let mut endpoint = pooler.endpoint().with("_pq_.unknown", "1");
    endpoint.minor_version = 9;
    let mut client = endpoint.connect();
    let negotiations: Vec<_> = client.greeting.tagged(b'v').collect();
    assert_eq!(negotiations.len(), 1);
    assert_eq!((negotiations[0].body[3], &*negotiations[0].strings(8)[0]), (2, "_pq_.unknown"));
    assert_eq!(client.value("SELECT 1"), "1");
}

#[test]
fn protocol_3_2_has_a_long_cancel_key_that_works() {
    let (database, pooler) = setup("");
    let mut endpoint = pooler.endpoint();
    endpoint.minor_version = 2;
    let mut client = endpoint.connect();
    assert_eq!((client.greeting.tagged(b'v').count(), client.cancel_key().len()), (0, 36));
    client.send(&[query("SELECT pg_sleep(60)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
    client.cancel();
    assert_eq!(client.until(b'Z').sqlstate(), "57014");
}

#[test]
fn a_replication_connection_has_its_own_backend_throughout() {
    let (database, pooler) = setup("pool: {size: 2}");
    let mut client = pooler.endpoint().with("replication", "database").connect();
    assert!(client.value("IDENTIFY_SYSTEM").ends_with(&database.name));
    let backend = client.value("SELECT pg_backend_pid() + 0");
    assert_ne!(pooler.connect().value("SELECT pg_backend_pid() + 0"), backend);
    assert_eq!(client.value("SELECT pg_backend_pid() + 0"), backend);
    pooler.await_metric("pgsluice_pinned replication", 1);
    drop(client);
    pooler.await_metric("pgsluice_pinned", 0);
    database.await_processes(0, "backend_type = 'walsender'");
}

#[test]
fn in_session_mode_a_client_keeps_its_backend_and_the_next_finds_it_clean() {
    let (_database, pooler) = setup("pool: {size: 1, mode: session}");
    let (mut first, mut next) = (pooler.endpoint().with("options", "-c work_mem=9MB").connect(), pooler.connect());
    first.run("SET app.tenant = '1'; LISTEN x; CREATE TEMP TABLE t (); SELECT pg_advisory_lock(1)");
    first.exchange(&[parse("s", "SELECT 1"), sync()]).ok();
    assert_eq!(first.value("SELECT name FROM pg_prepared_statements"), "s");
    assert_eq!(first.run("RESET work_mem; NOTIFY x; SHOW work_mem").value(), "9MB");
    assert_eq!(first.notification(), "x: (own)");
    let backend = first.value("SELECT pg_backend_pid()");
    next.send(&[query(
        "SELECT pg_backend_pid(), current_setting('work_mem'), current_setting('app.tenant'), to_regclass('t'),
         (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_listening_channels()),
         (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())",
    )]);
    pooler.await_metric("pgsluice_queue_length", 1);
    drop(first);
    assert_eq!(next.until(b'Z').value(), format!("{backend}|4MB||NULL|0|0|0"));
}

#[test]
fn in_statement_mode_a_transaction_cannot_stay_open() {
    let (_database, pooler) = setup("pool: {size: 1, mode: statement}");
    let mut client = pooler.connect();
    client.run("BEGIN; CREATE TABLE t (n int); COMMIT");
    client.send(&[query("BEGIN; INSERT INTO t VALUES (1)"), query("COMMIT")]);
    assert_eq!(client.until_closed().sqlstate(), "0A000");
    assert_eq!(pooler.connect().value("SELECT count(*) FROM t"), "0");
}

#[test]
fn idle_connections_make_way_for_copying_and_dropping_a_database() {
    let (database, pooler) = setup("");
    let (mut admin, name) = (pooler.connect(), format!("{}_spare", database.name));
    admin.run(&format!("CREATE DATABASE {name} TEMPLATE template0"));
    let visit = || {
        let mut visitor = pooler.endpoint().with("database", &name).connect();
        visitor.run("CREATE TABLE IF NOT EXISTS t (); SELECT * FROM t; LISTEN x");
        visitor.send(&[terminate()]);
        visitor.until_closed();
    };
    visit();
    admin.run(&format!("CREATE DATABASE {name}_copy TEMPLATE {name}"));
    visit();
    admin.exchange(&[extended(&format!("DROP DATABASE {name}"), &[]), sync()]).ok();
    assert_eq!(admin.value(&format!("SELECT datname FROM pg_database WHERE datname ~ '^{name}'")), name + "_copy");
}
