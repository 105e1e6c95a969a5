//! A bare PostgreSQL client, for loads that pgbench cannot express. It throws rows away unparsed, to leave the cores
//! to what is being measured, and dropping it hangs up at once.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::process::command;
use crate::setup::APP;

/// Where to log in. There is no host: load only ever goes to loopback.
#[derive(Clone)]
pub struct Address {
    pub port: u16,
    /// Only pgbench uses it.
    pub socket_folder: Option<PathBuf>,
    pub password: String,
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

impl Address {
    pub fn pgbench(&self, bin: &Path) -> Command {
        let mut pgbench = command(bin.join("pgbench"));
        pgbench.env("PGHOST", self.socket_folder.as_deref().unwrap_or(Path::new("127.0.0.1")));
        pgbench.env("PGPORT", self.port.to_string()).env("PGPASSWORD", &self.password);
        pgbench.envs([("PGUSER", APP), ("PGDATABASE", APP), ("PGGSSENCMODE", "disable")]);
        // Not every pooler offers channel binding.
        pgbench
            .env("PGSSLMODE", if self.tls.is_some() { "require" } else { "disable" })
            .env("PGCHANNELBINDING", "disable");
        pgbench
    }
}

pub struct Client {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    input: BytesMut,
    output: BytesMut,
    prepared: HashSet<String>,
}

impl Client {
    pub async fn connect(address: &Address, database: &str) -> Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, address.port)).await?;
        stream.set_nodelay(true)?;
        let stream = match &address.tls {
            Some(config) => Either::Right(Box::new(crate::tls::start(stream, config).await?)),
            None => Either::Left(stream),
        };
        let mut client = Self { stream, input: BytesMut::new(), output: BytesMut::new(), prepared: HashSet::new() };
        frontend::startup_message([("user", APP), ("database", database)], &mut client.output)?;
        let mut scram = ScramSha256::new(address.password.as_bytes(), ChannelBinding::unsupported());
        client.challenge(10).await?;
        frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut client.output)?;
        scram.update(&client.challenge(11).await?)?;
        frontend::sasl_response(scram.message(), &mut client.output)?;
        scram.finish(&client.challenge(12).await?)?;
        client.until(b'Z').await?;
        Ok(client)
    }

    pub async fn query(&mut self, sql: &str) -> Result<()> {
        frontend::query(sql, &mut self.output)?;
        self.until(b'Z').await.map(drop)
    }

    /// Runs a named statement with one parameter, preparing it if this client has not yet.
    pub async fn execute(&mut self, name: &str, sql: &str, parameter: &str) -> Result<()> {
        if self.prepared.insert(name.into()) {
            frontend::parse(name, sql, [], &mut self.output)?;
        }
        let as_text = |value: &str, buffer: &mut BytesMut| {
            buffer.extend_from_slice(value.as_bytes());
            Ok(IsNull::No)
        };
        frontend::bind("", name, [], [parameter], as_text, [], &mut self.output).map_err(|_| anyhow!("bad Bind"))?;
        frontend::execute("", 0, &mut self.output)?;
        frontend::sync(&mut self.output);
        self.until(b'Z').await.map(drop)
    }

    pub async fn copy_in(&mut self, sql: &str, chunk: &[u8], chunks: usize) -> Result<()> {
        frontend::query(sql, &mut self.output)?;
        self.until(b'G').await?;
        for _ in 0..chunks {
            frontend::CopyData::new(chunk)?.write(&mut self.output);
            self.send().await?;
        }
        frontend::copy_done(&mut self.output);
        self.until(b'Z').await.map(drop)
    }

    pub async fn notification(&mut self) -> Result<()> {
        self.until(b'A').await.map(drop)
    }

    pub async fn close(mut self) -> Result<()> {
        frontend::terminate(&mut self.output);
        self.send().await
    }

    async fn send(&mut self) -> Result<()> {
        self.stream.write_all_buf(&mut self.output).await?;
        Ok(self.stream.flush().await?)
    }

    async fn challenge(&mut self, step: u32) -> Result<BytesMut> {
        let mut body = self.until(b'R').await?;
        ensure!(body.try_get_u32()? == step, "the login was not SCRAM");
        Ok(body)
    }

    /// Sends what is pending, and returns the body of the next message with this tag. After an ErrorResponse it reads
    /// on to ReadyForQuery, so that the connection can be used again.
    async fn until(&mut self, wanted: u8) -> Result<BytesMut> {
        self.send().await?;
        let mut refusal = None;
        loop {
            match (self.message().await, &refusal) {
                (Ok((b'Z', _)), Some(text)) => bail!(Refused(String::clone(text))),
                (Err(_), Some(text)) => bail!("{text}"),
                (Err(error), None) => return Err(error),
                (Ok((tag, body)), None) if tag == wanted => return Ok(body),
                (Ok((b'E', body)), _) => {
                    let text = body[..].split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"M"));
                    refusal = Some(String::from_utf8_lossy(text.context("an error with no message")?).into_owned());
                }
                _ => {}
            }
        }
    }

    async fn message(&mut self) -> Result<(u8, BytesMut)> {
        self.fill(5).await?;
        let (tag, length) = (self.input.get_u8(), self.input.get_u32().saturating_sub(4) as usize);
        self.fill(length).await?;
        Ok((tag, self.input.split_to(length)))
    }

    async fn fill(&mut self, length: usize) -> Result<()> {
        while self.input.len() < length {
            // Little for a reply's start, since there may be 10,000 clients; more once a message has been cut short.
            self.input.reserve(if self.input.is_empty() { 1024 } else { 64 * 1024 });
            ensure!(self.stream.read_buf(&mut self.input).await? > 0, "the connection was closed");
        }
        Ok(())
    }
}

/// An error that left the connection usable.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);
