//! Corners of the protocol and of a login, in which the pooler must do as PostgreSQL does.

use crate::herd::shop;
use crate::support::message::*;
use crate::support::setup;

#[test]
fn a_name_that_the_server_cannot_read_does_not_pass_a_role_on() {
    let (database, pooler) = shop("pool: {size: 1, batch: always}");
    let (mut first, mut next) = (pooler.connect(), pooler.connect());
    first.run(&format!("SET ROLE {}", database.role("other")));
    let unreadable = [message(b'P', &[b"\xff\0SELECT 1\0\0\0"]), sync()];
    first.exchange(&unreadable);
    assert_eq!(first.exchange(&unreadable).sqlstate(), "22021");
    next.run("UPDATE stock SET n = 2");
    assert_eq!(next.value("SELECT current_user"), database.name);
}

#[test]
fn a_goodbye_in_the_middle_of_a_copy_ends_it() {
    let (_database, pooler) = shop("pool: {size: 1}");
    let endless = "COPY (SELECT repeat('x', 9000), pg_sleep(0.01) FROM generate_series(1, 100000)) TO STDOUT";
    for (sql, started) in [("COPY stock FROM STDIN", b'G'), (endless, b'H')] {
        let mut client = pooler.connect();
        client.run("BEGIN; TRUNCATE stock");
        client.send(&[query(sql)]);
        client.until(started);
        client.send(&[terminate()]);
        drop(client);
        assert_eq!(pooler.connect().value("SELECT n FROM stock"), "1");
    }
}

#[test]
fn an_execute_may_stand_for_a_copy() {
    let (_database, pooler) = shop("");
    let mut client = pooler.connect();
    client.exchange(&[parse("k", "COPY stock FROM STDIN"), sync()]).ok();
    client.send(&[extended("EXECUTE k", &[]), sync()]);
    client.until(b'G');
    client.exchange(&[copy_data("2\n"), copy_done(), sync()]).ok();
    assert_eq!(client.value("SELECT sum(n) FROM stock"), "3");
}

#[test]
fn login_parameters_mean_what_they_do_to_the_server() {
    let (database, pooler) = setup("pool: {size: 1}");
    let cases: [&[(&str, &str)]; 3] = [
        &[("options", "-c datestyle=ISO,DMY"), ("DateStyle", "ISO")],
        &[("transaction_isolation", "read committed"), ("search_path", "public")],
        &[("transaction_read_only", "on")],
    ];
    let question = "SELECT '01/02/2020'::date, current_setting('transaction_isolation'), \
        current_setting('transaction_read_only')";
    for parameters in cases {
        let [direct, pooled] = [database.endpoint(), pooler.endpoint()].map(|endpoint| {
            parameters
                .iter()
                .fold(endpoint, |endpoint, (name, value)| endpoint.with(name, value))
                .connect()
                .value(question)
        });
        assert_eq!(pooled, direct);
        assert_eq!(pooler.connect().value("SELECT 1"), "1");
    }
    let refusal = pooler.endpoint().with("seed", "0.5").try_connect().err().unwrap();
    assert_eq!(refusal.field('C'), "0A000");
}

#[test]
fn temp_buffers_can_be_set_after_another_client_has_used_a_temporary_table() {
    let (_database, pooler) = setup("pool: {size: 1}");
    let use_table = || pooler.connect().run("CREATE TEMP TABLE t AS SELECT 1; DROP TABLE t");
    use_table();
    pooler.connect().run("SET temp_buffers = '16MB'");
    use_table();
    assert_eq!(pooler.endpoint().with("temp_buffers", "32MB").connect().value("SHOW temp_buffers"), "32MB");
}

#[test]
fn a_long_portal_name_is_not_cut_inside_a_character() {
    let (_database, pooler) = setup("");
    let portal = "é".repeat(40);
    let request = [parse("s", "SELECT 1"), bind(&portal, "s", &[]), execute(&portal, 0), sync()];
    assert_eq!(pooler.connect().exchange(&request).value(), "1");
}

#[test]
fn closing_a_held_cursor_by_message_ends_its_pin() {
    let (_database, pooler) = setup("");
    let mut client = pooler.connect();
    client.run("DECLARE held CURSOR WITH HOLD FOR SELECT 1");
    pooler.await_metric("pgsluice_pinned", 1);
    client.exchange(&[close(b'P', "held"), sync()]).ok();
    pooler.await_metric("pgsluice_pinned", 0);
}

#[test]
fn physical_replication_needs_no_database_name() {
    let (database, pooler) = setup("");
    let endpoint = crate::support::Endpoint::tcp(pooler.port, &database.name, "replication");
    assert_eq!(endpoint.with("replication", "true").connect().run("IDENTIFY_SYSTEM").rows().len(), 1);
}
