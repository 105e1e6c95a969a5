//! Settings follow their client, and what drivers send all day costs no backend.

use crate::support::message::*;
use crate::support::setup;

#[test]
fn pings_resets_and_known_sets_are_answered_while_every_backend_is_busy() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut holder = pooler.connect();
    holder.run("SET TIME ZONE 'Asia/Tokyo'");
    holder.run("SET app.tenant = '1'");
    holder.run("BEGIN; SELECT 1");
    let mut client = pooler.connect();
    let reset = "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;";
    for sql in ["", ";", "-- ping", "BEGIN", ";", "ROLLBACK", reset, "DISCARD ALL", "DEALLOCATE ALL"] {
        client.run(sql);
    }
    client.exchange(&[extended("SET application_name = 'app'", &[]), sync()]).ok();
    client.run("SET TIME ZONE 'Asia/Tokyo'");
    client.run("SET app.tenant = '2'");
    assert_eq!((&*client.reported["TimeZone"], &*client.reported["application_name"]), ("Asia/Tokyo", "app"));
    holder.run("COMMIT");
    assert_eq!(client.value("SELECT current_setting('app.tenant'), current_setting('TimeZone')"), "2|Asia/Tokyo");
}

#[test]
fn a_role_that_cannot_be_restored_ends_the_connection_before_its_request_runs() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (mut other, role) = (pooler.connect(), database.role("guest"));
    other.run("CREATE TABLE t (n int)");
    let requests = [query("INSERT INTO t VALUES (1)"), [extended("INSERT INTO t VALUES (1)", &[]), sync()].concat()];
    let clients = [(); 2].map(|()| pooler.endpoint().with("role", &role).connect());
    database.superuser().run(&format!("REVOKE {role} FROM {}", database.name));
    for (mut client, request) in clients.into_iter().zip(requests) {
        client.send(&[request]);
        assert_eq!(client.until_closed().error().field('S'), "FATAL");
        assert_eq!(other.value("SELECT count(*) FROM t"), "0");
    }
}

#[test]
fn a_blank_value_overrides_a_roles_own_default() {
    let (database, pooler) = setup("pool: {size: 1}");
    let (name, role) = (&database.name, database.role("usual"));
    database
        .superuser()
        .run(&format!("ALTER ROLE {name} SET role = {role}; ALTER ROLE {name} SET app.tenant = 'usual'"));
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    let probe = "SELECT current_user, current_setting('app.tenant')";
    client.run("SET ROLE NONE; SET app.tenant = ''");
    for _ in 0..2 {
        assert_eq!([other.value(probe), client.value(probe)], [format!("{role}|usual"), format!("{name}|")]);
        client.run("DO 'BEGIN END'");
    }
}

#[test]
fn a_reset_inside_a_function_returns_to_the_startup_values() {
    let (database, pooler) = setup("pool: {size: 1}");
    let role = database.role("guest");
    database.direct().run("CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'RESET ALL; RESET ROLE'");
    let mut client =
        pooler.endpoint().with("options", &format!("-c role={role} -c app.tenant=1 -c TimeZone=CET")).connect();
    assert_eq!(client.run("SELECT f()").tags(), "TDCZ");
    let probe = "SELECT current_user, current_setting('app.tenant'), current_setting('TimeZone')";
    assert_eq!(client.value(probe), format!("{role}|1|CET"));
}

#[test]
fn a_short_statement_timeout_troubles_no_other_client() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut hasty, mut other) = (pooler.connect(), pooler.connect());
    hasty.run("SET statement_timeout = 100");
    for _ in 0..3 {
        assert_eq!(hasty.query("DO 'BEGIN PERFORM pg_sleep(60); END'").sqlstate(), "57014");
        assert_eq!(other.value("SELECT current_setting('statement_timeout') FROM pg_sleep(0.15)"), "0");
    }
}

#[test]
fn a_value_outside_ascii_follows_a_client_in_another_encoding() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.endpoint().with("client_encoding", "LATIN1").connect();
    client.exchange(&[query(b"SET app.tenant = 'caf\xe9'")]).ok();
    assert_eq!(pooler.connect().value("SELECT 'é', current_setting('app.tenant')"), "é|");
    assert!(client.run("SHOW app.tenant").0[1].body.ends_with(b"caf\xe9"));
}

#[test]
fn settings_too_large_to_carry_stay_on_their_backend() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.connect();
    client.run("SELECT set_config('app.large', repeat('x', 2000000), false) IS NULL");
    assert_eq!(client.value("SELECT length(current_setting('app.large'))"), "2000000");
    assert_eq!(pooler.metric("pgsluice_pinned hidden_state"), 1.0);
    drop(client);
    assert_eq!(pooler.connect().value("SELECT current_setting('app.large', true)"), "NULL");
}

#[test]
fn a_value_that_equals_the_default_survives_opaque_code() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let mut client = pooler.endpoint().with("TimeZone", "CET").connect();
    client.run("SET TIME ZONE 'UTC'; DO 'BEGIN END'");
    pooler.connect().run("RESET TimeZone");
    client.run("DO 'BEGIN END'");
    assert_eq!(client.value("SHOW TimeZone"), "UTC");
}

#[test]
fn a_set_that_was_bound_but_never_run_teaches_nothing() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let (mut client, mut other) = (pooler.connect(), pooler.connect());
    client.exchange(&[parse("", "SET work_mem = '9MB'"), bind("", "", &[]), sync()]).ok();
    assert_eq!(client.value("SHOW work_mem"), "4MB");
    other.run("SET work_mem = '9MB'");
    assert_eq!(other.value("SHOW work_mem"), "9MB");
}
