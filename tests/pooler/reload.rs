//! New settings in a running process, and what a service manager sees of it.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rustix::process::Signal;

use crate::console::{WORK, in_transaction, sending};
use crate::support::message::{self, query};
use crate::support::{Client, DEADLINE, Database, PASSWORD, Pki, Pooler, Postgres, VERIFIER, eventually};

/// Settings that serve `target` under the name of `database`, to its owner.
fn leading_to(database: &Database, target: &Database, in_user: &str, more: &str) -> String {
    let (name, port, dbname) = (&database.name, target.server.port, &target.name);
    format!(
        "databases:\n  {name}: {{host: 127.0.0.1, port: {port}, dbname: {dbname}}}\n\
         users:\n  {name}: {{password: {PASSWORD}, {in_user}}}\n{more}\n"
    )
}

fn settings(database: &Database, more: &str) -> String {
    leading_to(database, database, "", more)
}

fn start(more: &str) -> (Database, Pooler) {
    let database = Postgres::shared().database();
    let pooler = Pooler::start(&settings(&database, more), &database.name);
    (database, pooler)
}

/// Returns once its request is among `count` that wait.
fn waiting(pooler: &Pooler, sql: &str, count: usize) -> Client {
    let client = sending(pooler.connect(), sql);
    pooler.await_row("QUEUES", &["waiting"], &count.to_string());
    client
}

/// Another database, in which the owner of `database` may do anything.
fn other_database(database: &Database, server: &std::sync::Arc<Postgres>) -> Database {
    let (other, name) = (server.database(), &database.name);
    _ = other.superuser().query(&format!("CREATE ROLE {name} LOGIN PASSWORD '{VERIFIER}'"));
    other.superuser().run(&format!("GRANT {} TO {name}", other.name));
    other
}

#[test]
fn a_larger_pool_serves_those_who_were_waiting() {
    let (database, pooler) = start("pool: {size: 1}");
    let _holder = in_transaction(&pooler);
    let mut waiter = waiting(&pooler, WORK, 1);
    pooler.rewrite(&settings(&database, "pool: {size: 2}"));
    pooler.signal(Signal::HUP);
    waiter.until(b'Z').ok();
}

#[test]
fn a_smaller_pool_lets_transactions_finish_and_then_keeps_to_its_size() {
    let (database, pooler) = start("pool: {size: 3}\nadmission: {adaptive: false}");
    let [mut first, mut second, mut third] = [(); 3].map(|()| in_transaction(&pooler));
    pooler.reload(&settings(&database, "pool: {size: 1}\nadmission: {adaptive: false}"));
    let mut waiter = waiting(&pooler, WORK, 1);
    first.run("COMMIT");
    second.run("COMMIT");
    pooler.await_metric("pgsluice_backends", 1);
    assert_eq!(pooler.show("QUEUES", &["queued", "leased"]), ["1|1"]);
    third.run("COMMIT");
    waiter.until(b'Z').ok();
}

#[test]
fn backends_of_the_old_settings_count_against_the_cap() {
    let (database, pooler) = start("pool: {size: 1}");
    let mut holder = in_transaction(&pooler);
    pooler.reload(&settings(&database, "pool: {size: 1}\nbreaker: {trip_after: 9s}"));
    let mut waiter = waiting(&pooler, WORK, 1);
    assert_eq!(pooler.show("SERVERS", &["state", "close_needed"]), ["active|1"]);
    holder.run("COMMIT");
    waiter.until(b'Z').ok();
}

#[test]
fn another_dbname_holds_from_the_next_transaction_with_nothing_from_the_old_cache() {
    const CACHED: &str = "SELECT name FROM place /* pgsluice: ttl=1h */";
    let (old, pooler) = start("");
    let new = other_database(&old, &old.server);
    old.direct().run("CREATE TABLE place AS SELECT 'old' AS name");
    new.direct().run("CREATE TABLE place AS SELECT 'new' AS name");
    let (mut idle, mut busy) = (pooler.connect(), in_transaction(&pooler));
    idle.run("SET work_mem = '5MB'");
    idle.exchange(&[message::parse("kept", CACHED), message::sync()]).ok();
    let prepared = |client: &mut Client| client.exchange(&[message::run("kept", &[]), message::sync()]).value();
    assert_eq!([idle.value(CACHED), prepared(&mut idle)], ["old", "old"]);

    pooler.reload(&leading_to(&old, &new, "", ""));
    assert_eq!([idle.value(CACHED), prepared(&mut idle), idle.value("SHOW work_mem")], ["new", "new", "5MB"]);
    assert_eq!(busy.value(CACHED), "old");
    busy.run("COMMIT");
    assert_eq!(busy.value(CACHED), "new");
    pooler.console().run("WAIT_CLOSE");
    old.await_processes(0, &format!("datname = '{}' AND query = 'COMMIT'", old.name));
}

#[test]
fn clients_that_a_pause_holds_go_to_the_new_host_and_go_on_listening() {
    let (old, pooler) = start("");
    let new = other_database(&old, &Postgres::start());
    let mut listener = pooler.connect();
    listener.run("LISTEN news");
    pooler.console().run("PAUSE");
    let mut held = waiting(&pooler, "SELECT current_setting('port'), txid_current() > 0", 1);
    new.server.stop("fast");
    pooler.reload(&leading_to(&old, &new, "", ""));
    new.server.start_again();
    pooler.console().run("RESUME");
    assert_eq!(held.until(b'Z').value(), format!("{}|t", new.server.port));
    listener.run(WORK);
    new.direct().run("NOTIFY news, 'moved'");
    assert!(listener.notification().contains("moved"));
}

#[test]
fn what_has_not_changed_keeps_its_backends_its_tokens_and_its_cache() {
    const CACHED: &str = "SELECT n FROM t /* pgsluice: ttl=1h */";
    let limits = "admission: {transactions: {rate: 0.001, burst: 1}, queue: {max_wait: 200ms}}";
    let (database, pooler) = start(limits);
    database.direct().run("CREATE TABLE t AS SELECT 1 AS n");
    let mut client = pooler.connect();
    assert_eq!(client.value(CACHED), "1");
    let backends = pooler.show("SERVERS", &["remote_pid"]);
    database.direct().run("UPDATE t SET n = 2");
    pooler.reload(&settings(&database, &format!("{limits}\npool: {{size: 5}}")));
    assert_eq!(client.value(CACHED), "1");
    assert_eq!(client.query(WORK).sqlstate(), "55000");
    assert_eq!(pooler.show("SERVERS", &["remote_pid"]), backends);
}

#[test]
fn lifting_a_limit_frees_those_whom_it_held() {
    for limit in ["admission: {transactions: {LIMIT}}", "classes: [{name: all, match: {}, LIMIT}]"] {
        let (database, pooler) = start(&limit.replace("LIMIT", "rate: 0.001, burst: 1"));
        pooler.connect().run(WORK);
        let mut waiter = waiting(&pooler, WORK, 1);
        pooler.reload(&settings(&database, ""));
        waiter.until(b'Z').ok();
    }
}

#[test]
fn cache_rules_come_and_go() {
    let (database, pooler) = start("");
    let (mut direct, mut client) = (database.direct(), pooler.connect());
    direct.run("CREATE TABLE t AS SELECT 0 AS n");
    let mut reads_after_writes = |ttl: &str| {
        pooler.reload(&settings(&database, &format!("cache: {{rules: [{{match: FROM t, ttl: {ttl}}}]}}")));
        [(); 2].map(|()| (direct.run("UPDATE t SET n = n + 1"), client.value("SELECT n FROM t")).1)
    };
    assert_eq!(reads_after_writes("1h"), ["1", "1"]);
    assert_eq!(reads_after_writes("1h"), ["1", "1"]);
    assert_eq!(reads_after_writes("30m"), ["5", "5"]);
    assert_eq!(reads_after_writes("0s"), ["7", "8"]);
}

#[test]
fn a_new_limit_on_clients_counts_those_who_are_there_and_drops_none() {
    let (database, pooler) = start("");
    let mut clients = [pooler.connect(), pooler.connect()];
    for (in_user, more) in [("max_clients: 1", ""), ("", "max_clients: 1")] {
        pooler.reload(&leading_to(&database, &database, in_user, more));
        clients.iter_mut().for_each(|client| _ = client.run(WORK));
        assert_eq!(pooler.endpoint().try_connect().err().unwrap().field('C'), "53300");
    }
}

#[test]
fn a_new_time_limit_reaches_a_connected_client() {
    let (database, pooler) = start("");
    let mut client = pooler.connect();
    pooler.reload(&leading_to(&database, &database, "pool: {statement_timeout: 50ms}", ""));
    assert_eq!(client.query("SELECT pg_sleep(20)").sqlstate(), "57014");
}

#[test]
fn only_new_clients_enter_session_mode() {
    let (database, pooler) = start("");
    let mut old = pooler.connect();
    pooler.reload(&leading_to(&database, &database, "pool: {mode: session}", ""));
    let mut new = pooler.connect();
    new.run(WORK);
    old.run(WORK);
    pooler.await_row("CLIENTS", &["id", "state"], &format!("{}|idle", old.pid()));
    pooler.await_row("CLIENTS", &["id", "state"], &format!("{}|active", new.pid()));
}

#[test]
fn a_users_own_minimum_is_opened_and_its_own_size_shown() {
    let (database, pooler) = start("");
    pooler.reload(&leading_to(&database, &database, "pool: {min: 2, size: 4}", ""));
    pooler.await_metric("pgsluice_backends_idle", 2);
    assert_eq!(pooler.show("USERS", &["pool_size", "current_connections"]), ["4|2"]);
}

#[test]
fn clients_of_a_forced_user_move_into_one_pool_under_one_cap() {
    let (database, pooler) = start("");
    let (mut client, name, owner) = (pooler.connect(), &database.name, Postgres::shared().database());
    let forced = settings(&database, "pool: {size: 1}")
        .replace("dbname:", &format!("user: {}, password: {PASSWORD}, dbname:", owner.name))
        .replace("users:\n", &format!("users:\n  visitor: {{password: {PASSWORD}}}\n"));
    pooler.reload(&forced);
    assert_eq!(client.value("BEGIN; SELECT session_user"), owner.name);
    let mut visitor = pooler.endpoint().with("user", "visitor").connect();
    visitor.send(&[query(WORK)]);
    pooler.await_row("POOLS", &["database", "user", "cl_waiting"], &format!("{name}|{}|1", owner.name));
    client.run("COMMIT");
    visitor.until(b'Z').ok();
}

#[test]
fn tls_can_be_required_without_dropping_those_who_have_none() {
    let ((database, pooler), pki) = (start(""), Pki::default());
    let mut plain = pooler.connect();
    pooler.reload(&settings(&database, &format!("tls: {{mode: require, {}}}", pki.pair("server"))));
    plain.run(WORK);
    assert!(pooler.endpoint().try_connect().is_err());
    pooler.endpoint().psql("sslmode=require", WORK).unwrap();
}

#[test]
fn a_rotated_password_holds_for_logins_and_for_new_backends() {
    let (database, pooler) = start("");
    let mut client = pooler.connect();
    database.superuser().run(&format!("ALTER ROLE {} PASSWORD 'rotated'", database.name));
    pooler.reload(&settings(&database, "").replace(PASSWORD, "rotated"));
    pooler.console().run("RECONNECT");
    client.run(WORK);
    let mut endpoint = pooler.endpoint();
    assert_eq!(endpoint.try_connect().err().unwrap().field('C'), "28P01");
    endpoint.password = "rotated".into();
    endpoint.connect().run(WORK);
}

#[test]
fn clients_of_a_removed_database_finish_their_transaction_and_are_told() {
    let (database, pooler) = start("");
    let mut client = in_transaction(&pooler);
    pooler.reload("databases: {other: {host: 127.0.0.1}}");
    client.run("CREATE TABLE finished (); COMMIT");
    assert!(client.until_closed().error().field('M').contains("has been removed from the settings"));
    database.direct().run("TABLE finished");
}

#[test]
fn a_bad_file_changes_nothing_and_says_why() {
    let (database, pooler) = start("pool: {size: 3}");
    let mut client = pooler.connect();
    for (more, cause) in [
        ("pool: {size: 1, sise: 2}", "line 5: unknown key `sise`"),
        ("pool: {size: 1}\ntls: {cert: missing.crt, key: missing.key}", "missing."),
        ("pool: {size: 1}\nauth: {hba_file: missing.conf}", "missing.conf"),
    ] {
        pooler.rewrite(&settings(&database, more));
        let message = pooler.console().query("RELOAD").error().field('M');
        assert!(message.contains(cause) && pooler.log().contains(cause), "{message}");
    }
    client.run(WORK);
    assert_eq!(pooler.show("QUEUES", &["pool_size"]), ["3"]);
    assert_eq!(pooler.metric("pgsluice_reloads_total failed"), 3.0);
    assert_eq!(pooler.metric("pgsluice_last_reload_succeeded"), 0.0);
    pooler.reload(&settings(&database, ""));
    assert_eq!(pooler.metric("pgsluice_last_reload_succeeded"), 1.0);
}

#[test]
fn what_takes_a_restart_is_named_and_the_rest_applies() {
    let (database, pooler) = start("");
    pooler.rewrite(&settings(&database, "threads: 1\npool: {size: 7}"));
    let warning = pooler.console().run("RELOAD").tagged(b'N').next().unwrap().field('M');
    assert!(warning.contains("restart to change threads"), "{warning}");
    assert_eq!(pooler.show("DATABASES", &["pool_size"])[0], "7");
}

#[test]
fn no_transaction_is_lost_or_doubled_under_a_stream_of_reloads() {
    let (database, pooler) = start("");
    database.direct().run("CREATE TABLE t (n int)");
    std::thread::scope(|scope| {
        let write = || {
            let mut client = pooler.connect();
            for _ in 0..40 {
                for sql in ["BEGIN", "INSERT INTO t VALUES (1)", "COMMIT", "SELECT count(*) FROM t"] {
                    client.run(sql);
                }
            }
        };
        let writers = [(); 6].map(|()| scope.spawn(write));
        for round in (0..).take_while(|_| !writers.iter().all(|writer| writer.is_finished())) {
            let (size, trip_after) = (1 + round % 3, 5 + round / 8 % 2);
            pooler.reload(&settings(
                &database,
                &format!("pool: {{size: {size}}}\nbreaker: {{trip_after: {trip_after}h}}"),
            ));
            assert!(pooler.show("SERVERS", &["id"]).len() <= 3);
            pooler.connect().run(WORK);
        }
    });
    assert_eq!(database.direct().value("SELECT count(*) FROM t"), "240");
}

#[test]
fn a_service_manager_is_told_each_stage_and_finds_the_pid_file() {
    let (database, folder) = (Postgres::shared().database(), tempfile::tempdir_in("/tmp").unwrap());
    let (socket_path, pid_file) = (folder.path().join("notify"), folder.path().join("pid"));
    let socket = UnixDatagram::bind(&socket_path).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    let told = || {
        let mut bytes = [0; 256];
        let len = socket.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..len]).into_owned()
    };
    let mut program = Command::new(env!("CARGO_BIN_EXE_pgsluice"));
    program.env("NOTIFY_SOCKET", &socket_path);
    let settings = settings(&database, &format!("pid_file: {}", pid_file.display()));
    let mut pooler = Pooler::start_with(program, &settings, &database.name);
    assert_eq!(told(), "READY=1\n");
    assert_eq!(std::fs::read_to_string(&pid_file).unwrap(), format!("{}\n", pooler.pid()));
    pooler.signal(Signal::HUP);
    assert!(told().starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(told(), "READY=1\n");
    pooler.signal(Signal::TERM);
    assert_eq!(told(), "STOPPING=1\n");
    assert!(pooler.await_exit().success() && !pid_file.exists());
}

#[test]
fn during_the_shutdown_delay_it_is_unready_and_still_serves_newcomers() {
    let (_database, mut pooler) = start("shutdown_delay: 1h");
    eventually("it is ready", || pooler.http("/readyz").0 == 200);
    pooler.signal(Signal::TERM);
    eventually("it is unready", || pooler.http("/readyz").0 == 503);
    pooler.connect().run(WORK);
    pooler.signal(Signal::TERM);
    assert!(pooler.await_exit().success());
}

#[test]
fn the_units_reload_fails_on_a_bad_file_but_not_on_a_server_that_is_down() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("pgsluice.yaml");
    let unit = include_str!("../../packaging/pgsluice.service");
    let first = unit.lines().find_map(|line| line.strip_prefix("ExecReload=/usr/bin/pgsluice ")).unwrap();
    let arguments = first.replace("/etc/pgsluice/pgsluice.yaml", file.to_str().unwrap());
    let passes = |more: &str| {
        std::fs::write(&file, format!("databases: {{app: {{host: {}}}}}\n{more}", folder.path().display())).unwrap();
        Command::new(env!("CARGO_BIN_EXE_pgsluice")).args(arguments.split(' ')).output().unwrap().status.success()
    };
    assert_eq!(["", "pool: {sise: 1}", "auth: {hba_file: missing}"].map(passes), [true, false, false]);
}
