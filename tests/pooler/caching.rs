//! The result cache: what it serves, to whom, and for how long.

use std::time::{Duration, Instant};

use crate::herd::{Herd, MERGED, PROTOCOLS, Protocol, await_blocked, hold_backend, kill_blocked, lock, shop, values};
use crate::support::message::{bind, execute, parse, query, sync};
use crate::support::{Client, Database, PASSWORD, Pooler, Postgres, eventually};

const HITS: &str = "pgsluice_cache_hits_total";
const MISSES: &str = "pgsluice_cache_misses_total";
const REFRESHES: &str = "pgsluice_cache_refreshes_total";
const STOCK: &str = "SELECT n FROM stock /* pgsluice: ttl=1h */";

fn bypassed(pooler: &Pooler, reason: &str) -> f64 {
    pooler.metric(&format!("pgsluice_cache_bypassed_total reason=\"{reason}\""))
}

/// Behind the pooler's back.
fn restock(database: &Database, n: u32) {
    database.direct().run(&format!("UPDATE stock SET n = {n}"));
}

/// A client for which `STOCK` is cached as 1, though it is now 2.
fn outdated(database: &Database, pooler: &Pooler) -> Client {
    let mut client = pooler.connect();
    assert_eq!(client.value(STOCK), "1");
    restock(database, 2);
    assert_eq!(client.value(STOCK), "1");
    client
}

fn in_front_of(central: &Pooler, database: &Database) -> Pooler {
    let (port, name) = (central.port, &database.name);
    let users = format!("users: {{{name}: {{password: {PASSWORD}}}}}");
    let databases = format!("databases: {{{name}: {{host: 127.0.0.1, port: {port}}}}}");
    Pooler::start(&format!("{databases}\n{users}\nthreads: 1\npool: {{size: 1}}"), name)
}

#[test]
fn a_hit_is_the_servers_own_reply_for_the_same_parameters_and_tenant() {
    let (database, pooler) = shop("");
    let sql = "SELECT tenant, $1::int FROM owned /* pgsluice: ttl=1h */";
    for protocol in PROTOCOLS {
        for (tenant, parameter) in [("0", "5"), ("1", "5"), ("1", "6")].repeat(2) {
            let [direct, pooled] = [database.endpoint(), pooler.endpoint()].map(|endpoint| {
                let mut client = endpoint.with("options", &format!("-c app.tenant={tenant}")).connect();
                let request = protocol.request(&mut client, sql, parameter);
                client.exchange(&request).ok()
            });
            assert_eq!(pooled, direct);
        }
    }
    assert_eq!([HITS, MISSES].map(|metric| pooler.metric(metric)), [9.0, 9.0]);
}

#[test]
fn waiters_share_one_fill_though_its_client_leaves_or_cancels_or_its_backend_dies() {
    let (database, pooler) = shop("");
    for (fate, protocol) in ["leaves", "cancels", "dies"].into_iter().zip(PROTOCOLS) {
        let sql = "SELECT statement_timestamp() FROM stock /* pgsluice: ttl=1h */";
        let mut herd = Herd::of(&pooler, 4).asking(protocol, sql);
        let locker = lock(&database, "stock");
        herd.send(&pooler, MISSES);
        await_blocked(&database, 1);
        match fate {
            "leaves" => drop(herd.clients.remove(0)),
            "cancels" => {
                herd.clients[0].cancel();
                assert_eq!(herd.clients.remove(0).until(b'Z').sqlstate(), "57014");
            }
            _ => kill_blocked(&database),
        }
        await_blocked(&database, 1);
        drop(locker);
        let times = values(herd.replies());
        assert!(times.iter().all(|time| *time == times[0]), "{fate}: {times:?}");
    }
    assert_eq!(pooler.metric(MERGED), 9.0);
}

#[test]
fn a_fill_that_nobody_waits_for_is_cancelled() {
    let (database, pooler) = shop("");
    let (_locker, mut client) = (lock(&database, "stock"), pooler.connect());
    client.send(&[query(STOCK)]);
    await_blocked(&database, 1);
    drop(client);
    await_blocked(&database, 0);
}

#[test]
fn an_error_goes_to_every_waiter_and_is_not_kept() {
    let (database, pooler) = shop("");
    let sql = "SELECT 6 / (n - 1) FROM stock /* pgsluice: ttl=1h */";
    let (locker, mut herd) = (lock(&database, "stock"), Herd::of(&pooler, 3).asking(Protocol::Simple, sql));
    herd.send(&pooler, MISSES);
    drop(locker);
    assert!(herd.replies().iter().all(|replies| replies.sqlstate() == "22012"));
    assert_eq!((pooler.metric(MERGED), bypassed(&pooler, "error")), (2.0, 3.0));
    restock(&database, 2);
    assert_eq!(pooler.connect().value(sql), "6");
}

#[test]
fn a_suspended_portal_is_not_kept_and_goes_on_in_its_transaction() {
    let (_database, pooler) = shop("");
    let mut client = pooler.connect();
    let sql = "SELECT id FROM items ORDER BY id /* pgsluice: ttl=1h */";
    let first = [parse("", sql), bind("", "", &[]), execute("", 2), sync()];
    assert_eq!(client.exchange(&first).tags(), "12DDsZ");
    client.run("BEGIN");
    assert_eq!(client.exchange(&first).rows(), ["0", "1"]);
    assert_eq!(client.exchange(&[execute("", 2), sync()]).rows(), ["2", "3"]);
    assert_eq!((pooler.metric(HITS), bypassed(&pooler, "partial_result")), (0.0, 2.0));
}

#[test]
fn an_oversize_result_is_answered_but_not_kept_and_the_cache_stays_within_its_size() {
    let (_database, pooler) = shop("cache: {max_size: 64KB, max_entry_size: 8KB}");
    let mut client = pooler.connect();
    let sql = |size: usize| format!("SELECT repeat('x', {size}) /* pgsluice: ttl=1h */");
    for size in (4000..4040).chain([10_000, 10_000, 5_000_000, 5_000_000]) {
        assert_eq!(client.value(&sql(size)).len(), size);
    }
    assert_eq!((pooler.metric(HITS), bypassed(&pooler, "result_too_large")), (0.0, 4.0));
    assert!((4000.0..=65_536.0).contains(&pooler.metric("pgsluice_cache_bytes")));
}

#[test]
fn an_answer_is_never_older_than_its_ttl_even_through_two_tiers() {
    let (database, central) = shop("cache: {ttl_jitter: 0, refresh_ahead: false}");
    let near = [(); 2].map(|()| in_front_of(&central, &database));
    let mut clients = [central.connect(), near[0].connect(), near[1].connect()];
    let sql = "SELECT extract(epoch FROM statement_timestamp()) FROM stock /* pgsluice: ttl=300ms */";
    let mut answers = std::collections::HashSet::new();
    eventually("each tier has had hits, and entries have expired", || {
        for client in &mut clients {
            let asked = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            let answer = client.value(sql);
            assert!(asked - answer.parse::<f64>().unwrap() <= 0.3);
            answers.insert(answer);
        }
        answers.len() > 8 && [&central, &near[0], &near[1]].iter().all(|pooler| pooler.metric(HITS) > 0.0)
    });
}

#[test]
fn a_stale_entry_answers_while_one_refresh_runs() {
    let (database, pooler) = shop("cache: {refresh_ahead: false}");
    let (mut client, sql) = (pooler.connect(), "SELECT n FROM stock /* pgsluice: ttl=50ms stale=1h */");
    assert_eq!(client.value(sql), "1");
    let mut locker = lock(&database, "stock");
    locker.run("UPDATE stock SET n = 2");
    eventually("it is stale", || {
        assert_eq!(client.value(sql), "1");
        pooler.metric("pgsluice_cache_stale_hits_total") >= 5.0
    });
    await_blocked(&database, 1);
    assert_eq!(pooler.metric(REFRESHES), 1.0);
    locker.run("COMMIT");
    eventually("it is refreshed", || client.value(sql) == "2");
    assert_eq!(pooler.metric(MISSES), 1.0);
}

#[test]
fn a_stale_entry_answers_throughout_an_outage() {
    let database = Postgres::start().database();
    database.direct().run("CREATE TABLE stock AS SELECT 1 AS n");
    let pooler = database.pooler("breaker: {trip_after: 200ms}\nadmission: {queue: {max_wait: 1s}}");
    let (mut client, sql) = (pooler.connect(), "SELECT n FROM stock /* pgsluice: ttl=50ms stale=1h */");
    assert_eq!(client.value(sql), "1");
    database.server.stop("immediate");
    // The statement's verdict must be too old to trust.
    std::thread::sleep(Duration::from_millis(2100));
    eventually("the breaker opens", || {
        assert_eq!(client.value(sql), "1");
        client.query("SELECT n FROM stock").error().field('M').contains("breaker")
    });
    assert_eq!(client.value(sql), "1");
}

#[test]
fn a_hot_key_is_refreshed_ahead_of_its_readers_and_only_while_it_has_some() {
    let (_database, pooler) = shop("cache: {ttl_jitter: 0}");
    let (mut client, sql) = (pooler.connect(), "SELECT statement_timestamp() /* pgsluice: ttl=500ms */");
    let mut last = client.value(sql);
    eventually("the answer changes without a miss", || {
        let (misses, start) = (pooler.metric(MISSES), Instant::now());
        let first = std::mem::replace(&mut last, client.value(sql));
        while last == first && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_millis(5));
            last = client.value(sql);
        }
        last != first && pooler.metric(MISSES) == misses
    });
    std::thread::sleep(Duration::from_millis(100));
    let refreshes = pooler.metric(REFRESHES);
    std::thread::sleep(Duration::from_millis(1100));
    assert!(refreshes >= 1.0 && pooler.metric(REFRESHES) == refreshes);
}

#[test]
fn a_client_sees_its_own_last_write() {
    let (database, pooler) = shop("");
    let mut client = outdated(&database, &pooler);
    client.run("SELECT label FROM items");
    assert_eq!(client.value(STOCK), "1", "a read that is seen for the first time is no write");
    database.direct().run("CREATE FUNCTION add() RETURNS int LANGUAGE sql AS 'UPDATE stock SET n = n + 1 RETURNING n'");
    let writes: [&[&str]; 4] = [
        &["UPDATE stock SET n = n + 1"],
        &["SELECT add()"],
        &["BEGIN", "WITH w AS (UPDATE stock SET n = n + 1) SELECT 1", "COMMIT"],
        &["SET work_mem = DEFAULT; UPDATE stock SET n = n + 1"],
    ];
    for (n, write) in (3..).zip(writes) {
        write.iter().for_each(|sql| _ = client.run(sql));
        assert_eq!(client.value(STOCK), n.to_string(), "after {write:?}");
    }
}

#[test]
fn a_writer_behind_two_tiers_sees_its_write_even_when_it_follows_another_reader() {
    let (database, central) = shop("");
    assert_eq!(in_front_of(&central, &database).connect().value(STOCK), "1");
    restock(&database, 2);
    assert_eq!(in_front_of(&central, &database).connect().value(STOCK), "1");
    let near = in_front_of(&central, &database);
    let mut herd = Herd::of(&near, 2).asking(Protocol::Simple, STOCK);
    herd.clients[1].run("UPDATE stock SET n = 3");
    let mut holder = hold_backend(&near);
    herd.send(&near, MISSES);
    holder.run("COMMIT");
    assert_eq!(values(herd.replies())[1], "3");
}

#[test]
fn only_a_read_committed_transaction_that_has_no_backend_is_served() {
    let (database, pooler) = shop("");
    let mut client = outdated(&database, &pooler);
    let cases: [(&[&str], &str); 7] = [
        (&["BEGIN"], "1"),
        (&["BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY"], "1"),
        (&["BEGIN ISOLATION LEVEL REPEATABLE READ"], "2"),
        (&["BEGIN ISOLATION LEVEL SERIALIZABLE"], "2"),
        (&["BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"], "2"),
        (&["BEGIN", "SELECT 1"], "2"),
        (&["SET default_transaction_isolation = 'repeatable read'", "BEGIN"], "2"),
    ];
    for (start, expected) in cases {
        start.iter().for_each(|sql| _ = client.run(sql));
        let replies = client.query(STOCK);
        assert_eq!((replies.status(), &*replies.value()), ('T', expected), "after {start:?}");
        client.run("ROLLBACK");
    }
    assert_eq!(bypassed(&pooler, "in_a_transaction"), 5.0);
}

#[test]
fn a_hint_that_is_not_honoured_is_counted_with_its_reason() {
    let (database, pooler) = shop("");
    let mut client = outdated(&database, &pooler);
    let draw = "SELECT * FROM drawn /* pgsluice: ttl=1h */";
    assert_eq!([client.value(draw), client.value(draw)], ["1", "2"]);
    client.run("UPDATE items SET id = id /* pgsluice: ttl=1h */");
    client.run("/* pgsluice: ttl=1h */");
    assert_eq!(bypassed(&pooler, "not_a_pure_read"), 4.0);
    for sql in
        ["SELECT 1 /* pgsluice: ttl=soon */", "SELECT /* pgsluice: ttl=1s */ 1", "SELECT 1 -- pgsluice: stale=1s"]
    {
        client.run(sql);
    }
    assert_eq!(bypassed(&pooler, "hint_not_understood"), 3.0);
    assert_eq!(client.exchange(&[parse("", STOCK), bind("p", "", &[]), execute("p", 0), sync()]).value(), "2");
    assert_eq!(bypassed(&pooler, "request_not_plain"), 1.0);
    client.run("CREATE TEMP TABLE stock AS SELECT 9 AS n");
    assert_eq!((&*client.value(STOCK), bypassed(&pooler, "pinned")), ("9", 1.0));
    let sessions = database.pooler("pool: {mode: session}");
    assert_eq!((&*sessions.connect().value(STOCK), bypassed(&sessions, "session_mode")), ("2", 1.0));
}

#[test]
fn a_rule_caches_the_reads_that_it_matches_unless_a_hint_says_not_to() {
    let (database, pooler) = shop("cache: {rules: [{match: FROM stock, ttl: 1h}]}");
    let mut client = pooler.connect();
    let reads = ["select n from stock", "select n from stock /* pgsluice: ttl=0s */", "select n from public.stock"];
    assert_eq!(reads.map(|sql| client.value(sql)), ["1"; 3]);
    restock(&database, 2);
    assert_eq!(reads.map(|sql| client.value(sql)), ["1", "2", "2"]);
}

#[test]
fn a_drop_hint_on_any_statement_or_a_migration_ends_every_entry() {
    let (database, pooler) = shop("pool: {batch: always}");
    let mut reader = outdated(&database, &pooler);
    let hinted = ["UPDATE items SET id = id", "SELECT 1", ""].map(|sql| format!("{sql} /* pgsluice: cache=drop */"));
    for (n, sql) in (3..).zip(hinted.iter().map(String::as_str).chain(["CREATE TABLE more ()"])) {
        restock(&database, n);
        assert_ne!(reader.value(STOCK), n.to_string());
        let mut dropper = pooler.connect();
        dropper.run(sql);
        dropper.run(";");
        assert_eq!(reader.value(STOCK), n.to_string(), "after {sql}");
    }
}

#[test]
fn warm_up_fills_its_statements_before_the_pooler_is_ready() {
    let (database, _) = shop("");
    let entry = |sql| format!("{{database: {0}, user: {0}, statement: '{sql}'}}", database.name);
    let locker = lock(&database, "stock");
    let pooler = database.pooler(&format!("cache: {{warm: [{}, {}]}}", entry("SELECT nonsense"), entry(STOCK)));
    await_blocked(&database, 1);
    assert_eq!(pooler.http("/readyz").0, 503);
    drop(locker);
    eventually("it is ready", || pooler.http("/readyz").0 == 200);
    restock(&database, 2);
    assert_eq!((&*pooler.connect().value(STOCK), pooler.metric(MISSES)), ("1", 0.0));
}
