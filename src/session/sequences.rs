//! A client's `lastval` and `currval`.
//!
//! A backend cannot be given these values without changing the sequence, so they are read from the backend that drew
//! them, and written as constants into the statements that ask for them.

use std::fmt::Write;

use crate::protocol::PgError;
use crate::sql::{Edits, Effects, SequenceRead, Verdict, quote};

/// The values of the sequences that a client used longest ago are forgotten past this.
const MAX_SEQUENCES: usize = 256;
const LAST: &str = "last";

#[derive(Debug, Default)]
pub struct Sequences(Option<Box<Values>>);

#[derive(Debug, Default)]
struct Values {
    last: Option<i64>,
    /// By the sequence's OID, oldest first.
    current: Vec<(u32, i64)>,
}

impl Values {
    /// The last value, behind the checks that `lastval` makes, if the sequence that it came from is known.
    fn guarded(&self, last: i64) -> String {
        let sources: Vec<_> = self.current.iter().filter(|known| known.1 == last).map(|known| known.0).collect();
        if_readable(&sources, last)
    }
}

/// `value`, or the server's own error if each of these sequences is gone or may not be read.
fn if_readable(sequences: &[u32], value: i64) -> String {
    let value = format!("'{value}'::pg_catalog.int8");
    let Some(first) = sequences.first() else { return value };
    let is_readable = |oid| format!("pg_catalog.has_sequence_privilege('{oid}'::pg_catalog.oid, 'SELECT, USAGE')");
    let any = sequences.iter().map(is_readable).collect::<Vec<_>>().join(" OR ");
    format!("CASE WHEN {any} THEN {value} ELSE pg_catalog.currval('{first}') END")
}

impl Sequences {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The sequences whose values may have changed on a backend that ran statements with this verdict.
    fn suspects(&self, verdict: &Verdict) -> Vec<String> {
        let mut names: Vec<_> = verdict.sequences.iter().map(|name| quote::literal(name.as_bytes())).collect();
        // A name may have meant another sequence when it was used, so every known value is in doubt.
        if let Some(values) = &self.0 {
            names.extend(values.current.iter().map(|(oid, _)| format!("'{oid}'")));
        }
        names
    }

    /// A cheap query with a row for `record`, which fails unless every sequence in the verdict was advanced.
    pub fn quick_query(verdict: &Verdict) -> Option<String> {
        let mut query = format!("SELECT '{LAST}', pg_catalog.lastval()");
        for name in verdict.sequences.iter().map(|name| quote::literal(name.as_bytes())) {
            _ = write!(query, ", {name}::pg_catalog.regclass::pg_catalog.oid, pg_catalog.currval({name})");
        }
        (!is_unsure(verdict)).then_some(query)
    }

    /// A statement that cannot fail, and raises an INFO for `record` for each value that is defined.
    pub fn careful_query(&self, verdict: &Verdict) -> String {
        let body = format!(
            "DECLARE s pg_catalog.text; BEGIN \
             BEGIN RAISE INFO '{LAST} %', pg_catalog.lastval(); \
             EXCEPTION WHEN lock_not_available THEN RAISE INFO '{LAST} hidden'; \
             WHEN object_not_in_prerequisite_state THEN WHEN OTHERS THEN RAISE INFO '{LAST} hidden'; END; \
             FOREACH s IN ARRAY ARRAY[{}]::pg_catalog.text[] LOOP BEGIN \
             RAISE INFO '% %', s::pg_catalog.regclass::pg_catalog.oid, pg_catalog.currval(s::pg_catalog.regclass); \
             EXCEPTION WHEN lock_not_available THEN RAISE INFO '% hidden', s::pg_catalog.regclass::pg_catalog.oid; \
             WHEN OTHERS THEN END; END LOOP; END",
            self.suspects(verdict).join(", ")
        );
        format!("DO {}", quote::literal(body.as_bytes()))
    }

    pub fn record_notice(&mut self, notice: &PgError) {
        if notice.field(b'V') == Some(b"INFO") {
            self.record(notice.message().split(' '));
        }
    }

    /// Takes in pairs of a sequence and its value.
    pub fn record<'a>(&mut self, mut words: impl Iterator<Item = &'a str>) {
        while let (Some(sequence), Some(value)) = (words.next(), words.next()) {
            let values = self.0.get_or_insert_default();
            if sequence == LAST {
                values.last = value.parse().ok();
            } else if let Ok(oid) = sequence.parse() {
                values.current.retain(|known| known.0 != oid);
                values.current.drain(..values.current.len().saturating_sub(MAX_SEQUENCES - 1));
                values.current.extend(value.parse().map(|value| (oid, value)));
            }
        }
    }

    /// Replaces calls by constants, except where the statement, whose verdict is `own`, may change the value itself.
    /// A call that is left alone gives the client's own value or an error, since backends are handed on with none.
    pub fn substitute(&self, text: &[u8], reads: &[SequenceRead], own: &Verdict, edits: &mut Edits) {
        let Some(values) = self.0.as_ref().filter(|_| !is_unsure(own)) else { return };
        for read in reads {
            let alias = |name| if read.in_from { format!(" AS {name}") } else { String::new() };
            match (&read.sequence, values.last) {
                (None, Some(last)) if !own.effects.contains(Effects::SEQUENCES) => {
                    let constant = format!("(SELECT {} AS lastval){}", values.guarded(last), alias("lastval"));
                    edits.replace(read.call.clone(), constant);
                }
                (Some(argument), _) if !values.current.is_empty() => {
                    let mut before = "(SELECT CASE pgsluice_sequence::pg_catalog.oid".to_string();
                    for name in own.sequences.iter().map(|name| quote::literal(name.as_bytes())) {
                        _ = write!(
                            before,
                            " WHEN pg_catalog.to_regclass({name}) THEN pg_catalog.currval(pgsluice_sequence)"
                        );
                    }
                    for (oid, value) in &values.current {
                        _ = write!(before, " WHEN '{oid}' THEN {}", if_readable(&[*oid], *value));
                    }
                    before += " ELSE pg_catalog.currval(pgsluice_sequence) END AS currval FROM (SELECT (";
                    let after = format!(")::pg_catalog.regclass AS pgsluice_sequence) s){}", alias("currval"));
                    edits.replace(
                        read.call.clone(),
                        [before.as_bytes(), &text[argument.clone()], after.as_bytes()].concat(),
                    );
                }
                _ => {}
            }
        }
    }
}

fn is_unsure(verdict: &Verdict) -> bool {
    verdict.effects.intersects(Effects::OPAQUE | Effects::UNNAMED_SEQUENCE)
}
