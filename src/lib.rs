//! A PostgreSQL connection pooler with admission control. `docs/architecture.md` follows a request through it.
//!
//! The modules stand in layers, in this order: each imports only from those before it.
//! `protocol`, `sql`, `session`, `admission`, `config`, `net`, `backend`, `server`, `catalog`, `auth`, `notify`,
//! `pool`, `cache`, `client`, `admin`, `app`.

mod admin;
mod admission;
pub mod app;
mod auth;
mod backend;
mod cache;
mod catalog;
mod client;
mod config;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod net;
mod notify;
mod pool;
pub mod protocol;
mod server;
mod session;
mod sql;
