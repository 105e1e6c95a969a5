//! The life of a request from a client that has no backend: classify, answer or admit, lease, relay.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::local::Verified;
use super::relay::Relay;
use super::shared::Shareable;
use super::{Client, Exit, Incoming};
use crate::admission::Backoff;
use crate::config::Mode;
use crate::pool::{Lease, Pin, Reply};
use crate::protocol::frame::{self, Header, Messages};
use crate::protocol::frontend::{self, Bind, Parse, Target};
use crate::protocol::{PgError, backend, code};
use crate::session::{Signals, Text, Transaction};
use crate::sql::{Effects, Kind, Lone, Sql};

/// How long a lone Parse waits for a backend before an older answer will do. Its client may be blocking the very
/// thread that must finish the transactions that hold the backends.
const PARSE_PATIENCE: Duration = Duration::from_millis(50);

/// A client that sends its next request this soon after a refusal is in a tight loop.
const STRAIGHT_AFTER: Duration = Duration::from_millis(2);

/// What a request gets from admission.
pub enum Admitted {
    Lease(Lease, Option<Pin>),
    Batched(Reply),
    Shared(Arc<Reply>),
    /// It was answered locally after all.
    Answered,
}

impl Admitted {
    pub fn alone(lease: Lease) -> Self {
        Self::Lease(lease, None)
    }
}

/// The first statement of a request.
pub struct Opening {
    pub sql: Sql,
    /// If it comes by the extended protocol.
    pub text: Option<Arc<Text>>,
    /// The request executes something, or may.
    pub runs: bool,
}

impl Client {
    pub(super) async fn serve(&mut self) -> Result<(), Exit> {
        let room = match self.long_statement() {
            Some(size) => match Box::pin(self.read_long_statement(size)).await? {
                None => return Ok(()),
                room => room,
            },
            None => None,
        };
        if self.answer_trivia()? {
            return Ok(());
        }
        let arrival = Instant::now();
        self.mailbox.presence.note_request(arrival);
        let opening = self.opening()?;
        if let Some(opening) = &opening
            && self.answer_locally(opening, arrival).await?
        {
            self.heed_hints(opening);
            return Ok(());
        }
        let shareable = opening.as_ref().and_then(|opening| self.shareable(opening, arrival));
        let pending = shareable.as_ref().map(Shareable::pending);
        let admitted = self.admit(opening.as_ref(), shareable, arrival).await?;
        drop(room);
        match (admitted, pending) {
            (Ok(Admitted::Lease(lease, pin)), _) => Box::pin(self.relay(lease, pin, opening)).await?,
            (Ok(Admitted::Batched(reply)), Some(pending)) => self.deliver_shared(pending, &reply),
            (Ok(Admitted::Shared(reply)), Some(pending)) => self.stream_shared(pending, &reply).await?,
            (Ok(_), _) => {}
            // The request is still in the input, and goes round again.
            (Err(error), _) if crate::pool::is_move(&error) => {}
            (Err(error), _) => {
                Box::pin(self.pace_retry(&error, arrival)).await?;
                self.refuse(error, opening.as_ref())?;
            }
        }
        Ok(())
    }

    async fn relay(&mut self, mut lease: Lease, pin: Option<Pin>, opening: Option<Opening>) -> Result<(), Exit> {
        if lease.backend.has_temporary_schema && self.changes_temp_buffers(&lease, opening.as_ref()) {
            // The request is still in the input, and goes round again.
            lease.discard("its temp_buffers can no longer be changed");
            return Ok(());
        }
        if let Some(opening) = opening.as_ref().filter(|opening| opening.runs && opening.sql.shape.kind == Kind::Read) {
            lease.time_read(&opening.sql.shape);
        }
        Relay::run(self, lease, pin, opening).await
    }

    fn changes_temp_buffers(&self, lease: &Lease, opening: Option<&Opening>) -> bool {
        const NAME: &str = "temp_buffers";
        let details = opening.and_then(|opening| opening.sql.details.as_ref());
        let applied = lease.backend.applied.as_ref().and_then(|applied| applied.get(NAME));
        details.is_some_and(|details| details.verdict.settings.iter().any(|name| &**name == NAME))
            || self.session.settings.get(NAME).is_some_and(|wanted| applied != Some(wanted))
    }

    /// Holds back the refusals of a client that retries in a tight loop, for longer each time.
    async fn pace_retry(&mut self, error: &PgError, arrival: Instant) -> Result<(), Exit> {
        if error.is_fatal() || error.is(code::CANCELLED) || error.is(code::IN_FAILED_TRANSACTION) {
            return Ok(());
        }
        let is_tight =
            |(refused, _): &(Instant, u32)| arrival < *refused + STRAIGHT_AFTER && arrival.elapsed() < STRAIGHT_AFTER;
        let streak = self
            .last_refusal
            .take()
            .map(|last| *last)
            .filter(is_tight)
            .map_or(0, |(_, streak)| streak.saturating_add(1));
        if let Some(attempt) = streak.checked_sub(3) {
            metrics::counter!("pgsluice_paced_retries_total").increment(1);
            let delay = Backoff::from(&self.pool.config.admission.backoff).delay(attempt, rand::random());
            _ = self.wait_for(sleep(delay).map(Ok)).await?;
        }
        self.last_refusal = Some(Box::new((Instant::now(), streak)));
        Ok(())
    }

    /// Deals with a message that starts no work.
    fn answer_trivia(&mut self) -> Result<bool, Exit> {
        let Some(message) = Incoming::peek(&self.wire.input)? else { return Ok(true) };
        match message.tag {
            frontend::TERMINATE => return Err(Exit::Terminated),
            frontend::SYNC => {
                self.session.skipping = false;
                self.session.transaction.status().write(self.wire.output.tail());
            }
            _ if self.session.skipping => {}
            frontend::FLUSH | frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL => {}
            frontend::CLOSE => {
                match Target::read(message.body())? {
                    Target { kind: frontend::STATEMENT, name } => _ = self.session.statements.remove(name),
                    Target { kind: frontend::PORTAL, .. } => {}
                    _ => return Ok(false),
                }
                frame::write_empty(self.wire.output.tail(), backend::CLOSE_COMPLETE);
            }
            _ => return Ok(false),
        }
        self.discard_input(message.size);
        Ok(true)
    }

    pub(super) fn opening(&self) -> Result<Option<Opening>, Exit> {
        let Some(message) = Incoming::peek(&self.wire.input)? else { return Ok(None) };
        let (shapes, dialect) = (&self.pool.site.shapes, self.session.dialect());
        let known = |name| self.session.statements.get(name).map(|statement| statement.text.clone());
        let text = match message.tag {
            frontend::QUERY | frontend::PARSE if message.is_too_long_to_read() => None,
            frontend::QUERY => {
                let sql = shapes.analyse(frontend::query_text(message.body())?, dialect);
                return Ok(Some(Opening { sql, text: None, runs: true }));
            }
            frontend::PARSE => Some(self.pool.texts.intern(&Parse::read(message.body())?, dialect, shapes)),
            frontend::BIND => known(Bind::read(message.body())?.statement),
            frontend::DESCRIBE => known(Target::read(message.body())?.name),
            _ => None,
        };
        let mut tags = Messages(&self.wire.input).map(|message| message.tag());
        let runs = !matches!(
            tags.find(|tag| !matches!(*tag, frontend::PARSE | frontend::DESCRIBE)),
            Some(frontend::SYNC | frontend::FLUSH)
        );
        Ok(text.map(|text| Opening { sql: text.sql.clone(), text: Some(text), runs }))
    }

    /// Some drivers send BEGIN together with the first statement, which is what tells transactions apart.
    fn statement_behind_begin(&self, opening: &Opening) -> Option<Sql> {
        let Kind::Begin(_) = opening.sql.shape.kind else { return None };
        let next = Messages(&self.wire.input).skip_while(|message| message.tag() != frontend::EXECUTE).nth(1)?;
        match next.tag() {
            frontend::PARSE => {
                Some(self.pool.site.shapes.analyse(Parse::read(next.body()).ok()?.text, self.session.dialect()))
            }
            frontend::BIND => {
                Some(self.session.statements.get(Bind::read(next.body()).ok()?.statement)?.text.sql.clone())
            }
            _ => None,
        }
    }

    /// Waits for tokens, and for a backend or a shared reply.
    async fn admit(
        &mut self,
        opening: Option<&Opening>,
        shareable: Option<Shareable>,
        arrival: Instant,
    ) -> Result<Result<Admitted, PgError>, Exit> {
        let kind = opening.map_or(Kind::Other, |opening| opening.sql.shape.kind);
        let ends_transaction = matches!(kind, Kind::Commit | Kind::Rollback | Kind::LeavesFailure);
        if matches!(self.session.transaction, Transaction::Failed) && !ends_transaction {
            let message = "current transaction is aborted, commands ignored until end of transaction block";
            return Ok(Err(PgError::verbatim(code::IN_FAILED_TRANSACTION, message)));
        }
        let (pool, settings) = (self.pool.clone(), self.session.settings.clone());
        let is_free = matches!(self.session.transaction, Transaction::None) && opening.is_some_and(Opening::is_free);
        let pins = pool.config.pool.mode != Mode::Session
            && opening.is_some_and(|opening| opening.runs && opening.sql.effects.contains(Effects::PINS));
        let shared = shareable.map(|shareable| (shareable, self.seat.frontend.cache.clone()));
        let behind_begin = opening.and_then(|opening| self.statement_behind_begin(opening));
        let mut claim = pool.claim(behind_begin.as_ref().or(opening.map(|opening| &opening.sql)), &settings, arrival);
        if opening.is_some_and(|opening| !opening.runs) {
            claim.only_prepares();
        }
        let mut admission = pin!(async {
            if let Some((shareable, cache)) = shared {
                return shareable.serve(&pool, &cache, &mut claim, arrival).await.inspect(|_| claim.count_admitted());
            }
            if !is_free {
                claim.pass_gates().await?;
            }
            let pin = if pins { Some(Box::pin(claim.reserve_pin()).await?) } else { None };
            Ok(Admitted::Lease(claim.lease(&settings).await?, pin))
        });
        if let Some(opening) = opening.filter(|opening| !opening.runs) {
            if let Ok(admitted) = Box::pin(timeout(PARSE_PATIENCE, self.wait_for(admission.as_mut()))).await {
                return admitted;
            }
            if self.answer_parse(opening, Verified::Lately, arrival) {
                return Ok(Ok(Admitted::Answered));
            }
        }
        self.wait_for(admission).await
    }

    /// Waits for something on the client's behalf, unless the client cancels or leaves.
    pub(super) async fn wait_for<T>(
        &mut self,
        wait: impl Future<Output = Result<T, PgError>>,
    ) -> Result<Result<T, PgError>, Exit> {
        let mut wait = pin!(wait);
        let mut has_waited = false;
        poll_fn(|cx| {
            // After a wait the client is looked at first, so that a request that nobody wants does not run.
            if !std::mem::replace(&mut has_waited, true)
                && let Poll::Ready(outcome) = wait.as_mut().poll(cx)
            {
                return Poll::Ready(Ok(outcome));
            }
            if let Some(error) = self.poll_cancel(cx)? {
                return Poll::Ready(Ok(Err(error)));
            }
            while self.poll_socket(cx)? {}
            wait.as_mut().poll(cx).map(Ok)
        })
        .await
    }

    /// The error for a waiting request, if its client has cancelled it.
    #[inline]
    pub(super) fn poll_cancel(&self, cx: &Context) -> Result<Option<PgError>, Exit> {
        Ok(self.poll_signals(cx)?.contains(Signals::CANCEL).then(|| {
            self.mailbox.lower(Signals::CANCEL);
            PgError::error(code::CANCELLED, "canceling statement due to user request, while it waited")
        }))
    }

    /// Fails the request at the start of the input as PostgreSQL would: one error, and nothing more until its Sync.
    pub(super) fn refuse(&mut self, error: PgError, opening: Option<&Opening>) -> Result<(), Exit> {
        if error.is_fatal() {
            return Err(Exit::Fatal(error));
        }
        let Some(Header { tag, size }) = Header::peek(&self.wire.input)? else { return Ok(()) };
        // A client that believes it is in a transaction must not have its next statements autocommit.
        let begins = opening.is_some_and(|opening| opening.runs && opening.sql.effects.contains(Effects::BEGINS));
        if begins || matches!(self.session.transaction, Transaction::Deferred(_)) {
            self.session.transaction = Transaction::Failed;
        }
        let is_unnamed_parse = tag == frontend::PARSE && self.wire.input.get(frame::HEADER_LEN) == Some(&0);
        if tag == frontend::QUERY || is_unnamed_parse {
            self.session.statements.unnamed = None;
        }
        error.write(self.wire.output.tail());
        match tag {
            frontend::QUERY | frontend::FUNCTION_CALL => {
                self.session.transaction.status().write(self.wire.output.tail())
            }
            _ => self.session.skipping = true,
        }
        self.discard_input(size);
        Ok(())
    }
}

impl Opening {
    /// Preparing a statement or changing a setting is not a transaction, and takes no token.
    fn is_free(&self) -> bool {
        !self.runs || matches!(self.sql.lone(), [Lone::Set { .. }])
    }
}
