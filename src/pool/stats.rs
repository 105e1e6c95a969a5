//! A pool's metrics, and its log lines that could come in floods.
//!
//! Labels hold names from the settings, and a bounded number of others. All the databases that `*` serves add up.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, Histogram, Label, counter, gauge, histogram};

use parking_lot::Mutex;

use super::PinReason;
use crate::admission::{Bucket, LONG_HOLD, POOL_RULE, Refusal};
use crate::protocol::PgError;
use crate::sql::Shape;

/// Recording every wait would show in a profile, so shorter ones are only counted.
const NOTABLE_WAIT: Duration = Duration::from_millis(25);

/// A shape gets a series of its own once it uses this share of the pool's time, while there are series left.
const NOTABLE_SHARE: f64 = 0.05;
const MAX_SHAPE_SERIES: usize = 50;

/// The shapes that have a series of their own. Pools can share labels, and series outlast pools.
static SHAPE_SERIES: Mutex<BTreeMap<[Label; 2], HashSet<String>>> = Mutex::new(BTreeMap::new());

/// This pool's part of a gauge.
struct Part(Gauge, AtomicUsize);

impl Part {
    fn set(&self, value: usize) {
        self.0.increment(value as f64 - self.1.swap(value, Relaxed) as f64);
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.set(0);
    }
}

pub struct Stats {
    labels: [Label; 2],
    pub transactions: Counter,
    pub(super) admitted: Counter,
    pub local_answers: Counter,
    pub abandoned: Counter,
    pub handovers: Counter,
    pub clients: Gauge,
    queued: Counter,
    waits: Histogram,
    pub(super) stalls: Counter,
    batches: Counter,
    batched_reads: Counter,
    parts: [Part; 5],
    busiest: Mutex<Option<Arc<Shape>>>,
    holding: Mutex<&'static str>,
    refusal_log: Bucket,
    wait_log: Bucket,
    timeout_log: Bucket,
    pin_log: Bucket,
}

impl Stats {
    pub fn new(database: &str, user: &str) -> Self {
        let labels = [Label::new("database", database.to_string()), Label::new("user", user.to_string())];
        let part = |name| Part(gauge!(name, labels.iter()), AtomicUsize::new(0));
        Self {
            transactions: counter!("pgsluice_transactions_total", labels.iter()),
            admitted: counter!("pgsluice_admitted_total", labels.iter()),
            local_answers: counter!("pgsluice_local_answers_total", labels.iter()),
            abandoned: counter!("pgsluice_abandoned_total", labels.iter()),
            handovers: counter!("pgsluice_handovers_total", labels.iter()),
            clients: gauge!("pgsluice_clients", labels.iter()),
            queued: counter!("pgsluice_queued_total", labels.iter()),
            waits: histogram!("pgsluice_queue_wait_seconds", labels.iter()),
            parts: [
                "pgsluice_backends_idle",
                "pgsluice_backends_leased",
                "pgsluice_backends",
                "pgsluice_queue_length",
                "pgsluice_concurrency_limit",
            ]
            .map(part),
            stalls: counter!("pgsluice_batch_stalls_total", labels.iter()),
            batches: counter!("pgsluice_batches_total", labels.iter()),
            batched_reads: counter!("pgsluice_batched_reads_total", labels.iter()),
            busiest: Mutex::default(),
            holding: Mutex::new(POOL_RULE),
            refusal_log: Bucket::for_log(),
            wait_log: Bucket::for_log(),
            timeout_log: Bucket::for_log(),
            pin_log: Bucket::for_log(),
            labels,
        }
    }

    fn with(&self, more: impl IntoIterator<Item = (&'static str, &'static str)>) -> Vec<Label> {
        self.labels.iter().cloned().chain(more.into_iter().map(|(key, value)| Label::new(key, value))).collect()
    }

    /// Backends idle, leased and open; requests waiting; the adaptive limit.
    pub(super) fn publish(&self, values: [usize; 5]) {
        self.parts.iter().zip(values).for_each(|(part, value)| part.set(value));
    }

    /// Takes each shape's backend time in seconds, most first.
    pub(super) fn spent(&self, spent: Vec<(Arc<Shape>, f64)>) {
        let (total, mut series) = (spent.iter().map(|spent| spent.1).sum::<f64>(), SHAPE_SERIES.lock());
        let shapes = series.entry(self.labels.clone()).or_default();
        let count = |shape: String, seconds: f64| {
            let labels: Vec<_> = self.labels.iter().cloned().chain([Label::new("shape", shape)]).collect();
            counter!("pgsluice_shape_backend_microseconds_total", labels).increment((seconds * 1e6) as u64);
        };
        let mut other = total;
        for (shape, seconds) in spent.iter().take(MAX_SHAPE_SERIES) {
            let label = shape.label();
            if shapes.contains(&label)
                || (*seconds >= NOTABLE_SHARE * total
                    && shapes.len() < MAX_SHAPE_SERIES
                    && shapes.insert(label.clone()))
            {
                count(label, *seconds);
                other -= seconds;
            }
        }
        if let Some((busiest, _)) = spent.into_iter().next() {
            count("(other)".into(), other);
            *self.busiest.lock() = Some(busiest);
        }
    }

    pub(super) fn batched(&self, reads: usize) {
        self.batches.increment(1);
        self.batched_reads.increment(reads as u64);
    }

    pub(super) fn over_budget(&self) {
        counter!("pgsluice_budget_waits_total", self.labels.iter()).increment(1);
        if self.refusal_log.take(Instant::now()).is_ok() {
            let [database, user] = self.labels.each_ref().map(Label::value);
            tracing::info!(?database, ?user, "a pool is waiting for room under admission.server_budget");
        }
    }

    /// Notes what is holding the pool's waiters at one look.
    pub(super) fn holding(&self, rule: &'static str) {
        *self.holding.lock() = rule;
        counter!("pgsluice_queue_held_ticks_total", self.with([("rule", rule)])).increment(1);
    }

    pub(super) fn waited(&self, wait: Duration) {
        self.queued.increment(1);
        if wait >= NOTABLE_WAIT {
            self.waits.record(wait);
        }
        if wait >= LONG_HOLD && self.wait_log.take(Instant::now()).is_ok() {
            let ([database, user], busiest_shape) = (self.labels.each_ref().map(Label::value), self.busiest_shape());
            tracing::info!(?database, ?user, busiest_shape, rule = *self.holding.lock(), ?wait, "held a request");
        }
    }

    fn busiest_shape(&self) -> Option<String> {
        self.busiest.lock().as_ref().map(|shape| shape.label())
    }

    pub fn timed_out(&self, rule: &'static str) {
        counter!("pgsluice_timeouts_total", self.with([("rule", rule)])).increment(1);
        if self.timeout_log.take(Instant::now()).is_ok() {
            let [database, user] = self.labels.each_ref().map(Label::value);
            tracing::warn!(?database, ?user, rule, "a client passed a time limit");
        }
    }

    pub(super) fn refused(&self, refusal: Refusal) {
        counter!("pgsluice_refused_total", self.with(refusal.labels())).increment(1);
        if self.refusal_log.take(Instant::now()).is_ok() {
            let [database, user] = self.labels.each_ref().map(Label::value);
            let busiest_shape = self.busiest_shape();
            tracing::warn!(?database, ?user, busiest_shape, cause = %PgError::from(refusal).message(), "refused a request");
        }
    }

    pub(super) fn pinned(&self, reason: PinReason, pins: usize) {
        gauge!("pgsluice_pinned", self.with([("reason", reason.label())])).increment(1);
        if self.pin_log.take(Instant::now()).is_ok() {
            let [database, user] = self.labels.each_ref().map(Label::value);
            tracing::info!(?database, ?user, reason = reason.label(), pins, "a client keeps its backend");
        }
    }

    pub(super) fn unpinned(&self, reason: PinReason) {
        gauge!("pgsluice_pinned", self.with([("reason", reason.label())])).decrement(1);
    }
}
