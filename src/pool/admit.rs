//! A request's way to a backend: its class, the token buckets, and the pool's queue.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::classes::{self, Class};
use super::{Lease, Pin, Pool};
use crate::admission::{Demand, OnOverload};
use crate::protocol::PgError;
use crate::session::Settings;
use crate::sql::{Shape, Sql};

static UNREAD: LazyLock<Arc<Shape>> = LazyLock::new(|| Shape::labelled("(not read)"));
static PREPARING: LazyLock<Arc<Shape>> = LazyLock::new(|| Shape::labelled("(preparing)"));
/// The class number and weight of work that the pooler does ahead of any client.
const BACKGROUND: (usize, f64) = (usize::MAX, 0.25);

/// A request on its way through admission.
pub struct Claim<'a> {
    pool: &'a Arc<Pool>,
    class: Option<&'a Class>,
    demand: Demand,
    permits: Vec<OwnedSemaphorePermit>,
    /// It is counted as a transaction, and not yet as admitted.
    is_undecided: bool,
}

impl Pool {
    /// `sql` is the request's first statement.
    #[inline]
    pub fn claim(self: &Arc<Self>, sql: Option<&Sql>, settings: &Settings, arrival: Instant) -> Claim<'_> {
        let (application, mut permits) = (settings.application_name(), Vec::new());
        let class = classes::classify(&self.classes, application, sql, &mut permits);
        let max_wait = class.and_then(Class::max_wait).unwrap_or(self.config.admission.queue.max_wait);
        let on_overload = class.map_or(OnOverload::Auto, |class| class.config.on_overload);
        // A client that would not let its statement run for longer has no use for one that starts later.
        let patience =
            settings.statement_timeout().filter(|_| on_overload == OnOverload::Auto && self.config.admission.adaptive);
        let demand = Demand {
            shape: sql.map_or(&*UNREAD, |sql| &sql.shape).clone(),
            class: class.map_or(0, |class| class.number),
            weight: class.map_or(1.0, |class| class.config.weight),
            on_overload,
            application: foldhash::fast::FixedState::default().hash_one(application),
            arrival,
            deadline: arrival + max_wait,
            patience: patience.map(|timeout| timeout.max(Duration::from_millis(100))),
        };
        Claim { pool: self, class, demand, permits, is_undecided: false }
    }

    /// For what needs the server, but no backend.
    pub async fn await_resume(self: &Arc<Self>) -> Result<(), PgError> {
        if !self.is_held() {
            return Ok(());
        }
        self.wait_out_hold(&mut self.claim_for(&UNREAD, Instant::now()).demand).await
    }

    /// The same during a failover.
    pub async fn await_host(self: &Arc<Self>) -> Result<(), PgError> {
        self.wait_for_host(&mut self.claim_for(&UNREAD, Instant::now()).demand).await
    }

    /// For work on behalf of several clients, each of whom has passed the buckets.
    pub(super) fn claim_for(self: &Arc<Self>, shape: &Arc<Shape>, arrival: Instant) -> Claim<'_> {
        let (shape, deadline) = (shape.clone(), self.deadline(arrival));
        let demand = Demand {
            shape,
            class: 0,
            weight: 1.0,
            on_overload: OnOverload::Auto,
            application: 0,
            arrival,
            deadline,
            patience: None,
        };
        Claim { pool: self, class: None, demand, permits: Vec::new(), is_undecided: false }
    }
}

impl Claim<'_> {
    pub fn in_background(mut self) -> Self {
        (self.demand.class, self.demand.weight) = BACKGROUND;
        self
    }

    /// Preparing takes far less than running, which would then look slow.
    pub fn only_prepares(&mut self) {
        self.demand.shape = PREPARING.clone();
    }

    /// Requests that share a backend or a result must be of one class.
    pub fn class_number(&self) -> usize {
        self.demand.class
    }

    pub fn deadline(&self) -> Instant {
        self.demand.deadline
    }

    pub fn is_overdue(&self) -> bool {
        Instant::now() >= self.demand.deadline
    }

    fn explain(&self, error: PgError) -> PgError {
        match self.class {
            Some(class) => class.explain(error),
            None => error,
        }
    }

    /// Takes a token from each bucket that applies, and a permit of the class.
    #[inline]
    pub async fn pass_gates(&mut self) -> Result<(), PgError> {
        self.pool.stats.transactions.increment(1);
        self.is_undecided = true;
        if self.class.is_none() && self.pool.gates.is_empty() {
            return Ok(());
        }
        Box::pin(self.pool.unless_superseded(self.wait_at_gates())).await.map_err(|error| self.explain(error))
    }

    async fn wait_at_gates(&mut self) -> Result<(), PgError> {
        let (pool, deadline) = (self.pool, self.demand.deadline);
        if self.demand.on_overload != OnOverload::Wait {
            pool.limit(self.demand.arrival)?;
        }
        let instances = pool.site.server.instances();
        if let Some(class) = self.class {
            self.permits.extend(class.enter(instances, deadline).await.map_err(|refusal| pool.refuse(refusal))?);
        }
        for gate in &pool.gates {
            gate.share_among(instances);
            let passed = match self.demand.on_overload {
                OnOverload::Refuse => gate.pass_or_refuse(),
                _ => gate.pass(deadline).await,
            };
            passed.map_err(|refusal| pool.refuse(refusal))?;
        }
        Ok(())
    }

    pub async fn reserve_pin(&self) -> Result<Pin, PgError> {
        let Demand { deadline, on_overload, .. } = self.demand;
        self.pool.reserve_pin_by(deadline, on_overload).await.map_err(|error| self.explain(error))
    }

    #[inline]
    pub async fn lease(&mut self, settings: &Settings) -> Result<Lease, PgError> {
        let mut lease = loop {
            match self.pool.lease(self.demand.clone(), settings).await.map_err(|error| self.explain(error))? {
                Some(lease) => break lease,
                None => Box::pin(self.pool.wait_while_held(&mut self.demand)).await?,
            }
        };
        lease.permits = std::mem::take(&mut self.permits);
        self.count_admitted();
        Ok(lease)
    }

    #[inline]
    pub fn count_admitted(&mut self) {
        if std::mem::take(&mut self.is_undecided) {
            self.pool.stats.admitted.increment(1);
        }
    }
}
