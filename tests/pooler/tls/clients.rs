//! Clients that connect with TLS.

use std::fs;

use super::{assert_cancels, assert_refused, encrypted, secure_setup};
use crate::support::{AUTHORITY, Endpoint, Pki, Pooler, eventually, message, setup};

fn verified(pki: &Pki, root: &str, pooler: &Pooler, options: &str) -> Result<String, String> {
    pooler.endpoint().psql(&format!("sslmode=verify-full sslrootcert={} {options}", pki.path(root)), "SELECT 1")
}

#[test]
fn psql_connects_with_either_version_or_without_tls() {
    let (pki, _database, pooler) = secure_setup("", "");
    for options in ["ssl_min_protocol_version=TLSv1.3", "ssl_max_protocol_version=TLSv1.2", "sslmode=disable"] {
        assert_eq!(verified(&pki, "ca.crt", &pooler, options).unwrap(), "1");
    }
    assert_eq!(pooler.metric("pgsluice_tls_handshakes_total completed"), 2.0);
}

#[test]
fn require_refuses_plain_and_old_logins_but_not_unix_sockets_or_plain_cancels() {
    let (pki, database, pooler) = secure_setup("mode: require, min_version: '1.3'", "");
    assert_refused(pooler.endpoint().psql("sslmode=disable", "SELECT 1"), "TLS is required");
    assert_refused(verified(&pki, "ca.crt", &pooler, "ssl_max_protocol_version=TLSv1.2"), "protocol version");
    let mut local = Endpoint::unix(pooler.folder.path(), pooler.port, &database.name, &database.name).open();
    local.send(&[message::tls_request()]);
    assert_eq!(local.byte(), b'N');
    local.log_in().unwrap();
    let mut client = encrypted(&pki, &pooler).connect();
    assert_cancels(&database, &mut client, |client| pooler.endpoint().cancel(client.cancel_key()));
}

#[test]
fn disable_turns_tls_off_even_with_a_certificate() {
    let (_pki, _database, pooler) = secure_setup("mode: disable", "");
    assert_refused(pooler.endpoint().psql("sslmode=require", "SELECT 1"), "does not support SSL");
    assert_eq!(pooler.endpoint().psql("sslmode=prefer", "SELECT 1").unwrap(), "1");
}

#[test]
fn verify_ca_takes_only_clients_that_the_authority_vouches_for() {
    let (pki, database, pooler) = secure_setup("mode: verify-ca, ca: $CA", "");
    pki.issue("middle", "ca", "middle", AUTHORITY);
    pki.issue("modern", "ca", "app", "extendedKeyUsage=clientAuth");
    pki.issue("bare", "middle", "app", "");
    pki.issue("misused", "ca", "app", "extendedKeyUsage=serverAuth");
    pki.issue("under_modern", "modern", "app", "");
    pki.issue("under_bare", "bare", "app", "");
    pki.issue_for(-1, "expired", "ca", "app", "");
    pki.self_signed("namesake", "Test authority", "-newkey ed25519");
    pki.issue("foreign", "namesake", "app", "");
    let with = |name, version| {
        let options = format!("{} ssl_max_protocol_version=TLSv{version}", pki.libpq_pair(name));
        verified(&pki, "ca.crt", &pooler, &options)
    };
    for (name, version) in [("modern", "1.2"), ("modern", "1.3"), ("bare", "1.2"), ("bare", "1.3")] {
        assert_eq!(with(name, version).unwrap(), "1");
    }
    for name in ["misused", "under_modern", "under_bare", "expired", "namesake", "foreign"] {
        assert_refused(with(name, "1.2"), "alert");
    }
    assert_refused(verified(&pki, "ca.crt", &pooler, ""), "requires a valid client certificate");
    assert!(pooler.log().contains("TLS with the client failed"));
    let mut local = Endpoint::unix(pooler.folder.path(), pooler.port, &database.name, &database.name).connect();
    assert_cancels(&database, &mut local, |client| encrypted(&pki, &pooler).cancel(client.cancel_key()));
}

#[test]
fn direct_tls_needs_alpn() {
    let (pki, database, pooler) = secure_setup("", "");
    let direct = |alpn| Endpoint { tls: Some(pki.client_config(alpn)), is_direct: true, ..pooler.endpoint() };
    assert_cancels(&database, &mut direct(&["postgresql"]).connect(), |client| client.cancel());
    assert_eq!(direct(&[]).open().receive().field('C'), "08P01");
    let error = direct(&["h2"]).open().try_receive().unwrap_err();
    assert!(error.to_string().contains("NoApplicationProtocol"), "{error}");
    if database.server.major_version() >= 17 {
        assert_eq!(verified(&pki, "ca.crt", &pooler, "sslnegotiation=direct").unwrap(), "1");
    }
}

#[test]
fn plain_bytes_behind_the_request_and_a_request_inside_tls_are_refused() {
    let (pki, _database, pooler) = secure_setup("", "");
    let mut eager = pooler.endpoint().open();
    eager.send(&[message::tls_request(), pooler.endpoint().startup_packet()]);
    assert_eq!(eager.until_closed().sqlstate(), "08P01");
    let mut twice = encrypted(&pki, &pooler).open();
    twice.send(&[message::tls_request()]);
    assert_eq!(twice.until_closed().sqlstate(), "08P01");
}

#[test]
fn the_name_that_a_client_asks_for_picks_the_certificate() {
    let pki = Pki::default();
    pki.issue("wild", "ca", "wild", "subjectAltName=DNS:*.shop.test");
    pki.self_signed("bare", "bare.test", "-newkey rsa:2048 -sha384");
    let sni = format!("[{{{}}}, {{{}}}]", pki.pair("wild"), pki.pair("bare"));
    let (_database, pooler) = setup(&format!("tls: {{{}, sni: {sni}}}", pki.pair("server")));
    for (root, host) in [("ca.crt", "localhost"), ("ca.crt", "db.shop.test"), ("bare.crt", "bare.test")] {
        assert_eq!(verified(&pki, root, &pooler, &format!("host={host}")).unwrap(), "1");
    }
    assert_refused(verified(&pki, "ca.crt", &pooler, "host=other.test"), "\"localhost\"");
}

#[test]
fn changed_files_take_effect_once_they_match_and_drop_nobody() {
    let (pki, _database, pooler) = secure_setup("", "");
    let mut client = encrypted(&pki, &pooler).connect();
    pki.issue("next", "ca", "next.test", "");
    let windows_text = fs::read_to_string(pki.path("next.crt")).unwrap().replace('\n', "\r\n");
    fs::write(pki.path("server.crt"), format!("\u{feff}{windows_text}")).unwrap();
    assert_eq!(verified(&pki, "ca.crt", &pooler, "").unwrap(), "1");
    assert!(pooler.log().contains("server.key: it is not the key of"));
    fs::rename(pki.path("next.key"), pki.path("server.key")).unwrap();
    assert_eq!(verified(&pki, "ca.crt", &pooler, "host=next.test").unwrap(), "1");
    assert_eq!(client.value("SELECT 2"), "2");
}

#[test]
fn a_reload_turns_tls_on_and_a_bad_pair_changes_nothing() {
    let (pki, (_database, pooler)) = (Pki::default(), setup(""));
    let (mut client, base) =
        (pooler.connect(), fs::read_to_string(pooler.folder.path().join("pgsluice.yaml")).unwrap());
    pooler.reload(&format!("{base}tls: {{{}, mode: require}}", pki.pair("server")));
    pooler.rewrite(&format!("{base}tls: {{cert: {}, key: {}}}", pki.path("ca.crt"), pki.path("server.key")));
    assert!(pooler.console().query("RELOAD").error().field('M').contains("it is not the key of"));
    assert_eq!(verified(&pki, "ca.crt", &pooler, "").unwrap(), "1");
    assert!(pooler.endpoint().try_connect().is_err());
    assert_eq!(client.value("SELECT 2"), "2");
}

#[test]
fn a_login_may_come_in_records_of_one_byte() {
    let (pki, _database, pooler) = secure_setup("", "");
    let mut client = Endpoint { trickles: true, ..encrypted(&pki, &pooler) }.connect();
    assert_eq!(client.value("SELECT 1"), "1");
}

#[test]
fn a_client_that_is_let_go_is_told_why_and_gets_close_notify() {
    let (pki, _database, pooler) = secure_setup("", "");
    let mut client = encrypted(&pki, &pooler).connect();
    pooler.connect().run(&format!("SELECT pg_terminate_backend({})", client.pid()));
    assert_eq!(client.receive().field('C'), "57P01");
    assert!(client.ends_cleanly());
}

#[test]
fn a_client_that_does_not_read_holds_the_server_back_and_loses_nothing() {
    let (pki, database, pooler) = secure_setup("", "");
    let mut client = encrypted(&pki, &pooler).connect();
    client.send(&[message::query("SELECT n, repeat('x', 10000) FROM generate_series(1, 4000) n")]);
    eventually("the server waits", || database.processes("wait_event = 'ClientWrite'") == 1);
    let expected = (1..=4000).map(|n| vec![n.to_string(), "x".repeat(10_000)]);
    assert!(client.until(b'Z').tagged(b'D').map(|row| row.values()).eq(expected));
}
