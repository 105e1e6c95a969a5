//! How many connections the pooler may have to one server, across all of its pools.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use metrics::{Gauge, gauge};

/// Of what the server allows, a tenth is left for others, and never more than this.
const MOST_LEFT_FOR_OTHERS: usize = 10;
const MOST_SERVICES_WHEN_TIGHT: usize = 2;

pub struct Budget {
    is_automatic: bool,
    limit: AtomicUsize,
    used: AtomicUsize,
    /// Each open service connection holds a reference.
    services: Arc<()>,
    limit_gauge: Gauge,
    used_gauge: Gauge,
}

/// One connection's share of the budget.
pub struct Place(Arc<Budget>);

impl Budget {
    pub fn new(limit: Option<usize>, server: &str) -> Arc<Self> {
        let labels = [("server", server.to_string())];
        let limit_gauge = gauge!("pgsluice_server_budget", &labels);
        limit.into_iter().for_each(|limit| limit_gauge.set(limit as f64));
        Arc::new(Self {
            is_automatic: limit.is_none(),
            limit: AtomicUsize::new(limit.unwrap_or(usize::MAX)),
            used: AtomicUsize::new(0),
            services: Arc::default(),
            limit_gauge,
            used_gauge: gauge!("pgsluice_server_connections", &labels),
        })
    }

    /// Takes the number of connections that the server allows to ordinary users.
    pub fn learn(&self, allowed: usize) {
        if self.is_automatic {
            let limit = allowed.saturating_sub((allowed / 10).clamp(1, MOST_LEFT_FOR_OTHERS)).max(1);
            self.limit.store(limit, SeqCst);
            self.limit_gauge.set(limit as f64);
        }
    }

    /// A place for a pool's backend.
    pub fn try_take(self: &Arc<Self>) -> Option<Place> {
        let place = self.take();
        (self.used.load(SeqCst) <= self.limit.load(SeqCst)).then_some(place)
    }

    /// A place for a connection that cannot wait for one.
    pub fn take(self: &Arc<Self>) -> Place {
        self.used.fetch_add(1, SeqCst);
        self.used_gauge.increment(1);
        Place(self.clone())
    }

    pub(super) fn count_service(&self) -> Arc<()> {
        self.services.clone()
    }

    /// Idle service connections must not use up the budget, however many databases there are or however small it is.
    pub(super) fn has_too_many_services(&self) -> bool {
        let (limit, services) = (self.limit.load(SeqCst), Arc::strong_count(&self.services) - 1);
        self.used.load(SeqCst) > limit / 5 * 4 && services > MOST_SERVICES_WHEN_TIGHT.min(limit / 2)
    }

    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.used.load(SeqCst) > self.limit.load(SeqCst)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, SeqCst);
        self.0.used_gauge.decrement(1);
    }
}
