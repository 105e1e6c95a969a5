//! Metrics, logs, `check` and signals.

use std::process::Command;

use rustix::process::Signal;

use super::*;
use crate::support::{Postgres, eventually, setup};

/// Whether it succeeded, and what it printed.
fn check(argument: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_pgsluice")).args(["check", argument]).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn metrics_name_the_shapes_that_use_backend_time_and_are_all_documented() {
    let (_database, pooler) = setup("classes: [{name: c, rate: 1}]");
    pooler.connect().run("SELECT pg_sleep(0.05), 'private'");
    eventually("the shape shows", || pooler.metric("pgsluice_shape_backend_microseconds_total pg_sleep") >= 50_000.0);
    let page = pooler.http("/metrics").1;
    assert!(!page.contains("private"));
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        let entry = format!("`{}`", name.strip_prefix("pgsluice_").unwrap());
        assert!(include_str!("../../../docs/operating.md").contains(&entry), "{name} is not documented");
    }
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let (_database, pooler) = setup("log: {format: json, level: debug}");
    pooler.connect().run(WORK);
    assert!(pooler.endpoint().with("user", "no\"body\n").try_connect().is_err());
    let lines: Vec<serde_json::Value> = pooler.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["level"] == "WARN" && line["message"] == "refused a login"));
    assert!(!pooler.log().contains(PASSWORD));
}

#[test]
fn check_says_what_it_found_or_why_it_failed() {
    let database = Postgres::shared().database();
    let url = |password| format!("postgres://{0}:{password}@127.0.0.1:{1}/{0}", database.name, database.server.port);
    let (is_ok, text) = check(&url(PASSWORD));
    assert!(is_ok && text.contains("a primary with max_connections 200"), "{text}");
    let (is_ok, text) = check(&url("hunter2"));
    assert!(!is_ok && text.contains("password authentication failed") && !text.contains("hunter2"), "{text}");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "pool:\n  sise: 1").unwrap();
    let (is_ok, text) = check(file.path().to_str().unwrap());
    assert!(!is_ok && text.contains("line 2: unknown key `sise`; did you mean `size`?"), "{text}");
}

#[test]
fn term_lets_idle_clients_go_and_transactions_finish() {
    let (database, mut pooler) = setup("");
    let (mut idle, mut working) = (pooler.connect(), pooler.connect());
    working.run("BEGIN; CREATE TABLE t ()");
    assert_eq!([pooler.http("/healthz").0, pooler.http("/readyz").0], [200, 200]);
    pooler.signal(Signal::TERM);
    assert_eq!(idle.until_closed().sqlstate(), "57P01");
    assert_eq!([pooler.http("/healthz").0, pooler.http("/readyz").0], [200, 503]);
    working.run("INSERT INTO t DEFAULT VALUES");
    working.run("COMMIT");
    assert!(pooler.await_exit().success());
    assert_eq!(database.direct().value("SELECT count(*) FROM t"), "1");
}

#[test]
fn a_statement_that_outlasts_shutdown_grace_is_cancelled_and_its_client_is_told() {
    let (database, mut pooler) = setup("shutdown_grace: 200ms");
    let mut client = pooler.connect();
    client.send(&[crate::support::message::query("SELECT pg_sleep(600)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
    pooler.signal(Signal::TERM);
    assert_eq!(client.until_closed().sqlstate(), "57P01");
    pooler.await_exit();
    database.await_processes(0, "wait_event = 'PgSleep'");
}

#[test]
fn a_transaction_that_outlasts_shutdown_grace_is_rolled_back() {
    let (database, mut pooler) = setup("shutdown_grace: 200ms");
    let mut client = pooler.connect();
    client.run("BEGIN; CREATE TABLE t ()");
    pooler.signal(Signal::TERM);
    assert!(pooler.await_exit().success());
    database.direct().run("CREATE TABLE t ()");
}

#[test]
fn hup_usr1_and_usr2_do_not_end_the_pooler() {
    let (_database, pooler) = setup("");
    for (signal, name) in [(Signal::HUP, "HUP"), (Signal::USR1, "USR1"), (Signal::USR2, "USR2")] {
        pooler.signal(signal);
        eventually("the signal is logged", || pooler.log().contains(name));
    }
    pooler.connect().run(WORK);
}
