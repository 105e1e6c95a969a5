//! What a statement can do, as far as its text and the catalog tell.

bitflags::bitflags! {
    /// A read with none of these but the `HARMLESS` is pure.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Effects: u32 {
        /// May write, lock, or answer differently on each call or backend.
        const IMPURE = 1;
        /// May leave values for `lastval` and `currval`.
        const SEQUENCES = 1 << 1;
        /// Advances a sequence that cannot be named in advance.
        const UNNAMED_SEQUENCE = 1 << 2;
        /// Runs code that cannot be seen into: the server must be asked what it left.
        const OPAQUE = 1 << 3;
        /// May take or release a session advisory lock, or open or close a held cursor.
        const HOLDINGS = 1 << 4;
        /// Visibly takes something that keeps the backend.
        const PINS = 1 << 5;
        /// Leaves state that no query shows and no reset clears.
        const TAINTS = 1 << 6;
        const LISTENS = 1 << 7;
        /// Changes the catalog.
        const DDL = 1 << 8;
        /// Finishes even if its client leaves.
        const MUST_FINISH = 1 << 9;
        const COPIES_IN = 1 << 10;
        /// Leaves a transaction block open.
        const BEGINS = 1 << 11;
        /// Changes a setting that decides how later statements are parsed.
        const PARSING = 1 << 12;
        /// Has a literal such as 'now', which is fixed when the statement is parsed.
        const PARSE_TIME_CLOCK = 1 << 13;
        /// Changes a setting where only `pg_settings` can tell whether it took effect.
        const UNSURE_SETTINGS = 1 << 14;
        /// Drops, renames or copies a database, which our idle connections to it would block.
        const NEEDS_DATABASE = 1 << 15;
        /// Reads a setting, which could be `application_name`.
        const READS_SETTINGS = 1 << 16;
        const NOTIFIES = 1 << 17;
        /// Changes the role, if only for the transaction.
        const IDENTITY = 1 << 18;
        /// Calls a user's function that is labelled immutable, so a kept plan may hold its result.
        const FOLDS = 1 << 19;
        /// Uses a table with partitions or children. Which of them it locks depends on its values and its plan.
        const PARTITIONED = 1 << 20;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Usage {
    /// As a table, a type, a column, or anything else.
    Mention,
    Call,
    /// As the target of UPDATE, DELETE or TRUNCATE.
    Write,
    /// As a target whose column defaults may be computed.
    Insert,
}

/// An unqualified name. It stands for everything so called in any schema, so it holds for every `search_path`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name {
    pub text: Box<str>,
    pub usage: Usage,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub effects: Effects,
    /// Settings that it may change for the session.
    pub settings: Vec<Box<str>>,
    /// Sequences that it may advance, as `regclass` reads them.
    pub sequences: Vec<Box<str>>,
}

/// More names than this in one transaction are not tracked one by one.
const MAX_NAMES: usize = 256;

impl Verdict {
    pub fn opaque() -> Self {
        Self { effects: Effects::OPAQUE | Effects::IMPURE, ..Self::default() }
    }

    pub fn merge(&mut self, other: &Self) {
        self.effects |= other.effects;
        other.settings.iter().for_each(|name| self.add_setting(name));
        other.sequences.iter().for_each(|name| self.add_sequence(name));
    }

    pub fn add_setting(&mut self, name: &str) {
        if !add(&mut self.settings, name) {
            self.effects |= Effects::TAINTS;
        }
    }

    pub fn add_sequence(&mut self, name: &str) {
        self.effects |= Effects::SEQUENCES | Effects::IMPURE;
        if !add(&mut self.sequences, name) {
            self.effects |= Effects::UNNAMED_SEQUENCE;
        }
    }

    /// Notes a call of `set_config`, which may never be reached.
    pub fn add_set_config(&mut self, name: &[u8], is_local: bool) {
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        self.effects |= Effects::IMPURE | Effects::of_setting(&name);
        if !is_local {
            self.add_setting(&name);
            if !name.contains('.') && !["role", "search_path", "application_name", "timezone"].contains(&&*name) {
                self.effects |= Effects::UNSURE_SETTINGS;
            }
        }
    }
}

fn add(names: &mut Vec<Box<str>>, name: &str) -> bool {
    let is_known = names.iter().any(|known| **known == *name);
    let fits = names.len() < MAX_NAMES;
    if !is_known && fits {
        names.push(name.into());
    }
    is_known || fits
}

impl Effects {
    pub const HARMLESS: Self = Self::READS_SETTINGS.union(Self::FOLDS).union(Self::PARTITIONED);

    /// The settings under which one text can parse to different constants.
    pub const PARSING_SETTINGS: &[&str] = &[
        "array_nulls",
        "backslash_quote",
        "client_encoding",
        "datestyle",
        "intervalstyle",
        "lc_monetary",
        "standard_conforming_strings",
        "timezone",
        "timezone_abbreviations",
        "transform_null_equals",
        "xmloption",
    ];

    pub fn of_setting(name: &str) -> Self {
        match name {
            "role" | "session_authorization" => Self::IDENTITY,
            "seed" => Self::TAINTS | Self::PINS,
            _ if Self::PARSING_SETTINGS.contains(&name) => Self::PARSING,
            _ => Self::empty(),
        }
    }

    /// What a built-in function does beyond what its volatility label admits.
    pub fn of_function(name: &str) -> Self {
        let effects = match name {
            "pg_advisory_lock" | "pg_advisory_lock_shared" | "pg_try_advisory_lock" | "pg_try_advisory_lock_shared" => {
                Self::HOLDINGS | Self::PINS
            }
            "pg_advisory_unlock" | "pg_advisory_unlock_shared" | "pg_advisory_unlock_all" => Self::HOLDINGS,
            "setseed"
            | "pg_backup_start"
            | "pg_start_backup"
            | "pg_replication_origin_session_setup"
            | "dblink_connect"
            | "dblink_connect_u" => Self::TAINTS | Self::PINS,
            // A slot may be temporary, and then belongs to the session.
            "pg_create_physical_replication_slot" | "pg_create_logical_replication_slot" => Self::TAINTS,
            "nextval" | "setval" => Self::SEQUENCES | Self::UNNAMED_SEQUENCE,
            "set_config" | "ts_stat" | "ts_rewrite" => Self::OPAQUE,
            _ if name.contains("_to_xml") => Self::OPAQUE,
            "pg_notify" => Self::NOTIFIES,
            "current_setting" => return Self::READS_SETTINGS,
            "pg_typeof" | "pg_size_pretty" | "pg_column_size" => return Self::empty(),
            "mxid_age" | "age" | "current_query" => Self::IMPURE,
            _ if ["pg_", "txid_", "inet_client_"].iter().any(|prefix| name.starts_with(prefix)) => Self::IMPURE,
            _ => return Self::empty(),
        };
        effects | Self::IMPURE
    }
}
