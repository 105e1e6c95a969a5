//! What comes before a login: encryption requests, cancel requests, and the startup packet.

use super::Frontend;
use crate::backend::Failure;
use crate::net::Wire;
use crate::protocol::startup::{MAX_PACKET_LEN, Packet, Startup};
use crate::protocol::{PgError, code};

const TLS_HANDSHAKE: u8 = 0x16;

/// `None` if the connection was only a cancel request.
pub(super) async fn read_startup(wire: &mut Wire, frontend: &Frontend) -> Result<Option<Startup>, Failure> {
    let violation = |cause| Failure::from(PgError::fatal(code::PROTOCOL_VIOLATION, cause));
    // A client may ask for GSSAPI encryption and then for TLS.
    for _ in 0..3 {
        let len = loop {
            match wire.input.first_chunk().map(|len| u32::from_be_bytes(*len) as usize) {
                Some(_) if wire.input[0] == TLS_HANDSHAKE => return Ok(None),
                Some(len) if !(8..=MAX_PACKET_LEN).contains(&len) => {
                    return Err(violation("invalid length of startup packet"));
                }
                Some(len) if len <= wire.input.len() => break len,
                _ => wire.fill().await?,
            }
        };
        let packet = Packet::read(&wire.input[4..len])?;
        wire.input.consume(len);
        match packet {
            Packet::Startup(startup) => return Ok(Some(startup)),
            Packet::Cancel(key) => {
                frontend.cancel(&key);
                return Ok(None);
            }
            Packet::Encryption if !wire.input.is_empty() => {
                return Err(violation("unencrypted data after an encryption request"));
            }
            Packet::Encryption => {
                wire.output.push(b"N");
                wire.flush().await?;
            }
        }
    }
    Err(violation("too many encryption requests"))
}
