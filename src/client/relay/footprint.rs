//! What the statements of a lease may have left on the backend.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::catalog::Catalog;
use crate::config::Mode;
use crate::pool::Pool;
use crate::protocol::frontend::Bind;
use crate::sql::{Effects, Kind, Name, Shape, Sql, Usage, Verdict};

/// Past this, unknown statements are not looked up one by one, and the lease is opaque.
const MAX_UNRESOLVED_NAMES: usize = 10_000;
const MAX_SEQUENCE_SHAPES: usize = 16;

#[derive(Default)]
pub struct Footprint {
    /// Of the statements since the backend was last settled.
    pub verdict: Verdict,
    /// When the first of them was judged.
    pub judged: Option<Instant>,
    /// Names whose meaning was not at hand.
    unresolved: Vec<Name>,
    /// The shapes that may have advanced sequences, or whose verdict is not yet known.
    pub sequence_shapes: Vec<Arc<Shape>>,
    /// The channels of UNLISTENs that were sent, each followed by a marker that shows whether it commits.
    pub unlistens: Vec<Option<Vec<u8>>>,
    pub has_failed: bool,
    /// The last statement is a COMMIT that starts no new transaction.
    pub has_committed: bool,
    pub may_write: bool,
    /// A statement had the hint `cache=drop`.
    pub drops_cache: bool,
    pub statements: usize,
    /// The text of the first statement, if it is nothing but SETs.
    pub sets: Option<(Box<[u8]>, Sql)>,
    /// They were executed, and not only bound.
    pub has_run_sets: bool,
    /// Changes whenever a statement that was parsed before could parse differently.
    pub parse_epoch: u32,
    /// Something may be left that is not worth a question: it is reset before the backend's next use.
    pub needs_scrub: bool,
}

impl Footprint {
    /// Adds a statement that is about to run.
    #[inline]
    pub fn add(&mut self, sql: &Sql, bind: Option<&Bind>, pool: &Pool) {
        self.statements += 1;
        self.drops_cache |= sql.hints.as_ref().is_some_and(|hints| hints.drops_cache);
        self.has_committed = sql.shape.kind == Kind::Commit && !sql.effects.contains(Effects::BEGINS);
        let mut effects = sql.effects;
        if let Some(details) = &sql.details {
            let mut verdict = details.verdict.clone();
            for &(number, is_local) in &details.bound_settings {
                match bind.and_then(|bind| bind.parameter(number)) {
                    Some(name) => verdict.add_set_config(name.value, is_local),
                    None => verdict.merge(&Verdict::opaque()),
                }
            }
            effects |= verdict.effects;
            self.verdict.merge(&verdict);
            self.leave_unresolved(&details.names);
        }
        if pool.config.pool.mode == Mode::Session {
            self.verdict.effects |= effects;
            return;
        }
        // The catalog cannot see what this transaction has defined.
        let is_visible = !self.verdict.effects.contains(Effects::DDL);
        let now = Instant::now();
        if !sql.shape.names.is_empty() {
            self.judged.get_or_insert(now);
        }
        match is_visible.then(|| pool.site.catalog.verdict(&sql.shape, &pool.login, now)).flatten() {
            Some(verdict) => {
                effects |= verdict.effects;
                self.verdict.merge(&verdict);
            }
            None => {
                self.leave_unresolved(&sql.shape.names);
                self.note_sequence_shape(&sql.shape);
            }
        }
        self.may_write |= match sql.shape.kind {
            Kind::Read => effects.contains(Effects::IMPURE),
            Kind::Other | Kind::LeavesFailure => sql.lone().is_empty(),
            _ => false,
        };
        if effects.contains(Effects::SEQUENCES) {
            self.note_sequence_shape(&sql.shape);
        }
        self.parse_epoch += u32::from(effects.intersects(Effects::PARSING | Effects::OPAQUE));
        self.verdict.effects |= effects;
    }

    fn note_sequence_shape(&mut self, shape: &Arc<Shape>) {
        let may_advance = || shape.names.iter().any(|name| name.usage != Usage::Mention);
        if self.sequence_shapes.len() < MAX_SEQUENCE_SHAPES && may_advance() {
            self.sequence_shapes.push(shape.clone());
        }
    }

    /// Whether every sequence in the verdict has probably been advanced.
    pub fn draws_surely(&self) -> bool {
        !self.has_failed && !self.sequence_shapes.iter().any(|shape| shape.skips_sequences.load(Relaxed))
    }

    pub fn add_opaque(&mut self) {
        self.may_write = true;
        self.statements += 1;
        self.parse_epoch += 1;
        self.verdict.merge(&Verdict::opaque());
    }

    /// Adds a statement whose text is unknown.
    pub fn add_unread(&mut self) {
        self.add_opaque();
        self.verdict.effects |= Effects::DDL;
    }

    fn leave_unresolved(&mut self, names: &[Name]) {
        self.unresolved.extend_from_slice(names);
        if self.unresolved.len() > 2 * MAX_UNRESOLVED_NAMES {
            self.unresolved.sort_unstable();
            self.unresolved.dedup();
            if self.unresolved.len() > MAX_UNRESOLVED_NAMES {
                self.unresolved.truncate(MAX_UNRESOLVED_NAMES);
                self.add_opaque();
            }
        }
    }

    /// For when a transaction has ended.
    #[inline]
    pub fn review(&mut self, catalog: &Catalog) {
        if self.has(Effects::DDL) {
            catalog.invalidate();
        } else if self.judged.is_some_and(|judged| judged < catalog.changed_at()) {
            // A statement that waited for a migration's lock has run its new triggers.
            self.verdict.merge(&Verdict::opaque());
        }
    }

    /// Waits for the catalog to say what the remaining names mean.
    pub async fn resolve(&mut self, pool: &Pool) {
        if !self.unresolved.is_empty() {
            let verdict = pool.site.catalog.resolve(std::mem::take(&mut self.unresolved), &pool.login).await;
            self.may_write |= verdict.effects.contains(Effects::IMPURE);
            self.verdict.merge(&verdict);
        }
    }

    #[inline]
    pub fn has(&self, effects: Effects) -> bool {
        self.verdict.effects.intersects(effects)
    }

    #[inline]
    pub fn may_have(&self, effects: Effects) -> bool {
        self.has(effects) || !self.unresolved.is_empty()
    }

    /// Starts afresh, for a client that keeps its backend.
    pub fn reset(&mut self) {
        *self = Self { needs_scrub: self.needs_scrub, ..Self::default() };
    }
}
