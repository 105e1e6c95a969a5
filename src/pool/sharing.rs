//! Shares a server's budget of connections between its pools.
//!
//! A pool that finds the budget spent takes the place of another pool's backend: one that is idle, or else one of a
//! pool that has more than its share. The place passes straight from one to the other, so nobody takes it in between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Backends, Pooled};
use crate::server::Place;

const LOOK_EVERY: Duration = Duration::from_millis(25);
/// A backend that has been idle for this long is not just between two requests.
const QUIET: Duration = Duration::from_millis(250);
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(500);

impl Backends {
    /// Waits for a place in the budget. `None` once it is no longer needed.
    pub(super) async fn find_place(self: &Arc<Self>) -> Option<Place> {
        let server = &self.site.server;
        if let Some(place) = server.try_place() {
            return Some(place);
        }
        if std::mem::replace(&mut self.state.lock().is_over_budget, true) {
            return None;
        }
        if self.has_waiters() {
            self.stats.over_budget();
        }
        // A share of a fleet's total may have yet to be won, with this login.
        let login = self.state.lock().login.clone();
        self.site.service.check_as(&login);
        let start = Instant::now();
        let mut place = None;
        while place.is_none() && self.has_waiters() {
            match self.ask_for_place(start.elapsed() > QUIET / 2) {
                Some(handover) => place = timeout(HANDOVER_TIMEOUT, handover).await.ok().and_then(Result::ok),
                None => sleep(LOOK_EVERY).await,
            }
            place = place.and_then(|place| server.inherit(place)).or_else(|| server.try_place());
        }
        self.state.lock().is_over_budget = false;
        place
    }

    fn ask_for_place(self: &Arc<Self>, has_waited: bool) -> Option<oneshot::Receiver<Place>> {
        let connected = |state: &super::State| state.open - state.connecting;
        let own = connected(&self.state.lock());
        // With more busy pools than places, they take turns.
        let fair_share = if own == 0 && has_waited { 0 } else { own + 1 };
        let siblings: Vec<_> = self.site.siblings.lock().iter().filter_map(std::sync::Weak::upgrade).collect();
        let offer = |pool: &Arc<Self>| {
            let state = pool.state.lock();
            let quiet_for =
                state.idle.first().map(|pooled| pooled.idle_since.elapsed()).filter(|idle| *idle > QUIET || own == 0);
            let is_rich = state.heir.as_ref().is_none_or(oneshot::Sender::is_closed) && connected(&state) > fair_share;
            (quiet_for.is_some() || is_rich).then_some((quiet_for, connected(&state), rand::random::<u8>()))
        };
        let others =
            siblings.iter().filter(|pool| pool.id != self.id && self.site.server.competes_with(&pool.site.server));
        let (_, donor) = others.filter_map(|pool| Some((offer(pool)?, pool))).max_by_key(|(offer, _)| *offer)?;
        let (heir, handover) = oneshot::channel();
        let mut state = donor.state.lock();
        if state.idle.is_empty() {
            state.heir = Some(heir)
        } else {
            donor.bequeath(state.idle.remove(0), heir)
        }
        Some(handover)
    }

    pub(super) fn bequeath(self: &Arc<Self>, pooled: Box<Pooled>, heir: oneshot::Sender<Place>) {
        tracing::debug!(
            pid = pooled.backend.canceller.key.pid,
            reason = "another pool needs its place",
            "closing a backend"
        );
        let pool = self.clone();
        tokio::spawn(async move {
            pooled.backend.close(true).await;
            _ = heir.send(pooled.place);
            pool.free_slot();
        });
    }
}
