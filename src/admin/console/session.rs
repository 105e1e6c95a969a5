//! One client of the console: its messages, by the simple and the extended protocol.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::timeout;

use super::command::{self, Command};
use super::table::{Columns, Row, row};
use super::{Console, topics};
use crate::client::{Operator, Rights};
use crate::protocol::backend::{self, Status};
use crate::protocol::frontend::{self, Bind, Execute, Parse, Target};
use crate::protocol::{PgError, code, frame};
use crate::session::Signals;

const MAX_MESSAGE: usize = 64 << 10;
const MAX_STATEMENTS: usize = 1000;
/// Each may hold a whole result.
const MAX_PORTALS: usize = 16;
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
const WARNING: &str = "01000";
const NO_SUCH_STATEMENT: &str = "26000";
const NO_SUCH_PORTAL: &str = "34000";

struct Session {
    console: Arc<Console>,
    operator: Operator,
    statements: HashMap<Vec<u8>, Command>,
    portals: HashMap<Vec<u8>, Portal>,
    /// Only so that drivers see the status that they expect.
    status: Status,
    /// An extended message has failed, and what follows is dropped up to its Sync.
    is_skipping: bool,
}

struct Portal {
    command: Command,
    binary: Vec<bool>,
    /// Once it has run, the rows that have yet to be sent.
    rows: Option<VecDeque<Row>>,
}

pub async fn serve(console: Arc<Console>, operator: Operator) {
    let (statements, portals) = Default::default();
    let mut session = Session { console, operator, statements, portals, status: Status::Idle, is_skipping: false };
    session.greet();
    if let Err(error) = session.converse().await {
        error.into_fatal().write(session.out());
    }
    _ = timeout(GOODBYE_TIMEOUT, session.operator.wire.flush()).await;
}

fn killed() -> PgError {
    PgError::fatal(code::TERMINATED, "terminating connection due to administrator command")
}

fn columns(command: &Command) -> Result<Option<Columns>, PgError> {
    Ok(match command {
        Command::Show(name) => Some(topics::find(name)?.columns),
        Command::Ping => Some(Columns("?column?:int")),
        _ => None,
    })
}

fn describe(out: &mut Vec<u8>, command: &Command, binary: &[bool]) -> Result<(), PgError> {
    match columns(command)? {
        Some(columns) => columns.describe(out, binary),
        None => frame::write_empty(out, backend::NO_DATA),
    }
    Ok(())
}

fn missing(code: &str, what: &str, name: &[u8]) -> PgError {
    PgError::verbatim(code, format_args!("{what} \"{}\" does not exist", String::from_utf8_lossy(name)))
}

fn keep<T>(kept: &mut HashMap<Vec<u8>, T>, most: usize, name: &[u8], value: T) -> Result<(), PgError> {
    if kept.len() >= most && !kept.contains_key(name) {
        return Err(PgError::error(code::LIMIT_EXCEEDED, "too many statements or portals are open on the console"));
    }
    kept.insert(name.into(), value);
    Ok(())
}

impl Session {
    fn out(&mut self) -> &mut Vec<u8> {
        self.operator.wire.output.tail()
    }

    fn greet(&mut self) {
        let out = self.operator.wire.output.tail();
        for (name, value) in topics::PARAMETERS {
            frame::write(out, backend::PARAMETER_STATUS, |out| {
                [name, value].iter().for_each(|text| frame::put_text(out, text.as_bytes()));
            });
        }
        self.operator.mailbox.key.write_key_data(out);
        self.status.write(out);
    }

    async fn converse(&mut self) -> Result<(), PgError> {
        let mailbox = self.operator.mailbox.clone();
        loop {
            let is_killed = poll_fn(|cx| match mailbox.poll(cx).contains(Signals::TERMINATE) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            });
            let received = tokio::select! {
                biased;
                () = is_killed => return Err(killed()),
                received = self.operator.wire.receive(MAX_MESSAGE) => received,
            };
            let received = received.map_err(|cause| PgError::fatal(code::PROTOCOL_VIOLATION, cause))?;
            let (tag, body) = received.parts();
            let outcome = match tag {
                frontend::TERMINATE => return Ok(()),
                frontend::SYNC => Ok(()),
                _ if self.is_skipping => continue,
                _ => self.answer(tag, body).await,
            };
            match outcome {
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => {
                    error.write(self.out());
                    self.is_skipping = true;
                }
                Ok(()) => {}
            }
            if matches!(tag, frontend::SYNC | frontend::QUERY) {
                self.is_skipping = false;
                self.portals.retain(|_, _| self.status != Status::Idle);
                self.status.write(self.out());
            }
        }
    }

    async fn answer(&mut self, tag: u8, body: &[u8]) -> Result<(), PgError> {
        match tag {
            frontend::QUERY => {
                for command in command::parse(frontend::query_text(body)?)? {
                    columns(&command)?.into_iter().for_each(|columns| columns.describe(self.out(), &[]));
                    self.execute(&mut Portal { command, binary: Vec::new(), rows: None }, usize::MAX).await?;
                }
            }
            frontend::PARSE => self.parse(Parse::read(body)?)?,
            frontend::BIND => self.bind(Bind::read(body)?)?,
            frontend::DESCRIBE => self.describe(Target::read(body)?)?,
            frontend::EXECUTE => {
                let Execute { portal: name, max_rows } = Execute::read(body)?;
                let mut portal = self.portals.remove(name).ok_or_else(|| missing(NO_SUCH_PORTAL, "portal", name))?;
                self.execute(&mut portal, if max_rows > 0 { max_rows as usize } else { usize::MAX }).await?;
                self.portals.insert(name.into(), portal);
            }
            frontend::CLOSE => {
                match Target::read(body)? {
                    Target { kind: frontend::STATEMENT, name } => _ = self.statements.remove(name),
                    Target { name, .. } => _ = self.portals.remove(name),
                }
                frame::write_empty(self.out(), backend::CLOSE_COMPLETE);
            }
            frontend::FLUSH => {}
            _ => {
                let cause = format_args!("the console takes no message of type '{}'", tag.escape_ascii());
                return Err(PgError::fatal(code::PROTOCOL_VIOLATION, cause));
            }
        }
        Ok(())
    }

    fn parse(&mut self, parse: Parse) -> Result<(), PgError> {
        let Ok([command]) = <[_; 1]>::try_from(command::parse(parse.text)?) else {
            let message = "cannot insert multiple commands into a prepared statement";
            return Err(PgError::verbatim(code::SYNTAX_ERROR, message));
        };
        columns(&command)?;
        keep(&mut self.statements, MAX_STATEMENTS, parse.name, command)?;
        frame::write_empty(self.out(), backend::PARSE_COMPLETE);
        Ok(())
    }

    fn statement(&self, name: &[u8]) -> Result<Command, PgError> {
        self.statements.get(name).cloned().ok_or_else(|| missing(NO_SUCH_STATEMENT, "prepared statement", name))
    }

    fn bind(&mut self, bind: Bind) -> Result<(), PgError> {
        let command = self.statement(bind.statement)?;
        if bind.layout()?.0 > 0 {
            return Err(PgError::error(code::NOT_SUPPORTED, "the console's commands take no parameters"));
        }
        let count = columns(&command)?.map_or(0, Columns::len);
        let binary = (0..count).map(|column| bind.layout_at(column).is_ok_and(|layout| layout.1)).collect();
        keep(&mut self.portals, MAX_PORTALS, bind.portal, Portal { command, binary, rows: None })?;
        frame::write_empty(self.out(), backend::BIND_COMPLETE);
        Ok(())
    }

    fn describe(&mut self, Target { kind, name }: Target) -> Result<(), PgError> {
        if kind == frontend::STATEMENT {
            let command = self.statement(name)?;
            frame::write(self.out(), backend::PARAMETER_DESCRIPTION, |out| out.extend(frontend::NO_TYPES));
            return describe(self.out(), &command, &[]);
        }
        let portal = self.portals.get(name).ok_or_else(|| missing(NO_SUCH_PORTAL, "portal", name))?;
        describe(self.operator.wire.output.tail(), &portal.command, &portal.binary)
    }

    async fn execute(&mut self, portal: &mut Portal, max_rows: usize) -> Result<(), PgError> {
        let rows = match &mut portal.rows {
            Some(rows) => rows,
            unrun => unrun.insert(self.run(&portal.command).await?.into()),
        };
        if let Some(columns) = columns(&portal.command)? {
            for row in rows.drain(..max_rows.min(rows.len())) {
                columns.write_row(self.out(), &row, &portal.binary);
            }
        }
        let out = self.out();
        match &portal.command {
            _ if !rows.is_empty() => frame::write_empty(out, backend::PORTAL_SUSPENDED),
            Command::Empty => frame::write_empty(out, backend::EMPTY_QUERY),
            Command::Ping => backend::write_command_complete(out, "SELECT 1"),
            Command::Begin => backend::write_command_complete(out, "BEGIN"),
            Command::End(tag) | Command::Ignored(tag) => backend::write_command_complete(out, tag),
            Command::Show(_) => backend::write_command_complete(out, "SHOW"),
            Command::Control(control) => backend::write_command_complete(out, control.tag()),
        }
        // Many commands in one query must not pile up their results.
        if self.operator.wire.output.len() > MAX_MESSAGE {
            self.operator.wire.flush().await.map_err(|cause| PgError::fatal(code::CONNECTION_FAILURE, cause))?;
        }
        Ok(())
    }

    async fn run(&mut self, command: &Command) -> Result<Vec<Row>, PgError> {
        self.operator.mailbox.presence.note_request(std::time::Instant::now());
        match command {
            Command::Show(name) => return Ok((topics::find(name)?.rows)(&self.console)),
            Command::Ping => return Ok(vec![row![1]]),
            Command::Begin => self.status = Status::InTransaction,
            Command::End(_) => self.status = Status::Idle,
            Command::Empty | Command::Ignored(_) => {}
            Command::Control(control) if self.operator.rights != Rights::Admin => {
                let cause = format_args!("admin access needed for {}", control.tag());
                return Err(
                    PgError::error(code::INSUFFICIENT_PRIVILEGE, cause).with_hint("Log in as one of admin.users.")
                );
            }
            Command::Control(control) => {
                let console = self.console.clone();
                let user = self.operator.user.clone();
                if let Some(warning) = self.unless_interrupted(console.control(control, &user)).await? {
                    let notice = PgError::error(WARNING, warning).with(b'S', "WARNING").with(b'V', "WARNING");
                    notice.write_as(backend::NOTICE, self.out());
                }
            }
        }
        Ok(Vec::new())
    }

    /// Stops waiting for a command if the operator cancels or leaves. What it has set in motion goes on.
    async fn unless_interrupted<T>(&mut self, work: impl Future<Output = Result<T, PgError>>) -> Result<T, PgError> {
        let Operator { wire, mailbox, .. } = &mut self.operator;
        mailbox.lower(Signals::CANCEL);
        let interruption = poll_fn(|cx| {
            let signals = mailbox.poll(cx);
            if signals.contains(Signals::TERMINATE) {
                return Poll::Ready(killed());
            } else if signals.contains(Signals::CANCEL) {
                let error = PgError::error(code::CANCELLED, "canceling statement due to user request");
                return Poll::Ready(error.with_hint("Only the wait has ended. RESUME undoes a PAUSE."));
            }
            while wire.input.len() < MAX_MESSAGE {
                if let Err(cause) = std::task::ready!(wire.poll_fill(cx)) {
                    return Poll::Ready(PgError::fatal(code::CONNECTION_FAILURE, cause));
                }
            }
            Poll::Pending
        });
        tokio::select! {
            biased;
            outcome = work => outcome,
            error = interruption => Err(error),
        }
    }
}
