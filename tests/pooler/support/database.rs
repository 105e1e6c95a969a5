//! A database and a role that belong to one test.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{Client, Endpoint, Pooler, Postgres, eventually};

/// Of every role that the tests make.
pub const PASSWORD: &str = "secret";
/// For `PASSWORD`, with one round of hashing, which is slow in a debug build.
pub const VERIFIER: &str = "SCRAM-SHA-256$1:c2FsdA==$wN56iZgRmJc8bLR+mwOwuVJuCvu3CIrVguKdgdp7J6s=:ywJYVz0nm/y3tcyI3qXB89hBjaX1PJEJLUzrN3+/5aM=";

pub struct Database {
    pub server: Arc<Postgres>,
    /// Also the name of its owner, who is not a superuser.
    pub name: String,
}

impl Database {
    pub(super) fn create(server: Arc<Postgres>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test{}", COUNT.fetch_add(1, Relaxed));
        let mut superuser = server.superuser("postgres");
        superuser.run(&format!("CREATE ROLE {name} LOGIN CREATEDB REPLICATION PASSWORD '{VERIFIER}'"));
        superuser.run(&format!("CREATE DATABASE {name} OWNER {name} TEMPLATE template0"));
        Self { server, name }
    }

    /// A pooler for every database of the server, with these further settings.
    pub fn pooler(&self, settings: &str) -> Pooler {
        self.pooler_knowing(PASSWORD, settings)
    }

    /// The same, given `PASSWORD` or `VERIFIER`.
    pub fn pooler_knowing(&self, password: &str, settings: &str) -> Pooler {
        let (port, name) = (self.server.port, &self.name);
        let databases = format!("databases:\n  \"*\": {{host: 127.0.0.1, port: {port}}}");
        Pooler::start(&format!("{databases}\nusers:\n  {name}: {{password: '{password}'}}\n{settings}\n"), name)
    }

    /// The way to the server that goes around the pooler.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::tcp(self.server.port, &self.name, &self.name)
    }

    pub fn direct(&self) -> Client {
        self.endpoint().connect()
    }

    pub fn superuser(&self) -> Client {
        self.server.superuser(&self.name)
    }

    /// Makes a role that the owner may switch to, and returns its name.
    pub fn role(&self, suffix: &str) -> String {
        let role = format!("{}_{suffix}", self.name);
        self.superuser().run(&format!("CREATE ROLE {role} ROLE {}", self.name));
        role
    }

    /// How many of the owner's server processes meet a condition on `pg_stat_activity`.
    pub fn processes(&self, condition: &str) -> usize {
        let sql = format!("SELECT count(*) FROM pg_stat_activity WHERE usename = '{}' AND ({condition})", self.name);
        self.server.superuser("postgres").value(&sql).parse().unwrap()
    }

    #[track_caller]
    pub fn await_processes(&self, count: usize, condition: &str) {
        eventually(&format!("{count} processes have {condition}"), || self.processes(condition) == count);
    }
}
