//! The operator's limits on time. A client has a timer only where one is set.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::config::PoolConfig;
use crate::pool::Pool;
use crate::protocol::{PgError, code};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    IdleInTransaction,
    /// The number changes with each request.
    Running(u32),
}

pub struct Watchdog {
    timer: Pin<Box<Sleep>>,
    /// The activity, and since when.
    current: Option<(Activity, Instant)>,
    transaction_began: Option<Instant>,
    /// What to tell the client, once the running statement has been cancelled for its time.
    pub timed_out: Option<PgError>,
}

impl Watchdog {
    pub fn new(config: &PoolConfig) -> Option<Box<Self>> {
        let limits = [
            config.statement_timeout,
            config.transaction_timeout,
            config.idle_in_transaction_timeout,
            config.client_idle_timeout,
        ];
        let timer = limits.iter().any(Option::is_some).then(|| Box::pin(sleep_until(Instant::now())))?;
        Some(Box::new(Self { timer, current: None, transaction_began: None, timed_out: None }))
    }

    /// For new settings. What it has timed so far counts against them.
    pub fn renew(old: Option<Box<Self>>, config: &PoolConfig) -> Option<Box<Self>> {
        Self::new(config).map(|new| old.unwrap_or(new))
    }

    pub fn note_request(&mut self) {
        self.current = None;
    }

    /// A quick client's next transaction can begin before it is ever seen idle.
    pub fn note_transaction_end(&mut self) {
        self.transaction_began = None;
    }

    /// The error for a limit that has been passed: fatal, except for a statement's.
    pub fn poll(&mut self, cx: &mut Context, activity: Activity, pool: &Pool) -> Option<PgError> {
        let (now, config) = (Instant::now(), &pool.config.pool);
        if self.current.is_none_or(|(before, _)| before != activity) {
            (self.current, self.timed_out) = (Some((activity, now)), None);
        }
        self.transaction_began = (activity != Activity::Idle).then(|| self.transaction_began.unwrap_or(now));
        let (limit, code, rule): (Option<Duration>, _, _) = match activity {
            Activity::Idle => (config.client_idle_timeout, "57P05", "pool.client_idle_timeout"),
            Activity::IdleInTransaction => {
                (config.idle_in_transaction_timeout, "25P03", "pool.idle_in_transaction_timeout")
            }
            Activity::Running(_) => (
                config.statement_timeout.filter(|_| self.timed_out.is_none()),
                code::CANCELLED,
                "pool.statement_timeout",
            ),
        };
        let own = self.current.zip(limit).map(|((_, since), limit)| (since + limit, code, rule));
        let whole = self
            .transaction_began
            .zip(config.transaction_timeout)
            .map(|(since, limit)| (since + limit, "25P04", "pool.transaction_timeout"));
        let (deadline, code, rule) = own.into_iter().chain(whole).min()?;
        if self.timer.deadline() != deadline {
            self.timer.as_mut().reset(deadline);
        }
        if self.timer.as_mut().poll(cx).is_pending() {
            return None;
        }
        if code == code::CANCELLED {
            return Some(self.timed_out.insert(pool.statement_timed_out()).clone());
        }
        pool.stats.timed_out(rule);
        Some(PgError::fatal(code, format_args!("terminating connection due to {rule}")))
    }
}
