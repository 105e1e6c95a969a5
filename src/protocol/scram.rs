//! SCRAM-SHA-256 (RFC 5802 and 7677), both roles.
//!
//! Password hashing is a separate step, so that callers can cache it and keep it off the relay's threads.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::frame::Malformed;

pub const MECHANISM: &str = "SCRAM-SHA-256";
/// PostgreSQL's default.
pub const ITERATIONS: u32 = 4096;

pub type Key = [u8; 32];

pub fn hmac(key: &[u8], data: &[u8]) -> Key {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(data).finalize().into_bytes().into()
}

fn xor(a: &Key, b: &Key) -> Key {
    std::array::from_fn(|i| a[i] ^ b[i])
}

fn decode_key(text: &str) -> Option<Key> {
    BASE64.decode(text).ok()?.try_into().ok()
}

fn attribute<'a>(message: &'a str, prefix: &str) -> Result<&'a str, Malformed> {
    message.split(',').find_map(|part| part.strip_prefix(prefix)).ok_or(Malformed)
}

fn text(message: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(message).map_err(|_| Malformed)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Salt {
    pub bytes: Vec<u8>,
    pub iterations: u32,
}

/// What a server stores: enough to check a password, but not to log in.
#[derive(Clone, PartialEq, Eq)]
pub struct Verifier {
    pub salt: Salt,
    stored_key: Key,
    server_key: Key,
}

impl Verifier {
    /// Reads the form in `pg_authid`: `SCRAM-SHA-256$iterations:salt$stored key:server key`.
    pub fn parse(text: &str) -> Option<Self> {
        let (salt, keys) = text.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
        let ((iterations, salt), (stored_key, server_key)) = (salt.split_once(':')?, keys.split_once(':')?);
        Some(Self {
            salt: Salt { bytes: BASE64.decode(salt).ok()?, iterations: iterations.parse().ok()? },
            stored_key: decode_key(stored_key)?,
            server_key: decode_key(server_key)?,
        })
    }

    /// One that no password matches, so that an unknown user fails as a wrong password does.
    pub fn unmatchable(salt: Salt) -> Self {
        Self { salt, stored_key: [0; 32], server_key: [0; 32] }
    }
}

/// What a client derives from its password: enough to log in where the salt is the same.
#[derive(Clone, PartialEq, Eq)]
pub struct Keys {
    pub verifier: Verifier,
    client_key: Key,
}

impl Keys {
    /// Slow by design.
    pub fn derive(password: &str, salt: Salt) -> Self {
        // PostgreSQL, too, uses the password as it is when SASLprep rejects it.
        let password = stringprep::saslprep(password).unwrap_or(password.into());
        let salted = pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(password.as_bytes(), &salt.bytes, salt.iterations);
        let (client_key, server_key) = (hmac(&salted, b"Client Key"), hmac(&salted, b"Server Key"));
        Self { verifier: Verifier { salt, stored_key: Sha256::digest(client_key).into(), server_key }, client_key }
    }
}

/// The server's side, between the client's two messages.
pub struct ServerExchange {
    verifier: Verifier,
    gs2_header: String,
    client_first: String,
    pub server_first: String,
}

impl ServerExchange {
    pub fn start(verifier: Verifier, client_first: &[u8], entropy: [u8; 18]) -> Result<Self, Malformed> {
        let (gs2_header, bare) = text(client_first)?.split_at_checked(3).ok_or(Malformed)?;
        if !matches!(gs2_header, "n,," | "y,,") || !bare.starts_with("n=") {
            return Err(Malformed);
        }
        let (nonce, salt) = (attribute(bare, "r=")?, BASE64.encode(&verifier.salt.bytes));
        let server_first = format!("r={nonce}{},s={salt},i={}", BASE64.encode(entropy), verifier.salt.iterations);
        Ok(Self { verifier, gs2_header: gs2_header.into(), client_first: bare.into(), server_first })
    }

    /// If the proof is right: the keys that it reveals, and the server's last message.
    pub fn finish(self, client_final: &[u8]) -> Result<Option<(Keys, String)>, Malformed> {
        let (unproven, proof) = text(client_final)?.rsplit_once(",p=").ok_or(Malformed)?;
        if attribute(unproven, "c=")? != BASE64.encode(&self.gs2_header)
            || attribute(unproven, "r=")? != attribute(&self.server_first, "r=")?
        {
            return Err(Malformed);
        }
        let transcript = [&self.client_first, &self.server_first, unproven].join(",");
        let signature = hmac(&self.verifier.stored_key, transcript.as_bytes());
        let client_key = xor(&decode_key(proof).ok_or(Malformed)?, &signature);
        let is_right = bool::from(Sha256::digest(client_key)[..].ct_eq(&self.verifier.stored_key));
        let server_final = server_final(&self.verifier, &transcript);
        Ok(is_right.then_some((Keys { verifier: self.verifier, client_key }, server_final)))
    }
}

fn server_final(verifier: &Verifier, transcript: &str) -> String {
    format!("v={}", BASE64.encode(hmac(&verifier.server_key, transcript.as_bytes())))
}

/// The client's side.
pub struct ClientExchange {
    nonce: String,
}

impl ClientExchange {
    pub fn start(entropy: [u8; 18]) -> Self {
        Self { nonce: BASE64.encode(entropy) }
    }

    pub fn client_first(&self) -> String {
        format!("n,,n=,r={}", self.nonce)
    }

    pub fn salt(server_first: &[u8]) -> Result<Salt, Malformed> {
        let server_first = text(server_first)?;
        Ok(Salt {
            bytes: BASE64.decode(attribute(server_first, "s=")?).map_err(|_| Malformed)?,
            iterations: attribute(server_first, "i=")?.parse().map_err(|_| Malformed)?,
        })
    }

    /// The client's last message, and the answer that only the true server can give to it.
    pub fn prove(&self, server_first: &[u8], keys: &Keys) -> Result<(String, String), Malformed> {
        let server_first = text(server_first)?;
        let nonce = attribute(server_first, "r=")?;
        if !nonce.starts_with(&self.nonce) {
            return Err(Malformed);
        }
        let unproven = format!("c=biws,r={nonce}");
        let transcript = format!("n=,r={},{server_first},{unproven}", self.nonce);
        let proof = xor(&keys.client_key, &hmac(&keys.verifier.stored_key, transcript.as_bytes()));
        Ok((format!("{unproven},p={}", BASE64.encode(proof)), server_final(&keys.verifier, &transcript)))
    }
}

#[cfg(test)]
mod tests {
    use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

    use super::*;

    fn keys(password: &str) -> Keys {
        Keys::derive(password, Salt { bytes: b"salt".to_vec(), iterations: 4096 })
    }

    /// Logs in with another implementation as the client.
    fn log_in(verifier: Verifier, password: &str) -> Option<Keys> {
        let mut client = ScramSha256::new(password.as_bytes(), ChannelBinding::unsupported());
        let server = ServerExchange::start(verifier, client.message(), [7; 18]).unwrap();
        client.update(server.server_first.as_bytes()).unwrap();
        let (keys, server_final) = server.finish(client.message()).unwrap()?;
        client.finish(server_final.as_bytes()).unwrap();
        Some(keys)
    }

    #[test]
    fn only_the_right_password_passes_and_it_reveals_the_keys() {
        let right = keys("p\u{e4}ss\u{a0}word");
        assert!(log_in(right.verifier.clone(), "p\u{e4}ss word") == Some(right.clone()));
        assert!(log_in(right.verifier.clone(), "other").is_none());
        assert!(log_in(Verifier::unmatchable(right.verifier.salt), "").is_none());
    }

    #[test]
    fn a_proof_for_another_nonce_is_rejected() {
        let (keys, client) = (keys("secret"), ClientExchange::start([1; 18]));
        let start = |entropy| ServerExchange::start(keys.verifier.clone(), client.client_first().as_bytes(), entropy);
        let (first, second) = (start([2; 18]).unwrap(), start([3; 18]).unwrap());
        let (proof, expected) = client.prove(first.server_first.as_bytes(), &keys).unwrap();
        assert!(second.finish(proof.as_bytes()).is_err());
        assert_eq!(first.finish(proof.as_bytes()).unwrap().unwrap().1, expected);
    }
}
