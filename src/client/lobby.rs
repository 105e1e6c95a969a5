//! The limits on newcomers: how many may be connected, and how fast they may log in.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use tokio::time::sleep;

use crate::admission::Gate;
use crate::config::{Config, LoginsConfig};
use crate::protocol::PgError;

pub struct Lobby {
    pub max_clients: usize,
    /// Above `max_clients`, to leave room for cancels, the console, and telling the rest why not.
    pub max_connections: usize,
    config: Arc<Config>,
    /// The overall gate under the empty name, and one for each database that sets its own.
    gates: HashMap<String, Arc<Gate>>,
    /// In a storm each user's logins form a line, and the lines take turns. Unknown users share the one with no name.
    lines: HashMap<String, tokio::sync::Mutex<()>>,
}

impl Lobby {
    /// Buckets that are the same as in the `old` one keep their state.
    pub fn new(config: Arc<Config>, max_clients: usize, max_connections: usize, old: Option<&Self>) -> Self {
        let (overall, max_waiting) = (&config.admission.logins, config.admission.queue.max_length);
        let gate = |(scope, logins): (&str, &LoginsConfig)| {
            let old = old.and_then(|old| old.gates.get(scope));
            Some((scope.into(), Gate::renew(old, "admission.logins", scope, logins.bucket()?, max_waiting)))
        };
        let own = config.databases.iter().map(|(name, entry)| (&**name, &entry.admission.logins));
        let users = config.databases.values().flat_map(|entry| config.users_of(entry)).cloned();
        Self {
            gates: own.filter(|(_, logins)| *logins != overall).chain([("", overall)]).filter_map(gate).collect(),
            lines: users.chain([String::new()]).map(|user| (user, Default::default())).collect(),
            max_clients,
            max_connections,
            config,
        }
    }

    /// The gate that logins to a database pass, if any, and its settings.
    pub fn gate(&self, database: &str) -> Option<(&Gate, &LoginsConfig)> {
        let overall = &self.config.admission.logins;
        match self.config.database(database).filter(|(_, entry)| entry.admission.logins != *overall) {
            Some((name, entry)) => Some((self.gates.get(name)?, &entry.admission.logins)),
            None => Some((self.gates.get("")?, overall)),
        }
    }

    pub fn shares_gate(&self, database: &str, other: &str) -> bool {
        self.gate(database).zip(self.gate(other)).is_some_and(|((one, _), (other, _))| std::ptr::eq(one, other))
    }

    /// A lone login waits for nothing. In a storm each newcomer first waits a random time, which breaks up the herd,
    /// and then takes its turn at the bucket.
    pub async fn pace(&self, database: &str, user: &str) -> Result<(), PgError> {
        let Some((gate, logins)) = self.gate(database).filter(|(gate, _)| !gate.try_pass()) else { return Ok(()) };
        let deadline = Instant::now() + self.config.admission.queue.max_wait;
        sleep(logins.jitter.mul_f64(rand::random())).await;
        gate.pass_in_turn(self.lines.get(user).or_else(|| self.lines.get("")), deadline).await.map_err(|refusal| {
            metrics::counter!("pgsluice_logins_refused_total", &refusal.labels()).increment(1);
            PgError::from(refusal).into_fatal()
        })
    }
}
