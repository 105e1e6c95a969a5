//! Runs pure reads for clients that do not hold the backend.
//!
//! Each read has its own Sync, so each is still its own transaction, and its reply is gathered whole before anyone
//! sees it. Until then its client has been told nothing, so whenever something is in doubt the answer is `Alone`: the
//! client runs the read on a backend of its own, where every corner of the protocol is handled.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{Answer, ExtendedRead, Lease, Read, Reply};
use crate::backend::{SlotKey, SlotName};
use crate::protocol::backend::{self, Status};
use crate::protocol::frame::{self, Header, Message};
use crate::protocol::frontend::{self, Bind, Execute, Parse, Target};
use crate::protocol::{Description, PgError, code};
use crate::session::{Origin, Prepared, Settings, Text};
use crate::sql::Shape;

/// The server does not parse a statement again when a new table or function hides one that it uses.
const MAX_REUSE_AGE: Duration = Duration::from_secs(1);

/// A read that has been sent.
struct Flight {
    /// `None` once its client has been answered, or has left.
    recipient: Option<oneshot::Sender<Answer>>,
    shape: Arc<Shape>,
    extended: Option<ExtendedRead>,
    /// The slot that it runs in.
    slot: Option<SlotName>,
    /// A slot that is good only if this read's description matches the one that the slot is meant to have.
    proves: Option<Proof>,
    is_parsed: bool,
    is_describing: bool,
}

#[derive(Clone)]
struct Proof {
    slot: SlotName,
    holder: Arc<Prepared>,
}

/// What the reads of one unnamed text in one write share.
struct Reuse {
    text: Arc<Text>,
    reads: usize,
    proof: Option<Proof>,
    is_new_slot: bool,
    is_proving: bool,
}

pub struct Runner {
    pub lease: Lease,
    settings: Settings,
    /// The backend has an `application_name` that the settings lack.
    is_misnamed: bool,
    /// Its lease is not counted under the shapes of its reads.
    is_batch: bool,
    max_reply: usize,
    flights: VecDeque<Flight>,
    /// Of the first flight.
    reply: Reply,
    description: Vec<u8>,
    /// How much of a message is still to be dropped.
    skipping: usize,
    /// Slots that reads in flight rely on, and that have turned out wrong.
    disproved: Vec<SlotName>,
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
        if let Some(mut runner) = Self::prepare(lease, settings, max_reply, read.reads_settings).await {
            runner.send(&mut vec![(read, recipient)]);
            runner.see_out().await;
        }
    }

    async fn prepare(lease: Lease, settings: &Settings, max_reply: usize, is_name_read: bool) -> Option<Self> {
        let mut lease = lease.begin().ok()?;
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
        let (flights, reply, description, skipping, disproved) = Default::default();
        Some(Self {
            lease,
            settings: settings.clone(),
            is_misnamed,
            is_batch: false,
            max_reply,
            flights,
            reply,
            description,
            skipping,
            disproved,
            last_progress: Instant::now(),
        })
    }

    fn key(&self, text: &Arc<Text>) -> SlotKey {
        SlotKey { text: text.clone(), context: self.settings.parse_context().clone(), private: None }
    }

    /// The slot for a statement that has a description, and whether it has yet to be parsed.
    fn slot_for(&mut self, statement: &Arc<Prepared>) -> (SlotName, bool) {
        let key = self.key(&statement.text);
        let statements = &mut self.lease.backend.statements;
        match statements.find(&key, statement) {
            Some(slot) => (slot, false),
            None => (statements.insert(key, statement.clone()), true),
        }
    }

    /// Puts reads in the output, to go in one write.
    pub fn send(&mut self, reads: &mut Vec<(Read, oneshot::Sender<Answer>)>) {
        self.disproved.clear();
        if self.is_misnamed {
            let misled = reads.extract_if(.., |(read, _)| read.reads_settings);
            misled.for_each(|(_, recipient)| _ = recipient.send(Answer::Alone));
        }
        let mut reuses = self.plan_reuse(reads);
        for (read, recipient) in reads.drain(..) {
            let Read { shape, bytes, extended, .. } = read;
            let mut flight = Flight {
                recipient: Some(recipient),
                shape,
                extended,
                slot: None,
                proves: None,
                is_parsed: true,
                is_describing: false,
            };
            match &flight.extended {
                None => frontend::write_query(self.lease.backend.wire.output.tail(), &bytes),
                Some(read) => {
                    let reuse = reuses
                        .iter_mut()
                        .find(|reuse| is_unnamed(read) && Arc::ptr_eq(&reuse.text, &read.statement.text));
                    self.write_extended(&mut flight, &bytes, reuse);
                }
            }
            self.flights.push_back(flight);
        }
        self.last_progress = Instant::now();
        self.lease.meter.start();
    }

    /// Unnamed reads of one text share a server-side statement, which spares the server parsing and planning each.
    /// The first of them is still parsed afresh, and its description shows that the statement's types still hold.
    fn plan_reuse(&mut self, reads: &[(Read, oneshot::Sender<Answer>)]) -> Vec<Reuse> {
        let mut reuses: Vec<Reuse> = Vec::new();
        for read in reads.iter().filter_map(|(read, _)| read.extended.as_ref()).filter(|read| is_unnamed(read)) {
            match reuses.iter_mut().find(|reuse| Arc::ptr_eq(&reuse.text, &read.statement.text)) {
                Some(reuse) => reuse.reads += 1,
                None => reuses.push(Reuse {
                    text: read.statement.text.clone(),
                    reads: 1,
                    proof: None,
                    is_new_slot: false,
                    is_proving: false,
                }),
            }
        }
        reuses.retain(|reuse| reuse.reads > 1 && reuse.text.sql.shape.pace.may_reuse(reuse.reads));
        for reuse in &mut reuses {
            if let Some(description) = reuse.text.last_description(&self.settings) {
                let recently = self.last_progress.checked_sub(MAX_REUSE_AGE).unwrap_or(self.last_progress);
                let (key, since) = (self.key(&reuse.text), recently.max(self.lease.pool().site.catalog.changed_at()));
                self.lease.backend.statements.expire(&key, since, &description);
                let holder = Prepared::new(b"", reuse.text.clone(), Origin::Shared);
                _ = holder.description.set(description);
                let (slot, is_new) = self.slot_for(&holder);
                (reuse.proof, reuse.is_new_slot) = (Some(Proof { slot, holder }), is_new);
            }
        }
        reuses
    }

    fn write_extended(&mut self, flight: &mut Flight, arguments: &[u8], reuse: Option<&mut Reuse>) {
        let Some(read) = &flight.extended else { return };
        let statement = &read.statement;
        // The slot to run in, with its holder if it must be parsed first.
        let mut new_holder = None;
        let mut describes = read.describes_statement;
        match reuse {
            Some(Reuse { is_proving: is_proving @ false, proof, .. }) => {
                (*is_proving, describes, flight.proves) = (true, true, proof.clone());
            }
            Some(Reuse { proof: Some(proof), is_new_slot, .. }) => {
                flight.slot = Some(proof.slot);
                new_holder = std::mem::take(is_new_slot).then(|| proof.holder.clone());
            }
            _ if !read.parses && statement.description.get().is_some() => {
                let (slot, is_new) = self.slot_for(statement);
                (flight.slot, new_holder) = (Some(slot), is_new.then(|| statement.clone()));
            }
            _ => describes |= !statement.name.is_empty(),
        }
        let backend = &mut self.lease.backend;
        let out = backend.wire.output.tail();
        for slot in backend.statements.to_close.drain(..) {
            Target::statement(slot.bytes()).write(out, frontend::CLOSE);
        }
        let name = flight.slot.as_ref().map_or(&b""[..], SlotName::bytes);
        flight.is_parsed = flight.slot.is_some() && new_holder.is_none();
        if !flight.is_parsed {
            let resolved = new_holder.as_ref().and_then(|holder| holder.description.get()).map(Description::types);
            Parse { name, text: &statement.text.text, types: resolved.unwrap_or(&statement.text.types) }.write(out);
        }
        flight.is_describing = describes || new_holder.is_some();
        if flight.is_describing {
            Target::statement(name).write(out, frontend::DESCRIBE);
        }
        Bind { portal: b"", statement: name, arguments }.write(out);
        if read.describes_portal {
            Target::portal(b"").write(out, frontend::DESCRIBE);
        }
        Execute { portal: b"", max_rows: read.max_rows }.write(out);
        frame::write_empty(out, frontend::SYNC);
        if let Some((slot, holder)) = flight.slot.zip(new_holder) {
            flight.proves = Some(Proof { slot, holder });
        }
    }

    /// Ready when every read has been answered.
    pub fn poll_replies(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.flights.is_empty() {
            let wire = &mut self.lease.backend.wire;
            _ = wire.poll_flush(cx)?;
            ready!(wire.poll_fill(cx))?;
            let mut input = std::mem::take(&mut wire.input);
            let taken = self.take_replies(&input);
            input.consume(*taken.as_ref().unwrap_or(&0));
            self.lease.backend.wire.input = input;
            taken?;
        }
        Poll::Ready(Ok(()))
    }

    /// Returns how much of the input it has used.
    fn take_replies(&mut self, input: &[u8]) -> io::Result<usize> {
        let malformed = || io::Error::from(io::ErrorKind::InvalidData);
        let (mut at, mut landed) = (self.skipping, Vec::new());
        while let Some(Header { tag, size }) =
            Header::peek(input.get(at..).unwrap_or_default()).map_err(|_| malformed())?
        {
            let flight = self.flights.front_mut().ok_or_else(malformed)?;
            if size + self.reply.messages.len() > self.max_reply && tag != backend::READY {
                flight.shape.pace.misbehaved();
                flight.recipient.take().into_iter().for_each(|recipient| _ = recipient.send(Answer::TooLarge));
                self.reply.messages.clear();
            }
            if size <= self.max_reply {
                let Some(message) = input.get(at..at + size).map(Message) else { break };
                match tag {
                    backend::READY if Status::read(message.body()) == Ok(Status::Idle) => landed.extend(self.land()),
                    backend::READY => return Err(malformed()),
                    _ => self.take_message(message)?,
                }
            }
            at += size;
        }
        self.skipping = at.saturating_sub(input.len());
        if !landed.is_empty() {
            let now = Instant::now();
            let each = (now - std::mem::replace(&mut self.last_progress, now)) / landed.len() as u32;
            for flight in landed {
                if self.is_batch {
                    flight.shape.ran_for(each);
                }
                flight.shape.pace.took(each.saturating_sub(self.lease.meter.round_trip()));
                if flight.extended.as_ref().is_some_and(is_unnamed) {
                    flight.shape.pace.unnamed_took(each, flight.slot.is_some());
                }
            }
        }
        Ok(at.min(input.len()))
    }

    #[inline]
    fn take_message(&mut self, message: Message) -> io::Result<()> {
        let Some(flight) = self.flights.front_mut() else { return Ok(()) };
        let (parses, shows_description) =
            flight.extended.as_ref().map_or((false, false), |read| (read.parses, read.describes_statement));
        let is_shown = match message.tag() {
            backend::CLOSE_COMPLETE | backend::NOTIFICATION => false,
            backend::PARAMETER_STATUS => {
                self.lease.backend.reported.update(message.body());
                false
            }
            backend::PARSE_COMPLETE => {
                flight.is_parsed = true;
                parses && flight.slot.is_none()
            }
            backend::PARAMETER_DESCRIPTION | backend::ROW_DESCRIPTION | backend::NO_DATA if flight.is_describing => {
                self.description.extend_from_slice(message.0);
                flight.is_describing = message.tag() == backend::PARAMETER_DESCRIPTION;
                shows_description
            }
            backend::BIND_COMPLETE if parses && flight.slot.is_some() => {
                frame::write_empty(&mut self.reply.messages, backend::PARSE_COMPLETE);
                true
            }
            backend::NOTICE if !flight.is_parsed => {
                // Every client that parses this text is owed the notice.
                flight.shape.pace.stop_reusing();
                self.disproved.extend(flight.proves.as_ref().map(|proof| proof.slot));
                parses
            }
            backend::PORTAL_SUSPENDED => {
                self.reply.is_partial = true;
                true
            }
            backend::ERROR => return self.take_error(message),
            _ => true,
        };
        if is_shown && flight.recipient.is_some() {
            self.reply.messages.reserve(if self.reply.messages.is_empty() { 128 } else { 0 });
            self.reply.messages.extend_from_slice(message.0);
        }
        Ok(())
    }

    fn take_error(&mut self, message: Message) -> io::Result<()> {
        let error = PgError::from_body(message.body());
        let Some(flight) = self.flights.front_mut().filter(|_| !error.is_fatal()) else {
            return Err(io::Error::other(error));
        };
        // These speak of the statement and not of the read: it is stale or gone, or its name would show.
        let is_about_slot = [code::NOT_SUPPORTED, "26000", code::PROTOCOL_VIOLATION].iter().any(|code| error.is(code));
        let is_unbound = self.reply.messages.is_empty() && flight.extended.as_ref().is_some_and(|read| read.parses);
        if flight.slot.is_some() && is_about_slot {
            self.disproved.extend(flight.slot);
        }
        let is_renamed =
            flight.slot.is_some() || flight.extended.as_ref().is_some_and(|read| !read.statement.name.is_empty());
        if (is_renamed && is_about_slot) || (flight.slot.is_some() && is_unbound && !error.is(code::CANCELLED)) {
            flight.recipient.take().into_iter().for_each(|recipient| _ = recipient.send(Answer::Alone));
        } else if flight.slot.is_some() && is_unbound {
            frame::write_empty(&mut self.reply.messages, backend::PARSE_COMPLETE);
        }
        self.reply.is_error = true;
        self.reply.messages.extend_from_slice(message.0);
        Ok(())
    }

    /// Answers the first flight.
    fn land(&mut self) -> Option<Flight> {
        let (mut flight, mut reply) = (self.flights.pop_front()?, std::mem::take(&mut self.reply));
        if let Some(read) = &flight.extended {
            let text = &read.statement.text;
            if !self.description.is_empty() && !flight.is_describing {
                reply.description =
                    Some(text.verify(Description::new(&self.description), &self.settings, self.last_progress));
            }
            self.description.clear();
            if let Some(proof) = &flight.proves
                && !proof
                    .holder
                    .description
                    .get()
                    .zip(reply.description.as_ref())
                    .is_some_and(|(meant, found)| if is_unnamed(read) { meant == found } else { meant.matches(found) })
            {
                self.disproved.push(proof.slot);
            }
            let relied_on = [flight.slot, flight.proves.as_ref().map(|proof| proof.slot)];
            for slot in relied_on.into_iter().flatten().filter(|slot| self.disproved.contains(slot)) {
                let key = SlotKey { text: text.clone(), context: self.settings.parse_context().clone(), private: None };
                self.lease.backend.statements.withdraw(&key, slot);
            }
        }
        let is_sound = flight.slot.is_none_or(|slot| !self.disproved.contains(&slot));
        if let Some(recipient) = flight.recipient.take() {
            _ = recipient.send(if is_sound { Answer::Reply(reply) } else { Answer::Alone });
        }
        Some(flight)
    }

    /// The first read is slow: those behind it are sent off to run elsewhere. Returns its shape.
    pub fn release_followers(&mut self) -> Option<Arc<Shape>> {
        let recipients = self.flights.iter_mut().skip(1).filter_map(|flight| flight.recipient.take());
        recipients.for_each(|recipient| _ = recipient.send(Answer::Alone));
        self.flights.front().map(|flight| flight.shape.clone())
    }

    /// Waits for what is in flight, however long it takes, and cancels it once nobody else does. Then ends the lease.
    pub async fn see_out(mut self) {
        const LOCK_WAIT: Duration = Duration::from_millis(5);
        const CANCEL_EVERY: Duration = Duration::from_millis(100);
        let (limit, sent) = (self.lease.pool().config.pool.statement_timeout, self.last_progress);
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
            let recipient = self.flights.front_mut().and_then(|flight| flight.recipient.take());
            recipient.into_iter().zip([reply]).for_each(|(recipient, reply)| _ = recipient.send(Answer::Reply(reply)));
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
        // A read that waited for a migration's lock has run code that its verdict did not see.
        let may_have_waited = sent.elapsed() > LOCK_WAIT && self.lease.pool().site.catalog.changed_at() > sent;
        if !may_have_waited || self.lease.backend.discard_all().await.is_ok() {
            self.lease.release();
        }
    }
}

fn is_unnamed(read: &ExtendedRead) -> bool {
    read.parses && read.statement.name.is_empty() && !read.describes_statement
}
