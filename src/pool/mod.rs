//! Pools: the backends of one database and user, and the rules by which clients get them.
//!
//! A `Pool` never changes. A reload makes a successor, which clients move to between transactions, and which shares
//! its `Backends` unless they lead somewhere else now.

mod admit;
mod backends;
mod batch;
mod classes;
mod control;
mod greeting;
mod headcount;
mod hold;
mod known_settings;
mod lease;
mod pins;
mod reads;
mod registry;
mod rules;
mod runner;
mod sharing;
mod site;
mod stats;
mod traffic;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

pub use admit::Claim;
pub use backends::Backends;
use backends::State;
pub use headcount::too_many_clients;
pub use hold::is_move;
pub use known_settings::{KnownSettings, SetOutcome};
pub use lease::Lease;
use lease::Pooled;
pub use pins::{Pin, PinReason};
pub use reads::{Answer, ExtendedRead, Read, Reply};
pub use registry::Pools;
pub use runner::Runner;
pub use site::Site;
use tokio::sync::Notify;
pub use traffic::{Holder, Record, Totals};

use crate::admission::Gate;
use crate::backend::Login;
use crate::config::Database;

pub struct Pool {
    /// The database's entry, with the user's overrides.
    pub config: Database,
    pub login: Arc<Login>,
    /// Who its clients log in as, which need not be who reaches the server.
    pub user: String,
    /// The transaction buckets that apply: the user's, the database's, the overall one.
    gates: Vec<Arc<Gate>>,
    classes: Vec<Arc<classes::Class>>,
    headcounts: [Arc<headcount::Headcount>; 2],
    backends: Arc<Backends>,
    is_superseded: AtomicBool,
    superseded: Notify,
}

impl std::ops::Deref for Pool {
    type Target = Arc<Backends>;

    #[inline]
    fn deref(&self) -> &Arc<Backends> {
        &self.backends
    }
}

impl Pool {
    /// Whether each of a pipeline's transactions must come through admission.
    pub fn is_rate_limited(&self) -> bool {
        !self.gates.is_empty() || !self.classes.is_empty() || self.is_superseded() || self.is_held()
    }

    pub fn deadline(&self, arrival: Instant) -> Instant {
        arrival + self.config.admission.queue.max_wait
    }

    /// Whether its clients should ask `Pools::successor` for another.
    #[inline]
    pub fn is_superseded(&self) -> bool {
        self.is_superseded.load(Relaxed)
    }

    fn supersede(&self) {
        self.is_superseded.store(true, Relaxed);
        self.superseded.notify_waiters();
    }
}
