//! Connections to servers under each `server_tls.mode`, and what `check` says of them.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use super::{assert_cancels, assert_refused, encrypted, secure_setup};
use crate::support::{AUTHORITY, Database, Pki, Pooler, Postgres, VERIFIER, message};

const ANY_WAY: &str = "host all all all scram-sha-256";
const IS_ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

fn settings(database: &Database, host: &str, port: u16, tls: &str) -> String {
    let name = &database.name;
    let entry = format!("{{host: {host}, port: {port}, server_tls: {{{tls}}}}}");
    format!("databases: {{{name}: {entry}}}\nusers: {{{name}: {{password: '{VERIFIER}'}}}}\n")
}

/// The answer to `sql` through a new pooler, or the reason for which the login was refused.
fn ask_at(database: &Database, host: &str, port: u16, tls: &str, sql: &str) -> Result<String, String> {
    let pooler = Pooler::start(&settings(database, host, port, tls), &database.name);
    let mut client = pooler.endpoint().try_connect().map_err(|refusal| refusal.field('M'))?;
    Ok(client.value(sql))
}

/// `t` or `f`.
fn is_encrypted(database: &Database, host: &str, tls: &str) -> Result<String, String> {
    ask_at(database, host, database.server.port, tls, IS_ENCRYPTED)
}

fn secure_database(rules: &str) -> (Pki, Database) {
    let (pki, database) = (Pki::default(), Postgres::start().database());
    pki.secure(&database.server, "server", rules);
    (pki, database)
}

#[test]
fn each_mode_encrypts_or_falls_back_as_libpq_does() {
    let (pki, database) = (Pki::default(), Postgres::start().database());
    let compare = |expected: [&str; 4]| {
        for (mode, expected) in ["disable", "allow", "prefer", "require"].into_iter().zip(expected) {
            let ours = is_encrypted(&database, "localhost", &format!("mode: {mode}"));
            let libpq = database.endpoint().psql(&format!("sslmode={mode}"), IS_ENCRYPTED);
            assert_eq!(
                [&ours, &libpq].map(|way| way.as_deref().unwrap_or("refused")),
                [expected; 2],
                "{mode}: {ours:?}"
            );
        }
    };
    compare(["f", "f", "f", "refused"]);
    assert_refused(is_encrypted(&database, "localhost", "mode: require"), "does not offer TLS");
    pki.secure(&database.server, "server", ANY_WAY);
    compare(["f", "f", "t", "t"]);
    pki.secure(&database.server, "server", "hostssl all all all scram-sha-256");
    compare(["refused", "t", "t", "t"]);
    pki.secure(&database.server, "server", "hostnossl all all all scram-sha-256");
    compare(["f", "f", "f", "refused"]);
    let folder = database.server.folder.display().to_string();
    assert_eq!(is_encrypted(&database, &folder, "mode: require").unwrap(), "f");
}

#[test]
fn an_authority_is_heeded_in_every_mode_and_the_name_only_in_verify_full() {
    let (pki, database) = secure_database(ANY_WAY);
    pki.self_signed("other", "other", "-newkey ed25519");
    let with = |host, mode, ca| is_encrypted(&database, host, &format!("mode: {mode}, ca: {}", pki.path(ca)));
    assert_eq!(with("localhost", "verify-full", "ca.crt").unwrap(), "t");
    assert_eq!(with("127.0.0.1", "verify-ca", "ca.crt").unwrap(), "t");
    assert_refused(with("127.0.0.1", "verify-full", "ca.crt"), "not for \"127.0.0.1\"");
    assert_refused(with("localhost", "verify-ca", "other.crt"), "not signed by a trusted authority");
    assert_refused(with("localhost", "require", "other.crt"), "not signed by a trusted authority");
    assert_eq!(with("localhost", "prefer", "other.crt").unwrap(), "f");
    assert_refused(is_encrypted(&database, "localhost", "mode: verify-full"), "not signed by a trusted authority");
}

#[test]
fn homemade_certificates_are_judged_as_libpq_judges_them() {
    let (pki, database) = secure_database(ANY_WAY);
    pki.self_signed("own_root", "localhost", "-newkey rsa:2048");
    pki.self_signed("pss", "localhost", "-newkey rsa:2048 -sha384 -sigopt rsa_padding_mode:pss");
    pki.issue("middle", "ca", "middle", AUTHORITY);
    pki.issue("fenced", "ca", "fenced", &format!("{AUTHORITY}\nnameConstraints=permitted;DNS:example.test"));
    pki.issue("bare", "middle", "localhost", "");
    pki.issue("common_name", "ca", "localhost", "extendedKeyUsage=serverAuth");
    pki.issue("marked", "ca", "localhost", AUTHORITY);
    pki.issue("overruled", "ca", "localhost", "subjectAltName=DNS:other.test");
    pki.issue("under_leaf", "server", "localhost", "");
    pki.issue_for(-1, "expired", "ca", "localhost", "");
    let taken = [("own_root", "own_root"), ("pss", "pss"), ("bare", "ca"), ("common_name", "ca"), ("marked", "ca")];
    let refused = [("own_root", "pss"), ("overruled", "ca"), ("under_leaf", "ca"), ("expired", "ca")];
    for (name, root) in taken.into_iter().chain(refused) {
        pki.secure(&database.server, name, ANY_WAY);
        let file = pki.path(&format!("{root}.crt"));
        let ours = is_encrypted(&database, "localhost", &format!("mode: verify-full, ca: {file}"));
        let libpq = database.endpoint().psql(&format!("sslmode=verify-full sslrootcert={file}"), IS_ENCRYPTED);
        assert_eq!([ours.is_ok(), libpq.is_ok()], [taken.contains(&(name, root)); 2], "{name}: {ours:?} {libpq:?}");
    }
    pki.issue("stray", "fenced", "localhost", "extendedKeyUsage=serverAuth");
    pki.secure(&database.server, "stray", ANY_WAY);
    let strict = format!("mode: verify-full, ca: {}", pki.path("ca.crt"));
    assert_refused(is_encrypted(&database, "localhost", &strict), "not signed by a trusted authority");
}

#[test]
fn the_pooler_shows_its_certificate_and_keeps_to_its_lowest_version() {
    let (pki, database) = secure_database("hostssl all all all cert");
    pki.issue("client", "ca", &database.name, "");
    let question = "SELECT version || client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let ask = |tls: &str| ask_at(&database, "localhost", database.server.port, tls, question);
    assert_eq!(ask(&pki.pair("client")).unwrap(), format!("TLSv1.3/CN={}", database.name));
    assert_refused(ask(""), "requires a valid client certificate");
    database.superuser().run("ALTER SYSTEM SET ssl_max_protocol_version = 'TLSv1.2'");
    pki.issue("bare", "ca", "localhost", "");
    pki.secure(&database.server, "bare", "hostssl all all all cert");
    assert_eq!(ask(&pki.pair("client")).unwrap(), format!("TLSv1.2/CN={}", database.name));
    assert_refused(ask("mode: require, min_version: '1.3'"), "ProtocolVersion");
}

#[test]
fn the_server_is_sent_its_name_directly_or_after_a_request() {
    let pki = Pki::default();
    pki.issue("default", "ca", "default.test", "");
    let database = Postgres::shared().database();
    let tls = format!("tls: {{{}, mode: require, sni: [{{{}}}]}}", pki.pair("default"), pki.pair("server"));
    let inner = database.pooler_knowing(VERIFIER, &tls);
    for way in ["postgres", "direct"] {
        let tls = format!("mode: verify-full, ca: {}, negotiation: {way}", pki.path("ca.crt"));
        let outer = Pooler::start(&settings(&database, "localhost", inner.port, &tls), &database.name);
        // The inner one takes cancels without TLS too, so its count of handshakes is the proof.
        let mut handshakes = 0.0;
        assert_cancels(&database, &mut outer.connect(), |client| {
            handshakes = inner.metric("pgsluice_tls_handshakes_total");
            client.cancel();
        });
        assert!(inner.metric("pgsluice_tls_handshakes_total") > handshakes);
    }
}

#[test]
fn large_messages_cancels_and_dead_backends_work_with_tls_on_both_sides() {
    let (pki, database) = secure_database("hostssl all all all scram-sha-256");
    let way = if database.server.major_version() >= 17 { "direct" } else { "postgres" };
    let tls = format!("tls: {{{}}}\nserver_tls: {{mode: require, negotiation: {way}}}", pki.pair("server"));
    let pooler = database.pooler_knowing(VERIFIER, &format!("{tls}\nmin_threads: 2\npool: {{size: 1}}"));
    let text: String = (0..1_000_000).map(|n| n.to_string()).collect();
    let mut clients: Vec<_> = (0..6).map(|_| encrypted(&pki, &pooler).connect()).collect();
    assert!(clients[0].exchange(&[message::extended("SELECT $1::text", &[&text]), message::sync()]).value() == text);
    assert_cancels(&database, &mut clients[0], |client| client.cancel());
    for client in &mut clients {
        let stop = format!(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE usename = '{}'",
            database.name
        );
        database.superuser().run(&stop);
        assert_eq!(client.value(IS_ENCRYPTED), "t");
    }
    assert!(!database.server.log().contains("SSL error"), "{}", database.server.log());
}

/// Whether `pgsluice check` succeeds, and all that it prints.
fn check(settings: &str) -> Result<String, String> {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    fs::write(&file, settings).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_pgsluice")).arg("check").arg(file.path()).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

#[test]
fn plain_bytes_behind_the_servers_consent_are_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.read_exact(&mut [0; 8]).unwrap();
        socket.write_all(b"SR\0\0\0\x08\0\0\0\0").unwrap();
        socket.read(&mut [0]).unwrap()
    });
    let url = format!("postgres://app:secret@127.0.0.1:{port}/app?sslmode=require");
    assert_refused(check(&format!("databases: {{app: {{url: '{url}'}}}}")), "unencrypted data");
    assert_eq!(server.join().unwrap(), 0);
}

#[test]
fn check_reports_tls_on_both_sides_and_tries_every_host() {
    let (pki, database) = secure_database(ANY_WAY);
    let (name, port) = (&database.name, database.server.port);
    let file = |hosts: &str| {
        let entry = format!("{{hosts: [{hosts}], server_tls: {{mode: verify-full, ca: {}}}}}", pki.path("ca.crt"));
        format!(
            "databases: {{{name}: {entry}}}\nusers: {{{name}: {{password: secret}}}}\ntls: {{{}}}",
            pki.pair("server")
        )
    };
    let report = check(&file(&format!("'localhost:{port}'"))).unwrap();
    assert!(report.contains("TLSv1.3") && report.matches("\"CN=server\", valid until").count() == 2, "{report}");
    let report = check(&file(&format!("'localhost:{port}', '127.0.0.1:{port}'"))).unwrap_err();
    assert!(report.contains("logged in") && report.contains("not for \"127.0.0.1\""), "{report}");
}

#[test]
fn check_names_the_file_that_cannot_be_used() {
    let (pki, database, _pooler) = secure_setup("", "");
    pki.issue_for(-1, "expired", "ca", "old", "");
    fs::write(pki.path("cut.crt"), &fs::read(pki.path("ca.crt")).unwrap()[..200]).unwrap();
    let cases = [
        ("tls: {cert: @server.crt, key: @ca.key}", "ca.key: it is not the key of"),
        ("tls: {cert: @server.key, key: @server.key}", "server.key: it holds no certificate"),
        ("tls: {cert: @server.crt, key: @server.crt}", "server.crt: it holds no private key"),
        ("tls: {cert: @server.crt, key: @server.key, ca: @cut.crt}", "cut.crt: a certificate in it is cut short"),
        ("tls: {cert: @expired.crt, key: @expired.key}", "EXPIRED"),
        ("server_tls: {ca: @missing.crt}", "missing.crt: cannot be read"),
        ("auth: {hba_file: @ca.crt}", "ca.crt"),
        ("auth: {userlist: @ca.key}", "ca.key"),
        ("auth: {user: nobody}", "nobody (auth.user): FAILED"),
    ];
    for (section, cause) in cases {
        let base = settings(&database, "127.0.0.1", database.server.port, "");
        assert_refused(check(&(base + &section.replace('@', &pki.path("")))), cause);
    }
}
