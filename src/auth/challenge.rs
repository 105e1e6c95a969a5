//! Our side of a client's password exchange: SCRAM, md5, or the password itself.

use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use crate::backend::{Failure, Secret};
use crate::config::Password;
use crate::net::{Received, Wire};
use crate::protocol::backend::{auth, write_authentication};
use crate::protocol::frame::Fields;
use crate::protocol::scram::{self, Fault, Keys, Salt, ServerExchange, Verifier};
use crate::protocol::{PgError, code, frontend};

const MAX_SCRAM_MESSAGE: usize = 2048;
/// PostgreSQL's limit. Cloud providers' tokens are passwords of a few kB.
const MAX_PASSWORD_MESSAGE: usize = 16 << 10;
const MAX_KNOWN_PASSWORDS: usize = 10_000;

/// Leaves blocking threads free for backends' keys and for name lookups, however many guesses arrive.
static HASHING: Semaphore = Semaphore::const_new(2);

pub struct Challenger {
    /// Random for each process.
    key: scram::Key,
    /// The keys of right passwords, by fingerprint, so that each is hashed once.
    known: quick_cache::sync::Cache<scram::Key, Keys>,
}

impl Default for Challenger {
    fn default() -> Self {
        Self { key: rand::random(), known: quick_cache::sync::Cache::new(MAX_KNOWN_PASSWORDS) }
    }
}

impl Challenger {
    /// Recognises a password without keeping it.
    pub fn fingerprint(&self, user: &str, password: &[u8]) -> scram::Key {
        scram::hmac(&self.key, &[user.as_bytes(), b"\0", password].concat())
    }

    /// Steady for any name, so that salts show nobody's existence.
    fn salt(&self, user: &str) -> Salt {
        Salt { bytes: scram::hmac(&self.key, user.as_bytes())[..16].to_vec(), iterations: scram::ITERATIONS }
    }

    /// Whether the client knows the password.
    pub async fn scram(&self, wire: &mut Wire, user: &str, secret: &Secret) -> Result<bool, Failure> {
        let verifier = match &secret.password {
            Some(Password::Scram(verifier)) => verifier.clone(),
            _ => {
                let salt = self.salt(user);
                secret.keys(salt.clone()).await.map_or_else(|| Verifier::unmatchable(salt), |keys| keys.verifier)
            }
        };
        let channel = wire.tls().and_then(|tls| tls.channel_binding()).map(<[u8]>::to_vec);
        let first = ask(wire, auth::SASL, ServerExchange::offer(channel.as_deref()), MAX_SCRAM_MESSAGE).await?;
        let mut fields = Fields(first.parts().1);
        let choice = (fields.text().unwrap_or_default(), fields.value().ok().flatten().unwrap_or_default());
        let exchange = ServerExchange::start(verifier, channel.as_deref(), choice, rand::random()).map_err(fault)?;
        let last = ask(wire, auth::SASL_CONTINUE, exchange.server_first.as_bytes(), MAX_SCRAM_MESSAGE).await?;
        let Some((keys, server_final)) = exchange.finish(last.parts().1).map_err(fault)? else { return Ok(false) };
        secret.pass_through(keys);
        write_authentication(wire.output.tail(), auth::SASL_FINAL, server_final.as_bytes());
        Ok(true)
    }

    pub async fn md5(&self, wire: &mut Wire, user: &str, secret: &Secret) -> Result<bool, Failure> {
        let salt: [u8; 4] = rand::random();
        let answer = ask(wire, auth::MD5, &salt, MAX_SCRAM_MESSAGE).await?;
        let answer = Fields(answer.parts().1).text().unwrap_or_default();
        Ok(secret.md5_answer(user, salt).is_some_and(|right| right.as_bytes().ct_eq(answer).into()))
    }

    pub async fn cleartext(&self, wire: &mut Wire, user: &str, secret: &Secret) -> Result<bool, Failure> {
        let Some(given) = ask_password(wire).await? else { return Ok(false) };
        let fingerprint = self.fingerprint(user, given.as_bytes());
        let verifier = match &secret.password {
            Some(Password::Plain(right)) => {
                return Ok(self.fingerprint(user, right.as_bytes()).ct_eq(&fingerprint).into());
            }
            Some(Password::Md5(right)) => {
                let digits = Secret::new(Password::Plain(given)).md5(user).unwrap_or_default();
                return Ok(digits.as_bytes().ct_eq(right.as_bytes()).into());
            }
            Some(Password::Scram(verifier)) => verifier.clone(),
            // Takes as long as a wrong password does.
            None => Verifier::unmatchable(self.salt(user)),
        };
        let known = || self.known.get(&fingerprint).filter(|keys| keys.verifier.is_same(&verifier));
        if known().is_none() {
            let permit = HASHING.acquire().await;
            if known().is_none() {
                let salt = verifier.salt.clone();
                let keys = tokio::task::spawn_blocking(move || (Keys::derive(&given, salt), permit).0).await;
                if let Some(keys) = keys.ok().filter(|keys| keys.verifier.is_same(&verifier)) {
                    self.known.insert(fingerprint, keys);
                }
            }
        }
        Ok(known().map(|keys| secret.pass_through(keys)).is_some())
    }
}

/// `None` for what cannot be anyone's password.
pub async fn ask_password(wire: &mut Wire) -> Result<Option<String>, Failure> {
    let answer = ask(wire, auth::CLEARTEXT, &[], MAX_PASSWORD_MESSAGE).await?;
    let text = Fields(answer.parts().1).text().ok().and_then(|text| str::from_utf8(text).ok());
    Ok(text.filter(|text| !text.is_empty()).map(String::from))
}

async fn ask(wire: &mut Wire, kind: i32, data: &[u8], max_answer: usize) -> Result<Received, Failure> {
    write_authentication(wire.output.tail(), kind, data);
    match wire.receive(max_answer).await {
        Ok(received) if received.parts().0 == frontend::PASSWORD => Ok(received),
        Err(error) if error.kind() != std::io::ErrorKind::InvalidData => Err(error.into()),
        _ => Err(PgError::fatal(code::PROTOCOL_VIOLATION, "malformed password message").into()),
    }
}

fn fault(fault: Fault) -> Failure {
    let code = if fault == Fault::Malformed { code::PROTOCOL_VIOLATION } else { code::INVALID_AUTHORIZATION };
    PgError::fatal(code, fault).into()
}
