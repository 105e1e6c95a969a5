//! What a workload asks of the pooler and the server.

use std::num::NonZero;
use std::time::Duration;

pub const POOL_SIZE: usize = 20;
/// The name of both the role and its database.
pub const APP: &str = "bench";

/// Which connections are encrypted.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Tls {
    #[default]
    None,
    Clients,
    ClientsAndServer,
}

#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub tls: Tls,
    pub session_mode: bool,
    /// Peers get session mode and a pool of this size, as they cannot do the work in transaction mode.
    pub peer_sessions: Option<usize>,
    /// Further names for the database, each with a pool of its own.
    pub aliases: usize,
    pub unix_socket: bool,
    /// Added to each round trip to the server.
    pub delay: Option<Duration>,
    /// Use PostgreSQL's 4,096 SCRAM iterations. Otherwise there is one: the hashing falls on the client, and would
    /// take the cores that the pooler is being measured on.
    pub full_scram: bool,
    /// PostgreSQL cannot take this load without a pooler.
    pub poolers_only: bool,
}

impl Setup {
    pub fn databases(&self) -> Vec<String> {
        std::iter::once(APP.into()).chain((0..self.aliases).map(|n| format!("{APP}{n}"))).collect()
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}
