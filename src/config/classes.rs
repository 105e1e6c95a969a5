//! The operator's classes of requests.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use serde::Deserialize;

use super::schema::TransactionsConfig;
use super::value::{Auto, Given, PerSecond, SqlState, above_zero, given};
use crate::admission::OnOverload;
use crate::sql::Pattern;

#[derive(Clone, Debug)]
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
#[derive(Clone, Debug, Default)]
pub struct Matcher {
    pub user: Option<String>,
    pub database: Option<String>,
    /// A `*` at the end matches anything.
    pub application_name: Option<String>,
    pub statement: Option<Pattern>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassEntry {
    name: Given<String>,
    r#match: Option<MatchEntry>,
    weight: Option<Given<f64>>,
    rate: Option<Given<Option<PerSecond>>>,
    burst: Option<Given<Auto<NonZeroU32>>>,
    max_concurrency: Option<Given<NonZeroUsize>>,
    #[serde(default, deserialize_with = "above_zero")]
    max_wait: Option<Given<Duration>>,
    sqlstate: Option<Given<SqlState>>,
    on_overload: Option<Given<OnOverload>>,
    report_only: Option<Given<bool>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MatchEntry {
    user: Option<Given<String>>,
    database: Option<Given<String>>,
    application_name: Option<Given<String>>,
    statement: Option<Given<Pattern>>,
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
