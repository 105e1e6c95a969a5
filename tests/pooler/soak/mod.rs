//! Every kind of client at once, under every kind of fault.
//!
//! `SOAK_SECONDS=1800 SEED=7 cargo test --release soak -- --nocapture` is the long version.

mod faults;
mod roles;
mod visitor;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rand::prelude::*;

use self::roles::{ROLES, SCHEMA, Tally};
use self::visitor::Visitor;
use crate::support::{Database, Pooler, Postgres, eventually};

const POOL_SIZE: usize = 6;
const SERVICE_CONNECTIONS: usize = 2;
const VISITORS: u64 = 20;

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Stops the visitors however the faults end.
struct Closing<'a>(&'a AtomicBool);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn nothing_is_lost_doubled_or_leaked_under_faults() {
    let (seed, end) = (variable("SEED", 1), Instant::now() + Duration::from_secs(variable("SOAK_SECONDS", 8)));
    let database = Postgres::start().database();
    database.direct().run(SCHEMA);
    // The server itself then watches the cap, at every connect.
    let limit = POOL_SIZE + SERVICE_CONNECTIONS;
    database.superuser().run(&format!("ALTER ROLE {} CONNECTION LIMIT {limit}", database.name));
    database.await_processes(0, "true");
    let pooler = database.pooler(&format!("min_threads: 2\npool: {{size: {POOL_SIZE}}}"));
    let (descriptors, is_over, mut memory) = (pooler.descriptors(), AtomicBool::new(false), Vec::new());

    let tally = std::thread::scope(|scope| {
        let closing = Closing(&is_over);
        let visit = |number| {
            let (mut visitor, is_over) = (Visitor::new(pooler.endpoint(), seed, number), &is_over);
            scope.spawn(move || {
                let (role, mut tally) = (ROLES[number as usize % ROLES.len()], Tally::default());
                while !is_over.load(Relaxed) || tally.checks == 0 {
                    _ = role(&mut visitor, &mut tally);
                }
                tally
            })
        };
        let visitors: Vec<_> = (0..VISITORS).map(visit).collect();
        let mut random = StdRng::seed_from_u64(seed);
        while Instant::now() < end && !visitors.iter().any(|visitor| visitor.is_finished()) {
            faults::inflict_each(&database, &pooler, &mut random);
            memory.push(pooler.memory_kib());
        }
        drop(closing);
        visitors.into_iter().map(|visitor| visitor.join().unwrap()).fold(Tally::default(), Tally::add)
    });

    database.await_processes(0, "state <> 'idle'");
    check_books(&database, &tally);
    assert!(!database.server.log().contains("too many connections"), "the cap was passed");
    check_resources(&pooler, descriptors, &memory);
    println!(
        "{} rounds of faults; {} transfers acknowledged, {} never finished; {} answers checked",
        memory.len(),
        tally.acknowledged.len(),
        tally.unfinished.len(),
        tally.checks
    );
}

fn check_books(database: &Database, tally: &Tally) {
    let mut auditor = database.superuser();
    let sums = ["accounts", "tellers", "branches", "history"]
        .map(|table| auditor.value(&format!("SELECT sum(amount) FROM {table}")));
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
    let tokens = auditor.run("SELECT token FROM history").rows();
    let distinct: HashSet<u64> = tokens.iter().map(|token| token.parse().unwrap()).collect();
    assert_eq!(distinct.len(), tokens.len(), "a transfer ran twice");
    assert!(!tally.acknowledged.is_empty());
    assert_eq!(tally.acknowledged.iter().find(|token| !distinct.contains(token)), None, "a commit was lost");
    assert_eq!(tally.unfinished.iter().find(|token| distinct.contains(token)), None, "half a transfer committed");
}

fn check_resources(pooler: &Pooler, descriptors: usize, memory: &[usize]) {
    for gauge in ["pgsluice_clients", "pgsluice_backends_leased", "pgsluice_pinned", "pgsluice_queue_length"] {
        pooler.await_metric(gauge, 0);
    }
    let for_the_server = 2 * (POOL_SIZE + SERVICE_CONNECTIONS);
    eventually("the descriptors are closed", || pooler.descriptors() <= descriptors + for_the_server);
    let peaks: Vec<_> = memory.chunks(memory.len().div_ceil(6)).filter_map(|part| part.iter().max()).collect();
    println!("descriptors: {descriptors}, then {}; peak KiB in each sixth: {peaks:?}", pooler.descriptors());
    // The first part is left out, since caches are still filling.
    if let [_, early, .., late] = peaks[..] {
        assert!(*late <= early + early / 4 + 4096, "memory grew: {peaks:?}");
    }
}
