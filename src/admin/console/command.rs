//! Reads the console's commands. It is a pure function of their text.
//!
//! Keywords are in any case. As in PgBouncer, a database's name keeps its case with or without quotes.

use crate::protocol::{PgError, code};
use crate::sql::{Dialect, Lexer, Token};

/// Settings of a session, which drivers set when they connect. They change nothing here.
const SESSION_SETTINGS: [&str; 12] = [
    "application_name",
    "client_encoding",
    "client_min_messages",
    "datestyle",
    "default_transaction_isolation",
    "default_transaction_read_only",
    "extra_float_digits",
    "intervalstyle",
    "search_path",
    "standard_conforming_strings",
    "statement_timeout",
    "timezone",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Empty,
    /// `SELECT 1`.
    Ping,
    Begin,
    /// COMMIT or ROLLBACK, by its tag. Neither undoes anything.
    End(&'static str),
    /// What drivers send to prepare or reset a session, by its tag.
    Ignored(&'static str),
    /// In lower case.
    Show(String),
    Control(Control),
}

/// What only an administrator may do. `None` stands for every database or server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    Pause(Option<String>),
    Resume(Option<String>),
    Disable(String),
    Enable(String),
    Reconnect(Option<String>),
    Kill(Option<String>),
    KillClient(i32),
    WaitClose(Option<String>),
    Reload,
    Set { key: String, value: String },
    Shutdown(Shutdown),
    Breaker(Position, Option<String>),
    ClearCache(Option<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    Now,
    WaitForClients,
    WaitForServers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Open,
    Closed,
    Auto,
}

impl Control {
    pub fn tag(&self) -> &'static str {
        match self {
            Self::Pause(_) => "PAUSE",
            Self::Resume(_) => "RESUME",
            Self::Disable(_) => "DISABLE",
            Self::Enable(_) => "ENABLE",
            Self::Reconnect(_) => "RECONNECT",
            Self::Kill(_) => "KILL",
            Self::KillClient(_) => "KILL_CLIENT",
            Self::WaitClose(_) => "WAIT_CLOSE",
            Self::Reload => "RELOAD",
            Self::Set { .. } => "SET",
            Self::Shutdown(_) => "SHUTDOWN",
            Self::Breaker(..) => "BREAKER",
            Self::ClearCache(_) => "CLEAR CACHE",
        }
    }
}

fn syntax_error(cause: impl std::fmt::Display) -> PgError {
    PgError::error(code::SYNTAX_ERROR, cause).with_hint("SHOW HELP lists the console's commands.")
}

/// At least one command, or the first error.
pub fn parse(text: &[u8]) -> Result<Vec<Command>, PgError> {
    let text = str::from_utf8(text).map_err(|_| syntax_error("the command is not UTF-8"))?;
    let mut lexer = Lexer::new(text.as_bytes(), Dialect::default());
    let tokens: Vec<_> = lexer.by_ref().collect();
    if lexer.unterminated {
        return Err(syntax_error("a quote or a comment is not closed"));
    }
    let mut commands = Vec::new();
    for (verb, rest) in tokens.split(|token| token.is(";")).filter_map(<[Token]>::split_first) {
        let verb = String::from_utf8_lossy(verb.text).to_uppercase();
        commands.push(Words { text, tokens: rest }.command(&verb).map_err(|expected| match expected {
            Some(expected) => syntax_error(format_args!("{verb} takes {expected}")),
            None => syntax_error(format_args!("the console has no command {}", verb.escape_debug())),
        })?);
    }
    Ok(if commands.is_empty() { vec![Command::Empty] } else { commands })
}

/// What follows a command's first word.
#[derive(Clone, Copy)]
struct Words<'a> {
    text: &'a str,
    tokens: &'a [Token<'a>],
}

impl Words<'_> {
    /// The error says what was expected, unless there is no such command.
    fn command(self, verb: &str) -> Result<Command, Option<&'static str>> {
        Ok(match verb {
            "SHOW" => Command::Show(self.as_written().ok_or("what to show")?.to_lowercase()),
            "SELECT" if self.are(&["1"]) => Command::Ping,
            "SELECT" if self.are(&["pg_advisory_unlock_all", "(", ")"]) => Command::Ignored("SELECT 0"),
            "BEGIN" | "START" => Command::Begin,
            "COMMIT" | "END" => Command::End("COMMIT"),
            "ROLLBACK" | "ABORT" => Command::End("ROLLBACK"),
            "RESET" if self.are(&["all"]) || self.start_with_session_setting() => Command::Ignored("RESET"),
            "DISCARD" => Command::Ignored("DISCARD ALL"),
            "DEALLOCATE" => Command::Ignored("DEALLOCATE"),
            "CLOSE" if self.are(&["all"]) => Command::Ignored("CLOSE CURSOR ALL"),
            "UNLISTEN" => Command::Ignored("UNLISTEN"),
            "SET" if self.start_with_session_setting() => Command::Ignored("SET"),
            _ => Command::Control(self.control(verb)?),
        })
    }

    fn control(self, verb: &str) -> Result<Control, Option<&'static str>> {
        const NAME: &str = "a database's name";
        let any_name = || self.optional_name().ok_or("a database's name, or nothing");
        Ok(match verb {
            "PAUSE" => Control::Pause(any_name()?),
            "RESUME" => Control::Resume(any_name()?),
            "RECONNECT" => Control::Reconnect(any_name()?),
            "KILL" => Control::Kill(any_name()?),
            "WAIT_CLOSE" => Control::WaitClose(any_name()?),
            "DISABLE" => Control::Disable(self.name().ok_or(NAME)?),
            "ENABLE" => Control::Enable(self.name().ok_or(NAME)?),
            "KILL_CLIENT" => {
                Control::KillClient(self.name().and_then(|id| id.parse().ok()).ok_or("an id from SHOW CLIENTS")?)
            }
            "RELOAD" => self.are(&[]).then_some(Control::Reload).ok_or("no argument")?,
            "SET" => self.assignment().ok_or("key = value")?,
            "SHUTDOWN" if self.are(&[]) => Control::Shutdown(Shutdown::Now),
            "SHUTDOWN" if self.are(&["wait_for_clients"]) => Control::Shutdown(Shutdown::WaitForClients),
            "SHUTDOWN" if self.are(&["wait_for_servers"]) => Control::Shutdown(Shutdown::WaitForServers),
            "SHUTDOWN" => Err("WAIT_FOR_CLIENTS, WAIT_FOR_SERVERS, or nothing")?,
            "BREAKER" => [("open", Position::Open), ("close", Position::Closed), ("auto", Position::Auto)]
                .into_iter()
                .find_map(|(word, position)| Some(Control::Breaker(position, self.after(word)?.optional_name()?)))
                .ok_or("OPEN, CLOSE or AUTO, and a name from SHOW BREAKERS or nothing")?,
            "CLEAR" => Control::ClearCache(
                self.after("cache").and_then(Words::optional_name).ok_or("CACHE, and a database's name or nothing")?,
            ),
            _ => return Err(None),
        })
    }

    fn are(self, words: &[&str]) -> bool {
        self.tokens.len() == words.len() && self.tokens.iter().zip(words).all(|(token, word)| token.is(word))
    }

    fn after(self, word: &str) -> Option<Self> {
        let (first, tokens) = self.tokens.split_first()?;
        first.is(word).then_some(Self { tokens, ..self })
    }

    fn start_with_session_setting(self) -> bool {
        let starts = |token: &Token| token.is_any(&SESSION_SETTINGS) || token.is_any(&["session", "time", "names"]);
        self.tokens.first().is_some_and(starts)
    }

    /// The value of one quoted token, or else the text.
    fn as_written(self) -> Option<String> {
        match self.tokens {
            [token] if token.is_string() => String::from_utf8(token.string()?).ok(),
            [token] if token.text.starts_with(b"\"") => String::from_utf8(token.name()?).ok(),
            tokens => self.text.get(tokens.first()?.start..tokens.last()?.end()).map(String::from),
        }
    }

    /// A name such as `my-db` or `db1:5432` needs no quotes.
    fn name(self) -> Option<String> {
        self.as_written().filter(|_| self.tokens.windows(2).all(|pair| pair[0].end() == pair[1].start))
    }

    fn optional_name(self) -> Option<Option<String>> {
        if self.tokens.is_empty() { Some(None) } else { self.name().map(Some) }
    }

    fn assignment(self) -> Option<Control> {
        let sign = self.tokens.iter().position(|token| token.is_any(&["=", "to"]))?;
        let (key, value) = (Self { tokens: &self.tokens[..sign], ..self }, &self.tokens[sign + 1..]);
        Some(Control::Set { key: key.name()?, value: Self { tokens: value, ..self }.as_written()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn control(text: &str) -> Control {
        match &parse(text.as_bytes()).unwrap()[..] {
            [Command::Control(control)] => control.clone(),
            other => panic!("{text} is {other:?}"),
        }
    }

    #[test]
    fn a_name_keeps_its_case_and_may_be_quoted() {
        for (text, name) in [("pause App;", "App"), ("PAUSE my-db", "my-db"), ("Pause \"a \"\"b;\" -- c", "a \"b;")] {
            assert_eq!(control(text), Control::Pause(Some(name.into())));
        }
        assert_eq!(control("breaker open db1:5432"), Control::Breaker(Position::Open, Some("db1:5432".into())));
    }

    #[test]
    fn a_value_is_taken_as_written_or_from_its_quotes() {
        let set = |key: &str, value: &str| Control::Set { key: key.into(), value: value.into() };
        assert_eq!(control("SET admission.queue.max_wait=1.5s"), set("admission.queue.max_wait", "1.5s"));
        assert_eq!(control("set admin_users TO 'a, o''b'"), set("admin_users", "a, o'b"));
    }

    #[test]
    fn what_drivers_send_is_no_control_command() {
        let commands = parse(b"SET extra_float_digits = 3;; SET TIME ZONE 'UTC'; select 1 /* ping */").unwrap();
        assert_eq!(commands, [Command::Ignored("SET"), Command::Ignored("SET"), Command::Ping]);
        assert_eq!(parse(b" ; -- ping").unwrap(), [Command::Empty]);
    }

    #[test]
    fn a_mistake_is_named_and_never_widens_a_command() {
        for (text, cause) in [
            ("KILL a b", "KILL takes a database's name, or nothing"),
            ("KILL \"app", "a quote or a comment is not closed"),
            ("DISABLE", "DISABLE takes a database's name"),
            ("SHUTDOWN later", "SHUTDOWN takes WAIT_FOR_CLIENTS, WAIT_FOR_SERVERS, or nothing"),
            ("KILL_CLIENT me", "KILL_CLIENT takes an id from SHOW CLIENTS"),
            ("SET pool.size =", "SET takes key = value"),
            ("RELOAD; vacuum", "the console has no command VACUUM"),
        ] {
            assert_eq!(parse(text.as_bytes()).unwrap_err().message(), format!("pgsluice: {cause}"));
        }
    }

    proptest! {
        #[test]
        fn any_text_gives_commands_or_a_syntax_error(
            text in "((set|show|kill|breaker|open|clear|cache|to|[=;'\"$é.e1 ]|/\\*|--) ?){0,8}|\\PC*"
        ) {
            match parse(text.as_bytes()) {
                Ok(commands) => prop_assert!(!commands.is_empty()),
                Err(error) => prop_assert!(error.is(code::SYNTAX_ERROR)),
            }
        }
    }
}
