//! Writes a batch.
//!
//! Most of what a point read costs the server is planning it, and the write and wake-up that follow its Sync. So extended
//! reads share a Sync, unnamed ones of one text share a server-side statement, and simple ones of one shape go in one
//! query.

use std::sync::Arc;
use std::time::Instant;

use super::{Ending, Flight, Proof, Runner};
use crate::backend::SlotName;
use crate::pool::reads::Pending;
use crate::pool::{Answer, ExtendedRead, Read};
use crate::protocol::frontend::{self, Bind, Execute, Parse, Target};
use crate::protocol::{Description, frame};
use crate::session::{Origin, Prepared};
use crate::sql::Effects;

/// A slot, with its holder if it must be parsed first.
type Place = (SlotName, Option<Arc<Prepared>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kin {
    /// Of one shape, to go in one query.
    Simple(usize),
    /// Of one text.
    Named(usize),
    Unnamed(usize),
}

/// Equal for reads that may go together. They lock the same tables, so together they wait for no more than alone.
fn kin(read: &Read) -> Option<Kin> {
    let text = |read: &ExtendedRead| Arc::as_ptr(&read.statement.text).addr();
    match &read.extended {
        _ if read.effects.contains(Effects::PARTITIONED) => None,
        None => {
            (is_plain(&read.bytes) && read.shape.pace.may_reuse()).then(|| Kin::Simple(Arc::as_ptr(&read.shape).addr()))
        }
        Some(read) if !read.parses => Some(Kin::Named(text(read))),
        Some(read) => read.is_unnamed().then(|| Kin::Unnamed(text(read))),
    }
}

/// Whether no setting or encoding could make the server see its quotes elsewhere, and run on into the next text.
fn is_plain(text: &[u8]) -> bool {
    text.is_ascii() && memchr::memchr2(b'\\', b'$', text).is_none()
}

/// What follows a read in its batch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Kin,
    /// A read of another text that may share its transaction. The locks that they add up to are held for no longer
    /// than it takes a batch to stall.
    Company,
    Stranger,
}

/// Moves each read up to the first of its kin.
fn gather(reads: &mut Vec<Pending>) -> Vec<(Pending, Next)> {
    let mut kins = Vec::new();
    let mut place = |read: &Read| {
        let kin = kin(read);
        let number = kins.iter().position(|known| kin.is_some() && *known == kin).unwrap_or_else(|| {
            kins.push(kin);
            kins.len() - 1
        });
        (number, matches!(kin, Some(Kin::Named(_) | Kin::Unnamed(_))) && read.shape.pace.may_have_company())
    };
    let mut placed: Vec<_> = reads.drain(..).map(|pending| (place(&pending.0), pending)).collect();
    placed.sort_by_key(|((number, _), _)| *number);
    let mut placed = placed.into_iter().peekable();
    let next = || {
        let ((number, is_sociable), pending) = placed.next()?;
        Some(match placed.peek().map(|next| next.0) {
            Some((next, _)) if next == number => (pending, Next::Kin),
            Some((_, true)) if is_sociable => (pending, Next::Company),
            _ => (pending, Next::Stranger),
        })
    };
    std::iter::from_fn(next).collect()
}

impl Runner {
    /// Puts reads in the output, to go in one write.
    pub fn send(&mut self, reads: &mut Vec<Pending>) {
        self.disproved.clear();
        self.sent_at = Instant::now();
        self.last_progress = self.sent_at;
        let migrated_at = self.lease.pool().site.catalog.changed_at();
        let is_unfit = |read: &Read| read.judged_at < migrated_at || (self.is_misnamed && read.reads_settings());
        reads.extract_if(.., |(read, _)| is_unfit(read)).for_each(|(_, recipient)| _ = recipient.send(Answer::Alone));
        // Here each statement takes a snapshot of its own, and a transaction of reads cannot fail at its end.
        let may_share_sync = self.lease.pool().reads_committed_by_default(&self.settings);
        let (mut reused, mut query) = (None, Vec::new());
        for ((read, recipient), next) in gather(reads) {
            let shares_sync = may_share_sync && next != Next::Stranger;
            let Read { shape, bytes, extended, effects, .. } = read;
            // A generic plan locks every partition. Only a batch is watched for stalls.
            let may_reuse = self.is_batch && !effects.intersects(Effects::PARTITIONED | Effects::FOLDS);
            let mut flight = Flight {
                recipient: Some(recipient),
                shape,
                extended,
                ends_with: if shares_sync { Ending::Result } else { Ending::Ready },
                is_as_if_alone: !shares_sync && self.is_between_transactions(),
                slot: None,
                proves: None,
                is_parsed: true,
                is_describing: false,
            };
            match &flight.extended {
                None if flight.is_as_if_alone => frontend::write_query(self.lease.backend.wire.output.tail(), &bytes),
                None => {
                    // The new line ends a comment.
                    query.extend([&*bytes, b"\n;"].into_iter().flatten());
                    if flight.ends_with == Ending::Ready {
                        frontend::write_query(self.lease.backend.wire.output.tail(), &std::mem::take(&mut query));
                    }
                }
                Some(read) => {
                    let place = self.place(read, may_reuse.then_some(&mut reused));
                    flight.is_as_if_alone &= !read.parses || reused.is_none();
                    self.write_extended(&mut flight, &bytes, place);
                }
            }
            self.flights.push_back(flight);
            reused.take_if(|_| next != Next::Kin);
        }
        self.lease.meter.start();
    }

    /// Where a read runs, unless it is parsed afresh. `reused` is what came of the proof for its kin, once it is sent.
    #[inline]
    fn place(&mut self, read: &ExtendedRead, reused: Option<&mut Option<Option<Place>>>) -> Option<Place> {
        let (statement, text) = (&read.statement, &read.statement.text);
        if !read.parses {
            return statement.description.get().is_some().then(|| self.slot_for(statement));
        }
        let reused = reused?;
        if !(read.is_unnamed() && text.runs_often(self.last_progress) && text.sql.shape.pace.may_reuse()) {
            return None;
        }
        let (slot, unparsed) = reused.get_or_insert_with(|| self.prove(read)).as_mut()?;
        Some((*slot, unparsed.take()))
    }

    fn slot_for(&mut self, statement: &Arc<Prepared>) -> Place {
        let (key, migrated_at) = (self.key(&statement.text), self.lease.pool().site.catalog.changed_at());
        let statements = &mut self.lease.backend.statements;
        match statements.find(&key, statement, migrated_at) {
            Some(slot) => (slot, None),
            None => (statements.insert(key, statement.clone(), statement), Some(statement.clone())),
        }
    }

    /// Has the text parsed afresh, but not planned: its description shows whether the types of its slot still hold.
    /// There is no slot until the first description has come.
    fn prove(&mut self, read: &ExtendedRead) -> Option<Place> {
        let (text, mut proves) = (&read.statement.text, None);
        let place = text.last_description(&self.settings).map(|description| {
            let (key, migrated_at) = (self.key(text), self.lease.pool().site.catalog.changed_at());
            self.lease.backend.statements.expire(&key, &description, self.last_progress, migrated_at);
            let holder = Prepared::new(b"", text.clone(), Origin::Shared);
            _ = holder.description.set(description);
            let place = self.slot_for(&holder);
            proves = Some(Proof { slot: place.0, holder });
            place
        });
        let out = self.out();
        Parse { name: b"", text: &text.text, types: &text.types }.write(out);
        Target::statement(b"").write(out, frontend::DESCRIBE);
        self.flights.push_back(Flight {
            recipient: None,
            shape: text.sql.shape.clone(),
            extended: Some(read.clone()),
            ends_with: Ending::Description,
            is_as_if_alone: false,
            slot: None,
            proves,
            is_parsed: false,
            is_describing: true,
        });
        place
    }

    #[inline]
    fn is_between_transactions(&self) -> bool {
        self.flights.back().is_none_or(|last| last.ends_with == Ending::Ready)
    }

    /// For the next flight. Evicted slots are closed at the start of a transaction, where no error can skip that.
    #[inline]
    fn out(&mut self) -> &mut Vec<u8> {
        let (may_close, backend) = (self.is_between_transactions(), &mut self.lease.backend);
        let out = backend.wire.output.tail();
        if may_close {
            for slot in backend.statements.to_close.drain(..) {
                Target::statement(slot.bytes()).write(out, frontend::CLOSE);
            }
        }
        out
    }

    #[inline]
    fn write_extended(&mut self, flight: &mut Flight, arguments: &[u8], place: Option<Place>) {
        let Some(read) = &flight.extended else { return };
        let (statement, out) = (&read.statement, self.out());
        let (slot, unparsed) = place.map_or((None, None), |(slot, unparsed)| (Some(slot), unparsed));
        let name = slot.as_ref().map_or(&b""[..], SlotName::bytes);
        flight.is_parsed = slot.is_some() && unparsed.is_none();
        if !flight.is_parsed {
            let resolved = unparsed.as_ref().and_then(|holder| holder.description.get()).map(Description::types);
            Parse { name, text: &statement.text.text, types: resolved.unwrap_or(&statement.text.types) }.write(out);
        }
        flight.is_describing =
            read.describes_statement || unparsed.is_some() || (slot.is_none() && !statement.name.is_empty());
        if flight.is_describing {
            Target::statement(name).write(out, frontend::DESCRIBE);
        }
        Bind { portal: b"", statement: name, arguments }.write(out);
        if read.describes_portal {
            Target::portal(b"").write(out, frontend::DESCRIBE);
        }
        Execute { portal: b"", max_rows: read.max_rows }.write(out);
        if flight.ends_with == Ending::Ready {
            frame::write_empty(out, frontend::SYNC);
        }
        flight.slot = slot;
        flight.proves = slot.zip(unparsed).map(|(slot, holder)| Proof { slot, holder });
    }
}
