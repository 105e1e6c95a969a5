//! The life of a request from a client that has no backend: classify, answer or admit, lease, relay.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::local::Verified;
use super::relay::Relay;
use super::{Client, Exit, Incoming};
use crate::config::Mode;
use crate::pool::{Lease, Pin};
use crate::protocol::frame::{self, Messages};
use crate::protocol::frontend::{self, Bind, Parse, Target};
use crate::protocol::{PgError, backend, code};
use crate::session::{Signals, Text, Transaction};
use crate::sql::{Effects, Kind, Lone, Sql};

/// How long a lone Parse waits for a backend before an older answer will do. Its client may be blocking the very
/// thread that must finish the transactions that hold the backends.
const PARSE_PATIENCE: Duration = Duration::from_millis(50);

type Admitted = (Lease, Option<Pin>);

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
        if self.answer_trivia()? {
            return Ok(());
        }
        let arrival = Instant::now();
        let opening = self.opening()?;
        if let Some(opening) = &opening
            && self.answer_locally(opening, arrival).await?
        {
            return Ok(());
        }
        match self.admit(opening.as_ref(), arrival).await? {
            Ok(Some((lease, pin))) => Relay::run(self, lease, pin, opening).await,
            Ok(None) => Ok(()),
            Err(error) => self.refuse(error, opening.as_ref()),
        }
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

    fn opening(&self) -> Result<Option<Opening>, Exit> {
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

    /// Waits for tokens and a backend. `None` if the request was answered meanwhile.
    async fn admit(
        &mut self,
        opening: Option<&Opening>,
        arrival: Instant,
    ) -> Result<Result<Option<Admitted>, PgError>, Exit> {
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
        let mut admission = pin!(async {
            if !is_free {
                pool.pass_gates(arrival).await?;
            }
            let pin = if pins { Some(Box::pin(pool.reserve_pin(arrival)).await?) } else { None };
            Ok(Some((pool.acquire(&settings, arrival).await?, pin)))
        });
        if let Some(opening) = opening.filter(|opening| !opening.runs) {
            if let Ok(admitted) = Box::pin(timeout(PARSE_PATIENCE, self.wait_for(admission.as_mut()))).await {
                return admitted;
            }
            if self.answer_parse(opening, Verified::Lately, arrival) {
                return Ok(Ok(None));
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
            if self.poll_signals(cx)?.contains(Signals::CANCEL) {
                self.mailbox.lower(Signals::CANCEL);
                let error = PgError::error(code::CANCELLED, "canceling statement due to user request, while it waited");
                return Poll::Ready(Ok(Err(error)));
            }
            while self.poll_socket(cx)? {}
            wait.as_mut().poll(cx).map(Ok)
        })
        .await
    }

    /// Fails the request at the start of the input as PostgreSQL would: one error, and nothing more until its Sync.
    pub(super) fn refuse(&mut self, error: PgError, opening: Option<&Opening>) -> Result<(), Exit> {
        if error.is_fatal() {
            return Err(Exit::Fatal(error));
        }
        let Some(Incoming { tag, size, .. }) = Incoming::peek(&self.wire.input)? else { return Ok(()) };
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
