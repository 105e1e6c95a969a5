//! What the tests stand on. Nothing here waits for a length of time: it waits for a condition, up to `DEADLINE`.

mod client;
mod database;
pub mod message;
mod pki;
mod pooler;
mod postgres;
mod reply;

use std::time::{Duration, Instant};

pub use client::{Client, Endpoint};
pub use database::{Database, PASSWORD, VERIFIER};
pub use pki::{AUTHORITY, Pki};
pub use pooler::Pooler;
pub use postgres::Postgres;
pub use reply::{Replies, Reply};

/// Generous, since the machine may be busy.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A database of the test's own on the shared server, and a pooler for it with these further settings.
pub fn setup(settings: &str) -> (Database, Pooler) {
    let database = Postgres::shared().database();
    let pooler = database.pooler(settings);
    (database, pooler)
}
