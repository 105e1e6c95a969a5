//! PostgreSQL's wire protocol as plain bytes: no sockets and no clock.

pub mod backend;
mod description;
mod error;
pub mod frame;
pub mod frontend;
mod ledger;
pub mod proxy;
mod reported;
mod request;
pub mod scram;
pub mod startup;

pub use description::Description;
pub use error::{PgError, code};
pub use ledger::{Ask, Ledger};
pub use reported::Reported;
pub use request::{Extended, Request};
