//! Backends' lifetimes, and the budget that a server's pools share.

use super::*;
use crate::support::{Postgres, eventually, setup};

const BACKEND: &str = "SELECT pg_backend_pid() + 0";

#[test]
fn a_backend_is_replaced_at_its_lifetime_but_not_in_a_transaction() {
    let (_database, pooler) = setup("pool: {size: 1, max_lifetime: 100ms}");
    let mut client = pooler.connect();
    client.run("BEGIN");
    let first = client.value(BACKEND);
    client.run("SELECT pg_sleep(0.7)");
    assert_eq!(client.value(BACKEND), first);
    client.run("COMMIT");
    assert_ne!(client.value(BACKEND), first);
}

#[test]
fn pool_min_is_opened_at_start_and_idle_backends_close_down_to_it() {
    let database = Postgres::shared().database();
    let (pooler, _) = two_of_each(&database, "pool: {min: 2, idle_timeout: 200ms}", "", "");
    let backends = format!("pgsluice_backends_idle user=\"{}\"", database.name);
    pooler.await_metric(&backends, 2);
    let barrier = Barrier::raise(&database);
    let clients: Vec<_> = (0..4).map(|_| barrier.block(at(&pooler, "a", &database.name).connect())).collect();
    barrier.lift();
    clients.into_iter().for_each(|mut client| _ = client.until(b'Z').ok());
    pooler.await_metric(&backends, 2);
    eventually("the others have closed", || database.processes("true") <= 2 + 1);
}

#[test]
fn the_automatic_budget_is_below_max_connections() {
    let (_database, pooler) = setup("");
    pooler.connect().run(WORK);
    assert_eq!(pooler.metric("pgsluice_server_budget"), 200.0 - 3.0 - 10.0);
}

#[test]
fn a_quiet_pool_makes_way_under_one_budget_whatever_else_its_database_sets() {
    let database = Postgres::shared().database();
    let (pooler, _) = two_of_each(&database, "breaker: {trip_after: 1h}", "", "admission: {server_budget: 6}");
    for name in ["a", "b"] {
        let barrier = Barrier::raise(&database);
        let clients: Vec<_> = (0..4).map(|_| barrier.block(at(&pooler, name, &database.name).connect())).collect();
        eventually("the budget is kept", || database.processes("true") <= 6);
        barrier.lift();
        clients.into_iter().for_each(|mut client| _ = client.until(b'Z').ok());
    }
    assert!(pooler.metric("pgsluice_budget_waits_total database=\"b\"") > 0.0);
}

#[test]
fn a_service_connection_does_not_use_up_the_smallest_budget() {
    let (_database, pooler) = setup("admission: {server_budget: 1}");
    let mut client = pooler.connect();
    for _ in 0..3 {
        client.run(WORK);
        std::thread::sleep(std::time::Duration::from_millis(600));
    }
    assert_eq!(pooler.metric("pgsluice_refused_total"), 0.0);
}
