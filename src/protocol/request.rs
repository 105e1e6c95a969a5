//! Recognises the commonest thing that clients send: one whole request about one statement.
//!
//! Only such a request can be answered without leasing a backend.

use super::frame::{Message, Messages};
use super::frontend::{self, Bind, Execute, Parse, Target};

#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    Simple(&'a [u8]),
    Extended(Extended<'a>),
}

/// Parse, Describe, Bind, Describe, Execute and Sync, in that order, each optional but the last.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extended<'a> {
    pub name: &'a [u8],
    pub parse: Option<Parse<'a>>,
    pub describe_statement: bool,
    /// A Bind is always executed.
    pub bind: Option<Bind<'a>>,
    pub describe_portal: bool,
    pub max_rows: i32,
    /// False if the request ends with a Flush instead, which only one without a Bind may.
    pub synced: bool,
}

impl<'a> Request<'a> {
    /// The request at the start of `bytes`, and its size.
    pub fn recognise(bytes: &'a [u8]) -> Option<(Self, usize)> {
        let mut messages = Messages(bytes);
        let request = match take(&mut messages, frontend::QUERY) {
            Some(body) => Self::Simple(frontend::query_text(body).ok()?),
            None => Self::Extended(Extended::recognise(&mut messages)?),
        };
        Some((request, bytes.len() - messages.0.len()))
    }
}

impl<'a> Extended<'a> {
    fn recognise(messages: &mut Messages<'a>) -> Option<Self> {
        let parse = take(messages, frontend::PARSE).map(Parse::read).transpose().ok()?;
        let described = take(messages, frontend::DESCRIBE).map(Target::read).transpose().ok()?;
        let bind = take(messages, frontend::BIND).map(Bind::read).transpose().ok()?;
        let name = parse.map(|parse| parse.name).or(bind.map(|bind| bind.statement))?;
        if described.is_some_and(|target| target != Target::statement(name)) {
            return None;
        }
        let mut request = Self { name, parse, describe_statement: described.is_some(), bind, ..Self::default() };
        if let Some(bind) = bind {
            let described = take(messages, frontend::DESCRIBE).map(Target::read).transpose().ok()?;
            let execute = Execute::read(take(messages, frontend::EXECUTE)?).ok()?;
            let same_portal = described.is_none_or(|target| target == Target::portal(bind.portal));
            if bind.statement != name || execute.portal != bind.portal || !same_portal {
                return None;
            }
            request.describe_portal = described.is_some();
            request.max_rows = execute.max_rows;
        }
        let flushed = take(messages, frontend::FLUSH).is_some();
        request.synced = take(messages, frontend::SYNC).is_some();
        (request.synced || (flushed && bind.is_none())).then_some(request)
    }
}

#[inline]
fn take<'a>(messages: &mut Messages<'a>, tag: u8) -> Option<&'a [u8]> {
    (messages.0.first() == Some(&tag)).then(|| messages.next().map(Message::body))?
}
