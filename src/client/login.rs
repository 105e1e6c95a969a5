//! A new connection: its place in a login storm, its authentication, and its greeting.

use std::pin::pin;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::time::timeout;
use tracing::{Instrument, Span};

use super::frontend::{Seat, too_many_clients};
use super::limits::Watchdog;
use super::opening::{self, Opened};
use super::{Client, Frontend, GOODBYE_TIMEOUT, Rights, host, replication};
use crate::auth::{Caller, Denial, is_console, unless_gone};
use crate::backend::{Failure, Secret};
use crate::net::{Origin, Stragglers, Wire};
use crate::pool::Pool;
use crate::protocol::backend::Status;
use crate::protocol::frontend::MAX_NAME_LEN;
use crate::protocol::startup::{Replication, Startup};
use crate::protocol::{PgError, code};
use crate::session::{Greeting, Session, Settings};

pub(super) async fn log_in(wire: Wire, mut seat: Seat) {
    let opened = seat.frontend.unseated.watch(Box::pin(opening::open(wire, &seat.frontend))).await;
    let Some(Opened { mut wire, mut startup, origin, is_paced }) = opened.flatten() else { return };
    shorten_names(&mut startup, &seat.frontend);
    if startup.replication == Some(Replication::Physical) {
        choose_server(&mut startup, &seat.frontend);
    }
    if is_console(&seat.frontend.config(), &startup.database) {
        return match Box::pin(admit_operator(&mut wire, &seat.frontend, &startup, origin)).await {
            Ok(rights) => Box::pin(seat.into_console(wire, startup, origin, rights)).await,
            Err(denial) => deny(wire, &seat.frontend, origin, denial).await,
        };
    }
    let admitted = Box::pin(admit(&mut wire, &mut seat, &mut startup, origin, is_paced)).await;
    let registered =
        admitted.and_then(|(pool, greeting)| Ok((seat.register(&pool, &startup, origin)?, pool, greeting)));
    let (mailbox, pool, greeting) = match registered {
        Ok(registered) => registered,
        Err(denial) => return deny(wire, &seat.frontend, origin, denial).await,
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
        shown: None,
        last_refusal: None,
        watchdog,
    });
    match startup.replication {
        Some(kind) => Box::pin(replication::serve(client, kind, &startup.settings)).await,
        None => host(&Handle::current(), client.greeted()),
    }
}

impl Frontend {
    /// Hands pools the passwords that change on disk.
    pub async fn follow_secrets(self: Arc<Self>) {
        loop {
            self.authenticator.secrets_changed().await;
            self.renew_pools(self.config());
            tracing::info!("read the changed passwords");
        }
    }

    /// Has `auth.user` do the errands of a pool's database, or nobody in particular if there is none.
    pub fn appoint_service_user(&self, pool: &Pool) {
        let login = |user: &String| self.authenticator.service_login(&self.config(), &pool.database, None, user);
        pool.site.service.serve_as(pool.config.auth.user.as_ref().and_then(login));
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

/// Rules must see the names that the server will, or a longer spelling would slip past them.
fn shorten_names(startup: &mut Startup, frontend: &Frontend) {
    let shorten = |name: &mut String| name.truncate(name.floor_char_boundary(MAX_NAME_LEN));
    shorten(&mut startup.user);
    if startup.database.len() > MAX_NAME_LEN && !frontend.config().databases.contains_key(&startup.database) {
        shorten(&mut startup.database);
    }
}

/// Physical replication is of a whole server, so its tools send a name that PostgreSQL ignores.
fn choose_server(startup: &mut Startup, frontend: &Frontend) {
    let databases = &frontend.config().databases;
    let Some((first, entry)) = databases.iter().next() else { return };
    let is_one_server = databases.values().all(|other| other.hosts == entry.hosts);
    if startup.database == "replication" && !databases.contains_key("replication") && is_one_server {
        startup.database = if first == "*" { "postgres" } else { first }.into();
    }
}

async fn admit(
    wire: &mut Wire,
    seat: &mut Seat,
    startup: &mut Startup,
    origin: Origin,
    is_paced: bool,
) -> Result<(Arc<Pool>, Arc<Greeting>), Denial> {
    seat.claim()?;
    let (frontend, Startup { user, database, .. }) = (&seat.frontend, &*startup);
    if !is_paced {
        unless_gone(wire, frontend.pace_login(database, user)).await?;
    }
    startup.write_negotiation(wire.output.tail());
    let secret = authenticate(wire, frontend, startup, origin, &frontend.seated).await?;
    let pool = unless_gone(wire, frontend.pools.for_login(database, user, secret)).await?;
    frontend.appoint_service_user(&pool);
    startup.settings.splice(..0, pool.config.settings.iter().cloned());
    let greeting = unless_gone(wire, pool.greet(&Settings::at_login(&startup.settings)?)).await?;
    Ok((pool, greeting))
}

/// The console takes no client's place and waits in no storm, since that is when it is needed.
async fn admit_operator(
    wire: &mut Wire,
    frontend: &Frontend,
    startup: &Startup,
    origin: Origin,
) -> Result<Rights, Denial> {
    startup.write_negotiation(wire.output.tail());
    if crate::auth::admit_owner(wire, &startup.user, origin).await {
        return Ok(Rights::Admin);
    }
    authenticate(wire, frontend, startup, origin, &frontend.unseated).await?;
    let (admin, user) = (&frontend.config().admin, &startup.user);
    let lists = [(&admin.users, Rights::Admin), (&admin.readonly_users, Rights::ReadOnly)];
    lists.into_iter().find_map(|(users, rights)| users.contains(user).then_some(rights)).ok_or_else(|| {
        PgError::fatal(code::INSUFFICIENT_PRIVILEGE, format_args!("user \"{user}\" may not use the console"))
            .with_hint("List it in admin.users or admin.readonly_users.")
            .into()
    })
}

async fn authenticate(
    wire: &mut Wire,
    frontend: &Frontend,
    startup: &Startup,
    origin: Origin,
    stragglers: &Stragglers,
) -> Result<Arc<Secret>, Denial> {
    let config = frontend.config();
    let services = |database: &str, dbname: Option<&str>| Some(frontend.pools.site(database, dbname)?.service.clone());
    let caller = Caller { startup, origin, config: &config, services: &services };
    let exchange = pin!(timeout(config.auth.timeout, frontend.authenticator.authenticate(wire, caller)));
    let authenticated = stragglers.watch(exchange).await.ok_or_else(too_many_clients)?;
    authenticated.map_err(|_| PgError::fatal(code::CANCELLED, "canceling authentication due to auth.timeout"))?
}

async fn deny(wire: Wire, frontend: &Frontend, origin: Origin, Denial { failure, cause }: Denial) {
    if let Failure::Server(error) = failure {
        let span = cause.map_or(Span::none(), |cause| tracing::warn_span!("login", ?cause));
        refuse(wire, frontend, &origin, &error).instrument(span).await;
    }
}

pub(super) async fn refuse(mut wire: Wire, frontend: &Frontend, origin: &Origin, error: &PgError) {
    frontend.refuse_login(Some(origin), error, wire.output.tail());
    _ = timeout(GOODBYE_TIMEOUT, wire.flush()).await;
}
