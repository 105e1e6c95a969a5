//! Prepared statements on shared backends.

use std::process::Command;

use crate::support::message::*;
use crate::support::{Client, PASSWORD, Postgres, setup};

fn prepare(client: &mut Client, name: &str, sql: &str) {
    client.exchange(&[parse(name, sql), sync()]).ok();
}

fn result(client: &mut Client, name: &str) -> String {
    client.exchange(&[run(name, &[]), sync()]).value()
}

#[test]
fn one_text_with_other_types_or_settings_is_another_statement() {
    const TEXT: &str = "SELECT pg_typeof($1), '1/2/2020'::date - '2020-01-01'";
    let (_database, pooler) = setup("pool: {size: 1}");
    let cases = [(23, "MDY", "integer|1"), (25, "MDY", "text|1"), (23, "DMY", "integer|31")];
    let mut clients = cases.map(|(oid, order, _)| {
        let mut client = pooler.connect();
        client.run(&format!("SET DateStyle = {order}"));
        client.exchange(&[parse_typed("s", TEXT, &[oid]), sync()]).ok();
        client
    });
    for (client, (.., expected)) in clients.iter_mut().zip(cases) {
        assert_eq!(client.exchange(&[run("s", &["1"]), sync()]).value(), expected);
    }
}

#[test]
fn a_statement_runs_with_its_own_clients_role() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut owner, mut guest) = (pooler.connect(), pooler.connect());
    owner.run("CREATE TABLE t AS SELECT 'private' AS v");
    guest.run(&format!("SET ROLE {}", database.role("guest")));
    prepare(&mut guest, "s", "SELECT v FROM t");
    prepare(&mut owner, "s", "SELECT v FROM t");
    assert_eq!(result(&mut owner, "s"), "private");
    assert_eq!(guest.exchange(&[run("s", &[]), sync()]).sqlstate(), "42501");
}

#[test]
fn a_batch_may_use_more_statements_than_a_backend_keeps() {
    const COUNT: usize = 1500;
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    let parses = (0..COUNT).map(|n| parse(&format!("s{n}"), format!("SELECT {n}")));
    client.exchange(&parses.chain([sync()]).collect::<Vec<_>>()).ok();
    let binds = (0..COUNT).map(|n| bind(&format!("p{n}"), &format!("s{n}"), &[]));
    let executes = (0..COUNT).map(|n| execute(&format!("p{n}"), 0));
    let rows = client.exchange(&binds.chain(executes).chain([sync()]).collect::<Vec<_>>()).ok().rows();
    assert_eq!(rows, (0..COUNT).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(client.value("SELECT count(*) <= 1000 FROM pg_prepared_statements"), "t");
}

#[test]
fn statements_past_a_clients_limit_stay_on_its_backend() {
    let (_database, pooler) = setup("pool: {size: 2}");
    let mut client = pooler.connect();
    let padding = "x".repeat(1 << 20);
    (0..20).for_each(|n| prepare(&mut client, &format!("s{n}"), &format!("SELECT {n} -- {padding}")));
    pooler.await_metric("pgsluice_pinned prepared_statement", 1);
    assert_eq!([result(&mut client, "s0"), result(&mut client, "s19")], ["0", "19"]);
    client.run("DEALLOCATE ALL");
    pooler.await_metric("pgsluice_pinned", 0);
}

#[test]
fn a_statement_whose_columns_a_migration_changed_is_refused() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut old, mut new) = (pooler.connect(), pooler.connect());
    old.run("CREATE TABLE t AS SELECT 1 AS a");
    prepare(&mut old, "s", "SELECT * FROM t");
    database.direct().run("ALTER TABLE t ADD b int DEFAULT 2");
    assert_eq!(old.exchange(&[run("s", &[]), sync()]).sqlstate(), "0A000");
    prepare(&mut new, "s", "SELECT * FROM t");
    assert_eq!(result(&mut new, "s"), "1|2");
    let replies = old.exchange(&[describe(b'S', "s"), run("s", &[]), sync()]);
    assert_eq!((&*replies.tags(), &*replies.error().field('R')), ("tEZ", "RevalidateCachedQuery"));
}

#[test]
fn a_statement_that_would_now_read_differently_is_refused() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    prepare(&mut client, "s", r"SELECT 'a\tb'");
    client.run("SET standard_conforming_strings = off");
    assert_eq!(client.exchange(&[run("s", &[]), sync()]).sqlstate(), "0A000");
    client.run("RESET standard_conforming_strings");
    assert_eq!(result(&mut client, "s"), r"a\tb");
}

#[test]
fn a_command_behind_execute_leaves_nothing_for_the_next_client() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    prepare(&mut client, "s", "PREPARE hidden AS SELECT 1");
    assert_eq!(client.query("EXECUTE s").sqlstate(), "0A000");
    assert_eq!(pooler.connect().query("EXECUTE hidden").sqlstate(), "26000");
}

#[test]
fn a_prepared_fetch_follows_its_cursor() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    prepare(&mut client, "s", "FETCH c");
    for (columns, expected) in [("1", "1"), ("2, 'b'", "2|b")] {
        client.run(&format!("BEGIN; DECLARE c CURSOR FOR SELECT {columns}"));
        assert_eq!(result(&mut client, "s"), expected);
        client.run("COMMIT");
    }
}

#[test]
fn a_parse_that_was_lately_verified_needs_no_backend() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut holder, mut client) = (pooler.connect(), pooler.connect());
    let request = [parse("s", "SELECT $1::int AS n"), describe(b'S', "s"), sync()];
    let expected = holder.exchange(&request);
    holder.run("BEGIN; SELECT 1");
    assert_eq!(client.exchange(&request), expected);
    holder.run("COMMIT");
    assert_eq!(client.exchange(&[run("s", &["5"]), sync()]).value(), "5");
}

#[test]
fn pgbench_with_prepared_statements_and_more_clients_than_backends_finishes() {
    let (database, pooler) = setup("pool: {size: 2}");
    for options in ["-i", "-n -M prepared -c 8 -t 10"] {
        let output = Command::new(Postgres::program("pgbench"))
            .args(options.split(' '))
            .arg(format!("postgres://{0}:{PASSWORD}@127.0.0.1:{1}/{0}", database.name, pooler.port))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    assert_eq!(database.direct().value("SELECT count(*) FROM pgbench_history"), "80");
}

#[test]
fn a_client_that_is_silent_after_describe_and_flush_holds_no_backend() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    for name in ["s", ""] {
        client.send(&[parse(name, format!("SELECT $1::int -- {name}")), describe(b'S', name), flush()]);
        assert_eq!(client.until(b'T').tags(), "1tT");
        assert_eq!(other.value("SELECT 1"), "1");
        assert_eq!(client.exchange(&[run(name, &["2"]), sync()]).tags(), "2DCZ");
    }
}
