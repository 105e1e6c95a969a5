//! Asks for the values that a transaction drew from sequences in the same write as the request that ends it.
//!
//! This spares the commonest write, an insert with a serial column, a second round trip. The question has a Sync of its
//! own and is not in the ledger. If it fails, it has changed nothing, and `settle` asks again.

use super::{Preamble, Relay};
use crate::backend::{Failure, SlotKey, SlotName};
use crate::config::Mode;
use crate::protocol::backend::Status;
use crate::protocol::frontend::{self, Bind, Execute, NO_ARGUMENTS, NO_TYPES, Parse};
use crate::protocol::{Description, frame};
use crate::session::{Origin, Prepared, Sequences};
use crate::sql::Effects;

/// A migration may be waiting to lock the sequence, and the client must not wait behind it. Its values are then lost.
pub const LOCK_TIMEOUT: &str = "100ms";

/// The slots that the question runs in.
pub type Harvesting = [(SlotKey, SlotName); 2];

impl Relay<'_> {
    /// For when a whole request has been forwarded, and nothing follows it.
    pub(super) fn start_harvest(&mut self) {
        const PLAIN: Effects = Effects::SEQUENCES.union(Effects::IMPURE).union(Effects::MUST_FINISH);
        let (footprint, flow) = (&self.footprint, &self.flow);
        // Inside the client's transaction, a failure of ours would be the client's.
        let ends_idle = footprint.has_committed || (self.status == Status::Idle && !footprint.has(Effects::BEGINS));
        let is_plain =
            !footprint.may_have((PLAIN | Effects::HARMLESS | Effects::BEGINS).complement()) && footprint.draws_surely();
        let is_sent = !self.ledger.is_empty() && !self.ledger.is_unsynced() && flow.upstream == 0;
        let is_simple = !flow.is_held && !flow.is_mixed && flow.preamble == Preamble::Done;
        let is_handed_on = self.pin.is_none() && self.client.pool.config.pool.mode != Mode::Session;
        if ends_idle
            && is_plain
            && is_sent
            && is_handed_on
            && is_simple
            && let Some(question) = Sequences::quick_query(&footprint.verdict)
        {
            let limit = format!("pg_catalog.set_config('lock_timeout', '{LOCK_TIMEOUT}', true)");
            let question = format!("{question} WHERE {limit} IS NOT NULL");
            self.harvesting = Some(Box::new([&question, "DISCARD SEQUENCES"].map(|sql| self.run_in_slot(sql))));
            frame::write_empty(self.out(), frontend::SYNC);
        }
    }

    fn run_in_slot(&mut self, sql: &str) -> (SlotKey, SlotName) {
        let (pool, parse) = (&self.client.pool, Parse { name: b"", text: sql.as_bytes(), types: NO_TYPES });
        let text = pool.texts.intern(&parse, self.client.session.dialect(), &pool.site.shapes);
        let holder = Prepared::new(b"", text.clone(), Origin::Shared);
        _ = holder.description.set(Description::of_command());
        let (key, backend) =
            (SlotKey { text, context: Some((*b"own").into()), private: None }, &mut self.lease.backend);
        let out = backend.wire.output.tail();
        let slot = backend.statements.find(&key, &holder, pool.site.catalog.changed_at()).unwrap_or_else(|| {
            let slot = backend.statements.insert(key.clone(), holder.clone(), &holder);
            Parse { name: slot.bytes(), ..parse }.write(out);
            slot
        });
        Bind { portal: b"", statement: slot.bytes(), arguments: NO_ARGUMENTS }.write(out);
        Execute { portal: b"", max_rows: 0 }.write(out);
        (key, slot)
    }

    /// For when nothing else is owed.
    pub(super) async fn finish_harvest(&mut self) -> Result<(), Failure> {
        let Some(slots) = self.harvesting.take() else { return Ok(()) };
        let outcome = self.lease.backend.collect().await.inspect_err(|_| self.is_broken = true)?;
        self.client.session.sequences.record(outcome.rows.iter().flatten().map(String::as_str));
        match outcome.error {
            None => self.footprint.verdict.effects -= Effects::SEQUENCES,
            Some(_) => slots.iter().for_each(|(key, slot)| self.lease.backend.statements.withdraw(key, *slot)),
        }
        Ok(())
    }
}
