//! The settings: their schema and defaults, and reading them from a file or a URL.

mod cache;
mod choices;
mod classes;
mod database;
pub mod hba;
mod load;
mod places;
mod schema;
mod url;
pub mod userlist;
mod value;

pub use cache::{CacheConfig, WarmStatement};
pub use choices::*;
pub use classes::ClassConfig;
pub use database::Database;
pub use load::{Config, ConfigError, User, read_text};
pub use places::{FileMode, Host, Roots};
pub use schema::*;
pub use value::{Auto, Batching, Listen, Password, Value};
