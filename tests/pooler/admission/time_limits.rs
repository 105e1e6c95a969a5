//! The four limits on time.

use super::*;
use crate::support::setup;

#[test]
fn statement_timeout_cancels_a_statement_and_keeps_the_connection() {
    let (database, pooler) = setup("pool: {statement_timeout: 1s}");
    let mut client = pooler.connect();
    let replies = client.query("SELECT pg_sleep(60)");
    assert_eq!(replies.sqlstate(), "57014");
    assert!(replies.error().field('M').contains("pool.statement_timeout"));
    database.await_processes(0, "wait_event = 'PgSleep'");
    client.run(WORK);
    assert_eq!(pooler.metric("pgsluice_timeouts_total pool.statement_timeout"), 1.0);
    assert!(pooler.log().contains("pool.statement_timeout"));
}

#[test]
fn transaction_timeout_ends_a_client_and_rolls_it_back() {
    let (database, pooler) = setup("pool: {size: 1, transaction_timeout: 1s}");
    let mut client = sending(pooler.connect(), "BEGIN; CREATE TABLE t (); SELECT pg_sleep(60); COMMIT");
    assert_eq!(client.until_closed().sqlstate(), "25P04");
    database.await_processes(0, "wait_event = 'PgSleep'");
    assert_eq!(pooler.connect().value("SELECT to_regclass('t')"), "NULL");
}

#[test]
fn transaction_timeout_does_not_add_up_transactions_sent_back_to_back() {
    let (_database, pooler) = setup("pool: {transaction_timeout: 2s}");
    let mut client = pooler.connect();
    client.send(&vec![query("SELECT pg_sleep(0.1)"); 25]);
    (0..25).for_each(|_| _ = client.until(b'Z').ok());
}

#[test]
fn idle_in_transaction_timeout_frees_the_clients_locks_and_spares_idle_clients() {
    let (database, pooler) = setup("pool: {idle_in_transaction_timeout: 300ms}");
    let (mut idle, mut client) = (pooler.connect(), pooler.connect());
    client.run("BEGIN; SELECT pg_advisory_xact_lock(1)");
    assert_eq!(client.until_closed().sqlstate(), "25P03");
    database.direct().run(BLOCKED);
    idle.run(WORK);
}

#[test]
fn client_idle_timeout_ends_an_idle_client_but_not_a_working_one() {
    let (_database, pooler) = setup("pool: {client_idle_timeout: 1s}");
    let mut client = pooler.connect();
    client.run("SELECT pg_sleep(1.3)");
    assert_eq!(client.until_closed().sqlstate(), "57P05");
}

#[test]
fn a_commit_whose_wait_for_a_standby_is_cut_short_is_never_acknowledged() {
    let database = crate::support::Postgres::start().database();
    let pooler = database.pooler("pool: {statement_timeout: 300ms}");
    let mut superuser = database.superuser();
    database.direct().run("CREATE TABLE t (n int)");
    superuser.run("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    database.server.stop("fast");
    database.server.start_again();
    for sql in ["INSERT INTO t VALUES (1)", "BEGIN; INSERT INTO t VALUES (1); COMMIT"] {
        let mut client = pooler.connect();
        client.send(&[crate::support::message::query(sql)]);
        let replies = client.until_closed();
        assert!(replies.sqlstate() == "08007" && !replies.tags().contains('Z'), "{replies:?}");
    }
}
