//! Moves a client that has no backend to the pool that the present settings give it.

use std::sync::Arc;

use super::limits::Watchdog;
use super::{Client, Exit};
use crate::pool::{Pool, is_move};
use crate::protocol::{PgError, code};
use crate::session::{Mailbox, Signals};

impl Client {
    pub(super) async fn follow(&mut self) -> Result<(), Exit> {
        let Some(pool) = self.seat.frontend.pools.successor(&self.pool) else {
            let cause = format_args!("database \"{}\" has been removed from the settings", self.pool.database);
            return Err(Exit::Fatal(PgError::fatal(code::TERMINATED, cause)));
        };
        if !Arc::ptr_eq(&pool.site, &self.pool.site) && !self.session.channels.is_empty() {
            let channels: Vec<_> = self.session.channels.iter().cloned().collect();
            let subscription = listen(&pool, channels.clone(), self.mailbox.clone());
            match self.wait_for(subscription).await? {
                Ok(()) => {}
                Err(error) if is_move(&error) => return Ok(()),
                Err(_) => self.mailbox.raise(Signals::MISSED_NOTIFICATIONS),
            }
            // Only now, so that nothing falls in between.
            channels.iter().for_each(|channel| self.pool.site.hub.unlisten(channel, &self.mailbox));
        }
        if pool.id != self.pool.id {
            // Their texts carry what the old catalog said of them.
            self.session.statements.adopt(&pool.texts, &pool.site.shapes);
        }
        if pool.site.dbname != self.pool.site.dbname {
            self.session.sequences = Default::default();
        }
        self.watchdog = Watchdog::renew(self.watchdog.take(), &pool.config.pool);
        self.seat.move_to(&pool);
        self.pool = pool;
        Ok(())
    }
}

/// The new server of a paused database may not be up yet.
async fn listen(pool: &Arc<Pool>, channels: Vec<Vec<u8>>, mailbox: Arc<Mailbox>) -> Result<(), PgError> {
    pool.await_resume().await?;
    let subscribed = pool.site.hub.listen(channels, mailbox, pool.login.clone()).await;
    subscribed.map_err(|failure| PgError::error(code::REFUSED, failure))
}
