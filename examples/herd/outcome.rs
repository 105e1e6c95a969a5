//! What became of a burst's requests.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use tokio_postgres::error::{DbError, SqlState};

#[derive(Default)]
pub struct Outcome {
    /// Of the requests that succeeded, in ascending order.
    latencies: Vec<Duration>,
    pub too_many_clients: usize,
    /// Counted by cause.
    pub other_failures: BTreeMap<String, usize>,
}

impl Outcome {
    pub fn succeeded(&self) -> usize {
        self.latencies.len()
    }

    pub fn latency(&self, percentile: usize) -> String {
        let rank = (self.latencies.len() * percentile).div_ceil(100);
        self.latencies.get(rank.saturating_sub(1)).map_or("-".into(), |time| format!("{} ms", time.as_millis()))
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.latencies.extend(other.latencies);
        self.latencies.sort();
        self.too_many_clients += other.too_many_clients;
        for (cause, count) in other.other_failures {
            *self.other_failures.entry(cause).or_default() += count;
        }
        self
    }
}

impl FromIterator<anyhow::Result<Duration>> for Outcome {
    fn from_iter<I: IntoIterator<Item = anyhow::Result<Duration>>>(results: I) -> Self {
        let mut outcome = Self::default();
        for result in results {
            match result {
                Ok(latency) => outcome.latencies.push(latency),
                Err(error) if is_too_many_clients(&error) => outcome.too_many_clients += 1,
                Err(error) => *outcome.other_failures.entry(cause_of(&error)).or_default() += 1,
            }
        }
        outcome.latencies.sort();
        outcome
    }
}

fn from_server(error: &anyhow::Error) -> Option<&DbError> {
    error.root_cause().downcast_ref()
}

fn is_too_many_clients(error: &anyhow::Error) -> bool {
    from_server(error).is_some_and(|error| *error.code() == SqlState::TOO_MANY_CONNECTIONS)
}

fn cause_of(error: &anyhow::Error) -> String {
    from_server(error).map_or_else(|| error.root_cause().to_string(), |error| error.message().into())
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} succeeded, p50 {}, p99 {}", self.succeeded(), self.latency(50), self.latency(99))?;
        if self.too_many_clients > 0 {
            write!(f, "; {} refused: too many clients", self.too_many_clients)?;
        }
        self.other_failures.iter().try_for_each(|(cause, count)| write!(f, "; {count} failed: {cause}"))
    }
}
