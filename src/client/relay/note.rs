//! What the ledger keeps with each reply that is owed: whom it is for, and what follows from it.

use std::sync::Arc;

use super::commands::Progress;
use crate::backend::{SlotKey, SlotName};
use crate::protocol::PgError;
use crate::session::Prepared;

pub struct Note {
    /// Otherwise the message was ours. Its error still goes to the client, since it fails the client's request.
    pub is_for_client: bool,
    /// A query that follows extended messages of ours, and none of the client's.
    pub needs_sync: bool,
    pub sequel: Sequel,
}

pub enum Sequel {
    None,
    /// Part of what readies the backend for the client.
    Preamble {
        is_last: bool,
    },
    /// A Parse or a Close of the unnamed statement, and what it then is.
    Unnamed(Option<Arc<Prepared>>),
    /// The client's name was entered when the message was sent, and is withdrawn if it fails.
    Registered(Arc<Prepared>),
    /// The client's name was removed when the message was sent, and comes back if it is skipped.
    Closed(Box<Closing>),
    /// A Parse into a slot, with the client's statement if this is what registers it.
    Slot(Box<(SlotKey, SlotName, Option<Arc<Prepared>>)>),
    SlotClosed(SlotName),
    /// A change to a borrowed name, whose state is unknown if it fails.
    Borrowed(Box<[u8]>),
    Described(Box<Describing>),
    /// A message that does nothing, and marks where the client gets this statement's description.
    Recited(Arc<Prepared>),
    /// A Bind or a Describe of a slot, whose name must not show in an error.
    InSlot(SlotName, Arc<Prepared>),
    /// A simple query, which drops the unnamed statement.
    Query,
    /// A query or an Execute that has commands.
    Commands(Box<Progress>),
    /// A query that was too long to read.
    Unread,
    /// A statement of ours that fails on purpose, and the error to give instead.
    Failure(PgError),
    /// Raises the values of sequences.
    Harvest,
    /// A Sync in place of the client's Flush.
    OwnSync,
}

pub struct Closing {
    pub name: Box<[u8]>,
    pub removed: Option<Arc<Prepared>>,
    /// What the backend had under the name.
    pub was_there: Option<Option<Arc<Prepared>>>,
}

pub struct Describing {
    /// Gets the description.
    pub holder: Arc<Prepared>,
    /// The ParameterDescription, once it has come.
    pub parameters: Vec<u8>,
    /// For a statement that is parsed again: its slot, and the statement that it must still fit.
    pub check: Option<(SlotKey, SlotName, Arc<Prepared>)>,
}

impl Note {
    pub fn client(sequel: Sequel) -> Self {
        Self { is_for_client: true, needs_sync: false, sequel }
    }

    pub fn hidden(sequel: Sequel) -> Self {
        Self { is_for_client: false, needs_sync: false, sequel }
    }
}
