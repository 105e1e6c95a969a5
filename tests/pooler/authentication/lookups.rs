//! `auth.query`.

use super::*;

const LOOKUPS: &str = "pgsluice_auth_lookups_total";

/// Lookups run as a role that can do nothing else. Like many in use, the query ignores NOLOGIN and VALID UNTIL.
pub fn with_lookups(scene: &Scene, auth: &str) -> Pooler {
    scene.sql(
        "CREATE ROLE NAME_lookup LOGIN PASSWORD 'VERIFIER';
         CREATE FUNCTION public.find(wanted text, OUT name text, OUT secret text) SECURITY DEFINER LANGUAGE sql
         AS 'SELECT rolname, rolpassword FROM pg_authid WHERE rolname = wanted'",
    );
    scene.pooler(&format!(
        "auth: {{user: NAME_lookup, query: 'SELECT * FROM find($1)', {auth}}}\nusers: {{NAME_lookup: {{password: secret}}}}"
    ))
}

#[test]
fn many_logins_share_one_lookup_and_their_keys_open_new_backends() {
    let scene = Scene::new();
    let pooler = with_lookups(&scene, "");
    let mut clients: Vec<_> = std::thread::scope(|scope| {
        let logins: Vec<_> = (0..30).map(|_| scope.spawn(|| pooler.connect())).collect();
        logins.into_iter().map(|login| login.join().unwrap()).collect()
    });
    assert_eq!(pooler.metric(LOOKUPS), 1.0);
    scene.end_backends();
    assert_eq!(clients[0].value("SELECT session_user"), scene.name);
    scene.refuses(&pooler, "password=wrong", WRONG_PASSWORD);
    scene.refuses(&pooler, "user=stranger", WRONG_PASSWORD);
    assert_eq!(challenge(&pooler.endpoint().with("user", "stranger")), 10);
}

#[test]
fn the_default_query_reads_pg_shadow_in_the_database_that_is_named() {
    let scene = Scene::asked_by("md5");
    scene.sql("CREATE ROLE NAME_lookup SUPERUSER LOGIN PASSWORD 'VERIFIER'");
    let pooler = scene
        .pooler("auth: {method: md5, user: NAME_lookup, dbname: postgres}\nusers: {NAME_lookup: {password: secret}}");
    scene.admits(&pooler, "");
    scene.refuses(&pooler, "dbname=missing", "database \"missing\" does not exist");
    scene.refuses(&pooler, "password=wrong", WRONG_PASSWORD);
}

#[test]
fn the_lookup_user_also_does_the_errands_of_listed_users() {
    let scene = Scene::new();
    scene.sql("CREATE ROLE NAME_service LOGIN PASSWORD 'VERIFIER'");
    let pooler =
        scene.pooler("auth: {user: NAME_service}\nusers: {NAME: {password: secret}, NAME_service: {password: secret}}");
    let (mut client, mut superuser) = (pooler.connect(), scene.database.superuser());
    client.run("CREATE TABLE t ()");
    eventually("the service user is connected", || {
        client.run("SELECT FROM t");
        superuser.value(&scene.fill("SELECT count(*) FROM pg_stat_activity WHERE usename = 'NAME_service'")) == "1"
    });
    assert_eq!(pooler.metric(LOOKUPS), 0.0);
}

#[test]
fn a_users_name_is_only_ever_a_value() {
    let scene = Scene::new();
    scene.sql("CREATE ROLE \"NAME'; \\ --\" LOGIN PASSWORD 'VERIFIER'");
    let (pooler, odd) = (with_lookups(&scene, ""), scene.fill("NAME'; \\ --"));
    assert_eq!(pooler.endpoint().with("user", &odd).connect().value("SELECT session_user"), odd);
}

#[test]
fn a_clients_search_path_never_reaches_the_query() {
    let scene = Scene::new();
    let pooler = with_lookups(&scene, "");
    scene.sql(
        "CREATE SCHEMA other; GRANT USAGE ON SCHEMA other TO PUBLIC;
         CREATE FUNCTION other.find(wanted text, OUT name text, OUT secret text) LANGUAGE sql AS $$SELECT wanted, 'planted'$$",
    );
    // Its greeting tries the setting on the very connection that lookups use.
    for path in ["public", "other"] {
        pooler.endpoint().with("user", &scene.fill("NAME_lookup")).with("search_path", path).connect();
    }
    scene.refuses(&pooler, "password=planted options=--search_path=other", WRONG_PASSWORD);
    scene.admits(&pooler, "options=--search_path=other");
}

#[test]
fn a_revoked_login_stops_even_where_the_server_trusts_the_pooler() {
    let scene = Scene::asked_by("trust");
    let pooler = with_lookups(&scene, "");
    let changes =
        [("a", "NOLOGIN"), ("b", "VALID UNTIL '2001-01-01'"), ("c", "PASSWORD 'other'"), ("d", "PASSWORD NULL")];
    for (role, change) in changes {
        scene.sql(&format!("CREATE ROLE NAME_{role} LOGIN IN ROLE by_trust PASSWORD 'VERIFIER'"));
        scene.log_in(&pooler, &format!("user=NAME_{role}")).unwrap();
        scene.sql(&format!("ALTER ROLE NAME_{role} {change}"));
    }
    for (role, change) in changes {
        let endpoint = pooler.endpoint().with("user", &format!("{}_{role}", scene.name));
        eventually(change, || endpoint.try_connect().is_err_and(|error| error.field('C') == "28P01"));
    }
}

#[test]
fn a_query_that_fails_admits_nobody_and_is_explained_only_in_the_log() {
    let scene = Scene::new();
    let pooler = with_lookups(&scene, "allow_unlisted: true");
    scene.sql("DROP FUNCTION find");
    let error = scene.log_in(&pooler, "").unwrap_err();
    assert!(error.contains("auth.query failed") && !error.contains("find"), "{error}");
    assert!(pooler.log().contains("function find(unknown) does not exist"));
    assert_eq!(pooler.metric("pgsluice_server_up"), 1.0);
}

#[test]
fn strangers_leave_no_metric_series_and_a_known_user_logs_in_while_the_server_is_down() {
    let scene = Scene::on(&Postgres::start());
    let pooler = with_lookups(&scene, "");
    scene.admits(&pooler, "");
    for number in 0..50 {
        assert_eq!(challenge(&pooler.endpoint().with("user", &format!("stranger{number}"))), 10);
    }
    assert!(!pooler.http("/metrics").1.contains("stranger"));
    scene.admits(&pooler, "");
    // Not even a reload's doubt keeps a known user out while the server is down.
    scene.database.server.stop("fast");
    pooler.signal(rustix::process::Signal::HUP);
    pooler.await_metric("pgsluice_reloads_total", 1);
    scene.refuses(&pooler, "password=wrong", WRONG_PASSWORD);
    eventually("a lookup goes unanswered", || {
        pooler.connect();
        pooler.metric("pgsluice_server_up") == 0.0
    });
    pooler.connect();
}
