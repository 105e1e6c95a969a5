//! A database's service connection, for health checks, the catalog and greetings.
//!
//! It is outside the pools, so it never waits behind clients. There is at most one; it logs in as whichever pool's
//! user last needed it, and closes when idle.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::{Place, Server};
use crate::backend::{Backend, Failure, Login, Outcome};

const ERRAND_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Who an errand must be run as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    Anyone,
    ThisUser,
    /// On a new connection, which shows that the server still accepts the login.
    FreshLogin,
}

struct Connection {
    backend: Backend,
    login: Arc<Login>,
    used: Instant,
    place: Place,
    _counted: Arc<()>,
}

pub struct Service {
    pub server: Arc<Server>,
    slot: Mutex<Option<Connection>>,
}

/// The use of the service connection. Dropping it in mid-query closes the connection.
pub struct Errand<'a> {
    server: &'a Server,
    slot: MutexGuard<'a, Option<Connection>>,
    connection: Option<Connection>,
    is_at_rest: bool,
}

impl Service {
    pub fn start(server: Arc<Server>) -> Arc<Self> {
        let service = Arc::new(Self { server, slot: Mutex::default() });
        tokio::spawn(close_when_idle(Arc::downgrade(&service)));
        service
    }

    /// Makes this the way that the server's health is checked.
    pub fn check_as(self: &Arc<Self>, login: &Arc<Login>) {
        self.server.checkers.add(self, login);
    }

    pub async fn errand(self: &Arc<Self>, login: &Arc<Login>, identity: Identity) -> Result<Errand<'_>, Failure> {
        self.open(self.slot.lock().await, login, identity).await
    }

    async fn open<'a>(
        self: &'a Arc<Self>,
        mut slot: MutexGuard<'a, Option<Connection>>,
        login: &Arc<Login>,
        identity: Identity,
    ) -> Result<Errand<'a>, Failure> {
        let mut connection = slot.take();
        connection.take_if(|open| !open.backend.is_alive());
        let is_unfit = |open: &mut Connection| match identity {
            Identity::Anyone => false,
            Identity::ThisUser => open.login.user != login.user,
            Identity::FreshLogin => true,
        };
        if let Some(unfit) = connection.take_if(is_unfit) {
            let closed = async { Ok(timeout(ERRAND_TIMEOUT, unfit.backend.close(true)).await?) };
            self.server.observe(closed).await?;
        }
        if connection.is_none() {
            self.server.pace_connect(0).await;
            let (place, _counted) = (self.server.budget.take(), self.server.budget.count_service());
            self.check_as(login);
            let connected = self.server.connect(login, &[]).await;
            if connected.as_ref().is_err_and(|failure| failure.refusal().is_some()) {
                self.server.checkers.remove_login(login);
            }
            connection =
                Some(Connection { backend: connected?, login: login.clone(), used: Instant::now(), place, _counted });
        }
        Ok(Errand { server: &self.server, slot, connection, is_at_rest: true })
    }

    /// An errand that is under way is a health check already.
    pub(super) async fn check_health(self: &Arc<Self>, login: &Arc<Login>) {
        if let Ok(slot) = self.slot.try_lock()
            && let Ok(mut errand) = self.open(slot, login, Identity::Anyone).await
        {
            let suspects = self.server.calls.suspects();
            let pids: Vec<_> = suspects.iter().map(i32::to_string).collect();
            let question = format!(
                "SELECT FROM pg_catalog.unnest('{{{}}}'::pg_catalog.int4[]) pid \
                 WHERE pg_catalog.array_length(pg_catalog.pg_blocking_pids(pid), 1) IS NOT NULL",
                pids.join(",")
            );
            let outcome = errand.run(if pids.is_empty() { "SELECT 1" } else { &question }).await;
            if !pids.is_empty() && outcome.is_ok_and(|blocked| blocked.rows.len() * 4 >= pids.len()) {
                self.server.calls.saw_lock_waits();
            }
        }
    }

    /// Closes the connection, and makes no health checks here until a pool connects again.
    pub async fn vacate(&self) {
        let mut slot = self.slot.lock().await;
        self.server.checkers.remove_service(self);
        if let Some(connection) = slot.take() {
            connection.backend.close(true).await;
        }
    }
}

async fn close_when_idle(service: Weak<Service>) {
    while let Some(service) = service.upgrade() {
        if let Ok(mut slot) = service.slot.try_lock()
            && let Some(connection) = slot.take_if(|connection| connection.used.elapsed() > IDLE_TIMEOUT)
        {
            _ = timeout(ERRAND_TIMEOUT, connection.backend.close(true)).await;
        }
        drop(service);
        tokio::time::sleep(IDLE_TIMEOUT / 4).await;
    }
}

impl Errand<'_> {
    pub fn backend(&mut self) -> &mut Backend {
        &mut self.connection.as_mut().expect("an errand has a connection").backend
    }

    /// The query must be one that a healthy server answers within a second.
    pub async fn run(&mut self, sql: &str) -> Result<Outcome, Failure> {
        self.run_bound(sql, None).await
    }

    pub async fn run_bound(&mut self, sql: &str, parameter: Option<&str>) -> Result<Outcome, Failure> {
        self.is_at_rest = false;
        let (server, start) = (self.server, Instant::now());
        let exchange = async {
            match parameter {
                Some(parameter) => self.backend().run_bound(sql, parameter).await,
                None => self.backend().run(sql).await,
            }
        };
        let outcome = server.observe(async { timeout(ERRAND_TIMEOUT, exchange).await? }).await?;
        // Where all statements are slow, only these show how near the server is.
        server.calls.note_exchange(start.elapsed().as_micros() as u64);
        self.is_at_rest = true;
        Ok(outcome)
    }

    pub fn into_backend(mut self) -> Option<(Backend, Place)> {
        self.connection.take().map(|connection| (connection.backend, connection.place))
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        let is_in_the_way = self.server.budget.has_too_many_services();
        if let Some(connection) = self.connection.take_if(|_| is_in_the_way && self.is_at_rest) {
            tokio::spawn(async move { (connection.backend.close(true).await, connection.place) });
        }
        *self.slot =
            self.connection.take().filter(|_| self.is_at_rest).map(|open| Connection { used: Instant::now(), ..open });
    }
}
