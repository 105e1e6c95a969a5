//! A host as one database entry uses it: whether it gets work, and the connections that lead to it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::budget::{Budget, Seat};
use super::checkers::Checkers;
use super::host::Host;
use super::place::{Place, Purpose, Tethers};
use crate::backend::{Backend, Failure, Login};
use crate::protocol::{PgError, code};

/// How long a service connection waits for a seat in a fleet. A new instance has one after its jitter and a second.
const SEAT_WAIT: Duration = Duration::from_secs(5);

pub struct Link {
    index: usize,
    pub host: Arc<Host>,
    pub tethers: Arc<Tethers>,
    pub checkers: Checkers,
    /// Calls for a check now.
    pub wake: Arc<Notify>,
    is_wanted: AtomicBool,
    /// Work has gone elsewhere. A primary that is only late is not wanted, but not given up either.
    is_given_up: AtomicBool,
    /// As it last reported on any service connection.
    is_standby: AtomicBool,
    changed_at: Mutex<Instant>,
}

pub fn is_in_hot_standby(backend: &Backend) -> bool {
    backend.reported.get("in_hot_standby") == Some(b"on")
}

impl Link {
    pub fn new(index: usize, host: Arc<Host>, is_wanted: bool) -> Self {
        let (tethers, checkers, wake, is_standby, is_given_up) = Default::default();
        let (is_wanted, changed_at) = (is_wanted.into(), Instant::now().into());
        Self { index, host, tethers, checkers, wake, is_wanted, is_given_up, is_standby, changed_at }
    }

    #[inline]
    pub fn budget(&self) -> &Arc<Budget> {
        &self.host.fleet.budget
    }

    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    pub fn is_given_up(&self) -> bool {
        self.is_given_up.load(Relaxed)
    }

    pub fn set_use(&self, is_wanted: bool, is_given_up: bool) {
        self.is_wanted.store(is_wanted, Relaxed);
        if self.is_given_up.swap(is_given_up, Relaxed) != is_given_up {
            self.note_change();
        }
    }

    pub fn is_standby(&self) -> bool {
        self.is_standby.load(Relaxed)
    }

    pub fn note_role(&self, backend: &Backend) {
        if self.is_standby.swap(is_in_hot_standby(backend), Relaxed) != is_in_hot_standby(backend) {
            self.note_change();
        }
    }

    pub fn note_refusal(&self, login: &Arc<Login>, failure: &Failure) {
        failure.refusal().into_iter().for_each(|refusal| self.checkers.refused(login, refusal));
    }

    /// What the host told clients before now may be untrue.
    pub fn note_change(&self) {
        *self.changed_at.lock() = Instant::now();
    }

    pub fn changed_at(&self) -> Instant {
        *self.changed_at.lock()
    }

    pub fn place(&self, purpose: Purpose, seat: Seat) -> Place {
        Place::new(self.index, purpose, seat, &self.tethers)
    }

    /// A place outside the pools.
    pub async fn reserve(&self, purpose: Purpose) -> Result<Place, Failure> {
        // With no login that works, nothing else can join the fleet and win a share.
        let may_knock = self.checkers.latest(false).is_none();
        let seat = timeout(SEAT_WAIT, async {
            self.host.fleet.await_start().await;
            while purpose == Purpose::Listener && self.budget().is_cramped() {
                tokio::time::sleep(SEAT_WAIT / 100).await;
            }
            self.budget().reserve(may_knock).await
        });
        let full = |_| {
            PgError::error(code::TOO_MANY_CONNECTIONS, "this instance's share of fleet.max_connections is spent")
                .with_hint("Retry later, or raise fleet.max_connections to three or more for each instance.")
        };
        Ok(self.place(purpose, seat.await.map_err(full)?))
    }

    pub async fn connect(
        &self,
        place: &mut Place,
        login: &Arc<Login>,
        parameters: &[(&str, &[u8])],
    ) -> Result<Backend, Failure> {
        let backend = self.host.connect(login, parameters).await?;
        place.tie(&backend, login)?;
        Ok(backend)
    }

    /// Fails once the host is given up, so that nothing goes on waiting for it.
    pub async fn while_wanted<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let given_up = async {
            while !self.is_given_up() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            () = given_up => {}
            done = work => if !self.is_given_up() { return done },
        }
        Err(io::Error::other(format!("{} is no longer in use", self.host.address)).into())
    }
}
