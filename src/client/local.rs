//! Requests that are answered without a backend or a token: what drivers send all day, and what must work while the
//! database does not.
//!
//! A request is answered here only if all of it can be, exactly as PostgreSQL would. Planning changes nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pids::SignalCall;
use super::request::Opening;
use super::{Client, Exit};
use crate::config::Mode;
use crate::notify::Hub;
use crate::pool::SetOutcome;
use crate::protocol::backend::{self, Column};
use crate::protocol::frontend::NO_TYPES;
use crate::protocol::{Description, Extended, PgError, Reported, Request, code, frame};
use crate::session::{Origin, Prepared, Settings, Transaction, is_plain_application_name};
use crate::sql::{Kind, Lone, Operand, Sql};

pub(super) const MAX_CHANNELS: usize = 10_000;
/// Each keeps a copy of the settings until the whole query is answered.
const MAX_STEPS: usize = 16;

/// How recently the server must have accepted a Parse for its answer to be repeated.
#[derive(Clone, Copy)]
pub enum Verified {
    JustNow,
    Lately,
}

/// One statement's effect, and what is needed to reply to it.
enum Step {
    Empty,
    Transaction(Transaction, &'static str),
    Settings(Settings, Reported, &'static str),
    DiscardAll,
    Deallocate(Option<Vec<u8>>),
    Listen(Vec<u8>),
    Unlisten(Option<Vec<u8>>),
    CloseAll,
    UnlockAll,
    BackendPid,
    One,
    Signal(SignalCall),
}

impl Step {
    fn column(&self) -> Option<Column> {
        let (name, type_oid, type_size) = match self {
            Self::UnlockAll => ("pg_advisory_unlock_all", 2278, 4),
            Self::BackendPid => ("pg_backend_pid", 23, 4),
            Self::One => ("?column?", 23, 4),
            Self::Signal(call) => (call.function(), 16, 1),
            _ => return None,
        };
        Some(Column { name, type_oid, type_size })
    }

    fn tag(&self) -> Option<&'static str> {
        Some(match self {
            Self::Empty => return None,
            Self::Transaction(_, tag) | Self::Settings(_, _, tag) => tag,
            Self::DiscardAll => "DISCARD ALL",
            Self::Deallocate(Some(_)) => "DEALLOCATE",
            Self::Deallocate(None) => "DEALLOCATE ALL",
            Self::Listen(_) => "LISTEN",
            Self::Unlisten(_) => "UNLISTEN",
            Self::CloseAll => "CLOSE CURSOR ALL",
            Self::UnlockAll | Self::BackendPid | Self::One | Self::Signal(_) => "SELECT 1",
        })
    }
}

fn write_columns(out: &mut Vec<u8>, column: Option<Column>, binary: bool) {
    match column {
        Some(column) => backend::write_row_description(out, &[column], binary),
        None => frame::write_empty(out, backend::NO_DATA),
    }
}

impl Client {
    /// Returns whether the request at the start of the input has been answered.
    pub(super) async fn answer_locally(&mut self, opening: &Opening, now: Instant) -> Result<bool, Exit> {
        let may_be_local = !matches!(opening.sql.shape.kind, Kind::Read | Kind::Other)
            || !opening.sql.lone().is_empty()
            || self.takes_for_ping(&opening.sql);
        if may_be_local && Box::pin(self.answer(opening, now)).await? {
            return Ok(true);
        }
        Ok(!opening.runs && self.pool.is_exhausted() && self.answer_parse(opening, Verified::JustNow, now))
    }

    async fn answer(&mut self, opening: &Opening, now: Instant) -> Result<bool, Exit> {
        let Some((request, size)) = Request::recognise(&self.wire.input) else { return Ok(false) };
        let Some((steps, binary)) = self.plan(&request, opening, now) else { return Ok(false) };
        if opening.runs {
            // These can fail, so they come before anything is written.
            let outcome = match &steps[..] {
                [Step::Listen(channel)] => self.listen(vec![channel.clone()]).await?,
                [Step::Signal(call)] => Box::pin(self.signal(call)).await,
                _ => Ok(()),
            };
            if let Err(error) = outcome {
                return self.refuse(error, Some(opening)).map(|()| true);
            }
        }
        let input = std::mem::take(&mut self.wire.input);
        match Request::recognise(&input) {
            Some((Request::Extended(request), _)) => self.reply_extended(&request, opening, steps, binary),
            _ => self.reply_simple(steps),
        }
        self.wire.input = input;
        self.wire.input.consume(size);
        self.pool.stats.local_answers.increment(1);
        Ok(true)
    }

    pub(super) fn can_answer(&self, opening: &Opening) -> bool {
        let request = Request::recognise(&self.wire.input);
        request.is_some_and(|(request, _)| self.plan(&request, opening, Instant::now()).is_some())
    }

    /// The steps that answer a request, and whether a result is wanted in binary.
    fn plan(&self, request: &Request, opening: &Opening, now: Instant) -> Option<(Vec<Step>, bool)> {
        let request = match request {
            Request::Simple(text) => return Some((self.plan_statements(text, &opening.sql, now)?, false)),
            Request::Extended(request) => request,
        };
        let text = opening.text.as_ref().filter(|_| self.can_register(request))?;
        let (parameters, binary) = request.bind.map_or(Ok((0, false)), |bind| bind.layout()).ok()?;
        let steps = match (opening.sql.lone(), request.bind) {
            ([_, _, ..], _) => return None,
            ([Lone::Signal { pid: Operand::Parameter(1), .. }], Some(bind))
                if parameters == 1 && !request.describe_statement =>
            {
                vec![Step::Signal(self.signal_call(&opening.sql, Some(&bind))?)]
            }
            _ if parameters > 0 || *text.types != *NO_TYPES => return None,
            _ => self.plan_statements(&text.text, &opening.sql, now)?,
        };
        // A row limit can suspend a portal, and a named portal outlives its request.
        let is_plain = request.bind.is_none_or(|bind| bind.portal.is_empty())
            && (request.max_rows != 1 || steps[0].column().is_none());
        let is_failed = matches!(self.session.transaction, Transaction::Failed);
        // A failed transaction accepts the Parse of an empty statement, but not its Bind.
        (is_plain && !(is_failed && request.bind.is_some() && matches!(steps[0], Step::Empty)))
            .then_some((steps, binary))
    }

    pub(super) fn can_register(&self, request: &Extended) -> bool {
        let statements = &self.session.statements;
        match request.parse {
            Some(parse) if !parse.name.is_empty() => statements.get(parse.name).is_none() && !statements.is_full(),
            Some(_) => true,
            None => statements.get(request.name).is_some_and(|statement| statement.origin != Origin::Sql),
        }
    }

    fn plan_statements(&self, text: &[u8], sql: &Sql, now: Instant) -> Option<Vec<Step>> {
        let step = match (sql.shape.kind, &self.session.transaction, sql.lone()) {
            (Kind::Empty, ..) => Step::Empty,
            (Kind::Begin(tag), Transaction::None, _) if self.pool.config.pool.mode != Mode::Statement => {
                Step::Transaction(Transaction::Deferred(sql.shape.clone()), tag)
            }
            (Kind::Commit, Transaction::Deferred(_), _) => Step::Transaction(Transaction::None, "COMMIT"),
            (Kind::Commit | Kind::Rollback, Transaction::Deferred(_) | Transaction::Failed, _) => {
                Step::Transaction(Transaction::None, "ROLLBACK")
            }
            (_, Transaction::None | Transaction::Deferred(_), _)
                if self.takes_for_ping(sql) && text.trim_ascii().eq_ignore_ascii_case(b"select 1") =>
            {
                Step::One
            }
            (_, Transaction::Failed, _) | (_, _, []) => return None,
            (_, _, lone) if lone.len() > MAX_STEPS => return None,
            (_, _, [Lone::Signal { .. }]) => Step::Signal(self.signal_call(sql, None)?),
            (_, _, [Lone::BackendPid]) if self.pool.config.pool.mode != Mode::Session => Step::BackendPid,
            (_, Transaction::Deferred(_), _) => return None,
            (_, _, [Lone::Listen(channel)]) if self.shares_listening() => Step::Listen(channel.clone()),
            (_, _, [Lone::DiscardAll]) => Step::DiscardAll,
            (_, _, [Lone::Deallocate(Some(name))]) => {
                self.session.statements.get(name).map(|_| Step::Deallocate(Some(name.clone())))?
            }
            (_, _, lone @ [Lone::Set { .. }, ..]) => return self.plan_sets(text, lone, now),
            (_, _, lone) => return self.plan_resets(lone),
        };
        Some(vec![step])
    }

    /// Django drops a connection whose `SELECT 1` fails, and so would log in again for every request of an outage.
    fn takes_for_ping(&self, sql: &Sql) -> bool {
        self.pool.config.breaker.answer_select_1
            && *sql.shape.text == *b"select ?"
            && !self.pool.site.server.is_available()
    }

    pub(super) fn shares_listening(&self) -> bool {
        self.pool.config.pool.mode != Mode::Session && Hub::can_serve(self.session.reported())
    }

    fn plan_sets(&self, text: &[u8], lone: &[Lone], now: Instant) -> Option<Vec<Step>> {
        let known = &self.pool.known_settings;
        let as_written = |lone: &Lone| {
            let Lone::Set { name, value: Some(value) } = lone else { return None };
            let is_valid = match &**name {
                "application_name" => is_plain_application_name(value),
                _ => known.is_free_form(name, now) == Some(true),
            };
            // A login must not fail for want of the server. If the value is wrong, the first statement will.
            (is_valid || !self.pool.site.server.is_available())
                .then(|| SetOutcome { name: name.clone(), value: value.clone() })
        };
        let outcomes =
            known.outcome(text, &self.session.settings, now).or_else(|| lone.iter().map(as_written).collect())?;
        // The values are in the server's encoding, and a report of one would be in the client's.
        let is_reported = |outcome: &SetOutcome| self.session.reported().get(&outcome.name).is_some();
        if outcomes.iter().any(|outcome| !outcome.value.is_ascii() && is_reported(outcome)) {
            return None;
        }
        let (mut settings, mut reported) = (self.session.settings.clone(), self.session.reported().clone());
        let step = |outcome: &SetOutcome| {
            settings = settings.with([(&*outcome.name, Some(&*outcome.value))]);
            reported.replace(&outcome.name, &outcome.value);
            Step::Settings(settings.clone(), reported.clone(), "SET")
        };
        Some(outcomes.iter().map(step).collect()).filter(|_| !settings.is_too_large())
    }

    /// Without a backend a session holds no lock or cursor, so resetting it is bookkeeping.
    fn plan_resets(&self, lone: &[Lone]) -> Option<Vec<Step>> {
        let startup = &self.session.startup;
        let (mut settings, mut reported) = (self.session.settings.clone(), self.session.reported().clone());
        let step = |lone: &Lone| {
            match lone {
                Lone::UnlockAll => return Some(Step::UnlockAll),
                Lone::CloseAll => return Some(Step::CloseAll),
                Lone::Unlisten(channel) => return Some(Step::Unlisten(channel.clone())),
                Lone::Deallocate(None) => return Some(Step::Deallocate(None)),
                // A change of role changes what the server reports in ways that only it knows.
                Lone::Reset(None) if !settings.has_identity() && !startup.settings.has_identity() => {
                    (settings, reported) = (settings.reset_to(&startup.settings), startup.reported.clone());
                }
                Lone::Reset(Some(name)) if matches!(&**name, "role" | "session_authorization") => {
                    if settings.has_identity() || startup.settings.has_identity() {
                        return None;
                    }
                }
                Lone::Reset(Some(name)) if settings.contains(name) && !settings.has_identity() => {
                    settings = settings.with([(&**name, startup.settings.get(name))]);
                    startup.reported.get(name).into_iter().for_each(|value| reported.replace(name, value));
                }
                _ => return None,
            }
            Some(Step::Settings(settings.clone(), reported.clone(), "RESET"))
        };
        lone.iter().map(step).collect()
    }

    /// Subscribes through the shared connection.
    pub(super) async fn listen(&mut self, channels: Vec<Vec<u8>>) -> Result<Result<(), PgError>, Exit> {
        let (pool, mailbox) = (self.pool.clone(), self.mailbox.clone());
        let added: Vec<_> =
            channels.into_iter().filter(|channel| self.session.channels.insert(channel.clone())).collect();
        if added.is_empty() {
            return Ok(Ok(()));
        }
        let count = self.session.channels.len();
        let subscription = async {
            if count > MAX_CHANNELS {
                let cause = format!("a client may listen to at most {MAX_CHANNELS} channels");
                return Err(PgError::error(code::LIMIT_EXCEEDED, cause));
            }
            pool.await_host().await?;
            pool.limit(Instant::now())?;
            pool.site.hub.listen(added.clone(), mailbox, pool.login.clone()).await.map_err(|failure| {
                match failure.refusal() {
                    Some(refusal) => refusal.clone(),
                    None => PgError::error(code::REFUSED, format_args!("cannot listen: {failure}"))
                        .with_hint("Retry shortly."),
                }
            })
        };
        let outcome = self.wait_for(subscription).await?;
        if outcome.is_err() {
            added.iter().for_each(|channel| self.stop_listening(Some(channel)));
        }
        Ok(outcome)
    }

    fn reply_simple(&mut self, steps: Vec<Step>) {
        self.session.statements.unnamed = None;
        let mut reported = self.session.reported().clone();
        for step in steps {
            if let Some(column) = step.column() {
                backend::write_row_description(self.wire.output.tail(), &[column], false);
            }
            self.perform(step, false, &mut reported);
        }
        self.finish_request(&reported);
    }

    fn reply_extended(&mut self, request: &Extended, opening: &Opening, mut steps: Vec<Step>, binary: bool) {
        let (step, mut reported) = (steps.remove(0), self.session.reported().clone());
        if request.parse.is_some()
            && let Some(statement) = self.register(request, opening)
            && !request.name.is_empty()
            && step.column().is_none()
        {
            _ = statement.description.set(Description::of_command());
        }
        let out = self.wire.output.tail();
        if request.describe_statement {
            frame::write(out, backend::PARAMETER_DESCRIPTION, |out| out.extend_from_slice(NO_TYPES));
            write_columns(out, step.column(), false);
        }
        if request.bind.is_some() {
            frame::write_empty(out, backend::BIND_COMPLETE);
            if request.describe_portal {
                write_columns(out, step.column(), binary);
            }
            self.perform(step, binary, &mut reported);
        }
        if request.synced {
            self.finish_request(&reported);
        }
    }

    fn register(&mut self, request: &Extended, opening: &Opening) -> Option<Arc<Prepared>> {
        let statement = Prepared::new(request.name, opening.text.clone()?, self.origin_of_parse());
        self.session.statements.insert(statement.clone());
        frame::write_empty(self.wire.output.tail(), backend::PARSE_COMPLETE);
        Some(statement)
    }

    pub(super) fn origin_of_parse(&self) -> Origin {
        if self.pool.config.pool.mode == Mode::Session { Origin::OwnName } else { Origin::Shared }
    }

    fn perform(&mut self, step: Step, binary: bool, reported: &mut Reported) {
        let number = if let Step::One = step { 1 } else { self.mailbox.key.pid };
        let (tag, out) = (step.tag(), self.wire.output.tail());
        match step {
            Step::Empty | Step::CloseAll | Step::Listen(_) => {}
            Step::UnlockAll => backend::write_data_row(out, &[b""]),
            Step::BackendPid | Step::One if binary => backend::write_data_row(out, &[&number.to_be_bytes()]),
            Step::BackendPid | Step::One => backend::write_data_row(out, &[number.to_string().as_bytes()]),
            Step::Signal(_) => backend::write_data_row(out, &[if binary { b"\x01" } else { b"t" }]),
            Step::Transaction(transaction, _) => self.session.transaction = transaction,
            Step::Settings(settings, changed, _) => (self.session.settings, *reported) = (settings, changed),
            Step::Deallocate(Some(name)) => _ = self.session.statements.remove(&name),
            Step::Deallocate(None) => self.session.statements.clear_named(),
            Step::Unlisten(channel) => self.stop_listening(channel.as_deref()),
            Step::DiscardAll => {
                self.discard_all();
                reported.clone_from(&self.session.startup.reported);
            }
        }
        match tag {
            Some(tag) => backend::write_command_complete(self.wire.output.tail(), tag),
            None => frame::write_empty(self.wire.output.tail(), backend::EMPTY_QUERY),
        }
    }

    pub(super) fn discard_all(&mut self) {
        self.stop_listening(None);
        self.session.discard_all();
    }

    fn finish_request(&mut self, reported: &Reported) {
        self.session.report(reported, self.wire.output.tail());
        self.session.transaction.status().write(self.wire.output.tail());
    }

    /// Answers a request that only prepares a statement with what the server said of the same text before.
    pub(super) fn answer_parse(&mut self, opening: &Opening, verified: Verified, now: Instant) -> bool {
        let age = Duration::from_secs(match verified {
            Verified::JustNow => 1,
            Verified::Lately => 60,
        });
        let since = now.checked_sub(age).unwrap_or(now).max(self.pool.site.catalog.changed_at());
        let description = opening.text.as_ref().and_then(|text| text.verified_since(since, &self.session.settings));
        let Some(description) = description.filter(|_| !matches!(self.session.transaction, Transaction::Failed)) else {
            return false;
        };
        let input = std::mem::take(&mut self.wire.input);
        let mut answered = 0;
        if let Some((Request::Extended(request), size)) = Request::recognise(&input)
            && request.parse.is_some()
            && self.can_register(&request)
            && let Some(statement) = self.register(&request, opening)
        {
            if request.describe_statement {
                self.wire.output.push(description.messages());
                _ = statement.description.set(description);
            }
            if request.synced {
                self.session.transaction.status().write(self.wire.output.tail());
            }
            self.pool.stats.local_answers.increment(1);
            answered = size;
        }
        self.wire.input = input;
        self.wire.input.consume(answered);
        answered > 0
    }
}
