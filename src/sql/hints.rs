//! What a statement's author asks of the pooler, and how an operator's rule picks out statements.

use std::sync::LazyLock;
use std::time::Duration;

use memchr::memmem;

use super::duration::parse_duration;
use super::lexer::{Dialect, Lexer};
use super::shape::{Shape, Shapes};

const MARK: &str = "pgsluice:";

/// From `/* pgsluice: ttl=5s stale=30s class=batch */` at the start or the end of a statement. The last one wins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    pub ttl: Option<Duration>,
    pub stale: Option<Duration>,
    pub class: Option<Box<str>>,
    /// `cache=drop`.
    pub drops_cache: bool,
    /// `via=pgsluice`: the connection carries many clients, and the tier that has them knows of their writes.
    pub is_relayed: bool,
    /// Something in it was not understood, or it is in the middle of the statement.
    pub is_flawed: bool,
}

impl Hints {
    #[inline]
    pub fn read(text: &[u8], dialect: Dialect) -> Option<Self> {
        static FINDER: LazyLock<memmem::Finder> = LazyLock::new(|| memmem::Finder::new(MARK));
        FINDER.find(&text[memchr::memchr(b':', text)?.saturating_sub(MARK.len())..])?;
        let (mut hints, mut at, mut trailing) = (None, 0, Vec::new());
        for token in Lexer::new(text, dialect) {
            let gap = &text[at..token.start];
            if at == 0 {
                Self::read_comments(gap, &mut hints);
            } else if gap.len() > MARK.len() {
                trailing.push(gap);
            }
            if !token.is(";") {
                let mut misplaced = None;
                trailing.drain(..).for_each(|gap| Self::read_comments(gap, &mut misplaced));
                misplaced.into_iter().for_each(|_| hints.get_or_insert_default().is_flawed = true);
            }
            at = token.end();
        }
        trailing.into_iter().chain([&text[at..]]).for_each(|gap| Self::read_comments(gap, &mut hints));
        hints
    }

    fn read_comments(comments: &[u8], hints: &mut Option<Self>) {
        let comments = String::from_utf8_lossy(comments);
        for (before, after) in comments.split(MARK).zip(comments.split(MARK).skip(1)) {
            let end = if before.trim_end().ends_with("--") { "\n" } else { "*/" };
            if before.trim_end().ends_with("/*") || end == "\n" {
                let words = after.split(end).next().unwrap_or_default().split([' ', ',', '\t', '\r', '\n']);
                words.filter(|word| !word.is_empty()).for_each(|word| hints.get_or_insert_default().add(word));
            }
        }
    }

    fn add(&mut self, word: &str) {
        let word = word.to_ascii_lowercase();
        match word.split_once('=').unwrap_or_default() {
            ("ttl", value) if parse_duration(value).is_some() => self.ttl = parse_duration(value),
            ("stale", value) if parse_duration(value).is_some() => self.stale = parse_duration(value),
            ("class", name) => self.class = Some(name.into()),
            ("cache", "drop") => self.drops_cache = true,
            ("via", "pgsluice") => self.is_relayed = true,
            _ => self.is_flawed = true,
        }
    }
}

/// A run of whole words in a statement's shape, so letter case, spacing, comments and literals do not matter.
#[derive(Clone, Debug, PartialEq)]
pub struct Pattern(Box<[u8]>);

impl Pattern {
    pub fn new(text: &str) -> Option<Self> {
        let words = Shapes::default().analyse(text.as_bytes(), Dialect::default()).shape.text.clone();
        (!words.is_empty()).then_some(Self(words))
    }

    /// A name in the pattern also matches the same name in quotes, as ORMs write it.
    pub fn matches(&self, shape: &Shape) -> bool {
        let words = |text| <[u8]>::split(text, |&byte| byte == b' ');
        let is_same = |(wanted, found): (&[u8], Option<&[u8]>)| {
            found.is_some_and(|found| {
                found == wanted || found.strip_prefix(b"\"").and_then(|name| name.strip_suffix(b"\"")) == Some(wanted)
            })
        };
        let starts = [0].into_iter().chain(memchr::memchr_iter(b' ', &shape.text).map(|space| space + 1));
        starts
            .into_iter()
            .any(|start| words(&self.0).zip(words(&shape.text[start..]).map(Some).chain([None])).all(is_same))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ttl(text: &str) -> Option<u64> {
        Hints::read(text.as_bytes(), Dialect::default())?.ttl.map(|ttl| ttl.as_secs())
    }

    #[test]
    fn a_hint_is_a_comment_at_either_end() {
        assert_eq!(ttl("/* app */ /* pgsluice: TTL=5s stale=1m */ select 1"), Some(5));
        assert_eq!(ttl("/* pgsluice: ttl=5s */ select 1; -- pgsluice: ttl=2s"), Some(2));
        for text in [
            "select '/* pgsluice: ttl=5s */'",
            "select 1 as \"/* pgsluice: ttl=5s */\"",
            "select /* pgsluice: ttl=5s */ 1",
        ] {
            assert_eq!(ttl(text), None);
        }
    }

    #[test]
    fn a_pattern_matches_whole_words_and_never_a_literal() {
        let pattern = Pattern::new("FROM  products").unwrap();
        let matches =
            |text: &str| pattern.matches(&Shapes::default().analyse(text.as_bytes(), Dialect::default()).shape);
        assert!(matches("select * from Products p") && matches("select 1 FROM \"products\""));
        assert!(!matches("select * from products_secret") && !matches("select 'from products' from"));
    }
}
