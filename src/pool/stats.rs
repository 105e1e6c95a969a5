//! A pool's metrics, and its log lines that could come in floods.
//!
//! Labels hold only names from the settings, so clients cannot add series. All the databases that `*` serves add up.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use metrics::{Counter, Gauge, Histogram, Label, counter, gauge, histogram};

use super::PinReason;
use crate::admission::{Bucket, Refusal};
use crate::protocol::PgError;

/// Recording every wait would show in a profile, so shorter ones are only counted.
const NOTABLE_WAIT: Duration = Duration::from_millis(25);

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
    pub local_answers: Counter,
    pub abandoned: Counter,
    pub clients: Gauge,
    queued: Counter,
    waits: Histogram,
    parts: [Part; 4],
    refusal_log: Bucket,
    pin_log: Bucket,
}

impl Stats {
    pub fn new(database: &str, user: &str) -> Self {
        let labels = [Label::new("database", database.to_string()), Label::new("user", user.to_string())];
        let part = |name| Part(gauge!(name, labels.iter()), AtomicUsize::new(0));
        Self {
            transactions: counter!("pgsluice_admitted_total", labels.iter()),
            local_answers: counter!("pgsluice_local_answers_total", labels.iter()),
            abandoned: counter!("pgsluice_abandoned_total", labels.iter()),
            clients: gauge!("pgsluice_clients", labels.iter()),
            queued: counter!("pgsluice_queued_total", labels.iter()),
            waits: histogram!("pgsluice_queue_wait_seconds", labels.iter()),
            parts: ["pgsluice_backends_idle", "pgsluice_backends_leased", "pgsluice_backends", "pgsluice_queue_length"]
                .map(part),
            refusal_log: Bucket::for_log(),
            pin_log: Bucket::for_log(),
            labels,
        }
    }

    fn with(&self, more: impl IntoIterator<Item = (&'static str, &'static str)>) -> Vec<Label> {
        self.labels.iter().cloned().chain(more.into_iter().map(|(key, value)| Label::new(key, value))).collect()
    }

    pub(super) fn publish(&self, idle: usize, leased: usize, open: usize, waiting: usize) {
        self.parts.iter().zip([idle, leased, open, waiting]).for_each(|(part, value)| part.set(value));
    }

    pub(super) fn admitted_after(&self, wait: Duration) {
        self.transactions.increment(1);
        self.queued.increment(1);
        if wait >= NOTABLE_WAIT {
            self.waits.record(wait);
        }
    }

    pub(super) fn refused(&self, refusal: Refusal) {
        counter!("pgsluice_refused_total", self.with(refusal.labels())).increment(1);
        if self.refusal_log.take(Instant::now()).is_ok() {
            let [database, user] = self.labels.each_ref().map(Label::value);
            tracing::warn!(?database, ?user, cause = %PgError::from(refusal).message(), "refused a request");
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
