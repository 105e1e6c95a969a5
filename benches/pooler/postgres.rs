//! The throwaway PostgreSQL that every contender shares.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use rustix::process::Signal;
use sha2::{Digest, Sha256};

use crate::client::Address;
use crate::process::{Scratch, Server, free_port, output, output_of};
use crate::setup::{APP, Setup, Tls};
use crate::tls::Identity;

/// Rows of `pgbench_accounts`, of which each step of pgbench's scale makes 100,000.
pub const ACCOUNTS: u32 = 1_000_000;
/// No disk and no background work, whose noise would drown the poolers' differences.
pub const SETTINGS: [&str; 6] =
    ["max_connections=1200", "shared_buffers=512MB", "max_wal_size=4GB", "fsync=off", "autovacuum=off", "jit=off"];
pub const SCRAM_FOR_ALL: &str = "local all all scram-sha-256\nhost all all 127.0.0.1/32 scram-sha-256\n";
const TABLES: &str = "CREATE TABLE events (id serial PRIMARY KEY, account int, note text);
                      CREATE TABLE sink (line text)";

pub struct Postgres {
    server: Server,
    pub bin: PathBuf,
    pub address: Address,
    pub identity: Identity,
}

impl Postgres {
    pub async fn start() -> Result<Self> {
        let bin = find_binaries()?;
        let scratch = Scratch::new().await?;
        let (folder, port) = (scratch.path().to_owned(), free_port()?);
        let mut initdb = scratch.command(bin.join("initdb"));
        initdb.args(["-D", "data", "-U", "postgres", "-E", "UTF8", "--no-sync"]);
        output(initdb).await?;
        scratch.write("data/pg_hba.conf", format!("local all postgres trust\n{SCRAM_FOR_ALL}"))?;

        let identity = Identity::new()?;
        let [certificate, key] = identity.write(&scratch)?;

        let mut command = scratch.command(bin.join("postgres"));
        command
            .args([format!("--ssl_cert_file={}", certificate.display()), format!("--ssl_key_file={}", key.display())]);
        command.args(["-D", "data", "-h", "127.0.0.1", "-p", &port.to_string(), "-k"]).arg(&folder);
        command.args(SETTINGS.map(|setting| format!("--{setting}")));
        let address =
            Address { port, socket_folder: None, tls: None, password: hex::encode(rand::random::<[u8; 16]>()) };
        let create = [format!("CREATE ROLE {APP} LOGIN"), format!("CREATE DATABASE {APP} OWNER {APP}")];
        let ready = async || psql(&bin, &folder, port, "postgres", &[&create[0], &create[1]]).await;
        let server = Server::start(command, scratch, Signal::QUIT, ready).await?;

        let postgres = Self { server, bin, address, identity };
        postgres.sql(&[&format!("SET ROLE {APP}"), TABLES]).await?;
        postgres.set_password(&Setup::default()).await?;
        let mut fill = postgres.address.pgbench(&postgres.bin);
        fill.args(["--initialize", "--quiet", &format!("--scale={}", ACCOUNTS / 100_000)]);
        output(fill).await?;
        Ok(postgres)
    }

    pub fn folder(&self) -> &Path {
        self.server.scratch.path()
    }

    /// Clears away what the last run left, such as statements whose clients hung up, and prepares for the next.
    pub async fn tidy(&self, setup: &Setup) -> Result<()> {
        let leftovers = format!("FROM pg_stat_activity WHERE usename = '{APP}'");
        // Signal them all before waiting for any, or each would exit in competition with the rest.
        let signal = format!("SELECT pg_terminate_backend(pid) {leftovers}");
        let wait = format!("SELECT pg_terminate_backend(pid, 10000) {leftovers}");
        let vacuum = "VACUUM pgbench_accounts, pgbench_branches, pgbench_tellers";
        self.sql(&[&signal, &wait, "TRUNCATE events, pgbench_history", vacuum, "CHECKPOINT"]).await?;
        // Otherwise it is off, since poolers use TLS by default with a server that offers it.
        self.sql(&[&format!("ALTER SYSTEM SET ssl = {}", setup.tls != Tls::None), "SELECT pg_reload_conf()"]).await?;
        self.set_password(setup).await
    }

    /// The role's SCRAM verifier, which the server and every pooler are given.
    pub fn verifier(&self, setup: &Setup) -> Result<String> {
        const SALT: &[u8] = b"sixteen bytes ok";
        let iterations = if setup.full_scram { 4096 } else { 1 };
        let salted = pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(self.address.password.as_bytes(), SALT, iterations);
        let key = |name: &str| Hmac::<Sha256>::new_from_slice(&salted).map(|mac| mac.chain_update(name).finalize());
        let stored = BASE64_STANDARD.encode(Sha256::digest(key("Client Key")?.into_bytes()));
        let server = BASE64_STANDARD.encode(key("Server Key")?.into_bytes());
        Ok(format!("SCRAM-SHA-256${iterations}:{}${stored}:{server}", BASE64_STANDARD.encode(SALT)))
    }

    async fn set_password(&self, setup: &Setup) -> Result<()> {
        self.sql(&[&format!("ALTER ROLE {APP} PASSWORD '{}'", self.verifier(setup)?)]).await
    }

    async fn sql(&self, statements: &[&str]) -> Result<()> {
        psql(&self.bin, self.folder(), self.address.port, APP, statements).await
    }
}

async fn psql(bin: &Path, folder: &Path, port: u16, database: &str, statements: &[&str]) -> Result<()> {
    let (host, port) = (folder.to_string_lossy(), port.to_string());
    let mut arguments = vec!["-Xq", "-vON_ERROR_STOP=1", "-Upostgres", "-h", &host, "-p", &port, "-d", database];
    arguments.extend(statements.iter().flat_map(|statement| ["-c", statement]));
    output_of(bin.join("psql"), &arguments).await.map(drop)
}

fn find_binaries() -> Result<PathBuf> {
    if let Some(folder) = std::env::var_os("PG_BIN").filter(|folder| !folder.is_empty()) {
        return Ok(std::path::absolute(folder)?);
    }
    let installed = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    installed
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path().join("bin"))))
        .filter(|(_, bin)| bin.join("initdb").exists())
        .max()
        .map(|(_, bin)| bin)
        .context("PostgreSQL was not found: set PG_BIN to the folder that holds initdb")
}
