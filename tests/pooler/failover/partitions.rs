//! Hosts that fall silent.

use std::time::Instant;

use super::relay::Relay;
use super::*;
use crate::support::message::query;

#[test]
fn a_silent_first_host_and_a_dead_one_do_not_keep_clients_from_the_primary() {
    let database = Postgres::shared().database();
    let (silent, dead) = (Relay::to(database.server.port), Relay::to(0));
    silent.cut(true);
    let start = Instant::now();
    let pooler = pooler_for(&database, &[silent.port, dead.port, database.server.port], "", "");
    pooler.connect().run(WRITE);
    println!("the first write was done {:?} after the start", start.elapsed());
    assert_eq!(pooler.metric(&at("connect_failures_total", silent.port)), 0.0, "it waited for the silent host");
}

#[test]
fn a_partition_opens_a_lone_hosts_breaker_and_heals_by_itself() {
    let database = Postgres::shared().database();
    let relay = Relay::to(database.server.port);
    let pooler = pooler_for(&database, &[relay.port], "", "breaker: {trip_after: 2s}");
    let mut client = pooler.connect();
    client.run(WRITE);
    relay.cut(true);
    let cut = Instant::now();
    pooler.await_metric("pgsluice_server_up", 0);
    println!("noticed after {:?}", cut.elapsed());
    pooler.await_metric("pgsluice_breaker_state", 2);
    println!("refusing after {:?}", cut.elapsed());
    assert_refused(&client.query(WRITE), "is not answering");
    relay.cut(false);
    eventually("the breaker lets work in", || pooler.metric("pgsluice_breaker_state") < 2.0);
    client.run(WRITE);
}

#[test]
fn a_stuck_statement_fails_but_counts_against_the_pool_until_its_process_has_gone() {
    let database = Postgres::shared().database();
    let relay = Relay::to(database.server.port);
    let pooler = pooler_for(&database, &[relay.port], "target: primary, pool: {size: 1}", "breaker: {trip_after: 2s}");
    let (mut stuck, mut held) = (pooler.connect(), pooler.connect());
    stuck.send(&[query("SELECT pg_sleep(600)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
    relay.cut(true);
    let cut = Instant::now();
    pooler.await_metric("pgsluice_hosts_in_use", 0);
    println!("holding after {:?}", cut.elapsed());
    held.send(&[query("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename = user")]);
    assert_eq!(stuck.until_closed().sqlstate(), "08006");
    println!("the stuck statement failed after {:?}", cut.elapsed());
    assert_eq!(database.processes("wait_event = 'PgSleep'"), 1);
    relay.cut(false);
    let healed = Instant::now();
    assert_eq!(held.until(b'Z').value(), "0");
    println!("served {:?} after it healed", healed.elapsed());
}

#[test]
fn a_pool_that_is_stuck_on_a_partitioned_primary_is_free_for_the_new_one() {
    let (database, [standby]) = cluster();
    let relay = Relay::to(database.server.port);
    let pooler = pooler_for(&database, &[relay.port, standby.port], "pool: {size: 1}", "breaker: {trip_after: 1h}");
    let (mut stuck, mut waiting) = (pooler.connect(), pooler.connect());
    stuck.run("BEGIN; INSERT INTO t VALUES (1)");
    relay.cut(true);
    stuck.send(&[query("COMMIT")]);
    waiting.send(&[query(WRITE)]);
    standby.promote();
    let promoted = Instant::now();
    assert_eq!(waiting.until(b'Z').value(), standby.port.to_string());
    println!("writes resumed {:?} after the promotion", promoted.elapsed());
    assert_eq!(stuck.until_closed().sqlstate(), "08006");
    assert_eq!(waiting.value("SELECT count(*) FROM t"), "0");
}
