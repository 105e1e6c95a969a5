//! Entries that target standbys.

use super::relay::Relay;
use super::*;

/// The hosts of so many transactions that are open at once, in order of port.
fn spread(pooler: &Pooler, transactions: usize) -> Vec<u16> {
    let mut clients: Vec<_> = (0..transactions).map(|_| pooler.connect()).collect();
    let mut ports: Vec<_> = clients.iter_mut().map(|client| port_of(client, &format!("BEGIN; {READ}"))).collect();
    clients.iter_mut().for_each(|client| _ = client.run("COMMIT"));
    ports.sort_unstable();
    ports
}

#[test]
fn work_goes_to_the_least_loaded_standby_and_spreads_again_when_one_comes_back() {
    let (database, mut standbys) = cluster::<2>();
    standbys.sort_by_key(|standby| standby.port);
    let [a, b] = [standbys[0].port, standbys[1].port];
    let pooler = pooler_for(&database, &[database.server.port, a, b], "target: standby, pool: {size: 6}", "");
    pooler.await_metric("pgsluice_hosts_in_use", 2);
    assert_eq!(spread(&pooler, 6), [a, a, a, b, b, b]);
    assert_eq!(spread(&pooler, 2), [a, b]);
    standbys[0].stop("fast");
    pooler.await_metric(&at("server_up", a), 0);
    pooler.await_metric("pgsluice_hosts_in_use", 1);
    assert_eq!(spread(&pooler, 6), [b; 6]);
    standbys[0].start_again();
    eventually("the load is even again", || spread(&pooler, 6) == [a, a, a, b, b, b]);
}

#[test]
fn a_standby_that_falls_behind_is_left_out_but_an_idle_primary_is_not_lag() {
    let (database, [standby]) = cluster();
    let ports = [database.server.port, standby.port];
    let pooler = pooler_for(&database, &ports, "target: prefer-standby, max_lag: 1s", "");
    let mut client = pooler.connect();
    eventually("the standby is used", || port_of(&mut client, READ) == standby.port);
    standby.superuser("postgres").run("SELECT pg_wal_replay_pause()");
    database.direct().run("INSERT INTO t VALUES (1)");
    eventually("the primary takes over", || port_of(&mut client, READ) == database.server.port);
    assert!(pooler.metric(&at("server_lag_seconds", standby.port)) > 0.9);
    // The only transaction to replay is older than the limit by now.
    standby.superuser("postgres").run("SELECT pg_wal_replay_resume()");
    eventually("the standby is back", || port_of(&mut client, READ) == standby.port);
    assert_eq!(client.value("SELECT count(*) FROM t"), "1");
}

#[test]
fn a_standby_that_is_cut_off_from_its_primary_is_refused() {
    let (database, [standby]) = cluster();
    let pooler = pooler_for(&database, &[standby.port], "target: standby, max_lag: 1s, failover_wait: 1s", "");
    pooler.await_metric("pgsluice_hosts_in_use", 1);
    let mut client = pooler.connect();
    client.run(READ);
    database.server.stop("fast");
    pooler.await_metric("pgsluice_hosts_in_use", 0);
    assert_refused(&client.query(READ), "failover_wait");
    standby.set("wal_retrieve_retry_interval", "100ms");
    database.server.start_again();
    pooler.await_metric("pgsluice_hosts_in_use", 1);
    client.run(READ);
}

#[test]
fn each_standby_has_a_breaker_of_its_own() {
    let (database, [standby]) = cluster();
    let relay = Relay::to(standby.port);
    let pooler = pooler_for(&database, &[relay.port, standby.port], "target: standby", "breaker: {trip_after: 1s}");
    pooler.await_metric("pgsluice_hosts_in_use", 2);
    spread(&pooler, 4);
    relay.cut(true);
    pooler.await_metric(&at("breaker_state", relay.port), 2);
    assert_eq!(spread(&pooler, 4), [standby.port; 4]);
}

#[test]
fn a_host_that_a_reload_drops_is_left_alone() {
    let (database, [standby]) = cluster();
    let pooler = pooler_for(&database, &[standby.port, database.server.port], "target: any", "");
    pooler.await_metric("pgsluice_hosts_in_use", 2);
    assert!(spread(&pooler, 2).contains(&standby.port));
    pooler.reload(&settings_for(&database, &[database.server.port], "", ""));
    Database { server: standby, name: database.name.clone() }.await_processes(0, "true");
    assert_eq!(spread(&pooler, 2), [database.server.port; 2]);
}
