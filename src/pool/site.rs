//! What the pools of one database on one server share.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Backends;
use crate::catalog::Catalog;
use crate::config::{Config, Database, NotifyConfig};
use crate::notify::Hub;
use crate::server::{Server, Servers, Service};
use crate::sql::Shapes;

/// One database on one server, for all of its users.
pub struct Site {
    pub server: Arc<Server>,
    pub service: Arc<Service>,
    pub catalog: Arc<Catalog>,
    pub hub: Hub,
    pub shapes: Shapes,
    /// Every pool of the process.
    pub(super) siblings: Siblings,
    pub dbname: String,
    notify: NotifyConfig,
}

type Siblings = Arc<Mutex<Vec<Weak<Backends>>>>;

pub(super) struct Sites {
    pub servers: Servers,
    siblings: Siblings,
    sites: Vec<Weak<Site>>,
}

impl Sites {
    pub fn new(all: &Config) -> Self {
        Self { servers: Servers::new(all), siblings: Siblings::default(), sites: Vec::new() }
    }

    /// The same site for as long as its settings stay the same.
    pub fn get(&mut self, all: &Config, entry: &Database, dbname: &str) -> Arc<Site> {
        let server = self.servers.get(all, entry);
        self.sites.retain(|site| site.strong_count() > 0);
        let mut sites = self.sites.iter().filter_map(Weak::upgrade);
        if let Some(site) = sites
            .find(|site| site.dbname == dbname && Arc::ptr_eq(&site.server, &server) && site.notify == entry.notify)
        {
            return site;
        }
        let service = Service::start(server.clone());
        let site = Arc::new(Site {
            catalog: Arc::new(Catalog::new(service.clone())),
            hub: Hub::start(service.clone(), entry.notify.jitter),
            shapes: Shapes::default(),
            siblings: self.siblings.clone(),
            dbname: dbname.into(),
            notify: entry.notify.clone(),
            server,
            service,
        });
        self.sites.push(Arc::downgrade(&site));
        site
    }
}
