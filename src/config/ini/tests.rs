//! The importer, from the text of a file to the settings in force.

use std::time::Duration;

use super::*;
use crate::config::{AuthMethod, Config, Flags, Listen, Mode, Password, Target, TlsVersion};

fn load_among(text: &str, others: &[(&str, &str)]) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in others.iter().chain(&[("pooler.conf", text)]) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    Config::from_file(&folder.path().join("pooler.conf"), Flags::default()).map_err(|error| error.to_string())
}

/// The general settings start on line 2.
fn load(general: &str, databases: &str) -> Result<Config, String> {
    load_among(&format!("[pgbouncer]\n{general}\n[databases]\n{databases}"), &[])
}

#[test]
fn pgbouncers_defaults_hold() {
    let config = load("", "a =").unwrap();
    let database = &config.databases["a"];
    assert_eq!((config.auth.method, config.auth.allow_unlisted.0), (AuthMethod::Md5, Some(false)));
    assert_eq!((config.listen, config.max_clients.0.unwrap().get()), (vec![Listen::Unix("/tmp".into())], 100));
    assert_eq!((database.pool.mode, database.admission.queue.max_wait), (Mode::Session, Duration::from_secs(120)));
    assert_eq!(database.hosts[0].to_string(), "/tmp:5432");
}

#[test]
fn values_are_read_in_pgbouncers_units() {
    let general = "listen_addr = *, ::1\nlisten_port = 7\nunix_socket_dir =\nunix_socket_mode = 504\nquery_timeout = 0.25\n\
        server_idle_timeout = 0\nserver_tls_protocols = secure,!tlsv1.2\nadmin_users = a, 12\nso_reuseport = 1";
    let config = load(general, "a = host=x,::1,x port=9\n[peers]\n1 = host=p\n2 = host=q port=8").unwrap();
    let database = &config.databases["a"];
    assert_eq!(config.listen.iter().map(Value::show).collect::<Vec<_>>(), ["0.0.0.0:7", "[::]:7", "[::1]:7"]);
    assert_eq!((config.unix_socket.mode.0, config.reuse_port, &*config.admin.users[1]), (0o770, true, "12"));
    assert_eq!(database.pool.statement_timeout, Some(Duration::from_millis(250)));
    assert!(database.pool.idle_timeout > Duration::from_secs(300 * 86_400));
    assert_eq!((database.server_tls.min_version, database.target), (TlsVersion::V1_3, Target::Any));
    let hosts = database.hosts.iter().chain(&config.fleet.peers).map(Value::show);
    assert_eq!(hosts.collect::<Vec<_>>(), ["x:9", "[::1]:9", "p:6432", "q:8"]);
}

#[test]
fn the_last_of_a_repeated_key_counts_across_includes() {
    let text = "\u{feff}[PgBouncer]\r\nDefault_Pool_Size = 1\r\n%include more.ini\r\na = host=last\r\n";
    let config = load_among(text, &[("more.ini", "default_pool_size=2\n[databases]\na = host=first pool_size=3")]);
    let database = &config.unwrap().databases["a"];
    assert_eq!((&*database.hosts[0].name, database.pool.size.get()), ("last", 2));
    assert!(load_among("%include pooler.conf", &[]).unwrap_err().contains("does a file include itself?"));
    let error = load_among("[databases]\na=\n%include b", &[("b", "[pgbouncer]\npool_mode = x")]).unwrap_err();
    assert!(
        error.starts_with("line 2 of /") && error.contains("/b: pool_mode is refused: `x` is not one of"),
        "{error}"
    );
}

#[test]
fn quoted_names_and_values_stay_text() {
    let config = load("", "'my db' = user=007 password = 'it''s ${HOME}; #1' dbname=null\n\"b\"\"c\" =").unwrap();
    let database = &config.databases["my db"];
    assert_eq!((database.user.as_deref(), database.dbname.as_deref()), (Some("007"), Some("null")));
    assert_eq!(database.password, Some(Password::Plain("it's ${HOME}; #1".into())));
    assert!(config.databases.contains_key("b\"c"));
    for line in ["a = password='hunter2", "a = password=x hunter2", "hunter2"] {
        let error = load("", line).unwrap_err();
        assert!(error.starts_with("line 4: ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_comment_after_a_value_is_not_taken_for_part_of_it() {
    assert_eq!(load("admin_users = a ; , b", "a =").unwrap_err(), "line 2: a comment needs a line of its own");
    assert_eq!(load("", "a = host=h # port=1").unwrap_err(), "line 4: a comment needs a line of its own");
    assert_eq!(load("", "a = host=h\u{a0}port=1").unwrap().databases["a"].hosts[0].port, 1);
}

#[test]
fn a_restriction_that_cannot_be_kept_is_refused_by_name() {
    for line in [
        "auth_type = ldap",
        "auth_type = hba",
        "disable_pqexec = 1",
        "max_packet_size = 1000",
        "max_user_client_connections = 5",
        "user = somebody-else",
        "client_tls_protocols = tlsv1.1",
        "unix_socket_dir = @abstract",
        "default_pool_size = 0",
        "auth_tpye = md5",
    ] {
        let (error, name) = (load(line, "a = host=h").unwrap_err(), line.split(' ').next().unwrap());
        assert!(error.starts_with(&format!("line 2: {name} is refused: ")), "{error}");
    }
    for pair in ["connect_query='SET ROLE reader'", "connect_query='SET role = reader'", "sslmode=require"] {
        let (error, name) = (load("", &format!("a = {pair}")).unwrap_err(), pair.split('=').next().unwrap());
        assert!(error.starts_with(&format!("line 4: {name} is refused: ")), "{error}");
    }
    assert!(load("auth_type = any", "a = host=h").unwrap_err().contains("needs a user="));
}

#[test]
fn a_connect_query_of_sets_means_what_it_did() {
    for (set, name, value) in [
        ("search_path = ''Foo''", "search_path", "\"Foo\""),
        ("search_path TO \"$user\", Public", "search_path", "\"$user\", public"),
        ("TIME ZONE ''Asia/Tokyo''", "timezone", "Asia/Tokyo"),
    ] {
        let config = load("", &format!("a = host=h connect_query='SET {set}'")).unwrap();
        assert_eq!(config.databases["a"].settings, [(name.into(), value.into())]);
    }
}

#[test]
fn limits_on_connections_cap_pools_and_servers() {
    let general = "max_db_connections = 8\nmax_db_client_connections = 50\nmin_pool_size = 5";
    let entries = "a = host=h\nb = host=h max_db_connections=3\nc = host=i max_db_connections=0\n\
        [users]\nu = max_user_connections=2 max_user_client_connections=9 pool_mode=statement\nv = pool_size=30";
    let config = load(general, entries).unwrap();
    let limits = |name: &str| {
        let database = &config.databases[name];
        let pool = config.pool_of(database, "anyone");
        (pool.size.get(), pool.min, database.admission.server_budget.0.map(usize::from))
    };
    assert_eq!(["a", "b", "c"].map(limits), [(8, 5, Some(11)), (3, 3, Some(11)), (20, 5, None)]);
    let pool = |user| config.pool_of(&config.databases["b"], user);
    assert_eq!((pool("u").size.get(), pool("u").mode, pool("v").size.get()), (2, Mode::Statement, 3));
    assert_eq!(
        [config.databases["c"].max_clients, config.users["u"].max_clients].map(|most| most.unwrap().get()),
        [50, 9]
    );
}

#[test]
fn a_limit_caps_only_the_pools_that_it_covers() {
    let entries = "big = host=h pool_size=30\nsmall = host=h pool_size=2\ncapped = host=h max_db_connections=3\n\
        [users]\nraised = max_user_connections=10\nfree = max_user_connections=0 pool_size=25";
    let config = load("max_user_connections = 4", entries).unwrap();
    let sizes = |user| ["big", "small", "capped"].map(|name| config.pool_of(&config.databases[name], user).size.get());
    assert_eq!(["anyone", "raised", "free"].map(sizes), [[4, 2, 3], [10, 2, 3], [25, 25, 3]]);
}

#[test]
fn spaces_separate_console_users_as_commas_do() {
    assert_eq!(load("admin_users = a b,c", "a = host=h").unwrap().admin.users, ["a", "b", "c"]);
}

#[test]
fn users_are_looked_up_only_where_pgbouncer_would() {
    let entries = "a = host=h auth_user=u\nb = host=h\nlogins = host=h dbname=real";
    let config = load("auth_query = q\nauth_dbname = logins", entries).unwrap();
    let lookup = |name: &str| {
        let lookup = config.databases[name].auth.clone();
        [lookup.user, lookup.query, lookup.dbname].map(Option::unwrap_or_default)
    };
    assert_eq!(["a", "b"].map(lookup), [["u", "q", "real"], ["", "", ""]]);
    let error = load("auth_user = u\nauth_dbname = b", "a = host=h\nb = host=other").unwrap_err();
    assert!(error.starts_with("line 3: auth_dbname is refused"), "{error}");
}

#[test]
fn every_setting_in_the_table_is_carried_over_or_noted() {
    let bare = load("", "a = host=h").unwrap();
    for name in table::names() {
        let value = if name == "listen_addr" { "127.0.0.1" } else { "3" };
        let is_heeded = match load(&format!("{name} = {value}"), "a = host=h") {
            Ok(config) => {
                let is_noted = config.notes().iter().any(|note| note.name == name);
                is_noted || config.listing() != bare.listing() || config.databases != bare.databases
            }
            Err(error) => !error.contains("unknown"),
        };
        assert!(is_heeded, "{name}");
    }
}
