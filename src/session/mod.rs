//! A client's state as a value: everything that must follow it from one backend to the next.

mod login;
mod mailbox;
mod presence;
mod sequences;
mod settings;
mod statements;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

pub use login::OF_ONE_TRANSACTION;
pub use mailbox::{Mailbox, Signals};
pub use sequences::Sequences;
pub use settings::{Settings, assignment, is_plain_application_name};
pub use statements::{Origin, Prepared, Statements, Text, Texts};

use crate::protocol::Reported;
use crate::protocol::backend::Status;
use crate::sql::{Dialect, Shape};

pub struct Session {
    /// What the client logged in with, and what RESET returns to.
    pub startup: Arc<Greeting>,
    pub settings: Settings,
    /// What the client has been told.
    reported: Reported,
    dialect: Dialect,
    pub transaction: Transaction,
    /// A request failed without a backend, and what follows is dropped up to its Sync.
    pub skipping: bool,
    pub statements: Statements,
    pub sequences: Sequences,
    /// When its last transaction that may have written ended.
    pub last_write: Option<Instant>,
    pub channels: BTreeSet<Vec<u8>>,
}

/// Startup settings, and what the server reports under them.
#[derive(Clone, Debug)]
pub struct Greeting {
    pub settings: Settings,
    pub reported: Reported,
}

/// The transaction that a client without a backend believes it is in.
#[derive(Clone, Debug, Default)]
pub enum Transaction {
    #[default]
    None,
    /// Its BEGIN waits for a first statement.
    Deferred(Arc<Shape>),
    /// Its first statement was refused.
    Failed,
}

impl Transaction {
    pub fn status(&self) -> Status {
        match self {
            Self::None => Status::Idle,
            Self::Deferred(_) => Status::InTransaction,
            Self::Failed => Status::Failed,
        }
    }
}

impl Session {
    pub fn new(startup: Arc<Greeting>) -> Self {
        Self {
            settings: startup.settings.clone(),
            reported: startup.reported.clone(),
            dialect: Dialect::of(&startup.reported),
            startup,
            transaction: Transaction::None,
            skipping: false,
            statements: Statements::default(),
            sequences: Sequences::default(),
            last_write: None,
            channels: BTreeSet::new(),
        }
    }

    pub fn reported(&self) -> &Reported {
        &self.reported
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Writes a ParameterStatus for each difference from what the client knows.
    #[inline]
    pub fn report(&mut self, current: &Reported, out: &mut Vec<u8>) {
        if *current != self.reported {
            current.write_changes(&self.reported, out);
            self.reported = current.clone();
            self.dialect = Dialect::of(current);
        }
    }

    /// Channels are left to the caller, who must tell the hub.
    pub fn discard_all(&mut self) {
        self.settings = self.settings.discard_to(&self.startup.settings);
        self.statements.clear_named();
        self.sequences = Sequences::default();
    }
}
