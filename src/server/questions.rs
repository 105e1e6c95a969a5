//! What a host is asked in a health check. None of it takes a privilege.

use std::time::{Duration, Instant};

use super::choice::{Report, Role};
use super::errand::Errand;
use super::lag::Progress;
use super::link::Link;
use crate::backend::Failure;

const ONLY_CATALOG: &str = "SET LOCAL search_path = pg_catalog";
const ROLE: &str = "SELECT standby, (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8";
/// A primary's control file shows a new timeline only after a checkpoint, but the name of its log file does at once.
const HISTORY: &str = "(pg_control_system()).system_identifier, \
    CASE WHEN standby \
    THEN greatest((pg_control_checkpoint()).timeline_id, (pg_control_recovery()).min_recovery_end_timeline) \
    ELSE ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int4 END, \
    CASE WHEN standby THEN pg_last_wal_receive_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0', \
    pg_last_wal_replay_lsn() - '0/0', (pg_stat_get_wal_receiver()).pid IS NOT NULL, \
    extract(epoch FROM now() - pg_last_xact_replay_timestamp())";
/// For a service that hides its log.
const NO_HISTORY: &str = "0, 0, 0, 0, true, 0";

/// `has_told_history` keeps one failed answer from wiping out what is known of a host's timeline.
pub async fn ask_role(errand: &mut Errand<'_>, has_told_history: &mut bool) -> Result<Option<Report>, Failure> {
    let question = |history| format!("{ONLY_CATALOG}; {ROLE}, {history} FROM pg_is_in_recovery() standby");
    let mut outcome = errand.run(&question(HISTORY)).await?;
    *has_told_history |= outcome.error.is_none();
    if !*has_told_history {
        outcome = errand.run(&question(NO_HISTORY)).await?;
    }
    Ok(read_report(&outcome.succeeded()?.rows.concat()))
}

fn read_report(row: &[String]) -> Option<Report> {
    let [standby, started, system, timeline, position, replayed, streaming, age] = row else { return None };
    let position = position.parse().unwrap_or(0);
    let progress = Progress {
        received: position,
        replayed: replayed.parse().unwrap_or(0),
        is_streaming: streaming == "t",
        replay_age: age.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
    };
    let role = if standby == "t" { Role::Standby(progress) } else { Role::Primary(position) };
    Some(Report {
        role,
        system: system.parse().ok()?,
        timeline: timeline.parse().ok()?,
        started: started.parse().ok()?,
    })
}

/// If the host looks slowed, asks whether lock waits are the reason. Returns whether it asked.
pub async fn ask_lock_waits(errand: &mut Errand<'_>, link: &Link) -> Result<bool, Failure> {
    let pids: Vec<_> = link.host.calls.suspects().iter().map(i32::to_string).collect();
    // Another pooler's pids mean nothing to the server.
    if pids.is_empty() || link.host.is_pooler() {
        return Ok(false);
    }
    let question = format!(
        "{ONLY_CATALOG}; SELECT FROM unnest('{{{}}}'::int4[]) pid WHERE cardinality(pg_blocking_pids(pid)) > 0",
        pids.join(",")
    );
    if errand.run(&question).await?.rows.len() * 4 >= pids.len() {
        link.host.calls.saw_lock_waits();
    }
    Ok(true)
}

/// Frees the seats of server processes that were cut off and have gone, and ends those of the errand's own user.
pub async fn ask_after_ghosts(errand: &mut Errand<'_>, link: &Link) -> Result<(), Failure> {
    let ghosts = link.tethers.ghosts(Instant::now());
    if ghosts.is_empty() {
        return Ok(());
    }
    let values: Vec<_> = ghosts.iter().map(|(pid, age)| format!("({pid}, {})", age.as_secs_f64())).collect();
    // Only its own user sees when a process started. The tenth of a second allows for clocks that drift.
    let question = format!(
        "{ONLY_CATALOG}; SELECT pid, CASE WHEN usename = current_user AND pid <> pg_backend_pid() \
         THEN pg_terminate_backend(pid) END FROM pg_stat_activity JOIN (VALUES {}) ghost (pid, age) USING (pid) \
         WHERE (backend_start < now() - make_interval(secs => age - 0.1)) IS NOT FALSE",
        values.join(",")
    );
    let running = errand.run(&question).await?.succeeded()?.rows;
    let is_running = |pid: i32| running.iter().any(|row| row.first() == Some(&pid.to_string()));
    link.tethers.lay_ghosts(|pid| ghosts.iter().any(|ghost| ghost.0 == pid) && !is_running(pid));
    Ok(())
}
