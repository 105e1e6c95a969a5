//! The limits that span pools: transaction buckets, classes, and the counts of clients.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::classes::Class;
use super::headcount::Headcount;
use super::{Backends, Pool};
use crate::admission::Gate;
use crate::backend::Login;
use crate::config::{Config, Database};

#[derive(Clone, PartialEq, Eq, Hash)]
enum Scope {
    All,
    /// An entry of `databases`.
    Database(String),
    User(String),
}

#[derive(Default)]
pub(super) struct Rules {
    gates: HashMap<Scope, Arc<Gate>>,
    classes: Vec<Arc<Class>>,
    max_clients: HashMap<Scope, std::num::NonZeroUsize>,
    /// Kept with or without a limit, since a reload may bring one.
    headcounts: HashMap<Scope, Weak<Headcount>>,
}

impl Rules {
    /// Whatever has the same limits as in the `old` rules keeps its state.
    pub fn new(config: &Config, old: &Self) -> Self {
        let queue = &config.admission.queue;
        let overall = (Scope::All, &config.admission.transactions, queue, None);
        let databases = config.databases.iter().map(|(name, entry)| {
            (Scope::Database(name.clone()), &entry.admission.transactions, &entry.admission.queue, entry.max_clients)
        });
        let users = config
            .users
            .iter()
            .map(|(name, entry)| (Scope::User(name.clone()), &entry.admission.transactions, queue, entry.max_clients));
        let mut rules = Self { headcounts: old.headcounts.clone(), ..Self::default() };
        for (scope, transactions, queue, max_clients) in databases.chain(users).chain([overall]) {
            let (rule, name) = match &scope {
                Scope::All => ("admission.transactions", ""),
                Scope::Database(name) => ("the database's admission.transactions", &**name),
                Scope::User(name) => ("the user's admission.transactions", &**name),
            };
            let gate = |rate| Gate::renew(old.gates.get(&scope), rule, name, rate, queue.max_length);
            rules.gates.extend(transactions.bucket().map(|rate| (scope.clone(), gate(rate))));
            rules.max_clients.extend(max_clients.map(|most| (scope, most)));
        }
        for (class, number) in config.classes.iter().zip(1..) {
            let old = old.classes.iter().find(|old| old.config.name == class.name);
            rules.classes.push(Arc::new(Class::new(number, class, queue.max_length, old.map(|old| &**old))));
        }
        rules
    }

    pub fn pool(&mut self, user: &str, config: Database, login: Arc<Login>, backends: Arc<Backends>) -> Arc<Pool> {
        let (of_user, of_database) = (Scope::User(user.into()), Scope::Database(backends.entry_name.clone()));
        let gates = [&of_user, &of_database, &Scope::All].into_iter().filter_map(|scope| self.gates.get(scope));
        Arc::new(Pool {
            gates: gates.cloned().collect(),
            classes: self.classes.iter().filter(|class| class.is_open_to(&backends.database, user)).cloned().collect(),
            headcounts: [
                self.headcount(of_user, format!("user \"{user}\""), "the user's max_clients"),
                self.headcount(
                    of_database,
                    format!("database \"{}\"", backends.entry_name),
                    "the database's max_clients",
                ),
            ],
            user: user.into(),
            is_superseded: false.into(),
            superseded: Default::default(),
            config,
            login,
            backends,
        })
    }

    fn headcount(&mut self, scope: Scope, whose: String, rule: &'static str) -> Arc<Headcount> {
        let headcount = self.headcounts.get(&scope).and_then(Weak::upgrade).unwrap_or_else(|| {
            let headcount = Arc::new(Headcount::new(whose, rule));
            self.headcounts.retain(|_, known| known.strong_count() > 0);
            self.headcounts.insert(scope.clone(), Arc::downgrade(&headcount));
            headcount
        });
        headcount.set_limit(self.max_clients.get(&scope).copied());
        headcount
    }
}
