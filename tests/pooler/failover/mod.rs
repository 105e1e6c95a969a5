//! Several hosts, with real streaming replication.

mod partitions;
mod promotions;
pub mod relay;
mod replicas;

use std::sync::Arc;

use crate::support::{Client, Database, PASSWORD, Pooler, Postgres, Replies, eventually};

/// The port of the host that a statement reaches. The transaction ID keeps it from being shared or run on a standby.
const WRITE: &str = "SELECT inet_server_port() FROM txid_current()";
const READ: &str = "SELECT inet_server_port()";

/// A database with a table `t`, and standbys that have it.
pub fn cluster<const STANDBYS: usize>() -> (Database, [Arc<Postgres>; STANDBYS]) {
    let database = Postgres::start().database();
    database.direct().run("CREATE TABLE t (id int)");
    let standbys = std::array::from_fn(|_| database.server.standby());
    let streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
    eventually("the standbys stream", || database.superuser().value(streaming) == STANDBYS.to_string());
    (database, standbys)
}

/// `in_entry` are further keys for the database.
pub fn settings_for(database: &Database, ports: &[u16], in_entry: &str, settings: &str) -> String {
    let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
    let name = &database.name;
    format!(
        "databases: {{{name}: {{hosts: {hosts:?}, {in_entry}}}}}\nusers: {{{name}: {{password: {PASSWORD}}}}}\n{settings}"
    )
}

pub fn pooler_for(database: &Database, ports: &[u16], in_entry: &str, settings: &str) -> Pooler {
    Pooler::start(&settings_for(database, ports, in_entry, settings), &database.name)
}

fn port_of(client: &mut Client, sql: &str) -> u16 {
    client.value(sql).parse().unwrap()
}

/// Selects one host's series of a metric.
fn at(metric: &str, port: u16) -> String {
    format!("pgsluice_{metric} :{port}\"")
}

#[track_caller]
fn assert_refused(replies: &Replies, cause: &str) {
    assert_eq!([replies.error().field('S'), replies.sqlstate()], ["ERROR", "55000"], "{replies:?}");
    assert!(replies.error().field('M').contains(cause), "{replies:?}");
}
