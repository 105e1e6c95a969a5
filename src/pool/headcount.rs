//! The limit on the clients of one user or one database.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Pool;
use crate::protocol::{PgError, code};

pub struct Headcount {
    /// Such as `user "app"`.
    whose: String,
    rule: &'static str,
    most: usize,
    count: AtomicUsize,
}

impl Headcount {
    pub fn new(whose: String, rule: &'static str, most: usize) -> Self {
        Self { whose, rule, most, count: AtomicUsize::new(0) }
    }
}

/// Counts a refusal under one of the `max_clients` settings, and words it for the client.
pub fn too_many_clients(rule: &'static str, whose: &str) -> PgError {
    metrics::counter!("pgsluice_logins_refused_total", "reason" => "too_many_clients", "rule" => rule).increment(1);
    PgError::fatal(code::TOO_MANY_CONNECTIONS, format_args!("too many clients for {whose}"))
        .with_hint(format!("Retry later, or raise {rule}."))
}

impl Pool {
    /// Counts a client in. `client_left` must follow, unless this fails.
    pub fn client_arrived(&self) -> Result<(), PgError> {
        self.stats.clients.increment(1);
        let full: Vec<_> =
            self.headcounts.iter().filter(|limit| limit.count.fetch_add(1, Relaxed) >= limit.most).collect();
        let Some(limit) = full.first() else { return Ok(()) };
        self.client_left();
        Err(too_many_clients(limit.rule, &limit.whose))
    }

    pub fn client_left(&self) {
        self.stats.clients.decrement(1);
        self.headcounts.iter().for_each(|limit| _ = limit.count.fetch_sub(1, Relaxed));
    }
}
