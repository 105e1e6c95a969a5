//! What a service manager is told: systemd's notifications, and the pid file.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};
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
    /// Only a process that `takes_over` a port may take the file of one that is running.
    pub fn write(path: &Path, takes_over: bool) -> anyhow::Result<Self> {
        let owner = fs::read_to_string(path).ok().and_then(|text| text.trim().parse::<u32>().ok());
        let owner = owner.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).filter(|pid| *pid != getpid());
        if let Some(owner) = owner.filter(|pid| !takes_over && test_kill_process(*pid) != Err(Errno::SRCH)) {
            bail!("the pid_file {} belongs to process {owner}, which is running", path.display());
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_of_a_running_process_is_left_alone_unless_its_port_is_being_taken_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pid");
        fs::write(&path, format!("{}\n", std::os::unix::process::parent_id())).unwrap();
        assert!(PidFile::write(&path, false).is_err());
        drop(PidFile::write(&path, true).unwrap());
        fs::write(&path, i32::MAX.to_string()).unwrap();
        assert!(PidFile::write(&path, false).is_ok());
    }
}
