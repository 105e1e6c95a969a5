//! What becomes of each of PgBouncer's settings. The importer, SET and SHOW CONFIG all read this one table.

use std::time::Duration;

use serde_json::Value as Json;

use crate::config::value::Value;

/// How a value is written in PgBouncer.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Same,
    /// Empty for none.
    Optional,
    /// With our value for zero.
    Seconds(&'static str),
    PoolSize,
    /// Zero for none.
    Limit,
    Switch,
    Path,
    Names,
    /// Pairs of its words and ours; others stay as they are.
    Words(&'static [(&'static str, &'static str)]),
    TlsVersions,
    /// As in C: octal after a 0.
    Permissions,
    Verbosity,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// To this key of ours.
    Carried(&'static str, Unit),
    /// With other settings, into more than one key.
    Combined,
    Unnecessary(&'static str),
    /// It has no counterpart, and nobody gains access without it.
    LeftOut(&'static str),
    /// Unless it is off.
    Refused(&'static str),
}

use Fate::*;
use Unit::*;

const FOREVER: &str = "1y";

/// The names in a row share its fate.
const FATES: &[(&str, Fate)] = &[
    ("admin_users", Carried("admin.users", Names)),
    ("auth_dbname", Carried("auth.dbname", Optional)),
    ("auth_file", Carried("auth.userlist", Path)),
    ("auth_hba_file", Carried("auth.hba_file", Path)),
    ("auth_ident_file", Carried("auth.ident_file", Path)),
    ("auth_query", Carried("auth.query", Optional)),
    ("auth_type", Carried("auth.method", Words(&[("plain", "password")]))),
    ("auth_user", Carried("auth.user", Optional)),
    ("client_idle_timeout", Carried("pool.client_idle_timeout", Seconds("off"))),
    ("client_login_timeout", Carried("auth.timeout", Seconds(FOREVER))),
    ("client_tls_ca_file", Carried("tls.ca", Path)),
    ("client_tls_cert_file", Carried("tls.cert", Path)),
    ("client_tls_key_file", Carried("tls.key", Path)),
    ("client_tls_protocols", Carried("tls.min_version", TlsVersions)),
    ("client_tls_sslmode", Carried("tls.mode", Words(&[("prefer", "allow")]))),
    ("default_pool_size", Carried("pool.size", PoolSize)),
    ("idle_transaction_timeout", Carried("pool.idle_in_transaction_timeout", Seconds("off"))),
    ("logfile", Carried("log.file", Path)),
    ("max_client_conn", Carried("max_clients", Same)),
    ("max_user_connections", Carried("pool.max_size", Limit)),
    ("min_pool_size", Carried("pool.min", Same)),
    ("pidfile", Carried("pid_file", Path)),
    ("pool_mode", Carried("pool.mode", Same)),
    ("query_timeout", Carried("pool.statement_timeout", Seconds("off"))),
    ("query_wait_timeout", Carried("admission.queue.max_wait", Seconds(FOREVER))),
    ("server_idle_timeout", Carried("pool.idle_timeout", Seconds(FOREVER))),
    ("server_lifetime", Carried("pool.max_lifetime", Seconds("1s"))),
    ("server_tls_ca_file", Carried("server_tls.ca", Path)),
    ("server_tls_cert_file", Carried("server_tls.cert", Path)),
    ("server_tls_key_file", Carried("server_tls.key", Path)),
    ("server_tls_protocols", Carried("server_tls.min_version", TlsVersions)),
    ("server_tls_sslmode", Carried("server_tls.mode", Same)),
    ("so_reuseport", Carried("reuse_port", Switch)),
    ("stats_users", Carried("admin.readonly_users", Names)),
    ("transaction_timeout", Carried("pool.transaction_timeout", Seconds("off"))),
    ("unix_socket_group", Carried("unix_socket.group", Optional)),
    ("unix_socket_mode", Carried("unix_socket.mode", Permissions)),
    ("verbose", Carried("log.level", Verbosity)),
    ("listen_addr listen_port unix_socket_dir max_db_connections max_db_client_connections user", Combined),
    ("autodb_idle_timeout pool_idle_timeout", Unnecessary("an unused pool closes its backends by itself")),
    ("cancel_wait_timeout", Unnecessary("cancel requests do not wait for a place in a pool")),
    (
        "client_tls_ciphers client_tls13_ciphers client_tls_dheparams client_tls_ecdhcurve server_tls_ciphers \
         server_tls13_ciphers",
        Unnecessary("the only ciphers are AES-GCM and ChaCha20-Poly1305, with forward secrecy"),
    ),
    ("conffile", Unnecessary("a reload reads the file that was named at the start")),
    ("dns_max_ttl dns_nxdomain_ttl dns_zone_check_period", Unnecessary("the system's resolver caches names")),
    ("ignore_startup_parameters", Unnecessary("every startup parameter is accepted, and takes effect")),
    ("job_name service_name", Unnecessary("it is for Windows")),
    (
        "listen_backlog pkt_buf sbuf_loopcnt tcp_defer_accept tcp_socket_buffer",
        Unnecessary("buffers and the backlog need no tuning"),
    ),
    (
        "log_connections log_disconnections log_pooler_errors log_stats stats_period",
        Unnecessary("counts are in /metrics and SHOW STATS, and single events are logged with -v"),
    ),
    ("max_prepared_statements", Unnecessary("prepared statements always work")),
    ("peer_id", Unnecessary("instances need no number to pass cancel requests on")),
    ("server_check_delay server_check_query", Unnecessary("idle backends and servers are watched without it")),
    ("server_connect_timeout server_login_retry", Unnecessary("connects are retried as `admission.backoff` says")),
    ("server_fast_close", Unnecessary("a backend that is no longer wanted is closed when it is released")),
    ("server_reset_query server_reset_query_always", Unnecessary("what a client leaves on a backend is reset")),
    ("server_round_robin", Unnecessary("to spread load over servers, list them in `hosts`")),
    ("suspend_timeout", Unnecessary("to restart without refusing clients, use `reuse_port`")),
    ("tcp_keepalive tcp_keepcnt tcp_keepidle tcp_keepintvl tcp_user_timeout", Unnecessary("keepalives are always on")),
    ("track_extra_parameters", Unnecessary("every setting follows its client")),
    ("application_name_add_host", LeftOut("the client's address is in SHOW CLIENTS, and not in application_name")),
    ("login_notify_message query_wait_notify", LeftOut("clients are sent no such notice")),
    ("reserve_pool_size reserve_pool reserve_pool_timeout", LeftOut("there is no reserve: `pool.size` is the cap")),
    ("scram_iterations", LeftOut("plain passwords are hashed with 4096 rounds; store a verifier for another number")),
    ("stats_users_prefix", LeftOut("list those users in stats_users")),
    ("syslog syslog_facility syslog_ident", LeftOut("the log goes to standard error and `log.file`, not to syslog")),
    ("auth_ldap_options", Refused("LDAP is not supported")),
    ("disable_pqexec", Refused("the simple protocol cannot be turned off")),
    ("max_packet_size", Refused("messages can only be limited to PostgreSQL's own 1 GB")),
    ("max_user_client_connections", Refused("it has no default for all users: set it for each, in [users]")),
    ("resolv_conf", Refused("only the system's resolver is used")),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    FATES.iter().flat_map(|row| row.0.split(' '))
}

pub fn fate(name: &str) -> Option<Fate> {
    FATES.iter().find(|row| row.0.split(' ').any(|known| known == name)).map(|row| row.1)
}

/// Our key and value for one of PgBouncer's, or `None` if the name is not one of its own.
pub fn translate(name: &str, value: &str) -> Result<Option<(&'static str, Json)>, String> {
    match fate(name) {
        None => Ok(None),
        Some(Carried(key, unit)) => Ok(Some((key, unit.read(value)?))),
        Some(Combined) => Err(format!("`{name}` can only be given in a pgbouncer.ini")),
        Some(Unnecessary(why) | LeftOut(why) | Refused(why)) => Err(format!("`{name}` cannot be set: {why}")),
    }
}

/// One of our settings under PgBouncer's name and in its unit.
pub struct Alias {
    pub name: &'static str,
    pub key: &'static str,
    pub value: String,
}

pub fn aliases(rows: &[(String, String)]) -> impl Iterator<Item = Alias> {
    FATES.iter().filter_map(|&(name, fate)| {
        let Carried(key, unit) = fate else { return None };
        Some(Alias { name, key, value: unit.write(&rows.iter().find(|row| row.0 == key)?.1) })
    })
}

pub fn words(text: &str) -> Vec<&str> {
    text.split(',').map(|word| word.trim().trim_matches('"')).filter(|word| !word.is_empty()).collect()
}

impl Unit {
    pub fn read(self, text: &str) -> Result<Json, String> {
        Ok(match self {
            Path | Optional if text.is_empty() => "off".into(),
            PoolSize if usize::parse(text)? == 0 => return Err("a pool cannot be unlimited: give it a size".into()),
            Limit if usize::parse(text)? == 0 => "off".into(),
            Same | PoolSize | Limit => text.parse::<u64>().map_or(text.into(), Json::from),
            Path | Optional => text.into(),
            Seconds(zero) => {
                let seconds = f64::parse(text).map(Duration::from_secs_f64).or_else(|_| Duration::parse(text));
                let time = seconds.map_err(|_| format!("`{text}` is not a number of seconds"))?;
                if time.is_zero() { zero.into() } else { time.show().into() }
            }
            Switch => usize::parse(text).map(|number| number > 0).or_else(|_| bool::parse(text))?.into(),
            Names => words(&text.replace(char::is_whitespace, ",")).into(),
            Words(pairs) => {
                pairs.iter().find(|pair| pair.0.eq_ignore_ascii_case(text)).map_or(text, |pair| pair.1).into()
            }
            TlsVersions => oldest_tls_version(text)?.into(),
            Permissions if text.starts_with('0') => text.into(),
            Permissions => format!("0{:o}", usize::parse(text)?).into(),
            Verbosity => if usize::parse(text)? > 0 { "debug" } else { "info" }.into(),
        })
    }

    fn write(self, ours: &str) -> String {
        match (self, ours) {
            (Path | Optional, "off") => String::new(),
            (Limit, _) => ours.parse::<usize>().unwrap_or(0).to_string(),
            (Seconds(_), _) => Duration::parse(ours).unwrap_or_default().as_secs_f64().to_string(),
            (Switch | Verbosity, _) => u8::from(matches!(ours, "true" | "debug")).to_string(),
            (TlsVersions, "1.2") => "secure".into(),
            (TlsVersions, _) => format!("tlsv{ours}"),
            _ => ours.into(),
        }
    }
}

fn oldest_tls_version(text: &str) -> Result<&'static str, String> {
    let mut allowed = Vec::new();
    for word in text.to_lowercase().split([',', ':']).map(str::trim) {
        let versions: &[_] = match word.trim_start_matches('!') {
            "all" | "legacy" | "secure" | "default" | "tlsv1" => &["1.2", "1.3"],
            "tlsv1.2" => &["1.2"],
            "tlsv1.3" => &["1.3"],
            "tlsv1.0" | "tlsv1.1" => &[],
            _ => return Err(format!("`{word}` is not a TLS version")),
        };
        if word.starts_with('!') {
            allowed.retain(|version| !versions.contains(version));
        } else {
            allowed.extend(versions);
        }
    }
    allowed.into_iter().min().ok_or("only TLS 1.2 and 1.3 are supported".into())
}
