//! Adds up one backend's requests and transactions, from times that its meter has read anyway.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Times are in microseconds. Only the backend's lease writes to it, so nothing here needs to be an atomic sum.
#[derive(Default)]
pub struct Usage {
    pub requests: AtomicU64,
    pub request_time: AtomicU64,
    pub transactions: AtomicU64,
    pub transaction_time: AtomicU64,
    began: AtomicU64,
    ended: AtomicU64,
    is_running: AtomicBool,
    is_in_transaction: AtomicBool,
}

#[inline]
fn add(total: &AtomicU64, more: u64) {
    total.store(total.load(Relaxed) + more, Relaxed);
}

impl Usage {
    /// For a new lease.
    #[inline]
    pub(super) fn reset(&self) {
        self.is_running.store(false, Relaxed);
        self.is_in_transaction.store(false, Relaxed);
    }

    #[inline]
    pub(super) fn begin(&self, now: u64) {
        if !self.is_running.load(Relaxed) {
            self.is_running.store(true, Relaxed);
            self.began.store(now, Relaxed);
        }
    }

    #[inline]
    pub(super) fn end(&self, requests: u64, now: impl FnOnce() -> u64) {
        if !self.is_running.load(Relaxed) {
            return;
        }
        let (began, now, goes_on) = (self.began.load(Relaxed), now(), self.is_in_transaction.load(Relaxed));
        add(&self.requests, requests);
        add(&self.request_time, now.saturating_sub(began));
        add(&self.transactions, if goes_on { 0 } else { requests });
        add(&self.transaction_time, now.saturating_sub(if goes_on { self.ended.load(Relaxed) } else { began }));
        self.ended.store(now, Relaxed);
        self.reset();
    }

    /// Says whether the next request belongs to the same transaction as the last.
    #[inline]
    pub fn set_in_transaction(&self, is_in_transaction: bool) {
        self.is_in_transaction.store(is_in_transaction, Relaxed);
    }
}
