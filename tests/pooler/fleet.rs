//! Many instances that share one server's total, and start together.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::scope;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::failover::relay::Relay;
use crate::failover::{cluster, pooler_for, settings_for};
use crate::support::message::query;
use crate::support::{Client, DEADLINE, Database, PASSWORD, Pooler, Postgres, eventually};

const SHARE: &str = "pgsluice_fleet_share";
const INSTANCES: &str = "pgsluice_fleet_instances";
/// A scene is several waits long.
const SCENE_DEADLINE: Duration = DEADLINE.saturating_mul(4);
const SLEEPING: &str = "wait_event = 'PgSleep'";

fn fleet_of(total: usize) -> String {
    format!("fleet: {{max_connections: {total}, start_jitter: 0s}}\n")
}

fn member(database: &Database, settings: &str) -> Pooler {
    pooler_for(database, &[database.server.port], "", settings)
}

fn await_ready(pooler: &Pooler) {
    eventually("it is ready", || pooler.http("/readyz").0 == 200);
}

/// The most connections that the database's owner has while `scene` runs.
fn peak_during(database: &Database, scene: impl FnOnce()) -> usize {
    let (is_done, peak, start) = (AtomicBool::new(false), AtomicUsize::new(0), Instant::now());
    let count = format!("SELECT count(*) FROM pg_stat_activity WHERE usename = '{}'", database.name);
    let mut watcher = database.server.superuser("postgres");
    scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) && start.elapsed() < SCENE_DEADLINE {
                peak.fetch_max(watcher.value(&count).parse().unwrap(), Relaxed);
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        scene();
        is_done.store(true, Relaxed);
    });
    peak.into_inner()
}

/// Clients that want a backend each, again and again, until they are told to stop.
fn press(pooler: &Pooler, clients: usize, until: impl Fn() -> bool) {
    let mut clients: Vec<_> = (0..clients).map(|_| pooler.connect()).collect();
    let (start, mut is_over) = (Instant::now(), false);
    while !is_over {
        assert!(start.elapsed() < SCENE_DEADLINE, "the scene did not end");
        is_over = until();
        clients.iter_mut().for_each(|client| client.send(&[query("SELECT pg_sleep(0.2), txid_current()")]));
        clients.iter_mut().for_each(|client| _ = client.until(b'Z').ok());
    }
}

/// Starts instances at once, and presses each until all have their `part` of a fleet of twenty.
fn join(database: &Database, settings: &str, count: usize, part: f64) {
    let settled = AtomicUsize::new(0);
    scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                let pooler = member(database, settings);
                press(&pooler, 6, || pooler.metric(INSTANCES) == 20.0 && pooler.metric(SHARE) == part);
                settled.fetch_add(1, Relaxed);
                press(&pooler, 6, || settled.load(Relaxed) == count);
            });
        }
    });
}

#[test]
fn twenty_instances_started_at_once_never_pass_the_total() {
    let database = Postgres::start().database();
    let peak = peak_during(&database, || join(&database, &fleet_of(100), 20, 4.0));
    println!("twenty instances had at most {peak} connections of 100");
    assert!((40..=100).contains(&peak), "{peak}");
}

#[test]
fn two_instances_that_use_it_all_make_room_for_eighteen_more() {
    let database = Postgres::start().database();
    let settings = fleet_of(100) + "pool: {size: 50}\nadmission: {adaptive: false, queue: {max_wait: 1h}}";
    let (first, is_done) = ([(); 2].map(|()| member(&database, &settings)), AtomicBool::new(false));
    let peak = peak_during(&database, || {
        scope(|scope| {
            first.iter().for_each(|pooler| _ = scope.spawn(|| press(pooler, 45, || is_done.load(Relaxed))));
            database.await_processes(80, "true");
            join(&database, &settings, 18, 4.0);
            is_done.store(true, Relaxed);
        });
    });
    println!("going from two instances to twenty had at most {peak} connections of 100");
    assert!((80..=100).contains(&peak), "{peak}");
}

fn sleeper(pooler: &Pooler) -> Client {
    let mut client = pooler.connect();
    client.send(&[query("SELECT pg_sleep(600), txid_current()")]);
    client
}

#[test]
fn a_dead_instances_share_comes_back_as_its_server_processes_end() {
    let database = Postgres::start().database();
    let [survivor, doomed] = [(); 2].map(|()| member(&database, &fleet_of(20)));
    [&survivor, &doomed].iter().for_each(|pooler| pooler.await_metric(SHARE, 8));
    let _sleepers = [(); 4].map(|()| sleeper(&doomed));
    database.await_processes(4, SLEEPING);
    doomed.signal(Signal::KILL);
    survivor.await_metric(SHARE, 16 - 4);
    database.superuser().run(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {SLEEPING}"));
    survivor.await_metric(SHARE, 16);
}

#[test]
fn no_share_grows_while_the_server_cannot_be_asked() {
    let database = Postgres::start().database();
    let relay = Relay::to(database.server.port);
    let cut_off = pooler_for(&database, &[relay.port], "", &(fleet_of(20) + "breaker: {trip_after: 4s}"));
    let other = member(&database, &fleet_of(20));
    [&cut_off, &other].iter().for_each(|pooler| pooler.await_metric(SHARE, 8));
    relay.cut(true);
    drop(other);
    cut_off.await_metric("pgsluice_breaker_state", 2);
    assert_eq!([SHARE, "pgsluice_server_budget"].map(|name| cut_off.metric(name)), [8.0; 2]);
    relay.cut(false);
    cut_off.await_metric(SHARE, 16);
}

#[test]
fn the_total_covers_every_database_and_user_and_survives_what_clients_do() {
    let server = Postgres::start();
    let (first, second) = (server.database(), server.database());
    let poolers = [first.pooler(&fleet_of(10)), second.pooler(&fleet_of(10))];
    let mut listeners = poolers.each_ref().map(Pooler::connect);
    listeners.iter_mut().for_each(|client| _ = client.run("LISTEN news"));
    poolers.iter().for_each(|pooler| pooler.await_metric(SHARE, 4));
    let peak = peak_during(&first, || {
        for dbname in [&first.name, "postgres", "template1"] {
            let mut client = poolers[0].endpoint().with("database", dbname).connect();
            for sql in ["SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock_all()", "DISCARD ALL"] {
                client.run(sql);
            }
        }
        press(&poolers[0], 4, || true);
    });
    assert!(peak <= 4, "{peak}");
    poolers[0].connect().run("NOTIFY news, 'still here'");
    assert!(listeners[0].notification().contains("still here"));
    assert!(poolers.iter().all(|pooler| pooler.metric(INSTANCES) == 2.0));
}

#[test]
fn instances_divide_rates_and_bursts() {
    let database = Postgres::start().database();
    let settings = fleet_of(20)
        + "admission: {transactions: {rate: 0.001, burst: 6}}\nclasses: [{name: now, on_overload: refuse}]";
    let poolers = [(); 2].map(|()| member(&database, &settings));
    poolers.iter().for_each(|pooler| pooler.await_metric(SHARE, 8));
    let mut client = poolers[0].connect();
    let passes = |_: &u32| client.query("/* pgsluice: class=now */ SELECT txid_current()").tags().contains('D');
    assert_eq!((0..6).filter(passes).count(), 3);
}

#[test]
fn a_fleet_follows_a_failover_within_its_total() {
    let (database, [standby]) = cluster();
    let poolers = [(); 2].map(|()| pooler_for(&database, &[database.server.port, standby.port], "", &fleet_of(10)));
    poolers.iter().for_each(|pooler| press(pooler, 4, || pooler.metric(SHARE) == 4.0 + 4.0));
    database.server.stop("immediate");
    standby.promote();
    poolers.iter().for_each(|pooler| pooler.await_metric("pgsluice_failovers_total", 1));
    let promoted = Database { server: standby, name: database.name.clone() };
    let peak = peak_during(&promoted, || poolers.iter().for_each(|pooler| press(pooler, 8, || true)));
    assert!((4..=8).contains(&peak), "{peak}");
}

#[test]
fn instances_warm_up_one_at_a_time_and_are_ready_after() {
    for fleet in [String::new(), fleet_of(20)] {
        let database = Postgres::start().database();
        let (name, mut locker) = (&database.name, database.direct());
        locker.run("CREATE TABLE t (id int)");
        locker.run("BEGIN; LOCK t");
        let warm = format!("{{database: {name}, user: {name}, statement: '/* pgsluice: ttl=1h */ SELECT * FROM t'}}");
        let settings = format!("{fleet}pool: {{min: 2}}\ncache: {{warm: [{warm}]}}");
        let first = member(&database, &settings);
        database.await_processes(1, "wait_event = 'relation'");
        let second = member(&database, &settings);
        eventually("it asks for the turn", || database.server.superuser("postgres").value(TRIES_FOR_TURN) != "0");
        assert_eq!([first.http("/readyz").0, second.http("/readyz").0], [503; 2]);
        assert_eq!([&first, &second].map(|pooler| pooler.metric("pgsluice_backends") >= 2.0), [true, false]);
        locker.run("COMMIT");
        await_ready(&first);
        await_ready(&second);
        eventually("its pool is open", || second.metric("pgsluice_backends") >= 2.0);
        assert_eq!(locker.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), "0");
    }
}

const TRIES_FOR_TURN: &str =
    "SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT pg_catalog.pg_advisory_unlock_all()'";

#[test]
fn a_dead_server_does_not_keep_an_instance_unready() {
    let dead = Relay::to(0);
    for fleet in [String::new(), fleet_of(20)] {
        let databases = format!("databases: {{app: {{host: 127.0.0.1, port: {}}}}}", dead.port);
        let settings = format!("{fleet}{databases}\nusers: {{app: {{password: {PASSWORD}}}}}\npool: {{min: 2}}");
        await_ready(&Pooler::start(&settings, "app"));
    }
}

#[test]
fn an_instance_leaves_the_server_alone_and_is_unready_until_its_jitter_is_over() {
    let database = Postgres::shared().database();
    let pooler = member(&database, "fleet: {start_jitter: 1000h}\npool: {min: 1}");
    assert_eq!((pooler.http("/readyz").0, database.processes("true")), (503, 0));
    pooler.connect().run("SELECT txid_current()");
    assert_eq!(pooler.http("/readyz").0, 503);
}

#[test]
fn a_reload_joins_resizes_and_leaves_the_fleet() {
    let database = Postgres::start().database();
    let (pooler, ports) = (member(&database, ""), [database.server.port]);
    let mut client = pooler.connect();
    for (total, share) in [(20, 16), (5, 4)] {
        pooler.reload(&settings_for(&database, &ports, "", &fleet_of(total)));
        press(&pooler, 8, || pooler.metric(SHARE) == f64::from(share));
        eventually("it is within its share", || database.processes("true") <= share as usize);
    }
    pooler.reload(&settings_for(&database, &ports, "", ""));
    database.await_processes(0, "application_name LIKE 'pgsluice fleet%'");
    client.run("SELECT txid_current()");
}
