//! Finds or makes the pool for a database and a user, and follows the settings as they change.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::rules::Rules;
use super::site::Sites;
use super::stats::Stats;
use super::traffic::Traffic;
use super::{Backends, Pool, Site, is_move};
use crate::backend::{Login, Secret};
use crate::config::{Config, Database, Mode};
use crate::protocol::{PgError, code};
use crate::server::Server;

const SITES_KEPT: usize = 64;
/// Past this many pools, those with no client and no backend are forgotten.
const QUIET_POOLS_KEPT: usize = 1000;
/// How many users that the settings do not name get metric series of their own.
const MAX_USER_LABELS: usize = 200;

pub struct Pools {
    /// Changes only under the lock.
    config: ArcSwap<Config>,
    pub(super) known: Mutex<Known>,
}

/// The database name that clients ask for, and a user.
type Key = (String, String);

pub(super) struct Known {
    rules: Rules,
    pub sites: Sites,
    /// Kept open for logins, the latest first.
    sites_asked: Vec<Arc<Site>>,
    backends_made: u64,
    labelled_users: BTreeSet<String>,
    /// By the user that clients log in as.
    pools: HashMap<Key, Arc<Pool>>,
    /// The same, for clients that cannot change to the present mode.
    in_old_mode: HashMap<Key, Arc<Pool>>,
    /// By the user that reaches the server.
    backends: HashMap<Key, Weak<Backends>>,
    replaced: Vec<Weak<Backends>>,
    /// `None` stands for every database.
    pub paused: BTreeSet<Option<String>>,
    /// A task is keeping the service connections of paused databases closed.
    pub is_kept_quiet: bool,
    pub disabled: BTreeSet<String>,
    pub traffic: BTreeMap<String, Arc<Traffic>>,
}

impl Pools {
    pub fn new(config: Arc<Config>) -> Self {
        let known = Known {
            rules: Rules::new(&config, &Rules::default()),
            sites: Sites::new(&config),
            sites_asked: Vec::new(),
            backends_made: 0,
            labelled_users: BTreeSet::new(),
            pools: HashMap::new(),
            in_old_mode: HashMap::new(),
            backends: HashMap::new(),
            replaced: Vec::new(),
            paused: BTreeSet::new(),
            is_kept_quiet: false,
            disabled: BTreeSet::new(),
            traffic: BTreeMap::new(),
        };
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
        // Endless wrong database names must cost nothing, and thousands of users who have left, little.
        let is_crowded = known.pools.len() >= QUIET_POOLS_KEPT;
        known.pools.retain(|(name, _), pool| {
            // The backends of a forced user are in use whether or not this client's name ever comes again.
            let is_spare = is_crowded && pool.user != pool.server_user && Arc::strong_count(pool) == 1;
            (is_used(pool) && !is_spare)
                || (!is_crowded && (config.databases.contains_key(name) || pool.greetings.is_accepted()))
        });
        known.in_old_mode.retain(|_, pool| Arc::strong_count(pool) > 1);
        known.backends.retain(|_, backends| backends.strong_count() > 0);
        known.make(&config, key, secret)
    }

    /// The same for a client that is logging in. If only a paused server could greet it, it waits for the pause to end.
    pub async fn for_login(&self, database: &str, user: &str, secret: Arc<Secret>) -> Result<Arc<Pool>, PgError> {
        loop {
            let pool = self.get(database, user, secret.clone()).ok_or_else(|| {
                PgError::fatal(code::UNKNOWN_DATABASE, format_args!("database \"{database}\" does not exist"))
                    .with_hint("Add it under `databases` in the pooler's settings.")
            })?;
            if !pool.is_held() || pool.greetings.is_accepted() {
                return Ok(pool);
            }
            match pool.await_resume().await {
                Err(error) if !is_move(&error) => return Err(error.into_fatal()),
                _ => {}
            }
        }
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
            let forced = config.database(&key.0).and_then(|(_, entry)| entry.user.as_ref());
            let is_same_user = *forced.unwrap_or(&key.1) == pool.server_user;
            let secret = secret(&key.0, &key.1).or_else(|| is_same_user.then(|| pool.login.secret.clone()));
            let secret = secret.unwrap_or_default();
            match known.make(&config, key.clone(), secret) {
                Some(new) if new.id != pool.id && pool.greetings.is_accepted() => drop(tokio::spawn(introduce(new))),
                Some(_) => {}
                None => known.enter(key, None),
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

/// Learns what a login would of the server, since the clients that move here do not log in.
async fn introduce(pool: Arc<Pool>) {
    if pool.await_resume().await.is_ok() {
        _ = pool.greet(&Default::default()).await;
    }
}

fn is_used(pool: &Arc<Pool>) -> bool {
    Arc::strong_count(pool) > 1
        || Arc::strong_count(&pool.backends) > 1
        || pool.config.pool.min > 0 && pool.entry_name == pool.database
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
        self.traffic.retain(|name, traffic| config.databases.contains_key(name) || Arc::strong_count(traffic) > 1);
        let traffic = self.traffic.entry(database.into()).or_default().clone();
        let (stats, login) = (Stats::new(entry_name, self.label(config, entry, &key.1)), Arc::new(login));
        let backends =
            Backends::start(self.backends_made, database, (entry_name, entry), site, &login, (stats, traffic));
        let is_elder = |old: &Arc<Backends>| (&old.database, &old.server_user) == (&key.0, &key.1);
        let elders = self.replaced.iter().filter(|old| old.upgrade().as_ref().is_some_and(is_elder));
        backends.state.lock().elders = elders.cloned().collect();
        backends.set_paused(self.is_paused(database));
        backends.begin_upkeep();
        self.backends.insert(key, Arc::downgrade(&backends));
        (backends, login)
    }

    fn label<'a>(&mut self, config: &Config, entry: &Database, user: &'a str) -> &'a str {
        let is_named = entry.user.is_some()
            || config.users.contains_key(user)
            || config.users_of(entry).any(|known| known == user);
        if !is_named && self.labelled_users.len() < MAX_USER_LABELS {
            self.labelled_users.insert(user.into());
        }
        if is_named || self.labelled_users.contains(user) { user } else { "(other)" }
    }

    fn replace(&mut self, old: &Arc<Backends>) {
        if old.set_replaced() {
            self.backends.remove(&(old.database.clone(), old.server_user.clone()));
            self.replaced.retain(|replaced| replaced.strong_count() > 0);
            self.replaced.push(Arc::downgrade(old));
        }
    }
}
