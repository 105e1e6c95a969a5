//! The settings of the result cache.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::value::{Given, Size, given};
use crate::sql::Pattern;

#[derive(Clone, Debug)]
pub struct CacheConfig {
    pub max_size: usize,
    pub max_entry_size: usize,
    pub max_ttl: Duration,
    pub ttl_jitter: f64,
    pub refresh_ahead: bool,
    pub rules: Vec<CacheRule>,
    pub warm: Vec<WarmStatement>,
}

#[derive(Clone, Debug)]
pub struct CacheRule {
    pub pattern: Pattern,
    pub ttl: Duration,
    pub stale: Duration,
}

#[derive(Clone, Debug)]
pub struct WarmStatement {
    pub database: String,
    pub user: String,
    pub statement: String,
    /// The startup settings of the clients that will read it.
    pub settings: Vec<(String, Vec<u8>)>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CacheEntry {
    max_size: Option<Given<Size>>,
    max_entry_size: Option<Given<Size>>,
    max_ttl: Option<Given<Duration>>,
    ttl_jitter: Option<Given<f64>>,
    refresh_ahead: Option<Given<bool>>,
    rules: Option<Vec<RuleEntry>>,
    warm: Option<Vec<WarmEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleEntry {
    r#match: Given<Pattern>,
    ttl: Given<Duration>,
    stale: Option<Given<Duration>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WarmEntry {
    database: Given<String>,
    user: Given<String>,
    statement: Given<String>,
    settings: Option<BTreeMap<Given<String>, Given<String>>>,
}

impl CacheEntry {
    pub fn resolve(&self) -> Result<CacheConfig, String> {
        let rule = |entry: &RuleEntry| CacheRule {
            pattern: entry.r#match.0.clone(),
            ttl: entry.ttl.0,
            stale: given(&entry.stale).unwrap_or_default(),
        };
        let warm = |entry: &WarmEntry| WarmStatement {
            database: entry.database.0.clone(),
            user: entry.user.0.clone(),
            statement: entry.statement.0.clone(),
            settings: entry
                .settings
                .iter()
                .flatten()
                .map(|(name, value)| (name.0.to_lowercase(), value.0.clone().into()))
                .collect(),
        };
        let max_size = given(&self.max_size).map_or(64 << 20, |size| size.0);
        let config = CacheConfig {
            max_size,
            max_entry_size: given(&self.max_entry_size).map_or(1 << 20, |size| size.0).min(max_size / 2),
            max_ttl: given(&self.max_ttl).unwrap_or(Duration::from_secs(3600)),
            ttl_jitter: given(&self.ttl_jitter).unwrap_or(0.3),
            refresh_ahead: given(&self.refresh_ahead).unwrap_or(true),
            rules: self.rules.iter().flatten().map(rule).collect(),
            warm: self.warm.iter().flatten().map(warm).collect(),
        };
        if config.ttl_jitter >= 1.0 { Err("cache.ttl_jitter must be below 1".into()) } else { Ok(config) }
    }
}
