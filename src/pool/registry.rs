//! Finds or makes the pool for a database and a user, with the things that pools share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::stats::Stats;
use super::{Pool, upkeep};
use crate::admission::Gate;
use crate::backend::{Login, Secret};
use crate::catalog::Catalog;
use crate::config::{Config, Database, TransactionsConfig};
use crate::notify::Hub;
use crate::server::{Server, ServerConfig, Service};
use crate::sql::Shapes;

/// One database on one server, for all of its users.
pub struct Site {
    pub server: Arc<Server>,
    pub service: Arc<Service>,
    pub catalog: Arc<Catalog>,
    pub hub: Hub,
    pub shapes: Shapes,
    dbname: String,
}

pub struct Pools {
    pub config: Arc<Config>,
    overall_gate: Option<Arc<Gate>>,
    database_gates: HashMap<String, Arc<Gate>>,
    user_gates: HashMap<String, Arc<Gate>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    servers: Vec<Arc<Server>>,
    sites: Vec<Weak<Site>>,
    /// By the database name that clients ask for, and the user.
    pools: HashMap<(String, String), Arc<Pool>>,
}

impl Pools {
    pub fn new(config: Arc<Config>) -> Self {
        let gate = |rule, scope: &String, bucket: &TransactionsConfig| {
            let gate = Gate::new(rule, scope, bucket.bucket()?, config.admission.queue.max_length);
            Some((scope.clone(), Arc::new(gate)))
        };
        let (databases, users) = (config.databases.iter(), config.users.iter());
        Self {
            overall_gate: gate("admission.transactions", &String::new(), &config.admission.transactions)
                .map(|gate| gate.1),
            database_gates: databases
                .filter_map(|(name, entry)| {
                    gate("the database's admission.transactions", name, &entry.admission.transactions)
                })
                .collect(),
            user_gates: users
                .filter_map(|(name, entry)| {
                    gate("the user's admission.transactions", name, &entry.admission.transactions)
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
        let pool = Arc::new(Pool {
            config: entry.clone(),
            login: Arc::new(Login { user: user.into(), database: dbname.into(), secret }),
            site: known.site(entry, dbname),
            texts: Default::default(),
            known_settings: Default::default(),
            stats: Stats::new(entry_name, user),
            gates: gates.into_iter().flatten().cloned().collect(),
            greetings: Default::default(),
            pins: Default::default(),
            state: Default::default(),
            has_waiters: Default::default(),
        });
        tokio::spawn(upkeep::run(Arc::downgrade(&pool), pool.has_waiters.clone()));
        known.pools.insert(key, pool.clone());
        Some(pool)
    }

    /// Forgets a pool that no login has ever got into, so that endless wrong database names cost nothing.
    pub fn forget_if_unused(&self, database: &str, user: &str) {
        let key = (database.to_string(), user.to_string());
        let mut known = self.known.lock();
        let is_unused = |pool: &Arc<Pool>| Arc::strong_count(pool) == 1 && pool.state.lock().open == 0;
        if known.pools.get(&key).is_some_and(is_unused) && !self.config.databases.contains_key(database) {
            known.pools.remove(&key);
        }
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

impl Known {
    fn site(&mut self, entry: &Database, dbname: &str) -> Arc<Site> {
        let config = ServerConfig::from(entry);
        self.sites.retain(|site| site.strong_count() > 0);
        let mut sites = self.sites.iter().filter_map(Weak::upgrade);
        if let Some(site) = sites.find(|site| site.dbname == dbname && site.server.config == config) {
            return site;
        }
        let server = self.servers.iter().find(|server| server.config == config).cloned().unwrap_or_else(|| {
            let server = Server::start(config);
            self.servers.push(server.clone());
            server
        });
        let service = Service::start(server.clone());
        let site = Arc::new(Site {
            catalog: Arc::new(Catalog::new(service.clone())),
            hub: Hub::start(server.clone(), entry.notify.jitter),
            shapes: Shapes::default(),
            dbname: dbname.into(),
            server,
            service,
        });
        self.sites.push(Arc::downgrade(&site));
        site
    }
}
