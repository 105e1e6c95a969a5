//! A pure read that has been taken out of its client's input, and what can come of it.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::Pool;
use crate::protocol::Description;
use crate::session::{Origin, Prepared};
use crate::sql::{Effects, Shape};

#[derive(Clone)]
pub struct Read {
    pub shape: Arc<Shape>,
    /// The text of a simple query, or the arguments of a Bind.
    pub bytes: Arc<[u8]>,
    pub extended: Option<ExtendedRead>,
    pub effects: Effects,
    /// When they were known to hold.
    pub judged_at: Instant,
}

#[derive(Clone)]
pub struct ExtendedRead {
    pub statement: Arc<Prepared>,
    /// The request has a Parse of its own.
    pub parses: bool,
    pub describes_statement: bool,
    pub describes_portal: bool,
    pub max_rows: i32,
}

#[derive(Clone, Default)]
pub struct Reply {
    /// Whole messages, up to but not including the ReadyForQuery.
    pub messages: Vec<u8>,
    /// If the server was asked for it.
    pub description: Option<Description>,
    pub is_error: bool,
    /// Its portal was suspended.
    pub is_partial: bool,
}

/// A read, and whom to answer.
pub(super) type Pending = (Read, oneshot::Sender<Answer>);

pub enum Answer {
    Reply(Reply),
    Alone,
    /// The reply was longer than the limit.
    TooLarge,
}

impl ExtendedRead {
    /// Whether it is the usual form of a one-off statement, which the client knows nothing about but its results.
    #[inline]
    pub(super) fn is_unnamed(&self) -> bool {
        self.parses && self.statement.name.is_empty() && !self.describes_statement
    }
}

impl Read {
    /// Whether it could show `application_name`.
    pub(super) fn reads_settings(&self) -> bool {
        self.effects.contains(Effects::READS_SETTINGS)
    }

    /// The same read, with something added to the end of its text.
    pub fn with_suffix(&self, suffix: &[u8], pool: &Pool) -> Self {
        let mut read = self.clone();
        match &mut read.extended {
            None => read.bytes = [&*self.bytes, suffix].concat().into(),
            Some(ExtendedRead { statement, .. }) => {
                let longer = Prepared::new(
                    &statement.name,
                    pool.texts.with_suffix(&statement.text, suffix, &pool.site.shapes),
                    Origin::Shared,
                );
                statement
                    .description
                    .get()
                    .into_iter()
                    .for_each(|description| _ = longer.description.set(description.clone()));
                *statement = longer;
            }
        }
        read
    }
}
