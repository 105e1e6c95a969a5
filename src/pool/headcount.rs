//! The limit on the clients of one user or one database.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Pool;
use crate::protocol::{PgError, code};

pub struct Headcount {
    /// Such as `user "app"`.
    whose: String,
    most: usize,
    count: AtomicUsize,
}

impl Headcount {
    pub fn new(whose: String, most: usize) -> Self {
        Self { whose, most, count: AtomicUsize::new(0) }
    }
}

impl Pool {
    /// Counts a client in. `client_left` must follow, unless this fails.
    pub fn client_arrived(&self) -> Result<(), PgError> {
        self.stats.clients.increment(1);
        let full: Vec<_> =
            self.headcounts.iter().filter(|limit| limit.count.fetch_add(1, Relaxed) >= limit.most).collect();
        let Some(limit) = full.first() else { return Ok(()) };
        self.client_left();
        let error = PgError::fatal(code::TOO_MANY_CONNECTIONS, format_args!("too many clients for {}", limit.whose));
        Err(error.with_hint("Retry later, or raise its max_clients."))
    }

    pub fn client_left(&self) {
        self.stats.clients.decrement(1);
        self.headcounts.iter().for_each(|limit| _ = limit.count.fetch_sub(1, Relaxed));
    }
}
