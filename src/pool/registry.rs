//! Finds or makes the pool for a database and a user, and follows the settings as they change.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::rules::Rules;
use super::site::Sites;
use super::{Backends, Pool, Site};
use crate::backend::{Login, Secret};
use crate::config::{Config, Database, Mode};
use crate::server::Server;

const SITES_KEPT: usize = 64;

pub struct Pools {
    /// Changes only under the lock.
    config: ArcSwap<Config>,
    pub(super) known: Mutex<Known>,
}

/// The database name that clients ask for, and a user.
type Key = (String, String);

pub(super) struct Known {
    rules: Rules,
    sites: Sites,
    /// Kept open for logins, the latest first.
    sites_asked: Vec<Arc<Site>>,
    backends_made: u64,
    /// By the user that clients log in as.
    pools: HashMap<Key, Arc<Pool>>,
    /// The same, for clients that cannot change to the present mode.
    in_old_mode: HashMap<Key, Arc<Pool>>,
    /// By the user that reaches the server.
    backends: HashMap<Key, Weak<Backends>>,
    replaced: Vec<Weak<Backends>>,
    /// `None` stands for every database.
    pub paused: BTreeSet<Option<String>>,
}

impl Pools {
    pub fn new(config: Arc<Config>) -> Self {
        let (rules, sites) = (Rules::new(&config, &Rules::default()), Sites::new(&config));
        let (sites_asked, backends_made, pools, in_old_mode, backends, replaced, paused) = Default::default();
        let known = Known { rules, sites, sites_asked, backends_made, pools, in_old_mode, backends, replaced, paused };
        Self { config: config.into(), known: known.into() }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    /// The end of the start-up jitter.
    pub fn starts_at(&self) -> std::time::Instant {
        self.known.lock().sites.servers.starts_at()
    }

    /// `None` if no entry serves this database name. `secret` is for the server, and replaces one that it supersedes.
    pub fn get(&self, database: &str, user: &str, secret: Arc<Secret>) -> Option<Arc<Pool>> {
        let (mut known, key) = (self.known.lock(), (database.to_string(), user.to_string()));
        if let Some(pool) = known.pools.get(&key).filter(|pool| !secret.supersedes(&pool.login.secret)) {
            return Some(pool.clone());
        }
        let config = self.config();
        // Endless wrong database names must cost nothing.
        known.pools.retain(|(name, _), pool| config.databases.contains_key(name) || is_used(pool));
        known.in_old_mode.retain(|_, pool| Arc::strong_count(pool) > 1);
        known.backends.retain(|_, backends| backends.strong_count() > 0);
        known.make(&config, key, secret)
    }

    /// The site of a database name's entry, or of another database on its server. It makes no pool.
    pub fn site(&self, database: &str, dbname: Option<&str>) -> Option<Arc<Site>> {
        let (mut known, config) = (self.known.lock(), self.config());
        let (_, entry) = config.database(database)?;
        let site = known.sites.get(&config, entry, dbname.or(entry.dbname.as_deref()).unwrap_or(database));
        known.sites_asked.retain(|asked| !Arc::ptr_eq(asked, &site));
        known.sites_asked.truncate(SITES_KEPT - 1);
        known.sites_asked.insert(0, site.clone());
        Some(site)
    }

    /// Where a client of a superseded pool belongs now. `None` if its database is no longer served.
    ///
    /// A session's statements and channels are kept in another way in session mode, so no client enters or leaves it.
    pub fn successor(&self, old: &Pool) -> Option<Arc<Pool>> {
        let (mut known, key) = (self.known.lock(), (old.database.clone(), old.user.clone()));
        let present = known.pools.get(&key).cloned();
        let present = present.or_else(|| known.make(&self.config(), key.clone(), old.login.secret.clone()))?;
        let is_session = |pool: &Pool| pool.config.pool.mode == Mode::Session;
        if is_session(&present) == is_session(old) {
            return Some(present);
        }
        let mut entry = present.config.clone();
        entry.pool.mode = old.config.pool.mode;
        let pool = known.rules.pool(&old.user, entry, present.login.clone(), present.backends.clone());
        Some(known.in_old_mode.entry(key).or_insert(pool).clone())
    }

    /// Gives every pool a successor under these settings. `secret` finds a database's and user's in them.
    pub fn reload(&self, config: Arc<Config>, secret: impl Fn(&str, &str) -> Option<Arc<Secret>>) {
        let known = &mut *self.known.lock();
        self.config.store(config.clone());
        known.rules = Rules::new(&config, &known.rules);
        known.sites.servers.reload(&config);
        known.sites_asked.clear();
        let before: Vec<_> = known.pools.values().cloned().collect();
        for pool in &before {
            let key = (pool.database.clone(), pool.user.clone());
            let secret = secret(&key.0, &key.1).unwrap_or_else(|| pool.login.secret.clone());
            if known.make(&config, key.clone(), secret).is_none() {
                known.enter(key, None);
            }
        }
        let in_use: BTreeSet<_> = known.pools.values().map(|pool| pool.id).collect();
        for pool in before.iter().filter(|pool| !in_use.contains(&pool.id)) {
            known.replace(pool);
        }
    }

    /// One pool for each set of backends, in order of database and user.
    pub fn all(&self) -> Vec<Arc<Pool>> {
        let mut pools: Vec<_> = self.known.lock().pools.values().cloned().collect();
        pools.sort_by(|a, b| (&a.database, &a.server_user).cmp(&(&b.database, &b.server_user)));
        pools.dedup_by_key(|pool| pool.id);
        pools
    }

    /// Closes our idle connections to these databases on a server.
    pub async fn vacate(&self, server: &Server, dbnames: &[Vec<u8>]) {
        let is_named = |site: &Site| {
            site.server.shares_a_host_with(server) && dbnames.iter().any(|name| name == site.dbname.as_bytes())
        };
        let backends = self.known.lock().all_backends();
        for pool in backends.iter().filter(|pool| is_named(&pool.site)) {
            pool.vacate();
            pool.site.catalog.invalidate();
            pool.site.service.vacate(&pool.site.dbname).await;
        }
    }
}

fn is_used(pool: &Arc<Pool>) -> bool {
    Arc::strong_count(pool) > 1
        || Arc::strong_count(&pool.backends) > 1
        || pool.greetings.is_accepted()
        || pool.state.lock().open > 0
}

impl Known {
    /// Those that have been replaced included.
    pub fn all_backends(&self) -> Vec<Arc<Backends>> {
        self.backends.values().chain(&self.replaced).filter_map(Weak::upgrade).collect()
    }

    pub fn is_paused(&self, database: &str) -> bool {
        self.paused.contains(&None) || self.paused.contains(&Some(database.into()))
    }

    fn make(&mut self, config: &Config, key: Key, secret: Arc<Secret>) -> Option<Arc<Pool>> {
        let (database, user) = (&key.0, &key.1);
        let (entry_name, entry) = config.database(database)?;
        let server_user = entry.user.as_ref().unwrap_or(user);
        let entry = Database { pool: config.pool_of(entry, server_user), ..entry.clone() };
        let login =
            Login { user: server_user.clone(), database: entry.dbname.as_ref().unwrap_or(database).clone(), secret };
        let (backends, login) = self.backends(config, database, (entry_name, &entry), login);
        let pool = self.rules.pool(user, entry, login, backends);
        self.enter(key, Some(pool.clone()));
        Some(pool)
    }

    fn enter(&mut self, key: Key, pool: Option<Arc<Pool>>) {
        let superseded = [self.in_old_mode.remove(&key), self.pools.remove(&key)];
        self.pools.extend(pool.map(|pool| (key, pool)));
        superseded.iter().flatten().for_each(|pool| pool.supersede());
    }

    /// The backends that there are, if they still lead to the right place; otherwise new ones.
    fn backends(
        &mut self,
        config: &Config,
        database: &str,
        (entry_name, entry): (&str, &Database),
        login: Login,
    ) -> (Arc<Backends>, Arc<Login>) {
        let (site, key) = (self.sites.get(config, entry, &login.database), (database.to_string(), login.user.clone()));
        match self.backends.get(&key).and_then(Weak::upgrade) {
            Some(same) if Arc::ptr_eq(&same.site, &site) && same.entry_name == entry_name => {
                let known = same.state.lock().login.clone();
                let login = if login.secret.supersedes(&known.secret) { Arc::new(login) } else { known };
                same.configure(entry, &login);
                return (same, login);
            }
            Some(old) => self.replace(&old),
            None => {}
        }
        self.backends_made += 1;
        let login = Arc::new(login);
        let backends = Backends::start(self.backends_made, database, (entry_name, entry), site, &login);
        let is_elder = |old: &Arc<Backends>| (&old.database, &old.server_user) == (&key.0, &key.1);
        let elders = self.replaced.iter().filter(|old| old.upgrade().as_ref().is_some_and(is_elder));
        backends.state.lock().elders = elders.cloned().collect();
        backends.set_paused(self.is_paused(database));
        backends.begin_upkeep();
        self.backends.insert(key, Arc::downgrade(&backends));
        (backends, login)
    }

    fn replace(&mut self, old: &Arc<Backends>) {
        if old.set_replaced() {
            self.backends.remove(&(old.database.clone(), old.server_user.clone()));
            self.replaced.retain(|replaced| replaced.strong_count() > 0);
            self.replaced.push(Arc::downgrade(old));
        }
    }
}
