//! The turn to warm up, which one instance has at a time.
//!
//! It is an advisory lock, so it goes with an instance that dies. Such locks are for one database, so whoever gets it
//! also looks for a holder in the others.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Service;
use super::errand::{Errand, Slot};
use crate::backend::{Failure, Login};

/// The letters `pgsl` and `warm`.
const KEY: (u32, u32) = (0x7067_736c, 0x7761_726d);
const TRY_EVERY: Duration = Duration::from_millis(100);

pub struct Turn {
    service: Arc<Service>,
    host: usize,
    /// Stays empty in a fleet, where the member's connection holds the lock.
    slot: Slot,
}

impl Turn {
    /// Waits for as long as it takes, and fails if the server cannot be asked.
    pub async fn take(service: &Arc<Service>, login: &Arc<Login>) -> Result<Self, Failure> {
        let turn = Self { service: service.clone(), host: service.await_host(login).await?, slot: Slot::default() };
        let link = &service.server.links[turn.host];
        if !link.host.fleet.is_on() {
            *turn.slot.lock().await = Some(service.connect(link, None, login).await?);
        }
        let (class, object) = KEY;
        let question = format!(
            "SET LOCAL search_path = pg_catalog; SELECT pg_try_advisory_lock({class}, {object}); \
             SELECT NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted \
             AND (classid, objid, objsubid) = ({class}, {object}, 2) AND pid <> pg_backend_pid())"
        );
        loop {
            let mut errand = turn.errand().await?;
            if errand.run(&question).await?.succeeded()?.rows.concat() == ["t", "t"] {
                drop(errand);
                return Ok(turn);
            }
            unlock(&mut errand).await?;
            drop(errand);
            sleep(TRY_EVERY.mul_f64(0.5 + rand::random::<f64>())).await;
        }
    }

    async fn errand(&self) -> Result<Errand<'_>, Failure> {
        let link = &self.service.server.links[self.host];
        let slot = if link.host.fleet.is_on() { &link.host.fleet.slot } else { &self.slot }.lock().await;
        let errand = slot.is_some().then(|| Errand::new(link, slot, true));
        errand.ok_or_else(|| std::io::Error::other("the connection that was to hold the turn has closed").into())
    }

    /// Must be called, since in a fleet the connection outlives the turn.
    pub async fn pass_on(self) {
        if let Ok(mut errand) = self.errand().await {
            _ = unlock(&mut errand).await;
        }
        if let Some(connection) = self.slot.into_inner() {
            _ = timeout(Duration::from_secs(1), connection.close(true)).await;
        }
    }
}

async fn unlock(errand: &mut Errand<'_>) -> Result<(), Failure> {
    errand.run("SELECT pg_catalog.pg_advisory_unlock_all()").await.map(drop)
}
