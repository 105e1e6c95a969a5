//! Carries out the commands that change something.

use std::fmt::Display;

use tokio::sync::oneshot;

use super::command::{Control, Position};
use super::{Change, Console};
use crate::protocol::{PgError, code};
use crate::session::Signals;

const UNKNOWN_OBJECT: &str = "42704";
const BAD_SETTINGS: &str = "F0000";

fn ensure(holds: bool, code: &str, cause: impl Display) -> Result<(), PgError> {
    if holds { Ok(()) } else { Err(PgError::error(code, cause)) }
}

fn switched(has_room: bool) -> Result<(), PgError> {
    ensure(has_room, code::LIMIT_EXCEEDED, "too many databases are paused or disabled")
}

impl Console {
    /// Returns a warning, if there is one.
    pub(super) async fn control(&self, control: &Control, user: &str) -> Result<Option<String>, PgError> {
        match control {
            // The value may be a secret.
            Control::Set { key, .. } => tracing::info!(?user, ?key, "SET on the console"),
            _ => tracing::info!(?user, command = ?control, "a command on the console"),
        }
        let (frontend, pools) = (&self.frontend, &self.frontend.pools);
        match control {
            Control::Pause(name) => {
                let database = self.any_database(name)?;
                switched(pools.pause(database))?;
                ensure(pools.await_paused(database).await, code::CANCELLED, "it was resumed before it had paused")?;
            }
            Control::Resume(None) => {
                ensure(pools.resume(None), code::REFUSED, "the pooler is not paused as a whole: name a database")?
            }
            Control::Resume(Some(name)) => {
                ensure(!pools.is_paused(None), code::REFUSED, "all databases are paused together: use RESUME alone")?;
                ensure(pools.resume(Some(name)), code::REFUSED, format_args!("database \"{name}\" is not paused"))?;
            }
            Control::Disable(name) => switched(pools.disable(self.database(name)?))?,
            Control::Enable(name) if pools.is_disabled(name) => pools.enable(name),
            Control::Enable(name) => _ = self.database(name)?,
            Control::Reconnect(name) => pools.reconnect(self.any_database(name)?).await,
            Control::WaitClose(name) => pools.await_closed(self.any_database(name)?).await,
            Control::Kill(name) => {
                let database = self.any_database(name)?;
                switched(pools.pause(database))?;
                let clients = frontend.clients().into_iter().filter(|client| client.pool.is_of(database));
                clients.for_each(|client| client.visitor.mailbox.raise(Signals::TERMINATE));
            }
            Control::KillClient(id) => {
                let unknown = || PgError::error(UNKNOWN_OBJECT, format_args!("there is no client {id}"));
                frontend.mailbox(*id).ok_or_else(unknown)?.raise(Signals::TERMINATE);
            }
            Control::Reload => return self.change(Change::Reload).await,
            Control::Set { key, value } => {
                return self.change(Change::Set { key: key.clone(), value: value.clone() }).await;
            }
            Control::Shutdown(manner) => _ = self.shutdowns.try_send(*manner),
            Control::Breaker(position, name) => {
                // A database that has had no client has no server yet.
                frontend.config().databases.keys().for_each(|database| _ = pools.site(database, None));
                let is_open = (*position != Position::Auto).then_some(*position == Position::Open);
                let count: usize =
                    pools.servers().iter().map(|server| server.force_breaker(name.as_deref(), is_open)).sum();
                ensure(count > 0, UNKNOWN_OBJECT, "there is no such breaker; SHOW BREAKERS lists them")?;
            }
            Control::ClearCache(name) => {
                let database = self.any_database(name)?;
                pools
                    .all()
                    .iter()
                    .filter(|pool| pool.is_of(database))
                    .for_each(|pool| frontend.cache.drop_entries(pool));
            }
        }
        Ok(None)
    }

    fn database<'a>(&self, name: &'a str) -> Result<&'a str, PgError> {
        ensure(
            !crate::auth::is_console(&self.frontend.config(), name),
            code::NOT_SUPPORTED,
            "this cannot be done to the console",
        )?;
        let is_served = self.frontend.config().database(name).is_some() && name != "*";
        let is_served = is_served || self.frontend.pools.has_backends_for(name);
        ensure(is_served, code::UNKNOWN_DATABASE, format_args!("there is no database \"{name}\"")).map(|()| name)
    }

    fn any_database<'a>(&self, name: &'a Option<String>) -> Result<Option<&'a str>, PgError> {
        name.as_deref().map(|name| self.database(name)).transpose()
    }

    async fn change(&self, change: Change) -> Result<Option<String>, PgError> {
        let (answer, outcome) = oneshot::channel();
        _ = self.changes.send((change, answer)).await;
        let outcome = outcome.await.unwrap_or_else(|gone| Err(gone.to_string()));
        outcome.map_err(|cause| PgError::error(BAD_SETTINGS, cause).with_hint("The running settings stay in force."))
    }
}
