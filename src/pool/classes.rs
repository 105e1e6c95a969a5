//! The operator's classes: which one a request belongs to, and the class's own bucket and cap.
//!
//! A class's rate and concurrency are for the whole process. Its weight counts within each pool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Counter, counter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::admission::{Bucket, Gate, OnOverload, Refusal, WaitingRoom};
use crate::config::ClassConfig;
use crate::protocol::{PgError, code};
use crate::sql::Sql;

/// The deadline of a class that waits, unless it gives its own.
const LONG_WAIT: Duration = Duration::from_secs(3600);
const RATE: &str = "the class's rate";
const CONCURRENCY: &str = "the class's max_concurrency";

pub struct Class {
    /// From 1; unclassified requests are 0.
    pub number: usize,
    pub config: ClassConfig,
    gate: Option<Arc<Gate>>,
    permits: Option<(Arc<Semaphore>, WaitingRoom)>,
    matched: Counter,
    log: Bucket,
}

impl Class {
    /// It keeps the tokens and permits of the `old` class of its name, where their limits are the same.
    pub fn new(number: usize, config: &ClassConfig, max_waiting: usize, old: Option<&Self>) -> Self {
        let old_gate = old.and_then(|old| old.gate.as_ref());
        let old_permits = old.filter(|old| old.config.max_concurrency == config.max_concurrency);
        let old_permits = old_permits.and_then(|old| Some(old.permits.as_ref()?.0.clone()));
        Self {
            number,
            gate: config.bucket.bucket().map(|rate| Gate::renew(old_gate, RATE, &config.name, rate, max_waiting)),
            permits: config.max_concurrency.map(|most| {
                let permits = || Arc::new(Semaphore::new(most.get().min(Semaphore::MAX_PERMITS)));
                (old_permits.unwrap_or_else(permits), WaitingRoom::new(CONCURRENCY, &config.name, max_waiting))
            }),
            matched: counter!("pgsluice_class_requests_total", "class" => config.name.clone()),
            log: Bucket::for_log(),
            config: config.clone(),
        }
    }

    /// Whether requests in a pool can be of this class. A hint cannot cross to another user's or database's class.
    pub fn is_open_to(&self, database: &str, user: &str) -> bool {
        self.config.matcher.iter().all(|matcher| {
            matcher.database.as_ref().is_none_or(|name| name == database)
                && matcher.user.as_ref().is_none_or(|name| name == user)
        })
    }

    fn matches(&self, application: &[u8], sql: Option<&Sql>) -> bool {
        let is_application = |name: &String| match name.strip_suffix('*') {
            Some(prefix) => application.starts_with(prefix.as_bytes()),
            None => application == name.as_bytes(),
        };
        self.config.matcher.as_ref().is_some_and(|matcher| {
            matcher.application_name.as_ref().is_none_or(is_application)
                && matcher.statement.as_ref().is_none_or(|pattern| sql.is_some_and(|sql| pattern.matches(&sql.shape)))
        })
    }

    pub fn max_wait(&self) -> Option<Duration> {
        self.config.max_wait.or((self.config.on_overload == OnOverload::Wait).then_some(LONG_WAIT))
    }

    /// Waits for the class's own token and permit.
    pub async fn enter(&self, instances: usize, deadline: Instant) -> Result<Option<OwnedSemaphorePermit>, Refusal> {
        self.gate.iter().for_each(|gate| gate.share_among(instances));
        let is_impatient = self.config.on_overload == OnOverload::Refuse;
        match &self.gate {
            Some(gate) if is_impatient && !gate.try_pass() => return Err(Refusal::NoRoom(RATE)),
            Some(gate) if !is_impatient => gate.pass(deadline).await?,
            _ => {}
        }
        let Some((permits, room)) = &self.permits else { return Ok(None) };
        match permits.clone().try_acquire_owned() {
            Ok(permit) => Ok(Some(permit)),
            Err(_) if is_impatient => Err(Refusal::NoRoom(CONCURRENCY)),
            Err(_) => room.wait(permits.clone().acquire_owned(), deadline).await.map(Result::ok),
        }
    }

    /// For a class that only reports: counts what it would have held back.
    fn observe(&self) -> Option<OwnedSemaphorePermit> {
        let permit = self.permits.as_ref().map(|(permits, _)| permits.clone().try_acquire_owned());
        let over_rate = self.gate.as_ref().is_some_and(|gate| !gate.try_pass()).then_some(RATE);
        if let Some(rule) = over_rate.or(matches!(permit, Some(Err(_))).then_some(CONCURRENCY)) {
            counter!("pgsluice_class_would_hold_total", "class" => self.config.name.clone(), "rule" => rule)
                .increment(1);
            if self.log.take(Instant::now()).is_ok() {
                tracing::info!(class = self.config.name, rule, "a class that only reports would have held a request");
            }
        }
        permit?.ok()
    }

    /// Names the class in a refusal, and gives it the class's SQLSTATE.
    pub fn explain(&self, error: PgError) -> PgError {
        if !error.is(code::REFUSED) {
            return error;
        }
        counter!("pgsluice_class_refused_total", "class" => self.config.name.clone()).increment(1);
        if self.log.take(Instant::now()).is_ok() {
            tracing::warn!(class = self.config.name, cause = %error.message(), "refused a request of a class");
        }
        let message = format!("{} (class {})", error.message(), self.config.name);
        error.with(b'M', message).with(b'C', self.config.sqlstate.as_deref().unwrap_or(code::REFUSED))
    }
}

/// The class that a hint names, or else the first that matches. Classes that only report leave their permits in `held`.
pub fn classify<'a>(
    classes: &'a [Arc<Class>],
    application: &[u8],
    sql: Option<&Sql>,
    held: &mut Vec<OwnedSemaphorePermit>,
) -> Option<&'a Class> {
    let hinted = sql.and_then(|sql| sql.hints.as_ref()?.class.as_deref());
    let is_named = |class: &&Arc<Class>| hinted.is_some_and(|name| class.config.name.eq_ignore_ascii_case(name));
    let matching = classes.iter().filter(|class| !is_named(class) && class.matches(application, sql));
    for class in classes.iter().filter(is_named).chain(matching) {
        class.matched.increment(1);
        if !class.config.report_only {
            return Some(class);
        }
        held.extend(class.observe());
    }
    None
}
