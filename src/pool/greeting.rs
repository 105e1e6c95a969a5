//! What a client is told at login, without leasing a backend.
//!
//! The pool's login is tried afresh on the server about twice a minute while clients keep arriving, so that a revoked
//! one stops working, and changed defaults show. While the server cannot be reached, the last answer stands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{timeout, timeout_at};

use super::Pool;
use crate::admission::Refusal;
use crate::backend::Failure;
use crate::protocol::{PgError, Reported, code};
use crate::server::Identity;
use crate::session::{Greeting, Settings};
use crate::sql::Shape;

const REFRESH_AGE: Duration = Duration::from_secs(25);
const MAX_AGE: Duration = Duration::from_secs(50);
/// A login that has an older answer to fall back on waits this long for a new one.
const PATIENCE: Duration = Duration::from_secs(2);
const FULL_FOR: Duration = Duration::from_secs(5);
const READ_COMMITTED: &str = "read committed";
const DEFAULTS: &str = "SHOW default_transaction_isolation; SHOW max_connections; SHOW superuser_reserved_connections; \
    SELECT pg_catalog.current_setting('reserved_connections', true)";
const MAX_GREETINGS: u64 = 256;

pub(super) struct Greetings {
    /// What the server reports with no startup settings, and when it accepted the login, unless that is in doubt.
    base: Mutex<Option<(Reported, Option<Instant>)>>,
    by_settings: Cache<Settings, Arc<Greeting>>,
    /// The user's default isolation level is READ COMMITTED.
    reads_committed: AtomicBool,
    /// Its holder asks the server; the rest use the answer.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// When there was last no room for a connection to ask on.
    full_at: Mutex<Option<Instant>>,
}

impl Default for Greetings {
    fn default() -> Self {
        let by_settings = Cache::with_weighter(8, MAX_GREETINGS, quick_cache::UnitWeighter);
        Self {
            base: Mutex::default(),
            by_settings,
            reads_committed: AtomicBool::default(),
            turn: Arc::default(),
            full_at: Mutex::default(),
        }
    }
}

impl Greetings {
    /// The next login must be put to the server.
    pub fn doubt(&self) {
        self.base.lock().iter_mut().for_each(|base| base.1 = None);
    }

    fn doubt_before(&self, change: Instant) {
        self.base.lock().iter_mut().for_each(|base| _ = base.1.take_if(|at| *at < change));
    }

    /// The server has refused the login, so no earlier answer may stand in during an outage.
    pub fn revoke(&self) {
        self.base.lock().take();
        self.by_settings.clear();
    }

    /// Whether the server's last word on the login was yes.
    pub fn is_accepted(&self) -> bool {
        self.base.lock().is_some()
    }

    /// Finding that out can take seconds, so logins do not each do it in turn.
    fn was_just_full(&self) -> bool {
        self.full_at.lock().is_some_and(|at| at.elapsed() < FULL_FOR)
    }

    fn is_younger_than(&self, age: Duration) -> bool {
        self.base.lock().as_ref().and_then(|base| base.1).is_some_and(|at| at.elapsed() < age)
    }

    /// Applications often name each connection, and any plain name is valid, so the name takes no asking.
    fn known(&self, settings: &Settings) -> Option<Arc<Greeting>> {
        self.by_settings.get(settings).or_else(|| {
            let mut reported = self.by_settings.get(&settings.anonymous())?.reported.clone();
            reported.replace("application_name", settings.application_name());
            let greeting = Arc::new(Greeting { settings: settings.clone(), reported });
            self.by_settings.insert(settings.clone(), greeting.clone());
            Some(greeting)
        })
    }

    /// The best that can be said without the server. Settings that it would reject fail at the first statement.
    fn last_known(&self, settings: &Settings) -> Option<Arc<Greeting>> {
        self.known(settings).or_else(|| {
            let mut reported = self.base.lock().as_ref()?.0.clone();
            // A DateStyle may be partial, and drivers check the report.
            settings
                .values()
                .filter(|pair| pair.0 != "datestyle")
                .for_each(|(name, value)| reported.replace(name, value));
            Some(Arc::new(Greeting { settings: settings.clone(), reported }))
        })
    }
}

impl super::Backends {
    pub(super) fn reads_committed_by_default(&self, settings: &Settings) -> bool {
        match settings.get("default_transaction_isolation") {
            Some(level) => level.eq_ignore_ascii_case(READ_COMMITTED.as_bytes()),
            None => self.greetings.reads_committed.load(Relaxed),
        }
    }
}

impl Pool {
    /// Whether this BEGIN, under these settings, starts a READ COMMITTED transaction.
    pub fn reads_committed(&self, begin: &Shape, settings: &Settings) -> bool {
        let says = |words: &str| memchr::memmem::find(&begin.text, words.as_bytes()).is_some();
        !says("repeatable") && (says(READ_COMMITTED) || self.reads_committed_by_default(settings))
    }

    pub async fn greet(self: &Arc<Self>, settings: &Settings) -> Result<Arc<Greeting>, PgError> {
        let (greetings, server) = (&self.greetings, &self.site.server);
        greetings.doubt_before(server.changed_at());
        // A paused database is left alone.
        if let Some(greeting) = self.is_held().then(|| greetings.last_known(settings)).flatten() {
            return Ok(greeting);
        }
        if let Some(greeting) = greetings.known(settings).filter(|_| greetings.is_younger_than(MAX_AGE)) {
            if !greetings.is_younger_than(REFRESH_AGE)
                && let Ok(turn) = greetings.turn.clone().try_lock_owned()
            {
                let (pool, settings) = (self.clone(), settings.clone());
                tokio::spawn(async move { (pool.ask_server(&settings, 0).await.is_ok(), turn) });
            }
            return Ok(greeting);
        }
        let deadline = server.login_deadline(self.deadline(Instant::now()));
        let mut failures = 0;
        loop {
            let fallback = greetings.last_known(settings);
            match (server.share(Instant::now()), &fallback) {
                (_, Some(greeting)) if !server.is_answering() => return Ok(greeting.clone()),
                (Err(trouble), None) if !server.is_answering() => {
                    return Err(self.refuse(Refusal::BreakerOpen(trouble)).into_fatal());
                }
                _ => {}
            }
            // In a task of its own, so that a client that leaves does not break off what others wait for.
            let (pool, wanted) = (self.clone(), settings.clone());
            let mut asking = tokio::spawn(async move {
                let _turn = pool.greetings.turn.lock().await;
                if let Some(greeting) = pool.greetings.last_known(&wanted).filter(|_| pool.greetings.was_just_full()) {
                    return Ok(Some(greeting));
                }
                pool.ask_server(&wanted, failures).await
            });
            let answer = loop {
                match timeout_at(deadline.into(), timeout(PATIENCE, &mut asking)).await {
                    Ok(Ok(answer)) => break answer.ok(),
                    Ok(Err(_)) if server.is_answering() => {}
                    _ => break None,
                }
            };
            asking.abort();
            match (answer, fallback) {
                (Some(Ok(Some(greeting))), _) => return Ok(greeting),
                (Some(Err(failure)), _) if failure.refusal().is_some() => return Err(failure.into_fatal()),
                // The server is full, which says nothing against the login.
                (Some(Err(_)), Some(greeting)) => return Ok(greeting),
                _ if Instant::now() >= deadline => {
                    return Err(self.refuse(Refusal::WaitedTooLong("a first connection to the server")).into_fatal());
                }
                _ => failures += 1,
            }
        }
    }

    /// A limit of 0 revokes a login, with the same error as a full server. Only a backend that is open can tell which.
    async fn is_shut_out(self: &Arc<Self>) -> bool {
        const QUESTION: &str = "SELECT rolconnlimit OPERATOR(pg_catalog.=) 0, datconnlimit OPERATOR(pg_catalog.=) 0 \
            FROM pg_catalog.pg_roles, pg_catalog.pg_database \
            WHERE rolname OPERATOR(pg_catalog.=) $1 AND datname OPERATOR(pg_catalog.=) pg_catalog.current_database()";
        let ask = async {
            let settings = Settings::default();
            let lease = self.claim(None, &settings, Instant::now()).lease(&settings).await.ok()?;
            let mut lease = lease.begin().await.ok()?;
            let outcome = lease.backend.run_bound(QUESTION, &self.login.user).await.ok()?;
            lease.release();
            Some(outcome.rows.concat().iter().any(|is_zero| is_zero == "t"))
        };
        let has_backend = {
            let state = self.state.lock();
            state.open > state.connecting
        };
        has_backend && timeout(PATIENCE, ask).await == Ok(Some(true))
    }

    async fn ask_server(
        self: &Arc<Self>,
        settings: &Settings,
        failures: u32,
    ) -> Result<Option<Arc<Greeting>>, Failure> {
        let (greetings, service) = (&self.greetings, &self.site.service);
        let is_verified = greetings.is_younger_than(REFRESH_AGE);
        if let Some(greeting) = greetings.known(settings).filter(|_| is_verified) {
            return Ok(Some(greeting));
        }
        if failures > 0 {
            self.site.server.pace_connect(failures).await;
        }
        let identity = if is_verified { Identity::ThisUser } else { Identity::FreshLogin };
        let mut errand = service.errand(&self.login, identity).await;
        if matches!(&errand, Err(Failure::Server(full)) if full.is(code::TOO_MANY_CONNECTIONS)) {
            if self.is_shut_out().await {
                let cause = "the connection limit of the role or the database is 0";
                errand = Err(PgError::fatal(code::INVALID_AUTHORIZATION, cause).into());
            } else {
                *greetings.full_at.lock() = Some(Instant::now());
            }
        }
        let mut errand =
            errand.inspect_err(|failure| failure.refusal().into_iter().for_each(|_| greetings.revoke()))?;
        if !is_verified {
            let limits = errand.run(DEFAULTS).await?.rows.concat();
            if let [isolation, most, reserved @ ..] = &limits[..] {
                let reserved: usize = reserved.iter().filter_map(|count| count.parse::<usize>().ok()).sum();
                most.parse().into_iter().for_each(|most: usize| errand.learn_budget(most.saturating_sub(reserved)));
                greetings.reads_committed.store(isolation == READ_COMMITTED, Relaxed);
            }
            *greetings.base.lock() = Some((errand.backend().reported.clone(), Some(Instant::now())));
            greetings.by_settings.clear();
        }
        let settings_asked = settings.anonymous();
        let script = settings_asked.replay(Some(&Settings::default()));
        let mut reported = errand.backend().reported.clone();
        if !script.is_empty() {
            // Timeouts go last, since a short one could cancel the statements after it.
            let (timeouts, rest): (Vec<_>, Vec<_>) = script.into_iter().partition(|set| set.contains("_timeout\""));
            let outcome = errand.run(&format!("BEGIN; {}", [rest, timeouts].concat().join("; "))).await?;
            reported = errand.backend().reported.clone();
            while errand.run("ROLLBACK").await?.error.is_some() {}
            outcome.succeeded()?;
        }
        greetings.by_settings.insert(settings_asked.clone(), Arc::new(Greeting { settings: settings_asked, reported }));

        // An empty pool is about to need a backend, and this one is as good as new.
        let mut state = self.state.lock();
        if state.open == 0
            && !is_verified
            && let Some((backend, place)) = errand.into_backend()
        {
            state.open += 1;
            self.take_in(&mut state, backend, place);
        }
        Ok(greetings.known(settings))
    }
}
