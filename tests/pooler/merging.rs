//! Identical reads that are waiting run once, and are never stale.

use std::collections::HashSet;

use crate::herd::{ADMITTED, Herd, MERGED, PROTOCOLS, Protocol, await_blocked, hold_backend, lock, shop, values};

const ONE_BACKEND: &str = "pool: {size: 1, batch: false}";

#[test]
fn a_stampede_of_a_statement_never_seen_before_runs_once() {
    let (_database, pooler) = shop("pool: {size: 1}");
    for (round, protocol) in PROTOCOLS.into_iter().enumerate() {
        let sql = format!("SELECT statement_timestamp() AS t{round} FROM stock");
        let times = values(Herd::of(&pooler, 6).asking(protocol, &sql).stampede(&pooler));
        assert_eq!(HashSet::<String>::from_iter(times).len(), 1, "{protocol:?}");
        assert_eq!(pooler.metric(MERGED), 5.0 * (round + 1) as f64);
    }
}

#[test]
fn a_read_does_not_join_one_that_began_before_a_commit() {
    let (database, pooler) = shop(ONE_BACKEND);
    for (n, protocol) in (1..).zip(PROTOCOLS) {
        // It takes its snapshot, and then blocks on a function's table.
        let mut direct = database.direct();
        direct.run("CREATE OR REPLACE FUNCTION late(int) RETURNS int STABLE LANGUAGE sql SET jit = off AS 'SELECT $1 FROM items LIMIT 1'");
        let sql = "SELECT late(n) FROM stock";
        let [mut early, mut late] = [(); 2].map(|()| Herd::of(&pooler, 2).asking(protocol, sql));
        let mut holder = early.queue(&pooler);
        direct.run("BEGIN; LOCK items");
        holder.run("COMMIT");
        await_blocked(&database, 1);
        database.direct().run("UPDATE stock SET n = n + 1");
        late.send(&pooler, ADMITTED);
        direct.run("COMMIT");
        assert_eq!(values(early.replies()), [n.to_string(), n.to_string()]);
        assert_eq!(values(late.replies()), [(n + 1).to_string(), (n + 1).to_string()]);
        assert_eq!(pooler.metric(MERGED), f64::from(2 * n));
    }
}

#[test]
fn tenants_under_row_level_security_merge_only_among_themselves() {
    let (_database, pooler) = shop(ONE_BACKEND);
    for protocol in PROTOCOLS {
        let mut herd = Herd::of(&pooler, 4);
        for (number, client) in herd.clients.iter_mut().enumerate() {
            client.run(&format!("SET app.tenant = '{}'", number % 2));
        }
        assert_eq!(values(herd.asking(protocol, "SELECT * FROM owned").stampede(&pooler)), ["0", "1", "0", "1"]);
    }
    assert_eq!(pooler.metric(MERGED), 6.0);
}

#[test]
fn other_parameters_and_volatile_calls_behind_views_and_functions_are_never_merged() {
    let (_database, pooler) = shop(ONE_BACKEND);
    for protocol in PROTOCOLS {
        for sql in ["SELECT $1::int", "SELECT draw()", "SELECT * FROM drawn", "SELECT * FROM dice"] {
            let answers = values(Herd::of(&pooler, 3).asking(protocol, sql).stampede(&pooler));
            assert_eq!(HashSet::<String>::from_iter(answers).len(), 3, "{protocol:?}: {sql}");
        }
    }
    assert_eq!(pooler.metric(MERGED), 0.0);
}

#[test]
fn the_rest_stay_merged_however_many_leaders_give_up() {
    let (_database, pooler) = shop(ONE_BACKEND);
    let mut herd = Herd::of(&pooler, 15).asking(Protocol::Simple, "SELECT n FROM stock");
    let mut holder = herd.queue(&pooler);
    for mut leader in herd.clients.drain(..12) {
        leader.cancel();
        assert_eq!(leader.until(b'Z').sqlstate(), "57014");
    }
    holder.run("COMMIT");
    assert_eq!(values(herd.replies()), ["1"; 3]);
    assert_eq!(pooler.metric(MERGED), 2.0);
}

#[test]
fn a_herd_that_stalls_its_batch_is_merged() {
    let (database, pooler) = shop("pool: {size: 1, batch: always}");
    let mut herd = Herd::of(&pooler, 6).asking(Protocol::Named, "SELECT n FROM stock");
    let locker = lock(&database, "stock");
    herd.queue(&pooler).run("COMMIT");
    pooler.await_metric("pgsluice_batch_stalls_total", 1);
    drop(locker);
    assert_eq!(values(herd.replies()), ["1"; 6]);
    assert_eq!(pooler.metric(MERGED), 5.0);
}

#[test]
fn a_large_merged_reply_waits_for_each_reader_without_a_backend() {
    let (_database, pooler) = shop(ONE_BACKEND);
    let mut herd = Herd::of(&pooler, 3).asking(Protocol::Unnamed, "SELECT repeat('x', 4000000)");
    herd.queue(&pooler).run("COMMIT");
    pooler.await_metric(MERGED, 2);
    hold_backend(&pooler).run("COMMIT");
    assert!(values(herd.replies()).iter().all(|value| value.len() == 4_000_000));
}
