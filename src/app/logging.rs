//! The log, whose level, format and destinations follow the settings.

use std::io::{IsTerminal, Write, stderr};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;

use anyhow::Context;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, reload};

use super::spool::Spool;
use crate::config::{Config, LogConfig, LogFormat, Verdict};

type Output = Box<dyn Layer<Registry> + Send + Sync>;

/// Starts the log, or changes it. The file is opened anew, for log rotation; if that fails, nothing changes.
pub fn apply(config: &LogConfig) -> anyhow::Result<()> {
    static LOG: OnceLock<reload::Handle<Output, Registry>> = OnceLock::new();
    let file = config.file.as_ref().map(|path| {
        let file = std::fs::File::options().append(true).create(true).mode(0o640).open(path);
        file.with_context(|| format!("cannot open the log file {}", path.display()))
    });
    let file = file.transpose()?.map(|file| output(config.format, file, false)).transpose()?;
    let stderr = config.stderr.then(|| output(config.format, stderr(), stderr().is_terminal())).transpose()?;
    let level = LevelFilter::from_level(config.level).boxed();
    let outputs = [file, stderr].into_iter().flatten().fold(level, |all, output| output.and_then(all).boxed());
    let log = LOG.get_or_init(|| {
        let (layer, handle) = reload::Layer::new(LevelFilter::OFF.boxed());
        tracing_subscriber::registry().with(layer).init();
        handle
    });
    Ok(log.reload(outputs)?)
}

fn output(format: LogFormat, destination: impl Write + Send + 'static, has_colour: bool) -> std::io::Result<Output> {
    let layer = tracing_subscriber::fmt::layer().with_writer(Spool::start(destination)?).with_target(false);
    Ok(match format {
        LogFormat::Text => layer.with_ansi(has_colour).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    })
}

/// Says which settings of a `pgbouncer.ini` are not in force as they were written.
pub fn report_notes(config: &Config) {
    for note in config.notes() {
        match note.verdict {
            Verdict::Unnecessary => tracing::info!("{note}"),
            _ => tracing::warn!("{note}"),
        }
    }
}
