//! The prepared statements of one client: named, unnamed and SQL-level, in one namespace as in PostgreSQL.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::Settings;
use crate::protocol::Description;
use crate::protocol::frontend::Parse;
use crate::sql::{Dialect, Shapes, Sql};

/// Past this, a client's further statements are left on its backend, which it then keeps.
const MAX_CLIENT_BYTES: usize = 16 << 20;
/// The same past this, while the different texts of all clients' statements take more than `MAX_HELD_BYTES`.
const SURE_CLIENT_BYTES: usize = 1 << 20;
const MAX_HELD_BYTES: usize = 64 << 20;
const STATEMENT_OVERHEAD: usize = 1024;
const SHARED_BYTES: u64 = 16 << 20;
/// In a second. Fewer would not repay a server-side statement, which the server plans six times before it keeps a plan.
const OFTEN: u32 = 16;

static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A statement's text and declared parameter types, shared by the clients that prepare it.
#[derive(Debug)]
pub struct Text {
    pub text: Box<[u8]>,
    pub types: Box<[u8]>,
    pub sql: Sql,
    dialect: Dialect,
    hash: u64,
    /// What the server last said of it, under which settings, and when.
    verified: Mutex<Option<(Description, Settings, Instant)>>,
    /// How often it has run in a batch, and since when.
    runs: Mutex<Option<(u32, Instant)>>,
    /// The clients' named statements that have it.
    holders: AtomicUsize,
}

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.types == other.types
    }
}

impl Eq for Text {}

impl Hash for Text {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.hash.hash(state);
    }
}

impl Text {
    /// Records the server's answer, and returns it, sharing its memory with the last one if it is the same.
    pub fn verify(&self, description: Description, settings: &Settings, now: Instant) -> Description {
        let mut verified = self.verified.lock();
        let description = verified.take().map(|last| last.0).filter(|last| *last == description).unwrap_or(description);
        *verified = Some((description.clone(), settings.clone(), now));
        description
    }

    /// The server has shown that what it last said no longer holds.
    pub fn forget_verified(&self) {
        self.verified.lock().take();
    }

    pub fn verified_since(&self, since: Instant, settings: &Settings) -> Option<Description> {
        let verified = self.verified.lock();
        let (description, under, at) = verified.as_ref()?;
        (*at >= since && under.parse_context() == settings.parse_context()).then(|| description.clone())
    }

    #[inline]
    pub fn reads_differently(&self, dialect: Dialect) -> bool {
        dialect != self.dialect && self.dialect.disagrees(dialect, &self.text)
    }

    pub fn last_description(&self, settings: &Settings) -> Option<Description> {
        let verified = self.verified.lock();
        verified.as_ref().filter(|last| last.1.parse_context() == settings.parse_context()).map(|last| last.0.clone())
    }

    /// Counts a run. The first few of each second never pass, so they show what the text costs when parsed afresh.
    #[inline]
    pub fn runs_often(&self, now: Instant) -> bool {
        let mut runs = self.runs.lock();
        runs.take_if(|(_, since)| now >= *since + Duration::from_secs(1));
        let (count, _) = runs.get_or_insert((0, now));
        *count += 1;
        *count > OFTEN
    }

    fn hold(&self) {
        if self.holders.fetch_add(1, Relaxed) == 0 {
            HELD_BYTES.fetch_add(self.size(), Relaxed);
        }
    }

    fn let_go(&self) {
        if self.holders.fetch_sub(1, Relaxed) == 1 {
            HELD_BYTES.fetch_sub(self.size(), Relaxed);
        }
    }

    fn size(&self) -> usize {
        STATEMENT_OVERHEAD + self.text.len() + self.types.len()
    }
}

#[derive(Clone)]
struct BySize;

impl quick_cache::Weighter<u64, Arc<Text>> for BySize {
    fn weight(&self, _: &u64, text: &Arc<Text>) -> u64 {
        text.size() as u64
    }
}

/// The texts that one pool's clients have prepared lately.
pub struct Texts {
    hasher: foldhash::fast::RandomState,
    known: Cache<u64, Arc<Text>, BySize>,
}

impl Default for Texts {
    fn default() -> Self {
        Self { hasher: Default::default(), known: Cache::with_weighter(64, SHARED_BYTES, BySize) }
    }
}

impl Texts {
    pub fn with_suffix(&self, text: &Text, suffix: &[u8], shapes: &Shapes) -> Arc<Text> {
        self.intern(
            &Parse { name: b"", text: &[&text.text, suffix].concat(), types: &text.types },
            text.dialect,
            shapes,
        )
    }

    pub fn intern(&self, parse: &Parse, dialect: Dialect, shapes: &Shapes) -> Arc<Text> {
        let hash = self.hasher.hash_one((parse.text, parse.types));
        let is_same =
            |known: &Arc<Text>| (&*known.text, &*known.types, known.dialect) == (parse.text, parse.types, dialect);
        self.known.get(&hash).filter(is_same).unwrap_or_else(|| {
            let sql = shapes.analyse(parse.text, dialect);
            let (text, types) = (parse.text.into(), parse.types.into());
            let (verified, runs, holders) = Default::default();
            let text = Arc::new(Text { text, types, sql, dialect, hash, verified, runs, holders });
            self.known.insert(hash, text.clone());
            text
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A Parse, kept on backends under a name of ours and shared with other clients.
    Shared,
    /// A Parse in session mode, kept under the client's own name.
    OwnName,
    /// PREPARE; the text is the whole command.
    Sql,
}

#[derive(Clone, Debug)]
pub struct Prepared {
    pub name: Box<[u8]>,
    pub text: Arc<Text>,
    pub origin: Origin,
    /// For one that has a name.
    pub parsed_at: Option<Instant>,
    /// The types that the client relies on, once the server has told them.
    pub description: OnceLock<Description>,
}

impl Prepared {
    pub fn new(name: &[u8], text: Arc<Text>, origin: Origin) -> Arc<Self> {
        let parsed_at = (!name.is_empty()).then(Instant::now);
        Arc::new(Self { name: name.into(), text, origin, parsed_at, description: OnceLock::new() })
    }

    /// Whether a server-side statement that was parsed for `self` can serve `other`.
    pub fn serves(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.description.get().zip(other.description.get()).is_some_and(|(ours, theirs)| ours.matches(theirs))
    }

    /// Whether `other` may read newer tables. The server does not parse a statement again when one hides its own.
    #[inline]
    pub fn is_superseded_for(&self, other: &Self) -> bool {
        let ours = self.description.get();
        ours != other.description.get() && self.text.verified.lock().as_ref().map(|last| &last.0) != ours
    }
}

#[derive(Default)]
pub struct Statements {
    pub unnamed: Option<Arc<Prepared>>,
    /// Boxed, because an idle client should be small and many have none.
    named: Option<Box<Named>>,
}

#[derive(Default)]
struct Named {
    by_name: HashMap<Box<[u8]>, Arc<Prepared>>,
    bytes: usize,
}

impl Drop for Named {
    fn drop(&mut self) {
        self.by_name.values().for_each(|statement| statement.text.let_go());
    }
}

impl Statements {
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.as_ref()?.by_name.get(name) }
    }

    pub fn is_full(&self) -> bool {
        let most = if HELD_BYTES.load(Relaxed) < MAX_HELD_BYTES { MAX_CLIENT_BYTES } else { SURE_CLIENT_BYTES };
        self.named.as_ref().is_some_and(|named| named.bytes >= most)
    }

    pub fn insert(&mut self, statement: Arc<Prepared>) {
        if statement.name.is_empty() {
            self.unnamed = Some(statement);
            return;
        }
        self.remove(&statement.name);
        let named = self.named.get_or_insert_default();
        named.bytes += statement.text.size();
        statement.text.hold();
        named.by_name.insert(statement.name.clone(), statement);
    }

    pub fn remove(&mut self, name: &[u8]) -> Option<Arc<Prepared>> {
        if name.is_empty() {
            return self.unnamed.take();
        }
        let named = self.named.as_mut()?;
        let removed = named.by_name.remove(name)?;
        named.bytes -= removed.text.size();
        removed.text.let_go();
        Some(removed)
    }

    /// Takes each statement's text from another pool. The types that the client was told stay.
    pub fn adopt(&mut self, texts: &Texts, shapes: &Shapes) {
        let old = std::mem::take(self);
        for statement in old.named.iter().flat_map(|named| named.by_name.values()).chain(&old.unnamed) {
            let text = texts.with_suffix(&statement.text, b"", shapes);
            self.insert(Arc::new(Prepared { text, ..Prepared::clone(statement) }));
        }
    }

    pub fn clear_named(&mut self) {
        self.named = None;
    }
}
