//! One client's authentication, from the rule that matches it to the secret that its pool logs in with.

use std::sync::Arc;
use std::time::Instant;

use super::answers::{Inquiry, Kind, Subject};
use super::challenge::ask_password;
use super::questions::{Answer, Question};
use super::{Access, Authenticator, Denial};
use crate::backend::Secret;
use crate::config::hba::{Applicant, ClientCert, Demand};
use crate::config::{AuthMethod, Config, Database, Password};
use crate::net::{Origin, Wire};
use crate::protocol::{PgError, code, scram};
use crate::server::Service;

/// Finds the service connection for a database name, or for another database on its server.
pub type Services<'a> = &'a (dyn Fn(&str, Option<&str>) -> Option<Arc<Service>> + Sync);

pub struct Attempt<'a> {
    pub authenticator: &'a Authenticator,
    pub access: &'a Access,
    pub config: &'a Config,
    pub applicant: Applicant<'a>,
    pub origin: Origin,
    pub services: Services<'a>,
    pub is_console: bool,
}

/// The database whose server is asked about a user.
#[derive(Clone, Copy)]
struct Home<'a> {
    database: &'a str,
    entry_name: &'a str,
    entry: &'a Database,
}

enum Standing {
    /// Its secret may be empty.
    Known(Arc<Secret>),
    /// The server may vouch for it.
    Unlisted,
    /// And why, for the log.
    Barred(String),
}

impl<'a> Attempt<'a> {
    /// The client's own secret.
    pub async fn run(&self, wire: &mut Wire) -> Result<Arc<Secret>, Denial> {
        let demand = self.access.policy.demand(&self.applicant)?;
        self.check_identity(wire, demand).await?;
        let standing = self.standing(wire).await?;
        if matches!(demand.method, AuthMethod::Scram | AuthMethod::Md5 | AuthMethod::Password) {
            return self.check_password(wire, demand.method, standing).await;
        }
        let is_own_pool = self.entry().is_some_and(|entry| entry.user.is_none());
        let answer = match (standing, self.home()) {
            (Standing::Known(secret), _) => return Ok(secret),
            // Else every name that a client cares to give would get a pool.
            (Standing::Unlisted, Some(home)) if is_own_pool => self.try_login(wire, home, None).await?,
            (Standing::Unlisted, _) => return Ok(Arc::default()),
            (Standing::Barred(cause), _) => Err(cause),
        };
        answer.map_err(|cause| self.failed(demand.method, cause))
    }

    async fn check_identity(&self, wire: &mut Wire, demand: &Demand) -> Result<(), Denial> {
        let check = |method, identity: Option<String>| match identity {
            Some(name) if self.access.policy.maps.allows(demand.map.as_deref(), &name, self.applicant.user) => Ok(()),
            Some(name) => Err(self.failed(method, format!("{name:?} may not log in as this user"))),
            None => Err(self.failed(method, "the connection gives no name".into())),
        };
        if let Some(needed) = demand.certificate {
            let subject = wire.tls().and_then(|tls| tls.client_subject()).ok_or_else(|| {
                PgError::fatal(code::INVALID_AUTHORIZATION, "connection requires a valid client certificate")
            })?;
            if needed == ClientCert::Named {
                let name = if demand.is_distinguished { Some(subject.distinguished_name) } else { subject.common_name };
                check(AuthMethod::Cert, name)?;
            }
        }
        if demand.method == AuthMethod::Peer {
            check(AuthMethod::Peer, super::unix_user(self.origin.uid()).await)?;
        }
        Ok(())
    }

    async fn standing(&self, wire: &mut Wire) -> Result<Standing, Denial> {
        let (Applicant { database, user, .. }, roster) = (self.applicant, &self.access.roster);
        let listed = match self.entry() {
            Some(_) => roster.listed(self.config, database, user),
            None => roster.listed_anywhere(self.config, user),
        };
        if let Some(secret) = listed {
            return Ok(Standing::Known(secret));
        }
        let mut cause = String::from("the user is not listed");
        // Whoever owns a database's lookup function must not decide who runs the console, unless the operator says so.
        let may_ask = !self.is_console || self.config.auth.dbname.is_some();
        let directory = self.home().filter(|home| may_ask && home.entry.auth.user.is_some());
        if let Some(home) = directory {
            match self.look_up(wire, home).await? {
                Ok(secret) => return Ok(Standing::Known(secret)),
                Err(not_found) => cause = not_found,
            }
        }
        let has_query = self.home().is_some_and(|home| home.entry.auth.query.is_some());
        let has_list = directory.is_some() || has_query || self.config.auth.userlist.is_some();
        Ok(if self.config.auth.allow_unlisted.0.unwrap_or(!has_list) {
            Standing::Unlisted
        } else {
            Standing::Barred(cause)
        })
    }

    async fn check_password(
        &self,
        wire: &mut Wire,
        method: AuthMethod,
        standing: Standing,
    ) -> Result<Arc<Secret>, Denial> {
        let (challenger, user) = (&self.authenticator.challenger, self.applicant.user);
        let is_private = self.origin.is_tls() || self.origin.is_unix() || self.origin.is_loopback();
        // Any role on the server would otherwise become the forced user.
        let is_forced = self.entry().and_then(|entry| entry.user.as_ref()).is_some_and(|forced| forced != user);
        let (secret, cause) = match (standing, self.home()) {
            (Standing::Known(secret), _) => (secret, None),
            (Standing::Barred(cause), _) => (Arc::default(), Some(cause)),
            (Standing::Unlisted, Some(home)) if is_private && !is_forced => {
                let answer = match ask_password(wire).await? {
                    Some(password) => self.try_login(wire, home, Some(password)).await?,
                    None => Err("the password is empty, or not UTF-8".into()),
                };
                return answer.map_err(|cause| self.failed(method, cause));
            }
            (Standing::Unlisted, None) => (Arc::default(), Some("the database is not listed, nor is the user".into())),
            (Standing::Unlisted, _) if is_private => (Arc::default(), Some("the user is not listed".into())),
            (Standing::Unlisted, _) => {
                (Arc::default(), Some("an unlisted user needs TLS, loopback or a Unix socket".into()))
            }
        };
        let has_md5 = match secret.password {
            Some(Password::Plain(_) | Password::Md5(_)) => true,
            Some(Password::Scram(_)) => false,
            None => self.access.roster.is_mostly_md5 && self.home().is_none_or(|home| home.entry.auth.user.is_none()),
        };
        let is_right = match method {
            AuthMethod::Password => challenger.cleartext(wire, user, &secret).await?,
            AuthMethod::Md5 if has_md5 => challenger.md5(wire, user, &secret).await?,
            _ => challenger.scram(wire, user, &secret).await?,
        };
        if is_right {
            return Ok(secret);
        }
        self.home().inspect(|home| self.authenticator.answers.doubt(&self.subject(Kind::Lookup, *home)));
        let cause = cause.unwrap_or_else(|| match secret.password {
            None => "the user has no password, or it has expired".into(),
            Some(Password::Md5(_)) if method == AuthMethod::Scram => "an md5 verifier needs the method md5".into(),
            Some(_) => "the password is wrong".into(),
        });
        Err(self.failed(method, cause))
    }

    fn failed(&self, method: AuthMethod, cause: String) -> Denial {
        let (code, kind) = match method {
            AuthMethod::Cert => (code::INVALID_AUTHORIZATION, "certificate"),
            AuthMethod::Peer => (code::INVALID_AUTHORIZATION, "peer"),
            AuthMethod::Trust | AuthMethod::Reject => (code::INVALID_AUTHORIZATION, "trust"),
            AuthMethod::Scram | AuthMethod::Md5 | AuthMethod::Password => (code::INVALID_PASSWORD, "password"),
        };
        let message = format_args!("{kind} authentication failed for user \"{}\"", self.applicant.user);
        Denial { failure: PgError::fatal(code, message).into(), cause: Some(cause) }
    }

    fn entry(&self) -> Option<&'a Database> {
        self.config.database(self.applicant.database).filter(|_| !self.is_console).map(|(_, entry)| entry)
    }

    /// The console and an unknown database have no server of their own. They borrow one where it is beyond doubt.
    fn home(&self) -> Option<Home<'a>> {
        let config = self.config;
        let borrowed = || {
            let hosts = &config.databases.values().next()?.hosts;
            let first = config.named_databases().next().map_or("postgres", |(name, _)| name);
            config.databases.values().all(|entry| entry.hosts == *hosts).then_some(first)
        };
        let database = match self.entry() {
            Some(_) => self.applicant.database,
            None => config.auth.dbname.as_deref().filter(|name| config.database(name).is_some()).or_else(borrowed)?,
        };
        config.database(database).map(|(entry_name, entry)| Home { database, entry_name, entry })
    }

    /// All the databases of `*` share their lookups where `auth.dbname` says where these run.
    fn subject(&self, kind: Kind, home: Home) -> Subject {
        let is_shared = kind == Kind::Lookup && home.entry.auth.dbname.is_some();
        let database = if is_shared { home.entry_name } else { home.database };
        Subject { kind, database: database.into(), user: self.applicant.user.into() }
    }

    async fn look_up(&self, wire: &mut Wire, home: Home<'a>) -> Result<Result<Arc<Secret>, String>, Denial> {
        let prepare = || {
            let (database, dbname) = (home.database, home.entry.auth.dbname.as_deref());
            let user = home.entry.auth.user.as_ref()?;
            let service_login = self.authenticator.service_login(self.config, database, dbname, user)?;
            Some((
                Question::Secret { query: home.entry.auth.query.clone(), service_login },
                (self.services)(database, dbname)?,
            ))
        };
        self.inquire(wire, home, (Kind::Lookup, scram::Key::default()), prepare).await
    }

    async fn try_login(
        &self,
        wire: &mut Wire,
        home: Home<'a>,
        password: Option<String>,
    ) -> Result<Result<Arc<Secret>, String>, Denial> {
        let about = match &password {
            Some(given) => {
                (Kind::Password, self.authenticator.challenger.fingerprint(self.applicant.user, given.as_bytes()))
            }
            None => (Kind::NoPassword, scram::Key::default()),
        };
        let prepare = || {
            let dbname = home.entry.dbname.as_deref().unwrap_or(home.database).into();
            Some((Question::Login { dbname, password }, (self.services)(home.database, None)?))
        };
        self.inquire(wire, home, about, prepare).await
    }

    /// The secret, or why the server says no.
    async fn inquire(
        &self,
        wire: &mut Wire,
        home: Home<'a>,
        (kind, fingerprint): (Kind, scram::Key),
        prepare: impl FnOnce() -> Option<(Question, Arc<Service>)>,
    ) -> Result<Result<Arc<Secret>, String>, Denial> {
        let (answers, subject) = (&self.authenticator.answers, self.subject(kind, home));
        if let Some(secret) = answers.at_hand(&subject, &fingerprint) {
            return Ok(Ok(secret));
        }
        let Some((question, service)) = prepare() else { return Ok(Err("the database is no longer served".into())) };
        let (entry, client) = (home.entry_name.into(), self.applicant.address);
        let deadline = service.server.login_deadline(Instant::now() + home.entry.admission.queue.max_wait);
        let asking =
            Box::pin(answers.get(Inquiry { subject, fingerprint, question, service, entry, client, deadline }));
        match super::unless_gone(wire, async { Ok(asking.await) }).await? {
            Answer::Yes(secret) => Ok(Ok(secret)),
            Answer::No(cause) | Answer::Silence(cause) => Ok(Err(cause)),
            Answer::Error(error) => Err(error.into()),
        }
    }
}
