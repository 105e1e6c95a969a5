//! The prepared statements on one backend.
//!
//! Most live in slots with names of ours, and serve any client that prepares the same thing. A statement that SQL
//! refers to by name is borrowed: it is put on the backend under its own name until the lease ends.

use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::protocol::Description;
use crate::session::{Prepared, Text};

const MAX_SLOTS: usize = 1000;
const MAX_TEXT_BYTES: usize = 4 << 20;
/// The server does not parse a statement again when a new table or function hides one that it uses. So a slot serves no
/// statement that was parsed more than this much later.
const MAX_HEAD_START: Duration = Duration::from_secs(1);

/// Random, so that it is not one that a client chooses, even if the client is another pgsluice.
static PREFIX: LazyLock<String> = LazyLock::new(|| format!("pgsluice_{:06x}_", rand::random::<u32>() >> 8));

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SlotKey {
    pub text: Arc<Text>,
    /// The settings that it is parsed under.
    pub context: Option<Arc<[u8]>>,
    /// Set for a slot that is good only for a part of the current lease.
    pub private: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotName([u8; 24]);

impl SlotName {
    pub fn prefix() -> &'static str {
        &PREFIX
    }

    fn new(number: u32) -> Self {
        let mut name = [0; 24];
        name.copy_from_slice(format!("{}{number:08x}", *PREFIX).as_bytes());
        Self(name)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

struct Slot {
    name: SlotName,
    /// The statement that it was parsed for, which has its description.
    holder: Arc<Prepared>,
    /// The client's statement that it was made for.
    maker: Weak<Prepared>,
    used: u64,
    made_at: Instant,
}

impl Slot {
    #[inline]
    fn is_too_old(&self, parsed_at: Instant, migrated_at: Instant) -> bool {
        self.made_at < parsed_at
            && (self.made_at + MAX_HEAD_START < parsed_at || (self.made_at..=parsed_at).contains(&migrated_at))
    }
}

#[derive(Default)]
pub struct ServerStatements {
    slots: HashMap<SlotKey, Slot>,
    text_bytes: usize,
    has_private: bool,
    uses: u64,
    made: u32,
    /// Slots that are forgotten here and still to be closed there.
    pub to_close: Vec<SlotName>,
    /// `None` for a name that may be taken, by something unusable.
    pub borrowed: HashMap<Box<[u8]>, Option<Arc<Prepared>>>,
    /// What the unnamed statement is, if that is known.
    pub unnamed: Option<Arc<Prepared>>,
}

impl ServerStatements {
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// The slot under this key, if it fits the statement. `migrated_at` is when DDL was last seen to commit.
    #[inline]
    pub fn find(&mut self, key: &SlotKey, statement: &Prepared, migrated_at: Instant) -> Option<SlotName> {
        let slot = self.slots.get_mut(key).filter(|slot| {
            slot.holder.serves(statement)
                && !slot.holder.is_superseded_for(statement)
                && statement.parsed_at.is_none_or(|parsed_at| {
                    std::ptr::eq(slot.maker.as_ptr(), statement)
                        || !(slot.is_too_old(parsed_at, migrated_at) || key.text.sql.shape.may_fold_settings())
                })
        })?;
        self.uses += 1;
        slot.used = self.uses;
        Some(slot.name)
    }

    /// Makes a slot, in place of any other under this key.
    pub fn insert(&mut self, key: SlotKey, holder: Arc<Prepared>, maker: &Arc<Prepared>) -> SlotName {
        self.evict(&key);
        self.made = self.made.wrapping_add(1);
        self.uses += 1;
        self.text_bytes += key.text.text.len();
        self.has_private |= key.private.is_some();
        let name = SlotName::new(self.made);
        self.slots
            .insert(key, Slot { name, holder, maker: Arc::downgrade(maker), used: self.uses, made_at: Instant::now() });
        name
    }

    /// Forgets a slot whose Parse failed, or that turned out to be of no use.
    pub fn withdraw(&mut self, key: &SlotKey, name: SlotName) {
        if self.slots.get(key).is_some_and(|slot| slot.name == name) {
            self.evict(key);
        }
    }

    /// Forgets the slot under this key, unless it would serve a statement that is parsed now with this description.
    pub fn expire(&mut self, key: &SlotKey, description: &Description, now: Instant, migrated_at: Instant) {
        let is_current =
            |slot: &Slot| !slot.is_too_old(now, migrated_at) && slot.holder.description.get() == Some(description);
        if !self.slots.get(key).is_none_or(is_current) {
            self.evict(key);
        }
    }

    fn evict(&mut self, key: &SlotKey) {
        if let Some(slot) = self.slots.remove(key) {
            self.text_bytes -= key.text.text.len();
            self.to_close.push(slot.name);
        }
    }

    /// Evicts private slots, and the least recently used if there are too many. Only between transactions.
    #[inline]
    pub fn tidy(&mut self) {
        if std::mem::take(&mut self.has_private) {
            let private: Vec<_> = self.slots.keys().filter(|key| key.private.is_some()).cloned().collect();
            private.iter().for_each(|key| self.evict(key));
        }
        if self.is_over(10) {
            self.evict_oldest();
        }
    }

    #[inline]
    fn is_over(&self, tenths: usize) -> bool {
        self.count() * 10 > MAX_SLOTS * tenths || self.text_bytes * 10 > MAX_TEXT_BYTES * tenths
    }

    /// Whether eviction cannot wait for the end of the transaction. It takes more than one statement to get there.
    #[inline]
    pub fn is_far_over(&self) -> bool {
        self.is_over(20)
    }

    /// Only while nothing is in flight that could need them.
    pub fn evict_oldest(&mut self) {
        let mut by_age: Vec<_> = self.slots.iter().map(|(key, slot)| (slot.used, key.clone())).collect();
        by_age.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.0));
        while let Some((_, key)) = by_age.pop().filter(|_| self.is_over(9)) {
            self.evict(&key);
        }
    }

    /// The server has dropped every named statement.
    pub fn clear(&mut self) {
        *self = Self { made: self.made, unnamed: self.unnamed.take(), ..Self::default() };
    }
}
