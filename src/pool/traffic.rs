//! One database's totals since the process started, and a record of each of its backends, for the console.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Backends, PinReason};
use crate::backend::Backend;
use crate::net::Origin;
use crate::server::Meter;

/// Times are in microseconds.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub assignments: u64,
    pub transactions: u64,
    pub requests: u64,
    pub received: u64,
    pub sent: u64,
    pub transaction_time: u64,
    pub request_time: u64,
    pub wait_time: u64,
}

impl Totals {
    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            assignments: with(self.assignments, other.assignments),
            transactions: with(self.transactions, other.transactions),
            requests: with(self.requests, other.requests),
            received: with(self.received, other.received),
            sent: with(self.sent, other.sent),
            transaction_time: with(self.transaction_time, other.transaction_time),
            request_time: with(self.request_time, other.request_time),
            wait_time: with(self.wait_time, other.wait_time),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

#[derive(Default)]
pub struct Traffic {
    /// Bytes from clients, and to them.
    pub received: AtomicU64,
    pub sent: AtomicU64,
    wait_time: AtomicU64,
    /// The backends that are open, and what those that are closed have added up to.
    backends: Mutex<(BTreeMap<i32, Arc<Record>>, Totals)>,
}

pub struct Record {
    pub id: i32,
    pub pid: i32,
    pub origin: Option<Origin>,
    pub connected: Instant,
    pub pool: Weak<Backends>,
    pub(super) generation: u32,
    meter: Arc<Meter>,
    holder: AtomicI32,
    assignments: AtomicU64,
    /// Why its client keeps it, and since when.
    pub pin: Mutex<Option<(PinReason, Instant)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    /// It runs a batch, or a read that clients share.
    Pooler,
    Client(i32),
}

/// Keeps a backend's record listed.
pub struct Listed(pub Arc<Record>, Arc<Traffic>);

impl Traffic {
    pub(super) fn add_wait(&self, wait: Duration) {
        self.wait_time.fetch_add(wait.as_micros() as u64, Relaxed);
    }

    pub fn totals(&self) -> Totals {
        let [received, sent, wait_time] =
            [&self.received, &self.sent, &self.wait_time].map(|total| total.load(Relaxed));
        let (open, closed) = &*self.backends.lock();
        open.values().map(|record| record.totals()).fold(Totals { received, sent, wait_time, ..*closed }, Totals::plus)
    }

    pub fn records(&self) -> Vec<Arc<Record>> {
        self.backends.lock().0.values().cloned().collect()
    }
}

impl Record {
    fn totals(&self) -> Totals {
        let usage = &self.meter.usage;
        Totals {
            assignments: self.assignments.load(Relaxed),
            transactions: usage.transactions.load(Relaxed),
            requests: usage.requests.load(Relaxed),
            transaction_time: usage.transaction_time.load(Relaxed),
            request_time: usage.request_time.load(Relaxed),
            ..Totals::default()
        }
    }

    pub fn holder(&self) -> Holder {
        match self.holder.load(Relaxed) {
            0 => Holder::Nobody,
            1 => Holder::Pooler,
            pid => Holder::Client(pid),
        }
    }

    /// Only whoever has the backend may call this.
    #[inline]
    pub fn set_holder(&self, holder: Holder) {
        let number = match holder {
            Holder::Nobody => 0,
            Holder::Pooler => 1,
            Holder::Client(pid) => pid,
        };
        if self.holder.load(Relaxed) == 0 {
            self.assignments.store(self.assignments.load(Relaxed) + 1, Relaxed);
        }
        self.holder.store(number, Relaxed);
    }
}

impl Listed {
    pub(super) fn new(pool: &Arc<Backends>, backend: &Backend, meter: Arc<Meter>, generation: u32) -> Self {
        // Below the pids of clients, so that one column of ids can hold both.
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let record = Arc::new(Record {
            id: (COUNT.fetch_add(1, Relaxed) % (crate::protocol::startup::FIRST_PID as u64 - 1)) as i32 + 1,
            pid: backend.canceller.key.pid,
            origin: Origin::of(backend.wire.stream()).ok(),
            connected: Instant::now(),
            pool: Arc::downgrade(pool),
            generation,
            meter,
            holder: 0.into(),
            assignments: 0.into(),
            pin: Mutex::default(),
        });
        pool.traffic.backends.lock().0.insert(record.id, record.clone());
        Self(record, pool.traffic.clone())
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let (open, closed) = &mut *self.1.backends.lock();
        open.remove(&self.0.id);
        *closed = closed.plus(self.0.totals());
    }
}
