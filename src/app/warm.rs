//! Fills the cache with the statements that the settings list, one after another.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::time::timeout;

use crate::cache::Wanted;
use crate::client::Frontend;
use crate::config::WarmStatement;
use crate::pool::Read;
use crate::session::Settings;
use crate::sql::{Dialect, Effects};

const MAX_FILL_TIME: Duration = Duration::from_secs(60);

/// A statement that cannot be filled is logged and passed over: a cold cache is no reason to stay unready.
pub async fn warm_up(frontend: &Frontend) {
    for (statement, number) in frontend.config().cache.warm.iter().zip(1_usize..) {
        let filled = timeout(MAX_FILL_TIME, fill(frontend, statement)).await;
        if let Err(cause) = filled.unwrap_or_else(|_| Err(anyhow!("it took too long"))) {
            tracing::warn!(number, %cause, "a statement of cache.warm was not filled");
        }
    }
}

async fn fill(frontend: &Frontend, warm: &WarmStatement) -> anyhow::Result<()> {
    let secret = frontend.authenticator.secret(&frontend.config(), &warm.database, &warm.user);
    let pool =
        secret.and_then(|secret| frontend.pools.get(&warm.database, &warm.user, secret)).context("no such pool")?;
    let settings: Settings = warm.settings.iter().cloned().collect();
    let dialect = Dialect::of(&pool.greet(&settings).await?.reported);
    let sql = pool.site.shapes.analyse(warm.statement.as_bytes(), dialect);
    let policy = frontend.cache.policy(&sql).context("it has no ttl, from a hint or a rule")?;
    let effects = pool.site.catalog.resolve(sql.shape.names.to_vec(), &pool.login).await.effects | sql.effects;
    ensure!(sql.is_pure_read(effects), "it is not a pure read");
    let reads_settings = effects.contains(Effects::READS_SETTINGS);
    let read =
        Read { shape: Arc::clone(&sql.shape), bytes: warm.statement.as_bytes().into(), extended: None, reads_settings };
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
