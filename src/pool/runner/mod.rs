//! Runs pure reads for clients that do not hold the backend.
//!
//! A reply is gathered whole before anyone sees it. Until then its client has been told nothing, so whenever something
//! is in doubt the answer is `Alone`: the client runs the read on a backend of its own, where every corner of the
//! protocol is handled.

mod replies;
mod send;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Answer, ExtendedRead, Lease, Read, Reply};
use crate::backend::{SlotKey, SlotName};
use crate::session::{Prepared, Settings, Text};
use crate::sql::Shape;

/// A read that has been sent.
struct Flight {
    /// `None` once its client has been answered, or has left.
    recipient: Option<oneshot::Sender<Answer>>,
    shape: Arc<Shape>,
    extended: Option<ExtendedRead>,
    ends_with: Ending,
    /// It waits for no lock that it would not wait for on a connection of its own, and holds none.
    is_as_if_alone: bool,
    /// The slot that it runs in.
    slot: Option<SlotName>,
    /// A slot that is good only if this read's description matches the one that the slot is meant to have.
    proves: Option<Proof>,
    is_parsed: bool,
    is_describing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// It is only parsed, as a proof for the reads behind it.
    Description,
    /// The next flight shares its transaction.
    Result,
    Ready,
}

#[derive(Clone)]
struct Proof {
    slot: SlotName,
    holder: Arc<Prepared>,
}

impl Flight {
    fn answer(&mut self, answer: Answer) {
        if let Some(recipient) = self.recipient.take() {
            _ = recipient.send(answer);
        }
    }
}

pub struct Runner {
    pub lease: Lease,
    settings: Settings,
    /// The backend has an `application_name` that the settings lack.
    is_misnamed: bool,
    /// Its lease is not counted under the shapes of its reads.
    is_batch: bool,
    /// A transaction of several shapes has stalled, and its cancel will show which one did it.
    seeks_culprit: bool,
    max_reply: usize,
    flights: VecDeque<Flight>,
    /// Of the first flight.
    reply: Reply,
    description: Vec<u8>,
    /// How much of a message is still to be dropped.
    skipping: usize,
    /// Slots that reads in flight rely on, and that have turned out wrong.
    disproved: Vec<SlotName>,
    /// The reads that the last input has finished, and for unnamed ones whether they reused a statement.
    timed: Vec<(Arc<Shape>, Option<bool>)>,
    sent_at: Instant,
    last_progress: Instant,
}

impl Runner {
    /// Gives the backend these settings, unless it has them, leaving aside the application's name if they have none.
    pub async fn start(lease: Lease, settings: &Settings, max_reply: usize) -> Option<Self> {
        Some(Self { is_batch: true, ..Self::prepare(lease, settings, max_reply, false).await? })
    }

    /// Runs one read. The recipient's sender is dropped if the backend fails.
    pub async fn run_one(
        lease: Lease,
        read: Read,
        settings: &Settings,
        max_reply: usize,
        recipient: oneshot::Sender<Answer>,
    ) {
        if let Some(mut runner) = Self::prepare(lease, settings, max_reply, read.reads_settings()).await {
            runner.send(&mut vec![(read, recipient)]);
            runner.see_out().await;
        }
    }

    async fn prepare(lease: Lease, settings: &Settings, max_reply: usize, is_name_read: bool) -> Option<Self> {
        let mut lease = lease.begin().await.ok()?;
        let backend = &mut lease.backend;
        let differs = backend.applied.as_ref() != Some(settings);
        let is_misnamed = differs
            && !is_name_read
            && backend.applied.as_ref().is_some_and(|applied| applied.anonymous() == *settings);
        if differs && !is_misnamed {
            let script = settings.replay(backend.applied.replace(settings.clone()).as_ref());
            backend.run(script.join("; ")).await.ok()?.succeeded().ok()?;
        }
        backend.statements.tidy();
        backend.statements.unnamed = None;
        let (flights, reply, description, skipping, disproved, timed) = Default::default();
        Some(Self {
            lease,
            settings: settings.clone(),
            is_misnamed,
            is_batch: false,
            seeks_culprit: false,
            max_reply,
            flights,
            reply,
            description,
            skipping,
            disproved,
            timed,
            sent_at: Instant::now(),
            last_progress: Instant::now(),
        })
    }

    fn key(&self, text: &Arc<Text>) -> SlotKey {
        SlotKey { text: text.clone(), context: self.settings.parse_context().clone(), private: None }
    }

    /// A read is slow: the others are sent off to run elsewhere.
    pub fn release_followers(&mut self) {
        // The server says nothing of a transaction until it ends, so of reads that share one, any may be the slow one.
        let Some(first) = self.flights.iter().position(|flight| flight.ends_with != Ending::Description) else {
            return;
        };
        let stays = usize::from(self.flights[first].is_as_if_alone);
        self.flights.iter_mut().skip(first + stays).for_each(|flight| flight.answer(Answer::Alone));
        let last = self.flights.iter().position(|flight| flight.ends_with == Ending::Ready).unwrap_or(first);
        let suspect = &self.flights[first].shape;
        self.seeks_culprit = !Arc::ptr_eq(suspect, &self.flights[last].shape);
        if !self.seeks_culprit {
            suspect.pace.stalled();
        }
    }

    /// A read that waited for a migration's lock has run code that its verdict did not see.
    #[inline]
    pub fn has_met_migration(&self) -> bool {
        self.lease.pool().site.catalog.changed_at() > self.sent_at
    }

    /// Waits for what is in flight, however long it takes, and cancels it once nobody else does. Then ends the lease.
    pub async fn see_out(mut self) {
        const CANCEL_EVERY: Duration = Duration::from_millis(100);
        let limit = self.lease.pool().statement_timeout();
        let wanted = poll_fn(|cx| {
            let mut recipients = self.flights.iter_mut().filter_map(|flight| flight.recipient.as_mut());
            let is_unwanted = recipients.all(|recipient| recipient.poll_closed(cx).is_ready());
            match self.poll_replies(cx) {
                Poll::Pending if is_unwanted || self.flights.iter().all(|flight| flight.recipient.is_none()) => {
                    Poll::Ready(Ok(()))
                }
                polled => polled,
            }
        });
        let waited = match limit {
            Some(limit) => timeout(limit, wanted).await,
            None => Ok(wanted.await),
        };
        let mut outcome = waited.unwrap_or_else(|_| {
            let mut reply = Reply { is_error: true, ..Reply::default() };
            self.lease.pool().statement_timed_out().write(&mut reply.messages);
            if let Some(flight) = self.flights.iter_mut().find(|flight| flight.recipient.is_some()) {
                flight.answer(Answer::Reply(reply));
            }
            Ok(())
        });
        while outcome.is_ok() && !self.flights.is_empty() {
            if self.flights.iter().any(|flight| flight.recipient.is_some()) {
                self.lease.give_up();
            }
            outcome = self.lease.backend.canceller.clone().cancel().await;
            if let Ok(drained) = timeout(CANCEL_EVERY, poll_fn(|cx| self.poll_replies(cx))).await {
                outcome = outcome.and(drained);
            }
        }
        if outcome.is_err() {
            return;
        }
        self.lease.meter.finish();
        if !self.has_met_migration() || self.lease.backend.discard_all().await.is_ok() {
            self.lease.release();
        }
    }
}
