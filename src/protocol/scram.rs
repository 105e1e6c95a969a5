//! SCRAM-SHA-256 (RFC 5802 and 7677), both roles, with channel binding to the server's certificate (RFC 5929).
//!
//! Password hashing is a separate step, so that callers can cache it and keep it off the relay's threads.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::frame::Malformed;

pub const MECHANISM: &str = "SCRAM-SHA-256";
pub const MECHANISM_PLUS: &str = "SCRAM-SHA-256-PLUS";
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

    /// In constant time.
    pub fn is_same(&self, other: &Self) -> bool {
        self.stored_key.ct_eq(&other.stored_key).into()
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
        // PostgreSQL, too, uses a password as it is when SASLprep rejects it, and checks it before normalising.
        let is_assigned = !password.chars().any(stringprep::tables::unassigned_code_point);
        let password = stringprep::saslprep(password).ok().filter(|_| is_assigned).unwrap_or(password.into());
        let salted = pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(password.as_bytes(), &salt.bytes, salt.iterations);
        let (client_key, server_key) = (hmac(&salted, b"Client Key"), hmac(&salted, b"Server Key"));
        Self { verifier: Verifier { salt, stored_key: Sha256::digest(client_key).into(), server_key }, client_key }
    }
}

/// What a client says about channel binding. Its proof covers this, so nobody in between can change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding<'a> {
    Unused,
    /// It would have used it, had the server offered.
    NotOffered,
    /// The hash of the server's certificate.
    To(&'a [u8]),
}

impl Binding<'_> {
    pub fn mechanism(self) -> &'static str {
        if matches!(self, Self::To(_)) { MECHANISM_PLUS } else { MECHANISM }
    }

    fn header(self) -> &'static str {
        match self {
            Self::Unused => "n,,",
            Self::NotOffered => "y,,",
            Self::To(_) => "p=tls-server-end-point,,",
        }
    }

    /// The `c` attribute.
    fn encoded(self) -> String {
        BASE64.encode([self.header().as_bytes(), if let Self::To(hash) = self { hash } else { &[] }].concat())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("malformed SCRAM message")]
    Malformed,
    #[error("SCRAM channel binding was offered, but the offer did not reach the client")]
    Downgraded,
    #[error("SCRAM channel binding check failed: the client sees another certificate")]
    OtherChannel,
}

impl From<Malformed> for Fault {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

/// The server's side, between the client's two messages.
pub struct ServerExchange {
    verifier: Verifier,
    binding: String,
    client_first: String,
    pub server_first: String,
}

impl ServerExchange {
    /// The body of AuthenticationSASL. `channel` is the hash of our certificate, on a connection that has one.
    pub fn offer(channel: Option<&[u8]>) -> &'static [u8] {
        if channel.is_some() { b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0" } else { b"SCRAM-SHA-256\0\0" }
    }

    pub fn start(
        verifier: Verifier,
        channel: Option<&[u8]>,
        (mechanism, client_first): (&[u8], &[u8]),
        entropy: [u8; 18],
    ) -> Result<Self, Fault> {
        let client_first = text(client_first)?;
        let (binding, bare) = [Binding::Unused, Binding::NotOffered]
            .into_iter()
            .chain(channel.map(Binding::To))
            .find_map(|binding| Some((binding, client_first.strip_prefix(binding.header())?)))
            .filter(|(binding, bare)| binding.mechanism().as_bytes() == mechanism && bare.starts_with("n="))
            .ok_or(Fault::Malformed)?;
        if binding == Binding::NotOffered && channel.is_some() {
            return Err(Fault::Downgraded);
        }
        let (nonce, salt) = (attribute(bare, "r=")?, BASE64.encode(&verifier.salt.bytes));
        let server_first = format!("r={nonce}{},s={salt},i={}", BASE64.encode(entropy), verifier.salt.iterations);
        Ok(Self { verifier, binding: binding.encoded(), client_first: bare.into(), server_first })
    }

    /// If the proof is right: the keys that it reveals, and the server's last message.
    pub fn finish(self, client_final: &[u8]) -> Result<Option<(Keys, String)>, Fault> {
        let (unproven, proof) = text(client_final)?.rsplit_once(",p=").ok_or(Malformed)?;
        if attribute(unproven, "r=")? != attribute(&self.server_first, "r=")? {
            return Err(Fault::Malformed);
        }
        if attribute(unproven, "c=")? != self.binding {
            return Err(Fault::OtherChannel);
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
    header: &'static str,
    binding: String,
}

impl ClientExchange {
    pub fn start(binding: Binding, entropy: [u8; 18]) -> Self {
        Self { nonce: BASE64.encode(entropy), header: binding.header(), binding: binding.encoded() }
    }

    pub fn client_first(&self) -> String {
        format!("{}n=,r={}", self.header, self.nonce)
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
        let unproven = format!("c={},r={nonce}", self.binding);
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
    fn exchange(
        verifier: Verifier,
        password: &str,
        binding: ChannelBinding,
        channel: Option<&[u8]>,
    ) -> Result<Option<Keys>, Fault> {
        let mut client = ScramSha256::new(password.as_bytes(), binding);
        let mechanism = if client.message().starts_with(b"p") { MECHANISM_PLUS } else { MECHANISM };
        let server = ServerExchange::start(verifier, channel, (mechanism.as_bytes(), client.message()), [7; 18])?;
        client.update(server.server_first.as_bytes()).unwrap();
        let Some((keys, server_final)) = server.finish(client.message())? else { return Ok(None) };
        client.finish(server_final.as_bytes()).unwrap();
        Ok(Some(keys))
    }

    fn log_in(verifier: Verifier, password: &str) -> Option<Keys> {
        exchange(verifier, password, ChannelBinding::unsupported(), None).unwrap()
    }

    #[test]
    fn channel_binding_shows_another_certificate_and_a_removed_offer() {
        let verifier = Keys::derive("secret", Salt { bytes: b"salt".to_vec(), iterations: 1 }).verifier;
        let passes =
            |binding, channel| exchange(verifier.clone(), "secret", binding, channel).map(|keys| keys.is_some());
        let (ours, seeing) = (Some(&b"ours"[..]), |hash: &str| ChannelBinding::tls_server_end_point(hash.into()));
        assert_eq!(passes(seeing("ours"), ours), Ok(true));
        assert_eq!(passes(ChannelBinding::unsupported(), ours), Ok(true));
        assert_eq!(passes(ChannelBinding::unrequested(), None), Ok(true));
        assert_eq!(passes(seeing("theirs"), ours), Err(Fault::OtherChannel));
        assert_eq!(passes(ChannelBinding::unrequested(), ours), Err(Fault::Downgraded));
        assert_eq!(passes(seeing("ours"), None), Err(Fault::Malformed));
        let unbound = ServerExchange::start(verifier.clone(), ours, (MECHANISM_PLUS.as_bytes(), b"n,,n=,r=x"), [7; 18]);
        assert_eq!(unbound.err(), Some(Fault::Malformed));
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
        let (keys, client) = (keys("secret"), ClientExchange::start(Binding::To(b"hash"), [1; 18]));
        let opening = client.client_first();
        let start = |entropy| {
            ServerExchange::start(
                keys.verifier.clone(),
                Some(b"hash"),
                (MECHANISM_PLUS.as_bytes(), opening.as_bytes()),
                entropy,
            )
        };
        let (first, second) = (start([2; 18]).unwrap(), start([3; 18]).unwrap());
        let (proof, expected) = client.prove(first.server_first.as_bytes(), &keys).unwrap();
        assert!(second.finish(proof.as_bytes()).is_err());
        assert_eq!(first.finish(proof.as_bytes()).unwrap().unwrap().1, expected);
    }
}
