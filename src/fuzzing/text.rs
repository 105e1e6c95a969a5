//! Statements, commands and files.

use std::path::Path;

use super::parts;
use super::wire::check_own_error;
use crate::config::hba::{self, Applicant, Maps};
use crate::config::{self, Import};
use crate::protocol::Reported;
use crate::session::Sequences;
use crate::sql::{Dialect, Edits, Shapes, Sql, Verdict, scan_routine};

/// The first byte picks the dialect. The rest makes two texts that differ in the middle.
pub fn sql(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let mut reported = Reported::default();
    let encoding = ["UTF8", "LATIN1", "SJIS", "BIG5"][usize::from(choice & 3)];
    reported.update(format!("client_encoding\0{encoding}\0").as_bytes());
    reported
        .update(format!("standard_conforming_strings\0{}\0", if choice & 4 == 0 { "on" } else { "off" }).as_bytes());
    let ([start, one, other, end], dialect) = (parts(input), Dialect::of(&reported));
    let [one, other] = [one, other].map(|middle| [start, middle, end].concat());
    if other.contains(&0) || one.contains(&0) {
        return;
    }
    let (fresh, shapes) = (Shapes::default().analyse(&other, dialect), Shapes::default());
    shapes.analyse(&one, dialect).shape.label();
    // What is kept for one text of a shape must hold for any other.
    let known = shapes.analyse(&other, dialect);
    assert!(known.effects.contains(fresh.effects), "{known:?} {fresh:?}");
    // The name of a cursor or a savepoint means nothing in the catalog.
    let unknown = fresh.shape.names.iter().filter(|name| !known.shape.names.contains(name));
    assert!(unknown.count() <= usize::from(known.shape.label().contains("?name")), "{known:?} {fresh:?}");
    assert_eq!((known.shape.kind, known.lone()), (fresh.shape.kind, fresh.lone()));
    assert!(known.details.is_some() || fresh.details.is_none());
    rewrite(&other, &fresh, dialect);
    scan_routine(&other);
}

/// Makes every edit that the relay could.
fn rewrite(text: &[u8], sql: &Sql, dialect: Dialect) {
    let Some(details) = &sql.details else { return };
    let (mut sequences, mut edits) = (Sequences::default(), Edits::default());
    sequences.record(["last", "1", "16384", "1"].into_iter());
    sequences.substitute(text, &details.sequence_reads, &Verdict::default(), &mut edits);
    for command in &details.commands {
        assert!(!text[command.span.clone()].is_empty());
        edits.replace(command.span.end..command.span.end, "; SELECT");
    }
    edits.shifts(text, dialect.is_utf8()).original(text.len());
    edits.apply(text);
}

pub fn console(input: &[u8]) {
    if !input.contains(&0) {
        crate::admin::console::command::parse(input).err().iter().for_each(check_own_error);
    }
}

pub fn hba(input: &[u8]) {
    let [Ok(main), Ok(included)] = parts(input).map(str::from_utf8) else { return };
    let (path, files) = (Path::new("main"), [("main", main), ("more/a.conf", included)]);
    for address in [None, "10.0.0.1".parse().ok(), "::1".parse().ok()] {
        let applicant = Applicant { address, is_tls: true, database: "app", user: included, is_replication: false };
        hba::parse(path, &files).iter().flatten().for_each(|rule| _ = rule.matches(&applicant));
    }
    Maps::parse(path, &files).iter().for_each(|maps| _ = maps.allows(Some("m"), included, "app"));
}

pub fn userlist(input: &[u8]) {
    let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains('\r')) else { return };
    assert!(config::userlist::parse(text) == config::userlist::parse(&text.replace('\n', "\r\n")));
}

pub fn ini(input: &[u8]) {
    // It would read whichever file the input names.
    let Some(text) = str::from_utf8(input).ok().filter(|text| !text.contains("%include")) else { return };
    if let Ok(import) = Import::of_text(text, Path::new("/")) {
        serde_saphyr::from_str::<serde_json::Value>(&import.yaml).expect("an import is YAML");
    }
}
