//! How the rest of the process reaches a client's task: cancels, terminations and notifications.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering};
use std::task::Context;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::presence::Presence;
use crate::protocol::frame::HEADER_LEN;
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
    messages: VecDeque<Arc<[u8]>>,
    bytes: usize,
}

pub struct Mailbox {
    pub key: CancelKey,
    pub presence: Presence,
    signals: AtomicU8,
    /// The pid of a listener's backend, while it has one.
    backend: AtomicI32,
    waker: AtomicWaker,
    backlog: Mutex<Option<Box<Backlog>>>,
}

impl Mailbox {
    pub fn new(key: CancelKey) -> Self {
        Self {
            key,
            presence: Presence::default(),
            signals: AtomicU8::new(0),
            backend: AtomicI32::new(0),
            waker: AtomicWaker::new(),
            backlog: Mutex::default(),
        }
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

    #[inline]
    pub fn set_backend(&self, pid: i32) {
        self.backend.store(pid, Ordering::Release);
    }

    /// If `backend` sent this NotificationResponse, the same from the client's pid, by which it knows its own.
    pub fn claim(&self, message: &[u8], backend: i32) -> Option<Arc<[u8]>> {
        let (header, body) = message.split_at_checked(HEADER_LEN)?;
        let rest = body.strip_prefix(&backend.to_be_bytes())?;
        Some([header, &self.key.pid.to_be_bytes(), rest].concat().into())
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
        backlog
            .messages
            .push_back(self.claim(message, self.backend.load(Ordering::Acquire)).unwrap_or(message.clone()));
        backlog.messages.len() == 1
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog.lock().as_ref().map_or(0, |backlog| backlog.bytes)
    }

    /// Takes about this many bytes of them. The rest stay shared with other listeners, and `NOTIFIED` stays raised.
    pub fn take_notifications(&self, bytes: usize) -> VecDeque<Arc<[u8]>> {
        let (mut backlog, mut taken) = (self.backlog.lock(), VecDeque::new());
        let Some(long) = backlog.as_mut().filter(|backlog| backlog.bytes > bytes) else {
            self.lower(Signals::NOTIFIED);
            return backlog.take().map_or(taken, |backlog| backlog.messages);
        };
        let left = long.bytes - bytes;
        while let Some(message) = (long.bytes > left).then(|| long.messages.pop_front()).flatten() {
            long.bytes -= message.len();
            taken.push_back(message);
        }
        self.raise(Signals::NOTIFIED);
        taken
    }
}
