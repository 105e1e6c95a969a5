//! The settings of the result cache.

use std::collections::BTreeMap;
use std::time::Duration;

use super::database::session_settings;
use super::setting::{Located, Rows, Setting, dotted, entries};
use super::value::{Given, Size, given};
use crate::sql::Pattern;

#[derive(Clone, Debug, PartialEq)]
pub struct CacheConfig {
    pub max_size: usize,
    pub max_entry_size: usize,
    pub max_ttl: Duration,
    pub ttl_jitter: f64,
    pub refresh_ahead: bool,
    pub rules: Vec<CacheRule>,
    pub warm: Vec<WarmStatement>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CacheRule {
    pub pattern: Pattern,
    pub ttl: Duration,
    pub stale: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WarmStatement {
    pub database: String,
    pub user: String,
    pub statement: String,
    /// The startup settings of the clients that will read it.
    pub settings: Vec<(String, Vec<u8>)>,
}

entries! {
    pub struct CacheEntry {
        /// The memory for all entries.
        max_size: Option<Given<Size>>,
        /// A larger result is not kept. At most half of `max_size` counts.
        max_entry_size: Option<Given<Size>>,
        /// Caps any `ttl` and `stale`.
        max_ttl: Option<Given<Duration>>,
        /// A lifetime is drawn between ttl × (1 − jitter) and ttl.
        ttl_jitter: Option<Given<f64>>,
        /// Refreshes an entry that is in use before it expires.
        refresh_ahead: Option<Given<bool>>,
        /// Statements to cache without a hint.
        rules: Option<Vec<RuleEntry>>,
        /// Entries to fill at start, before `/readyz` says ready.
        warm: Option<Vec<WarmEntry>>,
    }

    struct RuleEntry {
        /// A run of whole words of the statement, such as `FROM products`.
        r#match: Given<Pattern>,
        /// How long a result is fresh.
        ttl: Given<Duration>,
        /// How much longer it may be served while it is refreshed.
        stale: Option<Given<Duration>>,
    }

    struct WarmEntry {
        /// The name that its clients ask for.
        database: Given<String>,
        /// The user of its clients.
        user: Given<String>,
        /// The statement as its clients send it.
        statement: Given<String>,
        /// The startup settings of its clients.
        settings: Option<BTreeMap<Given<String>, Given<String>>>,
    }
}

impl Default for CacheConfig {
    fn default() -> Self {
        Self {
            max_size: 64 << 20,
            max_entry_size: 1 << 20,
            max_ttl: Duration::from_secs(3600),
            ttl_jitter: 0.3,
            refresh_ahead: true,
            rules: Vec::new(),
            warm: Vec::new(),
        }
    }
}

impl Setting for CacheConfig {
    type Patch = Located<CacheEntry>;

    fn apply(&mut self, Located { value: patch, .. }: Self::Patch) {
        let rule = |entry: &RuleEntry| CacheRule {
            pattern: entry.r#match.0.clone(),
            ttl: entry.ttl.0,
            stale: given(&entry.stale).unwrap_or_default(),
        };
        let warm = |entry: &WarmEntry| WarmStatement {
            database: entry.database.0.clone(),
            user: entry.user.0.clone(),
            statement: entry.statement.0.clone(),
            settings: session_settings(&entry.settings).collect(),
        };
        self.max_size = Size(self.max_size).patched(&patch.max_size).0;
        self.max_entry_size = Size(self.max_entry_size).patched(&patch.max_entry_size).0.min(self.max_size / 2);
        self.max_ttl = self.max_ttl.patched(&patch.max_ttl);
        self.ttl_jitter = self.ttl_jitter.patched(&patch.ttl_jitter);
        self.refresh_ahead = self.refresh_ahead.patched(&patch.refresh_ahead);
        self.rules.extend(patch.rules.iter().flatten().map(rule));
        self.warm.extend(patch.warm.iter().flatten().map(warm));
    }

    fn list(&self, key: &str, rows: &mut Rows) {
        Size(self.max_size).list(&dotted(key, "max_size"), rows);
        Size(self.max_entry_size).list(&dotted(key, "max_entry_size"), rows);
        self.max_ttl.list(&dotted(key, "max_ttl"), rows);
        self.ttl_jitter.list(&dotted(key, "ttl_jitter"), rows);
        self.refresh_ahead.list(&dotted(key, "refresh_ahead"), rows);
    }
}
