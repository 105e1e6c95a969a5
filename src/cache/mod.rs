//! Stops stampedes: merges identical reads that are waiting, and keeps the results of those that ask for it.
//!
//! A merged read joins only an execution that has not been sent, so it is never stale. A cached one is never older
//! than its `ttl` and `stale`, nor than its client's own last write.

mod flights;
mod key;
mod lifetime;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use flights::{Flights, Leader, Role};
use key::Key;
pub use lifetime::Policy;
use lifetime::{Freshness, Lifetime};
use metrics::{Counter, Gauge, counter, gauge};

use crate::admission::Bucket;
use crate::config::CacheConfig;
use crate::pool::{Claim, Lease, Pool, Read, Reply};
use crate::protocol::PgError;
use crate::session::Settings;
use crate::sql::Sql;

/// The largest result that merged reads share.
const MAX_MERGED_REPLY: usize = 4 << 20;
/// After this many executions that were lost with their leader or their backend, a reader goes alone.
const MAX_TRIES: usize = 8;
const ENTRY_OVERHEAD: usize = 256;

struct Entry {
    reply: Arc<Reply>,
    lifetime: Lifetime,
    /// It reflects every commit before this.
    as_of: Instant,
    is_refreshing: AtomicBool,
}

#[derive(Clone)]
struct BySize;

impl quick_cache::Weighter<Key, Arc<Entry>> for BySize {
    fn weight(&self, key: &Key, entry: &Arc<Entry>) -> u64 {
        (ENTRY_OVERHEAD + key.size() + entry.reply.messages.capacity()) as u64
    }
}

pub struct Cache {
    config: CacheConfig,
    entries: quick_cache::sync::Cache<Key, Arc<Entry>, BySize, foldhash::fast::RandomState>,
    flights: Arc<Flights>,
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
}

pub enum Fetched {
    Reply(Arc<Reply>),
    /// Nobody else wants it, so the reader runs it as any other request.
    Alone(Lease),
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
            config: config.clone(),
            flights: Arc::default(),
            hits: counter!("pgsluice_cache_hits_total"),
            stale_hits: counter!("pgsluice_cache_stale_hits_total"),
            misses: counter!("pgsluice_cache_misses_total"),
            refreshes: counter!("pgsluice_cache_refreshes_total"),
            merged: counter!("pgsluice_merged_reads_total"),
            bytes: gauge!("pgsluice_cache_bytes"),
            log: Bucket::for_log(),
        })
    }

    /// What a statement's hint, or else the first rule that matches it, asks for.
    #[inline]
    pub fn policy(&self, sql: &Sql) -> Option<Policy> {
        let hints = sql.hints.as_deref();
        if hints.is_some_and(|hints| hints.is_flawed) {
            self.bypassed(sql, "hint_not_understood");
        }
        let (ttl, stale) = match hints.and_then(|hints| Some((hints.ttl?, hints.stale.unwrap_or_default()))) {
            Some(hinted) => hinted,
            None => self
                .config
                .rules
                .iter()
                .find(|rule| rule.pattern.matches(&sql.shape))
                .map(|rule| (rule.ttl, rule.stale))?,
        };
        let most = self.config.max_ttl;
        (!ttl.is_zero()).then_some(Policy { ttl: ttl.min(most), stale: stale.min(most) })
    }

    /// Tells the operator why a statement that asked for the cache did not get it.
    pub fn bypassed(&self, sql: &Sql, reason: &'static str) {
        counter!("pgsluice_cache_bypassed_total", "reason" => reason).increment(1);
        if self.log.take(Instant::now()).is_ok() {
            tracing::info!(reason, shape = ?sql.shape.label(), "a statement was not cached");
        }
    }

    /// Drops a pool's entries. Fills that are under way are not kept either.
    pub fn drop_entries(&self, pool: &Pool) {
        pool.site.catalog.invalidate();
        self.entries.retain(|key, _| key.pool != pool.id);
    }

    /// An entry that the reader may be given. Starts its refresh if that is due.
    pub fn look_up(self: &Arc<Self>, wanted: &Wanted, now: Instant) -> Option<Arc<Reply>> {
        let key = Key::new(&wanted.pool, &wanted.settings, &wanted.read);
        let is_current = |entry: &Arc<Entry>| {
            Some(entry.as_of) >= wanted.not_before && entry.lifetime.sent >= wanted.pool.site.catalog.changed_at()
        };
        let entry = self.entries.get(&key).filter(is_current)?;
        let freshness = entry.lifetime.freshness(now, rand::random);
        let is_due = match freshness {
            Freshness::Unusable => return None,
            Freshness::Stale => true,
            Freshness::Ageing => self.config.refresh_ahead,
            Freshness::Fresh => false,
        };
        (if freshness == Freshness::Stale { &self.stale_hits } else { &self.hits }).increment(1);
        if is_due && wanted.pool.site.server.is_available() && !entry.is_refreshing.swap(true, Relaxed) {
            tokio::spawn(self.clone().refresh(wanted.clone(), entry.clone()));
        }
        Some(entry.reply.clone())
    }

    async fn refresh(self: Arc<Self>, wanted: Wanted, old: Arc<Entry>) {
        const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
        self.refreshes.increment(1);
        if !self.fill(&wanted).await {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            old.is_refreshing.store(false, Relaxed);
        }
    }

    /// Runs a read at low priority, for no client. Returns whether it succeeded.
    pub async fn fill(self: &Arc<Self>, wanted: &Wanted) -> bool {
        let mut claim = wanted.pool.claim(Some(&wanted.sql), &wanted.settings, Instant::now());
        let class = claim.class_number();
        claim = claim.in_background();
        matches!(self.share(wanted, &mut claim, class, true).await, Ok(Fetched::Reply(reply)) if !reply.is_error)
    }

    /// Gets a read's result from an execution that others share, or else a backend to run it on.
    /// Only a leader takes tokens, and only if `needs_token`.
    pub async fn fetch(
        self: &Arc<Self>,
        wanted: &Wanted,
        claim: &mut Claim<'_>,
        needs_token: bool,
    ) -> Result<Fetched, PgError> {
        self.misses.increment(wanted.policy.is_some().into());
        self.share(wanted, claim, claim.class_number(), needs_token).await
    }

    async fn share(
        self: &Arc<Self>,
        wanted: &Wanted,
        claim: &mut Claim<'_>,
        class: usize,
        mut needs_token: bool,
    ) -> Result<Fetched, PgError> {
        let key = Key::new(&wanted.pool, &wanted.settings, &wanted.read);
        let mut lease = async || {
            if std::mem::take(&mut needs_token) {
                claim.pass_gates().await?;
            }
            claim.lease(&wanted.settings).await
        };
        for _ in 0..MAX_TRIES {
            let outcome = match self.flights.join(&key, class, wanted.joins_fills_sent_after()) {
                Role::Follower(outcome) => {
                    outcome.await.inspect(|outcome| self.merged.increment(outcome.is_some().into()))
                }
                Role::Leader(leader) => {
                    let lease = lease().await?;
                    let (sent, is_followed) = leader.seal();
                    if !is_followed && wanted.policy.is_none() {
                        return Ok(Fetched::Alone(lease));
                    }
                    self.launch(leader, lease, &key, wanted, sent).await
                }
            };
            match outcome {
                Ok(Some(reply)) => return Ok(Fetched::Reply(reply)),
                Ok(None) => break,
                Err(_) => {}
            }
        }
        wanted.policy.into_iter().for_each(|_| self.bypassed(&wanted.sql, "result_too_large_or_lost"));
        lease().await.map(Fetched::Alone)
    }

    fn launch(
        self: &Arc<Self>,
        leader: Leader,
        lease: Lease,
        key: &Key,
        wanted: &Wanted,
        sent: Instant,
    ) -> tokio::sync::oneshot::Receiver<flights::Outcome> {
        let Some(policy) = wanted.policy else {
            return leader.launch(lease, wanted.read.clone(), wanted.settings.clone(), MAX_MERGED_REPLY, |_| {});
        };
        let (read, policy, upstream_age) = wanted.for_tier(policy, wanted.pool.site.server.is_pooler(), sent);
        let (cache, key) = (self.clone(), key.clone());
        let keep = move |reply: &Arc<Reply>| {
            if !reply.is_error && !reply.is_partial && reply.messages.len() <= cache.config.max_entry_size {
                let lifetime =
                    Lifetime::new(policy, sent, Instant::now(), cache.config.ttl_jitter * rand::random::<f64>());
                let as_of = sent.checked_sub(upstream_age).unwrap_or(sent);
                // A fill that was overtaken must not replace a newer one.
                if cache.entries.peek(&key).is_none_or(|entry| entry.lifetime.sent < sent) {
                    cache.entries.insert(
                        key,
                        Arc::new(Entry {
                            reply: reply.clone(),
                            lifetime,
                            as_of,
                            is_refreshing: AtomicBool::new(false),
                        }),
                    );
                }
                cache.bytes.set(cache.entries.weight() as f64);
            }
        };
        leader.launch(lease, read, wanted.settings.clone(), self.config.max_entry_size.max(MAX_MERGED_REPLY), keep)
    }
}

impl Wanted {
    fn has_written_within(&self, policy: Policy, now: Instant) -> bool {
        self.not_before.is_some_and(|write| write + policy.ttl + policy.stale > now)
    }

    /// A cached read may wait for a fill that is under way, if its result would be good enough.
    fn joins_fills_sent_after(&self) -> Option<Instant> {
        let (policy, now) = (self.policy?, Instant::now());
        let oldest = now.checked_sub(policy.ttl).unwrap_or(now).max(self.pool.site.catalog.changed_at());
        // Behind another pooler, a fill can be older than when it was sent.
        let is_writer = self.has_written_within(policy, now) && self.pool.site.server.is_pooler();
        (!is_writer).then_some(oldest.max(self.not_before.unwrap_or(oldest)))
    }

    /// Where the server is another pgsluice, each tier gets half of the `ttl` and of `stale`.
    /// Returns what to send, our own policy, and how old the server's answer may be.
    fn for_tier(&self, policy: Policy, is_behind_pooler: bool, now: Instant) -> (Read, Policy, Duration) {
        if !is_behind_pooler {
            return (self.read.clone(), policy, Duration::ZERO);
        }
        let half = Policy { ttl: policy.ttl / 2, stale: policy.stale / 2 };
        // The other tier does not know of this reader's writes.
        let theirs = if self.has_written_within(half, now) {
            Policy { ttl: Duration::ZERO, stale: Duration::ZERO }
        } else {
            half
        };
        let hint = format!("\n/* pgsluice: ttl={}ms stale={}ms */", theirs.ttl.as_millis(), theirs.stale.as_millis());
        (self.read.with_suffix(hint.as_bytes(), &self.pool), half, theirs.ttl + theirs.stale)
    }
}
