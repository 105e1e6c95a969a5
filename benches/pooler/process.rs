//! Child processes and their scratch folders. Each goes away when it is dropped.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Resource, Rlimit, Signal, geteuid, getrlimit, kill_process, setrlimit};
use tempfile::TempDir;

const START_LIMIT: Duration = Duration::from_secs(30);

/// A command with a bare environment, so that a stray PGHOSTADDR or PGSLUICE_URL cannot send the load elsewhere.
pub fn command(program: impl AsRef<Path>) -> Command {
    let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
    let mut command = Command::new(program.as_ref());
    // In its own group, Ctrl-C does not reach it: pg_doorman would answer by starting a successor.
    command.env_clear().envs(kept).env("LC_ALL", "C").stdin(Stdio::null()).process_group(0);
    command
}

/// Runs a command to its end, and returns what it printed.
pub async fn output(command: impl Into<tokio::process::Command>) -> Result<String> {
    let mut command = command.into();
    let program = PathBuf::from(command.as_std().get_program());
    let output = command.kill_on_drop(true).output().await.with_context(|| format!("running {}", program.display()))?;
    ensure!(output.status.success(), "{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// A private folder of the user that servers run as: `nobody` for root, whom PostgreSQL and PgBouncer refuse.
pub struct Scratch {
    folder: TempDir,
    owner: Option<(u32, u32)>,
}

impl Scratch {
    pub async fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("pgsluice-bench").tempdir()?;
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let mut owner = None;
        if geteuid().is_root() {
            let id = async |flag| anyhow::Ok(output_of("id", &[flag, "nobody"]).await?.parse()?);
            let (user, group) = (id("-u").await?, id("-g").await?);
            std::os::unix::fs::chown(&folder, Some(user), Some(group))?;
            owner = Some((user, group));
        }
        Ok(Self { folder, owner })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::write(&path, contents)?;
        let (user, group) = self.owner.unzip();
        std::os::unix::fs::chown(&path, user, group)?;
        Ok(path)
    }

    /// A command that runs in this folder, as its owner.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = command(program);
        command.current_dir(self.path());
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        command
    }
}

pub async fn output_of(program: impl AsRef<Path>, arguments: &[&str]) -> Result<String> {
    let mut command = command(program);
    command.args(arguments);
    output(command).await
}

pub struct Server {
    child: Child,
    stop: Signal,
    pub scratch: Scratch,
}

impl Server {
    /// Returns once `ready` succeeds. If the server exits first, the error has its log.
    pub async fn start(
        mut command: Command,
        scratch: Scratch,
        stop: Signal,
        ready: impl AsyncFn() -> Result<()>,
    ) -> Result<Self> {
        let log = scratch.path().join("log");
        let file = File::create(&log)?;
        let child = command.stdout(file.try_clone()?).stderr(file).spawn().context("starting the server")?;
        let mut server = Self { child, stop, scratch };
        let started = Instant::now();
        while let Err(error) = tokio::time::timeout(START_LIMIT, ready()).await.context("no answer at start")? {
            if server.child.try_wait()?.is_some() {
                bail!("exited at start: {}", fs::read_to_string(&log)?.trim());
            }
            ensure!(started.elapsed() < START_LIMIT, "did not start: {error:#}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(server)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Once the child has been reaped, its id may be someone else's.
        if let Ok(None) = self.child.try_wait() {
            _ = kill_process(Pid::from_child(&self.child), self.stop);
            _ = self.child.wait();
        }
    }
}

/// A port below the ephemeral range, so that no client's socket takes it before the server does.
pub fn free_port() -> Result<u16> {
    let mut candidates = (0..100).map(|_| rand::random_range(10_000..30_000));
    candidates.find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()).context("no free port")
}

/// The poolers inherit the limit.
pub fn raise_file_limit() -> Result<()> {
    const ENOUGH: u64 = 32_768;
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(maximum.unwrap_or(ENOUGH).min(ENOUGH)), maximum })?)
}
