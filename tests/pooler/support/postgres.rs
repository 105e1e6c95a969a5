//! A throwaway PostgreSQL server.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, LazyLock};

use super::{Client, Database, Endpoint, eventually};

const NOBODY: u32 = 65_534;
const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
max_connections = 200
max_prepared_transactions = 8
shared_buffers = 32MB
fsync = off
autovacuum = off
jit = off
wal_level = logical
timezone = UTC
";

pub struct Postgres {
    pub port: u16,
    /// Holds the data folder, the log and the Unix socket.
    pub folder: PathBuf,
    /// Stops the server and removes its files when its input closes, which happens however the tests end.
    janitor: Child,
}

impl Postgres {
    /// For tests that leave the server running.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Postgres>> = LazyLock::new(Postgres::start);
        SHARED.clone()
    }

    /// A server of the test's own.
    pub fn start() -> Arc<Self> {
        let options = "-D data -U postgres -E UTF8 --locale=C --no-sync --auth-local=trust --auth-host=scram-sha-256";
        Self::start_from("initdb", options)
    }

    /// A copy that streams from this server.
    pub fn standby(&self) -> Arc<Self> {
        let source = format!("-h {} -p {} -U postgres", self.folder.display(), self.port);
        Self::start_from("pg_basebackup", &format!("{source} -D data -R -c fast --no-sync --no-manifest"))
    }

    /// Returns once it takes writes.
    pub fn promote(&self) {
        let mut superuser = self.superuser("postgres");
        superuser.run("SELECT pg_promote(false)");
        eventually("it is promoted", || superuser.value("SELECT pg_is_in_recovery()") == "f");
    }

    /// Changes a setting that needs no restart.
    pub fn set(&self, name: &str, value: &str) {
        let mut superuser = self.superuser("postgres");
        superuser.run(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        superuser.run("SELECT pg_reload_conf()");
        eventually("it is in force", || superuser.value(&format!("SHOW {name}")) == value);
    }

    /// `program` makes the data folder.
    fn start_from(program: &str, options: &str) -> Arc<Self> {
        // A socket's path must be short, and the server's user must be able to reach it.
        let folder = tempfile::Builder::new().prefix("pgsluice-test-").tempdir_in("/tmp").unwrap().keep();
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let janitor = command(Path::new("sh"), &folder)
            .args(["-c", r#"read _; "$0" stop -D data -m immediate; rm -rf "$1""#])
            .args([&Self::program("pg_ctl"), &folder])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        let mut server = Self { port: 0, folder, janitor };
        server.must_run(program, options);
        let file = server.folder.join("data/postgresql.conf");
        fs::write(&file, format!("{SETTINGS}unix_socket_directories = '{}'\n", server.folder.display())).unwrap();
        // Another process can take the port first.
        let has_started = (0..5).any(|_| {
            server.port = free_port();
            server.run("pg_ctl", &server.start_options()).status.success()
        });
        assert!(has_started, "PostgreSQL did not start:\n{}", server.log());
        Arc::new(server)
    }

    /// One of PostgreSQL's programs, such as `pgbench`.
    pub fn program(name: &str) -> PathBuf {
        let version = |folder: &PathBuf| folder.file_name()?.to_str()?.parse::<u32>().ok();
        let newest = || {
            let folders = fs::read_dir("/usr/lib/postgresql").ok()?.flatten().map(|entry| entry.path());
            Some(folders.filter(|folder| folder.join("bin/initdb").exists()).max_by_key(version)?.join("bin"))
        };
        std::env::var_os("PG_BIN").map(PathBuf::from).or_else(newest).unwrap_or_default().join(name)
    }

    /// `mode` is `smart`, `fast` or `immediate`.
    pub fn stop(&self, mode: &str) {
        self.must_run("pg_ctl", &format!("stop -D data -w -m {mode}"));
    }

    pub fn start_again(&self) {
        self.must_run("pg_ctl", &self.start_options());
    }

    /// A new database, and a role of the same name that owns it.
    pub fn database(self: &Arc<Self>) -> Database {
        Database::create(self.clone())
    }

    pub fn superuser(&self, database: &str) -> Client {
        Endpoint::unix(&self.folder, self.port, "postgres", database).connect()
    }

    /// Such as 15.
    pub fn major_version(&self) -> u32 {
        self.superuser("postgres").value("SHOW server_version_num").parse::<u32>().unwrap() / 10_000
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap_or_default()).into()
    }

    fn start_options(&self) -> String {
        format!("start -D data -w -l log -o -p{}", self.port)
    }

    fn run(&self, program: &str, arguments: &str) -> Output {
        let output = command(&Self::program(program), &self.folder).args(arguments.split(' ')).output();
        output.unwrap_or_else(|error| panic!("cannot run {program}: {error}. Install PostgreSQL, or set PG_BIN."))
    }

    fn must_run(&self, program: &str, arguments: &str) {
        let output = self.run(program, arguments);
        assert!(output.status.success(), "{program}: {}{}", String::from_utf8_lossy(&output.stderr), self.log());
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        _ = self.janitor.wait();
    }
}

/// PostgreSQL refuses to run as root.
fn command(program: &Path, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder);
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// Below the range that outgoing connections use, so that it is still free after a restart.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| rand::random_range(20_000..32_000));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
