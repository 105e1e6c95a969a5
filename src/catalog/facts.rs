//! Asks the server what some names mean.

use std::sync::Arc;

use crate::backend::{Failure, Login};
use crate::server::{Identity, Service};
use crate::sql::{Effects, Name, Usage, Verdict, scan_routine};

/// With more sequences than this under one name, as with a schema for each tenant, `search_path` picks among them.
const MAX_QUALIFIED_SEQUENCES: usize = 4;
const STATEMENT: &str = "pgsluice_lookup";
/// The time limit keeps a slow lookup from passing for a silent server.
const SETTINGS: &str = "SET LOCAL search_path = pg_catalog; SET LOCAL client_encoding = 'UTF8'; SET LOCAL jit = off; \
    SET LOCAL standard_conforming_strings = on; SET LOCAL plan_cache_mode = force_generic_plan; \
    SET LOCAL lock_timeout = 100; SET LOCAL statement_timeout = 900";

/// What using one name does directly, and the names that it leads to.
#[derive(Debug, Default)]
pub struct Fact {
    pub verdict: Verdict,
    pub leads_to: Vec<Name>,
}

/// One fact for each name.
pub async fn fetch(service: &Arc<Service>, login: &Arc<Login>, names: &[Name]) -> Result<Vec<Fact>, Failure> {
    let mut errand = service.errand(login, Identity::Anyone).await?;
    // Planning the lookup costs far more than running it.
    if !errand.backend().statements.borrowed.contains_key(STATEMENT.as_bytes()) {
        let text = include_str!("lookup.sql");
        errand.run(&format!("{SETTINGS}; PREPARE {STATEMENT}(text[], int[]) AS {text}")).await?.succeeded()?;
        errand.backend().statements.borrowed.insert(STATEMENT.as_bytes().into(), None);
    }
    let list = |item: fn(&Name) -> String| names.iter().map(item).collect::<Vec<_>>().join(",");
    let texts = list(|name| format!("\"{}\"", hex::encode(name.text.as_bytes())));
    let usages = list(|name| (name.usage as u8).to_string());
    let outcome = errand.run(&format!("{SETTINGS}; EXECUTE {STATEMENT}('{{{texts}}}', '{{{usages}}}')")).await?;
    drop(errand);

    let mut rows = vec![Vec::new(); names.len()];
    for row in outcome.succeeded()?.rows {
        if let Ok([position, kind, subject, detail]) = <[String; 4]>::try_from(row)
            && let Some(rows) =
                position.parse::<usize>().ok().and_then(|position| rows.get_mut(position.checked_sub(1)?))
        {
            rows.push([kind, subject, detail]);
        }
    }
    Ok(rows.iter().map(|rows| Fact::from_rows(rows)).collect())
}

impl Fact {
    fn from_rows(rows: &[[String; 3]]) -> Self {
        let mut fact = Self::default();
        let is_qualified = rows.iter().filter(|[kind, ..]| kind == "sequence").count() <= MAX_QUALIFIED_SEQUENCES;
        for [kind, subject, detail] in rows {
            match &**kind {
                "impure" => fact.verdict.effects |= Effects::IMPURE,
                "folds" => fact.verdict.effects |= Effects::FOLDS,
                "partitioned" => fact.verdict.effects |= Effects::PARTITIONED,
                "builtin" => {
                    fact.verdict.effects |= Effects::of_function(subject) - Effects::PINS;
                    if detail == "v" {
                        fact.verdict.effects |= Effects::IMPURE;
                    }
                }
                "sequence" if is_qualified => fact.verdict.add_sequence(&format!("{detail}.{subject}")),
                "sequence" => fact.verdict.add_sequence(subject),
                "name" | "body" if subject.is_empty() => {}
                "name" => {
                    let usage = match &**detail {
                        "0" => Usage::Mention,
                        "1" => Usage::Call,
                        "2" => Usage::Write,
                        _ => Usage::Insert,
                    };
                    fact.leads_to.push(Name { text: (**subject).into(), usage });
                }
                "body" => {
                    let (verdict, names) = scan_routine(subject.as_bytes());
                    fact.verdict.merge(&verdict);
                    fact.leads_to.extend(names);
                }
                _ => fact.verdict.merge(&Verdict::opaque()),
            }
        }
        fact.leads_to.sort_unstable();
        fact.leads_to.dedup();
        fact
    }
}
