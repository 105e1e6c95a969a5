//! How many connections the pooler may have to one server, across all of its pools.
//!
//! Alone, a service connection may overdraw the budget. In a fleet nothing may: it waits, and a backend makes way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Gauge, gauge};
use parking_lot::Mutex;

/// Of what the server allows, a tenth is left for others, and never more than this.
const MOST_LEFT_FOR_OTHERS: usize = 10;
const MOST_SERVICES_WHEN_TIGHT: usize = 2;
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub struct Budget {
    counts: Mutex<Counts>,
    /// A backend must make way. Spares the hot path the lock.
    is_pressed: AtomicBool,
    limit_gauge: Gauge,
    used_gauge: Gauge,
}

#[derive(Default)]
struct Counts {
    configured: Option<usize>,
    learned: Option<usize>,
    /// The share of a fleet's total, and until when new connections may rely on it.
    share: Option<(usize, Instant)>,
    used: usize,
    /// Of those used: the ones that are not backends, and the ones that are making way.
    services: usize,
    leaving: usize,
    /// Service connections that wait for a seat.
    waiting: usize,
}

/// One connection's part of the budget.
pub struct Seat {
    pub budget: Arc<Budget>,
    is_service: bool,
    is_leaving: AtomicBool,
}

struct Waiting<'a>(&'a Budget);

impl Counts {
    fn limit(&self) -> usize {
        let limits = [self.configured.or(self.learned), self.share.map(|(share, _)| share)];
        limits.into_iter().flatten().min().unwrap_or(usize::MAX)
    }

    fn has_room_beyond(&self, kept: usize) -> bool {
        self.used + kept < self.limit() && self.share.is_none_or(|(_, until)| Instant::now() < until)
    }

    fn is_pressed(&self) -> bool {
        self.share.is_some() && self.used + self.waiting - self.leaving > self.limit()
    }

    fn is_tight(&self) -> bool {
        self.used + self.waiting > self.limit() / 5 * 4
    }
}

impl Budget {
    pub(super) fn new(server: &str) -> Arc<Self> {
        let labels = [("server", server.to_string())];
        Arc::new(Self {
            counts: Mutex::default(),
            is_pressed: AtomicBool::new(false),
            limit_gauge: gauge!("pgsluice_server_budget", &labels),
            used_gauge: gauge!("pgsluice_server_connections", &labels),
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        let mut counts = self.counts.lock();
        let result = change(&mut counts);
        self.is_pressed.store(counts.is_pressed(), Relaxed);
        self.used_gauge.set(counts.used as f64);
        self.limit_gauge.set(if counts.limit() == usize::MAX { 0.0 } else { counts.limit() as f64 });
        result
    }

    pub(super) fn configure(&self, limit: Option<usize>) {
        self.change(|counts| counts.configured = limit);
    }

    /// Takes the number of connections that the server allows to ordinary users.
    pub(super) fn learn(&self, allowed: usize) {
        let limit = allowed.saturating_sub((allowed / 10).clamp(1, MOST_LEFT_FOR_OTHERS)).max(1);
        self.change(|counts| counts.learned = Some(limit));
    }

    pub(super) fn set_share(&self, share: Option<(usize, Instant)>) {
        self.change(|counts| counts.share = share);
    }

    pub(super) fn used(&self) -> usize {
        self.counts.lock().used
    }

    pub(super) fn limit(&self) -> Option<usize> {
        Some(self.counts.lock().limit()).filter(|limit| *limit < usize::MAX)
    }

    pub(super) fn has_room(&self) -> bool {
        self.counts.lock().has_room_beyond(0)
    }

    fn seat_if(self: &Arc<Self>, is_service: bool, fits: impl FnOnce(&Counts) -> bool) -> Option<Seat> {
        self.change(|counts| fits(counts).then(|| self.seat(counts, is_service)))
    }

    fn seat(self: &Arc<Self>, counts: &mut Counts, is_service: bool) -> Seat {
        counts.used += 1;
        counts.services += usize::from(is_service);
        Seat { budget: self.clone(), is_service, is_leaving: AtomicBool::new(false) }
    }

    /// A seat for a pool's backend. Outside a fleet, service connections never keep out the first.
    pub(super) fn try_take(self: &Arc<Self>) -> Option<Seat> {
        self.seat_if(false, |counts| {
            counts.has_room_beyond(counts.waiting) || (counts.share.is_none() && counts.used == counts.services)
        })
    }

    /// A seat for the connection that asks the fleet for a share.
    pub(super) fn take(self: &Arc<Self>) -> Seat {
        self.change(|counts| self.seat(counts, true))
    }

    /// A seat for a service connection. With `may_knock`, the instance's only connection needs no share.
    pub(super) async fn reserve(self: &Arc<Self>, may_knock: bool) -> Seat {
        let fits =
            |counts: &Counts| counts.share.is_none() || counts.has_room_beyond(0) || (may_knock && counts.used == 0);
        let mut waiting = None;
        loop {
            if let Some(seat) = self.seat_if(true, fits) {
                return seat;
            }
            waiting.get_or_insert_with(|| {
                self.change(|counts| counts.waiting += 1);
                Waiting(self)
            });
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Idle service connections must not use up the budget, however many databases there are or however small it is.
    pub(super) fn has_too_many_services(&self) -> bool {
        let counts = self.counts.lock();
        counts.is_tight() && counts.services > MOST_SERVICES_WHEN_TIGHT.min(counts.limit() / 2)
    }

    pub(super) fn is_tight(&self) -> bool {
        self.counts.lock().is_tight()
    }

    /// Whether a connection that never makes way would leave the pools no seat.
    pub(super) fn is_cramped(&self) -> bool {
        self.counts.lock().share.is_some_and(|(share, _)| share <= 2)
    }

    #[inline]
    pub(super) fn is_pressed(&self) -> bool {
        self.is_pressed.load(Relaxed)
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        let counts = self.counts.lock();
        counts.share.is_none() && counts.used > counts.limit()
    }
}

impl Seat {
    /// Whether its connection is to be closed. Only as many are told so as it takes.
    #[inline]
    pub fn must_make_way(&self) -> bool {
        self.budget.is_pressed()
            && self.budget.change(|counts| {
                if counts.is_pressed() && !self.is_leaving.swap(true, Relaxed) {
                    counts.leaving += 1;
                }
                self.is_leaving.load(Relaxed)
            })
    }

    /// Whether a fleet's share does not allow another connection in this seat.
    pub fn is_void(&self) -> bool {
        let has_lapsed = self.budget.counts.lock().share.is_some_and(|(_, until)| Instant::now() >= until);
        has_lapsed || self.must_make_way() || self.is_leaving.load(Relaxed)
    }

    pub fn become_backend(&mut self) {
        let was_service = std::mem::take(&mut self.is_service);
        self.budget.change(|counts| counts.services -= usize::from(was_service));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.budget.change(|counts| {
            counts.used -= 1;
            counts.services -= usize::from(self.is_service);
            counts.leaving -= usize::from(self.is_leaving.load(Relaxed));
        });
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.change(|counts| counts.waiting -= 1);
    }
}
