//! Parse, Bind, Describe and Close: puts a client's statements on whichever backend it has.
//!
//! A client's Parse always reaches the server, and its description is recorded. A statement that is parsed again
//! elsewhere must still fit that description before it may run. A name that we do not know is passed on as it is, so
//! that the error is PostgreSQL's own.

use std::sync::Arc;

use super::Relay;
use super::forward::{Forwarded, OWN_PORTAL};
use super::note::{Closing, Describing, Note, Sequel};
use crate::backend::{SlotKey, SlotName};
use crate::client::{Exit, Incoming};
use crate::config::Mode;
use crate::pool::PinReason;
use crate::protocol::frame::Fields;
use crate::protocol::frontend::{self, Bind, NO_TYPES, Parse, Target};
use crate::protocol::{Ask, Description, PgError, code};
use crate::session::{Origin, Prepared};
use crate::sql::Effects;

/// Of those that need attention, which are searched one by one.
const MAX_PORTALS: usize = 1000;

/// Where on the backend a client's statement is.
enum Place {
    /// Under the client's own name.
    OwnName,
    Slot(SlotName),
    /// It is being parsed again, and must be checked first.
    Pending,
}

impl Relay<'_> {
    /// Whether what a name means depends on an earlier group that is still under way.
    #[inline]
    pub(super) fn is_in_doubt(&self, name: &[u8]) -> bool {
        let unnamed_changed = self.flow.unnamed_changed.as_ref().filter(|_| name.is_empty()).map(|change| change.0);
        let names_changed =
            self.flow.names_changed.filter(|_| !name.is_empty() || unnamed_changed != Some(self.flow.group));
        [unnamed_changed, names_changed].into_iter().flatten().any(|group| group != self.flow.group)
    }

    #[inline]
    fn statement(&self, name: &[u8]) -> Option<Arc<Prepared>> {
        match &self.flow.unnamed_changed {
            Some((_, unnamed)) if name.is_empty() => unnamed.clone(),
            _ => self.client.session.statements.get(name).cloned(),
        }
    }

    /// Notes that a message about to be sent replaces the unnamed statement. The session learns of it from the reply.
    #[inline]
    pub(super) fn set_unnamed(&mut self, statement: Option<Arc<Prepared>>) -> Sequel {
        self.flow.unnamed_changed = Some((self.flow.group, statement.clone()));
        self.flow.long_unnamed = None;
        self.lease.backend.statements.unnamed.clone_from(&statement);
        Sequel::Unnamed(statement)
    }

    pub(super) fn parse(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        let parse = Parse::read(message.body())?;
        let (pool, session) = (&self.client.pool, &self.client.session);
        let text = match self.opening.as_ref().and_then(|opening| opening.text.clone()) {
            Some(text) => text,
            None => pool.texts.intern(&parse, session.dialect(), &pool.site.shapes),
        };
        if (!parse.name.is_empty() && self.is_in_doubt(parse.name)) || !self.expose_executed(&text.sql) {
            return Ok(self.hold());
        }
        self.flow.text_owed += message.size;
        let statement = Prepared::new(parse.name, text, self.client.origin_of_parse());
        let statements = &self.client.session.statements;
        let sequel = if parse.name.is_empty() {
            self.set_unnamed(Some(statement))
        } else if statements.get(parse.name).is_some() {
            self.expose(parse.name, false);
            Sequel::None
        } else if statements.is_full() && !self.keeps_backend() && !self.client.pool.can_spare_pin() {
            let error = PgError::error(code::LIMIT_EXCEEDED, "this client's prepared statements take too much memory");
            self.fail_with(error.with_hint("Deallocate some of them."));
            return Ok(Forwarded::Held);
        } else if statements.is_full() {
            self.expose(parse.name, false);
            self.footprint.add_opaque();
            Sequel::None
        } else {
            self.flow.names_changed = Some(self.flow.group);
            if statement.origin == Origin::Shared && self.pin.as_ref().is_none_or(|pin| !pin.has_statements()) {
                self.client.session.statements.insert(statement.clone());
                let key = self.slot_key(&statement, self.is_parsing_unsure() || is_private(&statement));
                self.parse_into_slot(key, &statement, None, true);
                return Ok(Forwarded::Done);
            }
            self.expose(parse.name, false);
            let statement = Prepared::new(parse.name, statement.text.clone(), Origin::OwnName);
            self.client.session.statements.insert(statement.clone());
            self.lease.backend.statements.borrowed.insert(parse.name.into(), Some(statement.clone()));
            Sequel::Registered(statement)
        };
        self.out().extend_from_slice(message.bytes);
        self.ledger.push(Ask::Parse, Note::client(sequel));
        Ok(Forwarded::Done)
    }

    pub(super) fn bind(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        let bind = Bind::read(message.body())?;
        if self.is_in_doubt(bind.statement) {
            return Ok(self.hold());
        }
        let statement = self.statement(bind.statement);
        let mut place = Place::OwnName;
        if let Some(statement) = &statement {
            if let Some(error) = self.refusal_to_parse_again(statement) {
                self.fail_with(error);
                return Ok(Forwarded::Held);
            }
            if self.portals.len() >= MAX_PORTALS && needs_attention(statement) {
                self.fail_with(PgError::error(code::LIMIT_EXCEEDED, "too many open portals that act on the session"));
                return Ok(Forwarded::Held);
            }
            let (text, sql) = (&statement.text.text, &statement.text.sql);
            let rewritten = match self.rewrite(text, sql, Some(&bind)) {
                Ok(edits) => (!edits.is_empty() && statement.origin != Origin::Sql).then(|| edits.apply(text)),
                Err(not_yet) => return Ok(not_yet),
            };
            place = self.place(statement, rewritten.as_deref());
            if let Place::Pending = place {
                return Ok(self.hold());
            }
            self.add_to_footprint(text, sql, Some(&bind));
            self.flow.has_bound_commit = std::mem::take(&mut self.footprint.has_committed) && bind.portal.is_empty();
        } else {
            self.expose(bind.statement, false);
            if self.flow.long_unnamed.is_some() || self.pin.is_some() {
                self.footprint.add_unread();
            } else {
                self.footprint.add_opaque();
            }
            self.flow.long_unnamed = self.flow.long_unnamed.map(|is_bound| is_bound || bind.statement.is_empty());
        }
        self.flow.has_run = true;
        self.portals.retain(|portal| *portal.0 != *bind.portal);
        self.portals.extend(
            statement
                .clone()
                .filter(|statement| needs_attention(statement))
                .map(|statement| (bind.portal.into(), statement)),
        );
        let sequel = match (place, statement) {
            (Place::Slot(name), Some(statement)) => {
                // A long name may have been cut inside a character.
                let portal = Fields(message.body()).text()?;
                Bind { portal, statement: name.bytes(), ..bind }.write_start(self.out(), message.unread());
                Sequel::InSlot(name, statement)
            }
            _ => {
                self.out().extend_from_slice(message.bytes);
                Sequel::None
            }
        };
        self.ledger.push(Ask::Bind, Note::client(sequel));
        Ok(Forwarded::Done)
    }

    pub(super) fn describe(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        let target = Target::read(message.body())?;
        let mut sequel = Sequel::None;
        if target.kind == frontend::STATEMENT {
            if self.is_in_doubt(target.name) {
                return Ok(self.hold());
            }
            match self.statement(target.name) {
                None => self.expose(target.name, false),
                // PostgreSQL answers this from memory too, even in a failed transaction.
                Some(statement) if statement.description.get().is_some_and(Description::has_no_rows) => {
                    self.send_close(OWN_PORTAL, Sequel::Recited(statement));
                    return Ok(Forwarded::Done);
                }
                Some(statement) if !self.expose_executed(&statement.text.sql) => return Ok(self.hold()),
                Some(holder) => match self.place(&holder, None) {
                    Place::Pending => {
                        self.flow.describing = Some(holder);
                        return Ok(self.hold());
                    }
                    Place::OwnName => {
                        sequel = Sequel::Described(Box::new(Describing { holder, parameters: Vec::new(), check: None }))
                    }
                    Place::Slot(name) => {
                        Target::statement(name.bytes()).write(self.out(), frontend::DESCRIBE);
                        self.ledger.push(Ask::Describe, Note::client(Sequel::InSlot(name, holder)));
                        return Ok(Forwarded::Done);
                    }
                },
            }
        }
        self.out().extend_from_slice(message.bytes);
        self.ledger.push(Ask::Describe, Note::client(sequel));
        Ok(Forwarded::Done)
    }

    pub(super) fn close(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        let target = Target::read(message.body())?;
        let sequel = match target {
            Target { kind: frontend::STATEMENT, name: b"" } => self.set_unnamed(None),
            Target { kind: frontend::STATEMENT, name } if self.is_in_doubt(name) => return Ok(self.hold()),
            Target { kind: frontend::STATEMENT, name } => {
                let removed = self.client.session.statements.remove(name);
                let was_there = self.lease.backend.statements.borrowed.remove(name);
                self.guard_slots(name);
                if removed.is_none() && self.pin.is_some() {
                    self.footprint.verdict.effects |= Effects::HOLDINGS;
                }
                self.flow.names_changed = Some(self.flow.group);
                Sequel::Closed(Box::new(Closing { name: name.into(), removed, was_there }))
            }
            Target { name, .. } => {
                self.portals.retain(|portal| *portal.0 != *name);
                if self.pin.as_ref().is_some_and(|pin| pin.reason() == Some(PinReason::HeldCursor)) {
                    self.footprint.verdict.effects |= Effects::HOLDINGS;
                }
                Sequel::None
            }
        };
        self.out().extend_from_slice(message.bytes);
        self.ledger.push(Ask::Close, Note::client(sequel));
        Ok(Forwarded::Done)
    }

    /// A text that would now be read as another statement must not run.
    #[inline]
    pub(super) fn refusal_to_parse_again(&self, statement: &Prepared) -> Option<PgError> {
        let has_changed = statement.text.reads_differently(self.client.session.dialect());
        (has_changed && self.client.pool.config.pool.mode != Mode::Session).then(|| {
            let cause = "client_encoding or standard_conforming_strings has changed since the statement was prepared";
            PgError::error(code::NOT_SUPPORTED, cause).with_hint("Prepare it again.").asking_to_prepare_again()
        })
    }

    /// Whether a setting that affects parsing may differ from what the session records.
    fn is_parsing_unsure(&self) -> bool {
        self.footprint.has(Effects::PARSING | Effects::OPAQUE)
    }

    #[inline]
    fn slot_key(&self, statement: &Prepared, is_private: bool) -> SlotKey {
        let context = self.client.session.settings.parse_context().clone();
        SlotKey { text: statement.text.clone(), context, private: is_private.then_some(self.footprint.parse_epoch) }
    }

    /// Makes sure that the backend has a statement, or `rewritten` in its stead.
    #[inline]
    fn place(&mut self, statement: &Arc<Prepared>, rewritten: Option<&[u8]>) -> Place {
        let statements = &self.lease.backend.statements;
        if rewritten.is_none() {
            if statement.name.is_empty()
                && statements.unnamed.as_ref().is_some_and(|there| Arc::ptr_eq(there, statement))
            {
                return Place::OwnName;
            }
            if statement.origin != Origin::Shared && !statement.name.is_empty() {
                self.expose(&statement.name, true);
                return Place::OwnName;
            }
        }
        let must_be_private = rewritten.is_some() || is_private(statement) || self.footprint.has(Effects::PARSING);
        let mut key = self.slot_key(statement, must_be_private || self.is_parsing_unsure());
        if rewritten.is_some() {
            key.context = Some(rewritten.unwrap_or_default().into());
        }
        let migrated_at = self.client.pool.site.catalog.changed_at();
        let mut found = self.lease.backend.statements.find(&key, statement, migrated_at);
        if found.is_none() && key.private.is_some() && !must_be_private {
            let shared = self.slot_key(statement, false);
            found = self.lease.backend.statements.find(&shared, statement, migrated_at);
        }
        match found {
            Some(name) => Place::Slot(name),
            None if self.flow.names_changed.is_some_and(|group| group != self.flow.group) => Place::Pending,
            None => self.parse_into_slot(key, statement, rewritten, false),
        }
    }

    fn parse_into_slot(
        &mut self,
        key: SlotKey,
        statement: &Arc<Prepared>,
        rewritten: Option<&[u8]>,
        is_clients: bool,
    ) -> Place {
        // PostgreSQL lets a FETCH follow its cursor, and an EXECUTE be parsed before its statement exists.
        let may_change = |known: &Description| {
            starts_with(statement, b"fetch ") || (starts_with(statement, b"execute ") && known.has_no_rows())
        };
        let known = statement.description.get().filter(|known| !may_change(known));
        let holder = match known {
            Some(_) => Prepared::new(&statement.name, statement.text.clone(), Origin::Shared),
            None => statement.clone(),
        };
        let name = self.lease.backend.statements.insert(key.clone(), holder.clone(), statement);
        self.close_evicted();
        self.flow.names_changed = Some(self.flow.group);
        // As in PostgreSQL, the types of parameters stay what they first were.
        let types = known.map_or(&*statement.text.types, |description| description.types());
        Parse { name: name.bytes(), text: rewritten.unwrap_or(&statement.text.text), types }.write(self.out());
        Target::statement(name.bytes()).write(self.out(), frontend::DESCRIBE);
        let sequel = Sequel::Slot(Box::new((key.clone(), name, is_clients.then(|| statement.clone()))));
        self.ledger.push(Ask::Parse, Note { is_for_client: is_clients, ..Note::hidden(sequel) });
        let check = known.map(|_| (key, name, statement.clone()));
        self.ledger.push(
            Ask::Describe,
            Note::hidden(Sequel::Described(Box::new(Describing { holder, parameters: Vec::new(), check }))),
        );
        if known.is_some() { Place::Pending } else { Place::Slot(name) }
    }

    /// Makes a name mean on the backend what it means to the client. Unless `is_used`, it only has to exist.
    pub(super) fn expose(&mut self, name: &[u8], is_used: bool) {
        self.guard_slots(name);
        if name.is_empty() {
            if self.flow.long_unnamed.is_none() {
                self.lease.backend.statements.unnamed = None;
                self.send_close(name, Sequel::None);
            }
            return;
        }
        let wanted = self.client.session.statements.get(name).cloned();
        let borrowed = &mut self.lease.backend.statements.borrowed;
        match (&wanted, borrowed.get(name)) {
            (None, None) => return,
            (Some(wanted), Some(Some(there))) if Arc::ptr_eq(wanted, there) => return,
            (None, Some(_)) => _ = borrowed.remove(name),
            (Some(wanted), _) => _ = borrowed.insert(name.into(), is_used.then(|| wanted.clone())),
        }
        self.flow.names_changed = Some(self.flow.group);
        let sequel = || Sequel::Borrowed(name.into());
        self.send_close(name, sequel());
        let parse = match &wanted {
            None => return,
            Some(_) if !is_used => Parse { name, text: b"", types: NO_TYPES },
            Some(wanted) if wanted.origin == Origin::Sql => return self.send_own(&wanted.text.text, |_| sequel()),
            Some(wanted) => {
                let types = wanted.description.get().map_or(&*wanted.text.types, |description| description.types());
                Parse { name, text: &wanted.text.text, types }
            }
        };
        parse.write(self.out());
        self.ledger.push(Ask::Parse, Note::hidden(sequel()));
    }

    fn guard_slots(&mut self, name: &[u8]) {
        if name.starts_with(SlotName::prefix().as_bytes()) {
            self.spoiled = Some("a client named one of its statements");
        }
    }

    pub(super) fn send_close(&mut self, name: &[u8], sequel: Sequel) {
        Target::statement(name).write(self.out(), frontend::CLOSE);
        self.ledger.push(Ask::Close, Note::hidden(sequel));
    }

    fn close_evicted(&mut self) {
        while let Some(name) = self.lease.backend.statements.to_close.pop() {
            self.send_close(name.bytes(), Sequel::SlotClosed(name));
        }
    }

    /// Closes the statements that are no longer wanted: evicted ones, and the last client's own.
    #[inline]
    pub(super) fn tidy_statements(&mut self) {
        self.lease.backend.statements.tidy();
        self.close_evicted();
        if !self.lease.backend.statements.borrowed.is_empty() {
            self.flow.names_changed = Some(self.flow.group);
            for (name, _) in std::mem::take(&mut self.lease.backend.statements.borrowed) {
                self.send_close(&name, Sequel::Borrowed(name.clone()));
            }
        }
    }
}

/// An unnamed statement must not settle on a generic plan, and one with 'now' in it must not keep an old time.
/// The columns of a FETCH or an EXECUTE are those of something that is the client's own.
fn is_private(statement: &Prepared) -> bool {
    statement.name.is_empty()
        || statement.text.sql.effects.contains(Effects::PARSE_TIME_CLOCK)
        || starts_with(statement, b"fetch ")
        || starts_with(statement, b"execute ")
}

fn starts_with(statement: &Prepared, keyword: &[u8]) -> bool {
    statement.text.sql.shape.text.starts_with(keyword)
}

fn needs_attention(statement: &Prepared) -> bool {
    let sql = &statement.text.sql;
    statement.origin != Origin::Sql
        && (sql.details.is_some() || sql.effects.intersects(Effects::COPIES_IN | Effects::LISTENS))
}
