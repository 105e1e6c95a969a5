//! Makes a script from a seed.

use std::fmt;

use rand::prelude::*;

use super::statements::{COMMON, HIDDEN_RESET, MIGRATIONS, OPTIONS, PROBE, READS, TOPICS, Topic};
use crate::support::message::{self, Message};

pub const CLIENTS: usize = 4;
const STEPS: usize = 150;
const NAMES: &[&str] = &["", "", "a", "b", "c"];
const PORTALS: &[&str] = &["", "", "p"];

#[derive(Clone)]
pub struct Script {
    pub pool_size: usize,
    pub mode: &'static str,
    pub is_superuser: bool,
    /// The pooler gets requests a byte at a time, and so never sees one whole.
    pub trickles: bool,
    /// Every pure read goes in a batch.
    pub is_batched: bool,
    /// For each client.
    pub options: Vec<&'static str>,
    pub steps: Vec<Step>,
}

#[derive(Clone)]
pub struct Step {
    pub client: usize,
    pub kind: Kind,
    /// Sent in one write, with a Flush after them if they need one.
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    /// Every transaction is ended first.
    Migrate,
    /// Goes on with a portal, unless the transaction has failed: that can crash PostgreSQL.
    Resume,
    /// The client drops its connection afterwards, and logs in again.
    Leave,
}

#[derive(Clone)]
pub enum Part {
    Query(String),
    Parse(&'static str, String),
    Bind { portal: &'static str, statement: &'static str, has_parameter: bool },
    Describe(char, &'static str),
    Execute(&'static str, u32),
    Close(char, &'static str),
    Flush,
    Sync,
    Copy { is_extended: bool, data: &'static str, gives_up: bool },
}

impl Part {
    /// `roles` is what the names of roles start with.
    pub fn messages(&self, roles: &str) -> Vec<Message> {
        const COPY: &str = "COPY loaded FROM STDIN";
        vec![match *self {
            Self::Query(ref sql) => message::query(sql.replace("ROLE_", roles)),
            Self::Parse(name, ref sql) => message::parse(name, sql.replace("ROLE_", roles)),
            Self::Bind { portal, statement, has_parameter } => {
                message::bind(portal, statement, &["7"][..has_parameter.into()])
            }
            Self::Describe(kind, name) => message::describe(kind as u8, name),
            Self::Execute(portal, max_rows) => message::execute(portal, max_rows),
            Self::Close(kind, name) => message::close(kind as u8, name),
            Self::Flush => message::flush(),
            Self::Sync => message::sync(),
            Self::Copy { is_extended, data, gives_up } => {
                let end = if gives_up { message::copy_fail() } else { message::copy_done() };
                if !is_extended {
                    return vec![message::query(COPY), message::copy_data(data), end];
                }
                // Under a name of its own, so that nothing runs it again without data.
                let prepare = [message::close(b'S', "copy"), message::parse("copy", COPY)];
                let run = [message::bind("", "copy", &[]), message::execute("", 0), message::sync()];
                return [&prepare[..], &run, &[message::copy_data(data), end, message::sync()]].concat();
            }
        }]
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Query(sql) => write!(f, "Query({})", sql.replace(PROBE, "<probe>")),
            Self::Parse(name, sql) => write!(f, "Parse({name:?}, {})", sql.replace(PROBE, "<probe>")),
            Self::Bind { portal, statement, has_parameter } => {
                write!(f, "Bind({portal:?}, {statement:?}{})", if *has_parameter { ", 7" } else { "" })
            }
            Self::Describe(kind, name) => write!(f, "Describe({kind}, {name:?})"),
            Self::Execute(portal, max_rows) => write!(f, "Execute({portal:?}, {max_rows})"),
            Self::Close(kind, name) => write!(f, "Close({kind}, {name:?})"),
            Self::Flush => write!(f, "Flush"),
            Self::Sync => write!(f, "Sync"),
            Self::Copy { is_extended, data, gives_up } => {
                write!(f, "Copy({data:?}, extended: {is_extended}, gives up: {gives_up})")
            }
        }
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { pool_size, mode, is_superuser, trickles, .. } = self;
        writeln!(f, "a pool of {pool_size} in {mode} mode, superuser: {is_superuser}, trickles: {trickles}")?;
        for client in (0..CLIENTS).filter(|client| self.steps.iter().any(|step| step.client == *client)) {
            writeln!(f, "  client {client} has the options {:?}", self.options[client])?;
        }
        for Step { client, kind, parts } in &self.steps {
            let parts: Vec<_> = parts.iter().map(Part::to_string).collect();
            writeln!(f, "  {client} {kind:?}: {}", parts.join(" "))?;
        }
        Ok(())
    }
}

impl Script {
    pub fn generate(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let (mode, pool_size) = match random.random_range(0..10) {
            0 => ("session", CLIENTS + 1),
            _ => ("transaction", random.random_range(2..=3)),
        };
        let (is_superuser, trickles) = (random.random_bool(0.3), random.random_bool(0.1));
        // With a few topics at a time, statements meet the ones that they interact with.
        let topics = TOPICS.iter().enumerate().filter(|(at, _)| random.random_bool(if *at == 0 { 0.8 } else { 0.3 }));
        let topics = topics.map(|(_, topic)| topic).collect();
        let options = (0..CLIENTS).map(|_| *OPTIONS.choose(&mut random).unwrap()).collect();
        let mut author = Author { random, topics, client: 0, pool_size, mode };
        let mut steps: Vec<_> = (0..STEPS).flat_map(|_| author.steps()).collect();
        let probe = |client| Step { client, kind: Kind::Send, parts: vec![Part::Sync, Part::Query(PROBE.into())] };
        steps.extend((0..CLIENTS).map(probe));
        Self { pool_size, mode, is_superuser, trickles, is_batched: false, options, steps }
    }

    /// The same script, with whole requests for plain reads in all three protocols between its steps.
    pub fn generate_batched(seed: u64) -> Self {
        let script = Self::generate(seed);
        let (random, topics) = (StdRng::seed_from_u64(!seed), Vec::new());
        let mut author = Author { random, topics, client: 0, pool_size: script.pool_size, mode: script.mode };
        let mut steps = Vec::new();
        for step in script.steps {
            let client = step.client;
            if step.kind != Kind::Resume {
                steps.push(Step { client, kind: Kind::Send, parts: author.read() });
            }
            steps.push(step);
        }
        Self { mode: "transaction", trickles: false, is_batched: true, steps, ..script }
    }
}

/// One backend of the pool is never pinned.
pub fn may_pin(client: usize, pool_size: usize) -> bool {
    client + 1 < pool_size
}

fn reads_sequence(sql: &str) -> bool {
    sql.starts_with("SELECT lastval") || sql.starts_with("SELECT currval")
}

/// `docs/compatibility.md` lists how the rest differ under EXECUTE.
fn suits_sql_execute(sql: &str) -> bool {
    let is_plain = ["SELECT ", "INSERT ", "SET "].iter().any(|command| sql.starts_with(command));
    is_plain && !reads_sequence(sql) && !["DEFAULT", "shifting", "public.own"].iter().any(|word| sql.contains(word))
}

struct Author {
    random: StdRng,
    topics: Vec<&'static Topic>,
    client: usize,
    pool_size: usize,
    mode: &'static str,
}

impl Author {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    fn steps(&mut self) -> Vec<Step> {
        if self.random.random_bool(0.5) {
            self.client = self.random.random_range(0..CLIENTS);
        }
        let client = self.client;
        let resume = |portal| Step { client, kind: Kind::Resume, parts: vec![Part::Execute(portal, 2), Part::Sync] };
        let (kind, parts) = match self.random.random_range(0..100) {
            0..2 => {
                let resets = self.mode != "session" && self.random.random_bool(0.25);
                let template = if resets { HIDDEN_RESET } else { self.pick(MIGRATIONS) };
                (Kind::Migrate, vec![Part::Query(self.fill(template))])
            }
            2..4 => (Kind::Leave, self.group()),
            4..7 => return vec![resume("p")],
            7..10 => {
                let portal = self.pick(PORTALS);
                let bind = Part::Bind { portal, statement: "", has_parameter: false };
                let parse = Part::Parse("", "SELECT * FROM items ORDER BY id".into());
                let parts = vec![Part::Sync, parse, bind, Part::Execute(portal, 1), Part::Sync];
                return vec![Step { client, kind: Kind::Send, parts }, resume(portal)];
            }
            10..30 => (Kind::Send, (0..self.random.random_range(2..5)).flat_map(|_| self.group()).collect()),
            _ => (Kind::Send, self.group()),
        };
        vec![Step { client, kind, parts }]
    }

    fn group(&mut self) -> Vec<Part> {
        match self.random.random_range(0..100) {
            0..35 => vec![Part::Query(self.statement())],
            35..45 => {
                // In this order the pooler can restore what they need, as `docs/compatibility.md` says.
                let mut statements: Vec<_> = (0..self.random.random_range(2..5)).map(|_| self.statement()).collect();
                statements.retain(|sql| !sql.contains("; SELECT lastval"));
                statements.sort_by_key(|sql| (!reads_sequence(sql), !sql.starts_with("EXECUTE")));
                if statements.iter().any(|sql| sql.starts_with("EXECUTE")) {
                    statements.retain(|sql| sql != "SELEC" && !reads_sequence(sql));
                }
                vec![Part::Query(statements.join("; "))]
            }
            45..48 => vec![Part::Copy {
                is_extended: self.random.random(),
                data: self.pick(&["1\n2\n", "1\n2\n", "wrong\n"]),
                gives_up: self.random.random_bool(0.2),
            }],
            _ => {
                let mut parts: Vec<_> = (0..self.pick(&[1, 1, 1, 2, 3])).flat_map(|_| self.extended()).collect();
                parts.extend(self.random.random_bool(0.9).then_some(Part::Sync));
                parts
            }
        }
    }

    fn extended(&mut self) -> Vec<Part> {
        let (name, portal, sql) = (self.pick(NAMES), self.pick(PORTALS), self.statement());
        let execute = Part::Execute(portal, self.pick(&[0, 0, 0, 1, 2]));
        let bind = |portal, statement| Part::Bind { portal, statement, has_parameter: statement == "n" };
        // These would get 0A000 if they were kept while the session changes.
        // Describing a FETCH whose cursor has gone crashes PostgreSQL.
        if sql.contains('é') || sql.starts_with("EXECUTE") || sql.starts_with("FETCH") {
            return vec![Part::Close('S', "once"), Part::Parse("once", sql), bind(portal, "once"), execute];
        }
        let name = match name {
            _ if sql.contains("$1") => "n",
            "a" | "b" if !suits_sql_execute(&sql) => "c",
            _ => name,
        };
        let (parse, bound) = (Part::Parse(name, sql), bind(portal, name));
        match self.random.random_range(0..22) {
            0..4 => vec![parse, bound, execute],
            4..7 => vec![Part::Close('S', name), parse, bound, Part::Describe('P', portal), execute],
            7..12 => vec![bound, execute],
            12 => vec![parse],
            13 => vec![parse, Part::Describe('S', name)],
            14 => vec![Part::Describe('S', self.pick(&["c", "n"]))],
            15 => vec![self.pick(&[&bound, &Part::Describe('P', "p")]).clone()],
            16 => vec![parse, bound, Part::Flush, execute],
            17 => vec![Part::Close('S', name)],
            18 => vec![Part::Close('P', portal)],
            19 => vec![bound, Part::Execute(portal, 1), execute],
            20 => vec![Part::Parse("", "SELECT $1::int".into()), bind("", ""), Part::Sync, Part::Close('S', "")],
            _ => vec![Part::Flush],
        }
    }

    fn read(&mut self) -> Vec<Part> {
        let template = self.pick(READS);
        let sql = self.fill(template);
        let mut has_parameter = sql.contains("$1");
        let name = self.pick(&["", if has_parameter { "s" } else { "r" }]);
        let prepare = match self.random.random_range(0..10) {
            0..3 => return vec![Part::Query(sql)],
            3..6 if !name.is_empty() => vec![],
            3..8 => vec![Part::Close('S', name), Part::Parse(name, sql)],
            8 => vec![Part::Close('S', name), Part::Parse(name, sql), Part::Describe('S', name)],
            _ => vec![Part::Close('S', name), Part::Parse(name, sql), Part::Sync],
        };
        has_parameter ^= matches!(prepare.last(), Some(Part::Parse(..))) && self.random.random_bool(0.1);
        let bind = Part::Bind { portal: "", statement: name, has_parameter };
        let describe = self.random.random_bool(0.5).then_some(Part::Describe('P', ""));
        let execute = Part::Execute("", self.pick(&[0, 0, 0, 1]));
        prepare.into_iter().chain([bind]).chain(describe).chain([execute, Part::Sync]).collect()
    }

    fn statement(&mut self) -> String {
        let may_pin = may_pin(self.client, self.pool_size);
        let topic = self.topics.choose(&mut self.random).filter(|topic| may_pin || !topic.pins);
        let topic = topic.filter(|_| self.random.random_bool(0.7));
        let template = self.pick(topic.map_or(COMMON, |topic| topic.statements));
        self.fill(template)
    }

    fn fill(&mut self, template: &str) -> String {
        let mut sql = template.to_string();
        while let (Some(open), Some(close)) = (sql.find('{'), sql.find('}')) {
            let choice = self.pick(&sql[open + 1..close].split(',').collect::<Vec<_>>()).to_string();
            sql.replace_range(open..=close, &choice);
        }
        sql.replace('#', self.pick(&["1", "2", "3", "4"])).replace('@', &self.client.to_string())
    }
}
