//! A client that cancels, vanishes at any byte, and comes back as a new one.

use std::io::{ErrorKind, Read};
use std::time::Duration;

use rand::prelude::*;

use crate::support::message::Message;
use crate::support::{Client, Endpoint, Replies, Reply};

/// The pooler's refusal, and the server's or the connection's end.
const EXPECTED: [&str; 5] = ["55000", "57P01", "57P02", "57P03", "08006"];

/// Why a request has no answer.
#[derive(PartialEq)]
pub enum Mishap {
    HalfSent,
    Other,
}

pub struct Visitor {
    pub number: u64,
    pub random: StdRng,
    pub endpoint: Endpoint,
    client: Option<Client>,
    has_cancelled: bool,
}

impl Visitor {
    pub fn new(endpoint: Endpoint, seed: u64, number: u64) -> Self {
        let random = StdRng::seed_from_u64(seed << 16 | number);
        Self { number, random, endpoint, client: None, has_cancelled: false }
    }

    /// Logs in and sends `greeting`, unless it is connected.
    pub fn arrive(&mut self, greeting: &[Message]) -> Result<(), Mishap> {
        std::thread::sleep(Duration::from_micros(self.random.random_range(0..20_000)));
        if self.client.is_none() {
            self.has_cancelled = false;
            self.client = Some(self.endpoint.try_connect().map_err(|error| self.expect(&error))?);
            self.ask(greeting)?;
        }
        Ok(())
    }

    /// Any mishap ends the connection.
    pub fn ask(&mut self, request: &[Message]) -> Result<Replies, Mishap> {
        let (mut client, bytes) = (self.client.take().unwrap(), request.concat());
        let luck = self.random.random_range(0..200);
        if luck == 0 {
            _ = client.try_send(&[bytes[..self.random.random_range(0..bytes.len())].into()]);
            return Err(Mishap::HalfSent);
        }
        client.try_send(&[bytes]).map_err(|_| Mishap::Other)?;
        match luck {
            1 => {
                _ = client.socket().read(&mut vec![0; self.random.random_range(0..40)]);
                return Err(Mishap::Other);
            }
            2..6 => {
                self.has_cancelled = true;
                client.cancel();
            }
            _ => {}
        }
        let mut replies = Replies::default();
        while replies.0.last().is_none_or(|reply| reply.tag != b'Z') {
            replies.0.push(self.receive(&mut client)?);
        }
        self.client = Some(client);
        Ok(replies)
    }

    /// The next `channel:payload`.
    pub fn notification(&mut self) -> Result<String, Mishap> {
        let mut client = self.client.take().unwrap();
        while client.notifications.is_empty() {
            self.receive(&mut client)?;
        }
        Ok(self.client.insert(client).notifications.pop_front().unwrap())
    }

    pub fn leave(&mut self) {
        self.client = None;
    }

    fn receive(&self, client: &mut Client) -> Result<Reply, Mishap> {
        match client.try_receive() {
            Ok(reply) if reply.tag == b'E' => Err(self.expect(&reply)),
            Ok(reply) => Ok(reply),
            Err(error) => {
                assert_ne!(error.kind(), ErrorKind::WouldBlock, "visitor {} got no answer", self.number);
                Err(Mishap::Other)
            }
        }
    }

    /// A cancel must be its own, and 55000 is also PostgreSQL's code for an undefined `lastval`.
    fn expect(&self, error: &Reply) -> Mishap {
        let code = error.field('C');
        let is_expected = match &*code {
            "57014" => self.has_cancelled,
            "55000" => error.field('M').starts_with("pgsluice:"),
            code => EXPECTED.contains(&code),
        };
        assert!(is_expected, "visitor {}: {error:?}", self.number);
        Mishap::Other
    }
}
