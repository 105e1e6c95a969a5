//! Query and Execute: the statements that need more than passing on.
//!
//! Some name prepared statements, which must be there. Some need statements of ours right after them: RESET returns a
//! setting to the server's default, not to the client's startup value. Some ask for what only the pooler knows.

use std::collections::VecDeque;
use std::sync::Arc;

use super::forward::Forwarded;
use super::note::{Note, Sequel};
use super::{Pause, Relay};
use crate::backend::SlotName;
use crate::cache::Bypass;
use crate::client::incoming::MAX_STATEMENT;
use crate::client::local::MAX_CHANNELS;
use crate::client::pids::SignalCall;
use crate::client::{Exit, Incoming};
use crate::config::Mode;
use crate::pool::PinReason;
use crate::protocol::backend::Status;
use crate::protocol::frontend::{self, Bind, Execute, NO_TYPES, Parse};
use crate::protocol::{Ask, PgError, code};
use crate::session::{Origin, Prepared, Settings};
use crate::sql::{Action, Command, Edits, Effects, Lone, Shifts, Sql, Usage, Verdict};

/// Follows a query's CommandCompletes, to act on each command once it has succeeded.
#[derive(Default)]
pub struct Progress {
    completed: usize,
    /// How many statements of ours come next.
    pub hiding: usize,
    /// For each command: its place, what follows from it, and how many statements of ours come after it.
    steps: VecDeque<(usize, Step, usize)>,
    /// The CommandComplete that waits for those. The last of a query must not come if its commit fails.
    withheld: Vec<u8>,
    shifts: Shifts,
}

impl Progress {
    /// Makes an error or a notice point into the text that the client sent.
    pub fn locate(&self, error: PgError) -> PgError {
        match error.field(b'P').and_then(|position| str::from_utf8(position).ok()?.parse().ok()) {
            Some(position) => error.with(b'P', self.shifts.original(position)),
            None => error,
        }
    }
}

enum Step {
    Prepared(Arc<Prepared>),
    Act(Action),
}

/// The answers that a statement waited for.
pub struct Consulted {
    /// What the statement itself may do.
    own: Verdict,
    /// The function whose call the pooler has carried out.
    signalled: Option<&'static str>,
}

impl Relay<'_> {
    #[inline]
    pub(super) fn query(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        let text = frontend::query_text(message.body())?;
        debug_assert!(text != b"SELECT 'pgsluice: panic'", "a debug build panics on request, to test what follows");
        let sql = match self.opening.take() {
            Some(opening) => opening.sql,
            None => self.client.pool.site.shapes.analyse(text, self.client.session.dialect()),
        };
        // Once the client's extended messages have succeeded, a failure of ours is this query's, and owes its Ready.
        if self.flow.client_is_unsynced && sql.details.is_some() {
            if !self.ledger.is_empty() {
                return Ok(self.hold());
            }
            (self.flow.client_is_unsynced, self.flow.is_mixed) = (false, true);
        }
        let mut edits = match self.rewrite(text, &sql, None) {
            Ok(edits) => edits,
            Err(not_yet) => return Ok(not_yet),
        };
        // From PostgreSQL 18 a simple query does not commit an implicit transaction that an Execute opened.
        if self.flow.has_run_own && !self.flow.client_is_unsynced && !self.flow.is_mixed && self.status == Status::Idle
        {
            if !self.ledger.is_empty() {
                return Ok(self.hold());
            }
            self.sync(Note::hidden(Sequel::None));
        }
        let is_idle = self.status == Status::Idle && !self.footprint.has(Effects::BEGINS);
        let Some(mut progress) = self.ready_commands(text, &sql, |command, mut follow_ups| {
            match command.action {
                // Alone, a SET LOCAL does nothing but warn, and with a statement after it, it would not.
                Action::Reset { is_local: true, .. } if is_idle && command.is_last && command.index == 0 => return 0,
                // These outlive a commit that fails, which the server would report in place of their success.
                Action::Prepare(_) | Action::Deallocate(_) | Action::DiscardSequences
                    if command.is_last && command.index > 0 =>
                {
                    follow_ups.push("SHOW server_version".into())
                }
                _ => {}
            }
            follow_ups.iter().for_each(|sql| edits.replace(command.span.end..command.span.end, format!("; {sql}")));
            follow_ups.len()
        }) else {
            return Ok(self.hold());
        };
        self.add_to_footprint(text, &sql, None);
        if edits.is_empty() {
            self.out().extend_from_slice(message.bytes);
        } else {
            progress.get_or_insert_default().shifts = edits.shifts(text, self.client.session.dialect().is_utf8());
            frontend::write_query(self.out(), &edits.apply(text));
        }
        self.set_unnamed(None);
        self.flow.is_held |=
            progress.is_some() || sql.effects.intersects(Effects::COPIES_IN | Effects::LISTENS | Effects::PARSING);
        self.end_group_with_query(progress.map_or(Sequel::Query, Sequel::Commands));
        Ok(Forwarded::Done)
    }

    #[inline]
    pub(super) fn execute(&mut self, message: Incoming) -> Result<Forwarded, Exit> {
        let portal = Execute::read(message.body())?.portal;
        let statement = self.portals.iter().find(|known| *known.0 == *portal).map(|known| known.1.clone());
        let (mut progress, mut after) = (None, Vec::new());
        if let Some(statement) = &statement {
            let ready = self.ready_commands(&statement.text.text, &statement.text.sql, |_, follow_ups| {
                after = follow_ups;
                0
            });
            let Some(ready) = ready else { return Ok(self.hold()) };
            progress = ready;
        }
        // An EXECUTE may stand for a COPY.
        let may_copy_or_listen = |sql: &Sql| {
            sql.effects.intersects(Effects::COPIES_IN | Effects::LISTENS)
                || sql.details.as_ref().is_some_and(|details| !details.executes.is_empty())
        };
        let must_hold = progress.is_some() || statement.is_some_and(|known| may_copy_or_listen(&known.text.sql));
        self.flow.has_run = true;
        self.footprint.has_committed = std::mem::take(&mut self.flow.has_bound_commit) && portal.is_empty();
        self.out().extend_from_slice(message.bytes);
        self.ledger.push(Ask::Execute, Note::client(progress.map_or(Sequel::None, Sequel::Commands)));
        after.iter().for_each(|sql| self.send_own(sql.as_bytes(), |_| Sequel::None));
        if must_hold {
            self.hold();
        }
        Ok(Forwarded::Done)
    }

    #[inline]
    pub(super) fn add_to_footprint(&mut self, text: &[u8], sql: &Sql, bind: Option<&Bind>) {
        let (pool, session) = (&self.client.pool, &self.client.session);
        if let Some(details) = &sql.details {
            let is_only_sets =
                !details.lone.is_empty() && details.lone.iter().all(|lone| matches!(lone, Lone::Set { .. }));
            if is_only_sets && self.footprint.statements == 0 && self.status == Status::Idle {
                self.footprint.sets = Some((text.into(), sql.clone()));
            }
            for name in &details.executes {
                match session.statements.get(name) {
                    Some(statement) => self.footprint.add(&statement.text.sql, None, pool),
                    None => self.footprint.add_opaque(),
                }
            }
        }
        // The server has not yet said what it now makes of backslashes, or of bytes outside ASCII.
        let is_unreported =
            self.footprint.has(Effects::PARSING) && (!self.ledger.is_empty() || self.ledger.is_unsynced());
        if is_unreported && (text.contains(&b'\\') || !text.is_ascii()) {
            self.footprint.add_opaque();
        }
        self.footprint.add(sql, bind, pool);
        if !std::mem::take(&mut self.flow.has_tried_cache) {
            let reason = match self.pin {
                Some(_) => Bypass::Pinned,
                None if self.status != Status::Idle || self.footprint.has(Effects::BEGINS) => Bypass::InATransaction,
                None => Bypass::RequestNotPlain,
            };
            self.client.pass_over_cache(sql, reason);
        }
        self.flow.must_finish |= sql.effects.contains(Effects::MUST_FINISH);
    }

    /// Puts on the backend the statements that `sql` runs with EXECUTE. False if that must wait.
    #[inline]
    pub(super) fn expose_executed(&mut self, sql: &Sql) -> bool {
        let names = sql.details.iter().flat_map(|details| &details.executes);
        if names.clone().any(|name| self.is_in_doubt(name)) {
            return false;
        }
        names.for_each(|name| self.expose(name, true));
        true
    }

    /// Readies the backend for a statement's commands, or returns `None` if that must wait. `follow` is given the
    /// statements that must come right after a command, and says how many of them it has put into the same query.
    #[inline]
    fn ready_commands(
        &mut self,
        text: &[u8],
        sql: &Sql,
        mut follow: impl FnMut(&Command, Vec<String>) -> usize,
    ) -> Option<Option<Box<Progress>>> {
        let Some(details) = &sql.details else { return Some(None) };
        let has_commands = !details.commands.is_empty();
        if (has_commands && self.is_in_doubt(b"any")) || !self.expose_executed(sql) {
            return None;
        }
        let mut progress = Progress::default();
        for command in &details.commands {
            let mut follow_ups = Vec::new();
            let mut step = Step::Act(command.action.clone());
            match &command.action {
                Action::Reset { name, is_local } => {
                    follow_ups = self.client.session.startup.settings.restoring(name.as_deref(), *is_local)
                }
                Action::Unlisten(channel) if !self.client.session.channels.is_empty() => {
                    follow_ups.push(format!("LISTEN {}{}", SlotName::prefix(), self.footprint.unlistens.len()));
                    self.footprint.unlistens.push(channel.clone());
                    self.footprint.verdict.effects |= Effects::LISTENS;
                }
                Action::Unlisten(_) if self.pin.is_some() => self.footprint.verdict.effects |= Effects::HOLDINGS,
                Action::Prepare(name) | Action::Deallocate(Some(name)) => {
                    self.expose(name, details.executes.contains(name));
                    if let Action::Prepare(_) = command.action {
                        let (pool, parse) =
                            (&self.client.pool, Parse { name, text: &text[command.span.clone()], types: NO_TYPES });
                        let text = pool.texts.intern(&parse, self.client.session.dialect(), &pool.site.shapes);
                        step = Step::Prepared(Prepared::new(name, text, Origin::Sql));
                    }
                }
                _ => {}
            }
            progress.steps.push_back((command.index, step, follow(command, follow_ups)));
        }
        Some(has_commands.then(|| Box::new(progress)))
    }

    /// Takes a CommandComplete of a statement that has commands. Returns whether it goes to the client now.
    pub(super) fn command_completed(&mut self, progress: &mut Progress, message: &[u8]) -> bool {
        if progress.hiding > 0 {
            progress.hiding -= 1;
            if progress.hiding == 0 {
                self.client.wire.output.push(&progress.withheld);
            }
            return false;
        }
        progress.completed += 1;
        if progress.steps.front().is_none_or(|step| step.0 + 1 != progress.completed) {
            return true;
        }
        let Some((_, step, hiding)) = progress.steps.pop_front() else { return true };
        (progress.hiding, progress.withheld) = (hiding, message.into());
        let (session, backend) = (&mut self.client.session, &mut self.lease.backend);
        match step {
            Step::Prepared(_) if session.statements.is_full() => self.footprint.add_opaque(),
            Step::Prepared(statement) => {
                backend.statements.borrowed.insert(statement.name.clone(), Some(statement.clone()));
                session.statements.insert(statement);
            }
            Step::Act(Action::Deallocate(name)) => {
                if let Some(name) = name {
                    backend.statements.borrowed.remove(&name[..]);
                    session.statements.remove(&name);
                } else {
                    backend.statements.clear();
                    session.statements.clear_named();
                }
                if self.pin.is_some() {
                    self.footprint.verdict.effects |= Effects::HOLDINGS;
                }
            }
            Step::Act(Action::DiscardSequences) => session.sequences = Default::default(),
            Step::Act(Action::DiscardAll) => self.discarded_all(),
            Step::Act(_) => {}
        }
        hiding == 0
    }

    /// DISCARD ALL commits at once, and leaves the backend as new, but for what no reset clears.
    fn discarded_all(&mut self) {
        self.client.discard_all();
        self.lease.backend.statements.clear();
        self.lease.backend.applied = Some(Settings::default());
        self.flow.needs_preamble = true;
        let taints = self.footprint.verdict.effects & Effects::TAINTS;
        self.footprint = Default::default();
        self.footprint.verdict.effects = taints;
        self.pin.take_if(|pin| pin.reason() != Some(PinReason::HiddenState));
    }

    /// The changes that a statement's text needs, or why it cannot be sent yet.
    #[inline]
    pub(super) fn rewrite(&mut self, text: &[u8], sql: &Sql, bind: Option<&Bind>) -> Result<Edits, Forwarded> {
        let mut edits = Edits::default();
        let Some(details) = &sql.details else { return Ok(edits) };
        if !self.expose_executed(sql) {
            return Err(self.hold());
        }
        let refusal = details.executes.iter().find_map(|name| self.refusal_to_execute(name));
        if let Some(error) = refusal.or_else(|| self.refusal_of_commands(&details.commands)) {
            self.fail_with(error);
            return Err(Forwarded::Held);
        }
        if details.lone == [Lone::BackendPid] && self.client.pool.config.pool.mode != Mode::Session {
            edits.replace(0..text.len(), format!("SELECT {} AS pg_backend_pid", self.client.mailbox.key.pid));
        }
        let reads_sequences = !details.sequence_reads.is_empty() && !self.client.session.sequences.is_empty();
        match &self.consulted {
            Some(consulted) => {
                self.client.session.sequences.substitute(text, &details.sequence_reads, &consulted.own, &mut edits);
                if let Some(function) = consulted.signalled {
                    let uses_parameter = if bind.is_some() && text.contains(&b'$') {
                        " WHERE $1::pg_catalog.int4 IS NOT NULL"
                    } else {
                        ""
                    };
                    edits.replace(0..text.len(), format!("SELECT true AS {function}{uses_parameter}"));
                }
            }
            None => {
                let signal = self.client.signal_call(sql, bind);
                if signal.is_some() && !self.ledger.is_empty() {
                    return Err(self.hold());
                }
                if reads_sequences || signal.is_some() || !details.databases.is_empty() {
                    return Err(Forwarded::Paused(Pause::Consult(sql.clone(), signal)));
                }
            }
        }
        Ok(edits)
    }

    /// What is kept or sent for each command must not add up without end.
    fn refusal_of_commands(&self, commands: &[Command]) -> Option<PgError> {
        let resets = commands.iter().filter(|command| matches!(command.action, Action::Reset { .. })).count();
        let restored = self.client.session.startup.settings.values().map(|(name, value)| name.len() + value.len());
        let unlistens = commands.iter().any(|command| matches!(command.action, Action::Unlisten(_)));
        let cause = if resets > 1 && resets * restored.sum::<usize>() > MAX_STATEMENT {
            "too many RESETs in one query"
        } else if unlistens && self.footprint.unlistens.len() > MAX_CHANNELS {
            "too many UNLISTENs in one transaction"
        } else {
            return None;
        };
        Some(PgError::error(code::LIMIT_EXCEEDED, cause))
    }

    /// A command that hides behind an EXECUTE could not be followed.
    fn refusal_to_execute(&self, name: &[u8]) -> Option<PgError> {
        let statement = self.client.session.statements.get(name)?;
        let details = statement.text.sql.details.as_ref().filter(|_| statement.origin == Origin::Shared);
        if details.is_some_and(|details| !details.commands.is_empty() || !details.executes.is_empty()) {
            let error = PgError::error(code::NOT_SUPPORTED, "EXECUTE cannot run a command that acts on the session");
            return Some(error.with_hint("Run the statement with Bind and Execute messages."));
        }
        self.refusal_to_parse_again(statement)
    }

    pub(super) async fn consult(&mut self, sql: Sql, signal: Option<SignalCall>) {
        let pool = self.client.pool.clone();
        let mut consulted = Consulted { own: Verdict::default(), signalled: None };
        let Some(details) = &sql.details else { return };
        if !details.databases.is_empty() {
            self.client.seat.frontend.pools.vacate(&pool.site.server, &details.databases).await;
        }
        if let Some(call) = signal.filter(|_| self.status != Status::Failed) {
            if self.footprint.has(Effects::IDENTITY) {
                let cause = "cannot signal a client from a transaction that has changed its role";
                return self.fail_with(PgError::error(code::INSUFFICIENT_PRIVILEGE, cause));
            }
            match self.client.signal(&call).await {
                Ok(()) => consulted.signalled = Some(call.function()),
                Err(error) => return self.fail_with(error),
            }
        }
        if !details.sequence_reads.is_empty() {
            let (visible, names) = &details.until_read;
            consulted.own = visible.clone();
            consulted.own.merge(&*pool.site.catalog.insist(names, &pool.login).await);
            // Tables that only this session can see may have sequences too.
            let is_unseen = self.footprint.has(Effects::DDL) || self.holds_temporary_objects();
            if is_unseen && names.iter().any(|name| name.usage == Usage::Insert) {
                consulted.own.effects |= Effects::SEQUENCES;
            }
            self.footprint.resolve(&pool).await;
            if self.footprint.has(Effects::SEQUENCES | Effects::OPAQUE) || self.holds_temporary_objects() {
                let mut verdict = self.footprint.verdict.clone();
                verdict.effects |= Effects::UNNAMED_SEQUENCE;
                self.send_own(self.client.session.sequences.careful_query(&verdict).as_bytes(), |_| Sequel::Harvest);
                self.hold();
            }
        }
        self.consulted = Some(Box::new(consulted));
    }
}
