//! The limit on the clients of one user or one database.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Pool;
use crate::protocol::{PgError, code};

pub struct Headcount {
    /// Such as `user "app"`.
    whose: String,
    rule: &'static str,
    most: AtomicUsize,
    count: AtomicUsize,
}

impl Headcount {
    pub fn new(whose: String, rule: &'static str) -> Self {
        Self { whose, rule, most: usize::MAX.into(), count: AtomicUsize::new(0) }
    }

    /// Clients beyond a lower limit stay.
    pub fn set_limit(&self, most: Option<NonZeroUsize>) {
        self.most.store(most.map_or(usize::MAX, usize::from), Relaxed);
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
        let Some(limit) = self.count_client() else { return Ok(()) };
        self.client_left();
        Err(too_many_clients(limit.rule, &limit.whose))
    }

    /// Counts in a client of the pool that this one follows, whatever the limits.
    pub fn client_moved_from(&self, old: &Self) {
        old.client_left();
        self.count_client();
    }

    /// Returns the first limit that it passes.
    fn count_client(&self) -> Option<&Headcount> {
        self.stats.clients.increment(1);
        let passed = self
            .headcounts
            .each_ref()
            .map(|limit| (limit.count.fetch_add(1, Relaxed) >= limit.most.load(Relaxed)).then_some(&**limit));
        passed.into_iter().flatten().next()
    }

    pub fn client_left(&self) {
        self.stats.clients.decrement(1);
        self.headcounts.iter().for_each(|limit| _ = limit.count.fetch_sub(1, Relaxed));
    }
}
