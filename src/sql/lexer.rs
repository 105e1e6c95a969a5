//! Splits SQL into tokens exactly where PostgreSQL does, as far as quoting and comments go.

use memchr::{memchr, memchr2, memmem};

use crate::protocol::Reported;
use crate::protocol::frontend::MAX_NAME_LEN;

/// The settings that change how text is lexed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dialect {
    /// `standard_conforming_strings` is off.
    backslash_escapes: bool,
    encoding: Encoding,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Encoding {
    #[default]
    Utf8,
    /// No byte of a longer character looks like ASCII.
    AsciiSafe,
    ShiftJis,
    DoubleByte,
}

impl Dialect {
    pub fn of(reported: &Reported) -> Self {
        let encoding = match reported.get("client_encoding").unwrap_or(b"UTF8") {
            b"UTF8" | b"UNICODE" => Encoding::Utf8,
            b"SJIS" | b"SHIFT_JIS_2004" => Encoding::ShiftJis,
            b"BIG5" | b"GBK" | b"UHC" | b"GB18030" | b"JOHAB" => Encoding::DoubleByte,
            _ => Encoding::AsciiSafe,
        };
        Self { backslash_escapes: reported.get("standard_conforming_strings") == Some(b"off"), encoding }
    }

    pub fn is_utf8(self) -> bool {
        self.encoding == Encoding::Utf8
    }

    /// Whether the two could make different things of a text.
    pub fn disagrees(self, other: Self, text: &[u8]) -> bool {
        (self.backslash_escapes != other.backslash_escapes && text.contains(&b'\\'))
            || (self.encoding != other.encoding && !text.is_ascii())
    }

    /// How far to step so as not to land on a trailing byte that looks like ASCII.
    #[inline]
    fn step(self, byte: u8) -> usize {
        match (self.encoding, byte) {
            (_, ..0x80) | (Encoding::Utf8 | Encoding::AsciiSafe, _) | (Encoding::ShiftJis, 0xa1..=0xdf) => 1,
            _ => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A keyword or a name.
    Word,
    QuotedName,
    /// A string in which a backslash is itself.
    String,
    /// A string in which a backslash escapes.
    EscapeString,
    DollarString,
    Number,
    Parameter,
    /// One byte of punctuation or of an operator.
    Symbol,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub class: Class,
    pub text: &'a [u8],
    pub start: usize,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// Whether this is the keyword or symbol, given in lower case.
    pub fn is(&self, word: &str) -> bool {
        self.text.eq_ignore_ascii_case(word.as_bytes())
    }

    pub fn is_any(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is(word))
    }

    pub fn is_string(&self) -> bool {
        matches!(self.class, Class::String | Class::EscapeString | Class::DollarString)
    }

    /// The name that PostgreSQL reads here.
    pub fn name(&self) -> Option<Vec<u8>> {
        let mut name = match self.class {
            Class::Word => self.text.to_ascii_lowercase(),
            Class::QuotedName => unquote(self.text, b'"')?,
            _ => return None,
        };
        if name.len() > MAX_NAME_LEN {
            let is_boundary = |&at: &usize| name[at] & 0xc0 != 0x80;
            name.truncate((0..=MAX_NAME_LEN).rev().find(is_boundary).unwrap_or(0));
        }
        Some(name)
    }

    /// A string's value, unless it takes escapes to spell.
    pub fn string(&self) -> Option<Vec<u8>> {
        match self.class {
            Class::String => unquote(self.text, b'\''),
            Class::EscapeString if !self.text.contains(&b'\\') => {
                unquote(&self.text[memchr(b'\'', self.text)?..], b'\'')
            }
            Class::DollarString => {
                let (delimiter, rest) = self.text.split_at(memchr(b'$', &self.text[1..])? + 2);
                rest.strip_suffix(delimiter).map(<[u8]>::to_vec)
            }
            _ => None,
        }
    }

    pub fn parameter(&self) -> Option<usize> {
        (self.class == Class::Parameter).then(|| str::from_utf8(&self.text[1..]).ok()?.parse().ok())?
    }
}

fn unquote(text: &[u8], quote: u8) -> Option<Vec<u8>> {
    let mut bytes = text.strip_prefix(&[quote])?.strip_suffix(&[quote])?.iter();
    let mut value = Vec::with_capacity(text.len());
    while let Some(&byte) = bytes.next() {
        if byte == quote && bytes.next() != Some(&quote) {
            return None;
        }
        value.push(byte);
    }
    Some(value)
}

pub struct Lexer<'a> {
    text: &'a [u8],
    at: usize,
    dialect: Dialect,
    /// A quote or a comment was never closed, which PostgreSQL rejects.
    pub unterminated: bool,
}

#[inline]
fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || byte >= 0x80
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r' | 0x0c)
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8], dialect: Dialect) -> Self {
        Self { text, at: 0, dialect, unterminated: false }
    }

    #[inline]
    fn byte(&self, at: usize) -> u8 {
        self.text.get(at).copied().unwrap_or(0)
    }

    #[inline]
    fn run(&self, mut at: usize, accepts: impl Fn(u8) -> bool) -> usize {
        while let Some(&byte) = self.text.get(at).filter(|&&byte| accepts(byte)) {
            at += self.dialect.step(byte);
        }
        at.min(self.text.len())
    }

    fn line_end(&self, at: usize) -> usize {
        memchr2(b'\n', b'\r', &self.text[at..]).map_or(self.text.len(), |found| at + found)
    }

    fn block_comment_end(&self, mut at: usize) -> Option<usize> {
        let mut depth = 0_usize;
        loop {
            match self.text.get(at..at + 2)? {
                b"/*" => (depth, at) = (depth + 1, at + 2),
                b"*/" if depth == 1 => return Some(at + 2),
                b"*/" => (depth, at) = (depth - 1, at + 2),
                _ => at += 1,
            }
        }
    }

    /// The end of the quoted text that opens at `at`.
    fn quoted_end(&self, mut at: usize, escapes: bool) -> Option<usize> {
        let quote = self.text[at];
        loop {
            at += 1;
            if escapes {
                while *self.text.get(at)? != quote {
                    at += usize::from(self.text[at] == b'\\');
                    at += self.dialect.step(self.byte(at));
                }
            } else {
                at += memchr(quote, &self.text[at..])?;
            }
            match self.continuation(at + 1, quote) {
                Some(next) => at = next,
                None => return Some(at + 1),
            }
        }
    }

    /// Where quoted text goes on: at a doubled quote, or for a string, at a quote on a later line.
    fn continuation(&self, mut at: usize, quote: u8) -> Option<usize> {
        let (start, mut new_line) = (at, false);
        loop {
            match self.byte(at) {
                byte if byte == quote => return (at == start || (new_line && quote == b'\'')).then_some(at),
                b'-' if self.byte(at + 1) == b'-' => at = self.line_end(at),
                byte if is_space(byte) => (new_line, at) = (new_line || matches!(byte, b'\n' | b'\r'), at + 1),
                _ => return None,
            }
        }
    }

    fn dollar(&self, start: usize) -> (Class, Option<usize>) {
        if self.byte(start + 1).is_ascii_digit() {
            return (Class::Parameter, Some(self.run(start + 1, |byte| byte.is_ascii_digit())));
        }
        let tag_end = self.run(start + 1, |byte| starts_word(byte) || byte.is_ascii_digit());
        if self.byte(tag_end) != b'$' {
            return (Class::Symbol, Some(start + 1));
        }
        let delimiter = &self.text[start..=tag_end];
        let found = memmem::find(&self.text[tag_end + 1..], delimiter);
        (Class::DollarString, found.map(|found| tag_end + 1 + found + delimiter.len()))
    }

    fn number_end(&self, start: usize) -> usize {
        if self.byte(start) == b'0' && matches!(self.byte(start + 1), b'x' | b'X' | b'o' | b'O' | b'b' | b'B') {
            return self.run(start + 2, |byte| byte.is_ascii_hexdigit() || byte == b'_');
        }
        let end = self.run(start, |byte| byte.is_ascii_digit() || matches!(byte, b'.' | b'_'));
        let digits = end + 1 + usize::from(matches!(self.byte(end + 1), b'+' | b'-'));
        if matches!(self.byte(end), b'e' | b'E') && self.byte(digits).is_ascii_digit() {
            return self.run(digits, |byte| byte.is_ascii_digit());
        }
        end
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    #[inline]
    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            let start = self.at;
            let (class, end) = match (*self.text.get(start)?, self.byte(start + 1)) {
                (byte, _) if is_space(byte) => (None, Some(start + 1)),
                (b'e' | b'E', b'\'') => (Some(Class::EscapeString), self.quoted_end(start + 1, true)),
                (byte, _) if starts_word(byte) => {
                    (Some(Class::Word), Some(self.run(start, |b| starts_word(b) || b.is_ascii_digit() || b == b'$')))
                }
                (b'0'..=b'9', _) | (b'.', b'0'..=b'9') => (Some(Class::Number), Some(self.number_end(start))),
                (b'-', b'-') => (None, Some(self.line_end(start))),
                (b'/', b'*') => (None, self.block_comment_end(start)),
                (b'\'', _) if self.dialect.backslash_escapes => {
                    (Some(Class::EscapeString), self.quoted_end(start, true))
                }
                (b'\'', _) => (Some(Class::String), self.quoted_end(start, false)),
                (b'"', _) => (Some(Class::QuotedName), self.quoted_end(start, false)),
                (b'$', _) => {
                    let (class, end) = self.dollar(start);
                    (Some(class), end)
                }
                _ => (Some(Class::Symbol), Some(start + 1)),
            };
            self.unterminated |= end.is_none();
            self.at = end.unwrap_or(self.text.len());
            if let Some(class) = class {
                return Some(Token { class, text: &self.text[start..self.at], start });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &[u8], dialect: Dialect) -> String {
        let words = Lexer::new(text, dialect).filter(|token| token.class == Class::Word);
        words.map(|token| String::from_utf8_lossy(token.text)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn quotes_and_comments_hide_their_contents() {
        let text = br#"a 'x''y' b "x""y" c /* x /* y */ z */ d $t$ x $$ y $t$ e E'x\'y' f '\' g$1 -- x"#;
        assert_eq!(words(text, Dialect::default()), "a b c d e f g$1");
    }

    #[test]
    fn an_escape_string_continues_on_the_next_line() {
        assert_eq!(words(b"a E'x' -- c\n 'y\\'z' b", Dialect::default()), "a b");
    }

    #[test]
    fn backslashes_escape_when_strings_do_not_conform() {
        let dialect = Dialect { backslash_escapes: true, ..Dialect::default() };
        assert_eq!(words(br"a 'x\'y' b", dialect), "a b");
    }

    #[test]
    fn a_trailing_byte_is_not_a_backslash() {
        let dialect = Dialect { encoding: Encoding::ShiftJis, ..Dialect::default() };
        assert_eq!(words(b"a E'\x95\x5c' b", dialect), "a b");
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn tokens_advance_and_stay_inside_any_text(text in r#"[eE'"$a1.\\/*\n é-]{0,24}"#, escapes: bool) {
            let dialect = Dialect { backslash_escapes: escapes, encoding: Encoding::DoubleByte };
            let mut end = 0;
            for token in Lexer::new(text.as_bytes(), dialect) {
                assert!(token.start >= end && !token.text.is_empty());
                let _ = (token.name(), token.string(), token.parameter());
                end = token.end();
            }
        }
    }
}
