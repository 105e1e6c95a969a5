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
    /// Some drivers' parameters ask for TLS without saying that more would be too much.
    pub least_mode: Option<SslMode>,
    pub settings: Vec<(String, Vec<u8>)>,
}

fn decoded(part: &str) -> Result<String, String> {
    String::parse(&percent_decode_str(part).decode_utf8().map_err(|_| "the URL has an escape that is not UTF-8")?)
}

fn filled(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn invalid(cause: &str) -> String {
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
        // Libraries do not read libpq's lists of hosts, and they normalise a database's name as a path.
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        if tail.contains('#') || (credentials.is_empty() && path.contains('@')) {
            return Err(invalid("it has a stray # or @"));
        }
        let hosts = if hosts.is_empty() || hosts.starts_with(':') { format!("localhost{hosts}") } else { hosts.into() };
        let host = |text| {
            HostEntry::parse(decoded(text)?.trim_end_matches(':')).map_err(|_| invalid("a host or a port is malformed"))
        };
        let mut parsed = Self {
            hosts: hosts.split(',').map(host).collect::<Result<_, _>>()?,
            dbname: filled(decoded(path.trim_start_matches('/'))?),
            user: filled(decoded(user)?),
            password: filled(decoded(password)?).map(Password::Plain),
            ..Self::default()
        };
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        // A piece with no = may be the rest of a password that has an & in it.
        let pairs = pairs.map(|pair| pair.split_once('=').ok_or_else(|| invalid("a parameter has no =")));
        let mut pairs: Vec<_> = pairs.collect::<Result<_, _>>()?;
        pairs.sort_by_key(|(key, _)| *key == "port");
        for (key, value) in pairs {
            // With no credentials before it, this @ may end a password that has a ? in it.
            let is_cut =
                credentials.is_empty() && value.contains('@') && !["user", "password", "dbname"].contains(&key);
            if is_cut || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)) {
                return Err(invalid("a parameter is malformed"));
            }
            parsed.take(&key.to_lowercase(), decoded(value)?).map_err(|cause| format!("the URL's `{key}`: {cause}"))?;
        }
        if parsed.tls.ca == Some(Given(Some(Roots::System)))
            && *parsed.tls.mode.get_or_insert(Given(SslMode::VerifyFull)) != Given(SslMode::VerifyFull)
        {
            return Err("the URL's `sslrootcert=system` needs `sslmode=verify-full`".into());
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
            ("client_encoding", "auto") | ("sslrootcert" | "sslcert" | "sslkey", "") => {}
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
                self.least_mode = self.least_mode.max(Some(SslMode::Require))
            }
            ("sslaccept", "strict") => self.least_mode = Some(SslMode::VerifyFull),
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

#[cfg(test)]
mod tests {
    use crate::config::{ChannelBinding, Config, Database, Flags, Password, Roots, SslMode, Target};

    fn read(url: &str) -> Result<Database, String> {
        let config = Config::from_url(url, Flags::default()).map_err(|error| error.to_string())?;
        Ok(config.databases.into_values().next().unwrap())
    }

    fn hosts(url: &str) -> Vec<String> {
        read(url).unwrap().hosts.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn providers_urls_are_taken_as_they_come() {
        for (query, mode) in [
            ("sslmode=require&channel_binding=require&options=endpoint%3Dep-1", SslMode::Require),
            ("sslmode=require&supa=base-pooler.x&pgbouncer=true", SslMode::Require),
            ("sslmode=verify-full&sslrootcert=global-bundle.pem", SslMode::VerifyFull),
            ("sslrootcert=system", SslMode::VerifyFull),
            ("schema=public&connection_limit=1&pool_timeout=20&connect_timeout=10", SslMode::Prefer),
            ("ssl=true", SslMode::Require),
            ("ssl=true&sslmode=disable", SslMode::Require),
            ("sslmode=verify-ca&sslrootcert=ca.pem&ssl=true", SslMode::VerifyCa),
            ("sslaccept=strict&sslmode=require", SslMode::VerifyFull),
        ] {
            let database = read(&format!("postgresql://app.ref:pw@db.example.com/app?{query}")).unwrap();
            assert_eq!((database.server_tls.mode, database.settings.len()), (mode, 0), "{query}");
        }
        let tls = read("postgres://h/d?channel_binding=require&sslrootcert=system").unwrap().server_tls;
        assert_eq!((tls.channel_binding, tls.ca), (ChannelBinding::Require, Some(Roots::System)));
        let login = read("postgres://admin@server:p@ss@server.example.com/d").unwrap().login;
        assert_eq!(login, Some(("admin@server".into(), Password::Plain("p@ss".into()))));
    }

    #[test]
    fn several_hosts_have_their_own_ports_and_a_target() {
        assert_eq!(hosts("postgres://u:p@a:1,[::1]:2,c/d"), ["a:1", "[::1]:2", "c:5432"]);
        assert_eq!(hosts("postgres://u:p@/d?port=1,2&host=a,%2Ftmp"), ["a:1", "/tmp:2"]);
        assert_eq!(hosts("postgres://u:p@:6000/d?host=/tmp"), ["/tmp:6000"]);
        assert_eq!(hosts("postgres://u:p@a:/d@e"), ["a:5432"]);
        assert_eq!(read("postgres://a,b/d").unwrap().target, Target::Primary);
        assert_eq!(read("postgres://a,b/d?target_session_attrs=read-only").unwrap().target, Target::Standby);
    }

    #[test]
    fn options_become_the_sessions_defaults() {
        let settings = read("postgres://h/d?options=-c%20Search_Path%3Da,b&application_name=x").unwrap().settings;
        assert_eq!(settings, [("application_name".into(), "x".into()), ("search_path".into(), "a,b".into())]);
    }

    #[test]
    fn a_safeguard_that_cannot_be_kept_is_refused_by_name() {
        for key in ["sslcrl", "require_auth", "gssencmode", "sslpassword", "requirepeer", "sslmode", "replication"] {
            let error = read(&format!("postgres://h/d?{key}=required")).unwrap_err();
            assert!(error.starts_with(&format!("the URL's `{key}`")), "{error}");
        }
    }

    #[test]
    fn a_password_with_an_unescaped_delimiter_is_refused_and_not_shown() {
        for password in ["12/hunter", "12?hunter", "12#hunter", "hunter/2", "12?hunter=2"] {
            let error = read(&format!("postgres://u:{password}@h/d")).unwrap_err();
            assert!(error.contains("%2F") && !error.contains("hunter"), "{error}");
        }
    }
}
