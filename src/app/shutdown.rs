//! The requests to stop, and letting clients go.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::admin::console;
use crate::client::{Frontend, Registered};
use crate::session::Signals;

/// A few clients are let go quickly; many take half of the grace period, and the last one's transaction the rest.
const MOST_BETWEEN_CLIENTS: Duration = Duration::from_millis(50);
/// For cancelling what outlasts the grace period. The server would not notice our exit, and would commit it.
const LAST_ORDERS: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// SHUTDOWN WAIT_FOR_CLIENTS: clients have the grace period to leave by themselves, and then it is as for TERM.
    Patient,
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
    orders: mpsc::Receiver<console::Shutdown>,
}

impl Shutdown {
    pub fn listen(orders: mpsc::Receiver<console::Shutdown>) -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
            orders,
        })
    }

    pub async fn requested(&mut self) -> Manner {
        tokio::select! {
            _ = self.terminate.recv() => Manner::Spread,
            _ = self.interrupt.recv() => Manner::Prompt,
            _ = self.quit.recv() => Manner::Immediate,
            Some(order) = self.orders.recv() => match order {
                console::Shutdown::WaitForClients => Manner::Patient,
                console::Shutdown::WaitForServers => Manner::Prompt,
                console::Shutdown::Now => Manner::Immediate,
            },
        }
    }

    /// Runs the shutdown. A second request cuts it short.
    pub async fn unless_hurried(&mut self, stage: impl Future<Output = ()>) {
        tokio::select! {
            () = stage => {},
            _ = self.requested() => {},
        }
    }
}

/// Those that are still logging in count too, but the console's do not.
fn remaining(frontend: &Frontend) -> usize {
    frontend.connection_count().saturating_sub(frontend.operators().len())
}

/// Returns when the clients have gone, or the grace period is over.
pub async fn drain(manner: Manner, frontend: &Frontend, grace: Duration) {
    let until_gone = async |signals| {
        while remaining(frontend) > 0 {
            frontend.clients().iter().for_each(|client| let_go(client, signals, frontend));
            sleep(LOOK_EVERY).await;
        }
    };
    match manner {
        Manner::Patient => _ = timeout(grace, until_gone(Signals::empty())).await,
        Manner::Immediate => return,
        Manner::Spread | Manner::Prompt => {}
    }
    let (start, clients) = (Instant::now(), frontend.clients());
    let step = match manner {
        Manner::Prompt => Duration::ZERO,
        _ => grace.mul_f64(0.5 / clients.len().max(1) as f64).min(MOST_BETWEEN_CLIENTS),
    };
    let one_by_one = async {
        for (client, place) in clients.into_iter().zip(0..) {
            sleep_until(start + step * place).await;
            let_go(&client, Signals::DRAIN, frontend);
        }
        // Logins that were under way join the registry later.
        until_gone(Signals::DRAIN).await;
    };
    if timeout(grace, one_by_one).await.is_err() {
        tracing::warn!(clients = remaining(frontend), "shutdown_grace is over");
        _ = timeout(LAST_ORDERS, until_gone(Signals::TERMINATE)).await;
    }
}

fn let_go(client: &Registered, signals: Signals, frontend: &Frontend) {
    if !signals.is_empty() {
        // Once a pause has closed the backends, no transaction is left to finish.
        let is_stuck = frontend.pools.is_paused(Some(&client.pool.database)) && client.pool.census().open == 0;
        client.visitor.mailbox.raise(if is_stuck { Signals::TERMINATE } else { signals });
    }
}
