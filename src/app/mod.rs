//! The program: its command line, and the wiring of everything else.

mod check;
mod descriptors;
mod serve;
mod shutdown;
mod warm;

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Context, bail};
use clap::{Args, Parser, Subcommand};

use crate::config::{Config, Listen, LogConfig, LogFormat};
use crate::net::Threads;

/// A PostgreSQL connection pooler with admission control.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    source: Source,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the settings, reach each server, and print what was found
    Check(Source),
}

#[derive(Args)]
struct Source {
    /// A postgres:// URL, or a settings file [env: PGSLUICE_URL]
    #[arg(value_name = "URL|FILE", conflicts_with = "config")]
    target: Option<String>,
    /// A settings file [env: PGSLUICE_CONFIG]
    #[arg(short, long, value_name = "FILE")]
    config: Option<String>,
    /// Listen here instead: an address, or a folder for a Unix socket; may be repeated
    #[arg(long, value_name = "ADDRESS", env = "PGSLUICE_LISTEN", value_delimiter = ',')]
    listen: Vec<Listen>,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "ADDRESS", env = "PGSLUICE_HTTP")]
    http: Option<std::net::SocketAddr>,
}

impl Source {
    fn load(self) -> anyhow::Result<Config> {
        let from_file = |path: &str| Config::from_file(Path::new(path)).with_context(|| path.to_string());
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut config = match (self.target.or(self.config), variable("PGSLUICE_URL"), variable("PGSLUICE_CONFIG")) {
            (Some(url), ..) if url.contains("://") => Config::from_url(&url)?,
            // It may hold a password, so it is not repeated.
            (Some(text), ..) if text.contains(['=', '@']) && !Path::new(&text).exists() => {
                bail!("the argument is neither a file nor a URL such as postgres://user:password@host/database")
            }
            (Some(path), ..) | (None, None, Some(path)) => from_file(&path)?,
            (None, Some(url), None) => Config::from_url(&url).context("PGSLUICE_URL")?,
            (None, Some(_), Some(_)) => bail!("set PGSLUICE_URL or PGSLUICE_CONFIG, not both"),
            (None, None, None) => {
                bail!("give a URL or a settings file, such as `pgsluice postgres://app:secret@localhost/app`")
            }
        };
        if !self.listen.is_empty() {
            config.listen = self.listen;
        }
        config.http.listen = self.http.or(config.http.listen);
        Ok(config)
    }
}

impl Cli {
    pub fn run(self) -> anyhow::Result<()> {
        let runtime = Threads::runtime()?;
        let outcome = match self.command {
            Some(Command::Check(source)) => runtime.block_on(check::run(&source.load()?)),
            None => {
                let config = self.source.load()?;
                start_logging(&config.log);
                runtime.block_on(serve::run(config))
            }
        };
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}

fn start_logging(config: &LogConfig) {
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(config.level).with_target(false);
    match config.format {
        LogFormat::Text => logger.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}
