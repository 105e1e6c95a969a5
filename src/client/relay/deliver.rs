//! From the backend to the client.

use std::time::Instant;

use super::note::{Closing, Describing, Note, Sequel};
use super::{Preamble, Relay};
use crate::client::Exit;
use crate::config::Mode;
use crate::net::Buffer;
use crate::protocol::backend::{self, Status};
use crate::protocol::frame::{Header, Malformed, Message};
use crate::protocol::{Ask, Description, PgError, code};
use crate::session::Transaction;
use crate::sql::Effects;

/// Only an error or a notice can be longer than this, apart from data. It is judged by its start, and streamed.
const MAX_WHOLE_REPLY: usize = 1 << 20;

/// What these did to the session cannot be asked of the server without their text.
const UNTRACEABLE: [&[u8]; 5] = [b"SET", b"RESET", b"DEALLOCATE", b"DISCARD", b"UNLISTEN"];

impl Relay<'_> {
    #[inline]
    pub(super) fn deliver(&mut self) -> Result<(), Exit> {
        let mut input = std::mem::take(&mut self.lease.backend.wire.input);
        let delivered = self.deliver_from(&mut input);
        self.lease.backend.wire.input = input;
        if self.ledger.is_empty() {
            self.lease.meter.finish();
            self.lease.meter.usage.set_in_transaction(self.status != Status::Idle || self.ledger.is_unsynced());
            let flow = &mut self.flow;
            (flow.is_held, flow.names_changed, flow.unnamed_changed, flow.describing) = (false, None, None, None);
            flow.text_owed = 0;
            flow.must_finish &= self.ledger.is_unsynced();
        }
        delivered
    }

    fn deliver_from(&mut self, input: &mut Buffer) -> Result<(), Exit> {
        loop {
            // Data goes on in runs, and only its headers are read.
            let mut run = self.flow.downstream;
            if run == 0 {
                self.flow.downstream_is_hidden = self.is_hidden();
            }
            while let Some(header) = Header::peek(input.get(run..).unwrap_or_default())?
                && matches!(header.tag, backend::DATA_ROW | backend::COPY_DATA | backend::FUNCTION_RESULT)
                && self.flow.downstream_is_hidden == self.is_hidden()
            {
                run += header.size;
            }
            let at_hand = run.min(input.len());
            self.flow.downstream = run - at_hand;
            if self.flow.downstream_is_hidden {
                input.consume(at_hand);
            } else if at_hand > 0 {
                input.pass(at_hand, &mut self.client.wire.output);
            }
            match Header::peek(input)? {
                _ if self.harvesting.is_some() && self.ledger.is_empty() => return Ok(()),
                Some(Header { tag: backend::DATA_ROW | backend::COPY_DATA | backend::FUNCTION_RESULT, .. }) => {}
                Some(Header { size, .. }) if input.len() >= size.min(MAX_WHOLE_REPLY) => {
                    let message = Message(&input[..size.min(input.len())]);
                    let passes = self.take_reply(message, message.0.len() == size)?;
                    (self.flow.downstream, self.flow.downstream_is_hidden) = (size, !passes);
                }
                _ => return Ok(()),
            }
        }
    }

    /// Whether the replies now coming are to a message of ours.
    #[inline]
    fn is_hidden(&mut self) -> bool {
        self.ledger.front().is_some_and(|(_, note)| match &note.sequel {
            Sequel::Commands(progress) => progress.hiding > 0,
            _ => !note.is_for_client,
        })
    }

    /// Acts on one message. Returns whether it goes to the client as it is.
    #[inline]
    fn take_reply(&mut self, message: Message, is_whole: bool) -> Result<bool, Exit> {
        let (tag, body, mut passes) = (message.tag(), message.body(), !self.is_hidden());
        match (tag, self.ledger.front().map(|(_, note)| &mut note.sequel)) {
            (backend::ERROR, _) => return self.take_error(body, is_whole),
            (backend::PARAMETER_STATUS, _) => {
                self.lease.backend.reported.update(body);
                return Ok(false);
            }
            (backend::NOTIFICATION, _) => {
                self.take_notification(message);
                return Ok(false);
            }
            (backend::NOTICE, Some(Sequel::Harvest)) => {
                self.client.session.sequences.record_notice(&PgError::from_body(body))
            }
            (backend::NOTICE, Some(Sequel::Commands(progress))) if passes && is_whole => {
                progress.locate(PgError::from_body(body)).write_as(backend::NOTICE, self.client.wire.output.tail());
                return Ok(false);
            }
            (backend::NOTICE, _) => {}
            (_, None) => return Err(Malformed.into()),
            (backend::COPY_IN, _) => {
                self.flow.is_copying_in = true;
                self.lease.meter.excuse();
            }
            (backend::PARAMETER_DESCRIPTION, Some(Sequel::Described(describing))) => {
                describing.parameters = message.0.into()
            }
            (backend::COMMAND_COMPLETE, Some(sequel @ Sequel::Commands(_))) => {
                let mut taken = std::mem::replace(sequel, Sequel::None);
                if let Sequel::Commands(progress) = &mut taken {
                    passes = self.command_completed(progress, message.0);
                }
                self.ledger.front().into_iter().for_each(|(_, note)| std::mem::swap(&mut note.sequel, &mut taken));
            }
            (backend::COMMAND_COMPLETE, Some(Sequel::Unread))
                if UNTRACEABLE.iter().any(|tag| body.starts_with(tag)) =>
            {
                self.footprint.verdict.effects |= Effects::TAINTS;
            }
            (backend::COMMAND_COMPLETE, _) if passes && self.footprint.sets.is_some() && body == b"SET\0" => {
                self.footprint.has_run_sets = true;
            }
            _ => {}
        }
        if matches!(tag, backend::COMMAND_COMPLETE | backend::READY) {
            (self.flow.answered, self.predecessor) = (self.flow.answered.wrapping_add(1), None);
            self.doubt_success()?;
        }
        let is_query = matches!(self.ledger.front(), Some((Ask::Query, _)));
        match self.ledger.complete(tag) {
            Some(note) if tag == backend::READY => self.take_ready(note, is_query, body),
            Some(note) => {
                self.succeeded(note.sequel, message);
                Ok(passes)
            }
            None => Ok(passes),
        }
    }

    /// A cancel also ends a commit's wait for a synchronous standby, and the server then reports success.
    #[inline]
    fn doubt_success(&mut self) -> Result<(), Exit> {
        const OUTCOME_UNKNOWN: &str = "08007";
        if std::mem::take(&mut self.flow.is_timed_out)
            && (self.footprint.may_write || self.client.pool.config.pool.mode == Mode::Session)
        {
            let error = PgError::fatal(OUTCOME_UNKNOWN, "pool.statement_timeout ran out as the statement finished");
            return Err(Exit::Fatal(
                error.with_hint("Its work may have committed, and may not have reached a standby."),
            ));
        }
        Ok(())
    }

    /// Passes on a notification that the backend got, unless the shared connection will bring it.
    pub(super) fn take_notification(&mut self, message: Message) {
        let client = &mut *self.client;
        if backend::notification_channel(message.body()).is_ok_and(|name| !client.session.channels.contains(name)) {
            let own = client.mailbox.claim(message.0, self.lease.backend.canceller.key.pid);
            client.wire.output.push(own.as_deref().unwrap_or(message.0));
        }
    }

    #[inline]
    fn succeeded(&mut self, sequel: Sequel, message: Message) {
        match sequel {
            Sequel::Preamble { is_last: true } => self.flow.preamble = Preamble::Done,
            Sequel::Unnamed(statement) => self.client.session.statements.unnamed = statement,
            Sequel::Described(describing) => self.described(*describing, message),
            Sequel::Recited(statement) => {
                statement.description.get().into_iter().for_each(|known| self.client.wire.output.push(known.messages()))
            }
            _ => {}
        }
    }

    fn described(&mut self, Describing { holder, parameters, check }: Describing, columns: Message) {
        let mut description = Description::new(&[&parameters, columns.0].concat());
        // Inside a transaction, the answer may rest on what only this session sees.
        if !self.footprint.has(Effects::PARSING | Effects::OPAQUE | Effects::UNSURE_SETTINGS) && self.pin.is_none() {
            description = holder.text.verify(description, &self.client.session.settings, Instant::now());
        }
        _ = holder.description.set(description);
        if let Some((key, name, _)) = check.filter(|(_, _, statement)| !holder.serves(statement)) {
            self.lease.backend.statements.withdraw(&key, name);
            holder.text.forget_verified();
            let error = PgError::verbatim(code::NOT_SUPPORTED, "cached plan must not change result type");
            self.fail_with(error.asking_to_prepare_again());
        }
    }

    #[inline]
    fn take_ready(&mut self, note: Note, is_query: bool, body: &[u8]) -> Result<bool, Exit> {
        self.status = Status::read(body)?;
        self.flow.is_copying_in = false;
        let session = &mut self.client.session;
        if is_query && !matches!(note.sequel, Sequel::None) {
            session.statements.unnamed = None;
        }
        if self.status == Status::Idle {
            self.client.watchdog.iter_mut().for_each(|watchdog| watchdog.note_transaction_end());
            // Those of a later group in the pipeline live on.
            if self.ledger.is_empty() && !self.ledger.is_unsynced() {
                self.portals.clear();
                self.flow.is_mixed = false;
            }
            self.footprint.review(&self.client.pool.site.catalog);
        }
        if let Sequel::OwnSync = note.sequel {
            session.skipping = self.footprint.has_failed;
        }
        if let Preamble::Failed(status) = self.flow.preamble {
            // The backend is in a failed transaction of ours. It is closed, and the client carries on without it.
            session.transaction = if status == Status::Idle { Transaction::None } else { Transaction::Failed };
            (self.status, self.footprint, self.pin) = (Status::Idle, Default::default(), None);
            note.is_for_client.then(|| session.transaction.status().write(self.client.wire.output.tail()));
            return Ok(false);
        }
        if self.status != Status::Idle && self.client.pool.config.pool.mode == Mode::Statement {
            let error = PgError::fatal(code::NOT_SUPPORTED, "a transaction block cannot stay open in statement mode");
            return Err(Exit::Fatal(error.with_hint("Use autocommit, or set pool.mode to transaction.")));
        }
        if note.is_for_client && self.status == Status::Idle && self.ledger.is_empty() && self.has_more_to_tell() {
            self.flow.withholds_ready = true;
            return Ok(false);
        }
        let (session, out) = (&mut self.client.session, self.client.wire.output.tail());
        if note.is_for_client {
            // After DISCARD ALL the backend has yet to be given the startup settings again.
            let reported =
                if self.flow.needs_preamble { &session.startup.reported.clone() } else { &self.lease.backend.reported };
            session.report(reported, out);
        }
        Ok(note.is_for_client)
    }

    fn take_error(&mut self, body: &[u8], is_whole: bool) -> Result<bool, Exit> {
        let mut error = PgError::from_body(body);
        if error.is_fatal() && is_whole {
            return Err(Exit::Fatal(error));
        }
        if let Some(timed_out) = self
            .client
            .watchdog
            .as_ref()
            .and_then(|watchdog| watchdog.timed_out.clone())
            .filter(|_| error.is(code::CANCELLED))
        {
            error = timed_out;
        }
        self.footprint.has_failed = true;
        (self.flow.is_copying_in, self.flow.is_timed_out) = (false, false);
        self.consulted = None;
        let mut failed = self.ledger.fail();
        // PostgreSQL tells a statement's parameters before it finds that the statement no longer fits.
        if let Some((_, Note { is_for_client: false, sequel: Sequel::Slot(_) | Sequel::Failure(_), .. })) =
            failed.first()
            && let Some(known) = self.flow.describing.take().and_then(|statement| statement.description.get().cloned())
            && !error.is(code::IN_FAILED_TRANSACTION)
        {
            self.client.wire.output.push(known.parameters());
        }
        // The preamble has failed too if it was skipped.
        let preamble = failed.iter().position(|(_, note)| matches!(note.sequel, Sequel::Preamble { .. }));
        match failed.get_mut(preamble.unwrap_or(0)).map(|(_, note)| &mut note.sequel) {
            Some(Sequel::Preamble { .. }) if !error.is(code::CANCELLED) => {
                let error = error.with(b'W', "pgsluice could not restore this session's settings");
                return Err(Exit::Fatal(error.into_fatal()));
            }
            Some(Sequel::Preamble { .. }) => {
                self.flow.preamble = Preamble::Failed(self.status);
                self.spoiled = Some("it could not take on a client's settings");
            }
            Some(Sequel::Failure(ours)) => error = ours.clone(),
            Some(Sequel::InSlot(name, statement)) => {
                if error.is(code::NOT_SUPPORTED) {
                    statement.text.forget_verified();
                }
                error = error.renaming(name.bytes(), &statement.name);
            }
            // The server drops the unnamed statement before it parses another.
            Some(Sequel::Unnamed(_)) => (self.client.session.statements.unnamed, self.flow.long_unnamed) = (None, None),
            _ => {}
        }
        if let Some((_, Note { sequel: Sequel::Commands(progress), .. })) = self.ledger.front() {
            (error, progress.hiding) = (progress.locate(error), 0);
        }
        let needs_sync = failed.iter().any(|(_, note)| note.needs_sync);
        self.flow.client_is_unsynced |= self.ledger.is_skipping() && failed.iter().any(|(_, note)| note.is_for_client);
        failed.into_iter().rev().for_each(|(_, note)| self.undo(note.sequel));
        if needs_sync {
            self.client.session.statements.unnamed = None;
            self.sync(Note::client(Sequel::None));
        }
        if is_whole {
            error.write(self.client.wire.output.tail());
        }
        Ok(!is_whole)
    }

    /// Takes back what was assumed when a message was sent that has now failed or been skipped.
    fn undo(&mut self, sequel: Sequel) {
        let (statements, there) = (&mut self.client.session.statements, &mut self.lease.backend.statements);
        match sequel {
            Sequel::Registered(statement) => {
                statements.remove(&statement.name);
                // If the name was taken, it is by a statement that the pooler does not know, and must leave alone.
                there.borrowed.remove(&statement.name);
            }
            Sequel::Closed(closing) => {
                let Closing { name, removed, was_there } = *closing;
                removed.into_iter().for_each(|statement| statements.insert(statement));
                there.borrowed.extend(was_there.map(|statement| (name, statement)));
            }
            Sequel::Slot(slot) => {
                let (key, name, registered) = *slot;
                there.withdraw(&key, name);
                registered.into_iter().for_each(|statement| _ = statements.remove(&statement.name));
            }
            Sequel::Described(describing) => {
                describing.check.into_iter().for_each(|(key, name, _)| there.withdraw(&key, name))
            }
            Sequel::Unnamed(_) => there.unnamed = None,
            Sequel::SlotClosed(name) => there.to_close.push(name),
            Sequel::Borrowed(name) => _ = there.borrowed.insert(name, None),
            _ => {}
        }
    }
}
