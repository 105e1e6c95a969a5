//! A `postgres://` URL, as libpq reads it, with the extras of other drivers. Errors never quote it: it holds a password.

use std::num::NonZeroU16;

use percent_encoding::percent_decode_str;

use super::choices::{SslMode, Target};
use super::places::{HostEntry, Roots};
use super::security::ServerTlsPatch;
use super::value::{Given, Password, Value, choice};
use crate::protocol::startup::read_options;

/// These tune a driver, its own pool or its sockets, or tag a URL for its provider.
const IGNORED: &str = "connect_timeout fallback_application_name keepalives keepalives_idle keepalives_interval \
    keepalives_count tcp_user_timeout load_balance_hosts sslcompression krbsrvname gsslib gssdelegation \
    min_protocol_version max_protocol_version ssl_max_protocol_version schema pgbouncer connection_limit pool_timeout \
    socket_timeout statement_cache_size max_idle_connection_lifetime max_connection_lifetime supa workaround \
    uselibpqcompat preparethreshold prepared_statements pool pool_max_conns pool_min_conns statuscolor";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Url {
    pub hosts: Vec<HostEntry>,
    pub dbname: Option<String>,
    pub user: Option<String>,
    pub password: Option<Password>,
    pub target: Option<Target>,
    pub tls: ServerTlsPatch,
    pub settings: Vec<(String, Vec<u8>)>,
}

fn decoded(part: &str) -> Result<String, String> {
    String::parse(&percent_decode_str(part).decode_utf8().map_err(|_| "the URL has an escape that is not UTF-8")?)
}

fn filled(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn invalid(cause: impl std::fmt::Display) -> String {
    format!("the URL is not valid: {cause} (write / ? # in a password as %2F %3F %23)")
}

fn read<T: Value>(text: &str) -> Result<Option<Given<T>>, String> {
    T::parse(text).map(Given).map(Some)
}

/// Pairs a list of hosts with one port for all of them, or one for each.
fn with_ports(mut hosts: Vec<HostEntry>, ports: &str) -> Result<Vec<HostEntry>, String> {
    let ports: Vec<_> = ports.split(',').map(NonZeroU16::parse).collect::<Result<_, _>>()?;
    if ports.len() != 1 && ports.len() != hosts.len() {
        return Err(format!("there are {} ports for {} hosts", ports.len(), hosts.len()));
    }
    hosts.iter_mut().zip(ports.iter().cycle()).for_each(|(host, port)| host.port = Some(*port));
    Ok(hosts)
}

impl Value for Url {
    fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        // Such as SQLAlchemy's `postgresql+psycopg`.
        let scheme = scheme.trim_start_matches("jdbc:").split('+').next().unwrap_or_default().to_lowercase();
        if !matches!(&*scheme, "postgres" | "postgresql") {
            return Err("the URL must start with postgres://".into());
        }
        // A list of hosts, or none, is libpq's addition to the syntax of URLs, so they are read apart.
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let url = url::Url::parse(&format!("postgres://{credentials}@host{tail}")).map_err(invalid)?;
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(invalid("it has a stray # or @"));
        }
        let host = |text| HostEntry::parse(&decoded(text)?).map_err(|_| invalid("a host or a port is malformed"));
        let mut parsed = Self {
            hosts: if hosts.is_empty() { "localhost" } else { hosts }.split(',').map(host).collect::<Result<_, _>>()?,
            dbname: filled(decoded(url.path().trim_start_matches('/'))?),
            user: filled(decoded(url.username())?),
            password: filled(decoded(url.password().unwrap_or_default())?).map(Password::Plain),
            ..Self::default()
        };
        let pairs = url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
        let mut pairs: Vec<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
        pairs.sort_by_key(|(key, _)| *key == "port");
        for (key, value) in pairs {
            if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)) {
                return Err(invalid("a parameter is malformed"));
            }
            parsed.take(&key.to_lowercase(), decoded(value)?).map_err(|cause| format!("the URL's `{key}`: {cause}"))?;
        }
        if parsed.tls.ca == Some(Given(Some(Roots::System))) {
            parsed.tls.mode.get_or_insert(Given(SslMode::VerifyFull));
        }
        if parsed.user.is_none() && parsed.password.is_some() {
            return Err("the URL has a password but no user".into());
        }
        Ok(parsed)
    }

    fn show(&self) -> String {
        "(hidden)".into()
    }
}

impl Url {
    fn take(&mut self, key: &str, value: String) -> Result<(), String> {
        match (key, &*value) {
            ("host", _) => {
                let port = self.hosts.first().and_then(|host| host.port);
                let host = |text| HostEntry::parse(text).map(|host| HostEntry { port: host.port.or(port), ..host });
                self.hosts = value.split(',').map(host).collect::<Result<_, _>>()?;
            }
            ("port", _) => self.hosts = with_ports(std::mem::take(&mut self.hosts), &value)?,
            ("dbname", _) => self.dbname = filled(value),
            ("user", _) => self.user = filled(value),
            ("password", _) => self.password = filled(value).map(Password::Plain),
            ("target_session_attrs", "read-write") => self.target = Some(Target::Primary),
            ("target_session_attrs", "read-only") => self.target = Some(Target::Standby),
            ("target_session_attrs", _) => self.target = Some(Target::parse(&value)?),
            ("application_name" | "client_encoding", _) => self.settings.push((key.into(), value.into())),
            ("options", _) => {
                // Neon's routing for drivers that lack SNI, which we send.
                let words =
                    value.split(' ').filter(|word| !word.starts_with("endpoint=") && !word.starts_with("project="));
                let settings = read_options(words.collect::<Vec<_>>().join(" ").as_bytes());
                self.settings.extend(settings.map_err(|_| "write each option as -c name=value")?);
            }
            // node-postgres's word for it.
            ("sslmode", "no-verify") => self.tls.mode = Some(Given(SslMode::Require)),
            ("sslmode", _) => self.tls.mode = read(&value)?,
            ("ssl" | "requiressl", "true" | "1" | "require") => {
                self.tls.mode.get_or_insert(Given(SslMode::Require));
            }
            ("sslaccept", "strict") => self.tls.mode = Some(Given(SslMode::VerifyFull)),
            ("sslrootcert", _) => self.tls.ca = read(&value)?,
            ("sslcert", _) => self.tls.cert = read(&value)?,
            ("sslkey", _) => self.tls.key = read(&value)?,
            ("sslnegotiation", _) => self.tls.negotiation = read(&value)?,
            ("channel_binding", _) => self.tls.channel_binding = read(&value)?,
            ("ssl_min_protocol_version", _) => {
                let versions = [("TLSv1", "1.2"), ("TLSv1.1", "1.2"), ("TLSv1.2", "1.2"), ("TLSv1.3", "1.3")];
                self.tls.min_version = read(choice(&value, &versions)?)?;
            }
            ("ssl" | "requiressl", "false" | "0")
            | ("sslaccept", "accept_invalid_certs")
            | ("gssencmode", "disable" | "prefer")
            | ("sslcertmode", "allow")
            | ("sslsni", "1") => {}
            _ if IGNORED.split(' ').any(|ignored| ignored == key) => {}
            _ => return Err("pgsluice does not support it".into()),
        }
        Ok(())
    }
}
