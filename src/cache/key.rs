//! What makes two reads the same read.

use crate::pool::{Pool, Read};
use crate::session::Settings;

/// The pool stands for the server, the database and the user; the settings include the role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub pool: u64,
    settings: Settings,
    request: Box<[u8]>,
}

impl Key {
    pub fn new(pool: &Pool, settings: &Settings, read: &Read) -> Self {
        let mut request = Vec::with_capacity(read.bytes.len() + 128);
        if let Some(extended) = &read.extended {
            let (statement, text) = (&extended.statement, &extended.statement.text);
            // A client that prepared the statement earlier is owed the types that it was told then.
            let description = statement.description.get().map_or(&[][..], |description| description.messages());
            let form =
                [extended.parses, extended.describes_statement, extended.describes_portal, statement.name.is_empty()];
            request.extend([0].into_iter().chain(form.map(u8::from)).chain(extended.max_rows.to_be_bytes()));
            for part in [&*text.text, &*text.types, description] {
                request.extend_from_slice(&part.len().to_be_bytes());
                request.extend_from_slice(part);
            }
        }
        // The text of a simple query has no zero byte, so it cannot pass for the above.
        request.extend_from_slice(&read.bytes);
        Self { pool: pool.id, settings: settings.clone(), request: request.into() }
    }

    pub fn size(&self) -> usize {
        self.request.len() + self.settings.values().map(|(name, value)| 64 + name.len() + value.len()).sum::<usize>()
    }
}
