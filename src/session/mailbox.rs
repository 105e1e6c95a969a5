//! How the rest of the process reaches a client's task: cancels, terminations and notifications.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Context;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::protocol::startup::CancelKey;

/// A listener that falls this far behind is disconnected.
const MAX_BACKLOG_BYTES: usize = 8 << 20;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Signals: u8 {
        const CANCEL = 1;
        const TERMINATE = 1 << 1;
        /// Leave once no transaction is open.
        const DRAIN = 1 << 2;
        const NOTIFIED = 1 << 3;
        const BACKLOG_FULL = 1 << 4;
        /// The shared LISTEN connection was lost.
        const MISSED_NOTIFICATIONS = 1 << 5;
    }
}

#[derive(Default)]
struct Backlog {
    messages: Vec<Arc<[u8]>>,
    bytes: usize,
}

pub struct Mailbox {
    pub key: CancelKey,
    signals: AtomicU8,
    waker: AtomicWaker,
    backlog: Mutex<Option<Box<Backlog>>>,
}

impl Mailbox {
    pub fn new(key: CancelKey) -> Self {
        Self { key, signals: AtomicU8::new(0), waker: AtomicWaker::new(), backlog: Mutex::default() }
    }

    pub fn raise(&self, signals: Signals) {
        self.signals.fetch_or(signals.bits(), Ordering::AcqRel);
        self.waker.wake();
    }

    pub fn lower(&self, signals: Signals) {
        self.signals.fetch_and(!signals.bits(), Ordering::AcqRel);
    }

    /// The signals that are raised. The task is woken for the next.
    #[inline]
    pub fn poll(&self, cx: &Context) -> Signals {
        self.waker.register(cx.waker());
        Signals::from_bits_retain(self.signals.load(Ordering::Acquire))
    }

    pub fn is_notified(&self) -> bool {
        self.signals.load(Ordering::Acquire) & Signals::NOTIFIED.bits() != 0
    }

    /// Queues a NotificationResponse. Returns true if it is the first in the queue; the caller then raises `NOTIFIED`.
    pub fn post(&self, message: &Arc<[u8]>) -> bool {
        let mut backlog = self.backlog.lock();
        let backlog = backlog.get_or_insert_default();
        if backlog.bytes > MAX_BACKLOG_BYTES {
            self.raise(Signals::BACKLOG_FULL);
            return false;
        }
        backlog.bytes += message.len();
        backlog.messages.push(message.clone());
        backlog.messages.len() == 1
    }

    pub fn take_notifications(&self) -> Vec<Arc<[u8]>> {
        self.lower(Signals::NOTIFIED);
        self.backlog.lock().take().map(|backlog| backlog.messages).unwrap_or_default()
    }
}
