//! A database's service connection, for health checks, the catalog and greetings.
//!
//! It is outside the pools, so it never waits behind clients. There is at most one to each host; it logs in as the
//! service user, or as whichever pool's user last needed it, and closes when idle. In a fleet, the connection that
//! holds the instance's claim does the errands that it can.

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::time::timeout;

use super::errand::{Connection, ERRAND_TIMEOUT, Errand, Slot};
use super::link::Link;
use super::place::Purpose;
use super::{Place, Server};
use crate::backend::{Backend, Failure, Login};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// In a fleet, a backend may be waiting for the seat.
const IDLE_LOOK_IN_FLEET: Duration = Duration::from_millis(100);

/// Who an errand must be run as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    Anyone,
    ThisUser,
    /// On a new connection, which shows that the server still accepts the login.
    FreshLogin,
}

pub struct Service {
    pub server: Arc<Server>,
    /// One for each host.
    slots: Vec<Slot>,
    own_login: ArcSwapOption<Login>,
}

impl Service {
    pub fn start(server: Arc<Server>) -> Arc<Self> {
        let slots = server.links.iter().map(|_| Slot::default()).collect();
        let service = Arc::new(Self { server, slots, own_login: ArcSwapOption::empty() });
        tokio::spawn(close_when_idle(Arc::downgrade(&service)));
        service
    }

    /// Sets the service user, who does whatever anyone may, unless the server refuses the login.
    pub fn serve_as(self: &Arc<Self>, login: Option<Arc<Login>>) {
        if self.own_login.load().as_ref().map(Arc::as_ptr) != login.as_ref().map(Arc::as_ptr) {
            login.iter().for_each(|login| self.check_as(login));
            self.own_login.store(login);
        }
    }

    /// Who logs in where anyone may.
    pub(super) fn anyone(&self, link: &Link, otherwise: &Arc<Login>) -> Arc<Login> {
        let own = self.own_login.load_full().filter(|own| link.checkers.refusal_of(own).is_none());
        own.unwrap_or_else(|| otherwise.clone())
    }

    /// Makes this the way that the server's hosts are checked.
    pub fn check_as(self: &Arc<Self>, login: &Arc<Login>) {
        for link in &self.server.links {
            if link.checkers.add(self, login) && self.server.is_always_asked(link) {
                link.wake.notify_one();
            }
        }
    }

    /// Waits briefly until there is a host to ask, which may take this login to find.
    pub async fn await_host(self: &Arc<Self>, login: &Arc<Login>) -> Result<usize, Failure> {
        if self.server.ready_host().is_none() {
            self.check_as(login);
        }
        self.server.await_host(login).await
    }

    pub async fn errand(self: &Arc<Self>, login: &Arc<Login>, identity: Identity) -> Result<Errand<'_>, Failure> {
        let host = self.await_host(login).await?;
        let link = &self.server.links[host];
        let opening = async {
            if identity == Identity::Anyone
                && let Some(errand) = link.host.fleet.lend(link, &login.database).await
            {
                return Ok(errand);
            }
            self.errand_at(host, login, identity).await
        };
        let mut errand = link.while_wanted(opening).await?;
        errand.is_awaited = true;
        Ok(errand)
    }

    pub(super) async fn errand_at(
        self: &Arc<Self>,
        host: usize,
        login: &Arc<Login>,
        identity: Identity,
    ) -> Result<Errand<'_>, Failure> {
        let (link, mut slot) = (&self.server.links[host], self.slots[host].lock().await);
        slot.take_if(|open| !open.is_usable());
        let is_unfit = |open: &mut Connection| match identity {
            Identity::Anyone => false,
            Identity::ThisUser => open.login.user != login.user,
            Identity::FreshLogin => true,
        };
        let mut freed = None;
        if let Some(unfit) = slot.take_if(is_unfit) {
            let closed = async { Ok(timeout(ERRAND_TIMEOUT, unfit.backend.close(true)).await?) };
            link.host.health.observe(closed).await?;
            freed =
                unfit.place.into_seat().filter(|seat| !seat.is_void()).map(|seat| link.place(Purpose::Service, seat));
        }
        if slot.is_none() {
            let first = if identity == Identity::Anyone { self.anyone(link, login) } else { login.clone() };
            *slot = Some(match self.connect(link, freed, &first).await {
                Err(failure) if failure.refusal().is_some() && !Arc::ptr_eq(&first, login) => {
                    self.connect(link, None, login).await?
                }
                connected => connected?,
            });
        }
        if identity == Identity::FreshLogin && link.is_standby() {
            self.server.note_work();
        }
        Ok(Errand::new(link, slot, false))
    }

    pub(super) async fn connect(
        self: &Arc<Self>,
        link: &Link,
        place: Option<Place>,
        login: &Arc<Login>,
    ) -> Result<Connection, Failure> {
        link.host.pace_connect(0).await;
        let place = match place {
            Some(place) => place,
            None => link.reserve(Purpose::Service).await?,
        };
        link.checkers.add(self, login);
        Connection::open(link, place, login, &[]).await
    }

    /// A connection of its own for LISTEN, which stays for as long as it is needed.
    pub async fn open_listener(
        self: &Arc<Self>,
        login: &Arc<Login>,
        parameters: &[(&str, &[u8])],
    ) -> Result<(Backend, Place), Failure> {
        let link = &self.server.links[self.await_host(login).await?];
        let (mut place, login) = (link.reserve(Purpose::Listener).await?, &self.anyone(link, login));
        link.host.pace_connect(0).await;
        let backend = self.server.connect(&mut place, login, parameters).await;
        Ok((backend.inspect_err(|failure| link.note_refusal(login, failure))?, place))
    }

    /// Closes the connections to this database, and makes no health checks there until a pool connects again.
    pub async fn vacate(&self, dbname: &str) {
        let vacate = async |(link, slot): (&Link, &Slot)| {
            link.checkers.vacate(self);
            for slot in [slot, &link.host.fleet.slot].into_iter().filter(|_| link.host.health.is_answering()) {
                let mut slot = slot.lock().await;
                if let Some(connection) = slot.take_if(|open| open.login.database == dbname) {
                    connection.close(true).await;
                }
            }
            link.checkers.vacate(self);
        };
        futures_util::future::join_all(self.server.links.iter().zip(&self.slots).map(vacate)).await;
    }
}

async fn close_when_idle(service: Weak<Service>) {
    while let Some(service) = service.upgrade() {
        let mut pause = IDLE_TIMEOUT / 4;
        for (link, slot) in service.server.links.iter().zip(&service.slots) {
            if link.host.fleet.is_on() {
                pause = IDLE_LOOK_IN_FLEET;
            }
            let is_spare = |open: &mut Connection| {
                open.used.elapsed() > IDLE_TIMEOUT
                    || open.place.must_go().is_some()
                    || (link.host.fleet.is_on() && link.budget().is_tight())
            };
            if let Ok(mut slot) = slot.try_lock()
                && let Some(connection) = slot.take_if(is_spare)
            {
                connection.close(true).await;
            }
        }
        drop(service);
        tokio::time::sleep(pause).await;
    }
}
