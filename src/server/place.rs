//! A connection's place on a host, and the hold that the host's monitor keeps on it.
//!
//! Each connection is tethered by a second descriptor of its socket. Shutting that down wakes whoever is waiting on
//! the connection, so a stuck statement can be ended at no cost to any other request. A server process that was cut
//! off may still be running, so it keeps its seat as a ghost until the host says that it has gone, or a deadline.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::Socket;

use super::budget::Seat;
use crate::backend::{Backend, Login};

const GHOST_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Backend,
    Listener,
    /// It is never cut: it has deadlines of its own, and is how the host is asked what it has become.
    Service,
}

struct Tether {
    socket: Socket,
    process: Process,
    retired: OnceLock<&'static str>,
    is_cut: AtomicBool,
}

#[derive(Clone)]
struct Process {
    pid: i32,
    peer: Option<SocketAddr>,
    login: Arc<Login>,
    purpose: Purpose,
    /// It had started by then, which tells it from a later one with its pid.
    known_at: Instant,
}

struct Ghost {
    process: Process,
    until: Instant,
    _seat: Seat,
}

/// The connections of one database entry to one host.
#[derive(Default)]
pub struct Tethers {
    live: Mutex<Vec<Weak<Tether>>>,
    ghosts: Mutex<Vec<Ghost>>,
}

pub struct Place {
    /// Among its server's hosts.
    pub(super) host: usize,
    pub(super) purpose: Purpose,
    seat: Option<Seat>,
    tethers: Arc<Tethers>,
    tether: Option<Arc<Tether>>,
}

impl Place {
    pub(super) fn new(host: usize, purpose: Purpose, seat: Seat, tethers: &Arc<Tethers>) -> Self {
        Self { host, purpose, seat: Some(seat), tethers: tethers.clone(), tether: None }
    }

    pub(super) fn tie(&mut self, backend: &Backend, login: &Arc<Login>) -> io::Result<()> {
        let socket = Socket::from(backend.wire.stream().as_fd().try_clone_to_owned()?);
        let (pid, peer) = (backend.canceller.key.pid, socket.peer_addr()?.as_socket());
        let process = Process { pid, peer, login: login.clone(), purpose: self.purpose, known_at: Instant::now() };
        let tether = Arc::new(Tether { socket, process, retired: OnceLock::new(), is_cut: AtomicBool::new(false) });
        let mut live = self.tethers.live.lock();
        live.retain(|tether| tether.strong_count() > 0);
        live.push(Arc::downgrade(self.tether.insert(tether)));
        Ok(())
    }

    /// For a service connection that joins a pool.
    pub(super) fn become_backend(&mut self) {
        self.purpose = Purpose::Backend;
        self.seat.iter_mut().for_each(Seat::become_backend);
    }

    /// The seat of a connection that has closed, unless a ghost needs it.
    pub(super) fn into_seat(mut self) -> Option<Seat> {
        let is_cut = self.tether.as_ref().is_some_and(|tether| tether.is_cut.load(Relaxed));
        self.seat.take_if(|_| !is_cut)
    }

    /// Why its connection leads to the wrong server now.
    #[inline]
    pub(super) fn retired(&self) -> Option<&'static str> {
        self.tether.as_ref()?.retired.get().copied()
    }

    /// Why its connection is to be closed rather than used again. A caller that is told so must close it.
    #[inline]
    pub fn must_go(&self) -> Option<&'static str> {
        let seat = self.seat.as_ref()?;
        self.retired().or_else(|| match self.purpose {
            Purpose::Listener => seat.budget.is_cramped().then_some("the fleet's share is too small for LISTEN"),
            _ => seat.must_make_way().then_some("the fleet's share is spent"),
        })
    }

    /// Whether the host has more connections than its budget, outside a fleet.
    pub fn is_overdrawn(&self) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.budget.is_overdrawn())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some((tether, seat)) =
            self.tether.take().filter(|tether| tether.is_cut.load(Relaxed)).zip(self.seat.take())
        {
            let ghost = Ghost { process: tether.process.clone(), until: Instant::now() + GHOST_DEADLINE, _seat: seat };
            self.tethers.ghosts.lock().push(ghost);
        }
    }
}

impl Tethers {
    fn all(&self) -> impl Iterator<Item = Arc<Tether>> + use<> {
        self.live.lock().clone().into_iter().filter_map(|tether| tether.upgrade())
    }

    fn at_work(&self) -> impl Iterator<Item = Arc<Tether>> + use<> {
        self.all().filter(|tether| tether.process.purpose != Purpose::Service)
    }

    fn kept_backends(&self) -> impl Iterator<Item = Arc<Tether>> + use<> {
        self.all().filter(|tether| tether.process.purpose == Purpose::Backend && tether.retired.get().is_none())
    }

    pub fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    /// Those that are still connecting included.
    pub fn places(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }

    pub fn backends(&self) -> usize {
        self.kept_backends().count()
    }

    /// Each is closed when it next comes free.
    pub fn retire(&self, reason: &'static str) {
        self.at_work().for_each(|tether| _ = tether.retired.set(reason));
    }

    pub fn retire_one(&self, reason: &'static str) {
        self.kept_backends().take(1).for_each(|tether| _ = tether.retired.set(reason));
    }

    /// Ends them now, whatever they are doing. Returns how many.
    pub fn cut(&self, reason: &'static str) -> usize {
        self.at_work().filter(|tether| tether.cut(reason)).count()
    }

    /// Retires those that lead to an address that the host's name no longer has, or cuts them. Returns how many.
    pub fn keep_only(&self, addresses: &[SocketAddr], cuts: bool) -> usize {
        const REASON: &str = "its host's name leads elsewhere now";
        let moved = self.all().filter(|tether| tether.process.peer.is_some_and(|peer| !addresses.contains(&peer)));
        moved.filter(|tether| if cuts { tether.cut(REASON) } else { tether.retired.set(REASON).is_ok() }).count()
    }

    /// How many of a pool's backends may still be running there.
    pub fn ghosts_of(&self, login: &Login) -> usize {
        let is_of = |Process { login: known, purpose, .. }: &Process| {
            *purpose == Purpose::Backend && (&known.user, &known.database) == (&login.user, &login.database)
        };
        self.ghosts.lock().iter().filter(|ghost| is_of(&ghost.process)).count()
    }

    /// The pid of each ghost, and how long ago it had started at the latest.
    pub fn ghosts(&self, now: Instant) -> Vec<(i32, Duration)> {
        self.ghosts.lock().iter().map(|ghost| (ghost.process.pid, now - ghost.process.known_at)).collect()
    }

    pub fn expire_ghosts(&self, now: Instant) {
        self.ghosts.lock().retain(|ghost| now < ghost.until);
    }

    pub fn lay_ghosts(&self, is_gone: impl Fn(i32) -> bool) {
        self.ghosts.lock().retain(|ghost| !is_gone(ghost.process.pid));
    }
}

impl Tether {
    /// Returns whether it was not cut already.
    fn cut(&self, reason: &'static str) -> bool {
        _ = self.retired.set(reason);
        let is_first = !self.is_cut.swap(true, Relaxed);
        _ = self.socket.shutdown(Shutdown::Both);
        is_first
    }
}
