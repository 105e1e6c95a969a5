//! The settings that a server announces with ParameterStatus.

use std::sync::Arc;

use super::backend::PARAMETER_STATUS;
use super::frame::{self, Fields, Message, Messages, put_text};

/// Kept as the messages themselves, sorted by name, so that comparing two is one `memcmp`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reported(Arc<[u8]>);

pub fn pair(body: &[u8]) -> (&[u8], &[u8]) {
    let mut fields = Fields(body);
    (fields.text().unwrap_or_default(), fields.text().unwrap_or_default())
}

impl Reported {
    pub fn messages(&self) -> &[u8] {
        &self.0
    }

    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        Messages(&self.0).map(Message::body).map(pair)
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.pairs().find(|pair| pair.0.eq_ignore_ascii_case(name.as_bytes())).map(|pair| pair.1)
    }

    /// Takes in the body of a ParameterStatus.
    pub fn update(&mut self, body: &[u8]) {
        let (name, value) = pair(body);
        let mut pairs: Vec<_> = self.pairs().filter(|pair| pair.0 != name).chain([(name, value)]).collect();
        pairs.sort_unstable();
        let mut messages = Vec::with_capacity(self.0.len() + body.len());
        pairs.into_iter().for_each(|pair| write_status(&mut messages, pair));
        self.0 = messages.into();
    }

    /// Changes a setting if it is one that the server reports.
    pub fn replace(&mut self, name: &str, value: &[u8]) {
        let found = self.pairs().find(|pair| pair.0.eq_ignore_ascii_case(name.as_bytes()) && pair.1 != value);
        if let Some(body) = found.map(|(name, _)| [name, b"\0", value, b"\0"].concat()) {
            self.update(&body);
        }
    }

    /// Writes what a client that was last told `told` has yet to hear.
    pub fn write_changes(&self, told: &Self, out: &mut Vec<u8>) {
        for pair in self.pairs().filter(|pair| !told.pairs().any(|old| old == *pair)) {
            write_status(out, pair);
        }
    }
}

fn write_status(out: &mut Vec<u8>, (name, value): (&[u8], &[u8])) {
    frame::write(out, PARAMETER_STATUS, |out| {
        put_text(out, name);
        put_text(out, value);
    });
}
