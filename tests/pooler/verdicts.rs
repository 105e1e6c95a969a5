//! What a statement does behind its text: through views, policies, triggers and function bodies.

use crate::support::message::*;
use crate::support::{Client, eventually, setup};

const TENANT: &str = "SELECT coalesce(current_setting('app.tenant', true), '')";
const BECOME: &str = "CREATE FUNCTION become(t text) RETURNS bool STABLE LANGUAGE sql \
    AS $$ SELECT set_config('app.tenant', t, false) IS NOT NULL $$";
const TRIGGER: &str = "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql \
    AS $$ BEGIN SET app.tenant = 'set'; RETURN coalesce(NEW, OLD); END $$";

/// With one backend: the tenant that `client` has just set follows it, and `other` never sees it.
#[track_caller]
fn assert_carried(client: &mut Client, other: &mut Client, context: &str) {
    assert_eq!([other.value(TENANT), client.value(TENANT)], ["", "set"], "{context}");
    client.run("RESET ALL");
}

#[test]
fn a_setting_made_behind_any_kind_of_name_follows_its_client_alone() {
    let ways = [
        ("CREATE VIEW v1 AS SELECT become('set'); CREATE VIEW v2 AS TABLE v1", "TABLE v2"),
        ("CREATE VIEW v3 AS SELECT set_config('app.tenant', 'set', false)", "TABLE v3"),
        (
            "CREATE TABLE p AS SELECT 1 AS n; ALTER TABLE p ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
             CREATE POLICY p ON p USING (become('set'))",
            "SELECT n FROM p",
        ),
        (
            "CREATE TABLE t (n int); CREATE TRIGGER t AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION fire()",
            "WITH w AS (INSERT INTO t VALUES (1)) SELECT 1",
        ),
        ("CREATE VIEW through AS TABLE t", "INSERT INTO through VALUES (1)"),
        (
            "CREATE TABLE whole (n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF whole DEFAULT;
             CREATE TRIGGER t AFTER INSERT ON part FOR EACH ROW EXECUTE FUNCTION fire()",
            "INSERT INTO whole VALUES (1)",
        ),
        (
            "CREATE TABLE parent (n int PRIMARY KEY); CREATE TABLE child (n int REFERENCES parent ON DELETE CASCADE);
             INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1);
             CREATE TRIGGER t AFTER DELETE ON child FOR EACH ROW EXECUTE FUNCTION fire()",
            "DELETE FROM parent",
        ),
        ("CREATE TABLE d (b bool DEFAULT become('set'))", "INSERT INTO d DEFAULT VALUES"),
        ("CREATE TABLE c (v text CHECK (become(v)))", "INSERT INTO c VALUES ('set')"),
        ("CREATE TABLE r (); CREATE RULE r AS ON INSERT TO r DO INSERT INTO t VALUES (1)", "INSERT INTO r SELECT"),
        ("CREATE FUNCTION atomic() RETURNS bool RETURN become('set')", "SELECT atomic()"),
        ("CREATE FUNCTION field(p) RETURNS bool RETURN become('set')", "SELECT x.field FROM (SELECT 1 AS n) x"),
        ("CREATE PROCEDURE proc() LANGUAGE sql AS $$ SET app.tenant = 'set' $$", "CALL proc()"),
        ("CREATE DOMAIN checked AS text CHECK (become(VALUE))", "SELECT 'set'::checked"),
        ("DROP DOMAIN checked; CREATE OPERATOR ### (RIGHTARG = text, FUNCTION = become)", "SELECT ### 'set'"),
    ];
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run(&format!("{BECOME}; {TRIGGER}"));
    for (definition, statement) in ways {
        client.run(definition);
        client.run(statement);
        assert_carried(&mut client, &mut other, statement);
    }
}

#[test]
fn a_function_redefined_behind_the_poolers_back_is_noticed() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("CREATE FUNCTION f() RETURNS text LANGUAGE sql AS 'SELECT 1::text'");
    client.exchange(&[parse("s", "SELECT f()"), run("s", &[]), sync()]).ok();
    let body = "SELECT set_config('app.tenant', 'set', false)";
    database.direct().run(&format!("CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE sql AS $$ {body} $$"));
    // No verdict is trusted for longer than this.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    client.exchange(&[run("s", &[]), sync()]).ok();
    assert_carried(&mut client, &mut other, body);
}

#[test]
fn a_trigger_made_in_the_same_transaction_is_followed() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("CREATE TABLE t (n int)");
    let trigger = "CREATE TRIGGER t AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION fire()";
    for sql in ["INSERT INTO t VALUES (1)", "BEGIN", TRIGGER, trigger, "INSERT INTO t VALUES (1)", "COMMIT"] {
        client.run(sql);
    }
    assert_carried(&mut client, &mut other, trigger);
}

#[test]
fn a_statement_that_waited_for_a_migration_leaves_nothing_of_its_new_trigger() {
    let (database, pooler) = setup("pool: {size: 2}");
    let [mut migrator, mut client, mut other] = [(); 3].map(|()| pooler.connect());
    migrator.run(&format!("CREATE TABLE t (n int); {TRIGGER}"));
    client.run("INSERT INTO t VALUES (1)");
    migrator.run("BEGIN; CREATE TRIGGER t AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION fire()");
    client.run("BEGIN");
    client.send(&[query("INSERT INTO t VALUES (2)")]);
    database.await_processes(1, "wait_event_type = 'Lock'");
    migrator.run("COMMIT");
    migrator.run("BEGIN; SELECT 1");
    client.until(b'Z').ok();
    client.run("COMMIT");
    assert_eq!(other.value(TENANT), "");
}

#[test]
fn a_locked_table_does_not_hold_up_verdicts() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other, mut locker) = (pooler.connect(), pooler.connect(), database.direct());
    locker.run(&format!("{BECOME}; CREATE TABLE t (); CREATE VIEW v AS SELECT set_config('a.b', '1', false) FROM t"));
    locker.run("BEGIN; LOCK t");
    client.run("SELECT become('set') AS v");
    assert_eq!(other.value(TENANT), "");
}

#[test]
fn opaque_code_keeps_its_lock_and_its_table_and_leaves_no_setting() {
    let (_database, pooler) = setup("pool: {size: 2}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.run("CREATE FUNCTION run(code text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE code; END'");
    let things = [
        ("advisory_lock", "SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"),
        ("temporary_object", "CREATE TEMP TABLE t ()", "DROP TABLE t"),
        ("held_cursor", "DECLARE c CURSOR WITH HOLD FOR SELECT 1", "CLOSE c"),
        ("prepared_statement", "PREPARE p AS SELECT 1", "DEALLOCATE p"),
    ];
    for (reason, take, give_up) in things {
        client.exchange(&[extended("SELECT run($1)", &[take]), sync()]).ok();
        assert_eq!(pooler.metric(&format!("pgsluice_pinned {reason}")), 1.0, "{take}");
        assert_eq!(other.query(give_up).0.iter().filter(|reply| b"EN".contains(&reply.tag)).count(), 1, "{take}");
        assert!(!client.run(give_up).tags().contains('N'), "{take}");
        pooler.await_metric("pgsluice_pinned", 0);
    }
    other.run("BEGIN; SELECT 1");
    client.exchange(&[extended("SELECT run($1)", &["SET app.tenant = 'set'"]), sync()]).ok();
    assert_eq!(pooler.connect().value(TENANT), "");
}

#[test]
fn quoting_is_read_as_the_server_reads_it() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut other = pooler.connect();
    let texts: [(_, _, &[u8]); 5] = [
        ("standard_conforming_strings", "on", br"SELECT '\'; SET app.tenant = 'set' -- '"),
        ("standard_conforming_strings", "off", br"SELECT '\''; SET app.tenant = 'set' -- '"),
        ("client_encoding", "SJIS", b"SELECT E'\x95\x5c'; SET app.tenant = 'set' -- '"),
        ("client_encoding", "BIG5", b"SELECT E'\xb3\x5c'; SET app.tenant = 'set' -- '"),
        ("client_encoding", "LATIN1", b"SELECT $\xe9$ $$ $\xe9$ /* /* */ ' */; SET app.tenant = 'set'"),
    ];
    for (setting, value, text) in texts {
        let mut client = pooler.endpoint().with(setting, value).connect();
        client.exchange(&[query(text)]).ok();
        assert_carried(&mut client, &mut other, value);
    }
}

#[test]
fn a_pipeline_that_changes_how_quotes_are_read_hides_nothing() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    let hidden = r"SELECT '\'', set_config('app.tenant', 'set', false) -- '";
    client.exchange(&[extended("SET standard_conforming_strings = off", &[]), extended(hidden, &[]), sync()]).ok();
    assert_eq!(other.value(TENANT), "");
}

#[test]
fn a_seed_never_decides_another_clients_random_numbers() {
    let (database, pooler) = setup("pool: {size: 1}");
    let seeded = database.direct().run("SELECT setseed(0.5); SELECT random()").rows().remove(1);
    let mut client = pooler.connect();
    client.send(&[query("SELECT setseed(0.5)"), query("DISCARD ALL")]);
    (0..2).for_each(|_| _ = client.until(b'Z').ok());
    eventually("the client is pinned", || pooler.metric("pgsluice_pinned hidden_state") == 1.0);
    drop(client);
    assert_ne!(pooler.connect().value("SELECT random()"), seeded);
}
