//! `pgsluice check`: reads every file, logs in to each host of each database, and says what it found.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::auth::{Access, Authenticator};
use crate::backend::{Backend, Failure, Login};
use crate::client::Entrance;
use crate::config::{Config, Database, Listen, Password};
use crate::net::tls::Summary;
use crate::net::{Address, Wire, group_id};

/// For each database: a userlist may have thousands.
const MAX_USERS: usize = 20;
const QUESTION: &str = "SELECT current_setting('server_version'), current_setting('max_connections'), \
    CASE WHEN pg_is_in_recovery() THEN 'standby' ELSE 'primary' END";

pub async fn run(config: &Config, is_offline: bool) -> anyhow::Result<()> {
    let entrance = Entrance::new(config)?;
    let authenticator = Authenticator::new(Access::read(config).map_err(anyhow::Error::msg)?);
    let sockets = config.listen.iter().filter_map(|address| match address {
        Listen::Unix(folder) => Some(&**folder),
        Listen::Tcp(_) => None,
    });
    for folder in config.pid_file.iter().filter_map(|file| file.parent()).chain(sockets) {
        if !folder.is_dir() {
            println!("WARNING: the folder {} must exist before the pooler starts.", folder.display());
        }
    }
    config.unix_socket.group.as_deref().map(group_id).transpose()?;
    match config.log.file.as_deref().map(try_log_file) {
        // That check stands before a reload, and runs as the pooler's own user.
        Some(Err(cause)) if is_offline => return Err(cause),
        Some(Err(cause)) => println!("WARNING: {cause:#}."),
        _ => {}
    }
    println!("The settings are valid.");
    if is_offline {
        return Ok(());
    }
    let certificates = entrance.tls.as_ref().map(|tls| tls.certificates()).transpose()?.unwrap_or_default();
    if certificates.is_empty() {
        println!("TLS for clients is off.");
    }
    for (path, summary) in &certificates {
        println!("TLS for clients with {}: {summary}", path.display());
    }
    let mut failures = 0;
    for (name, entry) in &config.databases {
        let entry = &Database { pool: config.usual_pool(entry), ..entry.clone() };
        let logins = logins(config, &authenticator, name, entry);
        let service = service_login(config, &authenticator, name, entry);
        let mut is_usable = true;
        for address in Address::all_of(entry) {
            println!("database {name} at {address}, up to {} backends for each user:", entry.pool.size);
            is_usable &= try_host(&address, entry, &logins).await;
            if let Some(service) = &service {
                is_usable &= report(&format!("{} (auth.user)", service.user), visit(&address, entry, service).await);
            }
        }
        failures += usize::from(!is_usable);
    }
    ensure!(failures == 0, "{failures} of {} databases have a host that cannot be used", config.databases.len());
    ensure!(!certificates.iter().any(|(_, summary)| summary.has_expired()), "a certificate has expired");
    Ok(())
}

/// It creates nothing, since the file would then belong to whoever runs the check.
fn try_log_file(path: &Path) -> anyhow::Result<()> {
    let target = path.parent().filter(|_| !path.exists()).unwrap_or(path);
    let access = rustix::fs::access(target, rustix::fs::Access::WRITE_OK);
    access.with_context(|| format!("this user cannot write the log file {}", path.display()))
}

/// The first few of those whose credentials are known without a client.
fn logins(config: &Config, authenticator: &Authenticator, name: &str, entry: &Database) -> Vec<Login> {
    let login = |user: String| {
        Some(Login { secret: authenticator.secret(config, name, &user)?, database: dbname(name, entry), user })
    };
    authenticator.server_users(config, name).into_iter().filter_map(login).take(MAX_USERS).collect()
}

/// The login of `auth.user`, without which nobody who is looked up gets in.
fn service_login(config: &Config, authenticator: &Authenticator, name: &str, entry: &Database) -> Option<Arc<Login>> {
    let database = entry.auth.dbname.clone().unwrap_or_else(|| dbname(name, entry));
    authenticator.service_login(config, name, Some(&database), entry.auth.user.as_ref()?)
}

fn dbname(name: &str, entry: &Database) -> String {
    entry.dbname.as_deref().unwrap_or(if name == "*" { "postgres" } else { name }).into()
}

/// Users are listed for all databases, so it is enough that one of them gets in.
async fn try_host(address: &Address, entry: &Database, logins: &[Login]) -> bool {
    if logins.is_empty() {
        return report("with no password to try", reach(address).await);
    }
    let mut is_usable = false;
    for login in logins {
        is_usable |= report(&login.user, visit(address, entry, login).await);
    }
    is_usable
}

fn report(who: &str, outcome: Result<String, Failure>) -> bool {
    match &outcome {
        Ok(found) => println!("  {who}: {found}"),
        Err(failure) => println!("  {who}: FAILED: {failure}"),
    }
    outcome.is_ok()
}

async fn reach(address: &Address) -> Result<String, Failure> {
    Ok(format!("the server is reachable; {}", encryption(&address.connect().await?.0)))
}

async fn visit(address: &Address, entry: &Database, login: &Login) -> Result<String, Failure> {
    if let Some(Password::Scram(_)) = login.secret.password {
        return Ok(reach(address).await? + "; a SCRAM verifier can only be tried when a client logs in");
    }
    let mut backend = Backend::connect(address, login, &[]).await?;
    let outcome = tokio::time::timeout(Duration::from_secs(10), backend.run(QUESTION)).await??.succeeded()?;
    let encryption = encryption(&backend.wire);
    backend.close(true).await;
    let [version, max_connections, role] = &outcome.rows.concat()[..] else { return Ok("logged in".into()) };
    let is_over = max_connections.parse().is_ok_and(|most: usize| entry.pool.size.get() + 2 > most);
    let warning = if is_over { ", which pool.size and two service connections would exceed" } else { "" };
    Ok(format!(
        "logged in to PostgreSQL {version}, a {role} with max_connections {max_connections}{warning}; {encryption}"
    ))
}

fn encryption(wire: &Wire) -> String {
    let Some((tls, cipher)) = wire.tls().and_then(|tls| Some((tls, tls.cipher()?))) else { return "no TLS".into() };
    match tls.certificate().and_then(|der| Summary::of(der)) {
        Some(certificate) => format!("{cipher}, certificate {certificate}"),
        None => cipher.to_string(),
    }
}
