//! Why work was turned away, as a client and an operator are told it.

use super::Trouble;
use crate::protocol::{PgError, code};

/// Each names the setting whose queue it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    WaitedTooLong(&'static str),
    QueueFull(&'static str),
    BreakerOpen(Trouble),
}

impl Refusal {
    /// The metric labels: what happened, and under which rule.
    pub fn labels(self) -> [(&'static str, &'static str); 2] {
        let (reason, rule) = match self {
            Self::WaitedTooLong(rule) => ("waited_too_long", rule),
            Self::QueueFull(rule) => ("queue_full", rule),
            Self::BreakerOpen(_) => ("breaker_open", "breaker"),
        };
        [("reason", reason), ("rule", rule)]
    }
}

impl From<Refusal> for PgError {
    fn from(refusal: Refusal) -> Self {
        let (message, hint) = match refusal {
            Refusal::WaitedTooLong(rule) => {
                (format!("waited too long in the queue for {rule}"), "Retry after a random pause of a few seconds.")
            }
            Refusal::QueueFull(rule) => {
                (format!("the queue for {rule} is full"), "Retry after a random pause of a few seconds.")
            }
            Refusal::BreakerOpen(trouble) => {
                let state = match trouble {
                    Trouble::Down => "is down",
                    Trouble::Silent => "is not answering",
                    Trouble::Slow => "has slowed",
                };
                let hint = "Keep this connection, and retry after a random pause of a second or more.";
                (format!("the breaker is open because the database {state}"), hint)
            }
        };
        PgError::error(code::REFUSED, message).with_hint(hint)
    }
}
