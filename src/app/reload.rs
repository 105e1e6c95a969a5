//! Puts new settings in force, on HUP or from the console. Whatever can fail comes before anything changes.

use std::sync::Arc;

use anyhow::Context;
use metrics::{counter, gauge};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::{descriptors, logging, supervisor};
use crate::admin::console::{Change, ChangeRequest};
use crate::auth::Access;
use crate::client::{Entrance, Frontend};
use crate::config::Config;

/// Makes changes one at a time, for as long as the process runs.
pub async fn serve(frontend: Arc<Frontend>, mut hang_up: Signal, mut requests: mpsc::Receiver<ChangeRequest>) {
    let at_start = frontend.config();
    let is_current = gauge!("pgsluice_last_reload_succeeded");
    is_current.set(1);
    loop {
        let (change, answer) = tokio::select! {
            _ = hang_up.recv() => {
                tracing::info!("reloading on HUP");
                (Change::Reload, None)
            }
            Some((change, answer)) = requests.recv() => (change, Some(answer)),
        };
        let is_reload = matches!(change, Change::Reload);
        supervisor::reloading();
        let outcome = apply(&frontend, change).await.map_err(|cause| format!("{cause:#}"));
        let outcome = outcome.map(|()| restart_warning(&at_start, &frontend.config()));
        supervisor::reloaded();
        if is_reload {
            is_current.set(u8::from(outcome.is_ok()));
            counter!("pgsluice_reloads_total", "outcome" => if outcome.is_ok() { "ok" } else { "failed" }).increment(1);
        }
        match &outcome {
            Ok(Some(warning)) => tracing::warn!("new settings are in force, but {warning}"),
            Ok(None) => tracing::info!("new settings are in force"),
            Err(cause) => tracing::error!(cause, "the running settings stay in force"),
        }
        if let Some(answer) = answer {
            _ = answer.send(outcome);
        }
    }
}

fn restart_warning(at_start: &Config, config: &Config) -> Option<String> {
    let keys = at_start.needs_restart(config);
    (!keys.is_empty()).then(|| format!("it takes a restart to change {}", keys.join(", ")))
}

/// Reads files, and changes nothing but the log.
fn prepare(running: &Config, change: Change) -> anyhow::Result<(Arc<Config>, Entrance, Option<Access>)> {
    let (config, is_reload) = match change {
        Change::Reload => (running.reload().inspect(logging::report_notes)?, true),
        Change::Set { key, value } => (running.with(&key, &value)?, false),
    };
    // A SET of something else must not put a half-edited file of rules in force.
    let access = (is_reload || Access::differs(running, &config)).then(|| Access::read(&config));
    let (entrance, access) = (Entrance::new(&config)?, access.transpose().map_err(anyhow::Error::msg)?);
    // The last thing that can fail, since it takes effect.
    logging::apply(&config.log)?;
    Ok((Arc::new(config), entrance, access))
}

async fn apply(frontend: &Arc<Frontend>, change: Change) -> anyhow::Result<()> {
    let running = frontend.config();
    // Even a bad file must not keep the log from following its rotation.
    let preparing = spawn_blocking(move || prepare(&running, change).inspect_err(|_| _ = logging::apply(&running.log)));
    let (config, entrance, access) = preparing.await.context("reading the settings failed")??;
    let limits = descriptors::client_limits(&config);
    frontend.entrance.store(Arc::new(entrance));
    access.into_iter().for_each(|access| frontend.authenticator.install(access));
    frontend.reload(config, limits.clients, limits.connections);
    super::warm::open_minimum_pools(frontend);
    Ok(())
}
