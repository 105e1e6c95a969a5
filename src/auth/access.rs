//! The rules and secrets that one version of the settings gives, read and checked as a whole.

use std::sync::Arc;

use super::roster::Roster;
use crate::config::hba::{self, Applicant, Demand, Disk, Maps, Rule};
use crate::config::{AuthMethod, Config, Database};
use crate::protocol::{PgError, code};

pub struct Access {
    pub(super) policy: Arc<Policy>,
    pub(super) roster: Roster,
}

pub(super) struct Policy {
    pub config: Config,
    /// Empty without an hba_file.
    rules: Vec<Rule>,
    without_rules: Demand,
    pub maps: Maps,
}

impl Access {
    /// Whether two versions of the settings say different things about who may log in.
    pub fn differs(old: &Config, new: &Config) -> bool {
        let of_database =
            |entry: &Database| (entry.login.clone(), entry.user.clone(), entry.password.clone(), entry.auth.clone());
        (&old.auth, &old.users, &old.tls.ca) != (&new.auth, &new.users, &new.tls.ca)
            || !old.databases.values().map(of_database).eq(new.databases.values().map(of_database))
    }

    /// Reads and checks the files that these settings name, and changes nothing.
    pub fn read(config: &Config) -> Result<Self, String> {
        let auth = &config.auth;
        let policy = Policy {
            config: config.clone(),
            rules: auth.hba_file.as_ref().map(|path| hba::parse(path, &Disk)).transpose()?.unwrap_or_default(),
            without_rules: auth.method.into(),
            maps: auth.ident_file.as_ref().map(|path| Maps::parse(path, &Disk)).transpose()?.unwrap_or_default(),
        };
        let demands = policy.rules.iter().map(|rule| (&*rule.place, &rule.demand));
        for (place, demand) in demands.chain(policy.rules.is_empty().then_some(("auth.method", &policy.without_rules)))
        {
            if demand.certificate.is_some() && config.tls.ca.is_none() {
                return Err(format!("{place}: client certificates can only be checked with `tls.ca`"));
            }
            if let Some(map) = demand.map.as_ref().filter(|map| !policy.maps.contains(map)) {
                return Err(format!("{place}: there is no map `{}` in `auth.ident_file`", map.escape_debug()));
            }
        }
        let lookups = config.databases.values().map(|entry| &entry.auth);
        if lookups.clone().any(|lookup| lookup.query.is_some()) && lookups.clone().all(|lookup| lookup.user.is_none()) {
            return Err("`auth.query` needs an `auth.user` to run as".into());
        }
        Ok(Self { policy: Arc::new(policy), roster: Roster::read(config)? })
    }
}

impl Policy {
    /// What a client must show, unless it may not log in at all.
    pub fn demand(&self, applicant: &Applicant) -> Result<&Demand, PgError> {
        let (demand, rule) = match self.rules.iter().find(|rule| rule.matches(applicant)) {
            Some(rule) => (Some(&rule.demand), "pg_hba.conf rejects the connection"),
            None if self.rules.is_empty() => (Some(&self.without_rules), "auth.method rejects the connection"),
            None => (None, "no pg_hba.conf entry"),
        };
        demand.filter(|demand| demand.method != AuthMethod::Reject).ok_or_else(|| {
            let Applicant { address, user, database, .. } = applicant;
            let host = address.map_or("[local]".into(), |address| address.to_canonical().to_string());
            let target =
                if applicant.is_replication { "replication".into() } else { format!("database \"{database}\"") };
            let encryption = if applicant.is_tls { "SSL encryption" } else { "no encryption" };
            let message = format_args!("{rule} for host \"{host}\", user \"{user}\", {target}, {encryption}");
            PgError::fatal(code::INVALID_AUTHORIZATION, message)
        })
    }
}
