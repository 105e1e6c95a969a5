//! One execution for many identical reads.
//!
//! The first reader leads: it goes through admission, while the rest follow. Once it has a backend the execution is a
//! task of its own, so that no reader's leaving touches the others. If the leader gives up before that, or the backend
//! fails, one of the followers leads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Bypass, Key};
use crate::pool::{Answer, Lease, Read, Reply, Runner};
use crate::session::Settings;

const LOOK_FOR_READERS_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub enum Outcome {
    Reply(Arc<Reply>),
    /// Each reader must run the read alone, for this reason.
    Alone(Bypass),
    /// The backend failed.
    Lost,
}

/// When a read was sent, and the time up to which its result shows every commit. They differ behind another cache.
#[derive(Clone, Copy)]
pub struct Sent {
    pub at: Instant,
    pub as_of: Instant,
}

#[derive(Default)]
struct Flight {
    followers: Vec<oneshot::Sender<Outcome>>,
    /// The latest write of any of its readers.
    not_before: Option<Instant>,
    sent: Option<Sent>,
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
    /// Follows an execution that has not been sent, or that was sent after `sent_after` and shows `not_before`.
    /// Only requests of one class share an execution, since they share its place in the queue.
    pub fn join(
        self: &Arc<Self>,
        key: &Key,
        class: usize,
        sent_after: Option<Instant>,
        not_before: Option<Instant>,
    ) -> Role {
        let (mut flights, key) = (self.0.lock(), (key.clone(), class));
        if let Some(flight) = flights.get(&key) {
            let mut flight = flight.lock();
            let will_do =
                |sent: Sent| sent_after.is_some_and(|after| sent.at >= after) && Some(sent.as_of) >= not_before;
            if flight.sent.is_none_or(will_do) {
                flight.not_before = flight.not_before.max(not_before);
                // Readers that come and go while it waits must not add up.
                if flight.followers.len() == flight.followers.capacity() {
                    flight.followers.retain(|follower| !follower.is_closed());
                }
                let (follower, outcome) = oneshot::channel();
                flight.followers.push(follower);
                return Role::Follower(outcome);
            }
        }
        let flight = Arc::new(Mutex::new(Flight { not_before, ..Flight::default() }));
        flights.insert(key.clone(), flight.clone());
        Role::Leader(Leader { flights: self.clone(), key, flight })
    }
}

impl Leader {
    /// Marks the read as sent. `upstream_age` says how old the server's answer may be, given the time and the readers'
    /// latest write. Also returns whether anyone follows.
    pub fn seal(&self, upstream_age: impl FnOnce(Instant, Option<Instant>) -> Duration) -> (Sent, bool) {
        let mut flight = self.flight.lock();
        let at = Instant::now();
        let as_of = at.checked_sub(upstream_age(at, flight.not_before)).unwrap_or(at);
        (*flight.sent.insert(Sent { at, as_of }), flight.followers.iter().any(|follower| !follower.is_closed()))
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
                let outcome = match answer {
                    Ok(Answer::Reply(reply)) => {
                        let reply = Arc::new(reply);
                        keep(&reply);
                        Outcome::Reply(reply)
                    }
                    Ok(Answer::TooLarge) => {
                        shape.pace.was_too_large();
                        Outcome::Alone(Bypass::ResultTooLarge)
                    }
                    Ok(Answer::Alone) => Outcome::Alone(Bypass::Error),
                    Err(_) => Outcome::Lost,
                };
                let flight = self.flight.clone();
                drop(self);
                flight.lock().followers.drain(..).for_each(|follower| _ = follower.send(outcome.clone()));
            };
            tokio::join!(Runner::run_one(lease, read, &settings, max_reply, recipient), hand_out);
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
