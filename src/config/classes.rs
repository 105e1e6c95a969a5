//! The operator's classes of requests.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use super::schema::TransactionsConfig;
use super::setting::entries;
use super::value::{Auto, Given, PerSecond, SqlState, above_zero, given};
use crate::admission::OnOverload;
use crate::sql::Pattern;

#[derive(Clone, Debug, PartialEq)]
pub struct ClassConfig {
    pub name: String,
    /// `None` for a class that only a hint selects.
    pub matcher: Option<Matcher>,
    pub weight: f64,
    pub bucket: TransactionsConfig,
    pub max_concurrency: Option<NonZeroUsize>,
    pub max_wait: Option<Duration>,
    pub sqlstate: Option<String>,
    pub on_overload: OnOverload,
    pub report_only: bool,
}

/// Every part that is given must match.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matcher {
    pub user: Option<String>,
    pub database: Option<String>,
    /// A `*` at the end matches anything.
    pub application_name: Option<String>,
    pub statement: Option<Pattern>,
}

entries! {
    pub struct ClassEntry {
        /// For the hint `/* pgsluice: class=NAME */`, errors and metrics.
        name: Given<String>,
        /// Every part that is given must match. Without it, only a hint selects the class.
        r#match: Option<MatchEntry>,
        /// Its share of backend time; 1 unless set, as for requests in no class.
        weight: Option<Given<f64>>,
        /// Its transactions a second.
        rate: Option<Given<Option<PerSecond>>>,
        /// How many of its transactions may start at once; a tenth of the rate unless set.
        burst: Option<Given<Auto<NonZeroU32>>>,
        /// The most backends that it holds at once.
        max_concurrency: Option<Given<NonZeroUsize>>,
        /// `admission.queue.max_wait` unless set, or 1h with `on_overload: wait`.
        #[serde(default, deserialize_with = "above_zero")]
        max_wait: Option<Given<Duration>>,
        /// The code of its refusals; 55000 unless set.
        sqlstate: Option<Given<SqlState>>,
        /// Whether its requests wait or are refused under overload; `auto` unless set.
        on_overload: Option<Given<OnOverload>>,
        /// Only counts and logs what `rate` and `max_concurrency` would hold.
        report_only: Option<Given<bool>>,
    }

    struct MatchEntry {
        /// The client's user.
        user: Option<Given<String>>,
        /// The database name that the client asked for.
        database: Option<Given<String>>,
        /// A `*` at the end matches anything.
        application_name: Option<Given<String>>,
        /// A run of whole words of the statement, whatever their case and spacing.
        statement: Option<Given<Pattern>>,
    }
}

impl ClassEntry {
    pub fn resolve(&self) -> Result<ClassConfig, String> {
        let (name, weight) = (self.name.0.clone(), given(&self.weight).unwrap_or(1.0));
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
            return Err("a class's name is made of letters, digits, _ and -".into());
        }
        if !(0.001..=1000.0).contains(&weight) {
            return Err(format!("class `{name}`: its weight must be from 0.001 to 1000"));
        }
        Ok(ClassConfig {
            name,
            matcher: self.r#match.as_ref().map(|entry| Matcher {
                user: given(&entry.user),
                database: given(&entry.database),
                application_name: given(&entry.application_name),
                statement: given(&entry.statement),
            }),
            weight,
            bucket: TransactionsConfig {
                rate: given(&self.rate).flatten(),
                burst: given(&self.burst).unwrap_or(Auto(None)),
            },
            max_concurrency: given(&self.max_concurrency),
            max_wait: given(&self.max_wait),
            sqlstate: given(&self.sqlstate).map(|code| code.0),
            on_overload: given(&self.on_overload).unwrap_or(OnOverload::Auto),
            report_only: given(&self.report_only).unwrap_or(false),
        })
    }
}
