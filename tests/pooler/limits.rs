//! A client that asks too much, stalls or panics costs a bounded amount, and the others carry on.

use crate::herd::{ADMITTED, Herd, Protocol, hold_backend, shop};
use crate::support::message::*;
use crate::support::{eventually, setup};

/// Far below what each flood would take if it were kept.
const ALLOWANCE_KIB: usize = 96 << 10;

#[test]
fn parses_without_end_are_not_kept() {
    let (_database, pooler) = setup("");
    let mut client = pooler.connect();
    client.run("BEGIN; SELECT 1");
    let (before, filler) = (pooler.memory_kib(), "x".repeat(500_000));
    for name in ["", "named"] {
        for number in 0..300 {
            client.send(&[parse(name, format!("SELECT {number} -- {filler}")), close(b'S', name)]);
        }
        client.exchange(&[sync()]).ok();
    }
    assert!(pooler.memory_kib() < before + ALLOWANCE_KIB, "{before} to {}", pooler.memory_kib());
    let slots: usize = client.value("SELECT count(*) FROM pg_prepared_statements").parse().unwrap();
    assert!(slots <= 20, "{slots}");
}

#[test]
fn a_query_of_many_sets_or_resets_does_not_multiply_the_settings() {
    let (_database, pooler) = setup("");
    let mut client = pooler.endpoint().with("app.long", &"x".repeat(9000)).connect();
    client.run(&format!("SET app.longer = '{}'", "x".repeat(200_000)));
    let before = pooler.memory_kib();
    client.run(&"SET application_name = 'a';".repeat(1500));
    assert!(pooler.memory_kib() < before + ALLOWANCE_KIB);
    client.run("BEGIN");
    assert_eq!(client.query(&"RESET ALL;".repeat(1000)).sqlstate(), "54000");
    assert_eq!(client.run("ROLLBACK").status(), 'I');
}

#[test]
fn clients_that_stall_in_long_statements_make_way() {
    let (_database, pooler) = setup("admission: {queue: {max_wait: 1m}}");
    let long = query(format!("SELECT 1 -- {}", "x".repeat(4_000_000)));
    let mut stalled: Vec<_> = (0..8).map(|_| pooler.connect()).collect();
    stalled.iter_mut().for_each(|client| client.send(&[long[..long.len() - 1].into()]));
    let mut client = pooler.connect();
    assert_eq!(client.exchange(&[long]).value(), "1");
    eventually("one has been sent away", || pooler.metric("pgsluice_clients") < 9.0);
}

#[test]
fn a_long_statement_that_waits_for_room_can_be_cancelled() {
    let (_database, pooler) = shop("pool: {size: 1}\nadmission: {queue: {max_wait: 1m}}");
    let long = query(format!("UPDATE stock SET n = n + 1 -- {}", "x".repeat(4_190_000)));
    let (mut holder, mut herd) = (hold_backend(&pooler), Herd::of(&pooler, 8));
    herd.requests = vec![vec![long]; 8];
    herd.send(&pooler, ADMITTED);
    let (mut late, before) = (pooler.connect(), pooler.metric(ADMITTED));
    late.send(&[query(format!("DELETE FROM stock -- {}", "x".repeat(100_000)))]);
    // A cancel that comes before its statement does nothing.
    std::thread::scope(|scope| {
        let (key, answer) = (late.cancel_key().to_vec(), scope.spawn(|| late.until(b'Z')));
        eventually("it is cancelled", || {
            pooler.endpoint().cancel(&key);
            answer.is_finished()
        });
        assert_eq!(answer.join().unwrap().sqlstate(), "57014");
    });
    assert_eq!(pooler.metric(ADMITTED), before);
    holder.run("COMMIT");
    herd.replies().into_iter().for_each(|replies| _ = replies.ok());
    assert_eq!(late.value("SELECT n FROM stock"), "9");
}

#[test]
fn statements_past_the_limit_do_not_pin_the_whole_pool() {
    let (_database, pooler) = setup("pool: {size: 2}");
    let text = format!("SELECT 1 -- {}", "x".repeat(1 << 20));
    let request: Vec<_> = (0..17).map(|number| parse(&format!("s{number}"), &text)).chain([sync()]).collect();
    let (mut first, mut second) = (pooler.connect(), pooler.connect());
    first.exchange(&request).ok();
    pooler.await_metric("pgsluice_pinned", 1);
    assert_eq!(second.exchange(&request).sqlstate(), "54000");
    assert_eq!(pooler.connect().value("SELECT 1"), "1");
}

#[test]
fn clients_that_never_read_do_not_keep_the_whole_pool() {
    let (database, pooler) = setup("pool: {size: 2}\nadmission: {queue: {max_wait: 1m}, adaptive: false}");
    let mut stalled = [(); 2].map(|()| pooler.connect());
    for (number, client) in stalled.iter_mut().enumerate() {
        client.send(&[query(format!("SELECT {number}, repeat('x', 10000), generate_series(1, 100000)"))]);
    }
    database.await_processes(2, "wait_event = 'ClientWrite'");
    assert_eq!(pooler.connect().value("SELECT 1"), "1");
    assert_eq!(pooler.metric("pgsluice_timeouts_total stalled"), 1.0);
}

#[test]
fn a_stalled_login_gives_its_seat_to_a_new_one() {
    let (_database, pooler) = setup("max_clients: 1");
    let mut stalled = pooler.endpoint().open();
    stalled.send(&[pooler.endpoint().startup_packet()]);
    stalled.until(b'R');
    eventually("a login gets in", || pooler.endpoint().try_connect().is_ok());
    assert_eq!(stalled.until_closed().sqlstate(), "53300");
}

#[test]
fn a_long_backlog_of_notifications_arrives_whole_and_in_order() {
    let (database, pooler) = setup("");
    let mut listener = pooler.connect();
    listener.run("LISTEN news");
    listener.run("BEGIN");
    database.direct().run("SELECT pg_notify('news', lpad(n::text, 7000)) FROM generate_series(1, 100) n");
    listener.run("COMMIT");
    for number in 1..=100 {
        assert_eq!(listener.notification(), format!("news:{number:7000}"));
    }
    listener.run("SELECT pg_notify('news', lpad(n::text, 7000)) FROM generate_series(1, 100) n");
    assert_eq!(listener.notifications.len(), 100, "its own come before its ReadyForQuery");
}

#[test]
fn a_read_that_waits_for_a_lane_does_not_hold_up_the_exit() {
    let (_database, mut pooler) = shop("pool: {size: 1, batch: always}");
    let mut herd = Herd::of(&pooler, 2).asking(Protocol::Simple, "SELECT n FROM stock");
    let _holder = herd.queue(&pooler);
    pooler.signal(rustix::process::Signal::QUIT);
    assert!(pooler.await_exit().success());
}

/// Only a debug build can be made to panic.
#[cfg(debug_assertions)]
#[test]
fn a_panic_takes_no_other_client_and_leaves_nothing_running() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut doomed, mut bystander) = (pooler.connect(), pooler.connect());
    doomed.run("LISTEN news");
    doomed.send(&[query("SELECT pg_sleep(600)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
    doomed.send(&[query("SELECT 'pgsluice: panic'")]);
    doomed.until_closed();
    assert_eq!(bystander.value("SELECT 1"), "1");
    database.await_processes(0, "wait_event = 'PgSleep' OR application_name = 'pgsluice listener'");
    pooler.await_metric("pgsluice_clients", 1);
    assert!(pooler.log().contains("panicked"));
    std::fs::write(pooler.folder.path().join("log"), "").unwrap();
}
