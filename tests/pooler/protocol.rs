//! The corners of the wire protocol.

use std::io::Write;

use crate::support::message::*;
use crate::support::{Client, Pooler, eventually, setup};

const IMPATIENT: &str = "pool: {size: 1}\nadmission: {queue: {max_wait: 200ms}}";

/// A client that keeps a backend busy until it is dropped.
fn holder(pooler: &Pooler) -> Client {
    // The first connects to the server may outlast a short wait.
    eventually("a login succeeds", || pooler.endpoint().try_connect().is_ok());
    let mut holder = pooler.connect();
    eventually("a backend is free", || holder.query("ROLLBACK; BEGIN; SELECT 1").status() == 'T');
    holder
}

#[test]
fn a_refused_batch_gets_one_error_and_one_ready() {
    let (_database, pooler) = setup(IMPATIENT);
    let (_holder, mut client) = (holder(&pooler), pooler.connect());
    let replies = client.exchange(&[extended("SELECT 2", &[]), close(b'S', "x"), query("SELECT 3"), sync()]);
    assert_eq!((&*replies.tags(), &*replies.sqlstate(), replies.status()), ("EZ", "55000", 'I'));
    assert_eq!(client.query("").tags(), "IZ");
}

#[test]
fn a_refusal_fails_the_transaction_that_the_client_believes_it_is_in() {
    let (database, pooler) = setup(IMPATIENT);
    database.direct().run("CREATE TABLE t (n int)");
    let (mut holder, mut client) = (holder(&pooler), pooler.connect());
    client.run("BEGIN");
    assert_eq!(client.exchange(&[extended("INSERT INTO t VALUES (1)", &[]), sync()]).status(), 'E');
    holder.run("COMMIT");
    assert_eq!(client.query("INSERT INTO t VALUES (2)").sqlstate(), "25P02");
    assert_eq!(client.run("COMMIT").0[0].strings(0)[0], "ROLLBACK");
    assert_eq!(database.direct().value("SELECT count(*) FROM t"), "0");
}

#[test]
fn an_error_arrives_unflushed_and_skips_closes_and_queries_up_to_the_sync() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.exchange(&[parse("kept", "SELECT 1"), sync()]).ok();
    client.send(&[extended("SELECT nonsense", &[]), close(b'S', "kept"), query("SELECT 2")]);
    assert_eq!(client.until(b'E').tags(), "E");
    assert_eq!(client.exchange(&[close(b'S', "kept"), sync()]).tags(), "Z");
    assert_eq!(client.exchange(&[run("kept", &[]), sync()]).value(), "1");
}

#[test]
fn the_sync_ahead_of_copy_data_gets_no_ready() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run("CREATE TABLE t (n int)");
    for (sql, data, tags) in [("STDIN", "1\n", "CZ"), ("STDIN", "wrong\n", "EZ"), ("STDOUT", "2\n", "CZ")] {
        let start = [extended(&format!("COPY t FROM {sql}"), &[]), sync()].concat();
        let replies = client.exchange(&[start, copy_data(data), copy_done(), sync()]);
        assert_eq!(replies.tags(), format!("12G{tags}"));
        assert_eq!(pooler.connect().query("SELECT 1").tags(), "TDCZ");
    }
    assert_eq!(client.value("SELECT sum(n) FROM t"), "3");
}

#[test]
fn a_copy_that_fails_before_it_reads_leaves_the_backend_in_step() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run(
        "CREATE TABLE t (n int); CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
         CREATE TRIGGER no BEFORE INSERT ON t EXECUTE FUNCTION no()",
    );
    client.send(&[extended("COPY t FROM STDIN", &[]), sync()]);
    assert_eq!(client.until(b'E').tags(), "12GE");
    client.send(&[copy_data("1\n"), copy_done(), sync(), query("SELECT 'mine'")]);
    assert_eq!(client.until(b'C').rows(), ["mine"]);
    assert_eq!(pooler.connect().query("SELECT 1").tags(), "TDCZ");
}

#[test]
fn a_huge_result_followed_by_a_huge_parameter_completes() {
    const SIZE: usize = 32 << 20;
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    let result = extended(&format!("SELECT repeat('x', {SIZE})"), &[]);
    let batch = [result, extended("SELECT length($1)", &[&"y".repeat(SIZE)]), sync()].concat();
    let mut socket = client.socket().try_clone().unwrap();
    let writer = std::thread::spawn(move || socket.write_all(&batch));
    let rows = client.until(b'Z').ok().rows();
    assert_eq!((rows[0].len(), &rows[1]), (SIZE, &SIZE.to_string()));
    writer.join().unwrap().unwrap();
}

#[test]
fn statements_too_long_to_analyse_run_and_leave_nothing() {
    const SIZE: usize = 5 << 20;
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    let long = |mb| format!("SELECT length('{}'), set_config('work_mem', '{mb}MB', false)", "x".repeat(SIZE));
    assert_eq!(client.value(&long(5)), format!("{SIZE}|5MB"));
    client.exchange(&[parse("", long(6)), sync()]).ok();
    assert_eq!(client.exchange(&[run("", &[]), sync()]).value(), format!("{SIZE}|6MB"));
    client.exchange(&[parse("long", long(7)), sync()]).ok();
    assert_eq!(client.exchange(&[run("long", &[]), sync()]).value(), format!("{SIZE}|7MB"));
    client.exchange(&[close(b'S', "long"), sync()]).ok();
    assert_eq!(other.value("SHOW work_mem"), "4MB");
    assert_eq!(client.value("SHOW work_mem"), "7MB");
}

#[test]
fn huge_errors_and_notices_arrive_whole() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    let replies = client.query(
        "SET LOCAL application_name = 'huge';
         DO $$ BEGIN RAISE NOTICE '%', repeat('n', 3000000); RAISE '%', repeat('e', 2000000); END $$",
    );
    let lengths: Vec<_> = replies.0.iter().filter(|r| b"NE".contains(&r.tag)).map(|r| r.field('M').len()).collect();
    assert_eq!(lengths, [3_000_000, 2_000_000]);
    assert_eq!(client.value("SELECT 1"), "1");
}

#[test]
fn a_function_call_gets_a_result_and_a_ready() {
    const LO_CREATE: u32 = 715;
    const SET_CONFIG: u32 = 2078;
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("BEGIN");
    let replies = client.exchange(&[function_call(LO_CREATE, &["4242"])]);
    assert_eq!((&*replies.tags(), &replies.0[0].body[4..], replies.status()), ("VZ", &b"4242"[..], 'T'));
    client.run("ROLLBACK");
    assert_eq!(client.exchange(&[function_call(SET_CONFIG, &["work_mem", "9MB", "f"])]).tags(), "VZ");
    assert_eq!(other.exchange(&[function_call(1, &[])]).tags(), "EZ");
    assert_eq!([other.value("SHOW work_mem"), client.value("SHOW work_mem")], ["4MB", "9MB"]);
}

#[test]
fn bytes_that_arrive_one_at_a_time_make_no_difference() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut endpoint = pooler.endpoint();
    endpoint.trickles = true;
    let mut client = endpoint.connect();
    client.exchange(&[extended("BEGIN", &[]), sync()]).ok();
    assert_eq!(client.exchange(&[parse("s", "SELECT $1::text"), run("s", &["slow"]), sync()]).value(), "slow");
    assert_eq!(client.run("COMMIT").status(), 'I');
}

#[test]
fn an_absurd_length_is_refused_before_and_after_login() {
    let (_database, pooler) = setup("");
    let absurd = (i32::MAX - 1).to_be_bytes();
    let mut at_startup = pooler.endpoint().open();
    at_startup.send(&[absurd.into()]);
    let mut at_password = pooler.endpoint().open();
    at_password.send(&[pooler.endpoint().startup_packet()]);
    at_password.until(b'R');
    at_password.send(&[b"p".into(), absurd.into()]);
    let mut at_rest = pooler.connect();
    at_rest.send(&[b"Q".into(), absurd.into()]);
    for mut client in [at_startup, at_password, at_rest] {
        assert_eq!(client.until_closed().sqlstate(), "08P01");
    }
    assert_eq!(pooler.connect().value("SELECT 1"), "1");
}

#[test]
fn a_very_long_scram_nonce_is_refused() {
    let (_database, pooler) = setup("");
    let mut client = pooler.endpoint().open();
    client.send(&[pooler.endpoint().startup_packet()]);
    client.until(b'R');
    let first = format!("n,,n=,r={}", "x".repeat(8000));
    client.send(&[message(b'p', &[b"SCRAM-SHA-256\0", &(first.len() as u32).to_be_bytes(), first.as_bytes()])]);
    assert_eq!(client.until_closed().sqlstate(), "08P01");
}

#[test]
fn a_malformed_message_rolls_its_transaction_back() {
    let (_database, pooler) = setup("pool: {size: 1}");
    pooler.connect().run("CREATE TABLE t (n int)");
    for malformed in [message(b'?', &[]), message(b'B', &[b"unended"]), message(b'D', &[])] {
        let mut client = pooler.connect();
        client.send(&[extended("INSERT INTO t VALUES (1)", &[]), malformed, sync()]);
        assert_eq!(client.until_closed().sqlstate(), "08P01");
        assert_eq!(pooler.connect().value("SELECT count(*) FROM t"), "0");
    }
}

#[test]
fn a_query_between_an_execute_and_its_sync_commits_and_spoils_no_backend() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("CREATE TABLE t (n int)");
    client.exchange(&[extended("INSERT INTO t VALUES (1)", &[]), query("INSERT INTO t VALUES (2)"), sync()]).ok();
    assert_eq!(client.until(b'Z').ok().status(), 'I');
    assert_eq!(other.value("SELECT sum(n) FROM t"), "3");
}

#[test]
fn a_query_after_unsynced_messages_gets_its_ready_when_it_fails() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run("PREPARE p AS SELECT 1");
    pooler.connect().run("SELECT 1");
    client.query("BEGIN; SELECT 1/0");
    assert_eq!(client.exchange(&[close(b'P', ""), query("EXECUTE p")]).tags(), "3EZ");
}
