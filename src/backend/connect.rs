//! Logging in to PostgreSQL.

use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use tokio::time::timeout;

use super::{Backend, Canceller, Failure, Secret};
use crate::config::Password;
use crate::net::{Address, Wire};
use crate::protocol::backend::{self, auth};
use crate::protocol::frame::{self, Fields, Malformed, put_text};
use crate::protocol::scram::{self, ClientExchange};
use crate::protocol::startup::{CancelKey, write_startup};
use crate::protocol::{PgError, Reported, code, frontend};
use crate::session::Settings;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LOGIN_MESSAGE: usize = 64 << 10;
/// More would let a server keep a hashing thread busy for seconds.
const MAX_ITERATIONS: u32 = 10_000_000;

pub struct Login {
    pub user: String,
    pub database: String,
    pub secret: Arc<Secret>,
}

enum Sasl {
    NotStarted,
    Started(ClientExchange),
    /// Holds the message with which the server must prove itself.
    Proved(String),
}

fn cannot_log_in(cause: &str) -> Failure {
    PgError::fatal(code::INVALID_AUTHORIZATION, format_args!("cannot log in to the database server: {cause}")).into()
}

impl Backend {
    /// `parameters` go in the startup packet.
    pub async fn connect(address: &Address, login: &Login, parameters: &[(&str, &[u8])]) -> Result<Self, Failure> {
        super::dial(address, |wire, reached| Self::log_in(wire, reached, login, parameters)).await
    }

    async fn log_in(
        mut wire: Wire,
        address: Address,
        login: &Login,
        parameters: &[(&str, &[u8])],
    ) -> Result<Self, Failure> {
        let identity = [("user", login.user.as_bytes()), ("database", login.database.as_bytes())];
        write_startup(wire.output.tail(), identity.into_iter().chain(parameters.iter().copied()));
        let (key, reported) = timeout(LOGIN_TIMEOUT, login.exchange(&mut wire)).await??;
        Ok(Self {
            wire,
            canceller: Arc::new(Canceller { address, key }),
            reported,
            applied: Some(Settings::default()),
            has_notified: false,
            statements: Default::default(),
        })
    }
}

impl Login {
    async fn exchange(&self, wire: &mut Wire) -> Result<(CancelKey, Reported), Failure> {
        let (mut key, mut reported, mut sasl) = (CancelKey::default(), Reported::default(), Sasl::NotStarted);
        loop {
            match wire.receive(MAX_LOGIN_MESSAGE).await?.parts() {
                (backend::AUTHENTICATION, body) => sasl = self.answer(sasl, Fields(body), wire.output.tail()).await?,
                (backend::KEY_DATA, body) => key = CancelKey::read(body)?,
                (backend::PARAMETER_STATUS, body) => reported.update(body),
                (backend::ERROR, body) => return Err(PgError::from_body(body).into()),
                (backend::NOTICE, _) => {}
                (backend::READY, _) if matches!(sasl, Sasl::NotStarted) => return Ok((key, reported)),
                _ => return Err(Malformed.into()),
            }
        }
    }

    async fn answer(&self, sasl: Sasl, mut request: Fields<'_>, out: &mut Vec<u8>) -> Result<Sasl, Failure> {
        match (request.int()?, sasl, &self.secret.password) {
            (auth::OK, Sasl::NotStarted, _) => {}
            (auth::CLEARTEXT, Sasl::NotStarted, Password::Plain(password)) => {
                frame::write(out, frontend::PASSWORD, |out| put_text(out, password.as_bytes()));
            }
            (auth::MD5, Sasl::NotStarted, Password::Plain(password)) => {
                let salt = request.int()?.to_be_bytes();
                let hash = postgres_protocol::authentication::md5_hash(self.user.as_bytes(), password.as_bytes(), salt);
                frame::write(out, frontend::PASSWORD, |out| put_text(out, hash.as_bytes()));
            }
            (auth::SASL, Sasl::NotStarted, _) => {
                let exchange = ClientExchange::start(rand::random());
                let first = exchange.client_first();
                frame::write(out, frontend::PASSWORD, |out| {
                    put_text(out, scram::MECHANISM.as_bytes());
                    out.put_u32(first.len() as u32);
                    out.put_slice(first.as_bytes());
                });
                return Ok(Sasl::Started(exchange));
            }
            (auth::SASL_CONTINUE, Sasl::Started(exchange), _) => {
                let salt = ClientExchange::salt(request.0)?;
                if salt.iterations > MAX_ITERATIONS {
                    return Err(cannot_log_in("it asks for too many SCRAM iterations"));
                }
                let keys = self.secret.keys(salt).await;
                let keys =
                    keys.ok_or_else(|| cannot_log_in("the SCRAM verifier in the settings is not the server's"))?;
                let (proof, expected) = exchange.prove(request.0, &keys)?;
                frame::write(out, frontend::PASSWORD, |out| out.put_slice(proof.as_bytes()));
                return Ok(Sasl::Proved(expected));
            }
            (auth::SASL_FINAL, Sasl::Proved(expected), _) if request.0 == expected.as_bytes() => {}
            (_, Sasl::Started(_) | Sasl::Proved(_), _) => {
                return Err(cannot_log_in("it did not prove that it knows the password"));
            }
            _ => return Err(cannot_log_in("it asks for a kind of authentication that these credentials cannot give")),
        }
        Ok(Sasl::NotStarted)
    }
}
