//! Plays a script in two databases at once, one of them through the pooler, and compares after every step.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use super::script::{CLIENTS, Kind, Part, Script, Step, may_pin};
use super::statements::SCHEMA;
use crate::support::message::{self, Message};
use crate::support::{Client, Database, Endpoint, Pooler, Postgres, Reply, VERIFIER};

pub struct Difference {
    pub step: usize,
    pub report: String,
}

/// Two databases with one owner.
pub struct Stage {
    database: Database,
    twin: String,
}

impl Stage {
    pub fn new() -> Self {
        let database = Postgres::shared().database();
        let twin = format!("{}_twin", database.name);
        let mut superuser = database.superuser();
        superuser.run(&format!("CREATE DATABASE {twin} OWNER {} TEMPLATE template0", database.name));
        ["a", "b"].into_iter().for_each(|suffix| _ = database.role(suffix));
        Self { database, twin }
    }

    pub fn play(&self, script: &Script, patience: Duration) -> Result<(), Difference> {
        self.database.await_processes(0, "true");
        let attribute = if script.is_superuser { "SUPERUSER" } else { "NOSUPERUSER" };
        self.database.superuser().run(&format!("ALTER ROLE {} {attribute}", self.database.name));
        for name in [&self.database.name, &self.twin] {
            let mut superuser = self.database.server.superuser(name);
            superuser.run("DROP SCHEMA IF EXISTS public, other CASCADE");
            superuser.run(&format!("SET ROLE {}; {SCHEMA}", self.database.name));
        }
        let batch = if script.is_batched { "always" } else { "true" };
        let settings = format!("pool: {{size: {}, mode: {}, batch: {batch}}}", script.pool_size, script.mode);
        let pooler = self.database.pooler_knowing(VERIFIER, &settings);
        let pooled = Endpoint { trickles: script.trickles, ..pooler.endpoint() };
        let direct = self.database.endpoint().with("database", &self.twin);
        let pair =
            |options| [direct.clone(), pooled.clone()].map(|to| Actor::new(to.with("options", options), patience));
        let pairs = script.options.iter().copied().map(pair).collect();
        let roles = format!("{}_", self.database.name);
        let needs_syncs = self.database.server.major_version() >= 18;
        let mut play = Play { pairs, pooler, roles, pool_size: script.pool_size, needs_syncs, last_tags: [0; CLIENTS] };
        let mut steps = script.steps.iter().enumerate();
        let outcome =
            steps.try_for_each(|(at, step)| play.step(step).map_err(|report| Difference { step: at, report }));
        let log = self.database.server.log();
        let crash = log.find("terminated by signal").map(|at| &log[at..]);
        if let (Some(crash), Err(Difference { step, report })) = (crash, &outcome) {
            let script = Script { steps: script.steps[..=*step].into(), ..script.clone() };
            panic!("{script}{report}\nPostgreSQL was {crash}");
        }
        let is_whole = script.steps.len() > 250;
        if outcome.is_ok() && script.is_batched && is_whole {
            assert!(play.pooler.metric("pgsluice_batched_reads_total") > 0.0, "nothing was batched");
        }
        outcome
    }
}

struct Play {
    /// Each client, directly and through the pooler.
    pairs: Vec<[Actor; 2]>,
    pooler: Pooler,
    roles: String,
    pool_size: usize,
    /// PostgreSQL 18 loses track of its transaction when a query follows an Execute with no Sync.
    needs_syncs: bool,
    last_tags: [u8; CLIENTS],
}

impl Play {
    fn step(&mut self, step: &Step) -> Result<(), String> {
        if step.kind == Kind::Resume && self.pairs[step.client][0].has_failed {
            return Ok(());
        }
        // One thread plays all the clients, so none may wait for another's backend.
        let others = (0..CLIENTS).filter(|other| *other != step.client);
        let (pinners, rest): (Vec<_>, Vec<_>) = others.partition(|other| may_pin(*other, self.pool_size));
        let mut finishing: Vec<_> = rest.into_iter().filter(|other| !self.pairs[*other][0].is_idle).collect();
        finishing.truncate((pinners.len() + finishing.len() + 1).saturating_sub(self.pool_size));
        if step.kind == Kind::Migrate {
            finishing = (0..CLIENTS).filter(|client| !self.pairs[*client][0].is_idle).collect();
        }
        for client in finishing {
            self.send(client, &[Part::Sync, Part::Query("COMMIT".into())])?;
        }
        self.send(step.client, &step.parts)?;
        if step.kind == Kind::Leave {
            self.leave(step.client);
        }
        Ok(())
    }

    fn send(&mut self, client: usize, parts: &[Part]) -> Result<(), String> {
        let mut messages = Vec::new();
        for message in parts.iter().flat_map(|part| part.messages(&self.roles)) {
            let last_tag = std::mem::replace(&mut self.last_tags[client], message[0]);
            if self.needs_syncs && message[0] == b'Q' && b"PBDECH".contains(&last_tag) {
                messages.push(message::sync());
            }
            messages.push(message);
        }
        let [direct, pooled] = &mut self.pairs[client];
        compare(client, "replies", &direct.exchange(&messages), &pooled.exchange(&messages))?;
        compare(client, "reported settings", &direct.client.reported, &pooled.client.reported)?;
        // Notifications come when they come. PostgreSQL has sent them all by the time it answers a Sync.
        for (client, [direct, pooled]) in self.pairs.iter_mut().enumerate().filter(|(_, pair)| pair[0].is_idle) {
            direct.exchange(&[message::sync()]);
            let (expected, pooled) = (&direct.client.notifications, &mut pooled.client);
            while pooled.notifications.len() < expected.len() {
                let reply = pooled.try_receive();
                if !reply.as_ref().is_ok_and(|reply| reply.tag == b'A') {
                    return Err(format!("client {client} got {reply:?} in place of the last of {expected:?}"));
                }
            }
            compare(client, "notifications", &by_channel(expected), &by_channel(&pooled.notifications))?;
        }
        Ok(())
    }

    /// Waits until the session's locks are gone.
    fn leave(&mut self, client: usize) {
        for actor in &mut self.pairs[client] {
            _ = actor.client.socket().shutdown(std::net::Shutdown::Write);
            actor.client.until_closed();
        }
        self.pooler.await_metric("pgsluice_clients", CLIENTS as u32 - 1);
        self.pairs[client].iter_mut().for_each(|actor| *actor = Actor::new(actor.endpoint.clone(), actor.patience));
    }
}

fn compare<T: PartialEq + std::fmt::Debug>(client: usize, what: &str, direct: &T, pooled: &T) -> Result<(), String> {
    if direct == pooled {
        return Ok(());
    }
    Err(format!("client {client}'s {what} differ\n  direct: {direct:?}\n  pooled: {pooled:?}"))
}

/// A transaction's notifications to a channel that it starts to listen to overtake its others.
fn by_channel(notifications: &VecDeque<String>) -> Vec<&String> {
    let mut sorted: Vec<_> = notifications.iter().collect();
    sorted.sort_by_key(|notification| notification.split(':').next());
    sorted
}

/// A client that knows which replies the protocol owes it.
struct Actor {
    endpoint: Endpoint,
    patience: Duration,
    client: Client,
    is_skipping: bool,
    is_idle: bool,
    has_failed: bool,
}

impl Actor {
    fn new(endpoint: Endpoint, patience: Duration) -> Self {
        let client = endpoint.connect();
        client.socket().set_read_timeout(Some(patience)).unwrap();
        Self { endpoint, patience, client, is_skipping: false, is_idle: true, has_failed: false }
    }

    fn exchange(&mut self, messages: &[Message]) -> Vec<String> {
        let mut transcript = Vec::new();
        let flush = messages.last().filter(|last| b"PBDEC".contains(&last[0])).map(|_| message::flush());
        let sent = self.client.try_send(&[messages, flush.as_slice()].concat());
        if let Err(error) = sent.and_then(|()| self.collect(messages, &mut transcript)) {
            transcript.push(format!("no reply: {error}"));
        }
        transcript
    }

    fn collect(&mut self, messages: &[Message], transcript: &mut Vec<String>) -> io::Result<()> {
        let mut tags = messages.iter().map(|message| message[0]);
        while let Some(tag) = tags.next() {
            let last_replies: &[u8] = match tag {
                b'S' => b"Z",
                _ if self.is_skipping => continue,
                b'Q' => b"Z",
                b'P' => b"1E",
                b'B' => b"2E",
                b'C' => b"3E",
                b'D' => b"TnE",
                b'E' => b"CIsE",
                _ => continue,
            };
            loop {
                let reply = self.client.try_receive()?;
                transcript.extend(comparable(&reply));
                if reply.tag == b'G' {
                    tags.find(|tag| b"cf".contains(tag));
                } else if last_replies.contains(&reply.tag) {
                    (self.is_skipping, self.is_idle) = (reply.tag == b'E', reply.tag == b'Z' && reply.body == b"I");
                    if reply.tag == b'Z' {
                        self.has_failed = reply.body == b"E";
                    }
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Leaves out what differs between any two databases, and what is compared as a state.
fn comparable(reply: &Reply) -> Option<String> {
    Some(match reply.tag {
        b'S' | b'A' => return None,
        b'E' | b'N' => ['S', 'C', 'M', 'D', 'H', 'P'].map(|kind| reply.field(kind)).join(" ").trim_end().into(),
        b'T' => {
            let (mut rest, mut columns) = (&reply.body[2..], Vec::new());
            while let Some(end) = rest.iter().position(|byte| *byte == 0) {
                // After the name come the table's OID and the column's number, and then the type.
                columns.push(format!("{}:{}", rest[..end].escape_ascii(), hex::encode(&rest[end + 7..end + 19])));
                rest = &rest[end + 19..];
            }
            format!("T({})", columns.join(" "))
        }
        _ => format!("{reply:?}"),
    })
}
