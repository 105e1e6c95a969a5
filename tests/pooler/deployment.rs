//! Running behind a load balancer and beside other instances.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use rustix::process::Signal;

use crate::support::{Client, DEADLINE, Database, Endpoint, Pooler, Postgres, VERIFIER, eventually, message, setup};
use crate::tls::{assert_cancels, encrypted, secure_setup};

const TRUSTS_LOOPBACK: &str = "proxy_protocol: {trusted: [127.0.0.0/8]}";
const TEXT_HEADER: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 5432\r\n";
const BINARY_HEADER: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x08\xc0\0\x02\x01\x0f\xa0\x15\x38";
const LOCAL_HEADER: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

fn behind(header: &[u8], endpoint: Endpoint) -> Endpoint {
    Endpoint { preface: header.into(), ..endpoint }
}

#[test]
fn a_trusted_balancer_names_the_client_with_or_without_tls() {
    let (pki, database, pooler) = secure_setup("", &format!("{TRUSTS_LOOPBACK}\nlog: {{level: debug}}"));
    let direct = Endpoint { tls: Some(pki.client_config(&["postgresql"])), is_direct: true, ..pooler.endpoint() };
    for endpoint in [pooler.endpoint(), Endpoint { trickles: true, ..encrypted(&pki, &pooler) }, direct] {
        for header in [TEXT_HEADER, BINARY_HEADER, LOCAL_HEADER, b""] {
            assert_eq!(behind(header, endpoint.clone()).connect().value("SELECT 1"), "1");
        }
    }
    let log = pooler.log();
    let logins = |client| log.lines().filter(|line| line.contains("logged in") && line.contains(client)).count();
    assert_eq!(["192.0.2.7:4000", "192.0.2.8:4000", "127.0.0.1"].map(logins), [3, 3, 6]);
    assert_cancels(&database, &mut behind(TEXT_HEADER, pooler.endpoint()).connect(), Client::cancel);
}

#[test]
fn the_real_address_is_what_rules_and_the_console_see() {
    let rules = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&rules, "local all all peer\nhostssl all all 192.0.2.7/32 scram-sha-256\n").unwrap();
    let settings = format!("{TRUSTS_LOOPBACK}\nauth: {{hba_file: {}}}", rules.path().display());
    let (pki, _database, pooler) = secure_setup("", &settings);
    let from = |header| behind(header, encrypted(&pki, &pooler)).try_connect();
    let _client = from(TEXT_HEADER).unwrap();
    let shown = pooler.show("CLIENTS", &["addr", "port", "local_addr", "tls"]);
    assert!(shown.iter().any(|row| row.starts_with("192.0.2.7|4000|192.0.2.1|TLSv1.3/")), "{shown:?}");
    for (header, address) in [(BINARY_HEADER, "192.0.2.8"), (LOCAL_HEADER, "127.0.0.1")] {
        assert!(from(header).err().unwrap().field('M').contains(address));
    }
}

#[test]
fn a_header_from_anyone_else_or_a_broken_one_is_refused() {
    let refusal = |pooler: &Pooler, header| behind(header, pooler.endpoint()).open().receive().field('M');
    let (_database, pooler) = setup("proxy_protocol: {trusted: [192.0.2.0/24]}");
    for header in [TEXT_HEADER, BINARY_HEADER] {
        assert!(refusal(&pooler, header).contains("not in proxy_protocol.trusted"));
    }
    let (_database, pooler) = setup(TRUSTS_LOOPBACK);
    assert!(refusal(&pooler, b"PROXY TCP4 nowhere\r\n").contains("invalid PROXY header"));
    assert!(refusal(&pooler, &[TEXT_HEADER, BINARY_HEADER].concat()).contains("startup packet"));
}

#[test]
fn a_balancers_health_check_is_no_failed_login() {
    let (_database, pooler) = setup(TRUSTS_LOOPBACK);
    let mut check = behind(LOCAL_HEADER, pooler.endpoint()).open();
    check.socket().shutdown(std::net::Shutdown::Write).unwrap();
    assert!(check.ends_cleanly());
    assert_eq!(pooler.metric("pgsluice_login_failures_total"), 0.0);
}

/// A pooler that listens on these ports and in this folder, rather than on its own.
fn pooler_at(database: &Database, [port, http_port]: [u16; 2], folder: &Path, settings: &str) -> Pooler {
    let places = format!("--http 127.0.0.1:{http_port} --listen 127.0.0.1:{port} --listen {}", folder.display());
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec \"$0\" {places} \"$7\""), env!("CARGO_BIN_EXE_pgsluice")]);
    let (name, server_port) = (&database.name, database.server.port);
    let login = format!("databases: {{{name}: {{port: {server_port}, host: 127.0.0.1}}}}");
    Pooler::start_with(shell, &format!("{login}\nusers: {{{name}: {{password: '{VERIFIER}'}}}}\n{settings}"), name)
}

#[test]
fn a_new_process_takes_over_every_socket_while_the_old_one_finishes() {
    let (database, mut old) = setup("reuse_port: true");
    let mut busy = old.connect();
    busy.run("BEGIN; SELECT 1");
    let new = pooler_at(&database, [old.port, old.http_port], old.folder.path(), "reuse_port: true");
    let local = Endpoint::unix(old.folder.path(), old.port, &database.name, &database.name);
    old.signal(Signal::TERM);
    eventually("the old one drains", || old.log().contains("stopped listening"));
    eventually("the new one is ready", || new.http("/readyz").0 == 200);
    assert!((0..20).all(|_| new.http("/readyz").0 == 200));
    busy.run("COMMIT");
    assert!(old.await_exit().success());
    assert_eq!([new.connect().value("SELECT 1"), local.connect().value("SELECT 2")], ["1", "2"]);
    assert_eq!(new.metric("pgsluice_logins_total"), 2.0);
}

#[test]
fn no_connection_is_reset_while_a_port_changes_hands() {
    let (database, mut old) = setup("reuse_port: true");
    let new = pooler_at(&database, [old.port, 0], old.folder.path(), "reuse_port: true");
    let (endpoint, answered, is_over) = (new.endpoint(), AtomicUsize::new(0), AtomicBool::new(false));
    let knock = || {
        let start = Instant::now();
        while !is_over.load(Relaxed) && start.elapsed() < DEADLINE {
            let mut client = endpoint.open();
            client.send(&[message::tls_request()]);
            assert_eq!(client.byte(), b'N');
            answered.fetch_add(1, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..8).for_each(|_| drop(scope.spawn(knock)));
        eventually("connections flow", || answered.load(Relaxed) > 100);
        old.signal(Signal::TERM);
        assert!(old.await_exit().success());
        is_over.store(true, Relaxed);
    });
}

#[test]
fn connections_that_wait_to_be_accepted_are_answered_by_a_process_that_is_stopping() {
    let (_database, pooler) = setup("reuse_port: true");
    pooler.signal(Signal::STOP);
    let mut queued: Vec<_> = (0..100).map(|_| pooler.endpoint().open()).collect();
    pooler.signal(Signal::TERM);
    pooler.signal(Signal::CONT);
    eventually("it drains", || pooler.log().contains("shutting down"));
    queued.iter_mut().for_each(|client| client.log_in().unwrap());
}

#[test]
fn without_reuse_port_a_live_unix_socket_is_left_alone() {
    let (database, first) = setup("");
    let settings = first.folder.path().join("second.yaml");
    let port = first.port;
    std::fs::write(
        &settings,
        format!("databases: {{app: {{host: 127.0.0.1, port: {port}}}}}\nunix_socket: {{port: {port}}}"),
    )
    .unwrap();
    let mut second = Command::new(env!("CARGO_BIN_EXE_pgsluice"));
    let output = second.arg("--listen").args([first.folder.path(), &settings]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("in use"));
    Endpoint::unix(first.folder.path(), port, &database.name, &database.name).connect();
}

#[test]
fn the_unix_socket_has_the_mode_and_group_that_are_set() {
    // Only root may give a file to a group that it is not in.
    let group = if rustix::process::geteuid().is_root() { 1 } else { rustix::process::getegid().as_raw() };
    let name = uzers::get_group_by_gid(group).map_or(group.to_string(), |group| group.name().display().to_string());
    let (_database, pooler) = setup(&format!("unix_socket: {{mode: '0660', group: '{name}'}}"));
    let file = pooler.folder.path().join(format!(".s.PGSQL.{}", pooler.port)).metadata().unwrap();
    assert_eq!((file.mode() & 0o777, file.gid()), (0o660, group));
}

#[test]
fn a_cancel_at_the_wrong_instance_reaches_the_right_one() {
    let (pki, database, owner) = secure_setup("mode: require", TRUSTS_LOOPBACK);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let peers = format!("fleet: {{peers: ['{}', 'localhost:{}']}}", silent.local_addr().unwrap(), owner.port);
    let other = database.pooler(&format!("tls: {{{}}}\n{peers}", pki.pair("server")));
    let ways = [(0, other.endpoint(), 0.0), (2, encrypted(&pki, &other), 1.0)];
    for ((minor_version, way, handshakes), delivered) in ways.into_iter().zip([1.0, 2.0]) {
        let mut client = Endpoint { minor_version, ..behind(TEXT_HEADER, encrypted(&pki, &owner)) }.connect();
        assert_cancels(&database, &mut client, |client| {
            let before = owner.metric("pgsluice_tls_handshakes_total");
            way.cancel(client.cancel_key());
            assert_eq!(owner.metric("pgsluice_cancels_total"), delivered);
            assert_eq!(owner.metric("pgsluice_tls_handshakes_total") - before, handshakes);
        });
    }
}

#[test]
fn a_wrong_secret_cancels_nothing_and_is_not_passed_on_twice() {
    let database = Postgres::shared().database();
    let (third, visits) = counting_peer();
    let owner = database.pooler(&format!("fleet: {{peers: ['127.0.0.1:{third}']}}"));
    let other = database.pooler(&format!("fleet: {{peers: ['{}:{}']}}", owner.folder.path().display(), owner.port));
    let mut client = owner.connect();
    let mut key = client.cancel_key().to_vec();
    key[7] ^= 1;
    other.endpoint().cancel(&key);
    assert_eq!(other.metric("pgsluice_cancels_forwarded_total unclaimed"), 1.0);
    assert_eq!((owner.metric("pgsluice_cancels_total"), visits.load(Relaxed)), (0.0, 0));
    assert_cancels(&database, &mut client, |client| other.endpoint().cancel(client.cancel_key()));
}

#[test]
fn made_up_keys_share_their_roll_calls() {
    let (peer, visits) = counting_peer();
    let (_database, pooler) = setup(&format!("fleet: {{peers: ['127.0.0.1:{peer}']}}"));
    let endpoint = pooler.endpoint();
    let cancel = || endpoint.cancel(&(rand::random::<u64>() >> 2 | 1 << 62).to_be_bytes());
    std::thread::scope(|scope| (0..100).for_each(|_| drop(scope.spawn(cancel))));
    let visits = visits.load(Relaxed);
    assert!(visits < 30 && visits as f64 == pooler.metric("pgsluice_peer_roll_calls_total"), "{visits}");
}

/// The port of a peer that owns no client, and the number of connections that it has had.
fn counting_peer() -> (u16, Arc<AtomicUsize>) {
    let (listener, visits) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = (listener.local_addr().unwrap().port(), visits.clone());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            visits.fetch_add(1, Relaxed);
            _ = socket.read(&mut [0; 64]).and_then(|_| socket.write_all(b"N\0\0"));
        }
    });
    counted
}

#[test]
fn a_sidecar_does_not_take_a_busy_pooler_for_one_that_is_down() {
    let (database, central) = setup("pool: {size: 1}\nadmission: {queue: {max_wait: 1h}}");
    let sidecar = crate::failover::pooler_for(&database, &[central.port], "", "");
    let (mut holder, mut waiter) = (central.connect(), sidecar.connect());
    holder.run("BEGIN; SELECT txid_current()");
    waiter.send(&[message::query("SELECT lower('QUEUED')")]);
    let pings = || central.metric("pgsluice_local_answers_total");
    let before = pings();
    eventually("checks go on", || pings() >= before + 4.0);
    holder.run("COMMIT");
    assert_eq!(waiter.until(b'Z').value(), "queued");
    assert!(!sidecar.log().contains("not answering"));
}
