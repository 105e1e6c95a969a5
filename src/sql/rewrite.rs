//! Small replacements in a statement's text.

use std::ops::Range;

#[derive(Debug, Default)]
pub struct Edits(Vec<(Range<usize>, Vec<u8>)>);

/// Where each replacement ends, in characters of the edited text and of the original.
#[derive(Debug, Default)]
pub struct Shifts(Vec<(usize, usize)>);

impl Shifts {
    /// Where an error's position in the edited text is in the original.
    pub fn original(&self, position: usize) -> usize {
        let before = self.0.iter().rfind(|(edited, _)| *edited < position);
        before.map_or(position, |(edited, original)| position - edited + original)
    }
}

impl Edits {
    /// Ranges must not overlap.
    pub fn replace(&mut self, range: Range<usize>, with: impl Into<Vec<u8>>) {
        self.0.push((range, with.into()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For `text` in UTF-8, or in an encoding of one byte for each character.
    pub fn shifts(&mut self, text: &[u8], is_utf8: bool) -> Shifts {
        let characters = |bytes: &[u8]| bytes.iter().filter(|&byte| !is_utf8 || byte & 0xc0 != 0x80).count();
        self.0.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut copied, mut original, mut edited) = (0, 0, 0);
        let shift = |(range, with): &(Range<usize>, Vec<u8>)| {
            original += characters(&text[copied..range.end]);
            edited += characters(&text[copied..range.start]) + characters(with);
            copied = range.end;
            (edited, original)
        };
        Shifts(self.0.iter().map(shift).collect())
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
