//! Reads a `pgbouncer.ini` by turning it into our YAML, for `--config` and `pgsluice import` alike.
//!
//! Each setting is carried over or gets a note. One that is refused makes the YAML unusable until it is dealt with.

mod entries;
mod syntax;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::Ipv6Addr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::environment::literal;
use super::error::unknown;
use super::files::read_text;
use super::places::POOLER_PORT;
use super::schema::File;
use super::value::Value;
use syntax::{Ini, Keys, Line};
use table::{Fate, Unit};

pub use syntax::is_ini;
pub use table::{aliases, translate, words};

/// Those of PgBouncer's defaults that are not ours.
const DEFAULTS: [(&str, &str); 5] = [
    ("auth_type", "md5"),
    ("max_client_conn", "100"),
    ("pool_mode", "session"),
    ("query_wait_timeout", "120"),
    ("unix_socket_dir", "/tmp"),
];
const LARGEST_MESSAGE: usize = (1 << 30) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Refused,
    LeftOut,
    Changed,
    Unnecessary,
}

/// About a setting that is not carried over as it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub verdict: Verdict,
    place: String,
    name: String,
    why: String,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Refused => "is refused",
            Verdict::LeftOut => "is left out",
            Verdict::Changed => "is changed",
            Verdict::Unnecessary => "is unnecessary",
        };
        write!(f, "{}: {} {verdict}: {}", self.place, self.name, self.why)
    }
}

pub struct Import {
    pub yaml: String,
    /// The gravest first.
    pub notes: Vec<Note>,
}

impl Import {
    pub fn of(path: &Path) -> Result<Self, String> {
        let path = std::path::absolute(path).map_err(|cause| cause.to_string())?;
        Self::of_text(&read_text(&path)?, path.parent().unwrap_or(&path))
    }

    pub fn of_text(text: &str, folder: &Path) -> Result<Self, String> {
        let [mut general, databases, users, peers] = Ini::read(text, folder)?.sections;
        if databases.is_empty() {
            return Err("[databases] needs an entry, for example `app = host=127.0.0.1`".into());
        }
        for (name, value) in DEFAULTS {
            general.entry(name.into()).or_insert(Line { value: value.into(), place: "by default".into() });
        }
        let mut importer = Importer { tree: Json::Null, notes: Vec::new(), folder: folder.into(), general };
        importer.drop_unused();
        importer.entries(&databases, &users, &peers)?;
        importer.listen();
        importer.authentication();
        importer.process();
        let rest = std::mem::take(&mut importer.general);
        rest.iter().for_each(|(name, line)| importer.carry(&[], name, name, line));
        let Importer { mut tree, mut notes, .. } = importer;
        notes.sort_by_key(|note| note.verdict);
        let refused = refusals(&notes);
        if !refused.is_empty() {
            tree["not_imported"] = refused.into();
        }
        Ok(Self { yaml: to_yaml(&tree)?, notes })
    }

    /// Fails if anything was refused.
    pub fn complete(self) -> Result<Self, String> {
        let refused = refusals(&self.notes);
        if refused.is_empty() { Ok(self) } else { Err(refused.join("; ")) }
    }
}

fn refusals(notes: &[Note]) -> Vec<String> {
    notes.iter().filter(|note| note.verdict == Verdict::Refused).map(Note::to_string).collect()
}

pub fn to_yaml(tree: &Json) -> Result<String, String> {
    literal(&serde_saphyr::to_string(tree).map_err(|cause| cause.to_string())?)
}

struct Importer {
    tree: Json,
    notes: Vec<Note>,
    folder: PathBuf,
    /// What is left of [pgbouncer].
    general: Keys,
}

impl Importer {
    fn note(&mut self, verdict: Verdict, name: &str, line: &Line, why: impl Into<String>) {
        let note = Note { verdict, place: line.place.clone(), name: name.into(), why: why.into() };
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// The value, or else a refusal.
    fn accept<T>(&mut self, name: &str, line: &Line, value: Result<T, String>) -> Option<T> {
        value.map_err(|cause| self.note(Verdict::Refused, name, line, cause)).ok()
    }

    fn put(&mut self, path: &[&str], value: impl Into<Json>) {
        *path.iter().fold(&mut self.tree, |tree, key| &mut tree[key]) = value.into();
    }

    /// Checks the value as a file's would be, while its line is still known.
    fn set(&mut self, path: &[&str], name: &str, line: &Line, value: Result<Json, String>) {
        let check = |value: Json| File::of_one(path, value.clone()).map(|_| value).map_err(|cause| cause.to_string());
        if let Some(value) = self.accept(name, line, value.and_then(check)) {
            self.put(path, value);
        }
    }

    fn locate(&self, path: &str) -> String {
        syntax::locate(path, &self.folder).display().to_string()
    }

    /// Does with the setting `name` what the table says for `row`, in the entry at `prefix`.
    fn carry(&mut self, prefix: &[&str], name: &str, row: &str, line: &Line) {
        let is_off = ["", "0"].contains(&&*line.value);
        match table::fate(row) {
            Some(Fate::Carried(_, Unit::Path | Unit::Optional)) if line.value.is_empty() && prefix.is_empty() => {}
            Some(Fate::Carried(key, unit)) => {
                let text = if unit == Unit::Path { self.locate(&line.value) } else { line.value.clone() };
                self.set(&[prefix, &key.split('.').collect::<Vec<_>>()].concat(), name, line, unit.read(&text));
            }
            Some(Fate::Unnecessary(why)) => self.note(Verdict::Unnecessary, name, line, why),
            Some(Fate::LeftOut(_) | Fate::Refused(_)) if is_off => {
                self.note(Verdict::Unnecessary, name, line, "it is off")
            }
            Some(Fate::LeftOut(why)) => self.note(Verdict::LeftOut, name, line, why),
            Some(Fate::Refused(why)) => self.note(Verdict::Refused, name, line, why),
            Some(Fate::Combined) | None => {
                self.note(Verdict::Refused, name, line, unknown("setting", name, table::names()))
            }
        }
    }

    fn is(&self, name: &str, values: &[&str]) -> bool {
        let value = self.general.get(name).map_or("", |line| &line.value);
        values.iter().any(|word| word.eq_ignore_ascii_case(value))
    }

    fn drop(&mut self, names: &[&str], why: &str) {
        for name in names {
            if let Some(line) = self.general.remove(*name) {
                self.note(Verdict::Unnecessary, name, &line, why);
            }
        }
    }

    /// These have no effect in PgBouncer, and would have one here.
    fn drop_unused(&mut self) {
        if !self.is("auth_type", &["hba"]) {
            self.drop(&["auth_hba_file", "auth_ident_file"], "auth_type is not hba");
        }
        if self.is("client_tls_sslmode", &["", "disable"]) {
            let files = ["client_tls_ca_file", "client_tls_cert_file", "client_tls_key_file"];
            self.drop(&files, "client_tls_sslmode is disable");
        }
        if !self.is("server_tls_sslmode", &["verify-ca", "verify-full"]) {
            self.drop(&["server_tls_ca_file"], "with this server_tls_sslmode, PgBouncer verifies no certificate");
        }
        let limit = self.general.get("max_packet_size").and_then(|line| usize::parse(&line.value).ok());
        if limit.is_some_and(|limit| limit >= LARGEST_MESSAGE) {
            self.drop(&["max_packet_size"], "PostgreSQL's own limit is no higher");
        }
    }

    fn listen(&mut self) {
        let [hosts, port, folder] =
            ["listen_addr", "listen_port", "unix_socket_dir"].map(|name| self.general.remove(name));
        let port = port.and_then(|line| self.accept("listen_port", &line, NonZeroU16::parse(&line.value)));
        let port = port.map_or(POOLER_PORT, NonZeroU16::get);
        let mut addresses = Vec::new();
        if let Some(line) = &hosts {
            addresses.extend(words(&line.value).into_iter().flat_map(|host| match host {
                "*" => vec![format!("0.0.0.0:{port}"), format!("[::]:{port}")],
                _ if host.parse::<Ipv6Addr>().is_ok() => vec![format!("[{host}]:{port}")],
                _ => vec![format!("{host}:{port}")],
            }));
            self.set(&["listen"], "listen_addr", line, Ok(addresses.clone().into()));
        }
        let Some(line) = folder else { return };
        if line.value.is_empty() {
            if addresses.is_empty() {
                self.note(Verdict::Refused, "unix_socket_dir", &line, "without listen_addr, no client can connect");
            }
            return;
        }
        if addresses.is_empty() {
            self.put(&["unix_socket", "port"], port);
        }
        addresses.extend(self.accept("unix_socket_dir", &line, self.socket_folder(&line.value)));
        self.put(&["listen"], addresses);
    }

    fn socket_folder(&self, folder: &str) -> Result<String, String> {
        if folder.starts_with('@') { Err("abstract sockets are not supported".into()) } else { Ok(self.locate(folder)) }
    }

    fn authentication(&mut self) {
        // Except with `any`, PgBouncer lets in only the users that it has listed or can look up.
        self.put(&["auth", "allow_unlisted"], self.is("auth_type", &["any"]));
        let Some(line) = self.general.remove("auth_type") else { return };
        match &*line.value.to_lowercase() {
            "any" => {
                self.put(&["auth", "method"], "trust");
                self.note(Verdict::Changed, "auth_type", &line, "only admin_users and stats_users may use the console");
            }
            "hba" if self.is("auth_hba_file", &[""]) => {
                self.note(Verdict::Refused, "auth_type", &line, "hba needs an auth_hba_file");
            }
            "hba" => {}
            method @ ("pam" | "ldap") => {
                self.note(Verdict::Refused, "auth_type", &line, format!("{method} is not supported"))
            }
            _ => self.carry(&[], "auth_type", "auth_type", &line),
        }
    }

    fn process(&mut self) {
        let current = uzers::get_effective_username().unwrap_or_default();
        match self.general.remove("user") {
            Some(line) if line.value.is_empty() || current == *line.value => {
                self.note(Verdict::Unnecessary, "user", &line, "pgsluice runs as the user who starts it");
            }
            Some(line) => {
                let why = format!("pgsluice does not change its user: start it as {}", line.value);
                self.note(Verdict::Refused, "user", &line, why);
            }
            None => {}
        }
    }
}
