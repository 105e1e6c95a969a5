//! What Describe says of a statement: its parameter types and its columns.

use std::sync::Arc;

use super::backend::ROW_DESCRIPTION;
use super::frame::{Fields, Message, Messages};
use super::frontend::NO_TYPES;

/// A ParameterDescription, then a RowDescription or NoData, as the server sent them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description(Arc<[u8]>);

impl Description {
    pub fn new(messages: &[u8]) -> Self {
        Self(messages.into())
    }

    /// No parameters, and no rows.
    pub fn of_command() -> Self {
        Self::new(b"t\0\0\0\x06\0\0n\0\0\0\x04")
    }

    pub fn messages(&self) -> &[u8] {
        &self.0
    }

    /// The ParameterDescription alone.
    pub fn parameters(&self) -> &[u8] {
        Messages(&self.0).next().map_or(&[], |message| message.0)
    }

    pub fn has_no_rows(&self) -> bool {
        Messages(&self.0).all(|message| message.tag() != ROW_DESCRIPTION)
    }

    /// The resolved parameter types, in the form that Parse takes.
    pub fn types(&self) -> &[u8] {
        Messages(&self.0).next().map_or(NO_TYPES, Message::body)
    }

    /// Whether a client that was told `self` can use a statement that is `other`.
    /// As in PostgreSQL, it does not matter which table a column comes from.
    pub fn matches(&self, other: &Self) -> bool {
        self == other || (self.types() == other.types() && self.columns().eq(other.columns()))
    }

    fn columns(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let rows = Messages(&self.0).find(|message| message.tag() == ROW_DESCRIPTION);
        let mut fields = Fields(rows.and_then(|rows| rows.body().get(2..)).unwrap_or_default());
        std::iter::from_fn(move || Some((fields.text().ok()?, &fields.take(18).ok()?[6..])))
    }
}
