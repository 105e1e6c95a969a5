//! What the names in a statement mean: views, policies, triggers, defaults and function bodies, followed through.
//!
//! Facts are fetched and kept by name, so their cost follows the names in use and not the size of the catalog. No
//! verdict is trusted for longer than `MAX_AGE` while the server can be asked.

mod facts;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use facts::Fact;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{sleep, timeout};

use crate::admission::Bucket;
use crate::backend::{Failure, Login};
use crate::server::Service;
use crate::sql::{Name, Shape, Usage, Verdict};

const MAX_AGE: Duration = Duration::from_secs(2);
const REFRESH_AGE: Duration = Duration::from_secs(1);
/// Refreshes wait for a multiple of this, so that they share a query.
const REFRESH_BEAT: Duration = Duration::from_millis(400);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FACTS: usize = 100_000;
const NAMES_PER_QUERY: usize = 1000;
/// A statement that leads to more names than this, or through more steps, is opaque.
const MAX_NAMES_PER_VERDICT: usize = 20_000;
const MAX_ROUNDS: usize = 40;

pub struct Catalog {
    service: Arc<Service>,
    /// Each with the time when it was asked for.
    facts: Cache<Name, (Arc<Fact>, Instant)>,
    wanted: Mutex<HashSet<Name>>,
    /// Its holder fetches what everyone wants.
    turn: tokio::sync::Mutex<()>,
    origin: Instant,
    /// When DDL last committed through the pooler, in nanoseconds from `origin`.
    changed: AtomicU64,
    no_effects: Arc<Verdict>,
    failure_log: Bucket,
}

impl Catalog {
    pub fn new(service: Arc<Service>) -> Self {
        let facts = Cache::with_weighter(64, MAX_FACTS as u64, quick_cache::UnitWeighter);
        let (wanted, turn, changed, no_effects) = Default::default();
        Self {
            service,
            facts,
            wanted,
            turn,
            origin: Instant::now(),
            changed,
            no_effects,
            failure_log: Bucket::for_log(),
        }
    }

    /// Nothing learned before this holds.
    #[inline]
    pub fn changed_at(&self) -> Instant {
        self.origin + Duration::from_nanos(self.changed.load(Relaxed))
    }

    pub fn invalidate(&self) {
        self.changed.fetch_max(self.origin.elapsed().as_nanos() as u64, Relaxed);
    }

    /// The shape's verdict if it is at hand. Otherwise, and when it is getting old, a lookup is started.
    #[inline]
    pub fn verdict(self: &Arc<Self>, shape: &Arc<Shape>, login: &Arc<Login>, now: Instant) -> Option<Arc<Verdict>> {
        if shape.names.is_empty() {
            return Some(self.no_effects.clone());
        }
        match self.last_verdict(shape) {
            Some((verdict, at)) if now < at + REFRESH_AGE => Some(verdict),
            known => self.renew(shape, login, known, now),
        }
    }

    /// What the server last said of the shape and when, however long ago, unless DDL has committed since.
    #[inline]
    pub fn last_verdict(&self, shape: &Shape) -> Option<(Arc<Verdict>, Instant)> {
        shape.looked_up.lock().clone().filter(|(_, at)| *at >= self.changed_at())
    }

    fn renew(
        self: &Arc<Self>,
        shape: &Arc<Shape>,
        login: &Arc<Login>,
        known: Option<(Arc<Verdict>, Instant)>,
        now: Instant,
    ) -> Option<Arc<Verdict>> {
        if shape.refreshing.load(Relaxed) {
            return known.filter(|(_, at)| now < *at + MAX_AGE).map(|known| known.0);
        }
        if !self.service.server.is_available() {
            return known.map(|known| known.0);
        }
        // Other shapes may have brought its names up to date.
        let since = now.checked_sub(MAX_AGE).unwrap_or(now);
        let usable = self.walk(&shape.names, since).ok().or(known.filter(|(_, at)| *at >= since));
        if usable.is_some() {
            shape.looked_up.lock().clone_from(&usable);
        }
        if usable.as_ref().is_none_or(|(_, at)| now >= *at + REFRESH_AGE) && !shape.refreshing.swap(true, Relaxed) {
            let into_beat = Duration::from_nanos((self.origin.elapsed().as_nanos() % REFRESH_BEAT.as_nanos()) as u64);
            let delay = usable.is_some().then(|| REFRESH_BEAT - into_beat);
            let (catalog, shape, login) = (self.clone(), shape.clone(), login.clone());
            tokio::spawn(async move {
                if let Some(delay) = delay {
                    sleep(delay).await;
                }
                if let Some(found) = catalog.look_up(&shape.names, &login).await {
                    *shape.looked_up.lock() = Some(found);
                }
                shape.refreshing.store(false, Relaxed);
            });
        }
        usable.map(|usable| usable.0)
    }

    /// The verdict of some names, waiting briefly for the server. In doubt it is opaque.
    pub async fn resolve(self: &Arc<Self>, names: Vec<Name>, login: &Arc<Login>) -> Arc<Verdict> {
        if let Some(verdict) = self.try_resolve(names.clone(), login).await {
            return verdict;
        }
        let mut verdict = Verdict::opaque();
        if let Ok((last, _)) = self.walk(&names, self.origin) {
            verdict.merge(&last);
        }
        Arc::new(verdict)
    }

    /// For where doubt would fail a statement. If the service connection has just been lost, the last verdict stands,
    /// or else the next connection is waited for.
    pub async fn insist(self: &Arc<Self>, names: &[Name], login: &Arc<Login>) -> Arc<Verdict> {
        let start = Instant::now();
        while start.elapsed() < LOOKUP_TIMEOUT {
            let last = || Some(self.walk(names, self.changed_at()).ok()?.0);
            if let Some(verdict) = self.try_resolve(names.to_vec(), login).await.or_else(last) {
                return verdict;
            }
            sleep(LOOKUP_TIMEOUT / 20).await;
        }
        Arc::new(Verdict::opaque())
    }

    /// `None` if the server does not say in time.
    pub async fn try_resolve(self: &Arc<Self>, names: Vec<Name>, login: &Arc<Login>) -> Option<Arc<Verdict>> {
        let (catalog, login) = (self.clone(), login.clone());
        // In a task of its own, so that giving up does not break off the service connection's query.
        let lookup = tokio::spawn(async move { catalog.look_up(&names, &login).await });
        Some(timeout(LOOKUP_TIMEOUT, lookup).await.ok()?.ok()??.0)
    }

    async fn look_up(&self, names: &[Name], login: &Arc<Login>) -> Option<(Arc<Verdict>, Instant)> {
        let start = Instant::now();
        let since = start.checked_sub(REFRESH_AGE).unwrap_or(start);
        for _ in 0..MAX_ROUNDS {
            let missing = match self.walk(names, since) {
                Ok(found) => return Some(found),
                Err(missing) => missing,
            };
            if !self.service.server.is_available() || start.elapsed() > 2 * LOOKUP_TIMEOUT {
                return None;
            }
            self.wanted.lock().extend(missing);
            // Lets lookups that start together share a query.
            tokio::task::yield_now().await;
            if let Err(failure) = self.fetch_wanted(login).await {
                if self.failure_log.take(Instant::now()).is_ok() {
                    tracing::warn!(database = ?login.database, %failure, "a catalog lookup failed");
                }
                return None;
            }
        }
        Some((Arc::new(Verdict::opaque()), start))
    }

    async fn fetch_wanted(&self, login: &Arc<Login>) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let wanted: Vec<_> = std::mem::take(&mut *self.wanted.lock()).into_iter().collect();
        for names in wanted.chunks(NAMES_PER_QUERY) {
            let asked = Instant::now();
            for (name, fact) in names.iter().zip(facts::fetch(&self.service, login, names).await?) {
                self.facts.insert(name.clone(), (Arc::new(fact), asked));
            }
        }
        Ok(())
    }

    /// Follows names through the facts known since `since`. Returns the verdict and its age, or the names to fetch.
    fn walk(&self, names: &[Name], since: Instant) -> Result<(Arc<Verdict>, Instant), Vec<Name>> {
        let since = if since == self.origin { since } else { since.max(self.changed_at()) };
        let unnamed_code = Name { text: "".into(), usage: Usage::Mention };
        let mut pending: Vec<_> = names.iter().cloned().chain([unnamed_code]).collect();
        let (mut seen, mut missing) = (HashSet::new(), Vec::new());
        let (mut verdict, mut oldest) = (Verdict::default(), Instant::now());
        while let Some(name) = pending.pop() {
            if !seen.insert(name.clone()) {
                continue;
            }
            if seen.len() > MAX_NAMES_PER_VERDICT {
                return Ok((Arc::new(Verdict::opaque()), oldest));
            }
            let known = self.facts.get(&name);
            // An outdated fact still tells what else to fetch in the same query.
            if let Some((fact, at)) = &known {
                verdict.merge(&fact.verdict);
                pending.extend(fact.leads_to.iter().cloned());
                oldest = oldest.min(*at);
            }
            if known.is_none_or(|(_, at)| at < since) {
                missing.push(name);
            }
        }
        if missing.is_empty() { Ok((Arc::new(verdict), oldest)) } else { Err(missing) }
    }
}
