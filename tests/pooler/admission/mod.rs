//! Admission, logins and operation. Work is held up by a lock or an empty bucket, never by a race with the clock.

mod breaker;
mod classes;
mod logins;
mod operating;
mod pools;
mod queues;
mod time_limits;

use crate::support::message::query;
use crate::support::{Client, Database, PASSWORD, Pooler, Replies};

/// Blocks while a `Barrier` stands.
const BLOCKED: &str = "SELECT pg_advisory_xact_lock_shared(1)";
/// Always takes a backend of its own.
const WORK: &str = "SELECT txid_current()";
/// Gives one token, and no more during a test.
const ONE_TOKEN: &str = "rate: 0.001, burst: 1";

struct Barrier<'a>(&'a Database, Client);

impl<'a> Barrier<'a> {
    fn raise(database: &'a Database) -> Self {
        let mut holder = database.superuser();
        holder.run("SELECT pg_advisory_lock(1)");
        Self(database, holder)
    }

    /// Returns once the client holds a backend that waits at the barrier.
    fn block(&self, mut client: Client) -> Client {
        let before = self.0.processes("wait_event = 'advisory'");
        client.send(&[query(BLOCKED)]);
        self.0.await_processes(before + 1, "wait_event = 'advisory'");
        client
    }

    fn lift(mut self) {
        self.1.run("SELECT pg_advisory_unlock(1)");
    }
}

fn sending(mut client: Client, sql: &str) -> Client {
    client.send(&[query(sql)]);
    client
}

#[track_caller]
fn assert_refused(replies: &Replies, cause: &str) {
    let (error, message) = (replies.error(), replies.error().field('M'));
    assert_eq!([error.field('S'), error.field('C')], ["ERROR", "55000"], "{replies:?}");
    assert!(message.starts_with("pgsluice: ") && message.contains(cause), "{message}");
    assert!(!error.field('H').is_empty());
}

/// A pooler that serves the database as `a` and as `b`, to its owner and to the user that is returned.
/// `in_a` and `in_owner` are further keys for those entries.
fn two_of_each(database: &Database, in_a: &str, in_owner: &str, settings: &str) -> (Pooler, String) {
    let (name, other) = (&database.name, database.role("other"));
    database.superuser().run(&format!("ALTER ROLE {other} LOGIN PASSWORD '{}'", crate::support::VERIFIER));
    let entry = format!("host: 127.0.0.1, port: {}, dbname: {name}", database.server.port);
    let settings = format!(
        "databases: {{a: {{{entry}, {in_a}}}, b: {{{entry}}}}}\n\
         users: {{{name}: {{password: {PASSWORD}, {in_owner}}}, {other}: {{password: {PASSWORD}}}}}\n{settings}"
    );
    (Pooler::start(&settings, name), other)
}

fn at(pooler: &Pooler, database: &str, user: &str) -> crate::support::Endpoint {
    pooler.endpoint().with("database", database).with("user", user)
}
