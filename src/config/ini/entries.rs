//! The sections [databases], [users] and [peers], with the settings of [pgbouncer] that are defaults for them.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use regex_lite::Regex;
use serde_json::Value as Json;

use super::syntax::{Keys, Line};
use super::{Importer, Verdict, words};
use crate::config::error::unknown;
use crate::config::load::ANY_DATABASE;
use crate::config::places::{Host, POOLER_PORT, POSTGRES_PORT};
use crate::config::schema::PoolConfig;
use crate::config::value::Value;

/// These mean what they do in [pgbouncer].
const DATABASE_OVERRIDES: &str =
    "auth_dbname auth_query auth_user pool_mode query_wait_timeout reserve_pool reserve_pool_size server_lifetime";
const USER_OVERRIDES: &str =
    "client_idle_timeout idle_transaction_timeout pool_mode query_timeout reserve_pool_size transaction_timeout";
const LOOKUP: [&str; 3] = ["auth_user", "auth_query", "auth_dbname"];

/// What other entries need to know of a database.
struct Limits {
    server: Vec<String>,
    max_connections: Option<usize>,
}

impl Importer {
    pub(super) fn entries(&mut self, databases: &Keys, users: &Keys, peers: &Keys) -> Result<(), String> {
        let read = |keys: &Keys| -> Result<BTreeMap<_, _>, String> {
            keys.iter().map(|(name, line)| Ok((name.clone(), line.pairs()?))).collect()
        };
        let mut entries = read(databases)?;
        self.settle_lookups(&mut entries);
        let limits = entries.into_iter().map(|(name, pairs)| {
            let limits = self.database(&name, &databases[&name], pairs);
            (name, limits)
        });
        let limits = limits.collect();
        self.budgets(&limits);
        read(users)?.into_iter().for_each(|(name, pairs)| self.user(&name, pairs));
        if let Some((_, line)) = self.limit(&mut Keys::new(), "max_user_connections") {
            self.note_cap("max_user_connections", &line);
        }
        for (mut pairs, line) in read(peers)?.into_values().zip(peers.values()) {
            let mut all = self.tree["fleet"]["peers"].as_array().cloned().unwrap_or_default();
            all.extend(self.hosts(&mut pairs, line, POOLER_PORT).into_iter().map(Json::from));
            self.set(&["fleet", "peers"], "host", line, Ok(all.into()));
            if let Some(line) = pairs.remove("pool_size") {
                self.note(Verdict::Unnecessary, "pool_size", &line, "peers have no pools");
            }
            self.carry_overrides(&[], pairs, "", "host port pool_size");
        }
        for name in ["max_db_connections", "max_db_client_connections"] {
            self.general.remove(name);
        }
        Ok(())
    }

    /// A number of the entry's own, or else of [pgbouncer].
    fn number(&mut self, pairs: &mut Keys, name: &str, general: &str) -> Option<(usize, Line)> {
        let own = pairs.remove(name).filter(|line| line.value != "-1").map(|line| (name, line));
        let (name, line) = own.or(self.general.get(general).map(|line| (general, line.clone())))?;
        Some((self.accept(name, &line, usize::parse(&line.value))?, line))
    }

    /// For PgBouncer, a limit of zero is none.
    fn limit(&mut self, pairs: &mut Keys, name: &str) -> Option<(usize, Line)> {
        self.number(pairs, name, name).filter(|limit| limit.0 > 0)
    }

    fn carry_overrides(&mut self, prefix: &[&str], pairs: Keys, overrides: &str, others: &str) {
        for (name, line) in pairs {
            if overrides.split(' ').any(|known| known == name) {
                self.carry(prefix, &name, &name, &line);
            } else {
                let why = unknown("key", &name, others.split(' ').chain(overrides.split_whitespace()));
                self.note(Verdict::Refused, &name, &line, why);
            }
        }
    }

    fn hosts(&mut self, pairs: &mut Keys, entry: &Line, default_port: u16) -> Vec<String> {
        let port = pairs.remove("port").and_then(|line| self.accept("port", &line, NonZeroU16::parse(&line.value)));
        let port = port.map_or(default_port, NonZeroU16::get);
        let hosts = pairs.remove("host").or(self.general.get("unix_socket_dir").cloned());
        let hosts = hosts.map(|line| line.value).unwrap_or_default();
        // In PgBouncer, a host may be repeated to give it more weight.
        let mut seen = BTreeSet::new();
        let hosts = words(&hosts).into_iter().filter(|host| seen.insert(*host)).map(|host| match host.chars().next() {
            Some('@' | '.') => self.socket_folder(host),
            _ => Ok(host.into()),
        });
        let hosts = hosts.collect::<Result<Vec<_>, _>>().and_then(|hosts| match hosts.is_empty() {
            true => Err("it is needed when unix_socket_dir is empty".into()),
            false => Ok(hosts),
        });
        let hosts = self.accept("host", entry, hosts).unwrap_or_default();
        hosts.into_iter().map(|name| Host { name, port }.to_string()).collect()
    }

    /// PgBouncer looks users up only where there is an auth_user, and its auth_dbname names an entry.
    fn settle_lookups(&mut self, entries: &mut BTreeMap<String, Keys>) {
        let given = |keys: &Keys, name| keys.get(name).filter(|line| !line.value.is_empty()).cloned();
        let all = entries.clone();
        let mut unused = self.general.clone();
        for pairs in entries.values_mut() {
            let [user, query, dbname] = LOOKUP.map(|name| given(pairs, name).or(given(&self.general, name)));
            let own = LOOKUP.map(|name| (name, pairs.remove(name)));
            let Some(user) = user else {
                for (name, line) in own.into_iter().filter_map(|(name, line)| Some((name, line?))) {
                    self.note(Verdict::Unnecessary, name, &line, "there is no auth_user");
                }
                continue;
            };
            unused.clear();
            let dbname = dbname.and_then(|line| {
                let on_server = name_on_server(&all, &line.value, pairs);
                Some(Line { value: self.accept("auth_dbname", &line, on_server)?, ..line })
            });
            for (name, line) in LOOKUP.into_iter().zip([Some(user), query, dbname]) {
                let inherited = given(&self.general, "auth_user").and(given(&self.general, name));
                let line = line.filter(|line| inherited.is_none_or(|inherited| inherited.value != line.value));
                pairs.extend(line.map(|line| (name.into(), line)));
            }
        }
        if !unused.is_empty() {
            self.drop(&LOOKUP, "there is no auth_user");
        } else if given(&self.general, "auth_user").is_none() {
            self.general.retain(|name, _| !LOOKUP.contains(&&**name));
        }
    }

    fn database(&mut self, name: &str, entry: &Line, mut pairs: Keys) -> Limits {
        let at = |keys: &[&'static str]| [&["databases", name], keys].concat();
        if ["pgbouncer", "pgsluice"].contains(&name) {
            self.note(Verdict::Refused, name, entry, "this is the name of the console");
        }
        let server = self.hosts(&mut pairs, entry, POSTGRES_PORT);
        self.set(&at(&["hosts"]), "host", entry, Ok(server.clone().into()));
        if server.len() > 1 {
            self.put(&at(&["target"]), "any");
            let why = "any of the hosts may serve, as in PgBouncer; `target: primary` would follow a failover";
            self.note(Verdict::Changed, "host", entry, why);
        }
        if let Some(line) = pairs.remove("load_balance_hosts") {
            self.note(Verdict::LeftOut, "load_balance_hosts", &line, "`target` says which of the hosts serve");
        }
        if !pairs.contains_key("user") {
            if self.is("auth_type", &["any"]) {
                self.note(Verdict::Refused, name, entry, "with auth_type any, each database needs a user=");
            }
            if let Some(line) = pairs.remove("password") {
                self.note(Verdict::Unnecessary, "password", &line, "there is no user= beside it");
            }
        }
        pairs.retain(|key, line| key != "password" || !line.value.is_empty());
        for key in ["dbname", "user", "password", "application_name", "client_encoding", "datestyle", "timezone"] {
            let path = if ["dbname", "user", "password"].contains(&key) { at(&[key]) } else { at(&["settings", key]) };
            pairs.remove(key).into_iter().for_each(|line| self.set(&path, key, &line, Ok(line.value.clone().into())));
        }
        if let Some(line) = pairs.remove("connect_query")
            && let Some(settings) = self.accept("connect_query", &line, settings_in(&line.value))
        {
            settings.into_iter().for_each(|(key, value)| self.put(&["databases", name, "settings", &key], value));
            self.note(Verdict::Changed, "connect_query", &line, "no query is run; its SETs become `settings`");
        }
        if let Some((most, line)) = self.limit(&mut pairs, "max_db_client_connections") {
            self.put(&at(&["max_clients"]), most);
            if name == ANY_DATABASE {
                let why = "it counts the clients of all the databases that `*` serves together";
                self.note(Verdict::Changed, "max_db_client_connections", &line, why);
            }
        }
        let max_connections = self.database_pool(name, &mut pairs);
        let others = "host port dbname user password application_name client_encoding datestyle timezone connect_query \
            load_balance_hosts pool_size min_pool_size max_db_connections max_db_client_connections";
        self.carry_overrides(&at(&[]), pairs, DATABASE_OVERRIDES, others);
        Limits { server, max_connections }
    }

    /// Returns the database's limit on all of its pools together.
    fn database_pool(&mut self, name: &str, pairs: &mut Keys) -> Option<usize> {
        let inherited = self.number(&mut Keys::new(), "", "default_pool_size");
        let inherited = inherited.map_or(PoolConfig::default().size.get(), |size| size.0);
        let own = self.number(pairs, "pool_size", "");
        own.iter().for_each(|(_, line)| self.carry(&["databases", name], "pool_size", "default_pool_size", line));
        let size = own.map_or(inherited, |size| size.0);
        let has_own_min = pairs.contains_key("min_pool_size");
        if let Some((min, _)) =
            self.number(pairs, "min_pool_size", "min_pool_size").filter(|min| has_own_min || min.0 > size)
        {
            self.put(&["databases", name, "pool", "min"], min.min(size));
        }
        let (most, line) = self.limit(pairs, "max_db_connections")?;
        self.put(&["databases", name, "pool", "max_size"], most);
        self.note_cap("max_db_connections", &line);
        Some(most)
    }

    fn note_cap(&mut self, name: &str, line: &Line) {
        let why = "it caps each pool, as `pool.max_size`; pools together are bounded for each server, by `admission.server_budget`";
        self.note(Verdict::Changed, name, line, why);
    }

    /// Where every database of a server has a limit, their sum is the most that PgBouncer opens to it.
    fn budgets(&mut self, databases: &BTreeMap<String, Limits>) {
        let mut totals = BTreeMap::new();
        for (name, database) in databases {
            let most = database.max_connections.filter(|_| name != ANY_DATABASE);
            let total = totals.entry(&database.server).or_insert(Some(0_usize));
            *total = total.zip(most).map(|(total, most)| total.saturating_add(most));
        }
        for (name, database) in databases {
            if let Some(total) = totals[&database.server] {
                self.put(&["databases", name, "admission", "server_budget"], total);
            }
        }
    }

    fn user(&mut self, name: &str, mut pairs: Keys) {
        let at = |keys: &[&'static str]| [&["users", name], keys].concat();
        if let Some((most, _)) = self.limit(&mut pairs, "max_user_client_connections") {
            self.put(&at(&["max_clients"]), most);
        }
        if let Some(line) = pairs.remove("query_wait_timeout") {
            let why = "for one user, set `max_wait` in a class that matches the user";
            self.note(Verdict::LeftOut, "query_wait_timeout", &line, why);
        }
        if let Some((most, line)) = self.number(&mut pairs, "max_user_connections", "") {
            self.carry(&at(&[]), "max_user_connections", "max_user_connections", &line);
            if most > 0 {
                self.note_cap("max_user_connections", &line);
            }
        }
        if let Some((_, line)) = self.number(&mut pairs, "pool_size", "") {
            self.carry(&at(&[]), "pool_size", "default_pool_size", &line);
        }
        let others = "pool_size max_user_connections max_user_client_connections query_wait_timeout";
        self.carry_overrides(&at(&[]), pairs, USER_OVERRIDES, others);
    }
}

/// The database that the entry `name` leads to, which must be on the server of the entry `from`.
fn name_on_server(entries: &BTreeMap<String, Keys>, name: &str, from: &Keys) -> Result<String, String> {
    let entry = entries.get(name).or(entries.get(ANY_DATABASE)).ok_or(format!("[databases] has no `{name}`"))?;
    let value = |keys: &Keys, key| keys.get(key).map(|line| line.value.clone());
    let server = |keys| (value(keys, "host"), value(keys, "port").unwrap_or(POSTGRES_PORT.to_string()));
    if server(entry) != server(from) {
        return Err(format!("`{name}` is on another server, and users are only looked up on their database's own"));
    }
    Ok(value(entry, "dbname").unwrap_or(name.into()))
}

/// The settings of a query that does nothing else. A role is none of them, since a client could ask for another.
fn settings_in(query: &str) -> Result<Vec<(String, String)>, String> {
    let name = r"(?:([\w.]+)(?:\s*=\s*|\s+to\s+)|time\s+zone\s+)";
    let set = Regex::new(&format!(r#"(?i)^set\s+(?:session\s+)?{name}(?:'([^',\\"]*)'|((?:[\w.,\s-]|"\$user")+))$"#));
    let set = set.expect("the pattern is valid");
    let read = |statement| {
        let parts = set.captures(statement)?;
        let name = parts.get(1).map_or("timezone".into(), |name| name.as_str().to_lowercase());
        let value = match parts.get(2).map(|quoted| quoted.as_str()) {
            // In a list of names, a string is one name as it is written.
            Some(one) if name == "search_path" => format!("\"{one}\""),
            Some(quoted) => quoted.into(),
            None => Some(parts[3].to_lowercase()).filter(|bare| !["default", "local"].contains(&&**bare))?,
        };
        (!["role", "session_authorization"].contains(&&*name)).then_some((name, value))
    };
    let statements =
        query.split(';').map(str::trim).filter(|text| !text.is_empty() && !text.eq_ignore_ascii_case("select 1"));
    let settings = statements.map(read).collect::<Option<_>>();
    settings.ok_or("only `SET name = value` can be carried over; use ALTER ROLE or ALTER DATABASE for the rest".into())
}
