//! One connection to PostgreSQL, and what it holds.

mod connect;
mod dial;
mod secret;
mod statements;

use std::io;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

pub use connect::Login;
use dial::dial;
pub use secret::Secret;
pub use statements::{ServerStatements, SlotKey, SlotName};
use tokio::time::timeout;

use crate::net::{Address, Wire};
use crate::protocol::backend::{self, Status};
use crate::protocol::frame::{self, Malformed};
use crate::protocol::startup::CancelKey;
use crate::protocol::{PgError, Reported, code, frontend};
use crate::session::Settings;

/// The largest reply to a query of our own.
pub const MAX_OWN_REPLY: usize = 64 << 20;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The server answered, with a refusal.
    #[error("{0}")]
    Server(#[from] PgError),
}

impl From<Malformed> for Failure {
    fn from(malformed: Malformed) -> Self {
        Self::Io(io::Error::new(io::ErrorKind::InvalidData, malformed))
    }
}

impl From<tokio::time::error::Elapsed> for Failure {
    fn from(elapsed: tokio::time::error::Elapsed) -> Self {
        Self::Io(elapsed.into())
    }
}

impl Failure {
    /// Whether it shows that the server is down. Running out of descriptors here does not.
    pub fn is_outage(&self) -> bool {
        use rustix::io::Errno;
        match self {
            Self::Io(error) => !matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)),
            Self::Server(error) => error.is(code::CANNOT_CONNECT_NOW) || error.is(code::TERMINATED),
        }
    }

    /// The server's refusal, if trying again would only repeat it.
    pub fn refusal(&self) -> Option<&PgError> {
        match self {
            Self::Server(error) if !self.is_outage() && !error.is(code::TOO_MANY_CONNECTIONS) => Some(error),
            _ => None,
        }
    }

    /// What a client whose connection this ends is told.
    pub fn into_fatal(self) -> PgError {
        match self {
            Self::Server(error) => error.into_fatal(),
            Self::Io(error) => {
                PgError::fatal(code::CONNECTION_FAILURE, format_args!("lost the database server: {error}"))
                    .with_hint("Reconnect. A transaction in progress may or may not have committed.")
            }
        }
    }
}

/// What came of a query of our own.
#[derive(Default)]
pub struct Outcome {
    pub rows: Vec<Vec<String>>,
    pub notices: Vec<PgError>,
    /// Whole NotificationResponse messages.
    pub notifications: Vec<Arc<[u8]>>,
    pub error: Option<PgError>,
}

impl Outcome {
    pub fn succeeded(self) -> Result<Self, Failure> {
        self.error.clone().map_or(Ok(self), |error| Err(error.into()))
    }
}

pub struct Backend {
    pub wire: Wire,
    pub canceller: Arc<Canceller>,
    pub reported: Reported,
    /// The settings in force. `None` after opaque code, which calls for a scrub.
    pub applied: Option<Settings>,
    pub statements: ServerStatements,
    /// Its notifications may still be on their way to the shared LISTEN connection.
    pub has_notified: bool,
    /// It may have used a temporary table, which fixes `temp_buffers` for good.
    pub has_temporary_schema: bool,
}

impl Backend {
    /// Runs a simple query of our own. Nothing else may be owed.
    pub async fn run(&mut self, sql: impl AsRef<[u8]>) -> Result<Outcome, Failure> {
        self.statements.unnamed = None;
        frontend::write_query(self.wire.output.tail(), sql.as_ref());
        self.collect().await
    }

    /// The same for one statement with one parameter, in text.
    pub async fn run_bound(&mut self, sql: &str, parameter: &str) -> Result<Outcome, Failure> {
        self.statements.unnamed = None;
        let out = self.wire.output.tail();
        let arguments = [&[0, 0, 0, 1], &(parameter.len() as u32).to_be_bytes(), parameter.as_bytes(), &[0, 0]];
        frontend::Parse { name: b"", text: sql.as_bytes(), types: frontend::NO_TYPES }.write(out);
        frontend::Bind { portal: b"", statement: b"", arguments: &arguments.concat() }.write(out);
        frontend::Execute { portal: b"", max_rows: 0 }.write(out);
        frame::write_empty(out, frontend::SYNC);
        self.collect().await
    }

    /// Reads the replies to a request of our own, up to its ReadyForQuery.
    pub async fn collect(&mut self) -> Result<Outcome, Failure> {
        let mut outcome = Outcome::default();
        loop {
            let received = self.wire.receive(MAX_OWN_REPLY).await?;
            match received.parts() {
                (backend::DATA_ROW, body) => outcome.rows.push(backend::read_data_row(body)?),
                (backend::NOTICE, body) => outcome.notices.push(PgError::from_body(body)),
                (backend::NOTIFICATION, _) => outcome.notifications.push(received.message().0.into()),
                (backend::PARAMETER_STATUS, body) => self.reported.update(body),
                (backend::ERROR, body) => match PgError::from_body(body) {
                    error if error.is_fatal() => return Err(error.into()),
                    error => outcome.error = Some(error),
                },
                (backend::READY, body) => return Ok(Status::read(body).map(|_| outcome)?),
                _ => {}
            }
        }
    }

    /// Runs a query of our own under a client's settings, whose `statement_timeout` may take a few tries to beat.
    pub async fn insist(&mut self, sql: &str) -> Result<Outcome, Failure> {
        const TRIES: usize = 10;
        let mut outcome = self.run(sql).await?;
        for _ in 1..TRIES {
            if !outcome.error.as_ref().is_some_and(|error| error.is(code::CANCELLED)) {
                break;
            }
            let notifications = outcome.notifications;
            outcome = self.run(sql).await?;
            outcome.notifications.splice(..0, notifications);
        }
        Ok(outcome)
    }

    /// Leaves the session as new.
    pub async fn discard_all(&mut self) -> Result<(), Failure> {
        self.insist("DISCARD ALL").await?.succeeded()?;
        self.statements.clear();
        self.applied = Some(Settings::default());
        Ok(())
    }

    /// An idle backend that has anything to say is saying goodbye.
    pub fn is_alive(&mut self) -> bool {
        if self.wire.is_home() {
            self.wire.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending() && self.wire.input.is_empty()
        } else {
            !self.wire.stream().has_input()
        }
    }

    /// Returns once the server process has gone, or has been silent past a deadline.
    /// `is_at_rest` says that nothing is half sent, so that a Terminate can follow.
    pub async fn close(mut self, is_at_rest: bool) {
        let goodbye = async {
            if is_at_rest {
                frame::write_empty(self.wire.output.tail(), frontend::TERMINATE);
                self.wire.flush().await?;
            }
            self.wire.shut_down_writing();
            read_to_end(&mut self.wire).await
        };
        _ = timeout(CLOSE_TIMEOUT, goodbye).await;
    }
}

async fn read_to_end(wire: &mut Wire) -> io::Result<()> {
    while wire.fill().await.is_ok() {
        wire.input.clear();
    }
    Ok(())
}

pub struct Canceller {
    /// The way by which the backend was reached.
    pub address: Address,
    pub key: CancelKey,
}

impl Canceller {
    /// Returns once the server has closed the socket, by when it has signalled the backend.
    /// After an error the cancel may still be on its way.
    pub async fn cancel(self: Arc<Self>) -> io::Result<()> {
        let request = async {
            let (mut wire, _) = self.address.connect().await?;
            self.key.write_request(wire.output.tail());
            wire.flush().await?;
            read_to_end(&mut wire).await
        };
        timeout(CANCEL_TIMEOUT, request).await?
    }
}
