//! A client whose read shares a backend with others cannot tell.

use crate::herd::{BATCHED, Herd, PROTOCOLS, Protocol, await_blocked, hold_backend, kill_blocked, lock, shop, values};
use crate::support::message::{parse, query, run, sync};
use crate::support::{Pooler, Replies, eventually};

const ONE_BACKEND: &str = "pool: {size: 1, batch: always}";
const LABEL: &str = "SELECT label FROM items WHERE id = $1";

/// Checks the replies to a stampede, which is repeated if a busy machine stalls its batch.
fn in_a_batch(pooler: &Pooler, herd: &mut Herd, check: impl Fn(Vec<Replies>)) {
    eventually("the reads go in a batch", || {
        let before = pooler.metric(BATCHED);
        check(herd.stampede(pooler));
        pooler.metric(BATCHED) >= before + herd.clients.len() as f64
    });
}

fn labels(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| format!("item {number}")).collect()
}

#[test]
fn each_client_gets_its_own_rows_notices_and_errors() {
    let (database, pooler) = shop(ONE_BACKEND);
    let noticed = format!("SELECT label AS {} FROM items WHERE id = $1", "long".repeat(20));
    for protocol in PROTOCOLS {
        for sql in [LABEL, "SELECT 6 / (id - 2) FROM items WHERE id = $1", "SELECT $1::bool", &noticed] {
            let mut direct = database.direct();
            let ask = |number: usize| {
                let request = protocol.request(&mut direct, sql, &number.to_string());
                direct.exchange(&request)
            };
            let expected: Vec<_> = (0..4).map(ask).collect();
            let mut herd = Herd::of(&pooler, 4).asking(protocol, sql);
            for _ in 0..2 {
                in_a_batch(&pooler, &mut herd, |replies| assert_eq!(replies, expected, "{protocol:?}: {sql}"));
            }
        }
    }
}

#[test]
fn an_error_among_reads_of_several_texts_touches_no_other() {
    let (_database, pooler) = shop(ONE_BACKEND);
    for protocol in [Protocol::Unnamed, Protocol::Named] {
        let mut herd = Herd::of(&pooler, 3).asking(protocol, LABEL);
        let failing = format!("SELECT 1 / (n - 1) AS {protocol:?} FROM stock");
        herd.requests[1] = protocol.request(&mut herd.clients[1], &failing, "");
        herd.requests[2] = protocol.request(&mut herd.clients[2], "SELECT n + 6 FROM stock", "");
        let mut replies = herd.stampede(&pooler);
        assert_eq!(replies.remove(1).sqlstate(), "22012");
        assert_eq!(values(replies), ["item 0", "7"]);
    }
}

#[test]
fn reads_behind_a_blocked_one_are_answered_while_it_waits() {
    let (database, pooler) = shop("pool: {size: 2, batch: always}");
    for protocol in PROTOCOLS {
        let mut herd = Herd::of(&pooler, 4).asking(protocol, LABEL);
        herd.requests[0] = protocol.request(&mut herd.clients[0], "SELECT n FROM stock", "");
        let (locker, mut holder) = (lock(&database, "stock"), hold_backend(&pooler));
        let mut other_holder = herd.queue(&pooler);
        holder.run("COMMIT");
        await_blocked(&database, 1);
        other_holder.run("COMMIT");
        let mut blocked = herd.clients.remove(0);
        assert_eq!(values(herd.replies()), labels(1..4));
        drop(locker);
        assert_eq!(blocked.until(b'Z').value(), "1");
    }
    assert!(pooler.metric("pgsluice_batch_stalls_total") >= 3.0);
}

#[test]
fn reads_of_one_text_are_answered_while_one_of_them_runs_on() {
    let (_database, pooler) = shop("pool: {size: 2, batch: always}");
    let endless = "SELECT count(*) FROM (SELECT generate_series(1, CASE $1::int WHEN 2 THEN 1e15 ELSE 1 END)) s";
    for protocol in PROTOCOLS {
        let mut herd = Herd::of(&pooler, 5).asking(protocol, endless);
        let mut holder = hold_backend(&pooler);
        herd.queue(&pooler).run("COMMIT");
        holder.run("COMMIT");
        let mut slow = herd.clients.remove(2);
        assert_eq!(values(herd.replies()), ["1"; 4]);
        slow.cancel();
        assert_eq!(slow.until(b'Z').sqlstate(), "57014");
    }
}

#[test]
fn an_error_among_reads_of_one_text_touches_no_other() {
    let (database, pooler) = shop(ONE_BACKEND);
    let mut direct = database.direct();
    for sql in ["SELECT 6 / ($1::int % 9)", "SELECT 6 / (id - 7) FROM items WHERE id = $1::int % 10"] {
        let mut herd = Herd::of(&pooler, 20).asking(Protocol::Unnamed, sql);
        let expected: Vec<_> = herd.requests.iter().map(|request| direct.exchange(request)).collect();
        (0..4).for_each(|_| in_a_batch(&pooler, &mut herd, |replies| assert_eq!(replies, expected, "{sql}")));
    }
}

#[test]
fn simple_reads_that_go_in_one_query_keep_their_own_rows_notices_and_error_positions() {
    let (database, pooler) = shop(ONE_BACKEND);
    let mut direct = database.direct();
    let texts = [
        ["SELECT 'a;' -- it's", "/* ; */ select 'b''\n--';;", "SELECT 'c' /* /* */ ' */"],
        ["SELECT '1'::int", "SELECT 'x'::int", "SELECT '3'::int"],
        ["SELECT to_tsquery('cat')", "SELECT to_tsquery('')", "SELECT to_tsquery('dog')"],
        ["SELECT (1", "SELECT (2", "SELECT (3"],
    ];
    for texts in texts {
        let mut herd = Herd::of(&pooler, texts.len());
        herd.requests = texts.map(|text| vec![query(text)]).into();
        let expected: Vec<_> = herd.requests.iter().map(|request| direct.exchange(request)).collect();
        (0..2).for_each(|_| in_a_batch(&pooler, &mut herd, |replies| assert_eq!(replies, expected, "{texts:?}")));
    }
    let mut herd = Herd::of(&pooler, 3).asking(Protocol::Simple, "SELECT now(), length($1)");
    eventually("they share a query", || values(herd.stampede(&pooler)).windows(2).all(|pair| pair[0] == pair[1]));
}

#[test]
fn reads_share_a_transaction_only_under_read_committed() {
    let (_database, pooler) = shop(ONE_BACKEND);
    for (level, transactions) in [("read committed", 1), ("serializable", 3)] {
        let mut herd = Herd::of(&pooler, 3);
        let set = format!("SET default_transaction_isolation = '{level}'");
        herd.clients.iter_mut().for_each(|client| _ = client.run(&set));
        let mut herd = herd.asking(Protocol::Named, "SELECT now() FROM generate_series(1, 1)");
        let distinct = |replies| values(replies).into_iter().collect::<std::collections::HashSet<_>>().len();
        eventually("a batch is whole", || distinct(herd.stampede(&pooler)) == transactions);
    }
}

#[test]
fn a_neighbours_cancel_or_departure_or_a_lost_backend_touches_nobody_else() {
    let (database, pooler) = shop(ONE_BACKEND);
    for protocol in PROTOCOLS {
        let mut herd = Herd::of(&pooler, 5).asking(protocol, LABEL);
        // A simple read of a shape of its own shares no transaction, and so waits in its lane.
        herd.requests[0] = Protocol::Simple.request(&mut herd.clients[0], &format!("{LABEL} LIMIT 1"), "0");
        let locker = lock(&database, "items");
        herd.queue(&pooler).run("COMMIT");
        kill_blocked(&database);
        let mut cancelled = herd.clients.remove(1);
        cancelled.cancel();
        assert_eq!(cancelled.until(b'Z').sqlstate(), "57014");
        herd.clients.remove(1);
        drop(locker);
        assert_eq!(values(herd.replies()), labels([0, 3, 4]));
        assert_eq!(cancelled.value("SELECT n FROM stock"), "1");
    }
}

#[test]
fn cancelling_the_read_that_blocks_a_batch_frees_its_backend() {
    let (database, pooler) = shop(ONE_BACKEND);
    let mut herd = Herd::of(&pooler, 3).asking(Protocol::Unnamed, LABEL);
    herd.requests[0] = vec![query("SELECT n FROM stock")];
    let _locker = lock(&database, "stock");
    herd.queue(&pooler).run("COMMIT");
    await_blocked(&database, 1);
    herd.clients[0].cancel();
    assert_eq!(herd.clients.remove(0).until(b'Z').sqlstate(), "57014");
    assert_eq!(values(herd.replies()), labels(1..3));
}

#[test]
fn a_large_reply_arrives_whole_and_its_slow_reader_delays_nobody() {
    let (_database, pooler) = shop("pool: {size: 2, batch: always}");
    for (protocol, rows) in PROTOCOLS.into_iter().zip([1, 100, 10_000]) {
        let mut herd = Herd::of(&pooler, 3).asking(protocol, LABEL);
        let large = format!("SELECT repeat('x', {}) FROM generate_series(1, {rows})", 8_000_000 / rows);
        herd.requests[0] = protocol.request(&mut herd.clients[0], &large, "");
        let mut holder = hold_backend(&pooler);
        herd.queue(&pooler).run("COMMIT");
        holder.run("COMMIT");
        let mut slow = herd.clients.remove(0);
        assert_eq!(values(herd.replies()), labels(1..3));
        assert_eq!(slow.until(b'Z').ok().rows().concat().len(), 8_000_000);
    }
}

#[test]
fn each_read_runs_under_its_clients_settings_and_role() {
    let (database, pooler) = shop(ONE_BACKEND);
    let (owner, role) = (&database.name, database.role("clerk"));
    for protocol in PROTOCOLS {
        let mut herd = Herd::of(&pooler, 3);
        herd.clients[0].run(&format!("SET ROLE {role}"));
        herd.clients[2].run("SET TIME ZONE 'Asia/Tokyo'");
        let mut herd = herd.asking(protocol, "SELECT current_user, extract(hour FROM to_timestamp(0))::int");
        let expected = [format!("{role}|0"), format!("{owner}|0"), format!("{owner}|9")];
        in_a_batch(&pooler, &mut herd, |replies| assert_eq!(values(replies), expected));
    }
}

#[test]
fn a_read_of_application_name_never_sees_another_clients() {
    for (settings, hint) in [(ONE_BACKEND, ""), ("pool: {size: 1}", "/* pgsluice: ttl=1h */")] {
        let (_database, pooler) = shop(settings);
        let sql = format!("SELECT current_setting('application_name') {hint}");
        for protocol in PROTOCOLS {
            for name in ["first", "second", ""] {
                let named = pooler.endpoint().with("application_name", name);
                let mut client = if name.is_empty() { pooler.connect() } else { named.connect() };
                let request = protocol.request(&mut client, &sql, "");
                named.with("application_name", "last").connect().run("UPDATE stock SET n = 1");
                assert_eq!(client.exchange(&request).value(), name, "{protocol:?} {hint}");
            }
        }
    }
}

#[test]
fn a_migration_shows_at_once_in_unnamed_reads_that_share_a_statement() {
    let (database, pooler) = shop(ONE_BACKEND);
    let sql = "SELECT * FROM items WHERE id = $1";
    let mut herd = Herd::of(&pooler, 20).asking(Protocol::Unnamed, sql);
    let migrations = [
        "",
        "ALTER TABLE items ADD price int DEFAULT 7",
        "ALTER TABLE items ALTER price TYPE numeric(4, 1)",
        "ALTER TABLE items ALTER id TYPE text",
        "CREATE SCHEMA AUTHORIZATION CURRENT_USER",
        "CREATE TABLE items AS SELECT id, 'hides it' AS label, price FROM public.items",
        "DROP TABLE items; DROP TABLE public.items",
    ];
    let mut direct = database.direct();
    for migration in migrations {
        direct.run(migration);
        let expected: Vec<_> = herd.requests.iter().map(|request| direct.exchange(request)).collect();
        for _ in 0..3 {
            in_a_batch(&pooler, &mut herd, |replies| assert_eq!(replies, expected, "after {migration}"));
        }
        let is_reused = || {
            herd.stampede(&pooler);
            !pooler.connect().run("SELECT 1 FROM pg_prepared_statements WHERE statement ~ 'items'").rows().is_empty()
        };
        if migration.is_empty() {
            eventually("a statement is reused", is_reused);
        }
    }
}

#[test]
fn a_named_read_whose_columns_changed_fails_until_it_is_prepared_again() {
    let (database, pooler) = shop(ONE_BACKEND);
    let mut herd = Herd::of(&pooler, 3).asking(Protocol::Named, "SELECT * FROM stock");
    in_a_batch(&pooler, &mut herd, |replies| assert_eq!(values(replies), ["1"; 3]));
    database.direct().run("ALTER TABLE stock ADD m int DEFAULT 2");
    herd.requests[1] = Protocol::Named.request(&mut herd.clients[1], "SELECT * FROM stock", "");
    for _ in 0..2 {
        let mut replies = herd.stampede(&pooler);
        assert_eq!(replies.remove(1).value(), "1|2");
        assert!(replies.iter().all(|replies| replies.sqlstate() == "0A000"), "{replies:?}");
    }
}

#[test]
fn a_named_read_that_is_prepared_after_a_new_table_hid_the_old_one_reads_the_new() {
    for settings in [ONE_BACKEND, "pool: {size: 1, batch: false}"] {
        let (database, pooler) = shop(settings);
        let mut direct = database.direct();
        direct.run("CREATE SCHEMA AUTHORIZATION CURRENT_USER");
        for (migration, expected) in [("", "1"), ("CREATE TABLE stock AS SELECT 2 AS n", "2")] {
            direct.run(migration);
            let mut client = pooler.connect();
            let first = [parse("a", "SELECT n FROM stock"), run("a", &[]), sync()];
            assert_eq!(client.exchange(&first).value(), expected);
            assert_eq!(client.exchange(&first[1..]).value(), expected, "{settings}");
        }
    }
}

#[test]
fn a_statement_that_is_prepared_after_a_new_function_hid_the_old_one_calls_the_new() {
    for settings in ["pool: {size: 2, batch: always}", "pool: {size: 2, batch: false}"] {
        let (_database, pooler) = shop(settings);
        let on_each_backend = |migration: &str| {
            let mut client = pooler.connect();
            client.run(migration);
            client.exchange(&[parse("a", "SELECT f(1)"), sync()]).ok();
            let mut holder = hold_backend(&pooler);
            let first = client.exchange(&[run("a", &[]), sync()]).value();
            let mut other_holder = hold_backend(&pooler);
            holder.run("COMMIT");
            let second = client.exchange(&[run("a", &[]), sync()]).value();
            other_holder.run("COMMIT");
            [first, second]
        };
        for (kind, result) in [("numeric", "1"), ("int", "2")] {
            let migration = format!("CREATE FUNCTION f({kind}) RETURNS int IMMUTABLE RETURN {result}");
            assert_eq!(on_each_backend(&migration), [result; 2], "{settings}");
        }
    }
}

#[test]
fn a_setting_that_an_immutable_function_reads_is_not_kept_in_a_shared_plan() {
    for settings in [ONE_BACKEND, "pool: {size: 1, batch: false}"] {
        let (database, pooler) = shop(settings);
        database.direct().run("CREATE FUNCTION tenant() RETURNS text IMMUTABLE RETURN current_setting('app.tenant')");

        for protocol in PROTOCOLS {
            let mut herd = Herd::of(&pooler, 2);
            for (tenant, client) in herd.clients.iter_mut().enumerate() {
                client.run(&format!("SET app.tenant = '{tenant}'"));
            }
            let mut herd = herd.asking(protocol, "SELECT tenant()");
            for _ in 0..30 {
                let replies =
                    herd.clients.iter_mut().zip(&herd.requests).map(|(client, request)| client.exchange(request));
                assert_eq!(values(replies.collect()), ["0", "1"], "{protocol:?} {settings}");
            }
        }
    }
}

#[test]
fn a_read_that_a_migration_gives_an_effect_while_it_waits_leaves_nothing_behind() {
    let (database, pooler) = shop(ONE_BACKEND);
    database.direct().run("CREATE VIEW v AS SELECT ''::text AS who");
    let mut herd = Herd::of(&pooler, 1).asking(Protocol::Simple, "TABLE v");
    herd.stampede(&pooler);
    herd.queue(&pooler).run("CREATE OR REPLACE VIEW v AS SELECT set_config('app.who', 'alice', false) AS who; COMMIT");
    assert_eq!(values(herd.replies()), ["alice"]);
    let who = "SELECT coalesce(current_setting('app.who', true), '')";
    assert_eq!([pooler.connect().value(who), herd.clients[0].value(who)], ["", "alice"]);
}

#[test]
fn a_hot_read_of_one_partition_does_not_wait_for_a_lock_on_another() {
    let (database, pooler) = shop(ONE_BACKEND);
    database.direct().run(
        "CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); \
         CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p VALUES (1)",
    );
    let (_locker, mut client) = (lock(&database, "p2"), pooler.connect());
    let request = Protocol::Unnamed.request(&mut client, "SELECT id FROM p WHERE id = $1", "1");
    (0..200).for_each(|_| assert_eq!(client.exchange(&request).value(), "1"));
}

#[test]
fn reads_that_wait_for_a_lane_count_in_the_queue_and_against_its_limit() {
    let (_database, pooler) = shop(&format!("{ONE_BACKEND}\nadmission: {{queue: {{max_length: 3}}}}"));
    let mut herd = Herd::of(&pooler, 3).asking(Protocol::Named, LABEL);
    herd.stampede(&pooler);
    let mut holder = herd.queue(&pooler);
    pooler.await_metric("pgsluice_queue_length", 3);
    assert_eq!(pooler.connect().query(&LABEL.replace("$1", "1")).sqlstate(), "55000");
    holder.run("COMMIT");
    assert_eq!(values(herd.replies()), labels(0..3));
}
