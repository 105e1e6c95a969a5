//! LISTEN and NOTIFY through the shared connection.

use crate::support::message::query;
use crate::support::setup;

const LISTENER: &str = "application_name = 'pgsluice listener'";

#[test]
fn many_listeners_share_one_connection_and_get_only_their_channels() {
    let (database, pooler) = setup("pool: {size: 1}");
    let mut listeners: Vec<_> = (0..100).map(|_| pooler.connect()).collect();
    for (n, listener) in listeners.iter_mut().enumerate() {
        listener.run(&format!("BEGIN; LISTEN c{}; LISTEN \"Last one\"; COMMIT", n % 2));
    }
    assert_eq!(database.processes(LISTENER), 1);
    pooler.connect().run("NOTIFY c0, 'zero'; NOTIFY c1, 'one'; NOTIFY \"Last one\"");
    for (n, listener) in listeners.iter_mut().enumerate() {
        assert_eq!([listener.notification(), listener.notification()], [["c0:zero", "c1:one"][n % 2], "Last one:"]);
    }
}

#[test]
fn notifications_wait_for_the_end_of_a_transaction_and_an_unlisten_in_it_stops_them() {
    let (database, pooler) = setup("");
    let (mut client, mut witness) = (pooler.connect(), pooler.connect());
    client.run("LISTEN kept; LISTEN dropped");
    witness.run("LISTEN kept");
    client.run("BEGIN; UNLISTEN dropped");
    database.direct().run("NOTIFY dropped; NOTIFY kept");
    witness.notification();
    assert_eq!(client.run("SELECT 1").tags(), "TDCZ");
    client.run("COMMIT");
    assert_eq!(client.notification(), "kept:");
}

#[test]
fn a_clients_own_notification_comes_from_its_pid_before_its_ready() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("LISTEN c");
    for _ in 0..20 {
        other.run("NOTIFY c, 'theirs'");
        client.run("SELECT pg_notify('c', 'mine')");
        assert_eq!(std::mem::take(&mut client.notifications), ["c:theirs", "c:mine (own)"]);
    }
}

#[test]
fn a_listener_that_does_not_read_is_disconnected_and_holds_up_nobody() {
    let (database, pooler) = setup("");
    let (mut slow, mut prompt, mut sender) = (pooler.connect(), pooler.connect(), database.direct());
    slow.run("LISTEN c");
    slow.run("BEGIN");
    prompt.run("LISTEN c");
    for _ in 0..12 {
        sender.run("SELECT count(pg_notify('c', n || repeat('x', 7900))) FROM generate_series(1, 100) n");
        (1..=100).for_each(|n| assert!(prompt.notification().starts_with(&format!("c:{n}x"))));
    }
    assert_eq!(slow.until_closed().sqlstate(), "54000");
}

#[test]
fn listeners_are_disconnected_when_the_shared_connection_drops() {
    let (database, pooler) = setup("");
    let (mut listener, mut bystander) = (pooler.connect(), pooler.connect());
    listener.run("LISTEN c");
    let mine = format!("{LISTENER} AND datname = current_database()");
    database.superuser().run(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {mine}"));
    assert_eq!(listener.until_closed().sqlstate(), "57P01");
    bystander.run("LISTEN c");
    database.direct().run("NOTIFY c, 'again'");
    assert_eq!(bystander.notification(), "c:again");
}

#[test]
fn a_listen_made_by_opaque_code_moves_to_the_shared_connection() {
    let (_database, pooler) = setup("pool: {size: 1}\nnotify: {jitter: 20ms}");
    let (mut listener, mut other) = (pooler.connect(), pooler.connect());
    listener.run("DO $$ BEGIN EXECUTE 'LISTEN ' || 'c'; END $$");
    assert_eq!(other.run("NOTIFY c").tags(), "CZ");
    assert_eq!(listener.notification(), "c:");
}

#[test]
fn a_listener_in_another_encoding_keeps_a_backend_that_converts_for_it() {
    let (_database, pooler) = setup("pool: {size: 2}");
    let mut listener = pooler.endpoint().with("client_encoding", "LATIN1").connect();
    listener.exchange(&[query(b"LISTEN caf\xe9")]).ok();
    pooler.await_metric("pgsluice_pinned listen", 1);
    pooler.connect().run("NOTIFY café, 'é'");
    assert!(listener.receive().body.ends_with(b"caf\xe9\0\xe9\0"));
    listener.run("UNLISTEN *");
    pooler.await_metric("pgsluice_pinned", 0);
}

#[test]
fn a_client_cannot_listen_to_endless_channels() {
    let (_database, pooler) = setup("");
    let mut client = pooler.connect();
    client.run("DO $$ BEGIN FOR n IN 1..10000 LOOP EXECUTE 'LISTEN c' || n; END LOOP; END $$");
    assert_eq!(client.query("LISTEN more").sqlstate(), "54000");
    client.run("NOTIFY more; NOTIFY c10000");
    assert_eq!(client.notification(), "c10000: (own)");
}

#[test]
fn a_notification_is_never_delivered_in_the_wrong_encoding() {
    let (database, pooler) = setup("");
    let mut listener = pooler.connect();
    listener.run("LISTEN c");
    listener.run("SET NAMES 'LATIN1'");
    database.direct().run("NOTIFY c, 'plain'; NOTIFY c, 'é'");
    assert_eq!(listener.until_closed().sqlstate(), "0A000");
    assert_eq!(listener.notifications, ["c:plain"]);
}
