//! Real clients through a `pgbouncer.ini`, and the commands and flags around it.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Output};

use crate::support::{Database, Endpoint, PASSWORD, Pki, Pooler, Postgres, VERIFIER, eventually};

const FIND_USER: &str = "CREATE FUNCTION find_user(name) RETURNS TABLE (usename name, passwd text) SECURITY DEFINER \
    LANGUAGE sql AS 'SELECT usename, passwd FROM pg_shadow WHERE usename = $1'";
const IDENTITY: &str = "SELECT current_user, ssl FROM pg_stat_ssl WHERE pid IN (SELECT pg_backend_pid())";

fn pgsluice(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_pgsluice")).args(arguments).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// A server with TLS on which `lookup` can find users, and the files that the samples name.
fn site(rules: &str) -> (Database, Pki) {
    let (database, pki) = (Postgres::start().database(), Pki::default());
    pki.issue("lookup", "ca", "lookup", "extendedKeyUsage=clientAuth");
    pki.secure(&database.server, "server", &format!("{rules}\nhostssl all all 127.0.0.1/32 scram-sha-256"));
    database.superuser().run(&format!("CREATE ROLE lookup LOGIN PASSWORD '{VERIFIER}'; {FIND_USER}"));
    database.server.superuser("postgres").run(FIND_USER);
    fs::write(pki.path("userlist.txt"), format!("\"lookup\" \"{PASSWORD}\"\n")).unwrap();
    (database, pki)
}

/// A pooler that reads the sample itself, and one that reads its import.
fn poolers(sample: &str, database: &Database, pki: &Pki) -> [Pooler; 2] {
    let ini = sample.replace("/etc/pgbouncer/", &pki.path("")).replace("5432", &database.server.port.to_string());
    fs::write(pki.path("pgbouncer.ini"), &ini).unwrap();
    let import = pgsluice(&["import", &pki.path("pgbouncer.ini")]);
    assert!(import.status.success(), "{}", text(&import.stderr));
    // Two processes cannot share a PID file.
    let yaml = text(&import.stdout).replace("pooler.pid", "other.pid");
    [&ini, &yaml].map(|settings| Pooler::start(settings, &database.name))
}

#[track_caller]
fn assert_checks_passwords(mut endpoint: Endpoint, options: &str) {
    assert_eq!(endpoint.psql(options, IDENTITY), Ok(format!("{}|t", endpoint.parameters["user"])));
    endpoint.password = "wrong".into();
    assert!(endpoint.psql(options, "SELECT 1").unwrap_err().contains("password authentication failed"));
}

#[test]
fn a_file_like_cloudnative_pgs_serves_clients() {
    let (database, pki) = site("hostssl postgres lookup 127.0.0.1/32 cert");
    let rules = "local pgbouncer pgbouncer peer\n\nhost all all 0.0.0.0/0 md5\nhost all all ::/0 md5\n";
    fs::write(pki.path("pg_hba.conf"), rules).unwrap();
    for pooler in poolers(include_str!("cloudnative-pg.ini"), &database, &pki) {
        assert_checks_passwords(pooler.endpoint(), &format!("sslmode=verify-full sslrootcert={}", pki.path("ca.crt")));
    }
}

#[test]
fn a_file_like_zalandos_serves_clients_only_over_tls() {
    let (database, pki) = site("");
    for pooler in poolers(include_str!("zalando.ini"), &database, &pki) {
        assert_checks_passwords(pooler.endpoint(), "sslmode=require");
        assert!(pooler.endpoint().psql("sslmode=disable", "SELECT 1").is_err());
    }
    assert!(fs::read_to_string(pki.path("pooler.log")).unwrap().contains("stats_users_prefix is left out"));
}

#[test]
fn a_file_like_supabases_serves_clients_as_its_includes_say() {
    let (database, pki) = site("");
    let overrides = "client_tls_sslmode = allow\nclient_tls_cert_file = {}server.crt\nclient_tls_key_file = {}server.key\n\
        pool_mode = statement\n";
    fs::write(pki.path("overrides.ini"), overrides.replace("{}", &pki.path(""))).unwrap();
    for pooler in poolers(include_str!("supabase.ini"), &database, &pki) {
        assert_checks_passwords(pooler.endpoint(), "sslmode=require");
        assert!(pooler.endpoint().psql("", "BEGIN").unwrap_err().contains("statement"));
    }
}

#[test]
fn a_file_like_herokus_serves_only_the_listed_users() {
    let (database, pki) = site("");
    for pooler in poolers(include_str!("heroku.ini"), &database, &pki) {
        assert_checks_passwords(Endpoint::tcp(pooler.port, "lookup", "db1"), "");
        let unlisted = Endpoint::tcp(pooler.port, &database.name, "db1").psql("", "SELECT 1");
        assert!(unlisted.unwrap_err().contains("password authentication failed"));
    }
}

#[test]
fn a_forced_user_and_session_defaults_reach_the_server() {
    let database = Postgres::shared().database();
    let (port, name) = (database.server.port, &database.name);
    let ini = format!(
        "[databases]\n{name} = host=127.0.0.1 port={port} user={name} password='{PASSWORD}' timezone=Asia/Tokyo \
         connect_query='SET work_mem = ''7MB'''\n[pgbouncer]\nauth_type = any\n"
    );
    let pooler = Pooler::start(&ini, name);
    let sql = "SELECT current_user, current_setting('timezone'), current_setting('work_mem')";
    assert_eq!(Endpoint::tcp(pooler.port, "anyone", name).psql("", sql), Ok(format!("{name}|Asia/Tokyo|7MB")));
}

#[test]
fn trust_admits_nobody_whom_the_auth_file_does_not_list() {
    let (database, folder) = (Postgres::shared().database(), tempfile::tempdir().unwrap());
    let (port, name, list) = (database.server.port, &database.name, folder.path().join("userlist.txt"));
    fs::write(&list, "\"listed\" \"\"\n").unwrap();
    let ini = format!(
        "[databases]\n{name} = host=127.0.0.1 port={port} user={name} password={PASSWORD}\n\
         [pgbouncer]\nauth_type = trust\nauth_file = {}\n",
        list.display()
    );
    let pooler = Pooler::start(&ini, name);
    assert_eq!(Endpoint::tcp(pooler.port, "listed", name).psql("", "SELECT 1"), Ok("1".into()));
    assert!(Endpoint::tcp(pooler.port, "unlisted", name).psql("", "SELECT 1").is_err());
}

#[test]
fn a_refused_setting_stops_the_file_and_its_import_from_being_used() {
    let folder = tempfile::tempdir().unwrap();
    let [ini, yaml] = ["pgbouncer.ini", "imported.yaml"].map(|name| folder.path().join(name).display().to_string());
    fs::write(&ini, "[databases]\na = host=127.0.0.1\n[pgbouncer]\nauth_type = pam\n").unwrap();
    let [check, import] = ["check", "import"].map(|command| pgsluice(&[command, &ini]));
    for output in [&check, &import] {
        assert!(!output.status.success() && text(&output.stderr).contains("line 4: auth_type is refused: pam"));
    }
    fs::write(&yaml, import.stdout).unwrap();
    assert!(text(&pgsluice(&["check", &yaml]).stderr).contains("not_imported"));
}

#[test]
fn an_offline_check_fails_on_what_would_stop_a_start() {
    let folder = tempfile::tempdir().unwrap();
    let ini = folder.path().join("pgbouncer.ini").display().to_string();
    let check = |setting: &str| {
        fs::write(&ini, format!("[databases]\na = host=127.0.0.1\n[pgbouncer]\n{setting}\n")).unwrap();
        let output = pgsluice(&["check", "--offline", &ini]);
        (!output.status.success()).then(|| text(&output.stderr).to_string())
    };
    let log = |name: &str| format!("logfile = {}", folder.path().join(name).display());
    assert_eq!(check(&log("log")), None);
    assert!(!folder.path().join("log").exists());
    assert!(check(&log("missing/log")).unwrap().contains("cannot write the log file"));
    assert!(check("unix_socket_group = nobody-has-this").unwrap().contains("no such group"));
}

#[test]
fn quiet_and_verbose_steer_the_log() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let [ini, log, stderr] = ["pgbouncer.ini", "log", "stderr"].map(|name| folder.path().join(name));
    let general =
        format!("logfile = {}\nunix_socket_dir = {}\nlisten_port = 7", log.display(), folder.path().display());
    let database = Postgres::shared().database();
    let entry = format!("host=127.0.0.1 port={} user={} password={PASSWORD}", database.server.port, database.name);
    fs::write(&ini, format!("[databases]\n* = {entry}\n[pgbouncer]\nauth_type = any\n{general}\n")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgsluice"));
    let mut process = command.args(["-q", "-vv"]).arg(ini).stderr(fs::File::create(&stderr).unwrap()).spawn().unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let logged = |text| fs::read_to_string(&log).is_ok_and(|log| log.contains(text));
        eventually("the pooler listens", || logged(".s.PGSQL.7"));
        Endpoint::unix(folder.path(), 7, "anyone", &database.name).connect();
        eventually("the login is logged", || logged("client logged in"));
    }));
    process.kill().and_then(|()| process.wait()).unwrap();
    outcome.unwrap();
    assert_eq!(fs::read_to_string(stderr).unwrap(), "");
    assert_eq!(text(&pgsluice(&["-V"]).stdout), concat!("pgsluice ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[test]
fn bash_completes_a_command() {
    let script = text(&pgsluice(&["completions", "bash"]).stdout).to_string();
    let ask = "COMP_WORDS=(pgsluice imp); COMP_CWORD=1; _pgsluice pgsluice imp pgsluice; echo \"${COMPREPLY[@]}\"";
    assert_eq!(text(&Command::new("bash").args(["-c", &(script + ask)]).output().unwrap().stdout), "import\n");
}
