//! SET commands that the server has accepted lately, and what came of them, so that they need not be sent again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use crate::session::Settings;

const MAX_AGE: Duration = Duration::from_secs(60);
const MAX_ENTRIES: u64 = 10_000;
const MAX_TEXT_LEN: usize = 512;
/// The settings that can change whether a SET is allowed, or what it means.
const CONTEXT: [&str; 5] =
    ["role", "session_authorization", "client_encoding", "standard_conforming_strings", "datestyle"];

#[derive(Clone, Debug)]
pub struct SetOutcome {
    pub name: Box<str>,
    pub value: Vec<u8>,
}

pub struct KnownSettings {
    outcomes: Cache<Vec<u8>, (Arc<[SetOutcome]>, Instant)>,
    /// For custom settings: whether nothing defines it, so that it takes any value as written.
    is_free_form: Cache<Box<str>, (bool, Instant)>,
}

impl Default for KnownSettings {
    fn default() -> Self {
        Self {
            outcomes: Cache::with_weighter(8, MAX_ENTRIES, quick_cache::UnitWeighter),
            is_free_form: Cache::with_weighter(8, MAX_ENTRIES, quick_cache::UnitWeighter),
        }
    }
}

fn key(text: &[u8], before: &Settings) -> Vec<u8> {
    let parts: Vec<_> = CONTEXT.iter().map(|name| before.get(name).unwrap_or_default()).chain([text]).collect();
    parts.join(&0)
}

impl KnownSettings {
    pub fn outcome(&self, text: &[u8], before: &Settings, now: Instant) -> Option<Arc<[SetOutcome]>> {
        self.outcomes.get(&key(text, before)).filter(|(_, at)| now < *at + MAX_AGE).map(|known| known.0)
    }

    pub fn learn(&self, text: &[u8], before: &Settings, outcomes: Vec<SetOutcome>) {
        if text.len() <= MAX_TEXT_LEN {
            self.outcomes.insert(key(text, before), (outcomes.into(), Instant::now()));
        }
    }

    pub fn is_free_form(&self, name: &str, now: Instant) -> Option<bool> {
        self.is_free_form.get(name).filter(|(_, at)| now < *at + MAX_AGE).map(|known| known.0)
    }

    pub fn learn_form(&self, name: &str, is_free_form: bool) {
        self.is_free_form.insert(name.into(), (is_free_form, Instant::now()));
    }
}
