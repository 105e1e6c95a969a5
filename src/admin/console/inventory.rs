//! The listings of what is configured, and of what the pooler keeps: settings, databases, users, hosts, shapes, cache.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use super::table::{Cell, Row, row, yes_or_no};
use super::{CONSOLE, Console};
use crate::admission::BreakerState;
use crate::pool::Pool;
use crate::server::HostStatus;

const SHAPES_SHOWN: usize = 100;

/// Clients and backends.
type Counts = BTreeMap<String, (usize, usize)>;

impl Console {
    /// By a name that the clients of a pool have, and one that its backends have.
    fn count_by(&self, of_clients: fn(&Pool) -> &String, of_backends: fn(&Pool) -> &String) -> Counts {
        let mut counts = Counts::new();
        for client in self.frontend.clients() {
            counts.entry(of_clients(&client.pool).clone()).or_default().0 += 1;
        }
        for pool in self.frontend.pools.all() {
            counts.entry(of_backends(&pool).clone()).or_default().1 += pool.census().open;
        }
        counts
    }
}

pub fn config(console: &Console) -> Vec<Row> {
    let listing = console.frontend.config().listing();
    let setting_row = |listed: crate::config::Listed| {
        // Monitoring needs a number here.
        let is_limit = listed.key == "max_client_conn";
        let value = if is_limit { console.frontend.max_clients().to_string() } else { listed.value };
        row![listed.key, value, listed.default, yes_or_no(listed.is_changeable)]
    };
    listing.into_iter().map(setting_row).collect()
}

/// As in PgBouncer, 0 is none.
fn limit(most: Option<NonZeroUsize>) -> usize {
    most.map_or(0, usize::from)
}

/// As in PgBouncer, `*` is listed as the names that it has served.
pub fn databases(console: &Console) -> Vec<Row> {
    let (config, pools) = (console.frontend.config(), &console.frontend.pools);
    let mut counts = console.count_by(|pool| &pool.database, |pool| &pool.database);
    for name in config.named_databases().map(|(name, _)| name.clone()).chain(pools.switched()) {
        counts.entry(name).or_default();
    }
    let database_row = |(name, (clients, backends)): (String, (usize, usize))| {
        let (_, entry) = config.database(&name)?;
        let (pool, hosts) = (&entry.pool, entry.hosts.iter().map(|host| &*host.name).collect::<Vec<_>>().join(","));
        let cells = [
            row![&name, hosts, entry.hosts.first().map(|host| host.port), entry.dbname.as_ref().unwrap_or(&name)],
            row![entry.user.as_ref(), pool.size.get(), pool.min, 0, pool.max_lifetime.as_secs(), pool.mode.to_string()],
            row![Cell::Null, limit(pool.max_size), backends, limit(entry.max_clients), clients],
            row![pools.is_paused(Some(&name)), pools.is_disabled(&name), 0],
        ];
        Some(cells.concat())
    };
    let own = [
        row![CONSOLE, Cell::Null, Cell::Null, CONSOLE, Cell::Null, 0, 0, 0, 0, "statement", Cell::Null],
        row![0, 0, 0, console.frontend.operators().len(), false, false, 0],
    ];
    counts.into_iter().filter_map(database_row).chain([own.concat()]).collect()
}

pub fn users(console: &Console) -> Vec<Row> {
    let config = console.frontend.config();
    let mut counts = console.count_by(|pool| &pool.user, |pool| &pool.server_user);
    let listed = config.databases.keys().flat_map(|name| console.frontend.authenticator.server_users(&config, name));
    for name in listed.chain(config.users.keys().cloned()) {
        counts.entry(name).or_default();
    }
    let user_row = |(name, (clients, backends)): (String, (usize, usize))| {
        // What the user overrides is the same for every database, and differs from at least one's own.
        let with_user = config.databases.values().map(|entry| (config.pool_of(entry, &name), config.usual_pool(entry)));
        let size = with_user.clone().find(|(own, usual)| own.size != usual.size).map(|(own, _)| own.size.to_string());
        let mode = with_user.clone().find(|(own, usual)| own.mode != usual.mode).map(|(own, _)| own.mode.to_string());
        let max_clients = limit(config.users.get(&name).and_then(|user| user.max_clients));
        row![&name, size.unwrap_or_default(), "", mode, limit(config.ceiling_of(&name)), backends, max_clients, clients]
    };
    counts.into_iter().map(user_row).collect()
}

/// There are no free lists, and no names are cached.
pub fn lists(console: &Console) -> Vec<Row> {
    let frontend = &console.frontend;
    let (clients, pools) = (frontend.mailboxes().len() + frontend.operators().len(), frontend.pools.all());
    let lists = [
        ("databases", databases(console).len()),
        ("users", users(console).len()),
        ("peers", frontend.config().fleet.peers.len()),
        ("pools", pools.len() + 1),
        ("peer_pools", 0),
        ("free_clients", 0),
        ("used_clients", clients),
        ("login_clients", frontend.connection_count().saturating_sub(clients)),
        ("free_servers", 0),
        ("used_servers", pools.iter().map(|pool| pool.census().open).sum()),
        ("dns_names", 0),
        ("dns_zones", 0),
        ("dns_queries", 0),
        ("dns_pending", 0),
    ];
    lists.map(|(name, items)| row![name, items]).into()
}

pub fn state(console: &Console) -> Vec<Row> {
    let is_paused = console.frontend.pools.is_paused(None);
    [("active", !is_paused), ("paused", is_paused), ("suspended", false)]
        .map(|(key, is)| row![key, yes_or_no(is)])
        .into()
}

pub fn peers(console: &Console) -> Vec<Row> {
    console.frontend.config().fleet.peers.iter().map(|peer| row![Cell::Null, &peer.name, peer.port]).collect()
}

/// Databases with different lists of hosts may share some.
fn each_host(console: &Console, row: impl Fn(HostStatus) -> Row) -> Vec<Row> {
    let mut hosts: Vec<_> = console.frontend.pools.servers().iter().flat_map(|server| server.hosts()).collect();
    hosts.sort_by_key(|host| (host.name.clone(), !host.is_in_use));
    hosts.dedup_by(|a, b| a.name == b.name);
    hosts.into_iter().map(row).collect()
}

pub fn breakers(console: &Console) -> Vec<Row> {
    each_host(console, |host| {
        let state = match host.breaker {
            BreakerState::Closed => "closed",
            BreakerState::HalfOpen => "half-open",
            BreakerState::Open(_) => "open",
        };
        row![host.name, state, yes_or_no(host.forced_open.is_some()), yes_or_no(host.is_up)]
    })
}

pub fn hosts(console: &Console) -> Vec<Row> {
    each_host(console, |host| {
        let cells = [
            row![host.name, host.address, host.role, host.timeline, host.lag, yes_or_no(host.is_up)],
            row![yes_or_no(host.is_in_use), host.connections, host.budget, host.instances],
        ];
        cells.concat()
    })
}

pub fn shapes(console: &Console) -> Vec<Row> {
    let shape_row = |(database, shape): (String, crate::sql::ShapeUse)| {
        row![database, shape.label, shape.runs, shape.backend_time, shape.backend_time.div_f64(shape.runs as f64)]
    };
    console.frontend.pools.busiest_shapes(SHAPES_SHOWN).into_iter().map(shape_row).collect()
}

pub fn cache(console: &Console) -> Vec<Row> {
    let contents = console.frontend.cache.contents();
    let pool_row = |pool: &Arc<Pool>| {
        let held = contents.get(&pool.id).copied().unwrap_or_default();
        row![&pool.database, &pool.server_user, held.entries, held.expired, held.bytes]
    };
    console.frontend.pools.all().iter().map(pool_row).collect()
}
