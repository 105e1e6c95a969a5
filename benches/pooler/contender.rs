//! The things compared, and the settings that each is started with. What is not set here is on its default.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Map, Value, json};

use crate::client::{Address, Client};
use crate::delay::Relay;
use crate::postgres::{Postgres, SCRAM_FOR_ALL};
use crate::process::{Scratch, Server, free_port};
use crate::setup::{APP, POOL_SIZE, Setup, Tls, cores};

const MAX_CLIENTS: usize = 15_000;

pub enum Kind {
    /// With settings to merge in.
    Pgsluice(Value),
    PgBouncer,
    Doorman,
    Direct,
}

pub struct Contender {
    pub name: String,
    pub kind: Kind,
    pub binary: Option<PathBuf>,
}

/// A contender that is ready for clients.
pub struct Target {
    pub address: Address,
    pooler: Option<Server>,
    _relay: Option<Relay>,
}

impl Target {
    pub fn pid(&self) -> Option<u32> {
        self.pooler.as_ref().map(Server::pid)
    }
}

impl Contender {
    pub fn pooler(name: &str, kind: Kind, binary: &Path) -> Result<Self> {
        ensure!(binary.is_file(), "{name}: {} is not a file", binary.display());
        Ok(Self { name: name.into(), kind, binary: Some(std::path::absolute(binary)?) })
    }

    pub fn is_peer(&self) -> bool {
        matches!(self.kind, Kind::PgBouncer | Kind::Doorman)
    }

    pub async fn start(&self, postgres: &Postgres, setup: &Setup) -> Result<Target> {
        let relay = setup.delay.map(|delay| Relay::start(postgres.address.port, delay)).transpose()?;
        let server_port = relay.as_ref().map_or(postgres.address.port, |relay| relay.port);
        let address = |port, folder: &Path| Address {
            port,
            socket_folder: setup.unix_socket.then(|| folder.into()),
            password: postgres.address.password.clone(),
            tls: (setup.tls != Tls::None).then(|| postgres.identity.client_config.clone()),
        };
        let Some(binary) = &self.binary else {
            return Ok(Target { address: address(server_port, postgres.folder()), pooler: None, _relay: relay });
        };

        let scratch = Scratch::new().await?;
        let sessions = setup.peer_sessions.filter(|_| self.is_peer());
        let wanted = Wanted {
            port: free_port()?,
            server_port,
            databases: setup.databases(),
            verifier: postgres.verifier(setup)?,
            mode: if setup.session_mode || sessions.is_some() { "session" } else { "transaction" },
            size: sessions.unwrap_or(POOL_SIZE),
            tls_files: (setup.tls != Tls::None).then(|| postgres.identity.write(&scratch)).transpose()?,
            server_tls: if setup.tls == Tls::ClientsAndServer { "require" } else { "disable" },
            scratch: &scratch,
        };
        let settings = match &self.kind {
            Kind::Pgsluice(extra) => wanted.pgsluice(extra)?,
            Kind::PgBouncer => wanted.pgbouncer()?,
            Kind::Doorman => wanted.doorman()?,
            Kind::Direct => unreachable!("it has no binary"),
        };
        let address = address(wanted.port, scratch.path());
        // A copy, because `nobody` may not be able to reach the original.
        let program = scratch.write("pooler", fs::read(binary).context("reading the binary")?)?;
        fs::set_permissions(&program, Permissions::from_mode(0o700))?;
        let mut command = scratch.command(program);
        command.arg(settings);
        let ready = async || Client::connect(&address, APP).await?.query("SELECT 1").await;
        let pooler = Server::start(command, scratch, Signal::KILL, ready).await?;
        Ok(Target { address, pooler: Some(pooler), _relay: relay })
    }
}

/// What every pooler is told, each in its own words. The methods return the settings file; JSON is YAML too.
struct Wanted<'a> {
    port: u16,
    server_port: u16,
    databases: Vec<String>,
    verifier: String,
    mode: &'static str,
    size: usize,
    /// The certificate and the key, if clients must use TLS.
    tls_files: Option<[PathBuf; 2]>,
    server_tls: &'static str,
    scratch: &'a Scratch,
}

impl Wanted<'_> {
    fn pgsluice(&self, extra: &Value) -> Result<PathBuf> {
        let mut settings = json!({
            "listen": [format!("127.0.0.1:{}", self.port), self.scratch.path()],
            "databases": self.each_database(&json!({"host": "127.0.0.1", "port": self.server_port, "dbname": APP})),
            "users": {APP: {"password": self.verifier}},
            "pool": {"mode": self.mode, "size": self.size},
        });
        if let Some([cert, key]) = &self.tls_files {
            settings["tls"] = json!({"mode": "require", "cert": cert, "key": key});
            settings["server_tls"] = json!({"mode": self.server_tls});
        }
        merge(&mut settings, extra);
        self.scratch.write("pgsluice.yaml", format!("{settings:#}"))
    }

    fn pgbouncer(&self) -> Result<PathBuf> {
        let Self { port, server_port, verifier, mode, size, server_tls, .. } = self;
        let users = self.scratch.write("users.txt", format!("\"{APP}\" \"{verifier}\"\n"))?;
        let entry = |name| format!("{name} = host=127.0.0.1 port={server_port} dbname={APP}\n");
        let databases: String = self.databases.iter().map(entry).collect();
        let (folder, users) = (self.scratch.path().display(), users.display());
        let mut settings = format!(
            "[databases]\n{databases}\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {port}\n\
             listen_backlog = 4096\n\
             unix_socket_dir = {folder}\n\
             auth_type = scram-sha-256\n\
             auth_file = {users}\n\
             pool_mode = {mode}\n\
             default_pool_size = {size}\n\
             max_client_conn = {MAX_CLIENTS}\n\
             max_prepared_statements = 2000\n\
             log_connections = 0\n\
             log_disconnections = 0\n"
        );
        if let Some([cert, key]) = &self.tls_files {
            let (cert, key) = (cert.display(), key.display());
            settings += &format!(
                "client_tls_sslmode = require\n\
                 client_tls_cert_file = {cert}\n\
                 client_tls_key_file = {key}\n\
                 server_tls_sslmode = {server_tls}\n"
            );
        }
        self.scratch.write("pgbouncer.ini", settings)
    }

    fn doorman(&self) -> Result<PathBuf> {
        let mut settings = json!({
            "general": {
                "host": "127.0.0.1",
                "port": self.port,
                "unix_socket_dir": self.scratch.path(),
                "worker_threads": cores(),
                "max_connections": MAX_CLIENTS,
                "log_client_connections": false,
                "log_client_disconnections": false,
                // Unless that is `disable`, it loads the system's certificates once for each pool.
                "server_tls_mode": self.server_tls,
                "admin_username": "admin",
                "admin_password": hex::encode(rand::random::<[u8; 16]>()),
                "pg_hba": {"content": SCRAM_FOR_ALL},
            },
            "pools": self.each_database(&json!({
                "server_host": "127.0.0.1",
                "server_port": self.server_port,
                "server_database": APP,
                "pool_mode": self.mode,
                "users": [{"username": APP, "password": self.verifier, "pool_size": self.size}],
            })),
        });
        if let Some([cert, key]) = &self.tls_files {
            merge(
                &mut settings["general"],
                &json!({"tls_mode": "require", "tls_certificate": cert, "tls_private_key": key}),
            );
        }
        self.scratch.write("pg_doorman.yaml", format!("{settings:#}"))
    }

    fn each_database(&self, entry: &Value) -> Map<String, Value> {
        self.databases.iter().map(|name| (name.clone(), entry.clone())).collect()
    }
}

/// Key by key, so that a variant can set `pool.min` and keep `pool.size`.
fn merge(settings: &mut Value, extra: &Value) {
    match (settings, extra) {
        (Value::Object(settings), Value::Object(extra)) => {
            extra.iter().for_each(|(key, value)| merge(settings.entry(key).or_insert(Value::Null), value));
        }
        (settings, extra) => *settings = extra.clone(),
    }
}
