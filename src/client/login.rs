//! A new connection: its startup packet, its place in a login storm, its password, and its greeting.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::timeout;

use super::frontend::Seat;
use super::limits::Watchdog;
use super::opening::{Opened, open};
use super::{Client, Frontend, GOODBYE_TIMEOUT, host, replication};
use crate::backend::Failure;
use crate::net::{Origin, Wire};
use crate::pool::Pool;
use crate::protocol::backend::Status;
use crate::protocol::startup::Startup;
use crate::protocol::{PgError, code};
use crate::session::{Greeting, Session};

const PASSWORD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn log_in(wire: Wire, mut seat: Seat) {
    let Some(Opened { mut wire, startup, origin, is_paced }) = Box::pin(open(wire, &seat.frontend)).await else {
        return;
    };
    let (pool, greeting) = match Box::pin(admit(&mut wire, &mut seat, &startup, is_paced)).await {
        Ok(admitted) => admitted,
        Err(Failure::Io(_)) => return,
        Err(Failure::Server(error)) => return refuse(wire, &seat.frontend, &origin, &error).await,
    };
    let mailbox = match seat.register(&pool, startup.cancel_secret_len()) {
        Ok(mailbox) => mailbox,
        Err(error) => return refuse(wire, &seat.frontend, &origin, &error).await,
    };
    seat.frontend.logins.increment(1);
    tracing::debug!(pid = mailbox.key.pid, client = %origin, user = ?startup.user, database = ?startup.database, "client logged in");
    let watchdog = Watchdog::new(&pool.config.pool);
    let client = Box::new(Client {
        wire,
        session: Session::new(greeting),
        mailbox,
        pool,
        seat,
        discarding: 0,
        last_refusal: None,
        watchdog,
    });
    match &startup.replication {
        Some(kind) => Box::pin(replication::serve(client, kind, &startup.settings)).await,
        None => host(&Handle::current(), client.greeted()),
    }
}

impl Client {
    pub(super) fn greeted(mut self: Box<Self>) -> Box<Self> {
        let out = self.wire.output.tail();
        out.extend_from_slice(self.session.reported().messages());
        self.mailbox.key.write_key_data(out);
        Status::Idle.write(out);
        self
    }
}

async fn admit(
    wire: &mut Wire,
    seat: &mut Seat,
    startup: &Startup,
    is_paced: bool,
) -> Result<(Arc<Pool>, Arc<Greeting>), Failure> {
    seat.claim()?;
    let (frontend, Startup { user, database, .. }) = (&seat.frontend, startup);
    if !is_paced {
        unless_gone(wire, frontend.pace_login(database, user)).await?;
    }
    startup.write_negotiation(wire.output.tail());
    let secret = frontend.authenticator.secret(&frontend.config(), database, user);
    let secret = timeout(PASSWORD_TIMEOUT, frontend.authenticator.verify(wire, user, secret)).await??;
    let pool = frontend.pools.get(database, user, secret).ok_or_else(|| {
        PgError::fatal(code::UNKNOWN_DATABASE, format_args!("database \"{database}\" does not exist"))
            .with_hint("Add it under `databases` in the pooler's settings.")
    })?;
    let settings = startup.settings.iter().cloned().collect();
    let greeting = unless_gone(wire, pool.greet(&settings)).await?;
    Ok((pool, greeting))
}

/// Stops waiting if the client hangs up.
pub(super) async fn unless_gone<T>(
    wire: &mut Wire,
    wait: impl Future<Output = Result<T, PgError>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        outcome = wait => Ok(outcome?),
        Err(gone) = wire.fill() => Err(gone.into()),
    }
}

pub(super) async fn refuse(mut wire: Wire, frontend: &Frontend, origin: &Origin, error: &PgError) {
    frontend.refuse_login(Some(origin), error, wire.output.tail());
    _ = timeout(GOODBYE_TIMEOUT, wire.flush()).await;
}
