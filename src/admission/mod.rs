//! The policies that decide what reaches the database, and when.
//!
//! Time and randomness are arguments, so everything here runs on virtual time. `Gate` alone waits, on tokio's clock.

mod backoff;
mod breaker;
mod bucket;
mod gate;
mod refusal;

pub use backoff::{Backoff, RetryBudget};
pub use breaker::{Breaker, BreakerState, Trouble};
pub use bucket::{Bucket, Rate};
pub use gate::Gate;
pub use refusal::Refusal;
