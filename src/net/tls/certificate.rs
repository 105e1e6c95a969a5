//! What a certificate says: whom it names, until when, and its hash for channel binding.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::CertificateError;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// Read as OpenSSL reads it: the default profile refuses long serial numbers, and rewrites dates that are signed.
pub type Certificate = CertificateInner<Raw>;

pub fn parse(der: &[u8]) -> Result<Certificate, rustls::Error> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding.into())
}

#[derive(Debug)]
pub struct Subject {
    pub common_name: Option<String>,
    /// As RFC 4514 writes it, such as `CN=app,O=Example`.
    pub distinguished_name: String,
}

impl Subject {
    pub(super) fn of(certificate: &Certificate) -> Self {
        let name = certificate.tbs_certificate().subject();
        let common_name = name.common_name().ok().flatten().map(|name| name.value().into_owned());
        // PostgreSQL writes it as OpenSSL does.
        let parts = format!(",{name}").replace(",EMAIL=", ",emailAddress=");
        Self { common_name, distinguished_name: parts[1..].into() }
    }
}

/// A certificate as an operator is told of it.
pub struct Summary {
    subject: String,
    expiry: SystemTime,
}

impl Summary {
    pub fn of(der: &[u8]) -> Option<Self> {
        let certificate = parse(der).ok()?;
        let expiry = certificate.tbs_certificate().validity().not_after.to_system_time();
        Some(Self { subject: Subject::of(&certificate).distinguished_name, expiry })
    }

    pub fn has_expired(&self) -> bool {
        self.expiry < SystemTime::now()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = if self.has_expired() { "EXPIRED on" } else { "valid until" };
        write!(f, "\"{}\", {state} {}", self.subject, humantime::format_rfc3339_seconds(self.expiry))
    }
}

/// The host names and addresses that a certificate is for.
#[derive(Debug, Default)]
pub struct Names {
    hosts: Vec<String>,
    addresses: Vec<Vec<u8>>,
    common_name: Option<String>,
}

impl Names {
    pub fn of(certificate: &Certificate) -> Self {
        let Ok(alternatives) = certificate.tbs_certificate().get_extension::<SubjectAltName>() else {
            return Self::default();
        };
        let mut names = Self { common_name: Subject::of(certificate).common_name, ..Self::default() };
        for name in alternatives.into_iter().flat_map(|(_, names)| names.0) {
            match name {
                GeneralName::DnsName(host) => names.hosts.push(host.to_string()),
                GeneralName::IpAddress(address) => names.addresses.push(address.as_bytes().into()),
                _ => {}
            }
        }
        names
    }

    /// libpq's rule: the common name counts unless there are alternative names of the host's kind.
    pub fn cover(&self, host: &str) -> bool {
        let octets = host.parse().ok().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let has_own_kind = if octets.is_some() { !self.addresses.is_empty() } else { !self.hosts.is_empty() };
        let mut patterns = self.hosts.iter().chain(self.common_name.iter().filter(|_| !has_own_kind));
        octets.is_some_and(|octets| self.addresses.contains(&octets)) || patterns.any(|pattern| matches(pattern, host))
    }
}

/// A leading `*.` stands for one label.
fn matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => !label.is_empty() && domain.eq_ignore_ascii_case(rest),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

/// RFC 5929: the hash is the one that the certificate's signature uses, but at least SHA-256.
pub fn end_point_hash(der: &[u8]) -> Option<Arc<[u8]>> {
    const RSA_PSS: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.10");
    const HASHES: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2");
    let certificate = parse(der).ok()?;
    let signature = certificate.signature_algorithm();
    let bits = match signature.oid.arcs().collect::<Vec<_>>()[..] {
        // RSA, then ECDSA.
        [1, 2, 840, 113_549, 1, 1, 4 | 5 | 11] | [1, 2, 840, 10_045, 4, 1] | [1, 2, 840, 10_045, 4, 3, 2] => 256,
        [1, 2, 840, 113_549, 1, 1, 14] | [1, 2, 840, 10_045, 4, 3, 1] => 224,
        [1, 2, 840, 113_549, 1, 1, 12] | [1, 2, 840, 10_045, 4, 3, 3] => 384,
        [1, 2, 840, 113_549, 1, 1, 13] | [1, 2, 840, 10_045, 4, 3, 4] => 512,
        // Its parameters start with the name of the hash, unless that is SHA-1.
        _ if signature.oid == RSA_PSS => {
            let parameters = signature.parameters.as_ref()?.value();
            let family = memchr::memmem::find(parameters, HASHES.as_bytes());
            match family.and_then(|at| parameters.get(at + HASHES.as_bytes().len())) {
                Some(2) => 384,
                Some(3) => 512,
                Some(4) => 224,
                _ => 256,
            }
        }
        _ => return None,
    };
    Some(match bits {
        224 => Sha224::digest(der)[..].into(),
        384 => Sha384::digest(der)[..].into(),
        512 => Sha512::digest(der)[..].into(),
        _ => Sha256::digest(der)[..].into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(hosts: &[&str], addresses: &[[u8; 4]], common_name: &str) -> Names {
        let hosts = hosts.iter().map(|host| host.to_string()).collect();
        Names { hosts, addresses: addresses.iter().map(Vec::from).collect(), common_name: Some(common_name.into()) }
    }

    #[test]
    fn a_wildcard_covers_one_label() {
        let names = names(&["*.Example.com"], &[], "");
        let hosts = ["db.example.COM", "a.db.example.com", "example.com", ".example.com", "db.example.org"];
        assert_eq!(hosts.map(|host| names.cover(host)), [true, false, false, false, false]);
    }

    #[test]
    fn the_common_name_counts_only_without_alternatives_of_the_hosts_kind() {
        assert!(names(&[], &[[10, 0, 0, 1]], "db").cover("db"));
        assert!(!names(&["other"], &[], "db").cover("db"));
        assert!(names(&["other"], &[], "10.0.0.2").cover("10.0.0.2"));
        assert!(!names(&[], &[[10, 0, 0, 1]], "10.0.0.2").cover("10.0.0.2"));
        assert!(names(&[], &[[10, 0, 0, 1]], "db").cover("10.0.0.1"));
    }
}
