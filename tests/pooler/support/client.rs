//! A blocking client that works message by message.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use rustls::{ClientConfig, ClientConnection};
use sha2::{Digest, Sha256};
use socket2::{SockAddr, Socket, Type};

use super::message::{self, Message, message, packet};
use super::{DEADLINE, PASSWORD, Replies, Reply};

/// Where and how to log in.
#[derive(Clone)]
pub struct Endpoint {
    pub address: SockAddr,
    pub password: String,
    pub minor_version: u16,
    pub parameters: BTreeMap<String, String>,
    /// Sends one byte at a time.
    pub trickles: bool,
    /// Sent before anything else, as a load balancer's header is.
    pub preface: Vec<u8>,
    /// The server's certificate must be for `localhost`.
    pub tls: Option<Arc<ClientConfig>>,
    /// TLS starts without an SSLRequest.
    pub is_direct: bool,
}

impl Endpoint {
    pub fn tcp(port: u16, user: &str, database: &str) -> Self {
        let parameters = [("user".into(), user.into()), ("database".into(), database.into())].into();
        let address = SocketAddr::from(([127, 0, 0, 1], port)).into();
        Self {
            address,
            password: PASSWORD.into(),
            minor_version: 0,
            parameters,
            trickles: false,
            preface: Vec::new(),
            tls: None,
            is_direct: false,
        }
    }

    pub fn unix(folder: &Path, port: u16, user: &str, database: &str) -> Self {
        let address = SockAddr::unix(folder.join(format!(".s.PGSQL.{port}"))).unwrap();
        Self { address, ..Self::tcp(port, user, database) }
    }

    /// Sets a startup parameter, such as `user` or `options`.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.parameters.insert(name.into(), value.into());
        self
    }

    /// A connection that is ready for its startup packet.
    pub fn open(&self) -> Client {
        let socket = Socket::new(self.address.domain(), Type::STREAM, None).unwrap();
        socket.connect(&self.address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.set_write_timeout(Some(DEADLINE)).unwrap();
        _ = socket.set_tcp_nodelay(true);
        let mut client = Client {
            socket: BufReader::new(Transport { socket, tls: None }),
            endpoint: self.clone(),
            greeting: Replies::default(),
            reported: BTreeMap::new(),
            notifications: VecDeque::new(),
        };
        client.send(std::slice::from_ref(&self.preface));
        if let Some(config) = &self.tls {
            if !self.is_direct {
                client.send(&[message::tls_request()]);
                assert_eq!(client.byte(), b'S');
            }
            let connection = ClientConnection::new(config.clone(), "localhost".try_into().unwrap());
            client.socket.get_mut().tls = Some(connection.unwrap());
        }
        client
    }

    pub fn startup_packet(&self) -> Message {
        let parameters: String = self.parameters.iter().map(|(name, value)| format!("{name}\0{value}\0")).collect();
        packet(&[&[0, 3], &self.minor_version.to_be_bytes(), parameters.as_bytes(), b"\0"])
    }

    /// The error is the server's refusal.
    pub fn try_connect(&self) -> Result<Client, Reply> {
        let mut client = self.open();
        client.log_in().map(|()| client)
    }

    #[track_caller]
    pub fn connect(&self) -> Client {
        self.try_connect().unwrap()
    }

    /// Sends a CancelRequest with this pid and secret, and waits until it has been taken.
    #[track_caller]
    pub fn cancel(&self, key: &[u8]) {
        let mut connection = self.open();
        connection.send(&[packet(&[&80_877_102_u32.to_be_bytes(), key])]);
        assert!(connection.ends_cleanly());
    }

    /// A tokio-postgres client, over TCP.
    pub async fn driver(&self) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
        let mut config = tokio_postgres::Config::new();
        config.host("127.0.0.1").port(self.address.as_socket().unwrap().port()).password(&self.password);
        config.user(&self.parameters["user"]).dbname(&self.parameters["database"]);
        let (client, connection) = config.connect(tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }
}

struct Transport {
    socket: Socket,
    tls: Option<ClientConnection>,
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(tls, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        }
    }
}

impl Transport {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return self.socket.write_all(bytes) };
        let mut stream = rustls::Stream::new(tls, &mut self.socket);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }
}

/// Dropping it closes the socket without a Terminate.
pub struct Client {
    socket: BufReader<Transport>,
    endpoint: Endpoint,
    /// Everything that came during the login.
    pub greeting: Replies,
    /// The latest ParameterStatus values.
    pub reported: BTreeMap<String, String>,
    /// `channel:payload` of those that have arrived, with ` (own)` after one from the client's own pid.
    pub notifications: VecDeque<String>,
}

impl Client {
    pub fn log_in(&mut self) -> Result<(), Reply> {
        const FIRST: &str = "n=,r=nonce";
        self.send(&[self.endpoint.startup_packet()]);
        loop {
            let reply = self.receive();
            self.greeting.0.push(reply.clone());
            match (reply.tag, &*reply.body) {
                (b'R', [0, 0, 0, 3]) => self.send(&[message(b'p', &[self.endpoint.password.as_bytes(), b"\0"])]),
                (b'R', [0, 0, 0, 10, ..]) => {
                    let len = (FIRST.len() as u32 + 3).to_be_bytes();
                    self.send(&[message(b'p', &[b"SCRAM-SHA-256\0", &len, b"n,,", FIRST.as_bytes()])]);
                }
                (b'R', [0, 0, 0, 11, challenge @ ..]) => {
                    let answer = scram_answer(&self.endpoint.password, FIRST, str::from_utf8(challenge).unwrap());
                    self.send(&[message(b'p', &[answer.as_bytes()])]);
                }
                (b'E', _) => return Err(reply),
                (b'Z', _) => return Ok(()),
                _ => {}
            }
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket.get_ref().socket
    }

    /// The answer to an encryption request.
    #[track_caller]
    pub fn byte(&mut self) -> u8 {
        self.socket.by_ref().bytes().next().unwrap().unwrap()
    }

    /// Whether the stream ends here, and in TLS with a close_notify.
    pub fn ends_cleanly(&mut self) -> bool {
        matches!(self.socket.read(&mut [0]), Ok(0))
    }

    /// In one write.
    pub fn try_send(&mut self, messages: &[Message]) -> io::Result<()> {
        let size = if self.endpoint.trickles { 1 } else { usize::MAX };
        messages.concat().chunks(size).try_for_each(|chunk| self.socket.get_mut().send(chunk))
    }

    #[track_caller]
    pub fn send(&mut self, messages: &[Message]) {
        self.try_send(messages).unwrap();
    }

    pub fn try_receive(&mut self) -> io::Result<Reply> {
        let mut header = [0; 5];
        self.socket.read_exact(&mut header)?;
        let [tag, len @ ..] = header;
        let mut reply = Reply { tag, body: vec![0; u32::from_be_bytes(len) as usize - 4] };
        self.socket.read_exact(&mut reply.body)?;
        match tag {
            b'S' => _ = self.reported.insert(reply.strings(0).remove(0), reply.strings(0).remove(1)),
            b'A' => {
                let own = if reply.body[..4] == self.cancel_key()[..4] { " (own)" } else { "" };
                self.notifications.push_back(reply.strings(4)[..2].join(":") + own);
            }
            _ => {}
        }
        Ok(reply)
    }

    #[track_caller]
    pub fn receive(&mut self) -> Reply {
        self.try_receive().unwrap()
    }

    /// Up to and including the first reply with this tag.
    #[track_caller]
    pub fn until(&mut self, tag: u8) -> Replies {
        let mut replies = Replies::default();
        while replies.0.last().is_none_or(|reply| reply.tag != tag) {
            match self.try_receive() {
                Ok(reply) => replies.0.push(reply),
                Err(error) => panic!("{error} while waiting for {}, after {replies:?}", char::from(tag)),
            }
        }
        replies
    }

    /// Everything until the other end closes the connection.
    #[track_caller]
    pub fn until_closed(&mut self) -> Replies {
        let mut replies = Replies::default();
        loop {
            match self.try_receive() {
                Ok(reply) => replies.0.push(reply),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => panic!("still open, after {replies:?}"),
                Err(_) => return replies,
            }
        }
    }

    /// Sends, and reads up to a ReadyForQuery.
    #[track_caller]
    pub fn exchange(&mut self, messages: &[Message]) -> Replies {
        self.send(messages);
        self.until(b'Z')
    }

    #[track_caller]
    pub fn query(&mut self, sql: &str) -> Replies {
        self.exchange(&[message::query(sql)])
    }

    /// A query that must succeed.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Replies {
        self.query(sql).ok()
    }

    /// A query that must give one row.
    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        self.query(sql).value()
    }

    /// Waits for the next `channel:payload`.
    #[track_caller]
    pub fn notification(&mut self) -> String {
        if self.notifications.is_empty() {
            self.until(b'A');
        }
        self.notifications.pop_front().unwrap()
    }

    /// The pid and the secret.
    pub fn cancel_key(&self) -> &[u8] {
        &self.greeting.tagged(b'K').next().unwrap().body
    }

    pub fn pid(&self) -> i32 {
        i32::from_be_bytes(*self.cancel_key().first_chunk().unwrap())
    }

    /// Sends a CancelRequest, and waits until it has been taken.
    pub fn cancel(&self) {
        self.endpoint.cancel(self.cancel_key());
    }
}

fn scram_answer(password: &str, first: &str, challenge: &str) -> String {
    // Hashing is slow in a debug build.
    static SALTED: Mutex<BTreeMap<String, [u8; 32]>> = Mutex::new(BTreeMap::new());
    let mac = |key: &[u8], text: &str| Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text).finalize();
    let fields: Vec<_> = challenge.split(',').map(|field| &field[2..]).collect();
    let salted = *SALTED.lock().entry(format!("{password} {}", fields[1])).or_insert_with(|| {
        let salt = BASE64.decode(fields[1]).unwrap();
        pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(password.as_bytes(), &salt, fields[2].parse().unwrap())
    });
    let (key, last) = (mac(&salted, "Client Key").into_bytes(), format!("c=biws,r={}", fields[0]));
    let signature = mac(&Sha256::digest(key), &format!("{first},{challenge},{last}")).into_bytes();
    let proof: Vec<u8> = key.iter().zip(signature).map(|(key, signature)| key ^ signature).collect();
    format!("{last},p={}", BASE64.encode(proof))
}
