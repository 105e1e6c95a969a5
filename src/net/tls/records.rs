//! rustls's state for one connection, as a function from bytes to bytes. It has no socket, so any thread may run it.

use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError};
use rustls::{CommonState, Error};

use crate::net::Buffer;

/// rustls's unbuffered interface, since the usual one keeps 4 KiB for each connection and reads only that much at once.
pub enum Engine {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

macro_rules! either {
    ($engine:expr, $connection:ident => $body:expr) => {
        match $engine {
            Engine::Server($connection) => $body,
            Engine::Client($connection) => $body,
        }
    };
}

pub enum End {
    Closed,
    Failed(Box<Error>),
}

pub struct Records {
    engine: Engine,
    /// What has arrived of a record or a handshake message that is not yet whole.
    pub partial: Vec<u8>,
    /// Records that the socket has not taken yet.
    pub unsent: Buffer,
    /// Nothing more will be read.
    pub end: Option<End>,
}

enum Step {
    Again,
    Blocked,
    Closed,
}

impl Records {
    pub fn new(engine: Engine, partial: Vec<u8>) -> Self {
        Self { engine, partial, unsent: Buffer::default(), end: None }
    }

    pub fn state(&self) -> &CommonState {
        either!(&self.engine, connection => connection)
    }

    /// Decrypts every whole record, and keeps the rest in `partial`, which `arrived` must start with.
    pub fn open(&mut self, mut arrived: &mut [u8], plain: &mut Buffer) {
        // After a failure there may still be an alert to send.
        while self.end.is_none() || self.state().wants_write() {
            let (used, step) = either!(&mut self.engine, connection => {
                let status = connection.process_tls_records(arrived);
                (status.discard, status.state.and_then(|state| take(state, plain, &mut self.unsent)))
            });
            arrived = &mut arrived[used..];
            match step {
                Ok(Step::Again) => {}
                Ok(Step::Blocked) => break,
                Ok(Step::Closed) => self.end = Some(End::Closed),
                Err(error) if self.end.is_none() => self.end = Some(End::Failed(error.into())),
                Err(_) => break,
            }
        }
        self.partial = arrived.to_vec();
    }

    /// Encrypts `plain`, or with `None` a close_notify. Returns how much of `out` that took.
    pub fn seal(&mut self, plain: Option<&[u8]>, out: &mut [u8]) -> Result<usize, Error> {
        if let Some(End::Failed(error)) = &self.end {
            return Err((**error).clone());
        }
        let sealed = either!(&mut self.engine, connection => {
            match (connection.process_tls_records(&mut self.partial).state?, plain) {
                (ConnectionState::WriteTraffic(mut traffic), Some(plain)) => traffic.encrypt(plain, out).ok(),
                (ConnectionState::WriteTraffic(mut traffic), None) => traffic.queue_close_notify(out).ok(),
                _ => None,
            }
        });
        sealed.ok_or(Error::EncryptError)
    }
}

fn take<Side>(state: ConnectionState<Side>, plain: &mut Buffer, unsent: &mut Buffer) -> Result<Step, Error> {
    match state {
        ConnectionState::ReadTraffic(mut traffic) => {
            while let Some(record) = traffic.next_record() {
                plain.push(record?.payload);
            }
        }
        ConnectionState::EncodeTlsData(mut record) => {
            if let Err(EncodeError::InsufficientSize(size)) = record.encode(&mut []) {
                let out = unsent.tail();
                let start = out.len();
                out.resize(start + size.required_size, 0);
                record.encode(&mut out[start..]).map_err(|_| Error::EncryptError)?;
            }
        }
        ConnectionState::TransmitTlsData(transmission) => transmission.done(),
        ConnectionState::PeerClosed | ConnectionState::Closed => return Ok(Step::Closed),
        _ => return Ok(Step::Blocked),
    }
    Ok(Step::Again)
}
