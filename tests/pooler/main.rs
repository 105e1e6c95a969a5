//! The real program against a real PostgreSQL, with a module for each topic.
//!
//! The server's programs come from `PG_BIN`, else the newest `/usr/lib/postgresql/*/bin`, else `PATH`.

#![allow(clippy::unwrap_used)]

mod admission;
mod authentication;
mod batching;
mod caching;
mod connections;
mod console;
mod corners;
mod crowd;
mod departures;
mod deployment;
mod differential;
mod failover;
mod fleet;
mod handover;
mod herd;
mod import;
mod limits;
mod listen;
mod merging;
mod pins;
mod prepared;
mod protocol;
mod reload;
mod sequences;
mod settings;
mod soak;
mod status;
pub mod support;
mod threads;
mod tls;
mod verdicts;
