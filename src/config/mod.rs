//! The settings: their schema and defaults, and reading them from a file or a URL.

mod cache;
mod classes;
mod load;
mod schema;
mod url;
mod value;

pub use cache::{CacheConfig, WarmStatement};
pub use classes::ClassConfig;
pub use load::{Config, Database};
pub use schema::*;
pub use value::{Batching, Listen, LogFormat, Mode, Password};
