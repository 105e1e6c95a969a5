//! Pure reads that need no backend to themselves: they come from the cache, join an identical read, or go in a batch.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::request::{Admitted, Opening};
use super::{Client, Exit, HIGH_WATER};
use crate::cache::{Bypass, Cache, Fetched, Policy, Wanted};
use crate::config::{Batching, Mode};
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
    is_in_transaction: bool,
}

impl Client {
    #[inline]
    pub(super) fn shareable(&self, opening: &Opening, now: Instant) -> Option<Shareable> {
        let (sql, cache) = (&opening.sql, &self.seat.frontend.cache);
        let policy = opening.runs.then(|| cache.policy(sql)).flatten();
        let shareable = self.check_shareable(opening, policy, now);
        shareable.inspect_err(|reason| policy.into_iter().for_each(|_| cache.bypassed(sql, *reason))).ok()
    }

    /// Accounts for the hint or rule of a statement that `shareable` is not asked about.
    #[inline]
    pub(super) fn pass_over_cache(&self, sql: &Sql, reason: Bypass) {
        let cache = &self.seat.frontend.cache;
        if cache.policy(sql).is_some() {
            cache.bypassed(sql, self.check_statement(sql).err().unwrap_or(reason));
        }
    }

    /// Acts on the hints of a statement that was answered without a backend.
    #[inline]
    pub(super) fn heed_hints(&self, opening: &Opening) {
        let Some(hints) = opening.sql.hints.as_ref().filter(|_| opening.runs) else { return };
        self.pass_over_cache(&opening.sql, Bypass::NotAPureRead);
        if hints.drops_cache {
            self.seat.frontend.cache.drop_entries(&self.pool);
        }
    }

    #[inline]
    fn check_statement(&self, sql: &Sql) -> Result<(), Bypass> {
        if !sql.is_pure_read(Effects::empty()) || sql.hints.as_ref().is_some_and(|hints| hints.drops_cache) {
            return Err(Bypass::NotAPureRead);
        }
        if self.pool.config.pool.mode == Mode::Session { Err(Bypass::SessionMode) } else { Ok(()) }
    }

    #[inline]
    fn check_shareable(&self, opening: &Opening, policy: Option<Policy>, now: Instant) -> Result<Shareable, Bypass> {
        let (sql, pool, session) = (&opening.sql, &self.pool, &self.session);
        self.check_statement(sql)?;
        match &session.transaction {
            Transaction::None => {}
            // ORMs wrap every read in BEGIN. Here each statement takes a new snapshot anyway.
            Transaction::Deferred(begin) if policy.is_some() && pool.reads_committed(begin, &session.settings) => {}
            _ => return Err(Bypass::InATransaction),
        }
        let effects =
            pool.site.catalog.verdict(&sql.shape, &pool.login, now).map(|verdict| verdict.effects | sql.effects);
        if effects.is_some_and(|effects| !sql.is_pure_read(effects)) {
            return Err(Bypass::NotAPureRead);
        }
        let (request, size) = Request::recognise(&self.wire.input)
            .filter(|(_, size)| *size <= MAX_SHARED_REQUEST)
            .ok_or(Bypass::RequestNotPlain)?;
        let seen = effects.unwrap_or(Effects::READS_SETTINGS);
        let settings = session.settings.as_seen_by(seen);
        // A pipeline is quicker on a backend of its own.
        let is_whole_input = size == self.wire.input.len();
        let is_forced = pool.config.pool.batch == Batching::Always;
        let may_batch = is_forced
            || (pool.config.pool.batch == Batching::WhenItHelps
                && is_whole_input
                && effects.is_some()
                && sql.shape.pace.is_quick());
        let is_worth_it = match policy {
            Some(_) => true,
            None if may_batch => is_forced || pool.has_batch_for(&settings),
            None => pool.config.pool.merge && is_whole_input && !pool.has_idle_backend(),
        };
        let read =
            is_worth_it.then(|| self.read_of(&request, opening, seen, now)).flatten().ok_or(Bypass::RequestNotPlain)?;
        Ok(Shareable {
            sql: sql.clone(),
            read,
            size,
            policy,
            settings,
            effects,
            last_write: session.last_write.filter(|_| !sql.hints.as_ref().is_some_and(|hints| hints.is_relayed)),
            may_batch,
            is_in_transaction: !matches!(session.transaction, Transaction::None),
        })
    }

    #[inline]
    fn read_of(&self, request: &Request, opening: &Opening, effects: Effects, judged_at: Instant) -> Option<Read> {
        let shape = opening.sql.shape.clone();
        let request = match request {
            Request::Simple(text) => {
                return Some(Read { shape, bytes: (*text).into(), extended: None, effects, judged_at });
            }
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
        Some(Read { shape, bytes: bind.arguments.into(), extended: Some(extended), effects, judged_at })
    }

    /// Gives the client the reply to its request, and takes the request out of its input.
    #[inline]
    pub(super) fn deliver_shared(&mut self, request: Pending, reply: &Reply) {
        self.wire.output.push(&reply.messages);
        self.conclude(request, reply);
    }

    /// The same for a reply of any size. It is copied as the client reads it, so that a herd holds one copy.
    pub(super) async fn stream_shared(&mut self, request: Pending, reply: &Reply) -> Result<(), Exit> {
        for (number, piece) in reply.messages.chunks(HIGH_WATER).enumerate() {
            let has_room = poll_fn(|cx| {
                self.poll_signals(cx)?;
                while self.poll_socket(cx)? {}
                if self.wire.output.len() < HIGH_WATER { Poll::Ready(Ok::<_, Exit>(())) } else { Poll::Pending }
            });
            if number > 0 {
                // In the middle of a message it cannot be told why its connection ends.
                has_room.await.inspect_err(|_| self.wire.output.clear()).map_err(|_| Exit::Vanished)?;
            }
            self.wire.output.push(piece);
        }
        self.conclude(request, reply);
        Ok(())
    }

    #[inline]
    fn conclude(&mut self, request: Pending, reply: &Reply) {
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
        if !self.suits_lane(claim) {
            return Box::pin(self.merge(pool, cache, claim)).await;
        }
        self.batch(pool, cache, claim, now).await
    }

    #[inline]
    fn suits_lane(&self, claim: &Claim) -> bool {
        self.may_batch && self.policy.is_none() && self.effects.is_some() && claim.class_number() == 0
    }

    #[inline]
    async fn batch(
        self,
        pool: &Arc<Pool>,
        cache: &Arc<Cache>,
        claim: &mut Claim<'_>,
        now: Instant,
    ) -> Result<Admitted, PgError> {
        claim.pass_gates().await?;
        pool.limit(now)?;
        match pool.batch(self.read.clone(), &self.settings, now)?.await {
            Ok(Answer::Reply(reply)) => Ok(Admitted::Batched(reply)),
            Ok(Answer::TooLarge) => Box::pin(claim.lease(&self.settings)).await.map(Admitted::alone),
            // A herd on one slow or locked row of a quick shape is turned out of its lane all at once.
            _ => Box::pin(share(self.wanted(pool), cache, claim)).await,
        }
    }

    fn wanted(self, pool: &Arc<Pool>) -> Wanted {
        let Self { sql, read, policy, settings, last_write, is_in_transaction: keeps_portal, .. } = self;
        Wanted { pool: pool.clone(), settings, sql, read, policy, not_before: last_write, keeps_portal }
    }

    /// Waits for the catalog's verdict, since a stampede can be the first sight of its statement.
    /// Returns whether it is a pure read, by the last verdict if there is no new one.
    async fn judge(&mut self, pool: &Pool) -> bool {
        let mut effects = self.effects;
        if effects.is_none() {
            let catalog = &pool.site.catalog;
            self.read.judged_at = Instant::now();
            let verdict = catalog.try_resolve(self.sql.shape.names.to_vec(), &pool.login).await;
            self.effects = verdict.map(|verdict| verdict.effects | self.sql.effects);
            effects =
                self.effects.or_else(|| Some(catalog.last_verdict(&self.sql.shape)?.0.effects | self.sql.effects));
        }
        let Some(effects) = effects else { return false };
        self.settings = self.settings.as_seen_by(effects);
        self.read.effects = effects;
        self.sql.is_pure_read(effects)
    }

    async fn merge(mut self, pool: &Arc<Pool>, cache: &Arc<Cache>, claim: &mut Claim<'_>) -> Result<Admitted, PgError> {
        let is_pure = self.judge(pool).await;
        if is_pure && self.suits_lane(claim) {
            return self.batch(pool, cache, claim, Instant::now()).await;
        }
        let (policy, effects) = (self.policy, self.effects);
        let wanted = self.wanted(pool);
        // An old verdict is good enough to keep answering through an outage, but not to run anything.
        if let Some(reply) = policy.filter(|_| is_pure).and_then(|_| cache.look_up(&wanted, effects.is_some())) {
            return Ok(Admitted::Shared(reply));
        }
        let obstacle = match effects {
            None => Some(Bypass::NoVerdict),
            Some(_) if !is_pure => Some(Bypass::NotAPureRead),
            Some(_) => (!wanted.sql.shape.pace.may_share()).then_some(Bypass::ResultTooLarge),
        };
        if obstacle.is_some() || policy.is_none() {
            claim.pass_gates().await?;
        }
        let Some(reason) = obstacle else { return share(wanted, cache, claim).await };
        policy.into_iter().for_each(|_| cache.bypassed(&wanted.sql, reason));
        claim.lease(&wanted.settings).await.map(Admitted::alone)
    }
}

async fn share(wanted: Wanted, cache: &Arc<Cache>, claim: &mut Claim<'_>) -> Result<Admitted, PgError> {
    if wanted.policy.is_none() && !wanted.pool.config.pool.merge {
        return claim.lease(&wanted.settings).await.map(Admitted::alone);
    }
    Ok(match cache.fetch(&wanted, claim).await? {
        Fetched::Reply(reply) => Admitted::Shared(reply),
        Fetched::Alone(lease) => Admitted::alone(lease),
    })
}
