//! Who may enter the console.

use super::*;

const SETTINGS: &str = "admin: {users: [boss], readonly_users: [NAME]}
users: {boss: {password: own}, guest: {password: own}}
max_clients: 1";

fn show(scene: &Scene, pooler: &Pooler, changes: &str) -> Result<String, String> {
    scene.psql(pooler, &format!("dbname=pgbouncer {changes}"), "SHOW VERSION")
}

#[test]
fn the_console_takes_a_password_and_a_place_on_a_list_but_no_clients_seat() {
    let scene = Scene::new();
    let pooler = scene.pooler(SETTINGS);
    let _only = pooler.connect();
    scene.psql(&pooler, "dbname=pgsluice user=boss password=own", "RELOAD").unwrap();
    show(&scene, &pooler, "").unwrap();
    assert!(scene.psql(&pooler, "dbname=pgsluice", "RELOAD").is_err());
    assert!(show(&scene, &pooler, "user=boss").unwrap_err().contains(WRONG_PASSWORD));
    assert!(show(&scene, &pooler, "user=guest").unwrap_err().contains(WRONG_PASSWORD));
    assert!(show(&scene, &pooler, "user=guest password=own").unwrap_err().contains("may not use the console"));
}

#[test]
fn rules_apply_to_the_console_but_not_to_the_processs_own_user_on_the_socket() {
    let scene = Scene::new();
    scene.write("hba", "host sameuser all all md5");
    let pooler = scene.pooler(&format!("{SETTINGS}\nauth: {{hba_file: FILES/hba}}"));
    for user in ["pgsluice", "pgbouncer", &unix_user()] {
        scene.psql(&pooler, &format!("host=SOCKET dbname=pgsluice user='{user}' password=''"), "RELOAD").unwrap();
    }
    for changes in ["user=boss password=own", "host=SOCKET user=boss password=own", "user=pgsluice"] {
        assert!(show(&scene, &pooler, changes).unwrap_err().contains("no pg_hba.conf entry"), "{changes}");
    }
    scene.refuses(&pooler, "host=SOCKET user=pgsluice", "no pg_hba.conf entry");
}

#[test]
fn a_database_may_take_one_of_the_consoles_names() {
    let scene = Scene::new();
    let pooler = scene.pooler("databases: {pgsluice: {SERVER, dbname: NAME}}\nadmin: {users: [NAME]}");
    scene.admits(&pooler, "dbname=pgsluice");
    show(&scene, &pooler, "").unwrap();
}
