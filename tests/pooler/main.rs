//! The real program against a real PostgreSQL, with a module for each topic.
//!
//! The server's programs come from `PG_BIN`, else the newest `/usr/lib/postgresql/*/bin`, else `PATH`.

#![allow(clippy::unwrap_used)]

mod admission;
mod batching;
mod caching;
mod connections;
mod crowd;
mod departures;
mod differential;
mod herd;
mod listen;
mod merging;
mod pins;
mod prepared;
mod protocol;
mod sequences;
mod settings;
pub mod support;
mod threads;
mod verdicts;
