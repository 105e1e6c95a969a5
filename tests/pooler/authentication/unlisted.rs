//! Users with no credentials in the settings, whose passwords the server checks.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::*;

const TRIES: &str = "pgsluice_auth_tries_total";

#[test]
fn a_password_is_tried_once_and_then_opens_backends_however_the_server_asks() {
    for scene in [Scene::new(), Scene::asked_by("md5"), Scene::asked_by("password")] {
        let pooler = scene.pooler("");
        let mut clients = std::thread::scope(|scope| {
            [(); 10].map(|()| scope.spawn(|| pooler.connect())).map(|login| login.join().unwrap())
        });
        scene.admits(&pooler, "host=SOCKET");
        assert_eq!(pooler.metric(TRIES), 1.0);
        scene.refuses(&pooler, "password=wrong", WRONG_PASSWORD);
        scene.end_backends();
        assert_eq!(clients[0].value("SELECT session_user"), scene.name);
    }
}

#[test]
fn a_server_that_asks_for_no_password_vouches_for_nobody() {
    let scene = Scene::asked_by("trust");
    let pooler = scene.pooler("");
    scene.refuses(&pooler, "", WRONG_PASSWORD);
    assert!(pooler.log().contains("the server did not ask for the password"));
}

#[test]
fn only_the_right_password_learns_why_the_server_refuses() {
    let scene = Scene::new();
    scene.sql("CREATE ROLE NAME_off PASSWORD 'VERIFIER'; CREATE ROLE NAME_old LOGIN PASSWORD 'VERIFIER' VALID UNTIL '2001-01-01'");
    let pooler = scene.pooler("");
    let wrong = scene.log_in(&pooler, "password=wrong").unwrap_err();
    for user in ["stranger", &scene.fill("NAME_off"), &scene.fill("NAME_old")] {
        let error = scene.log_in(&pooler, &format!("user={user} password=wrong")).unwrap_err();
        assert_eq!(error, wrong.replace(&scene.name, user));
    }
    scene.refuses(&pooler, "user=NAME_old", WRONG_PASSWORD);
    scene.refuses(&pooler, "user=NAME_off", "not permitted to log in");
    for pooler in [pooler, scene.pooler("databases: {NAME: {SERVER}}")] {
        scene.refuses(&pooler, "dbname=missing", "database \"missing\" does not exist");
        scene.refuses(&pooler, "dbname=missing password=wrong", WRONG_PASSWORD);
    }
}

#[test]
fn a_password_is_never_asked_for_over_a_network_in_the_clear() {
    let scene = Scene::new();
    let pooler = scene.pooler("proxy_protocol: {trusted: [127.0.0.1/32]}");
    assert_eq!(from_address(&pooler.endpoint(), "127.0.0.1"), Ok(()));
    assert!(from_address(&pooler.endpoint(), "192.0.2.7").unwrap_err().contains(WRONG_PASSWORD));
    assert!(pooler.log().contains("an unlisted user needs TLS"));
}

#[test]
fn a_userlist_keeps_other_roles_out_unless_told_otherwise() {
    let scene = Scene::new();
    scene.write("users", "\"someone\" \"else\"");
    scene.refuses(&scene.pooler("auth: {userlist: FILES/users}"), "", WRONG_PASSWORD);
    scene.admits(&scene.pooler("auth: {userlist: FILES/users, allow_unlisted: true}"), "");
}

#[test]
fn a_flood_of_wrong_passwords_is_paced_and_shuts_out_neither_the_right_one_nor_the_server() {
    let scene = Scene::new();
    let pooler = scene.pooler("admission: {connects: {rate: 0.001, burst: 5}}\nbreaker: {trip_after: 300ms}");
    let (is_over, guesses, start) = (AtomicBool::new(false), AtomicUsize::new(0), std::time::Instant::now());
    let guess = || {
        while !is_over.load(Relaxed) {
            let endpoint = with_password(pooler.endpoint(), &format!("guess{}", guesses.fetch_add(1, Relaxed)));
            assert_eq!(endpoint.try_connect().err().unwrap().field('C'), "28P01");
        }
    };
    let outcome = std::thread::scope(|scope| {
        (0..20).for_each(|_| drop(scope.spawn(guess)));
        eventually("the flood is under way", || guesses.load(Relaxed) > 100);
        let outcome = scene.log_in(&pooler, "");
        is_over.store(true, Relaxed);
        outcome
    });
    assert_eq!(outcome, Ok(scene.name.clone()));
    assert!(pooler.metric(TRIES) <= 20.0 + 100.0 * start.elapsed().as_secs_f64());
    assert_eq!(pooler.metric("pgsluice_connect_failures_total") + pooler.metric("pgsluice_breaker_trips_total"), 0.0);
}

#[test]
fn tries_that_hang_are_capped_and_say_nothing_against_the_server() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let settings =
        format!("databases: {{app: {{host: 127.0.0.1, port: {port}}}}}\nadmission: {{queue: {{max_wait: 2s}}}}");
    let pooler = Pooler::start(&settings, "app");
    std::thread::scope(|scope| {
        for number in 0..10 {
            let endpoint = pooler.endpoint().with("user", &format!("user{number}"));
            scope.spawn(move || assert_eq!(endpoint.try_connect().err().unwrap().field('C'), "55000"));
        }
    });
    silent.set_nonblocking(true).unwrap();
    assert_eq!(silent.incoming().map_while(Result::ok).count(), 2);
    assert_eq!(pooler.metric("pgsluice_breaker_trips_total"), 0.0);
}
