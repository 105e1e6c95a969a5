//! Who gets in, and how many.

use std::net::TcpStream;

use rustix::process::Signal;

use super::*;
use crate::support::{Endpoint, Postgres, VERIFIER, eventually, setup};

#[track_caller]
fn refusal(endpoint: &Endpoint) -> String {
    let error = endpoint.try_connect().err().unwrap();
    ['S', 'C', 'M'].map(|field| error.field(field)).join(" ")
}

#[test]
fn a_wrong_password_and_an_unknown_user_are_refused_alike() {
    let (database, pooler) = setup("");
    let wrong = refusal(&Endpoint { password: "wrong".into(), ..pooler.endpoint() });
    assert!(wrong.starts_with("FATAL 28P01 pgsluice: "), "{wrong}");
    assert_eq!(refusal(&pooler.endpoint().with("user", "nobody")), wrong.replace(&database.name, "nobody"));
    assert_eq!(pooler.metric("pgsluice_connects_total"), 0.0);
    pooler.connect().run(WORK);
}

#[test]
fn a_verifier_serves_logins_and_new_backends() {
    let database = Postgres::shared().database();
    let pooler = database.pooler_knowing(VERIFIER, "");
    assert!(refusal(&Endpoint { password: "wrong".into(), ..pooler.endpoint() }).contains("28P01"));
    let barrier = Barrier::raise(&database);
    let _holder = barrier.block(pooler.connect());
    assert_eq!(pooler.connect().value("SELECT current_user"), database.name);
}

#[test]
fn a_revoked_login_stays_out_during_an_outage() {
    let database = Postgres::start().database();
    let pooler = database.pooler("pool: {max_lifetime: 100ms}\nbreaker: {trip_after: 300ms}");
    let mut client = pooler.connect();
    database.superuser().run(&format!("ALTER ROLE {} NOLOGIN", database.name));
    eventually("a new backend is refused", || {
        client.send(&[query(WORK)]);
        std::iter::repeat_with(|| client.receive().tag).find(|tag| b"EZ".contains(tag)) == Some(b'E')
    });
    assert!(refusal(&pooler.endpoint()).contains("28000"));
    database.server.stop("fast");
    assert!(refusal(&pooler.endpoint()).contains("the breaker is open"));
}

#[test]
#[ignore = "takes most of a minute"]
fn a_revoked_login_stops_working_within_a_minute() {
    let (database, pooler) = setup("");
    pooler.connect().run(WORK);
    database.superuser().run(&format!("ALTER ROLE {} PASSWORD 'changed'", database.name));
    std::thread::sleep(std::time::Duration::from_secs(55));
    assert!(refusal(&pooler.endpoint()).contains("28P01"));
}

#[test]
fn max_clients_refuses_a_login_but_not_a_cancel() {
    let (database, pooler) = setup("max_clients: 1");
    let barrier = Barrier::raise(&database);
    let mut only = barrier.block(pooler.connect());
    assert_eq!(refusal(&pooler.endpoint()), "FATAL 53300 pgsluice: too many clients for the pooler");
    assert_eq!(pooler.metric(r#"pgsluice_logins_refused_total rule="max_clients""#), 1.0);
    only.cancel();
    assert_eq!(only.until(b'Z').sqlstate(), "57014");
    drop(only);
    eventually("there is room again", || pooler.endpoint().try_connect().is_ok());
}

#[test]
fn a_user_and_a_database_each_have_their_own_max_clients() {
    let database = Postgres::shared().database();
    let (pooler, other) = two_of_each(&database, "max_clients: 1", "max_clients: 1", "");
    let first = at(&pooler, "a", &database.name).connect();
    assert!(refusal(&at(&pooler, "a", &other)).contains("53300 pgsluice: too many clients for database \"a\""));
    assert!(refusal(&at(&pooler, "b", &database.name)).contains("53300 pgsluice: too many clients for user"));
    at(&pooler, "b", &other).connect().run(WORK);
    drop(first);
    eventually("there is room again", || at(&pooler, "a", &database.name).try_connect().is_ok());
}

#[test]
fn logins_wait_for_their_bucket_while_established_clients_work() {
    let (_database, pooler) = setup(&format!("admission: {{logins: {{{ONE_TOKEN}}}}}"));
    let (mut established, mut newcomer) = (pooler.connect(), pooler.endpoint().open());
    newcomer.send(&[pooler.endpoint().startup_packet()]);
    pooler.await_metric("pgsluice_bucket_waiting admission.logins", 1);
    established.run(WORK);
    drop(newcomer);
    pooler.await_metric("pgsluice_bucket_waiting admission.logins", 0);
}

#[test]
fn clients_cannot_take_the_descriptors_that_backends_and_cancels_need() {
    let database = Postgres::shared().database();
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", r#"ulimit -n 128 && exec "$0" "$@""#, env!("CARGO_BIN_EXE_pgsluice")]);
    let (name, port) = (&database.name, database.server.port);
    let settings = format!("databases: {{{name}: {{url: 'postgres://{name}:{PASSWORD}@127.0.0.1:{port}'}}}}");
    let mut pooler = Pooler::start_with(limited, &settings, name);
    let mut clients: Vec<_> = (0..128).map_while(|_| pooler.endpoint().try_connect().ok()).collect();
    assert!(refusal(&pooler.endpoint()).contains("53300"));
    let barrier = Barrier::raise(&database);
    let silent: Vec<_> = (0..100).map(|_| TcpStream::connect(("127.0.0.1", pooler.http_port)).unwrap()).collect();
    let mut working: Vec<_> = clients.drain(..5).map(|client| barrier.block(client)).collect();
    working[0].cancel();
    assert_eq!(working[0].until(b'Z').sqlstate(), "57014");
    drop(silent);
    assert_eq!(pooler.metric("pgsluice_connect_failures_total"), 0.0);
    pooler.signal(Signal::QUIT);
    assert!(pooler.await_exit().success());
}
