//! Clients that must keep their backend, and for how long.

use crate::support::message::query;
use crate::support::setup;

#[test]
fn a_pin_lasts_until_the_server_confirms_that_its_cause_is_gone() {
    let (_database, pooler) = setup("pool: {size: 2}");
    let mut client = pooler.connect();
    let causes = [
        (
            "advisory_lock",
            "SELECT pg_advisory_lock(1), pg_advisory_lock(1)",
            "SELECT pg_advisory_unlock(1)",
            "SELECT pg_advisory_unlock(1)",
        ),
        ("temporary_object", "CREATE TEMP TABLE t ()", "BEGIN; DROP TABLE t; ROLLBACK", "DROP TABLE t"),
        ("held_cursor", "DECLARE c CURSOR WITH HOLD FOR SELECT 1", "FETCH ALL FROM c", "CLOSE c"),
    ];
    for (reason, take, keep, give_up) in causes {
        for (sql, pins) in [(take, 1), (keep, 1), (give_up, 0)] {
            client.run(sql);
            // By the next reply, the last transaction has been settled.
            client.run("SELECT 1");
            assert_eq!(pooler.metric(&format!("pgsluice_pinned {reason}")), f64::from(pins), "{sql}");
        }
    }
    assert!(pooler.log().contains("advisory_lock"));
}

#[test]
fn what_ends_with_its_transaction_pins_nothing() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    for sql in [
        "SELECT pg_advisory_xact_lock(1)",
        "CREATE TEMP TABLE t () ON COMMIT DROP",
        "BEGIN; CREATE TEMP TABLE t (); ROLLBACK",
        "BEGIN; DECLARE c CURSOR FOR SELECT 1; COMMIT",
        "SELECT pg_advisory_lock(1) WHERE false",
    ] {
        client.run(sql);
        assert_eq!(other.value("SELECT 1"), "1", "{sql}");
    }
}

#[test]
fn a_statement_that_pins_waits_rather_than_take_the_last_backend() {
    let (_database, pooler) = setup("pool: {size: 2}");
    let [mut first, mut second, mut reader] = [(); 3].map(|()| pooler.connect());
    first.run("SELECT pg_advisory_lock(1)");
    second.send(&[query("SELECT pg_advisory_lock(2)")]);
    let locks = "SELECT string_agg(objid::text, ' ') FROM pg_locks \
        WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    (0..20).for_each(|_| assert_eq!(reader.value(locks), "1"));
    first.run("SELECT pg_advisory_unlock(1)");
    second.until(b'Z').ok();
    assert_eq!(reader.value(locks), "2");
}

#[test]
fn a_pinned_client_that_vanishes_leaves_nothing() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run("CREATE TEMP TABLE t (); DECLARE c CURSOR WITH HOLD FOR SELECT 1; SELECT pg_advisory_lock(1)");
    drop(client);
    let left = "SELECT to_regclass('t'), (SELECT count(*) FROM pg_cursors), pg_advisory_unlock(1)";
    assert_eq!(pooler.connect().value(left), "NULL|0|f");
}
