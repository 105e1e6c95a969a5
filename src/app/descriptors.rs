//! Divides the open-file limit, so that clients can never take the descriptors that backends and cancels need.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Config;

/// Listeners, event loops, HTTP, logs, peers.
const FOR_OURSELVES: usize = 96;
/// Its socket, a copy by which it can be cut off, and a cancel on its way.
const FOR_A_BACKEND: usize = 3;
/// For each host of a database.
const SERVICE_CONNECTIONS: usize = 3;
/// Connections that are cancels, or that are being told that there is no room.
const FOR_VISITORS: usize = 64;
const MOST: u64 = 1 << 20;

pub struct ClientLimits {
    pub clients: usize,
    pub connections: usize,
}

/// Raises the limit as far as it goes first.
pub fn client_limits(config: &Config) -> ClientLimits {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: Some(maximum.unwrap_or(MOST).min(MOST)), maximum });
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(MOST) as usize;
    let backends = config.databases.values().map(|entry| {
        let pooled = config.usual_pool(entry).size.get() * config.users_of(entry).count().max(1);
        FOR_A_BACKEND * (pooled + SERVICE_CONNECTIONS * entry.hosts.len())
    });
    let connections = limit - (FOR_OURSELVES + backends.sum::<usize>()).min(limit / 2);
    let room = connections - FOR_VISITORS.min(connections / 4);
    let wanted = config.max_clients.0.map_or(room, usize::from);
    if wanted > room {
        tracing::warn!(max_clients = wanted, limit, allowed = room, "the open-file limit allows fewer clients");
    }
    ClientLimits { clients: wanted.min(room), connections }
}
