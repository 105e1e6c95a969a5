//! The replies that a backend owes, in order.
//!
//! Every message sent to a backend that will be answered is entered here, with a note that says whom the reply is
//! for. After an error in the extended protocol the server skips to the next Sync, and so does the ledger.

use std::collections::VecDeque;

use super::backend::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    Parse,
    Bind,
    Describe,
    Execute,
    Close,
    Sync,
    /// A simple query or a FunctionCall.
    Query,
}

impl Ask {
    /// Whether a reply with this tag is the last one for the message.
    pub fn ends_with(self, tag: u8) -> bool {
        match self {
            Self::Parse => tag == PARSE_COMPLETE,
            Self::Bind => tag == BIND_COMPLETE,
            Self::Describe => matches!(tag, ROW_DESCRIPTION | NO_DATA),
            Self::Execute => matches!(tag, COMMAND_COMPLETE | EMPTY_QUERY | PORTAL_SUSPENDED),
            Self::Close => tag == CLOSE_COMPLETE,
            Self::Sync | Self::Query => tag == READY,
        }
    }

    pub fn is_extended(self) -> bool {
        !matches!(self, Self::Sync | Self::Query)
    }
}

#[derive(Debug)]
pub struct Ledger<Note> {
    owed: VecDeque<(Ask, Note)>,
    skipping: bool,
    /// Extended messages were sent since the last Sync or query.
    unsynced: bool,
}

impl<Note> Default for Ledger<Note> {
    fn default() -> Self {
        Self { owed: VecDeque::new(), skipping: false, unsynced: false }
    }
}

impl<Note> Ledger<Note> {
    /// While the server is skipping, only a Sync may be sent.
    pub fn push(&mut self, ask: Ask, note: Note) {
        debug_assert!(!self.skipping || ask == Ask::Sync);
        self.skipping = false;
        self.unsynced = ask.is_extended();
        self.owed.push_back((ask, note));
    }

    pub fn front(&mut self) -> Option<(Ask, &mut Note)> {
        self.owed.front_mut().map(|(ask, note)| (*ask, note))
    }

    /// Removes the first entry if a reply with this tag completes it.
    pub fn complete(&mut self, tag: u8) -> Option<Note> {
        self.owed.front().filter(|(ask, _)| ask.ends_with(tag))?;
        self.owed.pop_front().map(|(_, note)| note)
    }

    /// Records an ErrorResponse. Returns the entry that failed and those that the server will now skip.
    pub fn fail(&mut self) -> Vec<(Ask, Note)> {
        if !self.owed.front().is_some_and(|(ask, _)| ask.is_extended()) {
            // A time limit can go off at a Flush.
            self.skipping |= self.owed.is_empty() && self.unsynced;
            return Vec::new();
        }
        let sync = self.owed.iter().position(|(ask, _)| *ask == Ask::Sync);
        self.skipping = sync.is_none();
        self.unsynced |= self.skipping;
        self.owed.drain(..sync.unwrap_or(self.owed.len())).collect()
    }

    pub fn len(&self) -> usize {
        self.owed.len()
    }

    pub fn is_empty(&self) -> bool {
        self.owed.is_empty()
    }

    pub fn is_skipping(&self) -> bool {
        self.skipping
    }

    pub fn is_unsynced(&self) -> bool {
        self.unsynced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_at_a_flush_skips_to_the_sync() {
        let mut ledger = Ledger::default();
        ledger.push(Ask::Execute, ());
        ledger.complete(PORTAL_SUSPENDED);
        assert!(ledger.fail().is_empty() && ledger.is_skipping());
    }

    fn ledger(asks: &[Ask]) -> Ledger<usize> {
        let mut ledger = Ledger::default();
        asks.iter().enumerate().for_each(|(index, &ask)| ledger.push(ask, index));
        ledger
    }

    #[test]
    fn an_error_skips_closes_and_queries_up_to_the_sync() {
        let mut ledger = ledger(&[Ask::Parse, Ask::Bind, Ask::Close, Ask::Query, Ask::Sync, Ask::Query]);
        assert_eq!(ledger.complete(PARSE_COMPLETE), Some(0));
        assert_eq!(ledger.fail(), [(Ask::Bind, 1), (Ask::Close, 2), (Ask::Query, 3)]);
        assert!(!ledger.is_skipping());
        assert_eq!((ledger.complete(READY), ledger.complete(READY)), (Some(4), Some(5)));
    }

    #[test]
    fn an_error_before_the_sync_is_sent_skips_until_it_is() {
        let mut ledger = ledger(&[Ask::Parse, Ask::Query]);
        ledger.fail();
        assert!(ledger.is_skipping() && ledger.is_unsynced() && ledger.is_empty());
        ledger.push(Ask::Sync, 9);
        assert!(!ledger.is_skipping() && !ledger.is_unsynced());
    }

    #[test]
    fn a_failed_query_or_sync_still_gets_its_ready() {
        for ask in [Ask::Query, Ask::Sync] {
            let mut ledger = ledger(&[ask]);
            assert!(ledger.fail().is_empty());
            assert_eq!(ledger.complete(READY), Some(0));
        }
    }
}
