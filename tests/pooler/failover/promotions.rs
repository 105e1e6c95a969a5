//! A standby takes over.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use super::*;
use crate::support::message::query;
use crate::support::{DEADLINE, VERIFIER};

/// Whether the write was acknowledged, or `None` if the connection was lost.
fn try_write(client: &mut Client, id: u32) -> Option<bool> {
    client.try_send(&[query(format!("INSERT INTO t VALUES ({id})"))]).ok()?;
    let mut is_acknowledged = false;
    loop {
        match client.try_receive().ok()?.tag {
            b'C' => is_acknowledged = true,
            b'Z' => return Some(is_acknowledged),
            _ => {}
        }
    }
}

#[test]
fn under_write_load_idle_clients_stay_and_each_acknowledged_write_is_there_once() {
    let (database, [standby]) = cluster();
    database.server.set("synchronous_standby_names", "*");
    let pooler = pooler_for(&database, &[database.server.port, standby.port], "pool: {size: 8}", "");
    let mut idle: Vec<_> = (0..20).map(|_| pooler.connect()).collect();
    idle.iter_mut().for_each(|client| _ = client.run("SET work_mem = '5MB'"));
    let (next, is_done, acknowledged) = (AtomicU32::new(0), AtomicBool::new(false), Mutex::new(Vec::new()));
    let (count, start) = (|| acknowledged.lock().unwrap().len(), Instant::now());
    let write = || {
        let mut client = pooler.connect();
        while !is_done.load(Relaxed) && start.elapsed() < DEADLINE {
            let id = next.fetch_add(1, Relaxed);
            match try_write(&mut client, id) {
                Some(true) => acknowledged.lock().unwrap().push(id),
                Some(false) => panic!("a write was refused"),
                None => client = pooler.connect(),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..8).for_each(|_| _ = scope.spawn(write));
        eventually("writes flow", || count() > 200);
        database.server.stop("immediate");
        pooler.await_metric("pgsluice_hosts_in_use", 0);
        let before = count();
        standby.promote();
        let promoted = Instant::now();
        eventually("writes resume", || count() > before + 8);
        println!("writes resumed {:?} after the promotion", promoted.elapsed());
        eventually("writes flow again", || count() > before + 200);
        is_done.store(true, Relaxed);
    });
    let rows = idle[0].run("SELECT id FROM t").rows();
    let stored: BTreeSet<u32> = rows.iter().map(|id| id.parse().unwrap()).collect();
    assert_eq!(stored.len(), rows.len(), "a write ran twice");
    assert!(acknowledged.lock().unwrap().iter().all(|id| stored.contains(id)), "a write was lost");
    idle.iter_mut().for_each(|client| assert_eq!(client.value("SELECT current_setting('work_mem')"), "5MB"));
    assert_eq!(pooler.metric("pgsluice_failovers_total"), 1.0);
    assert!(pooler.metric("pgsluice_queue_held_ticks_total ramp") > 0.0, "the new primary got no ramp");
}

#[test]
fn clients_are_held_for_failover_wait_whatever_trip_after_and_max_wait_say() {
    let (database, [standby]) = cluster();
    let (ports, limits) = ([database.server.port, standby.port], "breaker: {trip_after: 100ms}");
    let patient = pooler_for(&database, &ports, "failover_wait: 1h, admission: {queue: {max_wait: 2s}}", limits);
    let hasty = pooler_for(&database, &ports, "failover_wait: 3s", "breaker: {trip_after: 1h}");
    eventually("both are ready", || [&patient, &hasty].iter().all(|pooler| pooler.http("/readyz").0 == 200));
    let (mut held, mut refused) = (patient.connect(), hasty.connect());
    database.server.stop("fast");
    patient.await_metric(&at("breaker_state", ports[0]), 2);
    held.send(&[query(WRITE)]);
    hasty.await_metric("pgsluice_hosts_in_use", 0);
    assert_refused(&refused.query(WRITE), "failover_wait");
    hasty.connect().run(";");
    standby.promote();
    assert_eq!(held.until(b'Z').value(), standby.port.to_string());
    hasty.await_metric("pgsluice_hosts_in_use", 1);
    assert_eq!(port_of(&mut refused, WRITE), standby.port);
}

#[test]
fn an_old_primary_that_lives_on_is_cut_off_and_no_instance_goes_back_to_it() {
    let (database, [standby]) = cluster();
    let start = || pooler_for(&database, &[database.server.port, standby.port], "failover_wait: 2s", "");
    let pooler = start();
    let (mut idle, mut writer, mut listener) = (pooler.connect(), pooler.connect(), pooler.connect());
    listener.run("LISTEN news");
    writer.run("BEGIN; INSERT INTO t VALUES (1)");
    assert_eq!(port_of(&mut idle, WRITE), database.server.port);
    standby.promote();
    assert_eq!(writer.until_closed().sqlstate(), "08006");
    listener.until_closed().error();
    assert_eq!(port_of(&mut idle, WRITE), standby.port);
    // What is left is the connection that asks it what it is.
    database.await_processes(1, "true");
    assert_eq!(database.direct().value("SELECT count(*) FROM t"), "0");
    let mut listener = pooler.connect();
    listener.run("LISTEN news");
    idle.run("NOTIFY news, 'moved'");
    assert!(listener.notification().contains("moved"));

    let newcomer = start();
    newcomer.await_metric(&at("server_timeline", standby.port), 2);
    assert_eq!(port_of(&mut newcomer.connect(), WRITE), standby.port);
    standby.stop("fast");
    pooler.await_metric("pgsluice_hosts_in_use", 0);
    assert_refused(&idle.query(WRITE), "failover_wait");
}

#[test]
fn two_promoted_standbys_get_no_writes_until_one_is_stopped() {
    let (database, [first, second]) = cluster();
    let pooler = pooler_for(&database, &[first.port, database.server.port, second.port], "failover_wait: 2s", "");
    pooler.await_metric("pgsluice_hosts_in_use", 1);
    let mut client = pooler.connect();
    database.server.stop("fast");
    first.promote();
    second.promote();
    pooler.await_metric("pgsluice_primaries", 2);
    assert_refused(&client.query(WRITE), "several hosts claim to be the primary");
    first.stop("fast");
    pooler.await_metric("pgsluice_hosts_in_use", 1);
    assert_eq!(port_of(&mut client, WRITE), second.port);
}

#[test]
fn a_lone_standby_greets_new_clients_as_a_primary_once_it_is_promoted() {
    let (database, [standby]) = cluster();
    let pooler = pooler_for(&database, &[standby.port], "", "");
    assert_eq!(pooler.connect().reported["in_hot_standby"], "on");
    standby.promote();
    // A greeting is otherwise kept for 25 seconds.
    let promoted = Instant::now();
    eventually("the greeting is current", || pooler.connect().reported["in_hot_standby"] == "off");
    assert!(promoted.elapsed().as_secs() < 20);
}

#[test]
fn a_login_that_every_host_refuses_gets_the_servers_error() {
    let (database, [standby]) = cluster();
    let settings = settings_for(&database, &[standby.port, database.server.port], "dbname: missing", "");
    let pooler = Pooler::start(&settings, &database.name);
    assert_eq!(pooler.endpoint().try_connect().err().unwrap().field('C'), "3D000");
}

#[test]
fn a_user_who_is_not_listed_finds_the_primary() {
    let (database, [standby]) = cluster();
    let hosts = [standby.port, database.server.port].map(|port| format!("127.0.0.1:{port}"));
    let settings =
        format!("databases: {{'*': {{hosts: {hosts:?}}}}}\nfleet: {{max_connections: 10, start_jitter: 0s}}");
    assert_eq!(port_of(&mut Pooler::start(&settings, &database.name).connect(), WRITE), database.server.port);
}

#[test]
fn a_login_that_needs_a_lookup_is_held_for_failover_wait() {
    let (database, [standby]) = cluster();
    database.superuser().run(&format!("CREATE ROLE lookup SUPERUSER LOGIN PASSWORD '{VERIFIER}'"));
    database.server.stop("fast");
    let hosts = [database.server.port, standby.port].map(|port| format!("127.0.0.1:{port}"));
    let settings = format!(
        "databases: {{'*': {{hosts: {hosts:?}, failover_wait: 1h}}}}\nadmission: {{queue: {{max_wait: 3s}}}}\n\
         auth: {{user: lookup}}\nusers: {{lookup: {{password: {PASSWORD}}}}}"
    );
    let pooler = Pooler::start(&settings, &database.name);
    let endpoint = pooler.endpoint();
    let login = std::thread::spawn(move || port_of(&mut endpoint.connect(), WRITE));
    // Each takes two seconds to give up.
    eventually("max_wait is over", || pooler.metric("pgsluice_auth_lookups_total unanswered") >= 2.0);
    standby.promote();
    assert_eq!(login.join().unwrap(), standby.port);
}
