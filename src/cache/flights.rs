//! One execution for many identical reads.
//!
//! The first reader leads: it goes through admission, while the rest follow. Once it has a backend the execution is a
//! task of its own, so that no reader's leaving touches the others. If the leader gives up before that, or the backend
//! fails, the followers' channels close, and one of them leads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Key;
use crate::pool::{Answer, Lease, Read, Reply};
use crate::session::Settings;

const LOOK_FOR_READERS_EVERY: Duration = Duration::from_millis(20);

/// `None` if each reader must run the read alone.
pub type Outcome = Option<Arc<Reply>>;

#[derive(Default)]
struct Flight {
    followers: Vec<oneshot::Sender<Outcome>>,
    sent: Option<Instant>,
}

type Shared = Arc<Mutex<Flight>>;

#[derive(Default)]
pub struct Flights(Mutex<HashMap<(Key, usize), Shared>>);

pub enum Role {
    Leader(Leader),
    Follower(oneshot::Receiver<Outcome>),
}

pub struct Leader {
    flights: Arc<Flights>,
    key: (Key, usize),
    flight: Shared,
}

impl Flights {
    /// Follows an execution that has not been sent, or that was sent after `sent_after` if that is given.
    /// Only requests of one class share an execution, since they share its place in the queue.
    pub fn join(self: &Arc<Self>, key: &Key, class: usize, sent_after: Option<Instant>) -> Role {
        let (mut flights, key) = (self.0.lock(), (key.clone(), class));
        if let Some(flight) = flights.get(&key) {
            let mut flight = flight.lock();
            if flight.sent.is_none_or(|sent| sent_after.is_some_and(|after| sent >= after)) {
                // Readers that come and go while it waits must not add up.
                if flight.followers.len() == flight.followers.capacity() {
                    flight.followers.retain(|follower| !follower.is_closed());
                }
                let (follower, outcome) = oneshot::channel();
                flight.followers.push(follower);
                return Role::Follower(outcome);
            }
        }
        let flight = Shared::default();
        flights.insert(key.clone(), flight.clone());
        Role::Leader(Leader { flights: self.clone(), key, flight })
    }
}

impl Leader {
    /// Marks the read as sent. Returns that time, and whether anyone follows.
    pub fn seal(&self) -> (Instant, bool) {
        let mut flight = self.flight.lock();
        (*flight.sent.insert(Instant::now()), flight.followers.iter().any(|follower| !follower.is_closed()))
    }

    /// Runs the read for the leader and its followers, and cancels it if they all leave.
    /// `keep` sees the outcome before any of them.
    pub fn launch(
        self,
        lease: Lease,
        read: Read,
        settings: Settings,
        max_reply: usize,
        keep: impl FnOnce(&Arc<Reply>) + Send + 'static,
    ) -> oneshot::Receiver<Outcome> {
        let (own, outcome) = oneshot::channel();
        self.flight.lock().followers.push(own);
        tokio::spawn(async move {
            let ((recipient, answer), shape) = (oneshot::channel(), read.shape.clone());
            let hand_out = async move {
                let answer = tokio::select! {
                    answer = answer => answer,
                    () = self.deserted() => return,
                };
                let Ok(answer) = answer else { return };
                if let Answer::TooLarge = answer {
                    shape.pace.was_too_large();
                }
                let outcome = if let Answer::Reply(reply) = answer { Some(Arc::new(reply)) } else { None };
                outcome.iter().zip([keep]).for_each(|(reply, keep)| keep(reply));
                let flight = self.flight.clone();
                drop(self);
                flight.lock().followers.drain(..).for_each(|follower| _ = follower.send(outcome.clone()));
            };
            tokio::join!(read.run(lease, &settings, max_reply, recipient), hand_out);
        });
        outcome
    }

    async fn deserted(&self) {
        while self.flight.lock().followers.iter().any(|follower| !follower.is_closed()) {
            tokio::time::sleep(LOOK_FOR_READERS_EVERY).await;
        }
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let mut flights = self.flights.0.lock();
        if flights.get(&self.key).is_some_and(|flight| Arc::ptr_eq(flight, &self.flight)) {
            flights.remove(&self.key);
        }
    }
}
