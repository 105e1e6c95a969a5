//! The two things that a server is asked about a login: a user's secret, and whether it takes a password.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use crate::admission::Bucket;
use crate::backend::{Failure, Login, Secret};
use crate::config::{Password, Value};
use crate::protocol::{PgError, code};
use crate::server::{Identity, Service};

/// `pg_shadow` has only the roles that may log in.
const DEFAULT_QUERY: &str = "SELECT usename, passwd FROM pg_catalog.pg_shadow WHERE usename OPERATOR(pg_catalog.=) $1";
/// Asked apart, since many an `auth.query` leaves these out.
const STANDING: &str = "SELECT rolcanlogin, rolvaliduntil OPERATOR(pg_catalog.<) pg_catalog.now() \
    FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) $1";

#[derive(Clone)]
pub enum Answer {
    Yes(Arc<Secret>),
    /// Why is for the log alone.
    No(String),
    /// For the client to see.
    Error(PgError),
    /// The server could not be asked.
    Silence(String),
}

pub enum Question {
    /// Runs `auth.query` as the service user.
    Secret { query: Option<String>, service_login: Arc<Login> },
    /// Logs in, on a connection made for the purpose.
    Login { dbname: String, password: Option<String> },
}

impl Question {
    pub async fn ask(&self, service: &Arc<Service>, user: &str) -> Answer {
        match self {
            Self::Secret { query, service_login } => {
                let found = look_up(service, service_login, query.as_deref().unwrap_or(DEFAULT_QUERY), user).await;
                found.unwrap_or_else(|failure| match failure.refusal() {
                    Some(error) if error.is(code::UNKNOWN_DATABASE) => Answer::Error(error.clone()),
                    Some(error) => lookup_failed(error),
                    None => Answer::Silence(failure.to_string()),
                })
            }
            Self::Login { dbname, password } => try_login(service, dbname, user, password.clone()).await,
        }
    }
}

fn lookup_failed(cause: &dyn std::fmt::Display) -> Answer {
    static LOG: LazyLock<Bucket> = LazyLock::new(Bucket::for_log);
    if LOG.take(Instant::now()).is_ok() {
        tracing::warn!(%cause, "auth.query failed");
    }
    Answer::Error(
        PgError::fatal(code::INVALID_AUTHORIZATION, "auth.query failed").with_hint("The pooler's log says why."),
    )
}

async fn look_up(service: &Arc<Service>, login: &Arc<Login>, query: &str, user: &str) -> Result<Answer, Failure> {
    let mut errand = service.errand(login, Identity::ThisUser).await?;
    let rows = errand.run_bound(query, Some(user)).await?.succeeded()?.rows;
    let text = match &rows.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
        // A function that returns one record gives NULLs for a stranger.
        [] => return Ok(Answer::No("auth.query found no such user".into())),
        [[name, _]] if name.is_empty() => return Ok(Answer::No("auth.query found no such user".into())),
        [[name, _]] if name != user => return Ok(Answer::No(format!("auth.query gave another name, {name:?}"))),
        [[_, text]] => text.clone(),
        _ => return Ok(lookup_failed(&"it must give at most one row, of a name and a password")),
    };
    let standing = errand.run_bound(STANDING, Some(user)).await?.succeeded()?.rows.concat();
    Ok(match &standing[..] {
        [can_log_in, _] if can_log_in != "t" => Answer::No("the role is NOLOGIN".into()),
        // As in PostgreSQL, it is the password that expires, not the role.
        [_, has_expired] if has_expired == "t" => Answer::Yes(Arc::default()),
        _ => Answer::Yes(Arc::new(Password::parse(&text).map(Secret::new).unwrap_or_default())),
    })
}

async fn try_login(service: &Service, dbname: &str, user: &str, password: Option<String>) -> Answer {
    let secret = Arc::new(password.map(Password::Plain).map(Secret::new).unwrap_or_default());
    let login = Login { user: user.into(), database: dbname.into(), secret: secret.clone() };
    let failure = service.server.try_login(&login).await.err();
    // A client with no password has shown who it is in another way, and may hear why the server refuses it.
    let proven = if secret.password.is_some() { secret.reduced(user).map(Arc::new) } else { Some(secret) };
    match (proven, &failure, failure.as_ref().and_then(Failure::refusal)) {
        (Some(_), _, Some(refusal)) => Answer::Error(refusal.clone()),
        (None, _, Some(refusal)) if refusal.is(code::CONNECTION_FAILURE) => Answer::Error(refusal.clone()),
        (None, _, Some(refusal)) => Answer::No(format!("the server refused it: {refusal}")),
        // It took the password before it found itself full.
        (Some(secret), Some(Failure::Server(full)), _)
            if full.is(code::TOO_MANY_CONNECTIONS) && login.secret.password.is_some() =>
        {
            Answer::Yes(secret)
        }
        (_, Some(failure), None) => Answer::Silence(failure.to_string()),
        (Some(secret), None, _) => Answer::Yes(secret),
        (None, None, _) => {
            Answer::No("the server did not ask for the password, so it proves nothing: list the user".into())
        }
    }
}
