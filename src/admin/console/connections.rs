//! The listings that join clients to backends: CLIENTS, SERVERS, SOCKETS, POOLS, QUEUES and PINS.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::table::{Cell, Row, row};
use super::{CONSOLE, Console};
use crate::client::{Registered, Visitor};
use crate::net::Origin;
use crate::pool::{Backends, Holder, Record};
use crate::protocol::startup::Replication;

/// A read in a batch has no backend of its own, and is answered sooner than this. So it does not count as waiting.
const NOTICEABLE_WAIT: Duration = Duration::from_millis(10);
/// The index of `state` in a client's or a server's row.
const STATE: usize = 4;

struct Client {
    registered: Registered,
    backend: Option<Arc<Record>>,
    wait: Option<Duration>,
}

/// What a pool's clients are doing.
#[derive(Default)]
struct Crowd {
    clients: usize,
    waiting: usize,
    longest_wait: Duration,
}

impl Console {
    fn clients(&self) -> Vec<Client> {
        let held = |record: Arc<Record>| match record.holder() {
            Holder::Client(pid) => Some((pid, record)),
            _ => None,
        };
        let mut backends: HashMap<_, _> = self.frontend.pools.records().into_iter().filter_map(held).collect();
        let mut clients = self.frontend.clients();
        clients.sort_by_key(|client| client.visitor.mailbox.presence.connected);
        let client = |registered: Registered| {
            let backend = backends.remove(&registered.visitor.mailbox.key.pid);
            let (since, is_busy) = registered.visitor.mailbox.presence.last_request();
            let wait = Some(since.elapsed()).filter(|wait| is_busy && backend.is_none() && *wait >= NOTICEABLE_WAIT);
            Client { registered, backend, wait }
        };
        clients.into_iter().map(client).collect()
    }

    /// One row for each pool.
    fn each_pool(&self, row: impl Fn(&crate::pool::Pool, &Crowd) -> Row) -> Vec<Row> {
        let key = |pool: &Backends| (pool.database.clone(), pool.server_user.clone());
        let mut crowds = HashMap::<_, Crowd>::new();
        for Client { registered, wait, .. } in self.clients() {
            let crowd = crowds.entry(key(&registered.pool)).or_default();
            crowd.clients += 1;
            crowd.waiting += usize::from(wait.is_some());
            crowd.longest_wait = crowd.longest_wait.max(wait.unwrap_or_default());
        }
        self.frontend.pools.all().iter().map(|pool| row(pool, &crowds.remove(&key(pool)).unwrap_or_default())).collect()
    }
}

fn pointer(id: i32) -> String {
    format!("0x{id:x}")
}

/// `addr`, `port`, `local_addr` and `local_port`.
fn ends(origin: Option<&Origin>) -> Row {
    let end = |address: Option<SocketAddr>| match address {
        Some(address) => row![address.ip().to_string(), address.port()],
        None => row![origin.map(|_| "unix"), Cell::Null],
    };
    [end(origin.and_then(Origin::remote)), end(origin.and_then(Origin::local))].concat()
}

fn cipher(origin: Option<&Origin>) -> String {
    origin.and_then(Origin::cipher).map(|cipher| cipher.to_string()).unwrap_or_default()
}

fn visitor_row(visitor: &Visitor, [user, database]: [&str; 2], wait: Option<Duration>, link: Option<i32>) -> Row {
    let (id, presence) = (visitor.mailbox.key.pid, &visitor.mailbox.presence);
    let state = if wait.is_some() { "waiting" } else { link.map_or("idle", |_| "active") };
    let settings = presence.settings.lock().clone();
    let application = settings.map(|settings| String::from_utf8_lossy(settings.application_name()).into_owned());
    let replication = match visitor.replication {
        None => "none",
        Some(Replication::Logical) => "logical",
        Some(Replication::Physical) => "physical",
    };
    let wait = wait.unwrap_or_default();
    [
        row!["C", user, database, replication, state],
        ends(Some(&visitor.origin)),
        row![presence.connected, presence.last_request().0, wait.as_secs(), wait.subsec_micros(), false],
        row![pointer(id), link.map(pointer).unwrap_or_default(), Cell::Null, cipher(Some(&visitor.origin))],
        row![application, Cell::Null, id],
    ]
    .concat()
}

pub fn clients(console: &Console) -> Vec<Row> {
    let client_row = |Client { registered: client, backend, wait }: &Client| {
        visitor_row(
            &client.visitor,
            [&client.pool.user, &client.pool.database],
            *wait,
            backend.as_ref().map(|record| record.id),
        )
    };
    let operator_row = |(visitor, user): &(Visitor, String)| visitor_row(visitor, [user, CONSOLE], None, None);
    console.clients().iter().map(client_row).chain(console.frontend.operators().iter().map(operator_row)).collect()
}

pub fn servers(console: &Console) -> Vec<Row> {
    let server_row = |record: &Arc<Record>| {
        let (pool, origin) = (record.pool.upgrade()?, record.origin.as_ref());
        let (state, link) = match record.holder() {
            Holder::Nobody => ("idle", String::new()),
            Holder::Pooler => ("active", String::new()),
            Holder::Client(pid) => ("active", pointer(pid)),
        };
        let cells = [
            row!["S", &pool.server_user, &pool.database, "none", state],
            ends(origin),
            row![record.connected, None::<Instant>, 0, 0, record.must_close()],
            row![pointer(record.id), link, record.pid, cipher(origin), Cell::Null, Cell::Null, record.id],
        ];
        Some(cells.concat())
    };
    console.frontend.pools.records().iter().filter_map(server_row).collect()
}

pub fn sockets(console: &Console) -> Vec<Row> {
    [clients(console), servers(console)].concat()
}

pub fn active_sockets(console: &Console) -> Vec<Row> {
    sockets(console).into_iter().filter(|row| row[STATE] != Cell::from("idle")).collect()
}

/// Cancels are not counted by pool, and no backend waits for a test.
pub fn pools(console: &Console) -> Vec<Row> {
    let pool_row = |names: Row, crowd: &Crowd, [leased, idle, connecting]: [usize; 3], mode: String| {
        let Crowd { clients, waiting, longest_wait } = *crowd;
        let cells = [
            names,
            row![clients - waiting, waiting, Cell::Null, Cell::Null, leased, Cell::Null, Cell::Null, idle, 0, 0],
            row![connecting, longest_wait.as_secs(), longest_wait.subsec_micros(), mode],
        ];
        cells.concat()
    };
    let mut rows = console.each_pool(|pool, crowd| {
        let (census, mode) = (pool.census(), pool.config.pool.mode.to_string());
        pool_row(row![&pool.database, &pool.server_user], crowd, [census.leased, census.idle, census.connecting], mode)
    });
    let operators = Crowd { clients: console.frontend.operators().len(), ..Crowd::default() };
    rows.push(pool_row(row![CONSOLE, CONSOLE], &operators, [0; 3], "statement".into()));
    rows
}

pub fn queues(console: &Console) -> Vec<Row> {
    console.each_pool(|pool, crowd| {
        let (census, queue) = (pool.census(), &pool.config.admission.queue);
        let rule = census.rule.or((crowd.waiting > 0).then_some("a bucket, a class, a pin or a shared read"));
        let cells = [
            row![&pool.database, &pool.server_user, crowd.waiting, census.waiting, rule, crowd.longest_wait],
            row![census.leased, census.limit, pool.size(), queue.max_length, queue.max_wait],
        ];
        cells.concat()
    })
}

pub fn pins(console: &Console) -> Vec<Row> {
    let pin_row = |Client { registered: client, backend, .. }: Client| {
        let backend = backend?;
        let (reason, since) = (*backend.pin.lock())?;
        let pool = &client.pool;
        Some(row![&pool.database, &pool.user, client.visitor.mailbox.key.pid, backend.pid, reason.label(), since])
    };
    console.clients().into_iter().filter_map(pin_row).collect()
}
