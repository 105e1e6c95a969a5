//! Messages that a client sends.

use bytes::BufMut;

use super::frame::{self, Fields, Malformed, put_text};

pub const QUERY: u8 = b'Q';
pub const PARSE: u8 = b'P';
pub const BIND: u8 = b'B';
pub const DESCRIBE: u8 = b'D';
pub const EXECUTE: u8 = b'E';
pub const CLOSE: u8 = b'C';
pub const SYNC: u8 = b'S';
pub const FLUSH: u8 = b'H';
pub const FUNCTION_CALL: u8 = b'F';
pub const COPY_DATA: u8 = b'd';
pub const COPY_DONE: u8 = b'c';
pub const COPY_FAIL: u8 = b'f';
pub const PASSWORD: u8 = b'p';
pub const TERMINATE: u8 = b'X';

/// What Describe and Close refer to.
pub const STATEMENT: u8 = b'S';
pub const PORTAL: u8 = b'P';

/// The parameter types of a Parse that declares none.
pub const NO_TYPES: &[u8] = &[0, 0];
/// The arguments of a Bind that has none.
pub const NO_ARGUMENTS: &[u8] = &[0; 6];

/// PostgreSQL compares only this much of a name.
pub const MAX_NAME_LEN: usize = 63;

fn name<'a>(fields: &mut Fields<'a>) -> Result<&'a [u8], Malformed> {
    fields.text().map(|name| &name[..name.len().min(MAX_NAME_LEN)])
}

pub fn query_text(body: &[u8]) -> Result<&[u8], Malformed> {
    let mut fields = Fields(body);
    let text = fields.text()?;
    fields.end().map(|()| text)
}

pub fn write_query(out: &mut Vec<u8>, text: &[u8]) {
    frame::write(out, QUERY, |out| put_text(out, text));
}

#[derive(Clone, Copy, Debug)]
pub struct Parse<'a> {
    pub name: &'a [u8],
    pub text: &'a [u8],
    /// A count and that many type OIDs.
    pub types: &'a [u8],
}

impl<'a> Parse<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        let parse = Self { name: name(&mut fields)?, text: fields.text()?, types: fields.0 };
        if fields.count()? * 4 == fields.0.len() { Ok(parse) } else { Err(Malformed) }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        frame::write(out, PARSE, |out| {
            put_text(out, self.name);
            put_text(out, self.text);
            out.put_slice(self.types);
        });
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Bind<'a> {
    pub portal: &'a [u8],
    pub statement: &'a [u8],
    /// Parameter formats, parameters and result formats, or the start of them.
    pub arguments: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub struct Parameter<'a> {
    pub binary: bool,
    pub value: &'a [u8],
}

impl<'a> Bind<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        Ok(Self { portal: name(&mut fields)?, statement: name(&mut fields)?, arguments: fields.0 })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_start(out, 0);
    }

    /// Writes a Bind whose last `unread` bytes will be streamed after it.
    pub fn write_start(&self, out: &mut Vec<u8>, unread: usize) {
        out.push(BIND);
        out.put_u32((6 + self.portal.len() + self.statement.len() + self.arguments.len() + unread) as u32);
        put_text(out, self.portal);
        put_text(out, self.statement);
        out.put_slice(self.arguments);
    }

    /// Parameter `$number`, unless it is NULL or missing.
    pub fn parameter(&self, number: usize) -> Option<Parameter<'a>> {
        let mut fields = Fields(self.arguments);
        let formats = read_formats(&mut fields).ok()?;
        let index = number.checked_sub(1).filter(|&index| fields.count().is_ok_and(|count| index < count))?;
        for _ in 0..index {
            fields.value().ok()?;
        }
        Some(Parameter { binary: is_binary(formats, index), value: fields.value().ok()?? })
    }

    /// How many parameters there are, and whether the first result column is asked for in binary.
    pub fn layout(&self) -> Result<(usize, bool), Malformed> {
        self.layout_at(0)
    }

    /// The same for any result column.
    pub fn layout_at(&self, column: usize) -> Result<(usize, bool), Malformed> {
        let mut fields = Fields(self.arguments);
        read_formats(&mut fields)?;
        let count = fields.count()?;
        for _ in 0..count {
            fields.value()?;
        }
        Ok((count, is_binary(read_formats(&mut fields)?, column)))
    }
}

fn read_formats<'a>(fields: &mut Fields<'a>) -> Result<&'a [u8], Malformed> {
    let count = fields.count()?;
    fields.take(count * 2)
}

/// A single format applies to every value.
fn is_binary(formats: &[u8], index: usize) -> bool {
    formats.get(if formats.len() == 2 { 1 } else { index * 2 + 1 }) == Some(&1)
}

/// The body of a Describe or a Close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target<'a> {
    pub kind: u8,
    pub name: &'a [u8],
}

impl<'a> Target<'a> {
    pub fn statement(name: &'a [u8]) -> Self {
        Self { kind: STATEMENT, name }
    }

    pub fn portal(name: &'a [u8]) -> Self {
        Self { kind: PORTAL, name }
    }

    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        let target = Self { kind: fields.byte()?, name: name(&mut fields)? };
        fields.end().map(|()| target)
    }

    pub fn write(&self, out: &mut Vec<u8>, tag: u8) {
        frame::write(out, tag, |out| {
            out.push(self.kind);
            put_text(out, self.name);
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Execute<'a> {
    pub portal: &'a [u8],
    /// Zero means all of them.
    pub max_rows: i32,
}

impl<'a> Execute<'a> {
    pub fn read(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut fields = Fields(body);
        let execute = Self { portal: name(&mut fields)?, max_rows: fields.int()? };
        fields.end().map(|()| execute)
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        frame::write(out, EXECUTE, |out| {
            put_text(out, self.portal);
            out.put_i32(self.max_rows);
        });
    }
}
