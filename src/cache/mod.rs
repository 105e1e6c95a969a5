//! Stops stampedes: merges identical reads that are waiting, and keeps the results of those that ask for it.
//!
//! A merged read joins only an execution that has not been sent, so it is never stale. A cached one is never older
//! than its `ttl` and `stale`, nor than its client's own last write.

mod bypass;
mod flights;
mod key;
mod lifetime;
mod tiers;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
pub use bypass::Bypass;
use flights::{Flights, Leader, Outcome, Role, Sent};
use key::Key;
pub use lifetime::Policy;
use lifetime::{Freshness, Lifetime};
use metrics::{Counter, Gauge, counter, gauge};
use parking_lot::Mutex;
use quick_cache::Weighter;
use tiers::Tiers;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::admission::Bucket;
use crate::config::CacheConfig;
use crate::pool::{Claim, Lease, Pool, Read, Reply};
use crate::protocol::PgError;
use crate::session::Settings;
use crate::sql::{Kind, Sql};

/// The largest result that merged reads share.
const MAX_MERGED_REPLY: usize = 4 << 20;
/// After this many executions that were lost with their backend, a reader goes alone.
const MAX_LOSSES: usize = 3;
/// Large results that have left the cache, or were never in it, and that slow clients have yet to read.
const MAX_UNREAD: usize = 32 << 20;
const LARGE_REPLY: usize = 64 << 10;
const ENTRY_OVERHEAD: usize = 256;

struct Entry {
    reply: Arc<Reply>,
    /// What it was kept under. A reload may have changed that.
    policy: Policy,
    lifetime: Lifetime,
    /// It reflects every commit before this.
    as_of: Instant,
    is_refreshing: AtomicBool,
}

#[derive(Clone, Copy, Default)]
pub struct Contents {
    pub entries: u64,
    /// Those of them that are too old to serve, and wait to be evicted.
    pub expired: u64,
    pub bytes: u64,
}

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Arc<Entry>> for BySize {
    fn weight(&self, key: &Key, entry: &Arc<Entry>) -> u64 {
        (ENTRY_OVERHEAD + key.size() + entry.reply.messages.capacity()) as u64
    }
}

pub struct Cache {
    config: ArcSwap<CacheConfig>,
    /// Spares reads a look at the settings.
    has_rules: AtomicBool,
    entries: quick_cache::sync::Cache<Key, Arc<Entry>, BySize, foldhash::fast::RandomState>,
    flights: Arc<Flights>,
    large_replies: Mutex<Vec<Weak<Reply>>>,
    hits: Counter,
    stale_hits: Counter,
    misses: Counter,
    refreshes: Counter,
    merged: Counter,
    bytes: Gauge,
    log: Bucket,
}

/// A pure read, with all that is needed to run it for others too.
#[derive(Clone)]
pub struct Wanted {
    pub pool: Arc<Pool>,
    pub settings: Settings,
    pub sql: Sql,
    pub read: Read,
    /// `None` for a read that may only be merged.
    pub policy: Option<Policy>,
    /// The reader must see every commit before this.
    pub not_before: Option<Instant>,
    /// The reader is in a transaction, where it can go on with a suspended portal.
    pub keeps_portal: bool,
}

pub enum Fetched {
    Reply(Arc<Reply>),
    /// Nobody else wants it, so the reader runs it as any other request.
    Alone(Lease),
}

/// A reader's way to a backend.
struct Turn<'a, 'pool> {
    claim: &'a mut Claim<'pool>,
    needs_token: bool,
}

impl Turn<'_, '_> {
    async fn lease(&mut self, settings: &Settings) -> Result<Lease, PgError> {
        if std::mem::take(&mut self.needs_token) {
            self.claim.pass_gates().await?;
        }
        self.claim.lease(settings).await
    }
}

impl Cache {
    pub fn new(config: &CacheConfig) -> Arc<Self> {
        // One shard, so that an entry may be as large as the settings allow.
        let options = quick_cache::OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(1024)
            .weight_capacity(config.max_size as u64)
            .build();
        Arc::new(Self {
            entries: quick_cache::sync::Cache::with_options(
                options.expect("the options are complete"),
                BySize,
                Default::default(),
                Default::default(),
            ),
            config: ArcSwap::from_pointee(config.clone()),
            has_rules: (!config.rules.is_empty()).into(),
            flights: Arc::default(),
            large_replies: Mutex::default(),
            hits: counter!("pgsluice_cache_hits_total"),
            stale_hits: counter!("pgsluice_cache_stale_hits_total"),
            misses: counter!("pgsluice_cache_misses_total"),
            refreshes: counter!("pgsluice_cache_refreshes_total"),
            merged: counter!("pgsluice_merged_reads_total"),
            bytes: gauge!("pgsluice_cache_bytes"),
            log: Bucket::for_log(),
        })
    }

    pub fn reload(&self, config: &CacheConfig) {
        self.config.store(Arc::new(config.clone()));
        self.has_rules.store(!config.rules.is_empty(), Relaxed);
        self.entries.set_capacity(config.max_size as u64);
        self.bytes.set(self.entries.weight() as f64);
    }

    /// What the hint of a statement that is about to run asks for, or else the first rule that matches it.
    #[inline]
    pub fn policy(&self, sql: &Sql) -> Option<Policy> {
        let hints = sql.hints.as_deref();
        if hints.is_some_and(|hints| hints.is_flawed || (hints.stale.is_some() && hints.ttl.is_none())) {
            self.bypassed(sql, Bypass::HintNotUnderstood);
        }
        let (ttl, stale) = match hints.and_then(|hints| Some((hints.ttl?, hints.stale.unwrap_or_default()))) {
            Some(hinted) => hinted,
            // A rule also matches the writes to its table, which ask for nothing.
            None if sql.shape.kind != Kind::Read || !self.has_rules.load(Relaxed) => return None,
            None => self
                .config
                .load()
                .rules
                .iter()
                .find(|rule| rule.pattern.matches(&sql.shape))
                .map(|rule| (rule.ttl, rule.stale))?,
        };
        let most = self.config.load().max_ttl;
        Some(Policy { ttl: ttl.min(most), stale: stale.min(most) }).filter(|policy| !policy.ttl.is_zero())
    }

    /// Tells the operator why a statement that asked for the cache did not get it.
    pub fn bypassed(&self, sql: &Sql, reason: Bypass) {
        let reason = reason.label();
        counter!("pgsluice_cache_bypassed_total", "reason" => reason).increment(1);
        if self.log.take(Instant::now()).is_ok() {
            tracing::info!(reason, shape = ?sql.shape.label(), "a statement was not cached");
        }
    }

    /// Ends the use of every entry of a pool's database. Fills that are under way are not kept either.
    pub fn drop_entries(&self, pool: &Pool) {
        pool.site.catalog.invalidate();
        self.retain(|id| id != pool.id);
    }

    /// Frees what is cached for any other pool, which nobody can read any more.
    pub fn keep_only(&self, pools: &[Arc<Pool>]) {
        let ids: HashSet<_> = pools.iter().map(|pool| pool.id).collect();
        self.retain(|pool| ids.contains(&pool));
    }

    fn retain(&self, is_kept: impl Fn(u64) -> bool) {
        self.entries.retain(|key, _| is_kept(key.pool));
        self.bytes.set(self.entries.weight() as f64);
    }

    /// By the id of their pool.
    pub fn contents(&self) -> HashMap<u64, Contents> {
        let (now, mut pools) = (Instant::now(), HashMap::<_, Contents>::new());
        for (key, entry) in self.entries.iter() {
            let contents = pools.entry(key.pool).or_default();
            contents.entries += 1;
            contents.expired += u64::from(entry.lifetime.freshness(now, || 1.0) == Freshness::Unusable);
            contents.bytes += BySize.weight(&key, &entry);
        }
        pools
    }

    /// An entry that the reader may be given. Starts its refresh if that is due, and `may_run`.
    pub fn look_up(self: &Arc<Self>, wanted: &Wanted, may_run: bool) -> Option<Arc<Reply>> {
        let key = Key::new(&wanted.pool, &wanted.settings, &wanted.read);
        let is_current = |entry: &Arc<Entry>| {
            wanted.tiers().is_some_and(|tiers| tiers.own == entry.policy)
                && Some(entry.as_of) >= wanted.not_before
                && entry.lifetime.sent >= wanted.pool.site.catalog.changed_at()
        };
        let entry = self.entries.get(&key).filter(is_current)?;
        let freshness = entry.lifetime.freshness(Instant::now(), rand::random);
        let is_due = match freshness {
            Freshness::Unusable => return None,
            Freshness::Stale => true,
            Freshness::Ageing => self.config.load().refresh_ahead,
            Freshness::Fresh => false,
        };
        (if freshness == Freshness::Stale { &self.stale_hits } else { &self.hits }).increment(1);
        if is_due && may_run && wanted.pool.site.server.is_available() && !entry.is_refreshing.swap(true, Relaxed) {
            tokio::spawn(self.clone().refresh(wanted.clone(), entry.clone()));
        }
        Some(entry.reply.clone())
    }

    async fn refresh(self: Arc<Self>, wanted: Wanted, old: Arc<Entry>) {
        const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
        self.refreshes.increment(1);
        // Any later, its result would be too old to keep. It still goes on for clients that wait for it.
        let limit = wanted.policy.map_or(Duration::ZERO, |policy| policy.ttl + policy.stale);
        if timeout(limit, self.fill(&wanted)).await != Ok(true) {
            sleep(PAUSE_AFTER_FAILURE).await;
            old.is_refreshing.store(false, Relaxed);
        }
    }

    /// Runs a read at low priority, for no client. Returns whether its result was kept.
    pub async fn fill(self: &Arc<Self>, wanted: &Wanted) -> bool {
        let claim = wanted.pool.claim(Some(&wanted.sql), &wanted.settings, Instant::now());
        let (class, turn) = (claim.class_number(), &mut Turn { claim: &mut claim.in_background(), needs_token: true });
        matches!(self.share(wanted, turn, class).await, Ok(Ok(Fetched::Reply(reply))) if self.flaw(&reply).is_none())
    }

    /// Gets a read's result from an execution that others share, or else a backend to run it on.
    /// A merged read must have its token. Of the readers of a cached one, only the one that fills takes one, here.
    pub async fn fetch(self: &Arc<Self>, wanted: &Wanted, claim: &mut Claim<'_>) -> Result<Fetched, PgError> {
        let is_cached = wanted.policy.is_some();
        self.misses.increment(is_cached.into());
        let (class, turn) = (claim.class_number(), &mut Turn { claim, needs_token: is_cached });
        let shared = self.share(wanted, turn, class).await?;
        let flaw = match &shared {
            Ok(Fetched::Reply(reply)) => self.flaw(reply),
            other => other.as_ref().err().copied(),
        };
        flaw.filter(|_| is_cached).into_iter().for_each(|reason| self.bypassed(&wanted.sql, reason));
        match shared {
            Ok(Fetched::Reply(reply)) if !(reply.is_partial && wanted.keeps_portal) => Ok(Fetched::Reply(reply)),
            Ok(alone @ Fetched::Alone(_)) => Ok(alone),
            _ => turn.lease(&wanted.settings).await.map(Fetched::Alone),
        }
    }

    /// Why a reply cannot be kept.
    fn flaw(&self, reply: &Reply) -> Option<Bypass> {
        let is_too_large = reply.messages.len() > self.config.load().max_entry_size;
        [
            (reply.is_error, Bypass::Error),
            (reply.is_partial, Bypass::PartialResult),
            (is_too_large, Bypass::ResultTooLarge),
        ]
        .into_iter()
        .find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// Leads or follows an execution. The inner error says why there is none to share.
    async fn share(
        self: &Arc<Self>,
        wanted: &Wanted,
        turn: &mut Turn<'_, '_>,
        class: usize,
    ) -> Result<Result<Fetched, Bypass>, PgError> {
        let (key, mut losses) = (Key::new(&wanted.pool, &wanted.settings, &wanted.read), 0);
        while losses < MAX_LOSSES {
            let outcome = match self.flights.join(&key, class, wanted.joins_fills_sent_after(), wanted.not_before) {
                Role::Follower(outcome) => {
                    outcome.await.inspect(|outcome| self.merged.increment(matches!(outcome, Outcome::Reply(_)).into()))
                }
                Role::Leader(leader) => {
                    let lease = turn.lease(&wanted.settings).await?;
                    let tiers = wanted.tiers();
                    let (sent, is_followed) =
                        leader.seal(|now, write| tiers.map_or(Duration::ZERO, |tiers| tiers.upstream_age(now, write)));
                    if !is_followed && tiers.is_none() {
                        return Ok(Ok(Fetched::Alone(lease)));
                    }
                    self.launch(leader, lease, &key, wanted, tiers, sent).await
                }
            };
            match outcome {
                Ok(Outcome::Reply(reply)) => return Ok(Ok(Fetched::Reply(reply))),
                Ok(Outcome::Alone(reason)) => return Ok(Err(reason)),
                // However many leaders give up in turn, the rest stay together for as long as they may wait.
                Err(_) if !turn.claim.is_overdue() => {}
                _ => losses += 1,
            }
        }
        Ok(Err(Bypass::Error))
    }

    fn launch(
        self: &Arc<Self>,
        leader: Leader,
        lease: Lease,
        key: &Key,
        wanted: &Wanted,
        tiers: Option<Tiers>,
        sent: Sent,
    ) -> oneshot::Receiver<Outcome> {
        let read = match tiers.and_then(|tiers| tiers.hint(sent.at - sent.as_of)) {
            Some(hint) => wanted.read.with_suffix(hint.as_bytes(), &wanted.pool),
            None => wanted.read.clone(),
        };
        let max_reply = match tiers {
            _ if self.unread_bytes() > MAX_UNREAD => LARGE_REPLY,
            Some(_) => self.config.load().max_entry_size.max(MAX_MERGED_REPLY),
            None => MAX_MERGED_REPLY,
        };
        let (cache, key) = (self.clone(), key.clone());
        leader.launch(lease, read, wanted.settings.clone(), max_reply, move |reply| {
            if reply.messages.len() > LARGE_REPLY {
                cache.large_replies.lock().push(Arc::downgrade(reply));
            }
            tiers.into_iter().for_each(|tiers| cache.keep(key.clone(), reply, tiers.own, sent));
        })
    }

    fn unread_bytes(&self) -> usize {
        let mut replies = self.large_replies.lock();
        replies.retain(|reply| reply.strong_count() > 0);
        let bytes: usize = replies.iter().filter_map(Weak::upgrade).map(|reply| reply.messages.capacity()).sum();
        bytes.saturating_sub(self.entries.weight() as usize)
    }

    fn keep(&self, key: Key, reply: &Arc<Reply>, policy: Policy, sent: Sent) {
        // A fill that was overtaken must not replace a newer one.
        if self.flaw(reply).is_none() && self.entries.peek(&key).is_none_or(|entry| entry.lifetime.sent < sent.at) {
            let lifetime =
                Lifetime::new(policy, sent.at, Instant::now(), self.config.load().ttl_jitter * rand::random::<f64>());
            let entry =
                Entry { reply: reply.clone(), policy, lifetime, as_of: sent.as_of, is_refreshing: false.into() };
            self.entries.insert(key, Arc::new(entry));
            self.bytes.set(self.entries.weight() as f64);
        }
    }
}

impl Wanted {
    fn tiers(&self) -> Option<Tiers> {
        Some(Tiers::new(self.policy?, self.pool.site.server.is_pooler()))
    }

    /// A cached read may wait for a fill that is under way, if its result would be good enough.
    fn joins_fills_sent_after(&self) -> Option<Instant> {
        let (ttl, now) = (self.tiers()?.own.ttl, Instant::now());
        Some(now.checked_sub(ttl).unwrap_or(now).max(self.pool.site.catalog.changed_at()))
    }
}
