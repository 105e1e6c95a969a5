//! Who may log in, and with what secret their pool reaches the server.
//!
//! A rule names the method. A user's secret comes from the settings, the userlist or `auth.query`, in that order; with
//! none, the server itself checks the password. A stranger is told exactly what a wrong password is.

mod access;
mod answers;
mod attempt;
mod challenge;
mod lines;
mod questions;
mod roster;

use std::sync::Arc;
use std::time::Duration;

pub use access::Access;
use answers::Answers;
use attempt::{Attempt, Services};
use challenge::Challenger;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use roster::Roster;
use tokio::task::spawn_blocking;

use crate::backend::{Failure, Login, Secret};
use crate::config::hba::Applicant;
use crate::config::{Config, Database};
use crate::net::{Origin, Wire};
use crate::protocol::PgError;
use crate::protocol::backend::{auth, write_authentication};
use crate::protocol::startup::{Replication, Startup};

/// The console's database names, and the user names under which the process's own user may enter it.
const CONSOLE_NAMES: [&str; 2] = ["pgsluice", "pgbouncer"];
const WATCH_EVERY: Duration = Duration::from_millis(500);
const MAX_SERVICE_LOGINS: usize = 1000;

pub struct Authenticator {
    access: Mutex<Arc<Access>>,
    challenger: Challenger,
    answers: Arc<Answers>,
    /// By the entry's name and the database's name on the server.
    service_logins: Cache<(String, String), Arc<Login>>,
}

/// A new connection.
pub struct Caller<'a> {
    pub startup: &'a Startup,
    pub origin: Origin,
    pub config: &'a Config,
    pub services: Services<'a>,
}

pub struct Denial {
    pub failure: Failure,
    /// What the log is told and the client is not.
    pub cause: Option<String>,
}

impl<F: Into<Failure>> From<F> for Denial {
    fn from(failure: F) -> Self {
        Self { failure: failure.into(), cause: None }
    }
}

/// An entry of `databases` may take one of the console's names.
pub fn is_console(config: &Config, database: &str) -> bool {
    CONSOLE_NAMES.contains(&database) && !config.databases.contains_key(database)
}

impl Authenticator {
    pub fn new(access: Access) -> Self {
        Self {
            access: Mutex::new(Arc::new(access)),
            challenger: Challenger::default(),
            answers: Arc::default(),
            service_logins: Cache::new(MAX_SERVICE_LOGINS),
        }
    }

    pub fn install(&self, access: Access) {
        replace(&mut self.access.lock(), access);
        self.answers.doubt_all();
    }

    fn access(&self) -> Arc<Access> {
        self.access.lock().clone()
    }

    /// What a user's pool logs in to the server with, if that is known without a client.
    pub fn secret(&self, config: &Config, database: &str, user: &str) -> Option<Arc<Secret>> {
        let roster = &self.access().roster;
        match config.database(database)?.1.user {
            Some(_) => Some(roster.forced(config, database).unwrap_or_default()),
            None => roster.listed(config, database, user),
        }
    }

    /// The users that the server of a database is known to be reached as, in order of name.
    pub fn server_users(&self, config: &Config, database: &str) -> Vec<String> {
        match config.database(database).map(|(_, entry)| entry) {
            Some(Database { user: Some(forced), .. }) => vec![forced.clone()],
            entry => self.access().roster.names(entry),
        }
    }

    /// The login of `auth.user` to a database, or to another on its server. It stays the same while its secret does.
    pub fn service_login(
        &self,
        config: &Config,
        database: &str,
        dbname: Option<&str>,
        user: &str,
    ) -> Option<Arc<Login>> {
        let (name, entry) = config.database(database)?;
        let roster = &self.access().roster;
        let forced = roster.forced(config, database).filter(|_| entry.user.as_deref() == Some(user));
        let secret = forced.or_else(|| roster.listed(config, database, user)).unwrap_or_default();
        let key = (name.clone(), dbname.or(entry.dbname.as_deref()).unwrap_or(database).to_string());
        let is_current = |login: &Arc<Login>| login.user == user && login.secret.password == secret.password;
        self.service_logins.get(&key).filter(is_current).or_else(|| {
            let login = Arc::new(Login { user: user.into(), database: key.1.clone(), secret });
            self.service_logins.insert(key, login.clone());
            Some(login)
        })
    }

    /// Returns the secret for the client's pool. AuthenticationOk is left in the wire's output.
    pub async fn authenticate(&self, wire: &mut Wire, caller: Caller<'_>) -> Result<Arc<Secret>, Denial> {
        let (Caller { startup, origin, config, services }, access) = (caller, self.access());
        let Startup { user, database, replication, .. } = startup;
        let applicant = Applicant {
            address: origin.remote().map(|remote| remote.ip()),
            is_tls: origin.is_tls(),
            database,
            user,
            is_replication: *replication == Some(Replication::Physical),
        };
        let is_console = is_console(config, database);
        let attempt = Attempt { authenticator: self, access: &access, config, applicant, origin, services, is_console };
        let own = attempt.run(wire).await?;
        write_authentication(wire.output.tail(), auth::OK, &[]);
        let Some(forced) = config.database(database).and_then(|(_, entry)| entry.user.as_ref()) else { return Ok(own) };
        Ok(access.roster.forced(config, database).or((forced == user).then_some(own)).unwrap_or_default())
    }

    /// Returns once a change to the userlist or a password file has been put in force.
    pub async fn secrets_changed(&self) {
        let (mut seen, mut rejected) = (None, None);
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            let old = self.access();
            if old.roster.stamps.is_empty() {
                continue;
            }
            let policy = old.policy.clone();
            let stamps = spawn_blocking(move || roster::stamps(&policy.config)).await.ok();
            // A file that is still changing may be half written.
            let is_settled = std::mem::replace(&mut seen, stamps) == seen;
            if !is_settled || seen == rejected || seen.as_ref() == Some(&old.roster.stamps) {
                continue;
            }
            let policy = old.policy.clone();
            let read = spawn_blocking(move || Roster::read(&policy.config)).await;
            match read.unwrap_or_else(|stopped| Err(stopped.to_string())) {
                Ok(roster) => {
                    let mut access = self.access.lock();
                    if Arc::ptr_eq(&access, &old) {
                        return replace(&mut access, Access { policy: old.policy.clone(), roster });
                    }
                }
                Err(cause) => {
                    tracing::warn!(%cause, "the passwords in force stay, since a changed file cannot be used");
                    rejected.clone_from(&seen);
                }
            }
        }
    }
}

/// Lets the process's own user into the console, who could read its files and signal it anyway.
pub async fn admit_owner(wire: &mut Wire, user: &str, origin: Origin) -> bool {
    let is_owner = origin.uid() == Some(rustix::process::geteuid().as_raw())
        && (CONSOLE_NAMES.contains(&user) || unix_user(origin.uid()).await.as_deref() == Some(user));
    if is_owner {
        write_authentication(wire.output.tail(), auth::OK, &[]);
    }
    is_owner
}

fn replace(current: &mut Arc<Access>, mut access: Access) {
    access.roster.succeed(&current.roster);
    *current = Arc::new(access);
}

/// The system may ask a directory server.
async fn unix_user(uid: Option<u32>) -> Option<String> {
    let uid = uid?;
    spawn_blocking(move || Some(uzers::get_user_by_uid(uid)?.name().to_str()?.to_string())).await.ok()?
}

/// Stops waiting if the client hangs up.
pub async fn unless_gone<T>(wire: &mut Wire, wait: impl Future<Output = Result<T, PgError>>) -> Result<T, Failure> {
    // A client may send its first query before it is let in.
    let watch = async {
        while wire.input.len() < 64 << 10 {
            wire.fill().await?;
        }
        Ok::<_, std::io::Error>(())
    };
    tokio::select! {
        biased;
        outcome = wait => Ok(outcome?),
        Err(gone) = watch => Err(gone.into()),
    }
}
