//! What an operator can see of a server's hosts, and do to their breakers.

use std::time::{Duration, Instant};

use super::Server;
use crate::admission::{Breaker, BreakerState};

pub struct HostStatus {
    /// As in metrics: the address, and the database if several breakers have that address.
    pub name: String,
    pub address: String,
    /// `primary`, `standby` or `unknown`.
    pub role: &'static str,
    pub timeline: Option<u32>,
    pub lag: Option<Duration>,
    pub is_up: bool,
    pub is_in_use: bool,
    pub breaker: BreakerState,
    pub forced_open: Option<bool>,
    /// Of this instance, for all databases.
    pub connections: usize,
    pub budget: Option<usize>,
    pub instances: usize,
}

impl Server {
    pub fn hosts(&self) -> Vec<HostStatus> {
        let status = |(index, link): (usize, &super::Link)| {
            let (report, lag) = self.steering.as_ref().map(|steering| steering.view(index)).unwrap_or_default();
            let is_primary = match &self.steering {
                Some(_) => report.map(|report| report.is_primary()),
                None => (link.host.health.is_answering() && !link.tethers.is_empty()).then(|| !link.is_standby()),
            };
            HostStatus {
                name: link.host.name.clone(),
                address: link.host.fleet.address.clone(),
                role: is_primary.map_or("unknown", |is_primary| if is_primary { "primary" } else { "standby" }),
                timeline: report.map(|report| report.timeline),
                lag,
                is_up: link.host.health.is_answering(),
                is_in_use: link.is_wanted(),
                breaker: link.host.health.breaker(Breaker::state),
                forced_open: link.host.health.breaker(Breaker::forced_open),
                connections: link.budget().used(),
                budget: link.budget().limit(),
                instances: link.host.fleet.instances(),
            }
        };
        self.links.iter().enumerate().map(status).collect()
    }

    /// Holds the breaker of the host with this name or address, or of all, open or closed; `None` lets it go.
    /// Returns how many there were.
    pub fn force_breaker(&self, host: Option<&str>, is_open: Option<bool>) -> usize {
        let (now, hosts) = (Instant::now(), self.links.iter().map(|link| &link.host));
        let named = hosts.filter(|known| host.is_none_or(|host| host == known.name || host == known.fleet.address));
        let count = named.inspect(|host| host.health.change_breaker(|breaker| breaker.force(is_open, now))).count();
        self.steering.iter().for_each(|steering| steering.tick(&self.links, now));
        count
    }

    /// Forgets the failures of a planned outage, and asks the hosts afresh what they are.
    pub fn excuse(&self) {
        self.links.iter().for_each(|link| link.host.health.excuse());
        self.steering.iter().for_each(|steering| steering.start_afresh(&self.links));
        self.links.iter().for_each(|link| link.wake.notify_one());
    }
}
