//! `pg_hba.conf`: how each connection must authenticate. The first rule that matches decides.
//!
//! A line that cannot be honoured is an error, since skipping it would hand its connections to a later rule.

mod ident;
mod names;
mod records;

use std::net::IpAddr;
use std::path::Path;

pub use ident::Maps;
use ipnet::IpNet;
use names::Name;
pub use records::{Disk, Files};
use records::{Record, Token, parse_each};

use super::{AuthMethod, Value};

/// What rules are matched against.
#[derive(Clone, Copy)]
pub struct Applicant<'a> {
    /// `None` on a Unix socket.
    pub address: Option<IpAddr>,
    pub is_tls: bool,
    pub database: &'a str,
    pub user: &'a str,
    /// Physical replication, which belongs to no database.
    pub is_replication: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCert {
    Valid,
    /// And in the user's name.
    Named,
}

/// What a rule asks of a client.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    pub method: AuthMethod,
    pub certificate: Option<ClientCert>,
    /// A certificate's name is its whole subject, not its common name.
    pub is_distinguished: bool,
    pub map: Option<String>,
}

impl From<AuthMethod> for Demand {
    fn from(method: AuthMethod) -> Self {
        let certificate = (method == AuthMethod::Cert).then_some(ClientCert::Named);
        Self { method, certificate, is_distinguished: false, map: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    Unix,
    Tcp,
    Tls,
    NoTls,
}

#[derive(Debug)]
pub struct Rule {
    /// The file and the line.
    pub place: String,
    transport: Transport,
    databases: Vec<Name>,
    users: Vec<Name>,
    /// `None` is any address.
    network: Option<IpNet>,
    pub demand: Demand,
}

pub fn parse(path: &Path, files: &impl Files) -> Result<Vec<Rule>, String> {
    let rules = parse_each(path, files, Rule::parse)?;
    if rules.is_empty() { Err(format!("{} has no rules, so nobody could log in", path.display())) } else { Ok(rules) }
}

impl Rule {
    pub fn matches(&self, applicant: &Applicant) -> bool {
        let Applicant { address, is_tls, database, user, is_replication } = *applicant;
        let is_from_there = match (self.transport, address) {
            (Transport::Unix, _) | (_, None) => self.transport == Transport::Unix && address.is_none(),
            (Transport::Tls, _) if !is_tls => false,
            (Transport::NoTls, _) if is_tls => false,
            (_, Some(address)) => self.network.is_none_or(|network| network.contains(&address.to_canonical())),
        };
        let is_database =
            |name: &Name| if is_replication { matches!(name, Name::Replication) } else { name.matches(database, user) };
        is_from_there
            && self.databases.iter().any(is_database)
            && self.users.iter().any(|name| name.matches(user, user))
    }

    fn parse(record: &mut Record) -> Result<Self, String> {
        let kind = record.single("connection type")?;
        let transport = match &*kind.text.to_ascii_lowercase() {
            "local" => Transport::Unix,
            "host" | "hostnogssenc" => Transport::Tcp,
            "hostssl" => Transport::Tls,
            "hostnossl" => Transport::NoTls,
            _ => return Err(format!("the connection type {kind} is not one of local, host, hostssl, hostnossl")),
        };
        let databases = record.list("database")?.iter().map(Name::database).collect::<Result<_, _>>()?;
        let users = record.list("user")?.iter().map(Name::user).collect::<Result<_, _>>()?;
        let network = if transport == Transport::Unix { None } else { network(record)? };
        let mut demand = Demand::from(method(&record.single("method")?, transport)?);
        for option in record.fields.by_ref().flatten() {
            demand.set(&option, transport)?;
        }
        Ok(Self { place: record.place.clone(), transport, databases, users, network, demand })
    }
}

fn network(record: &mut Record) -> Result<Option<IpNet>, String> {
    let token = record.single("address")?;
    let network = match (token.text.parse::<IpNet>(), token.text.parse::<IpAddr>()) {
        _ if token.bare().is_some_and(|text| text.eq_ignore_ascii_case("all")) => return Ok(None),
        (Ok(network), _) => network,
        (_, Ok(address)) => {
            let mask = record.single("mask")?;
            let network = mask.text.parse::<IpAddr>().ok().filter(|mask| mask.is_ipv4() == address.is_ipv4());
            let network = network.and_then(|mask| IpNet::with_netmask(address, mask).ok());
            network.ok_or(format!("{mask} is not a mask for {token}: give a length instead, as in 10.0.0.1/32"))?
        }
        _ => {
            return Err(format!(
                "{token} is not `all` or an address such as 10.0.0.0/8 (host names, samehost and samenet are not supported)"
            ));
        }
    };
    if network.addr().to_canonical() != network.addr() {
        return Err(format!("{token} is an IPv4 address in IPv6 form: write it as IPv4"));
    }
    Ok(Some(network))
}

fn method(token: &Token, transport: Transport) -> Result<AuthMethod, String> {
    let is_peer = transport == Transport::Unix && token.text.eq_ignore_ascii_case("ident");
    match if is_peer { Ok(AuthMethod::Peer) } else { AuthMethod::parse(&token.text) } {
        Ok(AuthMethod::Peer) if transport != Transport::Unix => Err("`peer` is only for `local` lines".into()),
        Ok(AuthMethod::Cert) if transport != Transport::Tls => Err("`cert` is only for `hostssl` lines".into()),
        method => method.map_err(|cause| format!("the method {cause}")),
    }
}

impl Demand {
    fn set(&mut self, option: &Token, transport: Transport) -> Result<(), String> {
        let (name, value) = option.text.split_once('=').ok_or("what follows the method must be name=value")?;
        match (&*name.to_ascii_lowercase(), &*value.to_ascii_lowercase()) {
            ("map", _) if matches!(self.method, AuthMethod::Peer | AuthMethod::Cert) => self.map = Some(value.into()),
            ("map", _) => return Err("`map` is only for the methods peer and cert".into()),
            ("clientcert" | "clientname", _) if transport != Transport::Tls => {
                return Err(format!("`{name}` is only for `hostssl` lines"));
            }
            ("clientcert", "verify-full") => self.certificate = Some(ClientCert::Named),
            ("clientcert", "verify-ca") if self.method != AuthMethod::Cert => {
                self.certificate = Some(ClientCert::Valid)
            }
            ("clientcert", _) => {
                return Err("`clientcert` takes verify-full, or verify-ca unless the method is cert".into());
            }
            ("clientname", part @ ("cn" | "dn")) => self.is_distinguished = part == "dn",
            ("clientname", _) => return Err("`clientname` takes CN or DN".into()),
            // Its value could be a password.
            _ => return Err(format!("the option `{}` is not supported", name.escape_debug())),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(text: &str) -> Result<Vec<Rule>, String> {
        parse(Path::new("hba"), &[("hba", text), ("empty", "")])
    }

    /// Whether the rule matches `address database user`, which may be followed by `tls` or `physical`.
    fn matches(rule: &str, connection: &str) -> bool {
        let words: Vec<_> = connection.split(' ').collect();
        rules(&format!("{rule} trust")).unwrap()[0].matches(&Applicant {
            address: words[0].parse().ok(),
            is_tls: words.contains(&"tls"),
            database: words[1],
            user: words[2],
            is_replication: words.contains(&"physical"),
        })
    }

    #[test]
    fn each_field_narrows_what_a_rule_matches() {
        for (rule, matched, unmatched) in [
            ("local all all", "unix d u", "127.0.0.1 d u"),
            ("HOST all all all", "::1 d u tls", "unix d u"),
            ("hostssl all all all", "::1 d u tls", "::1 d u"),
            ("hostnossl all all all", "::1 d u", "::1 d u tls"),
            ("host all all 10.1.2.3/16", "::ffff:10.1.9.9 d u", "10.2.2.3 d u"),
            ("host all all 10.1.0.0 255.255.0.0", "10.1.9.9 d u", "10.2.0.0 d u"),
            ("host all all ::/0", "fe80::1 d u", "10.0.0.1 d u"),
            ("local sameuser all", "unix u u", "unix d u"),
            ("local replication all", "unix d u physical", "unix replication u"),
            ("local all all", "unix replication u", "unix d u physical"),
            ("local \"all\" all", "unix all u", "unix d u"),
            ("local a, b c,Dd", "unix b Dd", "unix b dd"),
            ("local all \"/^u\\d{1,2}$\"", "unix d u12", "unix d u123"),
            ("local all @empty,u", "unix d u", "unix d v"),
        ] {
            assert!(matches(rule, matched) && !matches(rule, unmatched), "{rule}");
        }
    }

    #[test]
    fn options_add_to_the_demand() {
        let demand = |line| rules(line).unwrap().remove(0).demand;
        assert_eq!(demand("hostssl all all all md5 clientcert=verify-ca").certificate, Some(ClientCert::Valid));
        assert_eq!(demand("hostssl all all all cert").certificate, Some(ClientCert::Named));
        assert_eq!(
            demand("local all all ident map=\"M\""),
            Demand { map: Some("M".into()), ..AuthMethod::Peer.into() }
        );
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_with_its_line() {
        for (line, cause) in [
            ("host all +staff all reject", "role membership"),
            ("host samerole all all md5", "role membership"),
            ("host all all all ldap ldapbindpasswd=hunter2", "`ldap` is not one of"),
            ("host all all all md5 ldapbindpasswd=hunter2", "`ldapbindpasswd` is not supported"),
            ("host all all .example.com md5", "host names"),
            ("host all all 10.0.0.0/33 md5", "is not `all` or an address"),
            ("host all all 10.0.0.1 md5", "is not a mask"),
            ("host all all 10.0.0.1 255.0.255.0 md5", "is not a mask"),
            ("hostgssenc all all all md5", "connection type"),
            ("host ALL all all reject", "ambiguous"),
            ("host all all all cert", "only for `hostssl`"),
            ("host all all all peer", "only for `local`"),
            ("host all all all md5 clientcert=verify-ca", "only for `hostssl`"),
            ("hostssl all all all cert clientname=O", "takes CN or DN"),
            ("local all all md5 map=m", "peer and cert"),
            ("local all /(a md5", "regular expression"),
            ("local all all", "ends before its method"),
            ("local all all md5,trust", "only be one method"),
        ] {
            let error = rules(&format!("local all all peer\n{line}")).unwrap_err();
            assert!(
                error.starts_with("hba, line 2: ") && error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
        assert!(rules("# nothing").unwrap_err().contains("no rules"));
    }

    proptest! {
        #[test]
        fn any_text_is_read_or_refused_by_place(
            text in r#"(local|host|all|md5|include|hba|@|/|::1/9|map=|[ ,"\\#\n\r]|\PC){0,30}"#
        ) {
            prop_assert!(rules(&text).err().is_none_or(|error| error.starts_with("hba")));
        }
    }
}
