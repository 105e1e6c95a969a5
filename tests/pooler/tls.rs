//! TLS towards clients and towards servers.

mod clients;
mod servers;
mod storms;

use crate::support::{Client, Database, Endpoint, Pki, Pooler, message, setup};

/// A pooler that presents `server`, with these further keys under `tls`, and these further settings.
pub fn secure_setup(tls: &str, settings: &str) -> (Pki, Database, Pooler) {
    let pki = Pki::default();
    let tls = tls.replace("$CA", &pki.path("ca.crt"));
    let (database, pooler) = setup(&format!("tls: {{{}, {tls}}}\n{settings}", pki.pair("server")));
    (pki, database, pooler)
}

pub fn encrypted(pki: &Pki, pooler: &Pooler) -> Endpoint {
    Endpoint { tls: Some(pki.client_config(&[])), ..pooler.endpoint() }
}

/// Starts a statement that never ends by itself, and sees that `cancel` ends it.
#[track_caller]
pub fn assert_cancels(database: &Database, client: &mut Client, cancel: impl FnOnce(&Client)) {
    client.send(&[message::query("SELECT pg_sleep(600)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
    cancel(client);
    assert_eq!(client.until(b'Z').sqlstate(), "57014");
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, String>, cause: &str) {
    let complaint = outcome.unwrap_err();
    assert!(complaint.contains(cause), "{complaint}");
}
