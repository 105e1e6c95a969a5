//! The header of the PROXY protocol, versions 1 and 2, in which a load balancer says whom a connection is from.
//!
//! Neither signature can be the start of a startup packet or of a TLS handshake.

use std::net::{IpAddr, SocketAddr};

use super::frame::Malformed;

const TEXT_SIGNATURE: &[u8] = b"PROXY ";
const MAX_TEXT_LEN: usize = 107;
const BINARY_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;
const TCP4: u8 = 0x11;
const TCP6: u8 = 0x21;

#[derive(Debug, PartialEq, Eq)]
pub enum Header {
    /// The input starts with something else.
    Absent,
    Incomplete,
    /// `ends` are the client's address and the one that it connected to. A balancer's own connections have none.
    Whole {
        len: usize,
        ends: Option<(SocketAddr, SocketAddr)>,
    },
}

impl Header {
    pub fn read(input: &[u8]) -> Result<Self, Malformed> {
        if input.starts_with(TEXT_SIGNATURE) {
            read_text(input)
        } else if input.starts_with(BINARY_SIGNATURE) {
            read_binary(input)
        } else if TEXT_SIGNATURE.starts_with(input) || BINARY_SIGNATURE.starts_with(input) {
            Ok(Self::Incomplete)
        } else {
            Ok(Self::Absent)
        }
    }
}

fn read_text(input: &[u8]) -> Result<Header, Malformed> {
    let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(MAX_TEXT_LEN)]) else {
        return if input.len() < MAX_TEXT_LEN { Ok(Header::Incomplete) } else { Err(Malformed) };
    };
    let line = str::from_utf8(&input[..end]).ok().and_then(|line| line.strip_suffix('\r')).ok_or(Malformed)?;
    let ends = match line.split(' ').collect::<Vec<_>>()[1..] {
        ["UNKNOWN", ..] => None,
        [family @ ("TCP4" | "TCP6"), from, to, from_port, to_port] => {
            let address = |ip: &str, port: &str| {
                let ip = ip.parse().ok().filter(|ip: &IpAddr| ip.is_ipv4() == (family == "TCP4"))?;
                Some(SocketAddr::new(ip, port.parse().ok()?))
            };
            Some(address(from, from_port).zip(address(to, to_port)).ok_or(Malformed)?)
        }
        _ => return Err(Malformed),
    };
    Ok(Header::Whole { len: end + 1, ends })
}

fn read_binary(input: &[u8]) -> Result<Header, Malformed> {
    let [command, family, high, low, ref rest @ ..] = input[BINARY_SIGNATURE.len()..] else {
        return Ok(Header::Incomplete);
    };
    let Some(body) = rest.get(..u16::from_be_bytes([high, low]).into()) else { return Ok(Header::Incomplete) };
    let ends = match (command, family) {
        (PROXY, TCP4) => Some(read_ends::<4>(body).ok_or(Malformed)?),
        (PROXY, TCP6) => Some(read_ends::<16>(body).ok_or(Malformed)?),
        (PROXY | LOCAL, _) => None,
        _ => return Err(Malformed),
    };
    Ok(Header::Whole { len: input.len() - rest.len() + body.len(), ends })
}

/// What follows the ports is of no use here.
fn read_ends<const N: usize>(body: &[u8]) -> Option<(SocketAddr, SocketAddr)>
where
    IpAddr: From<[u8; N]>,
{
    let (from, body) = body.split_first_chunk::<N>()?;
    let (to, body) = body.split_first_chunk::<N>()?;
    let (from_port, body) = body.split_first_chunk()?;
    let address = |ip: &[u8; N], port: &[u8; 2]| SocketAddr::new((*ip).into(), u16::from_be_bytes(*port));
    Some((address(from, from_port), address(to, body.first_chunk()?)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn binary(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
        [BINARY_SIGNATURE, &[command, family], &(body.len() as u16).to_be_bytes(), body].concat()
    }

    #[test]
    fn a_header_is_read_however_it_arrives_and_leaves_what_follows() {
        let one = std::net::Ipv6Addr::LOCALHOST.octets();
        let (v4, v6) = (Some(("192.0.2.1:258", "10.0.0.1:772")), Some(("[::1]:258", "[::1]:772")));
        let cases = [
            (b"PROXY TCP4 192.0.2.1 10.0.0.1 258 772\r\n".to_vec(), v4),
            (b"PROXY TCP6 ::1 ::1 258 772\r\n".to_vec(), v6),
            (b"PROXY UNKNOWN anything\r\n".to_vec(), None),
            (binary(PROXY, TCP4, &[192, 0, 2, 1, 10, 0, 0, 1, 1, 2, 3, 4, 0xea, 0, 1, 9]), v4),
            (binary(PROXY, TCP6, &[&one[..], &one, &[1, 2, 3, 4]].concat()), v6),
            (binary(LOCAL, TCP4, &[0; 12]), None),
            (binary(LOCAL, 0, &[]), None),
        ];
        for (header, ends) in cases {
            assert!((0..header.len()).all(|len| Header::read(&header[..len]).unwrap() == Header::Incomplete));
            let ends = ends.map(|(from, to)| (from.parse().unwrap(), to.parse().unwrap()));
            let input = [&header[..], b"\0\0\0\x08\n"].concat();
            assert_eq!(Header::read(&input).unwrap(), Header::Whole { len: header.len(), ends });
        }
    }

    #[test]
    fn a_bad_header_is_refused() {
        let lines = ["TCP4 ::1 ::1 1 2\r\n", "TCP4 1.1.1.1 1.1.1.1 1 65536\r\n", "UNKNOWN\n", "\r\n", &"x".repeat(101)];
        let texts = lines.map(|line| format!("PROXY {line}").into_bytes());
        for header in texts.into_iter().chain([binary(PROXY, TCP4, &[0; 11]), binary(0x31, TCP4, &[0; 12])]) {
            assert!(Header::read(&header).is_err(), "{}", header.escape_ascii());
        }
    }

    proptest! {
        #[test]
        fn a_header_never_reaches_past_the_input(is_text: bool, rest in "[\\x00\\x11!\r\n A-Z0-9.]{0,130}") {
            let input = [if is_text { TEXT_SIGNATURE } else { BINARY_SIGNATURE }, rest.as_bytes()].concat();
            if let Ok(Header::Whole { len, .. }) = Header::read(&input) {
                prop_assert!(len <= input.len());
            }
        }
    }
}
