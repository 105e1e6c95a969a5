//! Finds or makes the pool for a database and a user, with the things that pools share.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::classes::Class;
use super::headcount::Headcount;
use super::stats::Stats;
use super::{Pool, State, upkeep};
use crate::admission::{Gate, Scheduler};
use crate::backend::{Login, Secret};
use crate::catalog::Catalog;
use crate::config::{Config, Database, Mode, QueueConfig, TransactionsConfig};
use crate::notify::Hub;
use crate::server::{Budget, Server, ServerConfig, Service};
use crate::sql::Shapes;

/// One database on one server, for all of its users.
pub struct Site {
    pub server: Arc<Server>,
    pub service: Arc<Service>,
    pub catalog: Arc<Catalog>,
    pub hub: Hub,
    pub shapes: Shapes,
    /// Every pool on the server.
    pub(super) siblings: Siblings,
    dbname: String,
}

type Siblings = Arc<Mutex<Vec<Weak<Pool>>>>;

pub struct Pools {
    pub config: Arc<Config>,
    overall_gate: Option<Arc<Gate>>,
    database_gates: HashMap<String, Arc<Gate>>,
    user_gates: HashMap<String, Arc<Gate>>,
    classes: Vec<Arc<Class>>,
    database_headcounts: HashMap<String, Arc<Headcount>>,
    user_headcounts: HashMap<String, Arc<Headcount>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    servers: Vec<(Arc<Server>, Siblings)>,
    pools_made: u64,
    sites: Vec<Weak<Site>>,
    /// By the database name that clients ask for, and the user.
    pools: HashMap<(String, String), Arc<Pool>>,
}

impl Pools {
    pub fn new(config: Arc<Config>) -> Self {
        let gate = |rule, scope: &String, bucket: &TransactionsConfig, queue: &QueueConfig| {
            let gate = Gate::new(rule, scope, bucket.bucket()?, queue.max_length);
            Some((scope.clone(), Arc::new(gate)))
        };
        let headcount = |kind, rule, name: &String, most: Option<NonZeroUsize>| {
            Some((name.clone(), Arc::new(Headcount::new(format!("{kind} \"{name}\""), rule, most?.get()))))
        };
        let (databases, users) = (config.databases.iter(), config.users.iter());
        Self {
            classes: config
                .classes
                .iter()
                .zip(1..)
                .map(|(class, number)| Arc::new(Class::new(number, class, config.admission.queue.max_length)))
                .collect(),
            database_headcounts: databases
                .clone()
                .filter_map(|(name, entry)| {
                    headcount("database", "the database's max_clients", name, entry.max_clients)
                })
                .collect(),
            user_headcounts: users
                .clone()
                .filter_map(|(name, entry)| headcount("user", "the user's max_clients", name, entry.max_clients))
                .collect(),
            overall_gate: gate(
                "admission.transactions",
                &String::new(),
                &config.admission.transactions,
                &config.admission.queue,
            )
            .map(|gate| gate.1),
            database_gates: databases
                .filter_map(|(name, entry)| {
                    gate(
                        "the database's admission.transactions",
                        name,
                        &entry.admission.transactions,
                        &entry.admission.queue,
                    )
                })
                .collect(),
            user_gates: users
                .filter_map(|(name, entry)| {
                    gate(
                        "the user's admission.transactions",
                        name,
                        &entry.admission.transactions,
                        &config.admission.queue,
                    )
                })
                .collect(),
            known: Mutex::default(),
            config,
        }
    }

    /// `None` if no entry serves this database name.
    pub fn get(&self, database: &str, user: &str, secret: Arc<Secret>) -> Option<Arc<Pool>> {
        let mut known = self.known.lock();
        let key = (database.to_string(), user.to_string());
        if let Some(pool) = known.pools.get(&key) {
            return Some(pool.clone());
        }
        let (entry_name, entry) = self.config.database(database)?;
        let dbname = entry.dbname.as_deref().unwrap_or(database);
        let gates = [self.user_gates.get(user), self.database_gates.get(entry_name), self.overall_gate.as_ref()];
        let headcounts = [self.user_headcounts.get(user), self.database_headcounts.get(entry_name)];
        let is_adaptive = entry.admission.adaptive && entry.pool.mode != Mode::Session;
        // Endless wrong database names must cost nothing.
        known.pools.retain(|(name, _), pool| self.config.databases.contains_key(name) || is_used(pool));
        known.pools_made += 1;
        let pool = Arc::new(Pool {
            id: known.pools_made,
            classes: self.classes.iter().filter(|class| class.is_open_to(database, user)).cloned().collect(),
            headcounts: headcounts.into_iter().flatten().cloned().collect(),
            batches: Default::default(),
            config: entry.clone(),
            login: Arc::new(Login { user: user.into(), database: dbname.into(), secret }),
            site: known.site(&self.config, entry, dbname),
            texts: Default::default(),
            known_settings: Default::default(),
            stats: Stats::new(entry_name, user),
            gates: gates.into_iter().flatten().cloned().collect(),
            greetings: Default::default(),
            pins: Default::default(),
            state: Mutex::new(State::new(Scheduler::new(entry.pool.size.get(), is_adaptive, Instant::now()))),
            has_waiters: Default::default(),
        });
        tokio::spawn(upkeep::run(Arc::downgrade(&pool), pool.has_waiters.clone()));
        let mut siblings = pool.site.siblings.lock();
        siblings.retain(|sibling| sibling.strong_count() > 0);
        siblings.push(Arc::downgrade(&pool));
        drop(siblings);
        known.pools.insert(key, pool.clone());
        Some(pool)
    }

    /// Closes our idle connections to these databases on a server.
    pub async fn vacate(&self, server: &Server, dbnames: &[Vec<u8>]) {
        let is_named = |site: &Site| {
            site.server.config.address == server.config.address
                && dbnames.iter().any(|name| name == site.dbname.as_bytes())
        };
        let pools: Vec<_> = self.known.lock().pools.values().filter(|pool| is_named(&pool.site)).cloned().collect();
        for pool in pools {
            pool.vacate();
            pool.site.catalog.invalidate();
            pool.site.service.vacate().await;
        }
    }
}

fn is_used(pool: &Arc<Pool>) -> bool {
    Arc::strong_count(pool) > 1 || pool.greetings.is_accepted() || pool.state.lock().open > 0
}

impl Known {
    fn server(&mut self, all: &Config, config: ServerConfig) -> (Arc<Server>, Siblings) {
        if let Some(known) = self.servers.iter().find(|(server, _)| server.config == config) {
            return known.clone();
        }
        let here = all.databases.iter().filter(|(_, entry)| ServerConfig::from(*entry).address == config.address);
        // A second breaker for one address must not write to the first one's metrics.
        let name = match here.clone().enumerate().find(|(_, (_, entry))| ServerConfig::from(*entry) == config) {
            Some((1.., (database, _))) => format!("{} ({database})", config.address),
            _ => config.address.to_string(),
        };
        let (budget, siblings) = match self.servers.iter().find(|(server, _)| server.config.address == config.address) {
            Some((server, siblings)) => (server.budget.clone(), siblings.clone()),
            None => {
                let lowest = here.filter_map(|(_, entry)| entry.admission.server_budget.0).min();
                (Budget::new(lowest.map(usize::from), &config.address.to_string()), Siblings::default())
            }
        };
        let server = (Server::start(config, name, budget), siblings);
        self.servers.push(server.clone());
        server
    }

    fn site(&mut self, all: &Config, entry: &Database, dbname: &str) -> Arc<Site> {
        let config = ServerConfig::from(entry);
        self.sites.retain(|site| site.strong_count() > 0);
        let mut sites = self.sites.iter().filter_map(Weak::upgrade);
        if let Some(site) = sites.find(|site| site.dbname == dbname && site.server.config == config) {
            return site;
        }
        let (server, siblings) = self.server(all, config);
        let service = Service::start(server.clone());
        let site = Arc::new(Site {
            catalog: Arc::new(Catalog::new(service.clone())),
            hub: Hub::start(server.clone(), entry.notify.jitter),
            shapes: Shapes::default(),
            siblings,
            dbname: dbname.into(),
            server,
            service,
        });
        self.sites.push(Arc::downgrade(&site));
        site
    }
}
