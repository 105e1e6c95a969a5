//! What comes before readiness: the start-up jitter, finding the servers, and a turn to open pools and fill the cache.
//!
//! Every step has a bound and may fail: a cold instance is better than one that stays unready.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use futures_util::future::join_all;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};

use crate::backend::Login;
use crate::cache::Wanted;
use crate::client::Frontend;
use crate::config::{Config, Database, Target, WarmStatement};
use crate::pool::{Pool, Read};
use crate::server::Turn;
use crate::session::Settings;
use crate::sql::Dialect;

const MAX_TURN_WAIT: Duration = Duration::from_secs(30);
const MAX_OPEN_TIME: Duration = Duration::from_secs(10);
const MAX_FILL_TIME: Duration = Duration::from_secs(60);

pub async fn warm_up(frontend: &Frontend) {
    let (config, starts_at) = (frontend.config(), frontend.pools.starts_at());
    if starts_at > Instant::now() {
        sleep_until(starts_at.into()).await;
    }
    join_all(config.named_databases().map(|(name, entry)| find_server(frontend, &config, name, entry))).await;
    let turn = timeout(MAX_TURN_WAIT, take_turn(frontend, &config)).await.unwrap_or_else(|_| {
        tracing::warn!("waited too long for another instance to warm up");
        None
    });
    open_minimum_pools(frontend);
    let opened = async {
        while frontend.pools.all().iter().any(|pool| pool.is_opening_minimum()) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    _ = timeout(MAX_OPEN_TIME, opened).await;
    let deadline = Instant::now() + MAX_FILL_TIME;
    for (statement, number) in config.cache.warm.iter().zip(1_usize..) {
        let filled = timeout_at(deadline.into(), fill(frontend, statement)).await;
        if let Err(cause) = filled.unwrap_or_else(|_| Err(anyhow!("it took too long"))) {
            tracing::warn!(number, %cause, "a statement of cache.warm was not filled");
        }
    }
    if let Some(turn) = turn {
        tracing::info!("warmed up");
        turn.pass_on().await;
    }
}

pub fn open_minimum_pools(frontend: &Frontend) {
    for (database, user) in with_minimum(frontend, &frontend.config()) {
        if let Some(pool) = pool(frontend, database, &user) {
            frontend.appoint_service_user(&pool);
        }
    }
}

/// The database and user of each pool that has a `pool.min`.
fn with_minimum<'a>(frontend: &Frontend, config: &'a Config) -> impl Iterator<Item = (&'a String, String)> {
    config.named_databases().flat_map(move |(name, entry)| {
        let users = frontend.authenticator.server_users(config, name).into_iter();
        users.filter(move |user| config.pool_of(entry, user).min > 0).map(move |user| (name, user))
    })
}

/// `None` unless the user's secret is known without a client.
fn pool(frontend: &Frontend, database: &str, user: &str) -> Option<Arc<Pool>> {
    frontend.pools.get(database, user, frontend.authenticator.secret(&frontend.config(), database, user)?)
}

/// Finds the primary and joins the fleet, so that the first client need not. A pool with a minimum would open it, so
/// that is left to the turn.
async fn find_server(frontend: &Frontend, config: &Config, name: &str, entry: &Database) {
    if entry.hosts.len() == 1 && entry.target == Target::Any && config.fleet.max_connections.is_none() {
        return;
    }
    for user in
        frontend.authenticator.server_users(config, name).iter().filter(|user| config.pool_of(entry, user).min == 0)
    {
        if let Some(pool) = pool(frontend, name, user)
            && !pool.site.service.await_host(&pool.login).await.is_err_and(|failure| failure.refusal().is_some())
        {
            return;
        }
    }
}

/// On the first server that has something to warm and can be asked.
async fn take_turn(frontend: &Frontend, config: &Config) -> Option<Turn> {
    let to_fill = config.cache.warm.iter().map(|warm| (&warm.database, warm.user.clone()));
    let mut unreachable = Vec::new();
    for (name, user) in with_minimum(frontend, config).chain(to_fill) {
        let site = frontend.pools.site(name, None).filter(|site| !unreachable.contains(&site.server.name));
        let Some((site, secret)) = site.zip(frontend.authenticator.secret(config, name, &user)) else { continue };
        let user = config.database(name).and_then(|(_, entry)| entry.user.clone()).unwrap_or(user);
        let login = Arc::new(Login { user, database: site.dbname.clone(), secret });
        match Turn::take(&site.service, &login).await {
            Ok(turn) => {
                tracing::info!("warming up");
                return Some(turn);
            }
            Err(failure) => unreachable.extend(failure.refusal().is_none().then(|| site.server.name.clone())),
        }
    }
    None
}

async fn fill(frontend: &Frontend, warm: &WarmStatement) -> anyhow::Result<()> {
    let pool = pool(frontend, &warm.database, &warm.user).context("no such pool")?;
    let settings: Settings = pool.config.settings.iter().chain(&warm.settings).cloned().collect();
    let dialect = Dialect::of(&pool.greet(&settings).await?.reported);
    let sql = pool.site.shapes.analyse(warm.statement.as_bytes(), dialect);
    let policy = frontend.cache.policy(&sql).context("it has no ttl, from a hint or a rule")?;
    let effects = pool.site.catalog.resolve(sql.shape.names.to_vec(), &pool.login).await.effects | sql.effects;
    ensure!(sql.is_pure_read(effects), "it is not a pure read");
    let (shape, judged_at) = (Arc::clone(&sql.shape), Instant::now());
    let read = Read { shape, bytes: warm.statement.as_bytes().into(), extended: None, effects, judged_at };
    let wanted = Wanted {
        settings: settings.as_seen_by(effects),
        pool,
        sql,
        read,
        policy: Some(policy),
        not_before: None,
        keeps_portal: false,
    };
    ensure!(frontend.cache.fill(&wanted).await, "it failed, or its result is too large");
    Ok(())
}
