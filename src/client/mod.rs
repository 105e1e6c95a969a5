//! One client, from login to goodbye.
//!
//! Between requests a client is a small record and a small future: no buffer, no timer, no backend. The futures that
//! do the work are boxed, and exist only while there is work.

mod entrance;
mod follow;
mod frontend;
mod incoming;
mod limits;
mod lobby;
mod local;
mod login;
mod long;
mod opening;
mod peers;
mod pids;
mod relay;
mod replication;
mod request;
mod shared;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

pub use entrance::Entrance;
use frontend::Seat;
pub use frontend::{Frontend, Operator, Registered, Rights, Visitor};
pub use incoming::Incoming;
use limits::{Activity, Watchdog};
use tokio::runtime::Handle;

use crate::backend::Failure;
use crate::net::Wire;
use crate::pool::Pool;
use crate::protocol::backend::notification_channel;
use crate::protocol::frame::{Malformed, Message};
use crate::protocol::{PgError, code};
use crate::session::{Mailbox, Session, Settings, Signals, Transaction};

/// Past this much in a buffer, nothing more is put in it until it drains.
const HIGH_WATER: usize = 64 << 10;
/// PostgreSQL sends a reply of this size while its statement runs, and stops if it cannot.
const SERVER_BUFFER: usize = 8 << 10;
/// Where the channel starts in a NotificationResponse.
const NOTIFICATION_TEXT: usize = 9;
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

struct Client {
    wire: Wire,
    session: Session,
    mailbox: Arc<Mailbox>,
    pool: Arc<Pool>,
    seat: Seat,
    /// How much of a message that is being dropped has yet to arrive.
    discarding: usize,
    /// When, and how many came in a tight loop before it.
    last_refusal: Option<Box<(Instant, u32)>>,
    watchdog: Option<Box<Watchdog>>,
    /// The settings that its presence has.
    shown: Option<Settings>,
}

/// Why a client's connection ends.
#[derive(Debug)]
enum Exit {
    Terminated,
    Vanished,
    Fatal(PgError),
}

impl From<Malformed> for Exit {
    fn from(malformed: Malformed) -> Self {
        Self::Fatal(malformed.into())
    }
}

impl From<Failure> for Exit {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure.into_fatal())
    }
}

/// Serves a client on a thread, until it leaves or belongs on another.
fn host(thread: &Handle, mut client: Box<Client>) {
    thread.spawn(async move {
        if !client.wire.is_home() {
            let Ok(wire) = client.wire.rehome() else { return client.pool.site.hub.forget(&client.mailbox) };
            client.wire = wire;
        }
        let exit = loop {
            if let Some(thread) = client.seat.frontend.threads.better_home(client.mailbox.key.pid as usize) {
                return host(&thread.clone(), client);
            }
            if let Err(exit) = poll_fn(|cx| client.poll_request(cx)).await {
                break exit;
            }
            let outcome = match client.pool.is_superseded() {
                true => Box::pin(client.follow()).await,
                false => Box::pin(client.serve()).await,
            };
            if let Err(exit) = outcome {
                break exit;
            }
            // A pipeline that is answered locally would otherwise keep the thread.
            tokio::task::consume_budget().await;
        };
        Box::pin(client.leave(exit)).await;
    });
}

impl Client {
    /// Waits, with no backend, for the start of a request or for new settings.
    fn poll_request(&mut self, cx: &mut Context) -> Poll<Result<(), Exit>> {
        let signals = self.poll_signals(cx)?;
        self.show_at_rest();
        if signals.contains(Signals::CANCEL) {
            self.mailbox.lower(Signals::CANCEL);
        }
        loop {
            self.discard_input(0);
            let is_idle = matches!(self.session.transaction, Transaction::None) && !self.session.skipping;
            self.watchdog.iter_mut().filter(|_| is_idle).for_each(|watchdog| watchdog.note_transaction_end());
            if is_idle && !signals.is_empty() {
                self.between_transactions(signals)?;
            }
            if self.pool.is_superseded() {
                return Poll::Ready(Ok(()));
            }
            let has_request = Incoming::peek(&self.wire.input)?.is_some() || self.awaits_long_statement();
            if has_request && self.wire.output.len() < HIGH_WATER {
                self.watchdog.iter_mut().for_each(|watchdog| watchdog.note_request());
                return Poll::Ready(Ok(()));
            }
            if ready!(self.poll_flush(cx)).is_err() {
                self.wire.output.clear();
            } else if !has_request && is_idle && signals.contains(Signals::NOTIFIED) && self.mailbox.is_notified() {
                continue;
            }
            if !has_request && !self.awaits_long_statement() {
                self.wire.trim(0);
                if let Some(error) =
                    self.poll_limits(cx, if is_idle { Activity::Idle } else { Activity::IdleInTransaction })
                {
                    return Poll::Ready(Err(Exit::Fatal(error)));
                }
                ready!(self.poll_fill(cx)).map_err(|_| Exit::Vanished)?;
            }
        }
    }

    #[inline]
    fn show_at_rest(&mut self) {
        self.mailbox.presence.note_answer();
        if self.shown.as_ref() != Some(&self.session.settings) {
            self.shown = Some(self.session.settings.clone());
            self.mailbox.presence.settings.lock().clone_from(&self.shown);
        }
    }

    /// The wire's, with the bytes counted.
    #[inline]
    fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let before = self.wire.input.len();
        let filled = ready!(self.wire.poll_fill(cx));
        self.pool.traffic.received.fetch_add((self.wire.input.len() - before) as u64, Relaxed);
        Poll::Ready(filled)
    }

    #[inline]
    fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        let before = self.wire.output.len();
        let flushed = self.wire.poll_flush(cx);
        if before > 0 {
            self.pool.traffic.sent.fetch_add((before - self.wire.output.len()) as u64, Relaxed);
        }
        flushed
    }

    /// The signals that are raised, unless one ends the connection.
    #[inline]
    fn poll_signals(&self, cx: &Context) -> Result<Signals, Exit> {
        let signals = self.mailbox.poll(cx);
        let error = if signals.contains(Signals::TERMINATE) {
            PgError::verbatim(code::TERMINATED, "terminating connection due to administrator command").into_fatal()
        } else if signals.contains(Signals::BACKLOG_FULL) {
            PgError::fatal(code::LIMIT_EXCEEDED, "too many notifications are waiting for this client to read them")
        } else if signals.contains(Signals::MISSED_NOTIFICATIONS) {
            PgError::fatal(code::TERMINATED, "the connection that listened for this client was lost")
                .with_hint("Reconnect, LISTEN again, and check for missed work.")
        } else {
            return Ok(signals);
        };
        Err(Exit::Fatal(error))
    }

    #[inline]
    fn poll_limits(&mut self, cx: &mut Context, activity: Activity) -> Option<PgError> {
        self.watchdog.as_mut()?.poll(cx, activity, &self.pool)
    }

    /// Acts on the signals that wait until no transaction is open.
    fn between_transactions(&mut self, signals: Signals) -> Result<(), Exit> {
        self.show_at_rest();
        if signals.contains(Signals::NOTIFIED) && self.wire.output.len() < HIGH_WATER {
            // An UNLISTEN also stops what arrived during its transaction.
            let is_wanted = |message: &&Arc<[u8]>| {
                notification_channel(Message(message).body()).is_ok_and(|name| self.session.channels.contains(name))
            };
            let notifications = self.mailbox.take_notifications(HIGH_WATER);
            for message in notifications.iter().filter(is_wanted) {
                if !self.shares_listening() && !message.iter().skip(NOTIFICATION_TEXT).all(u8::is_ascii) {
                    let cause = "client_encoding has changed since LISTEN, so a notification cannot be converted";
                    return Err(Exit::Fatal(PgError::fatal(code::NOT_SUPPORTED, cause)));
                }
                self.wire.output.push(message);
            }
        }
        if signals.contains(Signals::DRAIN) {
            return Err(Exit::Fatal(PgError::fatal(code::TERMINATED, "shutting down").with_hint("Reconnect.")));
        }
        Ok(())
    }

    /// Drops `len` more bytes of input, now or as they arrive.
    fn discard_input(&mut self, len: usize) {
        self.discarding += len;
        let at_hand = self.discarding.min(self.wire.input.len());
        self.wire.input.consume(at_hand);
        self.discarding -= at_hand;
    }

    /// Writes to the client and reads ahead from it while a request is under way, so that its leaving is noticed.
    /// Returns whether anything moved.
    #[inline]
    fn poll_socket(&mut self, cx: &mut Context) -> Result<bool, Exit> {
        let unwritten = self.wire.output.len();
        if let Poll::Ready(Err(_)) = self.poll_flush(cx) {
            if unwritten >= SERVER_BUFFER {
                return Err(Exit::Vanished);
            }
            // Only reading can tell whether it said goodbye first.
            self.wire.output.clear();
        }
        let made_room = unwritten >= HIGH_WATER && self.wire.output.len() < HIGH_WATER;
        if self.wire.input.len() >= HIGH_WATER && !matches!(Incoming::peek(&self.wire.input), Ok(None)) {
            return Ok(made_room);
        }
        match self.poll_fill(cx) {
            Poll::Ready(Ok(())) => Ok(true),
            // As in PostgreSQL, what comes before a Terminate completes.
            Poll::Ready(Err(_)) if !self.wire.input.ends_with(b"X\0\0\0\x04") => Err(Exit::Vanished),
            _ => Ok(made_room),
        }
    }

    fn stop_listening(&mut self, channel: Option<&[u8]>) {
        let mut channels = std::mem::take(&mut self.session.channels);
        for stopped in channels.extract_if(.., |known| channel.is_none_or(|channel| channel == known)) {
            self.pool.site.hub.unlisten(&stopped, &self.mailbox);
        }
        self.session.channels = channels;
    }

    /// Tells the client why its connection ends, if it is there to be told, and closes it.
    async fn hang_up(&mut self, exit: &Exit) {
        if let Exit::Fatal(error) = exit {
            error.write(self.wire.output.tail());
        }
        if !matches!(exit, Exit::Vanished) {
            _ = tokio::time::timeout(GOODBYE_TIMEOUT, self.wire.flush()).await;
        }
        self.wire.shut_down_writing();
        self.wire.output.clear();
    }

    async fn leave(mut self: Box<Self>, exit: Exit) {
        tracing::debug!(pid = self.mailbox.key.pid, ?exit, "client left");
        self.stop_listening(None);
        if !self.wire.output.is_empty() || matches!(exit, Exit::Fatal(_)) {
            self.hang_up(&exit).await;
        }
    }
}
