//! The secrets that the settings and their files give.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use crate::backend::Secret;
use crate::config::{Config, Database, Password, Stamp, read_text, userlist};

type Secrets = HashMap<String, Arc<Secret>>;

#[derive(Default)]
pub struct Roster {
    /// From `users`, or else the userlist.
    users: Secrets,
    /// Of the user in a database's URL, by the entry's name.
    in_urls: Secrets,
    /// Beside a database's forced `user`, by the entry's name.
    forced: Secrets,
    /// Under the method md5, most users get an md5 challenge rather than SCRAM, so a stranger must too.
    pub is_mostly_md5: bool,
    pub stamps: Vec<Stamp>,
}

/// Of each file of secrets.
pub fn stamps(config: &Config) -> Vec<Stamp> {
    let paths = config.users.values().filter_map(|user| user.password_file.as_ref()).chain(&config.auth.userlist);
    paths.map(Stamp::of).collect()
}

impl Roster {
    pub fn read(config: &Config) -> Result<Self, String> {
        let mut roster = Self { stamps: stamps(config), ..Self::default() };
        let named = |name: &String, password| (name.clone(), Arc::new(Secret::new(password)));
        if let Some(path) = &config.auth.userlist {
            let text = read_text(path).map_err(|cause| format!("{} {cause}", path.display()))?;
            for (name, password) in userlist::parse(&text).map_err(|cause| format!("{}, {cause}", path.display()))? {
                roster.users.insert(name, Arc::new(password.map(Secret::new).unwrap_or_default()));
            }
        }
        for (name, user) in &config.users {
            // A pipe can be read only once.
            let is_pipe = |path: &&Path| path.metadata().is_ok_and(|file| !file.is_file());
            let in_file =
                user.password_file.as_deref().filter(|path| !is_pipe(path)).map(userlist::read_password).transpose()?;
            roster.users.extend(in_file.or(user.password.clone()).map(|password| named(name, password)));
        }
        for (name, entry) in &config.databases {
            roster.in_urls.extend(entry.login.clone().map(|(_, password)| named(name, password)));
            roster.forced.extend(entry.password.clone().map(|password| named(name, password)));
        }
        let all = roster.users.values().chain(roster.in_urls.values());
        let by_md5 =
            all.clone().filter(|secret| matches!(secret.password, Some(Password::Plain(_) | Password::Md5(_))));
        roster.is_mostly_md5 = by_md5.count() * 2 > all.count();
        Ok(roster)
    }

    /// Takes over the secrets that have not changed, with their keys, and retires the rest.
    pub fn succeed(&mut self, old: &Self) {
        for (new, old) in
            [(&mut self.users, &old.users), (&mut self.in_urls, &old.in_urls), (&mut self.forced, &old.forced)]
        {
            for (name, old) in old {
                match new.get_mut(name).filter(|new| new.password == old.password) {
                    Some(same) => *same = old.clone(),
                    None => old.retire(),
                }
            }
        }
    }

    pub fn names(&self, entry: Option<&Database>) -> Vec<String> {
        let in_url = entry.and_then(Database::user_in_url);
        self.users.keys().chain(in_url).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// What a user must prove to enter a database.
    pub fn listed(&self, config: &Config, database: &str, user: &str) -> Option<Arc<Secret>> {
        let entry =
            config.database(database).filter(|(_, entry)| entry.user_in_url().is_some_and(|known| known == user));
        entry.and_then(|(name, _)| self.in_urls.get(name)).or_else(|| self.users.get(user)).cloned()
    }

    /// The console has no entry of its own, so any URL's user counts.
    pub fn listed_anywhere(&self, config: &Config, user: &str) -> Option<Arc<Secret>> {
        self.users
            .get(user)
            .cloned()
            .or_else(|| config.databases.keys().find_map(|name| self.listed(config, name, user)))
    }

    /// What a database's forced `user` logs in with.
    pub fn forced(&self, config: &Config, database: &str) -> Option<Arc<Secret>> {
        let (name, entry) = config.database(database)?;
        self.forced.get(name).cloned().or_else(|| self.listed(config, database, entry.user.as_ref()?))
    }
}
