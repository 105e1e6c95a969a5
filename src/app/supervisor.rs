//! What a service manager is told: systemd's notifications, and the pid file.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Context;
use sd_notify::NotifyState;

/// Between READY and STOPPING. At other times a reload must not announce readiness.
static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Does nothing unless `NOTIFY_SOCKET` is set.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}

pub fn ready() {
    IS_RUNNING.store(true, Relaxed);
    notify(&[NotifyState::Ready]);
}

pub fn stopping() {
    IS_RUNNING.store(false, Relaxed);
    notify(&[NotifyState::Stopping]);
}

pub fn reloading() {
    if IS_RUNNING.load(Relaxed) {
        let states = [Some(NotifyState::Reloading), NotifyState::monotonic_usec_now().ok()];
        notify(&states.into_iter().flatten().collect::<Vec<_>>());
    }
}

pub fn reloaded() {
    if IS_RUNNING.load(Relaxed) {
        notify(&[NotifyState::Ready]);
    }
}

/// Removed when it is dropped, unless a process that is taking over has written it since.
pub struct PidFile(PathBuf);

fn pid_line() -> String {
    format!("{}\n", std::process::id())
}

impl PidFile {
    pub fn write(path: &Path) -> anyhow::Result<Self> {
        fs::write(path, pid_line()).with_context(|| format!("cannot write the pid_file {}", path.display()))?;
        Ok(Self(path.into()))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        if fs::read_to_string(&self.0).is_ok_and(|text| text == pid_line()) {
            _ = fs::remove_file(&self.0);
        }
    }
}
