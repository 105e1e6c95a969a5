//! A client with a backend to itself.
//!
//! The client's task drives both sockets. `forward` turns the client's messages into the backend's, entering each in
//! the ledger with a note; `deliver` follows the ledger to pass on, hide or act on each reply. When the backend comes
//! to rest outside a transaction, `settle` collects what the client left on it, and the backend is released, unless
//! the client must keep it.
//!
//! Where the handling of a message depends on how earlier ones turn out, the relay holds it until nothing is owed.

mod abandon;
mod commands;
mod deliver;
mod footprint;
mod forward;
mod handover;
mod harvest;
mod note;
mod prepare;
mod settle;
mod stall;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use commands::Consulted;
use footprint::Footprint;
use note::Note;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::limits::Activity;
use super::pids::SignalCall;
use super::request::Opening;
use super::{Client, Exit, HIGH_WATER};
use crate::backend::Failure;
use crate::pool::{Lease, Pin};
use crate::protocol::Ledger;
use crate::protocol::backend::Status;
use crate::session::{Prepared, Signals};
use crate::sql::{Effects, Sql};

pub struct Relay<'a> {
    client: &'a mut Client,
    lease: Lease,
    ledger: Ledger<Note>,
    /// As of the last ReadyForQuery.
    status: Status,
    flow: Flow,
    footprint: Footprint,
    pin: Option<Pin>,
    /// The first statement, which is analysed already.
    opening: Option<Opening>,
    /// Portals whose Execute needs attention.
    portals: Vec<(Box<[u8]>, Arc<Prepared>)>,
    consulted: Option<Box<Consulted>>,
    /// Its replies follow those in the ledger, and nothing more is forwarded until they are in.
    harvesting: Option<Box<harvest::Harvesting>>,
    /// Until it finishes, a cancel could still hit whatever is sent next.
    cancelling: Option<JoinHandle<std::io::Result<()>>>,
    /// The last client, which hears that its ROLLBACK has run when this is dropped.
    predecessor: Option<oneshot::Sender<()>>,
    stall: Option<stall::Stall>,
    /// Why the backend cannot be handed on.
    spoiled: Option<&'static str>,
    /// Its connection has failed, or is in an unknown state.
    is_broken: bool,
}

/// Where the two streams of messages stand.
#[derive(Default)]
struct Flow {
    /// How much of a message is still to pass from the client, and from the backend.
    upstream: usize,
    downstream: usize,
    downstream_is_hidden: bool,
    /// Nothing more is forwarded until nothing is owed.
    is_held: bool,
    is_copying_in: bool,
    /// The size of the Parses that were sent since nothing was owed.
    text_owed: usize,
    /// Counts Syncs and queries: an error skips the rest of one group.
    group: u32,
    /// Counts the statements that have been answered.
    answered: u32,
    /// The client has sent extended messages in this group.
    client_is_unsynced: bool,
    /// The client has sent a query with no Sync between it and its extended messages.
    is_mixed: bool,
    /// A statement of ours has opened an implicit transaction in this group.
    has_run_own: bool,
    /// Something was forwarded since the backend was last at rest.
    has_worked: bool,
    /// Something was bound or run since then.
    has_run: bool,
    /// The unnamed portal is a COMMIT that has yet to run.
    has_bound_commit: bool,
    /// Something that is owed must finish even if the client leaves.
    must_finish: bool,
    /// We have cancelled the running statement for its time, and its error has yet to come.
    is_timed_out: bool,
    /// The last group that changed named statements, while anything is owed.
    names_changed: Option<u32>,
    /// The same for the unnamed statement, and what it then is.
    unnamed_changed: Option<(u32, Option<Arc<Prepared>>)>,
    /// The unnamed statement is one that was too long to keep, and whether it has been bound.
    long_unnamed: Option<bool>,
    /// The statement whose Describe waits for it to be parsed again.
    describing: Option<Arc<Prepared>>,
    /// The client's last ReadyForQuery waits until the backend is settled.
    withholds_ready: bool,
    /// The cache has been asked about the next statement to run.
    has_tried_cache: bool,
    /// The backend has yet to be given the client's settings.
    needs_preamble: bool,
    preamble: Preamble,
    /// The first statement is a read that is usually quick.
    starts_quickly: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Preamble {
    #[default]
    Done,
    Sent,
    /// It was cancelled. The client is told this status, and the backend is closed.
    Failed(Status),
}

/// Why the relay stops moving bytes.
enum Pause {
    /// Or it will be, once the harvest is in.
    AtRest,
    /// What is left of the transaction is for the backend's next holder to end.
    Handover,
    /// The next statement cannot be sent before some questions are answered.
    Consult(Sql, Option<SignalCall>),
}

impl<'a> Relay<'a> {
    pub(super) async fn run(
        client: &'a mut Client,
        lease: Lease,
        pin: Option<Pin>,
        opening: Option<Opening>,
    ) -> Result<(), Exit> {
        lease.serve_client(client.mailbox.key.pid);
        let mut relay = Self {
            client,
            lease: lease.take_over().map_err(Failure::from)?,
            ledger: Ledger::default(),
            status: Status::Idle,
            flow: Flow {
                needs_preamble: true,
                has_tried_cache: opening.as_ref().is_some_and(|opening| opening.runs),
                starts_quickly: opening.as_ref().is_some_and(|opening| opening.sql.shape.pace.is_quick()),
                ..Flow::default()
            },
            footprint: Footprint::default(),
            pin,
            opening,
            portals: Vec::new(),
            consulted: None,
            harvesting: None,
            cancelling: None,
            predecessor: None,
            stall: None,
            spoiled: None,
            is_broken: false,
        };
        match relay.relay().await {
            Ok(Pause::Handover) => relay.hand_over().await,
            Ok(_) => relay.release(),
            Err(exit) => return Err(Box::pin(relay.abandon(exit)).await),
        }
        Ok(())
    }

    /// Returns the pause at which the client no longer needs the backend.
    async fn relay(&mut self) -> Result<Pause, Exit> {
        if self.needs_round_trip_first() {
            Box::pin(self.round_trip_first()).await.inspect_err(|_| self.is_broken = true)?;
        }
        if !self.client.session.channels.is_empty() {
            Box::pin(self.claim_notifications()).await;
        }
        loop {
            match poll_fn(|cx| self.poll(cx)).await? {
                Pause::Consult(sql, signal) => Box::pin(self.consult(sql, signal)).await,
                Pause::Handover => return Ok(Pause::Handover),
                Pause::AtRest => {
                    if self.harvesting.is_some() {
                        Box::pin(self.finish_harvest()).await?;
                        continue;
                    }
                    if self.has_unsettled_business() {
                        Box::pin(self.settle()).await?;
                    }
                    self.note_writes();
                    if !self.keeps_backend() {
                        return Ok(Pause::AtRest);
                    }
                    self.lease.keep_for(self.pin.as_ref().and_then(Pin::reason));
                    self.rest();
                }
            }
        }
    }

    fn poll(&mut self, cx: &mut Context) -> Poll<Result<Pause, Exit>> {
        let signals = self.client.poll_signals(cx).map_err(|exit| self.evict(exit))?;
        if signals.contains(Signals::CANCEL) {
            self.client.mailbox.lower(Signals::CANCEL);
            if !self.ledger.is_empty() {
                self.lease.give_up();
                self.cancel();
            }
        }
        loop {
            let mut has_moved = self.poll_cancel(cx);
            if let Some(pause) = self.forward()? {
                return Poll::Ready(Ok(pause));
            }
            has_moved |= self.poll_backend(cx)?;
            if self.is_at_rest() || (self.harvesting.is_some() && self.is_drained()) {
                if !self.flow.has_worked {
                    self.client.between_transactions(signals)?;
                    self.client.wire.trim(0);
                } else {
                    if self.footprint.drops_cache {
                        self.client.seat.frontend.cache.drop_entries(&self.client.pool);
                    }
                    if !self.flow.withholds_ready {
                        _ = self.client.poll_flush(cx);
                    }
                    return Poll::Ready(Ok(Pause::AtRest));
                }
            }
            has_moved |= self.client.poll_socket(cx)?;
            if has_moved {
                self.stall = None;
            } else if !self.poll_limits(cx)? {
                self.poll_stall(cx)?;
                return Poll::Pending;
            }
        }
    }

    /// Writes to the backend and reads from it, as far as the client keeps up. Returns whether anything moved.
    #[inline]
    fn poll_backend(&mut self, cx: &mut Context) -> Result<bool, Exit> {
        let wire = &mut self.lease.backend.wire;
        let unwritten = wire.output.len();
        if let Poll::Ready(Err(_)) = wire.poll_flush(cx) {
            // Reading will tell why.
            wire.output.clear();
        }
        let made_room = unwritten >= HIGH_WATER && wire.output.len() < HIGH_WATER;
        if self.client.wire.output.len() >= HIGH_WATER {
            self.lease.meter.excuse();
            return Ok(made_room);
        }
        let Poll::Ready(read) = wire.poll_fill(cx) else { return Ok(made_room) };
        let delivered = read.map_err(|error| Failure::from(error).into()).and_then(|()| self.deliver());
        delivered.map(|()| true).inspect_err(|_| self.is_broken = true)
    }

    /// Returns whether the running statement has just been cancelled for its time.
    #[inline]
    fn poll_limits(&mut self, cx: &mut Context) -> Result<bool, Exit> {
        let activity = match self.ledger.is_empty() {
            true if self.is_at_rest() => Activity::Idle,
            true => Activity::IdleInTransaction,
            false => Activity::Running(self.flow.answered),
        };
        match self.client.poll_limits(cx, activity) {
            Some(error) if error.is_fatal() => Err(self.evict(Exit::Fatal(error))),
            Some(_) => {
                self.flow.is_timed_out = true;
                self.cancel();
                Ok(true)
            }
            None => Ok(false),
        }
    }

    /// The client is told that its work was ended, so even DDL must not go on to commit.
    fn evict(&mut self, exit: Exit) -> Exit {
        self.flow.must_finish = false;
        exit
    }

    fn cancel(&mut self) {
        if self.cancelling.is_none() {
            self.cancelling = Some(tokio::spawn(self.lease.backend.canceller.clone().cancel()));
        }
    }

    /// Returns whether a cancel has just finished.
    #[inline]
    fn poll_cancel(&mut self, cx: &mut Context) -> bool {
        let Some(Poll::Ready(outcome)) = self.cancelling.as_mut().map(|task| std::pin::Pin::new(task).poll(cx)) else {
            return false;
        };
        if !matches!(outcome, Ok(Ok(()))) {
            self.spoiled = Some("a cancel may still be on its way to it");
        }
        self.cancelling = None;
        true
    }

    /// Whether nothing is under way: no reply, no message, no cancel.
    #[inline]
    fn is_drained(&self) -> bool {
        self.ledger.is_empty() && self.flow.upstream == 0 && self.flow.downstream == 0 && self.cancelling.is_none()
    }

    #[inline]
    fn is_at_rest(&self) -> bool {
        self.is_drained()
            && !self.ledger.is_unsynced()
            && self.status == Status::Idle
            && self.harvesting.is_none()
            && self.lease.backend.wire.input.is_empty()
    }

    /// Keeps the cache from giving the client anything older than what it has just done.
    #[inline]
    fn note_writes(&mut self) {
        if self.footprint.may_write {
            self.client.session.last_write = Some(Instant::now());
        }
    }

    fn release(mut self) {
        let backend = &mut self.lease.backend;
        backend.has_notified |= self.footprint.has(Effects::NOTIFIES | Effects::OPAQUE);
        self.client.mailbox.set_backend(0);
        if self.footprint.needs_scrub {
            backend.applied = None;
        }
        // Under the next client's encoding, the server could refuse to close it.
        let has_foreign_name = backend.statements.borrowed.keys().any(|name| !name.is_ascii());
        match self.spoiled.or(has_foreign_name.then_some("it has a statement whose name is not ASCII")) {
            Some(reason) => self.lease.discard(reason),
            None => self.lease.release(),
        }
    }
}
