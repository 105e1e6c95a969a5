//! What an operator does to pools, and sees of them. A database is named as clients name it; `None` is all of them.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::traffic::{Record, Traffic};
use super::{Backends, Pools};
use crate::server::Server;
use crate::sql::ShapeUse;

const LOOK_EVERY: Duration = Duration::from_millis(20);
const MAX_SWITCHED: usize = 10_000;

pub struct Census {
    /// In the scheduler's queue, or held by a pause.
    pub waiting: usize,
    /// What they wait for.
    pub rule: Option<&'static str>,
    pub leased: usize,
    pub idle: usize,
    pub connecting: usize,
    pub open: usize,
    pub limit: usize,
}

impl Backends {
    pub fn census(&self) -> Census {
        let state = self.state.lock();
        let waiting = self.queue_length(&state, Instant::now());
        // Those that a reload has replaced may still be at work.
        let elders = state.elders.iter().filter_map(Weak::upgrade);
        let (old_leased, old_open) = elders.fold((0, 0), |(leased, open), elder| {
            let elder = elder.state.lock();
            (leased + elder.leased, open + elder.open)
        });
        Census {
            waiting,
            rule: (waiting > 0).then(|| self.holding_rule(&state, Instant::now())),
            leased: state.leased + old_leased,
            idle: state.idle.len(),
            connecting: state.connecting,
            open: state.open + old_open,
            limit: state.scheduler.limit(),
        }
    }

    pub fn is_of(&self, database: Option<&str>) -> bool {
        database.is_none_or(|name| name == self.database)
    }
}

impl Record {
    /// Whether it will be closed when it comes free.
    pub fn must_close(&self) -> bool {
        self.pool.upgrade().is_none_or(|pool| pool.state.lock().generation != self.generation)
    }
}

impl Pools {
    fn of(&self, database: Option<&str>) -> Vec<Arc<Backends>> {
        let mut all = self.known.lock().all_backends();
        all.retain(|backends| backends.is_of(database));
        all
    }

    pub fn has_backends_for(&self, database: &str) -> bool {
        !self.of(Some(database)).is_empty()
    }

    /// Across all databases, with the name of each.
    pub fn busiest_shapes(&self, most: usize) -> Vec<(String, ShapeUse)> {
        let (pools, mut sites) = (self.all(), HashSet::new());
        let mut shapes: Vec<_> = (pools.iter().filter(|pool| sites.insert(Arc::as_ptr(&pool.site))))
            .flat_map(|pool| pool.site.shapes.busiest(most).into_iter().map(|shape| (pool.database.clone(), shape)))
            .collect();
        shapes.sort_by_key(|(_, shape)| Reverse(shape.backend_time));
        shapes.truncate(most);
        shapes
    }

    pub fn servers(&self) -> Vec<Arc<Server>> {
        self.known.lock().sites.servers.all()
    }

    /// By database name.
    pub fn traffic(&self) -> Vec<(String, Arc<Traffic>)> {
        self.known.lock().traffic.iter().map(|(name, traffic)| (name.clone(), traffic.clone())).collect()
    }

    pub fn records(&self) -> Vec<Arc<Record>> {
        self.traffic().iter().flat_map(|(_, traffic)| traffic.records()).collect()
    }

    /// With `None`, whether all were paused at once.
    pub fn is_paused(&self, database: Option<&str>) -> bool {
        let known = self.known.lock();
        database.map_or(known.paused.contains(&None), |name| known.is_paused(name))
    }

    /// Holds new transactions, and closes backends as they come free. Returns false if too many names are paused.
    pub fn pause(self: &Arc<Self>, database: Option<&str>) -> bool {
        let mut known = self.known.lock();
        if known.paused.len() >= MAX_SWITCHED && database.is_some() {
            return false;
        }
        known.paused.insert(database.map(String::from));
        known.all_backends().iter().for_each(|backends| backends.set_paused(known.is_paused(&backends.database)));
        if !std::mem::replace(&mut known.is_kept_quiet, true) {
            tokio::spawn(self.clone().keep_quiet());
        }
        true
    }

    /// Returns false if it was not paused, or is paused together with all.
    pub fn resume(&self, database: Option<&str>) -> bool {
        let mut known = self.known.lock();
        let was_paused = match database {
            None => known.paused.remove(&None),
            Some(name) => !known.paused.contains(&None) && known.paused.remove(&Some(name.into())),
        };
        for backends in known.all_backends().iter().filter(|backends| !known.is_paused(&backends.database)) {
            if backends.state.lock().is_paused {
                // Its server may have been restarted, which is no reason to refuse anyone now.
                backends.site.server.excuse();
                backends.site.catalog.invalidate();
                backends.set_paused(false);
            }
        }
        was_paused
    }

    /// A request that is held may still have its names looked up, which opens a service connection again.
    async fn keep_quiet(self: Arc<Self>) {
        loop {
            self.close_paused_services().await;
            sleep(10 * LOOK_EVERY).await;
            let mut known = self.known.lock();
            known.is_kept_quiet = !known.paused.is_empty();
            if !known.is_kept_quiet {
                return;
            }
        }
    }

    async fn close_paused_services(&self) {
        let (paused, running): (Vec<_>, Vec<_>) = self.of(None).into_iter().partition(|backends| backends.is_held());
        for backends in paused {
            if !running.iter().any(|other| Arc::ptr_eq(&other.site, &backends.site)) {
                backends.site.service.vacate(&backends.site.dbname).await;
            }
        }
    }

    /// Waits until the database has no backend. Returns false if it is resumed first.
    pub async fn await_paused(&self, database: Option<&str>) -> bool {
        while self.is_paused(database) {
            if self.of(database).iter().all(|backends| backends.state.lock().open == 0) {
                self.close_paused_services().await;
                return true;
            }
            sleep(LOOK_EVERY).await;
        }
        false
    }

    /// Closes each backend that is open now, when it comes free.
    pub async fn reconnect(&self, database: Option<&str>) {
        let all = self.of(database);
        for backends in &all {
            let state = &mut *backends.state.lock();
            state.generation += 1;
            backends.review_idle(state);
        }
        for backends in &all {
            // Something behind the address may lead elsewhere now.
            backends.site.service.vacate(&backends.site.dbname).await;
            backends.site.catalog.invalidate();
        }
    }

    /// Waits until no backend is left that must close.
    pub async fn await_closed(&self, database: Option<&str>) {
        let is_asked = |(name, _): &&(String, Arc<Traffic>)| database.is_none_or(|database| database == name);
        let lingers =
            |(_, traffic): &(String, Arc<Traffic>)| traffic.records().iter().any(|record| record.must_close());
        while self.traffic().iter().filter(is_asked).any(lingers) {
            sleep(LOOK_EVERY).await;
        }
    }

    pub fn is_disabled(&self, database: &str) -> bool {
        self.known.lock().disabled.contains(database)
    }

    /// Refuses new clients. Returns false if too many names are disabled.
    pub fn disable(&self, database: &str) -> bool {
        let disabled = &mut self.known.lock().disabled;
        let has_room = disabled.len() < MAX_SWITCHED;
        disabled.extend(has_room.then(|| database.into()));
        has_room
    }

    pub fn enable(&self, database: &str) {
        self.known.lock().disabled.remove(database);
    }

    /// The names that are paused or disabled one by one.
    pub fn switched(&self) -> Vec<String> {
        let known = self.known.lock();
        known.paused.iter().flatten().chain(&known.disabled).cloned().collect()
    }
}
