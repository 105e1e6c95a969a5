//! The console: what it shows, what it does, and who may ask.

use rustix::process::Signal;

use crate::support::message::{self, query};
use crate::support::{Client, Pooler, Postgres, eventually, setup};

/// Always takes a backend of its own.
pub const WORK: &str = "SELECT txid_current()";

pub fn sending(mut client: Client, sql: &str) -> Client {
    client.send(&[query(sql)]);
    client
}

pub fn in_transaction(pooler: &Pooler) -> Client {
    let mut client = pooler.connect();
    client.run(&format!("BEGIN; {WORK}"));
    client
}

#[test]
fn every_topic_in_the_help_answers_alike_by_both_protocols() {
    let (_database, pooler) = setup("");
    let (_client, mut console) = (in_transaction(&pooler), pooler.console());
    let listed = pooler.show("HELP", &["command"]).into_iter().filter(|command| command.starts_with("SHOW"));
    let unlisted = ["PEER_POOLS", "MEM", "DNS_HOSTS", "DNS_ZONES", "FDS"].map(|topic| format!("SHOW {topic}"));
    for command in listed.chain(unlisted) {
        let simple = console.run(&command.to_lowercase());
        let messages =
            [message::parse("", &command), message::describe(b'S', ""), message::run("", &[]), message::sync()];
        let extended = console.exchange(&messages).ok();
        assert_eq!(simple.tagged(b'T').next(), extended.tagged(b'T').next(), "{command}");
        assert_eq!(simple.rows().len(), extended.rows().len(), "{command}");
    }
}

#[test]
fn errors_stop_a_query_or_a_pipeline_and_leave_the_console_usable() {
    let (_database, pooler) = setup("");
    let mut console = pooler.console();
    assert_eq!(console.query("SHOW VERSION; SET DateStyle = ISO; SELECT 1").tags(), "TDCCTDCZ");
    assert_eq!(console.query("SHOW VERSION; SHOW NONSENSE; SHOW VERSION").tags(), "TDCEZ");
    assert_eq!(console.query(";").tags(), "IZ");
    let pipeline = [message::parse("", "DROP TABLE t"), message::run("", &[]), message::sync()];
    assert_eq!(console.exchange(&pipeline).tags(), "EZ");
    let in_parts = [message::parse("", "SHOW STATE"), message::bind("p", "", &[]), message::execute("p", 2)];
    let rest = [message::execute("p", 0), message::sync()];
    assert_eq!(console.exchange(&[&in_parts[..], &rest].concat()).tags(), "12DDsDCZ");
}

#[test]
fn a_reader_sees_everything_and_changes_nothing() {
    let database = Postgres::shared().database();
    let pooler = database.pooler(&format!("admin: {{readonly_users: [{}]}}", database.name));
    let (mut client, mut reader) = (pooler.connect(), pooler.endpoint().with("database", "pgbouncer").connect());
    assert!(!reader.run("SHOW CONFIG; SHOW USERS; SHOW DATABASES").rows().concat().contains("secret"));
    let kill_client = format!("KILL_CLIENT {}", client.pid());
    for command in ["PAUSE", "RESUME", "DISABLE a", "ENABLE a", "RECONNECT", "KILL", "RELOAD", "SET pool.size = 1"]
        .into_iter()
        .chain(["WAIT_CLOSE", "SHUTDOWN", "BREAKER OPEN", "CLEAR CACHE", &kill_client])
    {
        assert_eq!(reader.query(command).sqlstate(), "42501", "{command}");
    }
    client.run(WORK);
}

#[test]
fn an_administrator_gets_in_at_max_clients_and_can_raise_it() {
    let database = Postgres::shared().database();
    let pooler = database.pooler(&format!("max_clients: 1\nadmin: {{users: [{}]}}", database.name));
    let _client = pooler.connect();
    assert_eq!(pooler.endpoint().try_connect().err().unwrap().field('C'), "53300");
    let mut console = pooler.endpoint().with("database", "pgsluice").connect();
    console.run("SET max_client_conn = 2");
    pooler.connect().run(WORK);
    pooler.await_row("CONFIG", &["key", "value"], "max_clients|2");
    assert!(console.query("SET listen = '127.0.0.1:1'").error().field('M').contains("restart"));
    assert!(console.query("SET pool.size = many").error().field('M').contains("many"));
    console.run("RELOAD");
    pooler.await_row("CONFIG", &["key", "value"], "max_client_conn|1");
}

#[test]
fn clients_and_servers_are_shown_as_they_are() {
    let (database, pooler) = setup("pool: {size: 1}");
    let mut idle = pooler.endpoint().with("application_name", "before").connect();
    idle.run("SET application_name = 'it''s <after>'");
    let active = in_transaction(&pooler);
    let waiting = sending(pooler.connect(), WORK);
    let name = &database.name;
    let counts = ["database", "user", "cl_active", "cl_waiting", "sv_active", "sv_idle", "pool_mode"];
    pooler.await_row("POOLS", &counts, &format!("{name}|{name}|2|1|1|0|transaction"));
    pooler.await_row("QUEUES", &["waiting", "held_by"], "1|pool.size");

    let port = |client: &Client| client.socket().local_addr().unwrap().as_socket().unwrap().port();
    let expected = [(&idle, "idle|it's <after>"), (&active, "active|"), (&waiting, "waiting|")]
        .map(|(client, rest)| format!("{}|127.0.0.1|{}|{rest}", client.pid(), port(client)));
    assert_eq!(pooler.show("CLIENTS", &["id", "addr", "port", "state", "application_name"])[..3], expected);
    assert_eq!(pooler.show("SERVERS", &["link", "ptr"]), pooler.show("CLIENTS", &["ptr", "link"])[1..2]);
    let process =
        format!("SELECT pid, client_port FROM pg_stat_activity WHERE usename = '{name}' AND backend_xid IS NOT NULL");
    assert_eq!(pooler.show("SERVERS", &["remote_pid", "local_port"]), database.superuser().run(&process).rows());
    assert_eq!(pooler.show("DATABASES", &["current_connections", "current_client_connections"])[0], "1|3");
    assert_eq!(pooler.show("USERS", &["name", "current_client_connections"]), [format!("{name}|3")]);
}

#[test]
fn stats_count_what_was_done_in_either_mode_and_outlast_backends() {
    for mode in ["transaction", "session"] {
        let (_database, pooler) = setup(&format!("pool: {{mode: {mode}}}"));
        let mut client = pooler.connect();
        client.run("BEGIN; SELECT pg_sleep(0.05)");
        client.run("SELECT repeat('x', 100000)");
        client.run("COMMIT");
        client.run(&format!("{WORK} -- {}", "x".repeat(5000)));
        drop(client);
        pooler.console().run("PAUSE");
        let columns = ["total_xact_count", "total_query_count", "total_received", "total_sent", "total_query_time"];
        let row = pooler.show("STATS", &[&columns[..], &["total_xact_time"]].concat()).remove(0);
        let totals: Vec<u64> = row.split('|').map(|total| total.parse().unwrap()).collect();
        assert_eq!(totals[..2], [2, 4], "{mode}");
        assert!((5000..5200).contains(&totals[2]) && (100_000..102_000).contains(&totals[3]), "{row}");
        assert!(50_000 <= totals[4] && totals[4] <= totals[5], "{row}");
        pooler.await_row("TOTALS", &["name", "value"], "total_query_count|4");
    }
}

#[test]
fn pause_waits_for_transactions_and_holds_new_ones_until_resume() {
    let (database, pooler) = setup("");
    let (name, mut busy) = (&database.name, in_transaction(&pooler));
    let mut pausing = sending(pooler.console(), &format!("PAUSE {name}"));
    pooler.await_row("DATABASES", &["name", "paused"], &format!("{name}|1"));
    let mut held = sending(pooler.connect(), WORK);
    pooler.await_row("QUEUES", &["waiting", "held_by"], "1|a database that is paused");
    pooler.endpoint().with("database", "postgres").connect().run(WORK);
    busy.run("CREATE TABLE finished (); COMMIT");
    pausing.until(b'Z').ok();
    assert_eq!(database.processes(&format!("datname = '{name}'")), 0);
    pausing.run(&format!("RESUME {name}"));
    held.until(b'Z').ok();
    assert!(pausing.query(&format!("RESUME {name}")).error().field('M').contains("is not paused"));
}

#[test]
fn the_wait_of_a_pause_ends_on_a_cancel_or_a_resume() {
    let (_database, pooler) = setup("");
    let _busy = in_transaction(&pooler);
    let mut pausing = sending(pooler.console(), "PAUSE");
    pooler.await_row("STATE", &["key", "value"], "paused|yes");
    pausing.cancel();
    assert_eq!(pausing.until(b'Z').sqlstate(), "57014");
    pausing.run("RESUME");
    pausing.send(&[query("PAUSE")]);
    pooler.await_row("STATE", &["key", "value"], "paused|yes");
    pooler.console().run("RESUME");
    assert!(pausing.until(b'Z').error().field('M').contains("resumed"));
}

#[test]
fn a_pause_holds_a_request_no_longer_than_max_wait() {
    let (_database, pooler) = setup("");
    let mut client = pooler.connect();
    pooler.console().run("PAUSE; SET admission.queue.max_wait = 50ms");
    let error = client.query(WORK).error().clone();
    assert!(error.field('C') == "55000" && error.field('M').contains("paused"), "{error:?}");
}

#[test]
fn a_restart_between_usr1_and_usr2_fails_nobody() {
    let database = Postgres::start().database();
    database.direct().run("CREATE TABLE t AS SELECT 1");
    let pooler = database.pooler("breaker: {trip_after: 1ms}\nadmission: {queue: {max_wait: 1h}}");
    let mut early = pooler.connect();
    early.run(WORK);
    pooler.signal(Signal::USR1);
    // A smart shutdown waits for every connection to close.
    database.server.stop("smart");
    let (early, late) = (sending(early, "TABLE t"), sending(pooler.connect(), WORK));
    pooler.await_row("QUEUES", &["queued"], "2");
    let mut stranger = pooler.endpoint().with("database", "postgres").open();
    std::thread::scope(|scope| {
        let first_login = scope.spawn(|| stranger.log_in());
        eventually("its pool is there", || pooler.show("QUEUES", &["database"]).len() == 2);
        database.server.start_again();
        pooler.signal(Signal::USR2);
        first_login.join().unwrap().unwrap();
    });
    [early, late].iter_mut().for_each(|client| _ = client.until(b'Z').ok());
}

#[test]
fn disable_refuses_only_new_clients() {
    let (database, pooler) = setup("");
    let (mut client, mut console) = (pooler.connect(), pooler.console());
    console.run(&format!("DISABLE {}", database.name));
    assert!(pooler.endpoint().try_connect().err().unwrap().field('M').contains("is disabled"));
    client.run(WORK);
    console.run(&format!("RELOAD; ENABLE {}", database.name));
    pooler.connect().run(WORK);
    assert_eq!(console.query("DISABLE pgbouncer").sqlstate(), "0A000");
}

#[test]
fn reconnect_replaces_each_backend_when_it_comes_free() {
    let (_database, pooler) = setup("");
    let mut busy = in_transaction(&pooler);
    pooler.connect().run(WORK);
    let before = pooler.show("SERVERS", &["remote_pid"]);
    let mut console = sending(pooler.console(), "RECONNECT; WAIT_CLOSE");
    eventually("the idle one has closed", || pooler.show("SERVERS", &["state", "close_needed"]) == ["active|1"]);
    busy.run("COMMIT");
    console.until(b'Z').ok();
    busy.run(WORK);
    assert!(pooler.show("SERVERS", &["remote_pid"]).iter().all(|pid| !before.contains(pid)));
}

#[test]
fn kill_ends_clients_and_their_statements_and_pauses() {
    let (database, pooler) = setup("");
    let (mut console, mut bystander) = (pooler.console(), pooler.connect());
    let mut single = in_transaction(&pooler);
    console.run(&format!("KILL_CLIENT {}", single.pid()));
    assert_eq!(single.until_closed().sqlstate(), "57P01");
    assert_eq!(console.query("KILL_CLIENT 1").sqlstate(), "42704");
    bystander.send(&[query("SELECT pg_sleep(60)")]);
    database.await_processes(1, "wait_event = 'PgSleep'");
    console.run(&format!("KILL {}", database.name));
    assert_eq!(bystander.until_closed().sqlstate(), "57P01");
    database.await_processes(0, "true");
    let mut held = sending(pooler.connect(), WORK);
    pooler.await_row("QUEUES", &["waiting"], "1");
    assert!(console.query("RESUME").error().field('M').contains("name a database"));
    console.run(&format!("RESUME {}", database.name));
    held.until(b'Z').ok();
}

#[test]
fn a_killed_clients_ddl_does_not_go_on_to_commit() {
    let (database, pooler) = crate::herd::shop("");
    let _locker = crate::herd::lock(&database, "stock");
    let client = sending(pooler.connect(), "ALTER TABLE stock ADD m int");
    crate::herd::await_blocked(&database, 1);
    pooler.console().run(&format!("KILL_CLIENT {}", client.pid()));
    crate::herd::await_blocked(&database, 0);
}

#[test]
fn each_kind_of_shutdown_waits_for_what_it_names() {
    for kind in ["", "WAIT_FOR_SERVERS", "WAIT_FOR_CLIENTS"] {
        let (_database, mut pooler) = setup("shutdown_grace: 1h");
        let mut client = in_transaction(&pooler);
        pooler.console().run(&format!("SHUTDOWN {kind}"));
        eventually("it is shutting down", || pooler.log().contains("shutting down"));
        if !kind.is_empty() {
            client.run("COMMIT");
        }
        if kind == "WAIT_FOR_CLIENTS" {
            client.run(WORK);
            client.send(&[message::terminate()]);
        }
        assert!(pooler.await_exit().success());
    }
}

#[test]
fn shapes_pins_and_the_cache_are_shown_without_literals() {
    const CACHED: &str = "SELECT n FROM t WHERE 'private' <> '' /* pgsluice: ttl=1h */";
    let (database, pooler) = setup("");
    database.direct().run("CREATE TABLE t AS SELECT 1 AS n");
    let mut client = pooler.connect();
    client.run("SELECT pg_sleep(0.2), 'private'");
    eventually("the shape shows", || !pooler.show("SHAPES", &["shape"]).is_empty());
    let busiest = pooler.show("SHAPES", &["shape", "runs"]).remove(0);
    assert!(busiest.contains("pg_sleep") && busiest.ends_with("|1") && !busiest.contains("private"), "{busiest}");

    client.run(CACHED);
    database.direct().run("UPDATE t SET n = 2");
    assert_eq!([client.value(CACHED), pooler.show("CACHE", &["entries"]).concat()], ["1", "1"]);
    pooler.console().run(&format!("CLEAR CACHE {}", database.name));
    assert_eq!([pooler.show("CACHE", &["entries"]).concat(), client.value(CACHED)], ["0", "2"]);

    client.run("SELECT pg_advisory_lock(1)");
    pooler.await_row("PINS", &["id", "reason"], &format!("{}|advisory_lock", client.pid()));
    client.run("SELECT pg_advisory_unlock(1)");
    eventually("the pin has gone", || pooler.show("PINS", &["id"]).is_empty());
}

#[test]
fn a_breaker_stays_where_it_is_forced_through_a_reload() {
    let (database, pooler) = setup("");
    let (mut client, mut console) = (pooler.connect(), pooler.console());
    let name = format!("127.0.0.1:{}", database.server.port);
    console.run(&format!("BREAKER OPEN {name}; SET pool.size = 3"));
    pooler.await_row("BREAKERS", &["name", "state", "forced"], &format!("{name}|open|yes"));
    assert!(client.query(WORK).error().field('M').contains("breaker is open"));
    console.run("BREAKER CLOSE");
    client.run(WORK);
    console.run("BREAKER AUTO");
    pooler.await_row("BREAKERS", &["state", "forced"], "closed|no");
    pooler.await_row("HOSTS", &["address", "up"], &format!("{name}|yes"));
    assert_eq!(console.query("BREAKER OPEN elsewhere").sqlstate(), "42704");
}

#[test]
fn a_breaker_can_be_opened_before_its_first_client() {
    let (database, pooler) = setup("");
    pooler.console().run(&format!("BREAKER OPEN 127.0.0.1:{}; RELOAD", database.server.port));
    assert!(pooler.connect().query(WORK).error().field('M').contains("breaker is open"));
}
