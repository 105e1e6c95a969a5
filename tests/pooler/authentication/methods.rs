//! Each method, with each kind of secret.

use super::*;

fn knowing(scene: &Scene, method: &str, secret: &str) -> Pooler {
    scene.pooler(&format!(
        "auth: {{method: {method}, allow_unlisted: false}}\nusers: {{NAME: {{password: '{secret}'}}}}"
    ))
}

#[track_caller]
fn checks_passwords(scene: &Scene, pooler: &Pooler, kind: u8) {
    scene.refuses(pooler, "password=wrong", WRONG_PASSWORD);
    scene.admits(pooler, "");
    scene.refuses(pooler, "password=wrong", WRONG_PASSWORD);
    scene.refuses(pooler, "user=stranger", WRONG_PASSWORD);
    assert_eq!([challenge(&pooler.endpoint()), challenge(&pooler.endpoint().with("user", "stranger"))], [kind; 2]);
}

#[test]
fn md5_works_from_a_password_and_from_a_verifier_that_also_logs_in_to_the_server() {
    let scene = Scene::asked_by("md5");
    let verifier = scene.stored_password();
    for secret in [PASSWORD, &verifier] {
        checks_passwords(&scene, &knowing(&scene, "md5", secret), 5);
    }
    scene.refuses(&knowing(&scene, "md5", &verifier), &format!("password={verifier}"), WRONG_PASSWORD);
}

#[test]
fn md5_turns_into_scram_for_a_scram_verifier_but_scram_never_into_md5() {
    let scene = Scene::new();
    checks_passwords(&scene, &knowing(&scene, "md5", VERIFIER), 10);
    let scene = Scene::asked_by("md5");
    let pooler = knowing(&scene, "scram-sha-256", &scene.stored_password());
    scene.refuses(&pooler, "", WRONG_PASSWORD);
    assert!(pooler.log().contains("an md5 verifier needs the method md5"));
}

#[test]
fn the_password_method_works_with_every_kind_of_secret() {
    for scene in [Scene::new(), Scene::asked_by("md5")] {
        let verifier = scene.stored_password();
        let pooler = knowing(&scene, "password", &verifier);
        checks_passwords(&scene, &pooler, 3);
        scene.refuses(&pooler, &format!("password={verifier}"), WRONG_PASSWORD);
    }
    let scene = Scene::asked_by("password");
    checks_passwords(&scene, &knowing(&scene, "password", PASSWORD), 3);
}

#[test]
fn trust_must_be_written_down_and_admits_only_roles_that_the_server_does() {
    let scene = Scene::asked_by("trust");
    scene.refuses(&knowing(&scene, "scram-sha-256", VERIFIER), "password=''", "no password supplied");
    let pooler = scene.pooler("auth: {method: trust}");
    scene.admits(&pooler, "password=''");
    scene.sql("CREATE ROLE NAME_guarded LOGIN PASSWORD 'VERIFIER'; CREATE ROLE NAME_off IN ROLE by_trust");
    scene.refuses(&pooler, "user=NAME_guarded", "the pooler has none for this user");
    scene.refuses(&pooler, "user=NAME_off", "not permitted to log in");
    assert!(!pooler.http("/metrics").1.contains(&scene.fill("NAME_")));
    scene.refuses(&scene.pooler("auth: {method: trust, allow_unlisted: false}"), "", "trust authentication failed");
    scene.refuses(&knowing(&scene, "reject", VERIFIER), "", "auth.method rejects the connection");
}

#[test]
fn peer_admits_the_unix_user_under_its_own_name_or_one_that_a_map_gives() {
    let scene = Scene::new();
    scene.write("hba", "local all all peer map=staff");
    scene.write("ident", &format!("staff \"{}\" NAME\nstaff someone NAME_other", unix_user()));
    let pooler =
        scene.pooler("auth: {hba_file: FILES/hba, ident_file: FILES/ident}\nusers: {NAME: {password: secret}}");
    scene.admits(&pooler, "host=SOCKET password=''");
    scene.refuses(&pooler, "host=SOCKET user=NAME_other", "peer authentication failed");
    let pooler = scene.pooler("auth: {method: peer}\ndatabases: {NAME: {SERVER, user: NAME, password: secret}}");
    let own = format!("user='{}'", unix_user());
    scene.admits(&pooler, &format!("host=SOCKET {own}"));
    scene.refuses(&pooler, "host=SOCKET", "peer authentication failed");
    scene.refuses(&pooler, &own, "peer authentication failed");
}

#[test]
fn a_forced_user_serves_listed_clients_but_no_other_role_of_the_server() {
    let scene = Scene::new();
    scene.sql("CREATE ROLE NAME_other LOGIN PASSWORD 'VERIFIER'");
    let pooler =
        scene.pooler("databases: {NAME: {SERVER, user: NAME, password: secret}}\nusers: {guest: {password: own}}");
    scene.admits(&pooler, "user=guest password=own");
    scene.refuses(&pooler, "user=guest", WRONG_PASSWORD);
    scene.refuses(&pooler, "user=NAME_other", WRONG_PASSWORD);
    let pooler = scene
        .pooler("databases: {NAME: {SERVER, user: NAME}}\nusers: {guest: {password: own}, NAME: {password: secret}}");
    scene.admits(&pooler, "user=guest password=own");
}

#[test]
fn endless_names_that_share_a_forced_user_leave_no_pools_or_series_behind() {
    let scene = Scene::new();
    // Every pool holds a copy of this, so that few are needed to show.
    let auth = format!("auth: {{method: trust, dbname: {}}}", "x".repeat(20_000));
    let pooler = scene.pooler(&(auth + "\ndatabases: {NAME: {SERVER, user: NAME, password: secret}}"));
    let visit = |numbers: std::ops::Range<u32>| {
        numbers.for_each(|number| drop(pooler.endpoint().with("user", &format!("guest{number}")).connect()));
        let status = fs::read_to_string(format!("/proc/{}/status", pooler.pid())).unwrap();
        let resident = status.split_once("RssAnon:").unwrap().1.split_whitespace().next();
        resident.unwrap().parse::<i64>().unwrap()
    };
    let (before, after) = (visit(0..990), visit(990..1900));
    assert!(after - before < 8000, "it grew from {before} kB to {after} kB");
    assert!(!pooler.http("/metrics").1.contains("guest"));
}

#[test]
fn a_database_gives_default_settings_that_a_client_can_override_and_reset_to() {
    let scene = Scene::new();
    let pooler = scene.pooler("databases: {NAME: {SERVER, settings: {TimeZone: Asia/Tokyo, work_mem: 5MB}}}");
    let mut client = pooler.endpoint().with("options", "-c work_mem=6MB").connect();
    assert_eq!(client.reported["TimeZone"], "Asia/Tokyo");
    client.run("SET timezone = 'UTC'; RESET ALL");
    assert_eq!(client.value("SELECT current_setting('timezone'), current_setting('work_mem')"), "Asia/Tokyo|6MB");
}

#[test]
fn a_client_that_never_gives_its_password_is_let_go() {
    let scene = Scene::new();
    let pooler = scene.pooler("auth: {timeout: 500ms}");
    let mut client = pooler.endpoint().open();
    client.send(&[pooler.endpoint().startup_packet()]);
    assert_eq!(client.until_closed().sqlstate(), "57014");
    assert_eq!(pooler.endpoint().open().until_closed().tags(), "");
}

#[test]
fn hashing_a_guess_holds_up_neither_the_relay_nor_a_password_that_is_known() {
    let scene = Scene::new();
    let endless = VERIFIER.replacen("$1:", "$2000000000:", 1);
    let pooler = scene.pooler(&format!(
        "auth: {{method: password}}\nusers: {{NAME: {{password: 'VERIFIER'}}, slow: {{password: '{endless}'}}}}"
    ));
    scene.admits(&pooler, "");
    let guess = |_| {
        let endpoint = pooler.endpoint().with("user", "slow");
        let mut client = endpoint.open();
        client.send(&[endpoint.startup_packet()]);
        client.until(b'R');
        client.send(&[crate::support::message::message(b'p', &[b"guess\0"])]);
        client
    };
    let _guesses: Vec<_> = (0..20).map(guess).collect();
    scene.admits(&pooler, "");
}
