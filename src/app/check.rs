//! `pgsluice check`: logs in to each database as each of its users, and says what it found.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;

use crate::backend::{Backend, Failure, Login, Secret};
use crate::config::{Config, Database, Password};
use crate::net::Address;

const QUESTION: &str = "SELECT current_setting('server_version'), current_setting('max_connections'), \
    CASE WHEN pg_is_in_recovery() THEN 'standby' ELSE 'primary' END";

pub async fn run(config: &Config) -> anyhow::Result<()> {
    println!("The settings are valid.");
    let mut failures = 0;
    for (name, entry) in &config.databases {
        let address = Address::new(&entry.host, entry.port);
        println!("database {name} at {address}, up to {} backends for each user:", entry.pool.size);
        // Users are listed for all databases, so it is enough that one of them gets in.
        let (mut tried, mut reached) = (0, 0);
        for user in config.users_of(entry) {
            let Some(password) = config.password(Some(entry), user) else { continue };
            tried += 1;
            match visit(&address, name, entry, user, password).await {
                Ok(found) => {
                    reached += 1;
                    println!("  {user}: {found}");
                }
                Err(failure) => println!("  {user}: FAILED: {failure}"),
            }
        }
        if tried == 0 {
            println!("  FAILED: nobody can log in: add `users`, or a user and password in its `url`");
        }
        failures += usize::from(reached == 0);
    }
    ensure!(failures == 0, "{failures} of {} databases cannot be used", config.databases.len());
    Ok(())
}

async fn visit(
    address: &Address,
    name: &str,
    entry: &Database,
    user: &str,
    password: &Password,
) -> Result<String, Failure> {
    if let Password::Scram(_) = password {
        address.connect().await?;
        return Ok("the server is reachable; a SCRAM verifier can only be tried when a client logs in".into());
    }
    let database = entry.dbname.as_deref().unwrap_or(if name == "*" { "postgres" } else { name });
    let login = Login { user: user.into(), database: database.into(), secret: Arc::new(Secret::new(password.clone())) };
    let mut backend = Backend::connect(address, &login, &[]).await?;
    let outcome = tokio::time::timeout(Duration::from_secs(10), backend.run(QUESTION)).await??.succeeded()?;
    backend.close(true).await;
    let [version, max_connections, role] = &outcome.rows.concat()[..] else { return Ok("logged in".into()) };
    let is_over = max_connections.parse().is_ok_and(|most: usize| entry.pool.size.get() + 2 > most);
    let warning = if is_over { ", which pool.size and two service connections would exceed" } else { "" };
    Ok(format!("logged in to PostgreSQL {version}, a {role} with max_connections {max_connections}{warning}"))
}
