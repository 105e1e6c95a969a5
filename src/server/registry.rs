//! Finds or makes the server for a database entry, with the hosts and budgets that entries share.
//!
//! It keeps only the servers of the settings in force, so what a reload leaves unused goes, with its tasks and connections.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Server;
use super::fleet::{Crew, Fleet};
use super::host::{Host, HostConfig};
use crate::config::{self, Config, Database, Target};
use crate::net::Address;

const JITTER_IN_FLEET: Duration = Duration::from_secs(2);

/// Database entries that agree on these share a server.
#[derive(Clone, PartialEq)]
pub struct ServerConfig {
    pub(super) hosts: Vec<HostConfig>,
    pub(super) target: Target,
    pub(super) max_lag: Option<Duration>,
    pub failover_wait: Duration,
}

impl From<&Database> for ServerConfig {
    fn from(database: &Database) -> Self {
        let Database { target, max_lag, failover_wait, .. } = *database;
        Self { hosts: HostConfig::all_of(database), target, max_lag, failover_wait }
    }
}

pub struct Servers {
    crew: Arc<Crew>,
    servers: Vec<Weak<Server>>,
    /// With or without a pool, since a forced breaker must last until one comes.
    kept: Vec<Arc<Server>>,
    hosts: Vec<Weak<Host>>,
    fleets: Vec<(config::Host, Weak<Fleet>)>,
}

fn find<T>(known: &mut Vec<Weak<T>>, is_it: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    known.retain(|known| known.strong_count() > 0);
    known.iter().filter_map(Weak::upgrade).find(|known| is_it(known))
}

fn configure(fleet: &Fleet, all: &Config, host: &config::Host) {
    let here = all.databases.values().filter(|entry| entry.hosts.contains(host));
    fleet.budget.configure(here.filter_map(|entry| entry.admission.server_budget.0).min().map(usize::from));
    fleet.configure(all.fleet.max_connections.map(usize::from));
}

impl Servers {
    pub fn new(all: &Config) -> Self {
        let is_fleet = all.fleet.max_connections.is_some() || !all.fleet.peers.is_empty();
        let jitter = all.fleet.start_jitter.0.unwrap_or(if is_fleet { JITTER_IN_FLEET } else { Duration::ZERO });
        Self { crew: Crew::new(jitter), servers: Vec::new(), kept: Vec::new(), hosts: Vec::new(), fleets: Vec::new() }
    }

    /// The end of this instance's start-up jitter.
    pub fn starts_at(&self) -> Instant {
        self.crew.starts_at
    }

    /// The same server for as long as its settings stay the same.
    pub fn get(&mut self, all: &Config, entry: &Database) -> Arc<Server> {
        let config = ServerConfig::from(entry);
        find(&mut self.servers, |server| server.config == config).unwrap_or_else(|| {
            let hosts = config.hosts.iter().map(|host| self.host(all, host)).collect();
            let server = Server::start(config, hosts);
            self.servers.push(Arc::downgrade(&server));
            self.kept.push(server.clone());
            server
        })
    }

    pub fn all(&self) -> Vec<Arc<Server>> {
        self.servers.iter().filter_map(Weak::upgrade).collect()
    }

    /// Lets go of servers that are no longer named, and applies `admission.server_budget` and `fleet.max_connections`.
    pub fn reload(&mut self, all: &Config) {
        let in_force: Vec<_> = all.databases.values().map(ServerConfig::from).collect();
        self.kept = self.all().into_iter().filter(|server| in_force.contains(&server.config)).collect();
        for (host, fleet) in &self.fleets {
            fleet.upgrade().iter().for_each(|fleet| configure(fleet, all, host));
        }
    }

    fn host(&mut self, all: &Config, config: &HostConfig) -> Arc<Host> {
        if let Some(host) = find(&mut self.hosts, |host| host.config == *config) {
            return host;
        }
        let fleet = self.fleet(all, &config.host);
        let here = all.databases.iter().filter(|(_, entry)| entry.hosts.contains(&config.host));
        // A second breaker for one address must not write to the first one's metrics.
        let name = match here.enumerate().find(|(_, (_, entry))| HostConfig::all_of(entry).contains(config)) {
            Some((1.., (database, _))) => format!("{} ({database})", fleet.address),
            _ => fleet.address.clone(),
        };
        let host = Host::start(config.clone(), name, fleet);
        self.hosts.push(Arc::downgrade(&host));
        host
    }

    fn fleet(&mut self, all: &Config, host: &config::Host) -> Arc<Fleet> {
        self.fleets.retain(|(_, fleet)| fleet.strong_count() > 0);
        let known = self.fleets.iter().find(|(known, _)| known == host).and_then(|(_, fleet)| fleet.upgrade());
        known.unwrap_or_else(|| {
            let fleet = Fleet::new(Address::new(&host.name, host.port).to_string(), self.crew.clone());
            configure(&fleet, all, host);
            self.fleets.push((host.clone(), Arc::downgrade(&fleet)));
            fleet
        })
    }
}
