//! Who may log in: the users' secrets, and our side of a client's SCRAM exchange.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::{Failure, Secret};
use crate::config::{Config, Password};
use crate::net::{Received, Wire};
use crate::protocol::backend::{auth, write_authentication};
use crate::protocol::frame::{Fields, Malformed};
use crate::protocol::scram::{self, Salt, ServerExchange, Verifier};
use crate::protocol::{PgError, code, frontend};

const MAX_SCRAM_MESSAGE: usize = 2048;

pub struct Authenticator {
    /// Makes a salt for any user name that is steady while the process runs, so that salts show nobody's existence.
    salt_key: scram::Key,
    /// By user. There is more than one only where databases' URLs give different passwords.
    secrets: Mutex<HashMap<String, Vec<Arc<Secret>>>>,
}

impl Default for Authenticator {
    fn default() -> Self {
        Self { salt_key: rand::random(), secrets: Mutex::default() }
    }
}

impl Authenticator {
    pub fn secret(&self, config: &Config, database: &str, user: &str) -> Option<Arc<Secret>> {
        let password = config.password(config.database(database).map(|(_, entry)| entry), user)?;
        let mut secrets = self.secrets.lock();
        let known = secrets.entry(user.into()).or_default();
        if !known.iter().any(|secret| secret.password == *password) {
            known.push(Arc::new(Secret::new(password.clone())));
        }
        known.iter().find(|secret| secret.password == *password).cloned()
    }

    /// Runs the exchange. On success, AuthenticationOk is left in the wire's output.
    pub async fn verify(
        &self,
        wire: &mut Wire,
        user: &str,
        secret: Option<Arc<Secret>>,
    ) -> Result<Arc<Secret>, Failure> {
        let verifier = self.verifier(user, secret.as_deref()).await;
        write_authentication(wire.output.tail(), auth::SASL, format!("{}\0\0", scram::MECHANISM).as_bytes());
        let first = receive(wire).await?;
        let mut fields = Fields(first.parts().1);
        let client_first = match fields.text() {
            Ok(mechanism) if mechanism == scram::MECHANISM.as_bytes() => fields.value().ok().flatten(),
            _ => None,
        };
        let exchange = ServerExchange::start(verifier, client_first.unwrap_or_default(), rand::random());
        let exchange = exchange.map_err(malformed)?;
        write_authentication(wire.output.tail(), auth::SASL_CONTINUE, exchange.server_first.as_bytes());
        let proved = exchange.finish(receive(wire).await?.parts().1).map_err(malformed)?;
        let Some(((keys, server_final), secret)) = proved.zip(secret) else {
            let message = format_args!("password authentication failed for user \"{user}\"");
            return Err(PgError::fatal(code::INVALID_PASSWORD, message).into());
        };
        secret.pass_through(keys).await;
        write_authentication(wire.output.tail(), auth::SASL_FINAL, server_final.as_bytes());
        write_authentication(wire.output.tail(), auth::OK, &[]);
        Ok(secret)
    }

    async fn verifier(&self, user: &str, secret: Option<&Secret>) -> Verifier {
        let salt =
            Salt { bytes: scram::hmac(&self.salt_key, user.as_bytes())[..16].to_vec(), iterations: scram::ITERATIONS };
        let known = match secret {
            Some(Secret { password: Password::Scram(verifier), .. }) => Some(verifier.clone()),
            Some(secret) => secret.keys(salt.clone()).await.map(|keys| keys.verifier),
            None => None,
        };
        known.unwrap_or(Verifier::unmatchable(salt))
    }
}

fn malformed(_: Malformed) -> Failure {
    PgError::fatal(code::PROTOCOL_VIOLATION, "malformed SCRAM message").into()
}

async fn receive(wire: &mut Wire) -> Result<Received, Failure> {
    match wire.receive(MAX_SCRAM_MESSAGE).await {
        Ok(received) if received.parts().0 == frontend::PASSWORD => Ok(received),
        Err(error) if error.kind() != std::io::ErrorKind::InvalidData => Err(error.into()),
        _ => Err(malformed(Malformed)),
    }
}
