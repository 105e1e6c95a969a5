//! Makes many reads wait at once, for the tests of batching, merging and caching.

use crate::support::message::{Message, bind, describe, execute, parse, query, sync};
use crate::support::{Client, Database, Pooler, Replies, eventually, setup};

pub const BATCHED: &str = "pgsluice_batched_reads_total";
pub const MERGED: &str = "pgsluice_merged_reads_total";
pub const ADMITTED: &str = "pgsluice_transactions_total";

const SCHEMA: &str = "
    CREATE TABLE items (id int, label text); INSERT INTO items SELECT n, 'item ' || n FROM generate_series(0, 9) n;
    CREATE TABLE stock (n int); INSERT INTO stock VALUES (1);
    CREATE TABLE owned (tenant text); INSERT INTO owned VALUES ('0'), ('1');
    ALTER TABLE owned ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY by_tenant ON owned USING (tenant = current_setting('app.tenant'));
    CREATE SEQUENCE counter;
    CREATE FUNCTION draw() RETURNS bigint STABLE LANGUAGE sql AS $$ SELECT nextval('counter') $$;
    CREATE VIEW drawn AS SELECT draw();
    CREATE VIEW dice AS SELECT random();
";

/// With one thread, a read that a metric has counted is already waiting.
pub fn shop(settings: &str) -> (Database, Pooler) {
    let (database, pooler) = setup(&format!("threads: 1\n{settings}"));
    database.direct().run(SCHEMA);
    (database, pooler)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Simple,
    Unnamed,
    Named,
}

pub const PROTOCOLS: [Protocol; 3] = [Protocol::Simple, Protocol::Unnamed, Protocol::Named];

impl Protocol {
    /// Prepares the statement if the protocol does, and returns the request that runs it.
    pub fn request(self, client: &mut Client, sql: &str, parameter: &str) -> Vec<Message> {
        let parameters = &[parameter][..sql.contains("$1").into()];
        let run = |name| vec![bind("", name, parameters), describe(b'P', ""), execute("", 0), sync()];
        match self {
            Self::Simple => vec![query(sql.replace("$1", &format!("'{parameter}'")))],
            Self::Unnamed => [vec![parse("", sql)], run("")].concat(),
            Self::Named => {
                let name = format!("s{}", rand::random::<u32>());
                client.exchange(&[parse(&name, sql), describe(b'S', &name), sync()]).ok();
                run(&name)
            }
        }
    }
}

pub struct Herd {
    pub clients: Vec<Client>,
    pub requests: Vec<Vec<Message>>,
}

impl Herd {
    pub fn of(pooler: &Pooler, size: usize) -> Self {
        Self { clients: (0..size).map(|_| pooler.connect()).collect(), requests: Vec::new() }
    }

    /// Each client's parameter is its number.
    pub fn asking(mut self, protocol: Protocol, sql: &str) -> Self {
        let request = |(number, client): (usize, _)| protocol.request(client, sql, &number.to_string());
        self.requests = self.clients.iter_mut().enumerate().map(request).collect();
        self
    }

    /// Sends the requests in order, each once `metric` has counted the one before.
    pub fn send(&mut self, pooler: &Pooler, metric: &str) {
        let mut count = pooler.metric(metric);
        for (client, request) in self.clients.iter_mut().zip(&self.requests) {
            client.send(request);
            count += 1.0;
            eventually("a read waits", || pooler.metric(metric) >= count);
        }
    }

    /// Sends the requests while the only backend is taken, and returns the client that has it.
    pub fn queue(&mut self, pooler: &Pooler) -> Client {
        let holder = hold_backend(pooler);
        self.send(pooler, ADMITTED);
        holder
    }

    pub fn replies(&mut self) -> Vec<Replies> {
        self.clients.iter_mut().map(|client| client.until(b'Z')).collect()
    }

    pub fn stampede(&mut self, pooler: &Pooler) -> Vec<Replies> {
        self.queue(pooler).run("COMMIT");
        self.replies()
    }
}

pub fn values(replies: Vec<Replies>) -> Vec<String> {
    replies.into_iter().map(Replies::value).collect()
}

pub fn hold_backend(pooler: &Pooler) -> Client {
    let mut holder = pooler.connect();
    holder.run("BEGIN; SELECT 1");
    holder
}

/// Reads of the table block until the client is dropped.
pub fn lock(database: &Database, table: &str) -> Client {
    let mut locker = database.direct();
    locker.run(&format!("BEGIN; LOCK {table}"));
    locker
}

pub fn await_blocked(database: &Database, count: usize) {
    database.await_processes(count, "wait_event_type = 'Lock'");
}

pub fn kill_blocked(database: &Database) {
    await_blocked(database, 1);
    let blocked = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    database.superuser().run(&format!("SELECT pg_terminate_backend(pid, 20000) {blocked}"));
}
