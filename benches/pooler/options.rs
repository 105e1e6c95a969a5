//! The command line, and the contenders that it names.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use serde_json::{Value, json};

use crate::contender::{Contender, Kind};

/// Measures pgsluice beside direct PostgreSQL and other poolers. PG_BIN names the folder that holds initdb.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench pooler --")]
pub struct Options {
    /// Workloads to run, or `all`, or `list` to see them [default: the core set]
    #[arg(value_name = "WORKLOAD")]
    pub workloads: Vec<String>,
    /// Runs of each workload by each contender; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// Measured time of each run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub seconds: u32,
    /// The binary to measure, instead of the one that cargo built
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_pgsluice"), hide_default_value = true)]
    pub pgsluice: PathBuf,
    /// Compare with this PgBouncer, 1.21 or later
    #[arg(long, value_name = "PATH")]
    pgbouncer: Option<PathBuf>,
    /// Compare with this pg_doorman
    #[arg(long, value_name = "PATH")]
    doorman: Option<PathBuf>,
    /// Leave direct PostgreSQL out
    #[arg(long)]
    no_direct: bool,
    /// Also run pgsluice with these settings merged in, as in 'single=threads: 1'; may be repeated
    #[arg(long, value_name = "NAME=YAML")]
    variant: Vec<String>,
    /// Write overload.svg and expiry.svg here, when `overload` and `expiry` run
    #[arg(long, value_name = "DIR")]
    pub plots: Option<PathBuf>,
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    pub fn write_plot(&self, name: &str, svg: &str) -> Result<()> {
        if let Some(folder) = &self.plots {
            std::fs::create_dir_all(folder)?;
            std::fs::write(folder.join(name), svg)?;
        }
        Ok(())
    }

    pub fn contenders(&self) -> Result<Vec<Contender>> {
        let mut all = vec![Contender::pooler("pgsluice", Kind::Pgsluice(json!({})), &self.pgsluice)?];
        for variant in &self.variant {
            let (name, yaml) = variant.split_once('=').context("--variant takes NAME=YAML")?;
            let extra: Value = serde_saphyr::from_str(yaml).with_context(|| format!("variant {name}"))?;
            ensure!(extra.is_object(), "variant {name}: expected settings, such as `threads: 1`");
            all.push(Contender::pooler(name, Kind::Pgsluice(extra), &self.pgsluice)?);
        }
        if let Some(path) = &self.pgbouncer {
            all.push(Contender::pooler("PgBouncer", Kind::PgBouncer, path)?);
        }
        if let Some(path) = &self.doorman {
            all.push(Contender::pooler("pg_doorman", Kind::Doorman, path)?);
        }
        if !self.no_direct {
            all.push(Contender { name: "direct".into(), kind: Kind::Direct, binary: None });
        }
        let names: HashSet<_> = all.iter().map(|contender| &contender.name).collect();
        ensure!(names.len() == all.len(), "each variant needs a name of its own");
        Ok(all)
    }
}
