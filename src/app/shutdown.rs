//! Signals, and letting clients go.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use crate::client::Frontend;
use crate::session::Signals;

/// A few clients are let go quickly; many take most of the grace period.
const MOST_BETWEEN_CLIENTS: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub enum Manner {
    /// TERM: clients are let go one after another, so that they do not all reconnect at once.
    Spread,
    /// INT: each client is let go as soon as its transaction ends.
    Prompt,
    /// QUIT.
    Immediate,
}

pub struct Shutdown {
    terminate: Signal,
    interrupt: Signal,
    quit: Signal,
    hang_up: Signal,
    /// Unless they are caught, USR1 and USR2 end the process.
    pause: Signal,
    resume: Signal,
}

impl Shutdown {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
            hang_up: signal(SignalKind::hangup())?,
            pause: signal(SignalKind::user_defined1())?,
            resume: signal(SignalKind::user_defined2())?,
        })
    }

    pub async fn requested(&mut self) -> Manner {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return Manner::Spread,
                _ = self.interrupt.recv() => return Manner::Prompt,
                _ = self.quit.recv() => return Manner::Immediate,
                _ = self.hang_up.recv() => tracing::warn!("ignoring HUP: new settings take a restart"),
                _ = self.pause.recv() => tracing::warn!("ignoring USR1"),
                _ = self.resume.recv() => tracing::warn!("ignoring USR2"),
            }
        }
    }

    /// Returns when the clients have gone, the grace period is over, or a second signal comes.
    pub async fn drain(&mut self, manner: Manner, frontend: &Frontend, grace: Duration) {
        let (start, mailboxes) = (Instant::now(), frontend.mailboxes());
        tracing::info!(?manner, clients = mailboxes.len(), "shutting down");
        let step = match manner {
            Manner::Spread => grace.mul_f64(0.8 / mailboxes.len().max(1) as f64).min(MOST_BETWEEN_CLIENTS),
            Manner::Prompt => Duration::ZERO,
            Manner::Immediate => return,
        };
        let let_go = async {
            for (mailbox, place) in mailboxes.iter().zip(0..) {
                sleep_until(start + step * place).await;
                mailbox.raise(Signals::DRAIN);
            }
            // Logins that were under way join the registry later.
            while frontend.client_count() > 0 {
                frontend.mailboxes().iter().for_each(|mailbox| mailbox.raise(Signals::DRAIN));
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            () = let_go => {}
            () = sleep(grace) => tracing::warn!(clients = frontend.client_count(), "shutdown_grace is over"),
            _ = self.requested() => {}
        }
    }
}
