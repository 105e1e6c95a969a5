//! The program: its command line, and the wiring of everything else.

mod check;
mod descriptors;
mod logging;
mod reload;
mod serve;
mod shutdown;
mod spool;
mod supervisor;
mod warm;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::config::{Config, Flags, Import, Listen, without_credentials};
use crate::net::Threads;

/// A PostgreSQL connection pooler with admission control.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    source: Source,
}

#[derive(Subcommand)]
enum Command {
    /// Validate the settings, reach each server, and print what was found
    Check {
        /// Only validate the settings and the files that they name
        #[arg(long)]
        offline: bool,
        #[command(flatten)]
        source: Source,
    },
    /// Print a pgbouncer.ini as YAML, and what could not be carried over
    Import {
        #[arg(value_name = "PGBOUNCER.INI")]
        file: PathBuf,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
struct Source {
    /// A postgres:// URL, or a settings file [env: PGSLUICE_URL]
    #[arg(value_hint = clap::ValueHint::FilePath, value_name = "URL|FILE", conflicts_with = "config")]
    target: Option<String>,
    /// A settings file: YAML, or a pgbouncer.ini [env: PGSLUICE_CONFIG]
    #[arg(value_hint = clap::ValueHint::FilePath, short, long, value_name = "FILE")]
    config: Option<String>,
    /// Listen here instead: an address, or a folder for a Unix socket; may be repeated
    #[arg(long, value_name = "ADDRESS", env = "PGSLUICE_LISTEN", value_delimiter = ',')]
    listen: Vec<Listen>,
    /// Serve the status page, /metrics, /healthz and /readyz here
    #[arg(long, value_name = "ADDRESS", env = "PGSLUICE_HTTP")]
    http: Option<std::net::SocketAddr>,
    /// Log nothing to standard error; `log.file` is still written
    #[arg(short, long)]
    quiet: bool,
    /// Log at the debug level
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
}

impl Source {
    fn load(self) -> anyhow::Result<Config> {
        let flags = Flags { listen: self.listen, http: self.http, is_quiet: self.quiet, is_verbose: self.verbose > 0 };
        let from_file =
            |path: &str| Config::from_file(Path::new(path), flags.clone()).with_context(|| path.to_string());
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        Ok(match (self.target.or(self.config), variable("PGSLUICE_URL"), variable("PGSLUICE_CONFIG")) {
            (Some(url), ..) if url.contains("://") => Config::from_url(&url, flags)?,
            // It may hold a password, so it is not repeated.
            (Some(text), ..) if text.contains(['=', '@']) && !Path::new(&text).exists() => {
                bail!("the argument is neither a file nor a URL such as postgres://host/database")
            }
            (Some(path), ..) | (None, None, Some(path)) => from_file(&path)?,
            (None, Some(url), None) => Config::from_url(&url, flags).context("PGSLUICE_URL")?,
            (None, Some(_), Some(_)) => bail!("set PGSLUICE_URL or PGSLUICE_CONFIG, not both"),
            (None, None, None) => {
                bail!("give a URL or a settings file, such as `pgsluice postgres://localhost/app`")
            }
        })
    }
}

pub fn main() -> ExitCode {
    let (message, code) = match Cli::try_parse().map(Cli::run) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (format!("pgsluice: {error:#}"), 1),
        Err(usage) if usage.use_stderr() => (usage.to_string(), 2),
        Err(help) => help.exit(),
    };
    eprintln!("{}", without_credentials(message.trim_end()));
    ExitCode::from(code)
}

impl Cli {
    fn run(self) -> anyhow::Result<()> {
        let runtime = Threads::runtime()?;
        let outcome = match self.command {
            Some(Command::Check { offline, source }) => {
                let config = source.load()?;
                config.notes().iter().for_each(|note| println!("{note}"));
                runtime.block_on(check::run(&config, offline))
            }
            Some(Command::Import { file }) => import(&file).with_context(|| file.display().to_string()),
            Some(Command::Completions { shell }) => completions(shell),
            None => {
                let config = self.source.load()?;
                logging::apply(&config.log)?;
                logging::report_notes(&config);
                runtime.block_on(serve::run(config))
            }
        };
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}

/// The YAML is printed even if something is refused, so that it can be finished by hand.
fn import(path: &Path) -> anyhow::Result<()> {
    let import = Import::of(path).map_err(anyhow::Error::msg)?;
    let notes: String =
        import.notes.iter().map(|note| format!("# {}\n", note.to_string().replace(char::is_control, " "))).collect();
    write!(std::io::stdout(), "{notes}{}", import.yaml)?;
    let import = import.complete().map_err(anyhow::Error::msg)?;
    Config::from_yaml(&import.yaml, Path::new("")).map_err(|cause| cause.without_line())?;
    Ok(())
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pgsluice", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
