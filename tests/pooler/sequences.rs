//! `lastval` and `currval` on shared backends.

use crate::support::message::*;
use crate::support::{eventually, setup};

#[test]
fn concurrent_clients_each_read_their_own_values() {
    let (_database, pooler) = setup("pool: {size: 2}");
    pooler.connect().run("CREATE TABLE t (id serial)");
    std::thread::scope(|scope| {
        for mut client in (0..6).map(|_| pooler.connect()) {
            scope.spawn(move || {
                client.exchange(&[parse("last", "SELECT lastval()"), sync()]).ok();
                for _ in 0..30 {
                    let id = client.value("INSERT INTO t DEFAULT VALUES RETURNING id");
                    assert_eq!(client.exchange(&[run("last", &[]), sync()]).value(), id);
                    assert_eq!(client.exchange(&[extended("SELECT currval($1)", &["t_id_seq"]), sync()]).value(), id);
                }
            });
        }
    });
}

#[test]
fn a_client_that_drew_no_value_gets_an_error_and_never_anothers() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("CREATE TABLE t (id serial, n int CHECK (n > 0)); CREATE VIEW v AS SELECT lastval()");
    for draw in
        ["INSERT INTO t (n) VALUES (1)", "INSERT INTO t (n) VALUES (0)", "DO 'BEGIN INSERT INTO t DEFAULT VALUES; END'"]
    {
        for read in ["SELECT lastval()", "SELECT currval('t_id_seq')", "TABLE v"] {
            client.query(draw);
            assert_eq!(other.query(read).sqlstate(), "55000", "{draw}; {read}");
        }
    }
}

#[test]
fn a_value_drawn_earlier_in_the_same_query_wins_over_the_remembered_one() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run("CREATE TABLE t (id serial); PREPARE p AS INSERT INTO t DEFAULT VALUES; EXECUTE p");
    let draws = ["INSERT INTO t DEFAULT VALUES", "EXECUTE p", "DO 'BEGIN INSERT INTO t DEFAULT VALUES; END'"];
    for (id, draw) in (2..).zip(draws) {
        assert_eq!(client.value(&format!("{draw}; SELECT lastval(), currval('t_id_seq')")), format!("{id}|{id}"));
    }
}

#[test]
fn a_child_row_takes_its_parents_id_from_currval() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("CREATE TABLE parent (id serial); CREATE TABLE child (id serial, parent int)");
    (0..3).for_each(|_| _ = client.run("INSERT INTO parent DEFAULT VALUES"));
    other.run("INSERT INTO parent DEFAULT VALUES");
    let insert = "INSERT INTO child (parent) VALUES (currval(pg_get_serial_sequence('parent', 'id'))) RETURNING *";
    assert_eq!(client.value(insert), "1|3");
}

#[test]
fn a_transaction_that_draws_nothing_or_fails_leaves_the_values_as_in_postgresql() {
    let (database, pooler) = setup("pool: {size: 1}");
    let insert = |n| format!("INSERT INTO t (n) SELECT {n}");
    let requests = [
        vec![query(insert("1"))],
        vec![extended(&insert("$1::int"), &["x"]), sync()],
        vec![query("BEGIN")],
        vec![query(insert("2"))],
        vec![extended("SELECT 1 / 0", &[]), extended("COMMIT", &[]), sync()],
        vec![query("ROLLBACK")],
        vec![query("BEGIN")],
        vec![query(insert("3"))],
        vec![query("COMMIT AND CHAIN")],
        vec![query("COMMIT")],
        vec![query(insert("0"))],
        vec![query(insert("4 WHERE false"))],
    ];
    let schema = "DROP TABLE IF EXISTS t; CREATE TABLE t (id serial, n int CHECK (n > 0))";
    let [direct, pooled] = [database.direct(), pooler.connect()].map(|mut client| {
        client.run(schema);
        let mut seen = Vec::new();
        for request in requests.iter().chain(&requests) {
            let replies = client.exchange(request);
            let last = (replies.status() == 'I').then(|| client.value("SELECT lastval(), currval('t_id_seq')"));
            seen.push((replies.tags(), replies.status(), last));
        }
        seen
    });
    assert_eq!(pooled, direct);
}

#[test]
fn a_client_does_not_wait_for_a_migration_of_its_sequence_and_never_gets_an_older_value() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut migration) = (pooler.connect(), database.direct());
    for sql in ["CREATE TABLE t (id serial)", "INSERT INTO t DEFAULT VALUES", "BEGIN", "INSERT INTO t DEFAULT VALUES"] {
        client.run(sql);
    }
    migration.send(&[query("BEGIN; ALTER SEQUENCE t_id_seq AS bigint")]);
    crate::herd::await_blocked(&database, 1);
    client.run("COMMIT");
    assert_eq!(client.value("SELECT count(*) FROM t"), "2");
    migration.until(b'Z').ok();
    migration.run("COMMIT");
    for read in ["SELECT lastval()", "SELECT currval('t_id_seq')"] {
        assert_eq!(client.query(read).sqlstate(), "55000");
    }
}

#[test]
fn a_commit_that_is_bound_in_one_request_can_run_in_the_next() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    for sql in ["CREATE TABLE t (id serial)", "INSERT INTO t DEFAULT VALUES", "BEGIN", "INSERT INTO t DEFAULT VALUES"] {
        client.run(sql);
    }
    client.exchange(&[parse("", "COMMIT"), bind("", "", &[]), sync()]).ok();
    assert_eq!(client.exchange(&[execute("", 0), sync()]).ok().status(), 'I');
}

#[test]
fn lastval_is_answered_while_the_catalog_cannot_be_asked() {
    let (database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run("CREATE TABLE t (id serial)");
    client.run("INSERT INTO t DEFAULT VALUES");
    let backend = client.value("SELECT pg_backend_pid() + 0");
    assert_eq!(client.value("SELECT lastval()"), "1");
    let name = &database.name;
    database.superuser().run(&format!("ALTER ROLE {name} CONNECTION LIMIT 1"));
    let service = format!("FROM pg_stat_activity WHERE usename = '{name}' AND pid <> {backend}");
    database.superuser().run(&format!("SELECT pg_terminate_backend(pid) {service}"));
    eventually("a lookup fails", || {
        let has_failed = pooler.log().contains("a catalog lookup failed");
        assert_eq!(client.value("SELECT lastval()"), "1");
        has_failed
    });
}
