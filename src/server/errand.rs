//! A connection outside the pools, and one use of it. What it runs is also evidence of its host's health.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::Place;
use super::link::Link;
use crate::backend::{Backend, Failure, Login, Outcome};

pub const ERRAND_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Connection {
    pub backend: Backend,
    pub login: Arc<Login>,
    pub used: Instant,
    pub place: Place,
}

pub type Slot = Mutex<Option<Connection>>;

/// The use of a service connection. Dropping it in mid-query closes the connection.
pub struct Errand<'a> {
    link: &'a Link,
    slot: MutexGuard<'a, Option<Connection>>,
    connection: Option<Connection>,
    is_at_rest: bool,
    /// It holds the claim on a fleet, and does not make way.
    is_member: bool,
    /// Clients wait for it, so it is broken off when its host goes out of use.
    pub(super) is_awaited: bool,
}

impl Connection {
    /// Connects now; `pace_connect` comes first.
    pub async fn open(
        link: &Link,
        mut place: Place,
        login: &Arc<Login>,
        parameters: &[(&str, &[u8])],
    ) -> Result<Self, Failure> {
        let backend = link.connect(&mut place, login, parameters).await;
        let backend = backend.inspect_err(|failure| link.note_refusal(login, failure))?;
        link.note_role(&backend);
        Ok(Self { backend, login: login.clone(), used: Instant::now(), place })
    }

    pub fn is_usable(&mut self) -> bool {
        self.place.retired().is_none() && self.backend.is_alive()
    }

    /// Its seat is free once the server process has gone.
    pub async fn close(self, is_at_rest: bool) {
        _ = timeout(ERRAND_TIMEOUT, self.backend.close(is_at_rest)).await;
        drop(self.place);
    }
}

impl<'a> Errand<'a> {
    /// The slot must have a connection.
    pub(super) fn new(link: &'a Link, mut slot: MutexGuard<'a, Option<Connection>>, is_member: bool) -> Self {
        Self { link, connection: slot.take(), slot, is_at_rest: true, is_member, is_awaited: false }
    }

    pub fn backend(&mut self) -> &mut Backend {
        &mut self.connection.as_mut().expect("an errand has a connection").backend
    }

    /// The query must be one that a healthy server answers within a second.
    pub async fn run(&mut self, sql: &str) -> Result<Outcome, Failure> {
        self.run_bound(sql, None).await
    }

    pub async fn run_bound(&mut self, sql: &str, parameter: Option<&str>) -> Result<Outcome, Failure> {
        self.is_at_rest = false;
        let (link, start, is_awaited) = (self.link, Instant::now(), self.is_awaited);
        let exchange = async {
            match parameter {
                Some(parameter) => self.backend().run_bound(sql, parameter).await,
                None => self.backend().run(sql).await,
            }
        };
        let exchange = async { timeout(ERRAND_TIMEOUT, exchange).await? };
        let outcome = match is_awaited {
            // Another pooler queues it with its clients' work, so its time says nothing of health.
            true if link.host.is_pooler() => link.while_wanted(exchange).await,
            true => link.while_wanted(link.host.health.observe(exchange)).await,
            false => link.host.health.observe(exchange).await,
        }?;
        // Where all statements are slow, only these show how near the server is.
        link.host.calls.note_exchange(start.elapsed().as_micros() as u64);
        link.note_role(self.backend());
        self.is_at_rest = true;
        Ok(outcome)
    }

    /// Takes the number of connections that the host allows to ordinary users.
    pub fn learn_budget(&self, allowed: usize) {
        self.link.budget().learn(allowed);
    }

    pub fn into_backend(mut self) -> Option<(Backend, Place)> {
        let Connection { backend, login, mut place, .. } = self.connection.take()?;
        let was_retired = place.retired().is_some();
        place.become_backend();
        (place.tie(&backend, &login).is_ok() && !self.link.is_given_up() && !was_retired).then_some((backend, place))
    }

    pub(super) async fn close(mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close(self.is_at_rest).await;
        }
    }
}

impl Drop for Errand<'_> {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        if self.is_at_rest && (self.is_member || !self.link.budget().has_too_many_services()) {
            *self.slot = Some(Connection { used: Instant::now(), ..connection });
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(connection.close(self.is_at_rest));
        }
    }
}
