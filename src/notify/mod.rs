//! LISTEN for all of a database's clients, through one shared connection.
//!
//! A subscription is acknowledged only once that connection is listening. If it drops, its listeners are
//! disconnected, since they have no other way to learn that they may have missed something.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::backend::{Backend, Failure, Login, MAX_OWN_REPLY};
use crate::protocol::frame::Message;
use crate::protocol::{PgError, Reported, backend};
use crate::server::{Place, Service};
use crate::session::{Mailbox, Signals};
use crate::sql::quote;

const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BATCH: usize = 256;

type Listeners = Mutex<HashMap<Vec<u8>, HashMap<i32, Arc<Mailbox>>>>;

struct Subscription {
    channels: Vec<Vec<u8>>,
    mailbox: Arc<Mailbox>,
    login: Arc<Login>,
    done: oneshot::Sender<Result<(), Arc<Failure>>>,
}

enum Order {
    Listen(Subscription),
    /// The channel has lost its last listener.
    Unlisten(Vec<u8>),
    /// Answered, by dropping it, after a round trip.
    CatchUp(oneshot::Sender<()>),
}

pub struct Hub {
    listeners: Arc<Listeners>,
    /// Bounded by the clients, who each wait for their one subscription, and by the channels listened to.
    orders: mpsc::UnboundedSender<Order>,
}

impl Hub {
    pub fn start(service: Arc<Service>, jitter: Duration) -> Self {
        let (orders, received) = mpsc::unbounded_channel();
        let listeners = Arc::<Listeners>::default();
        let connection = Connection { service, jitter, listeners: listeners.clone(), backend: None };
        tokio::spawn(crate::net::vital(connection.serve(received)));
        Self { listeners, orders }
    }

    /// Notifications are passed on as they are, so they suit only clients that need no conversion.
    pub fn can_serve(reported: &Reported) -> bool {
        let encodings = [reported.get("client_encoding"), reported.get("server_encoding")];
        encodings[0] == encodings[1] || encodings.contains(&Some(b"SQL_ASCII"))
    }

    pub async fn listen(
        &self,
        channels: Vec<Vec<u8>>,
        mailbox: Arc<Mailbox>,
        login: Arc<Login>,
    ) -> Result<(), Arc<Failure>> {
        let (done, outcome) = oneshot::channel();
        _ = self.orders.send(Order::Listen(Subscription { channels, mailbox, login, done }));
        outcome.await.unwrap_or_else(|dropped| Err(Arc::new(std::io::Error::other(dropped).into())))
    }

    /// Returns once what was notified before now is in its listeners' mailboxes.
    pub async fn catch_up(&self) {
        let (done, caught_up) = oneshot::channel();
        _ = self.orders.send(Order::CatchUp(done));
        _ = caught_up.await;
    }

    /// For a client whose own list of channels is lost.
    pub fn forget(&self, mailbox: &Mailbox) {
        let channels: Vec<_> = self.listeners.lock().keys().cloned().collect();
        channels.iter().for_each(|channel| self.unlisten(channel, mailbox));
    }

    pub fn unlisten(&self, channel: &[u8], mailbox: &Mailbox) {
        let mut listeners = self.listeners.lock();
        let Some(of_channel) = listeners.get_mut(channel) else { return };
        of_channel.remove(&mailbox.key.pid);
        if of_channel.is_empty() {
            listeners.remove(channel);
            _ = self.orders.send(Order::Unlisten(channel.into()));
        }
    }
}

struct Connection {
    service: Arc<Service>,
    jitter: Duration,
    listeners: Arc<Listeners>,
    backend: Option<(Backend, Place)>,
}

impl Connection {
    async fn serve(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        loop {
            let mut batch = Vec::new();
            if let Some(reason) = self.backend.as_ref().and_then(|(_, place)| place.must_go()) {
                self.lose(&std::io::Error::other(reason).into());
            }
            let is_unused = self.listeners.lock().is_empty();
            let Some((backend, _)) = &mut self.backend else {
                if orders.recv_many(&mut batch, MAX_BATCH).await == 0 {
                    return;
                }
                self.carry_out(batch).await;
                continue;
            };
            tokio::select! {
                1.. = orders.recv_many(&mut batch, MAX_BATCH) => self.carry_out(batch).await,
                received = backend.wire.receive(MAX_OWN_REPLY) => match received {
                    Ok(received) if received.parts().0 == backend::NOTIFICATION => {
                        self.dispatch(&received.message().0.into());
                        tokio::task::consume_budget().await;
                    }
                    Ok(_) => {}
                    Err(error) => self.lose(&error.into()),
                },
                () = sleep(IDLE_TIMEOUT) => {
                    if let Some((backend, _place)) = self.backend.take_if(|_| is_unused) {
                        backend.close(true).await;
                    }
                }
            }
        }
    }

    async fn carry_out(&mut self, batch: Vec<Order>) {
        let (mut unlistens, mut listens, mut subscriptions) = (Vec::new(), Vec::new(), Vec::new());
        let mut catching_up = Vec::new();
        let command = |verb: &str, channel: &[u8]| [verb.as_bytes(), &quote::name(channel), b";"].concat();
        for order in batch {
            match order {
                Order::Unlisten(channel) if self.listeners.lock().contains_key(&channel) => {}
                Order::Unlisten(channel) => unlistens.extend(command("UNLISTEN ", &channel)),
                Order::CatchUp(done) => catching_up.push(done),
                Order::Listen(subscription) => {
                    listens.extend(subscription.channels.iter().flat_map(|channel| command("LISTEN ", channel)));
                    subscriptions.push(subscription);
                }
            }
        }
        let login = subscriptions.first().map(|subscription| subscription.login.clone());
        let outcome = match self.run(&[unlistens, listens].concat(), login).await {
            Ok(None) => Ok(()),
            Ok(Some(refusal)) => Err(Arc::new(refusal.into())),
            Err(failure) => {
                self.lose(&failure);
                Err(Arc::new(failure))
            }
        };
        // Held throughout, so that a client that is answered cannot unlisten before it is entered.
        let mut listeners = self.listeners.lock();
        for Subscription { channels, mailbox, done, .. } in subscriptions {
            if done.send(outcome.clone()).is_ok() && outcome.is_ok() {
                for channel in channels {
                    listeners.entry(channel).or_default().insert(mailbox.key.pid, mailbox.clone());
                }
            }
        }
    }

    /// Returns the server's error, if it gave one and the connection is still good.
    async fn run(&mut self, sql: &[u8], login: Option<Arc<Login>>) -> Result<Option<PgError>, Failure> {
        if let (None, Some(login)) = (&self.backend, login) {
            let parameters: [(_, &[u8]); 3] = [
                ("application_name", b"pgsluice listener"),
                ("client_encoding", b"SQL_ASCII"),
                ("idle_session_timeout", b"0"),
            ];
            self.backend = Some(self.service.open_listener(&login, &parameters).await?);
        }
        let Some((backend, _)) = &mut self.backend else { return Ok(None) };
        let outcome = timeout(QUERY_TIMEOUT, backend.run(sql)).await??;
        outcome.notifications.iter().for_each(|notification| self.dispatch(notification));
        Ok(outcome.error)
    }

    fn dispatch(&self, notification: &Arc<[u8]>) {
        let channel = backend::notification_channel(Message(notification).body()).unwrap_or_default();
        let listeners = self.listeners.lock();
        for mailbox in listeners.get(channel).into_iter().flat_map(HashMap::values) {
            if !mailbox.post(notification) {
                continue;
            }
            if self.jitter.is_zero() {
                mailbox.raise(Signals::NOTIFIED);
            } else {
                let (mailbox, delay) = (mailbox.clone(), self.jitter.mul_f64(rand::random()));
                tokio::spawn(async move {
                    sleep(delay).await;
                    mailbox.raise(Signals::NOTIFIED);
                });
            }
        }
    }

    fn lose(&mut self, failure: &Failure) {
        if let Some((backend, place)) = self.backend.take() {
            tracing::warn!(server = %self.service.server.name, %failure, "lost the LISTEN connection");
            tokio::spawn(async move { (backend.close(false).await, place) });
        }
        for mailbox in self.listeners.lock().drain().flat_map(|(_, of_channel)| of_channel.into_values()) {
            mailbox.raise(Signals::MISSED_NOTIFICATIONS);
        }
    }
}
