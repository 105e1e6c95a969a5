//! What the pools of one database on one server share.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Backends;
use crate::catalog::Catalog;
use crate::config::{Config, Database, NotifyConfig};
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
    pub dbname: String,
    notify: NotifyConfig,
}

type Siblings = Arc<Mutex<Vec<Weak<Backends>>>>;

#[derive(Default)]
pub(super) struct Sites {
    servers: Vec<(Arc<Server>, Siblings)>,
    sites: Vec<Weak<Site>>,
}

impl Sites {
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

    /// The same site for as long as its settings stay the same.
    pub fn get(&mut self, all: &Config, entry: &Database, dbname: &str) -> Arc<Site> {
        let config = ServerConfig::from(entry);
        self.sites.retain(|site| site.strong_count() > 0);
        let mut sites = self.sites.iter().filter_map(Weak::upgrade);
        if let Some(site) =
            sites.find(|site| site.dbname == dbname && site.server.config == config && site.notify == entry.notify)
        {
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
            notify: entry.notify.clone(),
            server,
            service,
        });
        self.sites.push(Arc::downgrade(&site));
        site
    }
}
