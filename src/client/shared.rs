//! Pure reads that need no backend to themselves: they come from the cache, join an identical read, or go in a batch.

use std::sync::Arc;
use std::time::Instant;

use super::Client;
use super::request::{Admitted, Opening};
use crate::cache::{Cache, Fetched, Policy, Wanted};
use crate::config::Mode;
use crate::pool::{Answer, Claim, ExtendedRead, Pool, Read, Reply};
use crate::protocol::frame::Messages;
use crate::protocol::{PgError, Request, backend};
use crate::session::{Origin, Prepared, Settings, Transaction};
use crate::sql::{Effects, Sql};

const MAX_SHARED_REQUEST: usize = 256 << 10;

/// A request that is a pure read, or will be if the catalog agrees.
pub struct Shareable {
    sql: Sql,
    read: Read,
    /// Of the request, in the client's input.
    size: usize,
    policy: Option<Policy>,
    settings: Settings,
    /// What the catalog says it does, if that is at hand.
    effects: Option<Effects>,
    last_write: Option<Instant>,
    may_batch: bool,
}

impl Client {
    #[inline]
    pub(super) fn shareable(&self, opening: &Opening, now: Instant) -> Option<Shareable> {
        let (sql, cache) = (&opening.sql, &self.seat.frontend.cache);
        let policy = cache.policy(sql).filter(|_| opening.runs);
        let shareable = self.check_shareable(opening, policy, now);
        shareable.inspect_err(|reason| policy.into_iter().for_each(|_| cache.bypassed(sql, reason))).ok()
    }

    #[inline]
    fn check_shareable(
        &self,
        opening: &Opening,
        policy: Option<Policy>,
        now: Instant,
    ) -> Result<Shareable, &'static str> {
        let (sql, pool, session) = (&opening.sql, &self.pool, &self.session);
        if !sql.is_pure_read(Effects::empty()) {
            return Err("not_a_pure_read");
        }
        if pool.config.pool.mode == Mode::Session {
            return Err("session_mode");
        }
        match &session.transaction {
            Transaction::None => {}
            // ORMs wrap every read in BEGIN. Here each statement takes a new snapshot anyway.
            Transaction::Deferred(begin) if policy.is_some() && pool.reads_committed(begin, &session.settings) => {}
            _ => return Err("in_a_transaction"),
        }
        let effects =
            pool.site.catalog.verdict(&sql.shape, &pool.login, now).map(|verdict| verdict.effects | sql.effects);
        if effects.is_some_and(|effects| !sql.is_pure_read(effects)) {
            return Err("not_a_pure_read");
        }
        let (request, size) = Request::recognise(&self.wire.input)
            .filter(|(_, size)| *size <= MAX_SHARED_REQUEST)
            .ok_or("request_not_plain")?;
        let settings = session.settings.as_seen_by(effects.unwrap_or(Effects::READS_SETTINGS));
        // A pipeline is quicker on a backend of its own.
        let is_whole_input = size == self.wire.input.len();
        let may_batch = pool.config.pool.batch && is_whole_input && effects.is_some() && sql.shape.pace.is_quick();
        let is_worth_it = match policy {
            Some(_) => true,
            None if may_batch => pool.has_batch_for(&settings),
            None => pool.config.pool.merge && is_whole_input && !pool.has_idle_backend(),
        };
        let read = is_worth_it.then(|| self.read_of(&request, opening)).flatten().ok_or("request_not_plain")?;
        Ok(Shareable {
            sql: sql.clone(),
            read,
            size,
            policy,
            settings,
            effects,
            last_write: session.last_write,
            may_batch,
        })
    }

    #[inline]
    fn read_of(&self, request: &Request, opening: &Opening) -> Option<Read> {
        let shape = opening.sql.shape.clone();
        let request = match request {
            Request::Simple(text) => return Some(Read { shape, bytes: (*text).into(), extended: None }),
            Request::Extended(request) => request,
        };
        let bind = request.bind.filter(|bind| bind.portal.is_empty() && self.can_register(request))?;
        let statement = match request.parse {
            Some(parse) => Prepared::new(parse.name, opening.text.clone()?, Origin::Shared),
            None => self
                .session
                .statements
                .get(request.name)
                .filter(|known| !known.name.is_empty() && known.origin == Origin::Shared)
                .filter(|known| !known.text.reads_differently(self.session.dialect()))?
                .clone(),
        };
        let extended = ExtendedRead {
            statement,
            parses: request.parse.is_some(),
            describes_statement: request.describe_statement,
            describes_portal: request.describe_portal,
            max_rows: request.max_rows,
        };
        Some(Read { shape, bytes: bind.arguments.into(), extended: Some(extended) })
    }

    /// Gives the client the reply to its request, and takes the request out of its input.
    #[inline]
    pub(super) fn deliver_shared(&mut self, request: Pending, reply: &Reply) {
        match request.statement {
            None => self.session.statements.unnamed = None,
            Some((statement, parses)) => {
                reply.description.iter().for_each(|description| _ = statement.description.set(description.clone()));
                let is_parsed = || Messages(&reply.messages).any(|message| message.tag() == backend::PARSE_COMPLETE);
                if parses && (!reply.is_error || is_parsed()) {
                    self.session.statements.insert(statement);
                } else if parses && statement.name.is_empty() {
                    self.session.statements.unnamed = None;
                }
            }
        }
        if reply.is_error && matches!(self.session.transaction, Transaction::Deferred(_)) {
            self.session.transaction = Transaction::Failed;
        }
        self.wire.output.push(&reply.messages);
        self.session.transaction.status().write(self.wire.output.tail());
        self.wire.input.consume(request.size);
    }
}

/// What a client needs of its request once the reply has come.
pub struct Pending {
    size: usize,
    /// With whether the request parses it.
    statement: Option<(Arc<Prepared>, bool)>,
}

impl Shareable {
    pub fn pending(&self) -> Pending {
        Pending {
            size: self.size,
            statement: self.read.extended.as_ref().map(|read| (read.statement.clone(), read.parses)),
        }
    }

    /// Gets the reply without a backend of the client's own if it can, and a backend otherwise.
    #[inline]
    pub async fn serve(
        self,
        pool: &Arc<Pool>,
        cache: &Arc<Cache>,
        claim: &mut Claim<'_>,
        now: Instant,
    ) -> Result<Admitted, PgError> {
        if self.policy.is_some() || !self.may_batch || claim.class_number() != 0 {
            return Box::pin(self.merge(pool, cache, claim)).await;
        }
        claim.pass_gates().await?;
        pool.limit(now)?;
        match pool.batch(self.read, &self.settings).await {
            Ok(Answer::Reply(reply)) => Ok(Admitted::Batched(reply)),
            _ => Box::pin(claim.lease(&self.settings)).await.map(Admitted::alone),
        }
    }

    async fn merge(mut self, pool: &Arc<Pool>, cache: &Arc<Cache>, claim: &mut Claim<'_>) -> Result<Admitted, PgError> {
        // A stampede can be the first sight of its statement.
        if self.effects.is_none() && pool.site.server.is_available() {
            let effects =
                pool.site.catalog.resolve(self.sql.shape.names.to_vec(), &pool.login).await.effects | self.sql.effects;
            self.settings = self.settings.as_seen_by(effects);
            self.effects = Some(effects);
        }
        let Self { sql, read, policy, settings, effects, last_write, .. } = self;
        let wanted = Wanted { pool: pool.clone(), settings, sql, read, policy, not_before: last_write };
        let is_pure = effects.is_some_and(|effects| wanted.sql.is_pure_read(effects));
        if let Some(reply) = policy.filter(|_| is_pure).and_then(|_| cache.look_up(&wanted, Instant::now())) {
            return Ok(Admitted::Shared(reply));
        }
        if !is_pure || !wanted.sql.shape.pace.may_share() {
            policy.into_iter().for_each(|_| {
                cache.bypassed(&wanted.sql, if is_pure { "result_too_large_or_lost" } else { "not_a_pure_read" })
            });
            claim.pass_gates().await?;
            return claim.lease(&wanted.settings).await.map(Admitted::alone);
        }
        // A merged read is a transaction like any other. Of the readers of a cached one, only the one that fills pays.
        if policy.is_none() {
            claim.pass_gates().await?;
        }
        Ok(match cache.fetch(&wanted, claim, policy.is_some()).await? {
            Fetched::Reply(reply) => Admitted::Shared(reply),
            Fetched::Alone(lease) => Admitted::alone(lease),
        })
    }
}
