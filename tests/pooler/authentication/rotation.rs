//! Passwords that change while the pooler runs.

use rustix::process::Signal;

use super::lookups::with_lookups;
use super::*;

/// Changes the password on the server and then does `tell`. A client from before must get a new backend afterwards.
#[track_caller]
fn rotate(scene: &Scene, pooler: &Pooler, tell: impl FnOnce()) {
    let mut established = pooler.connect();
    scene.sql("ALTER ROLE NAME PASSWORD 'new'");
    tell();
    scene.end_backends();
    assert_eq!(established.value("SELECT session_user"), scene.name);
    scene.admits(pooler, "password=new");
    scene.refuses(pooler, "", WRONG_PASSWORD);
}

fn await_log(pooler: &Pooler, text: &str) {
    eventually(text, || pooler.log().contains(text));
}

#[test]
fn a_changed_password_file_reaches_pools_without_a_signal_or_a_login() {
    let scene = Scene::new();
    scene.write("password", "secret\n");
    let pooler = scene.pooler("users: {NAME: {password_file: FILES/password}}");
    rotate(&scene, &pooler, || {
        scene.write("password", "new\r\n");
        await_log(&pooler, "read the changed passwords");
    });
}

#[test]
fn a_changed_userlist_is_read_and_a_broken_one_changes_nothing() {
    let scene = Scene::new();
    scene.write("users", "\"NAME\" \"VERIFIER\"");
    let pooler = scene.pooler("auth: {userlist: FILES/users}");
    scene.write("users", "\n\"NAME\" hunter2");
    await_log(&pooler, "/users, line 2: ");
    assert!(!pooler.log().contains("hunter2"));
    rotate(&scene, &pooler, || {
        scene.write("users", &format!("\"NAME\" \"{}\"", scene.stored_password()));
        eventually("the new password works", || scene.log_in(&pooler, "password=new").is_ok());
    });
    scene.write("users", "");
    eventually("the user is gone", || scene.log_in(&pooler, "password=new").is_err());
}

#[test]
fn a_reload_brings_new_passwords_and_rules_but_not_from_a_bad_file() {
    let scene = Scene::new();
    let settings = |password| format!("auth: {{hba_file: FILES/hba}}\nusers: {{NAME: {{password: {password}}}}}");
    scene.write("hba", "host all all all password");
    let pooler = scene.pooler(&settings(PASSWORD));
    fs::write(pooler.folder.path().join("pgsluice.yaml"), scene.settings(&settings("new"))).unwrap();
    scene.write("hba", "host all all all ldap");
    pooler.signal(Signal::HUP);
    await_log(&pooler, "/hba, line 1: ");
    rotate(&scene, &pooler, || {
        scene.write("hba", "host all all all scram-sha-256");
        pooler.signal(Signal::HUP);
        eventually("the new rule holds", || challenge(&pooler.endpoint()) == 10);
    });
}

#[test]
fn a_looked_up_password_can_change() {
    let scene = Scene::new();
    let pooler = with_lookups(&scene, "");
    rotate(&scene, &pooler, || eventually("the new password works", || scene.log_in(&pooler, "password=new").is_ok()));
}

#[test]
fn a_password_that_the_server_checks_can_change_at_once() {
    let scene = Scene::new();
    let pooler = scene.pooler("");
    rotate(&scene, &pooler, || scene.admits(&pooler, "password=new"));
}

#[test]
fn a_password_that_is_set_again_with_a_new_salt_keeps_working() {
    for is_looked_up in [true, false] {
        let scene = Scene::new();
        let pooler = if is_looked_up { with_lookups(&scene, "") } else { scene.pooler("") };
        scene.admits(&pooler, "");
        scene.sql("ALTER ROLE NAME PASSWORD 'secret'");
        scene.end_backends();
        // The first backend that the old keys fail to open has them fetched again.
        _ = scene.log_in(&pooler, "");
        scene.admits(&pooler, "");
    }
}

#[test]
fn a_password_that_the_settings_have_before_the_server_does_admits_nobody() {
    let scene = Scene::new();
    scene.write("password", "secret");
    let pooler = scene.pooler("users: {NAME: {password_file: FILES/password}}");
    scene.admits(&pooler, "");
    scene.write("password", "early");
    await_log(&pooler, "read the changed passwords");
    scene.refuses(&pooler, "password=early", "password authentication failed");
}

#[test]
#[ignore = "takes most of a minute"]
fn a_revoked_login_that_the_server_checked_stops_within_a_minute() {
    let scenes = ["NOLOGIN", "VALID UNTIL '2001-01-01'", "PASSWORD 'other'"].map(|change| {
        let scene = Scene::new();
        let pooler = scene.pooler("");
        scene.admits(&pooler, "");
        scene.sql(&format!("ALTER ROLE NAME {change}"));
        (scene, pooler)
    });
    for (scene, pooler) in scenes {
        eventually("the login is refused", || scene.log_in(&pooler, "").is_err());
    }
}
