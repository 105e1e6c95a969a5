//! From the client to the backend.

use std::time::Duration;

use super::note::{Note, Sequel};
use super::{Pause, Preamble, Relay};
use crate::client::{Exit, HIGH_WATER, Incoming};
use crate::config::Mode;
use crate::net::Buffer;
use crate::protocol::backend::Status;
use crate::protocol::frame::{self, Fields};
use crate::protocol::frontend::{self, Bind, Execute, NO_ARGUMENTS, NO_TYPES, Parse, Target};
use crate::protocol::{Ask, PgError};
use crate::session::Transaction;
use crate::sql::Effects;

const MAX_OWED: usize = 4096;
/// The notes of Parses keep their texts.
const MAX_TEXT_OWED: usize = 4 << 20;
/// A pipeline gives way to waiting clients after this many transactions.
const GROUPS_PER_TURN: u32 = 256;
/// The portal for our own statements, which must not replace the client's unnamed one.
pub const OWN_PORTAL: &[u8] = b"pgsluice portal";
/// Not valid SQL, on purpose. It says why in the server's log.
const FAILING_STATEMENT: &str = "pgsluice fails this transaction on behalf of its client";

/// What became of the message at the start of the input.
pub enum Forwarded {
    /// It was sent, or dropped, as far as it has arrived.
    Done,
    /// It must be looked at again once nothing is owed.
    Held,
    Paused(Pause),
}

impl Relay<'_> {
    #[inline]
    pub(super) fn forward(&mut self) -> Result<Option<Pause>, Exit> {
        if self.client.wire.input.is_empty() {
            return Ok(None);
        }
        self.client.discard_input(0);
        if let Some(pause) = self.offer_handover()? {
            return Ok(Some(pause));
        }
        let mut input = std::mem::take(&mut self.client.wire.input);
        let pause = self.forward_from(&mut input);
        if self.footprint.has(Effects::SEQUENCES) && input.is_empty() && self.harvesting.is_none() {
            self.start_harvest();
        }
        self.client.wire.input = input;
        if !self.ledger.is_empty() && !self.flow.is_copying_in {
            self.lease.meter.start();
        }
        pause
    }

    fn forward_from(&mut self, input: &mut Buffer) -> Result<Option<Pause>, Exit> {
        while self.lease.backend.wire.output.len() < HIGH_WATER && !input.is_empty() {
            if self.flow.upstream > 0 {
                let len = self.flow.upstream.min(input.len());
                input.pass(len, &mut self.lease.backend.wire.output);
                self.flow.upstream -= len;
                continue;
            }
            let Some(message) = Incoming::peek(input)?.filter(|_| self.may_forward()) else { break };
            let (len, unread) = (message.bytes.len(), message.unread());
            if self.drops(message.tag) {
                self.client.discarding = unread;
            } else {
                match self.forward_message(message, len == input.len())? {
                    Forwarded::Done => self.flow.upstream = unread - self.client.discarding,
                    Forwarded::Held if self.ledger.is_empty() && self.cancelling.is_none() => continue,
                    Forwarded::Held => break,
                    Forwarded::Paused(pause) => return Ok(Some(pause)),
                }
            }
            input.consume(len);
        }
        Ok(None)
    }

    #[inline]
    fn may_forward(&mut self) -> bool {
        if self.flow.is_copying_in {
            return true;
        }
        if self.flow.is_held
            || self.harvesting.is_some()
            || self.cancelling.is_some()
            || matches!(self.flow.preamble, Preamble::Failed(_))
        {
            return false;
        }
        let starts_group = self.flow.has_worked && !self.ledger.is_unsynced();
        let statements = &mut self.lease.backend.statements;
        if self.ledger.is_empty() && statements.is_far_over() {
            statements.evict_oldest();
        }
        let is_full = self.ledger.len() >= MAX_OWED || self.flow.text_owed > MAX_TEXT_OWED || statements.is_far_over();
        if is_full || (starts_group && self.must_rest_first()) {
            self.hold();
            return false;
        }
        true
    }

    /// Whether a pipelined request must wait for the outcome of those before it.
    fn must_rest_first(&self) -> bool {
        if self.ledger.is_empty() {
            return self.status == Status::Idle;
        }
        let pool = &self.client.pool;
        let may_be_new_transaction =
            self.status == Status::Idle && !self.footprint.has(Effects::BEGINS) && !self.keeps_backend();
        let is_turn_over = || self.flow.group.is_multiple_of(GROUPS_PER_TURN) && pool.has_waiters();
        self.flow.preamble == Preamble::Sent
            || self.concerns_channels()
            || pool.config.pool.mode == Mode::Statement
            || (may_be_new_transaction && (pool.is_rate_limited() || is_turn_over()))
    }

    /// Whether the server would ignore this message.
    #[inline]
    fn drops(&self, tag: u8) -> bool {
        match tag {
            frontend::TERMINATE => false,
            frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL => !self.flow.is_copying_in,
            // They get no reply during a COPY, unless it has failed meanwhile. Dropping them leaves no doubt.
            frontend::SYNC | frontend::FLUSH if self.flow.is_copying_in => true,
            frontend::SYNC => false,
            frontend::QUERY | frontend::FUNCTION_CALL if !self.flow.client_is_unsynced => self.client.session.skipping,
            _ => self.ledger.is_skipping() || self.client.session.skipping,
        }
    }

    fn forward_message(&mut self, message: Incoming, is_last: bool) -> Result<Forwarded, Exit> {
        match message.tag {
            frontend::TERMINATE if self.ledger.is_empty() || self.flow.is_copying_in => return Err(Exit::Terminated),
            frontend::TERMINATE => return Ok(self.hold()),
            frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL => {
                self.flow.is_copying_in = message.tag == frontend::COPY_DATA;
                // A Sync must follow an extended COPY, and the server says nothing until it gets one or a Flush.
                self.out().extend_from_slice(message.bytes);
                if !self.flow.is_copying_in {
                    self.hold();
                }
                return Ok(Forwarded::Done);
            }
            frontend::FLUSH => {
                self.flush(is_last);
                return Ok(Forwarded::Done);
            }
            _ => {}
        }
        if self.flow.needs_preamble {
            self.send_preamble();
        }
        let is_simple = matches!(message.tag, frontend::QUERY | frontend::FUNCTION_CALL);
        let forwarded = match message.tag {
            // A statement of ours failed in place of this one, and only a Sync ends that.
            _ if message.tag == frontend::SYNC || (is_simple && self.ledger.is_skipping()) => {
                self.client.discarding = message.unread();
                self.client.session.skipping = false;
                self.sync(Note::client(Sequel::None));
                Forwarded::Done
            }
            frontend::QUERY | frontend::PARSE if message.is_too_long_to_read() => self.forward_unread(message)?,
            frontend::QUERY => self.query(message)?,
            frontend::PARSE => self.parse(message)?,
            frontend::BIND => self.bind(message)?,
            frontend::DESCRIBE => self.describe(message)?,
            frontend::EXECUTE => self.execute(message)?,
            frontend::CLOSE => self.close(message)?,
            _ => self.function_call(message)?,
        };
        if !is_simple && message.tag != frontend::SYNC {
            self.flow.client_is_unsynced = true;
        }
        if let Forwarded::Done = forwarded {
            (self.opening, self.consulted, self.flow.has_worked) = (None, None, true);
        }
        Ok(forwarded)
    }

    /// A client that has only prepared a statement may now be silent for long, so its Flush becomes our Sync.
    fn flush(&mut self, is_last: bool) {
        if !self.ledger.is_unsynced() {
            return;
        }
        if is_last && !self.flow.has_run && self.flow.group == 0 && self.status == Status::Idle && !self.keeps_backend()
        {
            self.sync(Note::hidden(Sequel::OwnSync));
            self.hold();
        } else {
            frame::write_empty(self.out(), frontend::FLUSH);
        }
    }

    fn function_call(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        const FIRST_USER_OID: i32 = 16_384;
        const LARGE_OBJECT_FUNCTIONS: &[i32] = &[715, 952, 953, 954, 955, 956, 957, 958, 964, 1004, 3170, 3171, 3172];
        let function = Fields(message.body()).int().unwrap_or(FIRST_USER_OID);
        if !LARGE_OBJECT_FUNCTIONS.contains(&function) {
            self.footprint.add_opaque();
        }
        self.out().extend_from_slice(message.bytes);
        self.end_group_with_query(Sequel::None);
        Ok(Forwarded::Done)
    }

    /// Streams a statement that is too long to analyse.
    fn forward_unread(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        if !self.ledger.is_empty() {
            return Ok(self.hold());
        }
        if self.ledger.is_unsynced() && !self.flow.client_is_unsynced {
            // Only our preamble has run, and it is whole.
            self.sync(Note::hidden(Sequel::None));
            return Ok(self.hold());
        }
        if message.tag == frontend::QUERY {
            self.footprint.add_unread();
            self.out().extend_from_slice(message.bytes);
            self.set_unnamed(None);
            self.end_group_with_query(Sequel::Unread);
            self.flow.is_held = true;
            return Ok(Forwarded::Done);
        }
        let name = Fields(message.body()).text()?;
        // A named one must be found afterwards, but the question would drop an unnamed one.
        if !name.is_empty() {
            self.footprint.add_opaque();
        }
        self.expose(name, false);
        self.out().extend_from_slice(message.bytes);
        let sequel = if name.is_empty() { self.set_unnamed(None) } else { Sequel::None };
        self.flow.long_unnamed = name.is_empty().then_some(false).or(self.flow.long_unnamed);
        self.ledger.push(Ask::Parse, Note::client(sequel));
        Ok(Forwarded::Done)
    }

    #[inline]
    pub(super) fn out(&mut self) -> &mut Vec<u8> {
        self.lease.backend.wire.output.tail()
    }

    /// Forwards nothing more until every reply is in.
    pub(super) fn hold(&mut self) -> Forwarded {
        if !self.ledger.is_empty() {
            self.flow.is_held = true;
            if self.ledger.is_unsynced() {
                frame::write_empty(self.out(), frontend::FLUSH);
            }
        }
        Forwarded::Held
    }

    #[inline]
    pub(super) fn sync(&mut self, note: Note) {
        // In PostgreSQL 18 a Sync right after such a query reports a commit, makes none, and fails the next message.
        if std::mem::take(&mut self.flow.is_mixed) && !self.ledger.is_skipping() {
            Parse { name: OWN_PORTAL, text: b"", types: NO_TYPES }.write(self.out());
            self.ledger.push(Ask::Parse, Note::hidden(Sequel::None));
            self.send_close(OWN_PORTAL, Sequel::None);
        }
        frame::write_empty(self.out(), frontend::SYNC);
        self.ledger.push(Ask::Sync, note);
        self.end_group();
    }

    /// Enters a Query or a FunctionCall that has been written.
    #[inline]
    pub(super) fn end_group_with_query(&mut self, sequel: Sequel) {
        // If one of our messages fails, the server skips to a Sync that this client will never send.
        let needs_sync = self.ledger.is_unsynced() && !self.flow.client_is_unsynced;
        self.ledger.push(Ask::Query, Note { needs_sync, ..Note::client(sequel) });
        self.flow.is_held |= needs_sync;
        self.flow.is_mixed |= self.flow.client_is_unsynced;
        self.flow.has_run = true;
        self.end_group();
    }

    #[inline]
    fn end_group(&mut self) {
        self.flow.group = self.flow.group.wrapping_add(1);
        (self.flow.client_is_unsynced, self.flow.has_run_own) = (false, false);
    }

    /// Sends a statement of our own inside the client's group, so that if it fails, the client's request is skipped.
    pub(super) fn send_own(&mut self, sql: &[u8], mut sequel: impl FnMut(Ask) -> Sequel) {
        let portal = if self.flow.has_run { OWN_PORTAL } else { b"" };
        self.lease.backend.statements.unnamed = None;
        (self.flow.long_unnamed, self.flow.has_run_own) = (None, true);
        let out = self.out();
        Parse { name: b"", text: sql, types: NO_TYPES }.write(out);
        Bind { portal, statement: b"", arguments: NO_ARGUMENTS }.write(out);
        Execute { portal, max_rows: 0 }.write(out);
        Target::portal(portal).write(out, frontend::CLOSE);
        for ask in [Ask::Parse, Ask::Bind, Ask::Execute, Ask::Close] {
            self.ledger.push(ask, Note::hidden(sequel(ask)));
        }
    }

    /// Fails the client's request on the server, so that its transaction fails too, and gives the client `error`.
    pub(super) fn fail_with(&mut self, error: PgError) {
        Parse { name: OWN_PORTAL, text: FAILING_STATEMENT.as_bytes(), types: NO_TYPES }.write(self.out());
        self.ledger.push(Ask::Parse, Note::hidden(Sequel::Failure(error)));
        self.hold();
    }

    /// Readies the backend for the client, in the same write as its request and with no Sync between them.
    #[inline]
    fn send_preamble(&mut self) {
        self.flow.needs_preamble = false;
        self.tidy_statements();
        let settings = &self.client.session.settings;
        let mut script = Vec::new();
        if self.lease.backend.applied.as_ref() != Some(settings) {
            script = settings.replay(self.lease.backend.applied.replace(settings.clone()).as_ref());
            // Its own transaction, or the client's rollback would undo it.
            script.insert(0, "BEGIN".into());
            script.push("COMMIT".into());
        }
        let begin = match std::mem::take(&mut self.client.session.transaction) {
            Transaction::Deferred(begin) => Some(begin),
            _ => None,
        };
        let statements = script.len() + usize::from(begin.is_some());
        if let Some(predecessor) = self.lease.left_open.take() {
            self.predecessor = Some(predecessor);
            self.send_inherited_rollback(statements == 0);
        }
        for (index, sql) in
            script.iter().map(String::as_bytes).chain(begin.iter().map(|begin| &*begin.text)).enumerate()
        {
            self.flow.preamble = Preamble::Sent;
            self.send_own(sql, |ask| Sequel::Preamble { is_last: index + 1 == statements && ask == Ask::Close });
        }
        self.flow.has_run_own = false;
        if begin.is_some() {
            self.status = Status::InTransaction;
        }
    }

    #[inline]
    pub(super) fn needs_round_trip_first(&self) -> bool {
        matches!(self.client.session.transaction, Transaction::Failed) || self.has_impatient_stranger()
    }

    /// Whether the backend's last client left a `statement_timeout` so short that it could cancel our preamble.
    fn has_impatient_stranger(&self) -> bool {
        let Some(applied) = &self.lease.backend.applied else { return true };
        let is_short = |timeout| timeout < Duration::from_millis(200);
        *applied != self.client.session.settings && applied.statement_timeout().is_some_and(is_short)
    }

    /// What cannot ride in the same write as the client's request.
    pub(super) async fn round_trip_first(&mut self) -> Result<(), Exit> {
        self.lease.end_what_was_left_open().await?;
        let mut script = Vec::new();
        if self.has_impatient_stranger() || self.lease.backend.applied.as_ref() != Some(&self.client.session.settings) {
            script = self.client.session.settings.replay(self.lease.backend.applied.as_ref());
            script.insert(0, "SET statement_timeout = 0".into());
            let timeout = self.client.session.settings.get("statement_timeout");
            script.push(crate::session::assignment("statement_timeout", timeout, false));
        }
        if !script.is_empty() {
            self.lease.backend.insist(&script.join("; ")).await?.succeeded()?;
        }
        self.lease.backend.applied = Some(self.client.session.settings.clone());
        if let Transaction::Failed = self.client.session.transaction {
            self.lease.backend.insist("BEGIN").await?.succeeded()?;
            self.lease.backend.run(FAILING_STATEMENT).await?;
            (self.client.session.transaction, self.status) = (Transaction::None, Status::Failed);
        }
        Ok(())
    }
}
