//! The policies that decide what reaches the database, and when.
//!
//! Time and randomness are arguments, so everything here runs on virtual time. `Gate` alone waits, on tokio's clock.

mod backoff;
mod breaker;
mod bucket;
mod climber;
mod concurrency;
mod fair_queue;
mod gate;
mod loads;
mod patience;
mod refusal;
mod scheduler;
#[cfg(test)]
mod simulator;
mod votes;
mod waiting_room;

pub use backoff::{Backoff, RetryBudget};
pub use breaker::{Breaker, BreakerState, RAMP, Trouble};
pub use bucket::{Bucket, Rate};
pub use climber::{Climber, Margins};
pub use gate::Gate;
pub use refusal::Refusal;
pub use scheduler::{Demand, Ending, OnOverload, RULE as POOL_RULE, Scheduler, Ticket, Waiter};
pub use votes::{Tally, Votes};
pub use waiting_room::{LONG_HOLD, WaitingRoom};
