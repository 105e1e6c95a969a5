//! `pg_hba.conf`, and the address behind a load balancer.

use super::*;

const SETTINGS: &str = "auth: {hba_file: FILES/hba}\nusers: {NAME: {password: 'VERIFIER'}}";

#[test]
fn the_first_rule_that_matches_decides_and_no_rule_means_no_entry() {
    let scene = Scene::new();
    scene.write("barred", "someone, NAME # not here");
    scene.write("more", "host sameuser \"/^test\\d+$\" 127.0.0.0 255.0.0.0 \\\r\n  scram-sha-256");
    scene.write("hba", "\u{feff}host postgres @barred all reject\r\ninclude more\r\nlocal all all password\r\n");
    let pooler = scene.pooler(SETTINGS);
    scene.admits(&pooler, "");
    scene.admits(&pooler, "host=SOCKET dbname=postgres");
    scene.refuses(
        &pooler,
        "dbname=postgres",
        "pg_hba.conf rejects the connection for host \"127.0.0.1\", user \"NAME\"",
    );
    scene.refuses(&pooler, "dbname=template1", "no pg_hba.conf entry");
}

#[test]
fn physical_replication_needs_its_own_rule_and_logical_goes_by_database() {
    let scene = Scene::new();
    scene.write("hba", "host all all all scram-sha-256");
    let pooler = scene.pooler(SETTINGS);
    scene.refuses(&pooler, "replication=true", "no pg_hba.conf entry");
    scene.admits(&pooler, "replication=database");
}

#[test]
fn no_spelling_of_replication_turns_its_rule_into_a_session() {
    let scene = Scene::new();
    scene.write("hba", "host replication all all scram-sha-256");
    let pooler = scene.pooler(SETTINGS);
    for off in ["f", "N", "of", "fal"] {
        scene.refuses(&pooler, &format!("replication={off}"), "no pg_hba.conf entry");
    }
    scene.refuses(&pooler, "replication=maybe", "invalid value");
}

#[test]
fn a_replication_client_cannot_name_another_user_or_database_in_its_options() {
    let scene = Scene::asked_by("trust");
    let pooler = scene.pooler("users: {NAME: {password: secret}}");
    scene.admits(&pooler, "replication=database");
    // With the server full, the greeting is given without asking it about the settings.
    scene.sql("ALTER ROLE NAME CONNECTION LIMIT 1");
    for option in ["user=postgres", "USER=postgres", "database=postgres", "replication=off"] {
        scene.refuses(&pooler, &format!("replication=database options='-c {option}'"), "unrecognized configuration");
    }
}

#[test]
fn a_connection_limit_of_zero_revokes_a_login_and_a_full_one_does_not() {
    let scene = Scene::new();
    let pooler = scene.pooler("users: {NAME: {password: secret}}");
    let mut client = pooler.connect();
    let backend = client.value("SELECT pg_backend_pid() + 0");
    for (limit, is_admitted) in [(1, true), (0, false)] {
        scene.sql(&format!("ALTER ROLE NAME CONNECTION LIMIT {limit}"));
        let others = format!("FROM pg_stat_activity WHERE usename = 'NAME' AND pid <> {backend}");
        scene.sql(&format!("SELECT pg_terminate_backend(pid, 30000) {others}"));
        // Settings that no client has had before are put to the server at once.
        let log_in = || scene.log_in(&pooler, &format!("options='-c a.b={}'", rand::random::<u32>()));
        if is_admitted {
            assert!(log_in().is_ok());
        } else {
            eventually("the login is refused", || log_in().is_err_and(|error| error.contains("limit")));
        }
    }
}

#[test]
fn a_name_that_the_server_would_shorten_meets_the_rule_for_its_short_form() {
    let scene = Scene::new();
    let long = format!("{:x<63}", scene.name);
    scene.write("hba", &format!("host all {long} all reject\nhost {long} all all reject\nhost all all all md5"));
    let pooler = scene.pooler(SETTINGS);
    scene.refuses(&pooler, &format!("user={long}y"), "pg_hba.conf rejects");
    scene.refuses(&pooler, &format!("dbname={long}y"), "pg_hba.conf rejects");
}

#[test]
fn rules_see_the_address_that_a_trusted_load_balancer_reports() {
    let scene = Scene::new();
    scene.write("hba", "host all all 192.0.2.0/24 scram-sha-256");
    let pooler = scene.pooler(&format!("{SETTINGS}\nproxy_protocol: {{trusted: [127.0.0.1/32]}}"));
    assert_eq!(from_address(&pooler.endpoint(), "192.0.2.7"), Ok(()));
    assert!(from_address(&pooler.endpoint(), "198.51.100.7").unwrap_err().contains("host \"198.51.100.7\""));
}

#[test]
fn a_rule_that_cannot_be_honoured_stops_the_start_and_is_named() {
    let scene = Scene::new();
    for (line, cause) in [
        ("host all +staff all reject", "`+staff` is not supported"),
        ("hostssl all all all cert", "client certificates can only be checked with `tls.ca`"),
        ("local all all peer map=staff", "there is no map `staff`"),
    ] {
        scene.write("hba", &format!("host all all all md5\n{line}"));
        let error = scene.startup_error(SETTINGS);
        assert!(error.contains(&format!("/hba, line 2: {cause}")), "{error}");
    }
    assert!(scene.startup_error("auth: {query: SELECT 1}").contains("needs an `auth.user`"));
}
