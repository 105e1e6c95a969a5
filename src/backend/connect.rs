//! Logging in to PostgreSQL.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::BufMut;
use tokio::time::timeout;

use super::secret::Proof;
use super::{Backend, Canceller, Failure, Secret};
use crate::config::{ChannelBinding, Password};
use crate::net::{Address, Wire};
use crate::protocol::backend::{self, auth};
use crate::protocol::frame::{self, Fields, Malformed, put_text};
use crate::protocol::scram::{self, Binding, ClientExchange, Keys};
use crate::protocol::startup::{CancelKey, write_startup};
use crate::protocol::{PgError, Reported, code, frontend};
use crate::session::Settings;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_LOGIN_MESSAGE: usize = 64 << 10;
/// More would let a server keep a hashing thread busy for seconds.
const MAX_ITERATIONS: u32 = 10_000_000;
const NO_BINDING: &str = "server_tls.channel_binding is `require`, but it does not offer SCRAM with channel binding";

pub struct Login {
    pub user: String,
    pub database: String,
    pub secret: Arc<Secret>,
}

enum Stage {
    Opening,
    Scram(ClientExchange),
    /// Holds the message with which the server must prove itself.
    Proved(Keys, String),
    Answered(Proof),
    Accepted,
}

fn cannot_log_in(cause: &str) -> Failure {
    PgError::fatal(code::INVALID_AUTHORIZATION, format_args!("cannot log in to the database server: {cause}")).into()
}

impl Backend {
    /// `parameters` go in the startup packet.
    pub async fn connect(address: &Address, login: &Login, parameters: &[(&str, &[u8])]) -> Result<Self, Failure> {
        let binding = address.tls_settings().map_or(ChannelBinding::Prefer, |tls| tls.channel_binding);
        let was_asked = AtomicBool::new(false);
        let log_in = |wire, reached| Self::log_in(wire, reached, (binding, &was_asked), login, parameters);
        super::dial(address, log_in, &was_asked).await
    }

    async fn log_in(
        mut wire: Wire,
        address: Address,
        (binding, was_asked): (ChannelBinding, &AtomicBool),
        login: &Login,
        parameters: &[(&str, &[u8])],
    ) -> Result<Self, Failure> {
        let identity = [("user", login.user.as_bytes()), ("database", login.database.as_bytes())];
        write_startup(wire.output.tail(), parameters.iter().copied().chain(identity));
        let (key, reported) = timeout(LOGIN_TIMEOUT, login.exchange(&mut wire, binding, was_asked)).await??;
        Ok(Self {
            wire,
            canceller: Arc::new(Canceller { address, key }),
            reported,
            applied: Some(Settings::default()),
            has_notified: false,
            has_temporary_schema: false,
            statements: Default::default(),
        })
    }
}

impl Login {
    async fn exchange(
        &self,
        wire: &mut Wire,
        policy: ChannelBinding,
        was_asked: &AtomicBool,
    ) -> Result<(CancelKey, Reported), Failure> {
        let (mut key, mut reported, mut stage) = (CancelKey::default(), Reported::default(), Stage::Opening);
        loop {
            match wire.receive(MAX_LOGIN_MESSAGE).await?.parts() {
                (backend::AUTHENTICATION, body) => {
                    was_asked.store(true, Relaxed);
                    stage = self.answer(stage, Fields(body), wire, policy).await?;
                }
                (backend::KEY_DATA, body) => key = CancelKey::read(body)?,
                (backend::PARAMETER_STATUS, body) => reported.update(body),
                (backend::ERROR, body) => {
                    let error = PgError::from_body(body);
                    if error.is(code::INVALID_PASSWORD) || error.is(code::INVALID_AUTHORIZATION) {
                        self.secret.note_refusal(true);
                    }
                    return Err(error.into());
                }
                (backend::NOTICE, _) => {}
                (backend::READY, _) if matches!(stage, Stage::Accepted) => {
                    self.secret.note_refusal(false);
                    return Ok((key, reported));
                }
                _ => return Err(Malformed.into()),
            }
        }
    }

    async fn answer(
        &self,
        stage: Stage,
        mut request: Fields<'_>,
        wire: &mut Wire,
        policy: ChannelBinding,
    ) -> Result<Stage, Failure> {
        let mut send = |parts: &[&[u8]]| {
            frame::write(wire.output.tail(), frontend::PASSWORD, |out| out.extend(parts.concat()));
        };
        Ok(match (request.int()?, stage) {
            (auth::SASL, Stage::Opening) if self.secret.password.is_some() => start_scram(request.0, wire, policy)?,
            (_, Stage::Opening) if policy == ChannelBinding::Require => return Err(cannot_log_in(NO_BINDING)),
            (auth::OK, Stage::Opening) => Stage::Accepted,
            (auth::CLEARTEXT | auth::MD5 | auth::SASL, Stage::Opening) if self.secret.password.is_none() => {
                return Err(cannot_log_in("it asks for a password, and the pooler has none for this user"));
            }
            (auth::CLEARTEXT, Stage::Opening) => {
                let Some(Password::Plain(password)) = &self.secret.password else {
                    return Err(self.unfit("the plain password"));
                };
                send(&[password.as_bytes(), b"\0"]);
                Stage::Answered(Proof::Cleartext)
            }
            (auth::MD5, Stage::Opening) => {
                let answer = self.secret.md5_answer(&self.user, request.int()?.to_be_bytes());
                send(&[answer.ok_or_else(|| self.unfit("md5"))?.as_bytes(), b"\0"]);
                Stage::Answered(Proof::Md5)
            }
            (auth::SASL_CONTINUE, Stage::Scram(exchange)) => {
                let salt = ClientExchange::salt(request.0)?;
                if salt.iterations > MAX_ITERATIONS {
                    return Err(cannot_log_in("it asks for too many SCRAM iterations"));
                }
                let keys = self.secret.keys(salt).await;
                let keys = keys.ok_or_else(|| self.unfit("SCRAM keys that no client has revealed"))?;
                let (proof, expected) = exchange.prove(request.0, &keys)?;
                send(&[proof.as_bytes()]);
                Stage::Proved(keys, expected)
            }
            (auth::SASL_FINAL, Stage::Proved(keys, expected)) if request.0 == expected.as_bytes() => {
                Stage::Answered(Proof::Scram(keys))
            }
            (auth::OK, Stage::Answered(proof)) => {
                self.secret.note_accepted(proof);
                Stage::Accepted
            }
            (_, Stage::Scram(_) | Stage::Proved(..)) => {
                return Err(cannot_log_in("it did not prove that it knows the password"));
            }
            _ => return Err(cannot_log_in("it asks for a kind of authentication that is not supported")),
        })
    }

    /// Most often the password has changed on the server.
    fn unfit(&self, wanted: &str) -> Failure {
        self.secret.note_refusal(true);
        let message = format_args!(
            "cannot log in to the database server: it asks for {wanted}, and the pooler's verifier for user \"{}\" is not enough",
            self.user
        );
        PgError::fatal(code::INVALID_PASSWORD, message)
            .with_hint("The verifier must be the same as the server's.")
            .into()
    }
}

fn start_scram(mechanisms: &[u8], wire: &mut Wire, policy: ChannelBinding) -> Result<Stage, Failure> {
    let is_offered = mechanisms.split(|&byte| byte == 0).any(|name| name == scram::MECHANISM_PLUS.as_bytes());
    let binding = match wire.tls().and_then(|tls| tls.channel_binding()).filter(|_| policy != ChannelBinding::Disable) {
        Some(hash) if is_offered => Binding::To(hash),
        _ if policy == ChannelBinding::Require => return Err(cannot_log_in(NO_BINDING)),
        Some(_) => Binding::NotOffered,
        None => Binding::Unused,
    };
    let (mechanism, exchange) = (binding.mechanism(), ClientExchange::start(binding, rand::random()));
    let first = exchange.client_first();
    frame::write(wire.output.tail(), frontend::PASSWORD, |out| {
        put_text(out, mechanism.as_bytes());
        out.put_u32(first.len() as u32);
        out.put_slice(first.as_bytes());
    });
    Ok(Stage::Scram(exchange))
}
