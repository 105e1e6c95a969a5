//! Recognises the commands that act on a session, from one statement's tokens.

use std::ops::Range;

use super::lexer::{Class, Token};
use super::quote;

/// What a whole query is, if it is one simple thing. Depends on the shape alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Empty,
    /// One SELECT, VALUES, TABLE or WITH.
    Read,
    /// A BEGIN that cannot fail, with its command tag.
    Begin(&'static str),
    Commit,
    Rollback,
    /// Starts with something else that a failed transaction accepts.
    LeavesFailure,
    Other,
}

/// A statement of a query that changes what the pooler tracks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// Its place among the query's statements.
    pub index: usize,
    pub is_last: bool,
    pub span: Range<usize>,
    pub action: Action,
}

/// `None` stands for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// RESET, or SET to DEFAULT.
    Reset {
        name: Option<Box<str>>,
        is_local: bool,
    },
    Prepare(Vec<u8>),
    Deallocate(Option<Vec<u8>>),
    Unlisten(Option<Vec<u8>>),
    DiscardSequences,
    DiscardAll,
}

/// A statement that is matched to its last token, so that it can be answered without the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lone {
    /// The value is known if it is spelled plainly.
    Set {
        name: Box<str>,
        value: Option<Vec<u8>>,
    },
    Reset(Option<Box<str>>),
    Deallocate(Option<Vec<u8>>),
    Listen(Vec<u8>),
    Unlisten(Option<Vec<u8>>),
    CloseAll,
    UnlockAll,
    DiscardAll,
    BackendPid,
    Signal {
        terminate: bool,
        pid: Operand,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operand {
    Literal(Vec<u8>),
    Parameter(usize),
}

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [Token<'a>]);

impl<'a> Cursor<'a> {
    /// Steps over these words if they all come next.
    pub fn eat(&mut self, words: &str) -> bool {
        let mut rest = self.0.iter();
        let matches = words.split(' ').all(|word| rest.next().is_some_and(|token| token.is(word)));
        if matches {
            self.0 = rest.as_slice();
        }
        matches
    }

    pub fn eat_any(&mut self, choices: &[&str]) -> bool {
        choices.iter().any(|words| self.eat(words))
    }

    fn take<T>(&mut self, read: impl FnOnce(&Token) -> Option<T>) -> Option<T> {
        let value = read(self.0.first()?)?;
        self.0 = &self.0[1..];
        Some(value)
    }

    pub fn name(&mut self) -> Option<Vec<u8>> {
        self.take(|token| token.name())
    }

    /// The parts of a dotted name.
    pub fn path(&mut self) -> Option<Vec<Vec<u8>>> {
        let mut parts = vec![self.name()?];
        while self.eat(".") {
            parts.push(self.name()?);
        }
        Some(parts)
    }

    /// A literal or a parameter, perhaps cast.
    pub fn operand(&mut self) -> Option<Operand> {
        let operand = self.take(|token| match token.class {
            Class::Number => Some(Operand::Literal(token.text.to_vec())),
            _ => token.parameter().map(Operand::Parameter).or_else(|| token.string().map(Operand::Literal)),
        })?;
        while self.eat(": :") {
            self.path()?;
        }
        Some(operand)
    }

    fn name_or_all(&mut self, all: &str) -> Option<Option<Vec<u8>>> {
        if self.eat(all) { Some(None) } else { self.name().filter(|name| !name.is_empty()).map(Some) }
    }

    fn setting(&mut self) -> Option<Box<str>> {
        const ALIASES: &[(&str, &str)] = &[
            ("time zone", "timezone"),
            ("session authorization", "session_authorization"),
            ("xml option", "xmloption"),
            ("names", "client_encoding"),
            ("schema", "search_path"),
        ];
        let is_dotted = self.0.get(1).is_some_and(|token| token.is("."));
        match ALIASES.iter().find(|(words, _)| !is_dotted && self.eat(words)) {
            Some((_, name)) => Some((*name).into()),
            None => Some(String::from_utf8_lossy(&self.path()?.join(&b'.')).to_ascii_lowercase().into()),
        }
    }
}

/// What a SET or a RESET names.
pub struct Assignment<'a> {
    /// Empty for RESET ALL.
    pub names: Vec<Box<str>>,
    pub is_local: bool,
    pub to_default: bool,
    value: Cursor<'a>,
}

impl<'a> Assignment<'a> {
    /// `None` for anything else, and for what only concerns the transaction.
    pub fn read(mut cursor: Cursor<'a>) -> Option<Self> {
        let is_reset = cursor.eat("reset");
        if !is_reset && !cursor.eat("set") {
            return None;
        }
        let is_followed_by = |cursor: Cursor, words| cursor.0.get(1).is_some_and(|token| token.is_any(words));
        let has_scope = !is_reset && !is_followed_by(cursor, &[".", "authorization", "characteristics"]);
        let is_local = has_scope && !cursor.eat("session") && cursor.eat("local");
        let names = if cursor.eat("session characteristics") {
            ["isolation", "read_only", "deferrable"].map(|mode| format!("default_transaction_{mode}").into()).into()
        } else if is_reset && cursor.eat("all") {
            Vec::new()
        } else {
            vec![cursor.setting()?]
        };
        let for_transaction = |name: &str| {
            let mode = name.strip_prefix("transaction");
            name == "constraints" || matches!(mode, Some("" | "_isolation" | "_read_only" | "_deferrable"))
        };
        if names.iter().any(|name| for_transaction(name)) {
            return None;
        }
        cursor.eat_any(&["to", "="]);
        let to_default = is_reset || cursor.eat_any(&["default", "local"]);
        Some(Self { names, is_local, to_default, value: cursor })
    }

    fn lone(self, is_reset: bool) -> Option<Lone> {
        let is_identity = self.names.iter().any(|name| ["role", "session_authorization", "seed"].contains(&&**name));
        if self.is_local || self.names.len() > 1 || (is_identity && !is_reset) {
            return None;
        }
        let name = self.names.into_iter().next();
        match self.value.0 {
            [] if is_reset => Some(Lone::Reset(name)),
            _ if self.to_default => None,
            [first, ..] if first.is("from") => None,
            values => name.map(|name| Lone::Set { value: plain_value(&name, values), name }),
        }
    }
}

/// The text that a SET stores, if its value is spelled plainly.
fn plain_value(name: &str, tokens: &[Token]) -> Option<Vec<u8>> {
    let is_simple = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || *byte == b'_';
    let element = |tokens: &[Token]| {
        let [only] = tokens else { return None };
        let value = match only.class {
            Class::Number if only.text == b"0" || only.text[0] != b'0' => only.text.to_vec(),
            _ if is_reserved(only) && !only.is_any(&["on", "true", "false"]) => return None,
            _ => only.string().or_else(|| only.name())?,
        };
        let is_bare = name != "search_path" || (!value.is_empty() && value.iter().all(is_simple));
        Some(if is_bare { value } else { quote::name(&value) }).filter(|value| value.is_ascii())
    };
    let elements: Vec<_> = tokens.split(|token| token.is(",")).map(element).collect::<Option<_>>()?;
    (elements.len() == 1 || matches!(name, "search_path" | "datestyle")).then(|| elements.join(&b", "[..]))
}

impl Kind {
    pub fn of(statements: &[&[Token]]) -> Self {
        let Some(&first) = statements.first() else { return Self::Empty };
        let is_alone = statements.len() == 1;
        let mut cursor = Cursor(first);
        let kind = if cursor.eat_any(&["select", "with", "values", "table", "("]) {
            return if is_alone { Self::Read } else { Self::Other };
        } else if cursor.eat("start transaction") {
            Self::Begin("START TRANSACTION")
        } else if cursor.eat_any(&["begin work", "begin transaction", "begin"]) {
            Self::Begin("BEGIN")
        } else if cursor.eat_any(&["commit", "end"]) {
            Self::Commit
        } else if cursor.eat_any(&["rollback", "abort"]) {
            Self::Rollback
        } else {
            return Self::Other;
        };
        if let Self::Begin(_) = kind {
            // SERIALIZABLE and READ WRITE are left out because a standby rejects them.
            let modes =
                ["isolation level read committed", "isolation level repeatable read", "read only", "not deferrable"];
            while cursor.eat_any(&modes) {}
            return if is_alone && cursor.0.is_empty() { kind } else { Self::Other };
        }
        cursor.eat_any(&["work", "transaction"]);
        if is_alone && cursor.0.is_empty() { kind } else { Self::LeavesFailure }
    }
}

impl Action {
    pub fn read(mut cursor: Cursor) -> Option<Self> {
        if let Some(assignment) = Assignment::read(cursor) {
            let Assignment { names, is_local, to_default, .. } = assignment;
            return to_default.then(|| Self::Reset { name: names.into_iter().next(), is_local });
        }
        if cursor.eat("prepare") {
            let name = cursor.name()?;
            return cursor.eat_any(&["as", "("]).then_some(Self::Prepare(name));
        }
        if cursor.eat("deallocate") {
            let _ = cursor.0.len() > 1 && cursor.eat("prepare");
            return cursor.name_or_all("all").map(Self::Deallocate);
        }
        if cursor.eat("unlisten") {
            return cursor.name_or_all("*").map(Self::Unlisten);
        }
        if cursor.eat("discard sequences") {
            return Some(Self::DiscardSequences);
        }
        cursor.eat("discard all").then_some(Self::DiscardAll)
    }
}

/// Reserved words that people do try as names; the server must be the one to reject them.
fn is_reserved(token: &Token) -> bool {
    token.is_any(&[
        "all", "and", "any", "array", "as", "case", "check", "column", "create", "default", "do", "end", "false",
        "fetch", "for", "from", "grant", "group", "in", "is", "join", "left", "like", "limit", "not", "null", "offset",
        "on", "or", "order", "primary", "right", "select", "table", "to", "true", "union", "user", "when", "where",
        "window",
    ])
}

impl Lone {
    pub fn read(mut cursor: Cursor) -> Option<Self> {
        if let Some(assignment) = Assignment::read(cursor) {
            return assignment.lone(cursor.eat("reset"));
        }
        let lone = if cursor.eat_any(&["deallocate prepare", "deallocate"]) {
            Self::Deallocate(cursor.name_or_all("all")?)
        } else if cursor.eat("close all") {
            Self::CloseAll
        } else if cursor.eat("discard all") {
            Self::DiscardAll
        } else if cursor.eat("select") {
            Self::read_call(&mut cursor)?
        } else if cursor.0.get(1).is_some_and(is_reserved) {
            return None;
        } else if cursor.eat("listen") {
            Self::Listen(cursor.name_or_all("*")??)
        } else if cursor.eat("unlisten") {
            Self::Unlisten(cursor.name_or_all("*")?)
        } else {
            return None;
        };
        cursor.0.is_empty().then_some(lone)
    }

    fn read_call(cursor: &mut Cursor) -> Option<Self> {
        cursor.eat("pg_catalog .");
        if cursor.eat("pg_advisory_unlock_all ( )") {
            return Some(Self::UnlockAll);
        }
        if cursor.eat("pg_backend_pid ( )") {
            return Some(Self::BackendPid);
        }
        let terminate = cursor.eat("pg_terminate_backend (");
        let pid = (terminate || cursor.eat("pg_cancel_backend (")).then(|| cursor.operand())??;
        cursor.eat(")").then_some(Self::Signal { terminate, pid })
    }
}
