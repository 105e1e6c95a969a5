//! The cap, the token buckets and the queues in front of them.

use super::*;
use crate::support::message::{extended, sync};
use crate::support::{Postgres, eventually, setup};

const NO_QUEUE: &str = "admission: {queue: {max_length: 0}}";

#[test]
fn clients_beyond_the_cap_wait_and_are_all_served() {
    let (database, pooler) = setup("pool: {size: 3}\nadmission: {queue: {max_wait: 1h}}");
    let barrier = Barrier::raise(&database);
    let clients: Vec<_> = (0..12).map(|_| sending(pooler.connect(), BLOCKED)).collect();
    pooler.await_metric("pgsluice_queue_length", 9);
    database.await_processes(3, "wait_event = 'advisory'");
    assert!(database.processes("true") <= 3 + 2);
    barrier.lift();
    clients.into_iter().for_each(|mut client| _ = client.until(b'Z').ok());
    assert_eq!(pooler.metric("pgsluice_backends"), 3.0);
}

#[test]
fn a_burst_waits_for_its_tokens_and_is_not_refused() {
    let (_database, pooler) = setup("admission: {transactions: {rate: 20, burst: 1}}");
    let clients: Vec<_> = (0..10).map(|_| pooler.connect()).collect();
    let start = std::time::Instant::now();
    let clients: Vec<_> = clients.into_iter().map(|client| sending(client, WORK)).collect();
    clients.into_iter().for_each(|mut client| _ = client.until(b'Z').ok());
    assert!(start.elapsed().as_millis() >= 9 * 50);
    assert_eq!(pooler.metric("pgsluice_bucket_passed_total admission.transactions"), 10.0);
}

#[test]
fn the_overall_bucket_takes_one_token_for_a_whole_transaction() {
    let database = Postgres::shared().database();
    let settings = format!("admission: {{transactions: {{{ONE_TOKEN}}}, queue: {{max_length: 0}}}}");
    let (pooler, other) = two_of_each(&database, "", "", &settings);
    let mut client = at(&pooler, "a", &database.name).connect();
    ["BEGIN", WORK, WORK, "COMMIT", ";", "SET work_mem = '5MB'"].into_iter().for_each(|sql| _ = client.run(sql));
    assert_refused(&at(&pooler, "b", &other).connect().query(WORK), "for admission.transactions");
}

#[test]
fn a_databases_bucket_holds_all_its_users_and_no_other_database() {
    let database = Postgres::shared().database();
    let own = format!("admission: {{transactions: {{{ONE_TOKEN}}}, queue: {{max_length: 0}}}}");
    let (pooler, other) = two_of_each(&database, &own, "", "");
    at(&pooler, "a", &database.name).connect().run(WORK);
    assert_refused(&at(&pooler, "a", &other).connect().query(WORK), "the database's admission.transactions is full");
    at(&pooler, "b", &other).connect().run(WORK);
}

#[test]
fn a_users_bucket_holds_it_in_every_database_and_no_other_user() {
    let database = Postgres::shared().database();
    let (pooler, other) =
        two_of_each(&database, "", &format!("admission: {{transactions: {{{ONE_TOKEN}}}}}"), NO_QUEUE);
    at(&pooler, "a", &database.name).connect().run(WORK);
    assert_refused(&at(&pooler, "b", &database.name).connect().query(WORK), "the user's admission.transactions");
    at(&pooler, "b", &other).connect().run(WORK);
}

#[test]
fn a_transaction_that_waits_too_long_stays_failed_on_a_usable_connection() {
    let (database, pooler) = setup("pool: {size: 1}\nadmission: {queue: {max_wait: 3s}}");
    database.direct().run("CREATE TABLE t ()");
    let (barrier, mut late) = (Barrier::raise(&database), pooler.connect());
    let mut holder = barrier.block(pooler.connect());
    late.run("BEGIN");
    let refusal = late.query("INSERT INTO t DEFAULT VALUES");
    assert_refused(&refusal, "waited too long in the queue for pool.size");
    assert_eq!(refusal.status(), 'E');
    barrier.lift();
    holder.until(b'Z').ok();
    assert_eq!(late.query("INSERT INTO t DEFAULT VALUES").sqlstate(), "25P02");
    assert_eq!(late.run("COMMIT").0[0].strings(0)[0], "ROLLBACK");
    assert_eq!(late.value("SELECT count(*) FROM t"), "0");
    assert_eq!(pooler.metric(r#"pgsluice_refused_total reason="waited_too_long",rule="pool.size""#), 1.0);
    assert!(pooler.log().contains("refused a request"));
}

#[test]
fn a_full_queue_refuses_a_pipeline_with_one_error() {
    let (database, pooler) = setup("pool: {size: 1}\nadmission: {queue: {max_length: 1}}");
    let (barrier, mut extra) = (Barrier::raise(&database), pooler.connect());
    let _holder = barrier.block(pooler.connect());
    let mut waiter = sending(pooler.connect(), WORK);
    pooler.await_metric("pgsluice_queue_length", 1);
    let refusal = extra.exchange(&[extended(WORK, &[]), extended(WORK, &[]), sync()]);
    assert_refused(&refusal, "the queue for pool.size is full");
    assert_eq!(refusal.tags(), "EZ");
    barrier.lift();
    waiter.until(b'Z').ok();
    extra.run(WORK);
}

#[test]
fn a_client_that_retries_straight_after_refusals_is_paced() {
    let (_database, pooler) = setup(&format!("admission: {{transactions: {{{ONE_TOKEN}}}, queue: {{max_length: 0}}}}"));
    let mut client = pooler.connect();
    client.run(WORK);
    eventually("a retry is paced", || {
        client.send(&vec![query(WORK); 6]);
        (0..6).for_each(|_| assert_refused(&client.until(b'Z'), "is full"));
        pooler.metric("pgsluice_paced_retries_total") > 0.0
    });
}
