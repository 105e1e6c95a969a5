//! What the visitors do. Each checks that every answer is its own.

use rand::prelude::*;

use super::visitor::{Mishap, Visitor};
use crate::support::message::*;

pub const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, amount bigint); INSERT INTO accounts SELECT generate_series(0, 999), 0;
    CREATE TABLE tellers (id int PRIMARY KEY, amount bigint); INSERT INTO tellers SELECT generate_series(0, 49), 0;
    CREATE TABLE branches (id int PRIMARY KEY, amount bigint); INSERT INTO branches SELECT generate_series(0, 4), 0;
    CREATE TABLE history (id bigserial, token bigint, amount bigint);
    CREATE TABLE labels AS SELECT id, 'label ' || id AS label FROM generate_series(0, 99) id;
    CREATE TABLE secrets AS SELECT tenant::text FROM generate_series(0, 99) tenant;
    ALTER TABLE secrets ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY by_tenant ON secrets USING (tenant = current_setting('app.tenant'));
";

type Role = fn(&mut Visitor, &mut Tally) -> Result<(), Mishap>;

pub const ROLES: [Role; 6] = [transfer, read_as_tenant, read_labels, listen, read_labels, read_in_transactions];

#[derive(Default)]
pub struct Tally {
    pub checks: usize,
    pub acknowledged: Vec<u64>,
    /// Transfers whose commit was never sent whole.
    pub unfinished: Vec<u64>,
}

impl Tally {
    pub fn add(mut self, other: Self) -> Self {
        self.checks += other.checks;
        self.acknowledged.extend(other.acknowledged);
        self.unfinished.extend(other.unfinished);
        self
    }

    #[track_caller]
    fn check(&mut self, seen: String, expected: String) {
        assert_eq!(seen, expected);
        self.checks += 1;
    }
}

/// TPC-B, in a transaction block or as one pipeline.
fn transfer(visitor: &mut Visitor, tally: &mut Tally) -> Result<(), Mishap> {
    visitor.arrive(&[query(";")])?;
    let (token, amount) = (visitor.random.random::<u64>() >> 1, visitor.random.random_range(-999..999));
    let mut statements = Vec::from([("accounts", 1000), ("tellers", 50), ("branches", 5)].map(|(table, rows)| {
        format!("UPDATE {table} SET amount = amount + {amount} WHERE id = {}", visitor.random.random_range(0..rows))
    }));
    statements.push(format!("INSERT INTO history (token, amount) VALUES ({token}, {amount}) RETURNING id"));
    let requests: Vec<Vec<Message>> = if visitor.random.random() {
        let all = ["BEGIN"].into_iter().chain(statements.iter().map(String::as_str)).chain(["COMMIT"]);
        all.map(|sql| vec![query(sql)]).collect()
    } else {
        vec![statements.iter().map(|sql| extended(sql, &[])).chain([sync()]).collect()]
    };
    let mut ids = Vec::new();
    for (request, number) in requests.iter().zip(1..) {
        let replies = visitor.ask(request).inspect_err(|mishap| {
            tally.unfinished.extend((number < requests.len() || *mishap == Mishap::HalfSent).then_some(token));
        })?;
        ids.extend(replies.rows());
    }
    tally.acknowledged.push(token);
    tally.check(visitor.ask(&[query("SELECT lastval()")])?.value(), ids.concat());
    Ok(())
}

fn read_as_tenant(visitor: &mut Visitor, tally: &mut Tally) -> Result<(), Mishap> {
    const SECRET: &str = "SELECT tenant FROM secrets";
    visitor.arrive(&[parse("secret", SECRET), sync()])?;
    let tenant = visitor.random.random_range(0..100);
    let set = [format!("SET app.tenant = '{tenant}'"), format!("SELECT set_config('app.tenant', '{tenant}', false)")];
    let set = query(set.choose(&mut visitor.random).unwrap());
    visitor.ask(&[set])?;
    let cached = query(format!("{SECRET} /* pgsluice: ttl=1s */"));
    let locked = query(format!("DO 'BEGIN PERFORM pg_advisory_lock_shared(1); END'; {SECRET}"));
    for read in [vec![run("secret", &[]), sync()], vec![extended(SECRET, &[]), sync()], vec![cached], vec![locked]] {
        tally.check(visitor.ask(&read)?.value(), tenant.to_string());
    }
    visitor.ask(&[query("SELECT pg_advisory_unlock_all()")]).map(drop)
}

/// Batched, merged and cached reads.
fn read_labels(visitor: &mut Visitor, tally: &mut Tally) -> Result<(), Mishap> {
    const LABEL: &str = "SELECT label FROM labels WHERE id = $1";
    visitor.arrive(&[parse("label", LABEL), sync()])?;
    for _ in 0..10 {
        let id = visitor.random.random_range(0..100).to_string();
        let request = match visitor.random.random_range(0..5) {
            4 => vec![extended("SELECT 'label ' || tenant FROM generate_series($1::int, $1) tenant", &[&id]), sync()],
            0 => vec![run("label", &[&id]), sync()],
            1 => vec![extended(LABEL, &[&id]), sync()],
            2 => vec![query(LABEL.replace("$1", &id))],
            _ => vec![extended(&format!("{LABEL} /* pgsluice: ttl=1s stale=2s */"), &[&id]), sync()],
        };
        tally.check(visitor.ask(&request)?.value(), format!("label {id}"));
    }
    Ok(())
}

/// As an ORM does. Its transaction is read-only, which no other visitor's may become.
fn read_in_transactions(visitor: &mut Visitor, tally: &mut Tally) -> Result<(), Mishap> {
    visitor.arrive(&[query(";")])?;
    for _ in 0..10 {
        let id = visitor.random.random_range(0..100);
        visitor.ask(&[query("BEGIN READ ONLY")])?;
        let label = visitor.ask(&[query(format!("SELECT label FROM labels WHERE id = {id}"))])?;
        tally.check(label.value(), format!("label {id}"));
        visitor.ask(&[query("ROLLBACK")])?;
    }
    Ok(())
}

/// While it stays connected, a listener gets each acknowledged notification once and in order.
fn listen(visitor: &mut Visitor, tally: &mut Tally) -> Result<(), Mishap> {
    let channel = format!("c{}", visitor.random.random::<u64>());
    let mut speaker = Visitor::new(visitor.endpoint.clone(), visitor.random.random::<u32>().into(), visitor.number);
    visitor.leave();
    visitor.arrive(&[query(format!("LISTEN {channel}"))])?;
    for number in 0..20 {
        speaker.arrive(&[query(";")])?;
        speaker.ask(&[query(format!("NOTIFY {channel}, '{number}'"))])?;
        tally.check(visitor.notification()?, format!("{channel}:{number}"));
    }
    Ok(())
}
