//! Who gets in, with psql as the client.

mod certificates;
mod console;
mod lookups;
mod methods;
mod rotation;
mod rules;
mod unlisted;

use std::fs;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use tempfile::TempDir;

use crate::support::{Database, Endpoint, PASSWORD, Pooler, Postgres, VERIFIER, eventually};

const WRONG_PASSWORD: &str = "pgsluice: password authentication failed";
/// The members of each group log in by its method.
const SERVER_RULES: &str = "
local all all trust
host all +by_trust 127.0.0.1/32 trust
host all +by_md5 127.0.0.1/32 md5
host all +by_password 127.0.0.1/32 password
host all all 127.0.0.1/32 scram-sha-256
";

/// A database, its owner, and a folder for the pooler's files.
struct Scene {
    database: Database,
    name: String,
    files: TempDir,
}

impl Scene {
    /// The server asks for the owner's password by SCRAM.
    fn new() -> Self {
        static SERVER: LazyLock<Arc<Postgres>> = LazyLock::new(|| {
            let server = Postgres::start();
            server.superuser("postgres").run("CREATE ROLE by_trust; CREATE ROLE by_md5; CREATE ROLE by_password");
            fs::write(server.folder.join("data/pg_hba.conf"), SERVER_RULES).unwrap();
            server.stop("fast");
            server.start_again();
            server
        });
        Self::on(&SERVER)
    }

    fn on(server: &Arc<Postgres>) -> Self {
        let database = server.database();
        Self { name: database.name.clone(), database, files: tempfile::tempdir().unwrap() }
    }

    /// `method` is how the server asks: `trust`, `md5` or `password`.
    fn asked_by(method: &str) -> Self {
        let scene = Self::new();
        scene.sql(&format!("GRANT by_{method} TO NAME"));
        if method == "md5" {
            scene.sql(&format!("SET password_encryption = md5; ALTER ROLE NAME PASSWORD '{PASSWORD}'"));
        }
        scene
    }

    /// Puts the owner's name for `NAME`, the server for `SERVER`, and the folder of files for `FILES`.
    fn fill(&self, text: &str) -> String {
        text.replace("NAME", &self.name)
            .replace("SERVER", &format!("host: 127.0.0.1, port: {}", self.database.server.port))
            .replace("FILES", self.files.path().to_str().unwrap())
            .replace("VERIFIER", VERIFIER)
    }

    /// As the superuser.
    fn sql(&self, sql: &str) {
        self.database.superuser().run(&self.fill(sql));
    }

    fn stored_password(&self) -> String {
        self.database.superuser().value(&self.fill("SELECT passwd FROM pg_shadow WHERE usename = 'NAME'"))
    }

    /// Replaces the file at one stroke.
    fn write(&self, file: &str, text: &str) {
        let draft = self.files.path().join("draft");
        fs::write(&draft, self.fill(text)).unwrap();
        fs::rename(draft, self.files.path().join(file)).unwrap();
    }

    /// Serves every database, unless the settings have `databases` of their own.
    fn settings(&self, settings: &str) -> String {
        let databases = if settings.contains("databases:") { "" } else { "databases: {'*': {SERVER}}" };
        self.fill(&format!("{databases}\n{settings}\n"))
    }

    fn pooler(&self, settings: &str) -> Pooler {
        Pooler::start(&self.settings(settings), &self.name)
    }

    /// Logs in as the owner with the right password, except where `changes` say otherwise. Returns psql's output or
    /// its error.
    fn psql(&self, pooler: &Pooler, changes: &str, sql: &str) -> Result<String, String> {
        let socket = format!("{} hostaddr=''", pooler.folder.path().display());
        pooler.endpoint().psql(&self.fill(&changes.replace("SOCKET", &socket)), sql)
    }

    fn log_in(&self, pooler: &Pooler, changes: &str) -> Result<String, String> {
        self.psql(pooler, changes, "SELECT session_user")
    }

    /// And reaches the server as the owner.
    #[track_caller]
    fn admits(&self, pooler: &Pooler, changes: &str) {
        assert_eq!(self.log_in(pooler, changes), Ok(self.name.clone()), "{changes}");
    }

    #[track_caller]
    fn refuses(&self, pooler: &Pooler, changes: &str, cause: &str) {
        let outcome = self.log_in(pooler, changes);
        assert!(outcome.as_ref().is_err_and(|error| error.contains(&self.fill(cause))), "{changes}: {outcome:?}");
    }

    /// So that the next statement needs a new login to the server.
    fn end_backends(&self) {
        self.sql("SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE usename = 'NAME'");
    }

    /// What a pooler that will not start says.
    fn startup_error(&self, settings: &str) -> String {
        self.write("pgsluice.yaml", &self.settings(settings));
        let mut program = Command::new(env!("CARGO_BIN_EXE_pgsluice"));
        let output = program.args(["--listen", "127.0.0.1:0", &self.fill("FILES/pgsluice.yaml")]).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8_lossy(&output.stderr).into()
    }
}

/// The kind of the first authentication request: 3 is the password itself, 5 is md5, and 10 is SCRAM.
fn challenge(endpoint: &Endpoint) -> u8 {
    let mut client = endpoint.open();
    client.send(&[endpoint.startup_packet()]);
    client.until(b'R').0[0].body[3]
}

/// Logs in through a load balancer that reports this address.
fn from_address(endpoint: &Endpoint, address: &str) -> Result<(), String> {
    let preface = format!("PROXY TCP4 {address} 127.0.0.1 40000 6432\r\n").into();
    Endpoint { preface, ..endpoint.clone() }.try_connect().map(drop).map_err(|error| error.field('M'))
}

fn with_password(endpoint: Endpoint, password: &str) -> Endpoint {
    Endpoint { password: password.into(), ..endpoint }
}

fn unix_user() -> String {
    uzers::get_effective_username().unwrap().into_string().unwrap()
}
