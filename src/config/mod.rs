//! The settings: their schema and defaults, and reading them from YAML, a `pgbouncer.ini` or a URL.

mod cache;
mod choices;
mod classes;
mod database;
mod environment;
mod error;
mod files;
pub mod hba;
mod ini;
mod load;
mod places;
#[cfg(test)]
mod reference;
mod schema;
mod security;
mod setting;
mod source;
mod url;
mod user;
pub mod userlist;
mod value;

pub use cache::{CacheConfig, WarmStatement};
pub use choices::*;
pub use classes::ClassConfig;
pub use database::Database;
pub use error::without_credentials;
pub use files::{Stamp, read_text};
pub use ini::{Import, Verdict};
pub use places::{Host, Listen, Roots};
pub use schema::*;
pub use security::*;
pub use source::{Flags, Listed};
pub use value::{Batching, Password, Value};
