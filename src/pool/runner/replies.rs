//! Sorts the replies to a batch by read, and makes each look as if its client had asked alone.

use std::io;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::{Ending, Runner};
use crate::pool::Answer;
use crate::protocol::backend::{self, Status};
use crate::protocol::frame::{self, Header, Message};
use crate::protocol::{Ask, Description, PgError, code};

/// A slow read can hide in the average of replies that come together. After this long, their shapes are timed apart.
const SUSPECT: Duration = Duration::from_millis(12);
const RUNS_APART: u32 = 4;
const RUNS_APART_AFTER_ERROR: u32 = 1000;

impl Runner {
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
            self.note_times();
        }
        Poll::Ready(Ok(()))
    }

    /// Returns how much of the input it has used.
    fn take_replies(&mut self, input: &[u8]) -> io::Result<usize> {
        let malformed = || io::Error::from(io::ErrorKind::InvalidData);
        let mut at = self.skipping;
        while let Some(Header { tag, size }) =
            Header::peek(input.get(at..).unwrap_or_default()).map_err(|_| malformed())?
        {
            let flight = self.flights.front_mut().ok_or_else(malformed)?;
            if size + self.reply.messages.len() > self.max_reply && tag != backend::READY {
                flight.shape.pace.misbehaved();
                flight.answer(Answer::TooLarge);
                self.reply.messages.clear();
            }
            if size <= self.max_reply {
                let Some(message) = input.get(at..at + size).map(Message) else { break };
                match (tag, flight.ends_with) {
                    (backend::READY, Ending::Ready) if Status::read(message.body()) == Ok(Status::Idle) => self.land(),
                    (backend::READY, _) => return Err(malformed()),
                    (backend::ERROR | backend::NOTICE, _) if flight.extended.is_none() && !flight.is_as_if_alone => {
                        self.take_apart(message)?;
                    }
                    (backend::ERROR, _) => self.take_error(message)?,
                    (_, ending) => {
                        self.take_message(message);
                        if (ending == Ending::Result && Ask::Execute.ends_with(tag))
                            || (ending == Ending::Description && Ask::Describe.ends_with(tag))
                        {
                            self.land();
                        }
                    }
                }
            } else if tag == backend::ERROR {
                self.skip_to_sync();
            } else if flight.ends_with == Ending::Description && Ask::Describe.ends_with(tag) {
                self.land();
            }
            at += size;
        }
        self.skipping = at.saturating_sub(input.len());
        Ok(at.min(input.len()))
    }

    fn note_times(&mut self) {
        if self.timed.is_empty() {
            return;
        }
        let now = Instant::now();
        let each = (now - std::mem::replace(&mut self.last_progress, now)) / self.timed.len() as u32;
        let is_suspect = each * self.timed.len() as u32 > SUSPECT + self.lease.meter.round_trip();
        for (shape, was_reused) in self.timed.drain(..) {
            if is_suspect {
                shape.pace.keep_apart(RUNS_APART);
            }
            if self.is_batch {
                shape.ran_for(each);
            }
            shape.pace.took(each.saturating_sub(self.lease.meter.round_trip()));
            was_reused.into_iter().for_each(|was_reused| shape.pace.unnamed_took(each, was_reused));
        }
    }

    #[inline]
    fn take_message(&mut self, message: Message) {
        let Some(flight) = self.flights.front_mut() else { return };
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
            backend::NOTICE => {
                // It may come from parsing or planning, and then every client that sends this text is owed it.
                flight.shape.pace.stop_reusing();
                if !flight.is_parsed {
                    self.disproved.extend(flight.proves.as_ref().map(|proof| proof.slot));
                } else if parses {
                    self.disproved.extend(flight.slot);
                }
                parses || flight.is_parsed
            }
            backend::PORTAL_SUSPENDED => {
                self.reply.is_partial = true;
                true
            }
            _ => true,
        };
        if is_shown && flight.recipient.is_some() {
            self.reply.messages.reserve(if self.reply.messages.is_empty() { 128 } else { 0 });
            self.reply.messages.extend_from_slice(message.0);
        }
    }

    fn take_error(&mut self, message: Message) -> io::Result<()> {
        let error = PgError::from_body(message.body());
        let Some(flight) = self.flights.front_mut().filter(|_| !error.is_fatal()) else {
            return Err(io::Error::other(error));
        };
        if std::mem::take(&mut self.seeks_culprit) {
            flight.shape.pace.stalled();
        }
        flight.shape.pace.keep_apart(RUNS_APART_AFTER_ERROR);
        // These speak of the statement and not of the read: it is stale or gone, or its name would show.
        let is_about_slot = [code::NOT_SUPPORTED, "26000", code::PROTOCOL_VIOLATION].iter().any(|code| error.is(code));
        // Under a plan made for its values, it might have failed at another point.
        let is_reused = flight.slot.is_some() && flight.extended.as_ref().is_some_and(|read| read.parses);
        if flight.slot.is_some() && is_about_slot {
            self.disproved.extend(flight.slot);
        }
        let is_renamed =
            flight.slot.is_some() || flight.extended.as_ref().is_some_and(|read| !read.statement.name.is_empty());
        if (is_renamed && is_about_slot) || (is_reused && !error.is(code::CANCELLED)) {
            flight.answer(Answer::Alone);
        } else if is_reused && self.reply.messages.is_empty() {
            frame::write_empty(&mut self.reply.messages, backend::PARSE_COMPLETE);
        }
        self.reply.is_error = true;
        self.reply.messages.extend_from_slice(message.0);
        self.skip_to_sync();
        Ok(())
    }

    /// An error or a notice in a joined query may be about any of its reads, and points into the joined text.
    fn take_apart(&mut self, message: Message) -> io::Result<()> {
        for flight in &mut self.flights {
            // After a stall, the error is our own cancel.
            if flight.recipient.is_some() {
                flight.shape.pace.stop_reusing();
            }
            flight.answer(Answer::Alone);
            if flight.ends_with == Ending::Ready {
                break;
            }
        }
        if message.tag() == backend::ERROR { self.take_error(message) } else { Ok(()) }
    }

    /// The first flight has failed, and the server runs none of those that share its Sync.
    fn skip_to_sync(&mut self) {
        while self.flights.front().is_some_and(|flight| flight.ends_with != Ending::Ready) {
            self.land();
            self.flights.front_mut().into_iter().for_each(|skipped| skipped.answer(Answer::Alone));
        }
    }

    /// Answers the first flight.
    #[inline]
    fn land(&mut self) {
        let Some(mut flight) = self.flights.pop_front() else { return };
        let mut reply = std::mem::take(&mut self.reply);
        if let Some(read) = &flight.extended {
            let text = &read.statement.text;
            if !self.description.is_empty() && !flight.is_describing {
                reply.description =
                    Some(text.verify(Description::new(&self.description), &self.settings, self.last_progress));
            }
            self.description.clear();
            let fits = |(meant, found): (&Description, &Description)| {
                if read.is_unnamed() { meant == found } else { meant.matches(found) }
            };
            if let Some(proof) = &flight.proves
                && !proof.holder.description.get().zip(reply.description.as_ref()).is_some_and(fits)
            {
                self.disproved.push(proof.slot);
            }
            let relied_on = [flight.slot, flight.proves.as_ref().map(|proof| proof.slot)];
            for slot in relied_on.into_iter().flatten().filter(|slot| self.disproved.contains(slot)) {
                let key = self.key(text);
                self.lease.backend.statements.withdraw(&key, slot);
            }
        }
        let is_sound = flight.slot.is_none_or(|slot| !self.disproved.contains(&slot));
        flight.answer(if is_sound { Answer::Reply(reply) } else { Answer::Alone });
        if flight.ends_with != Ending::Description {
            let was_reused = flight.extended.filter(|read| read.is_unnamed()).map(|_| flight.slot.is_some());
            self.timed.push((flight.shape, was_reused));
        }
    }
}
