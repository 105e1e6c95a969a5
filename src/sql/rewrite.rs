//! Small replacements in a statement's text.

use std::ops::Range;

#[derive(Debug, Default)]
pub struct Edits(Vec<(Range<usize>, Vec<u8>)>);

impl Edits {
    /// Ranges must not overlap.
    pub fn replace(&mut self, range: Range<usize>, with: impl Into<Vec<u8>>) {
        self.0.push((range, with.into()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(mut self, text: &[u8]) -> Vec<u8> {
        self.0.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut edited, mut copied) = (Vec::with_capacity(text.len()), 0);
        for (range, with) in self.0 {
            edited.extend_from_slice(&text[copied..range.start]);
            edited.extend_from_slice(&with);
            copied = range.end;
        }
        edited.extend_from_slice(&text[copied..]);
        edited
    }
}
