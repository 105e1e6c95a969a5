//! Why work was turned away, as a client and an operator are told it.

use super::Trouble;
use crate::protocol::{PgError, code};

/// Each names the setting whose queue it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    WaitedTooLong(&'static str),
    QueueFull(&'static str),
    /// Its class says `on_overload: refuse`.
    NoRoom(&'static str),
    /// It could not have been answered before its client gave up.
    Shed,
    BreakerOpen(Trouble),
}

impl Refusal {
    /// The metric labels: what happened, and under which rule.
    pub fn labels(self) -> [(&'static str, &'static str); 2] {
        let (reason, rule) = match self {
            Self::WaitedTooLong(rule) => ("waited_too_long", rule),
            Self::QueueFull(rule) => ("queue_full", rule),
            Self::NoRoom(rule) => ("no_room", rule),
            Self::Shed => ("shed", "overload"),
            Self::BreakerOpen(Trouble::NoHost | Trouble::TwoPrimaries) => ("no_host", "failover_wait"),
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
            Refusal::NoRoom(rule) => {
                (format!("there is no room under {rule}"), "Retry after a random pause of a few seconds.")
            }
            Refusal::Shed => (
                "the database is overloaded, and clients like this one give up before it could be answered".into(),
                "Retry after a random pause of a few seconds, or give such work a class with on_overload: wait.",
            ),
            Refusal::BreakerOpen(trouble) => {
                let message = match trouble {
                    Trouble::Down => "the breaker is open because the database is down",
                    Trouble::Silent => "the breaker is open because the database is not answering",
                    Trouble::Slow => "the breaker is open because the database has slowed",
                    Trouble::Forced => "the breaker is open because an operator has opened it",
                    Trouble::NoHost => "no host has suited the database's target for longer than failover_wait",
                    Trouble::TwoPrimaries => "several hosts claim to be the primary, so none is used",
                };
                (
                    message.into(),
                    "Retry after a random pause of a second or more. An open connection need not be closed.",
                )
            }
        };
        PgError::error(code::REFUSED, message).with_hint(hint)
    }
}
