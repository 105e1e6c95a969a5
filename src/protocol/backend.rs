//! Messages that a server sends.

use bytes::BufMut;

use super::frame::{self, Fields, Malformed, put_text};

pub const AUTHENTICATION: u8 = b'R';
pub const KEY_DATA: u8 = b'K';
pub const NEGOTIATE_VERSION: u8 = b'v';
pub const PARAMETER_STATUS: u8 = b'S';
pub const READY: u8 = b'Z';
pub const ERROR: u8 = b'E';
pub const NOTICE: u8 = b'N';
pub const NOTIFICATION: u8 = b'A';
pub const PARSE_COMPLETE: u8 = b'1';
pub const BIND_COMPLETE: u8 = b'2';
pub const CLOSE_COMPLETE: u8 = b'3';
pub const PARAMETER_DESCRIPTION: u8 = b't';
pub const ROW_DESCRIPTION: u8 = b'T';
pub const NO_DATA: u8 = b'n';
pub const DATA_ROW: u8 = b'D';
pub const COMMAND_COMPLETE: u8 = b'C';
pub const EMPTY_QUERY: u8 = b'I';
pub const PORTAL_SUSPENDED: u8 = b's';
pub const COPY_IN: u8 = b'G';
pub const COPY_DATA: u8 = b'd';
pub const FUNCTION_RESULT: u8 = b'V';

pub mod auth {
    pub const OK: i32 = 0;
    pub const CLEARTEXT: i32 = 3;
    pub const MD5: i32 = 5;
    pub const SASL: i32 = 10;
    pub const SASL_CONTINUE: i32 = 11;
    pub const SASL_FINAL: i32 = 12;
}

/// The transaction status in a ReadyForQuery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Idle = b'I',
    InTransaction = b'T',
    Failed = b'E',
}

impl Status {
    pub fn read(body: &[u8]) -> Result<Self, Malformed> {
        match body {
            b"I" => Ok(Self::Idle),
            b"T" => Ok(Self::InTransaction),
            b"E" => Ok(Self::Failed),
            _ => Err(Malformed),
        }
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&[READY, 0, 0, 0, 5, self as u8]);
    }
}

pub fn write_authentication(out: &mut Vec<u8>, kind: i32, data: &[u8]) {
    frame::write(out, AUTHENTICATION, |out| {
        out.put_i32(kind);
        out.put_slice(data);
    });
}

pub fn write_command_complete(out: &mut Vec<u8>, tag: &str) {
    frame::write(out, COMMAND_COMPLETE, |out| put_text(out, tag.as_bytes()));
}

/// A result column of a built-in type.
#[derive(Clone, Copy, Debug)]
pub struct Column {
    pub name: &'static str,
    pub type_oid: u32,
    pub type_size: i16,
}

pub fn write_row_description(out: &mut Vec<u8>, columns: &[Column], binary: bool) {
    frame::write(out, ROW_DESCRIPTION, |out| {
        out.put_u16(columns.len() as u16);
        for column in columns {
            put_text(out, column.name.as_bytes());
            out.put_slice(&[0; 6]);
            out.put_u32(column.type_oid);
            out.put_i16(column.type_size);
            out.put_i32(-1);
            out.put_u16(binary.into());
        }
    });
}

pub fn write_data_row(out: &mut Vec<u8>, values: &[&[u8]]) {
    frame::write(out, DATA_ROW, |out| {
        out.put_u16(values.len() as u16);
        for value in values {
            out.put_u32(value.len() as u32);
            out.put_slice(value);
        }
    });
}

/// A row's values as text, with NULL as the empty string.
pub fn read_data_row(body: &[u8]) -> Result<Vec<String>, Malformed> {
    let mut fields = Fields(body);
    (0..fields.count()?).map(|_| Ok(String::from_utf8_lossy(fields.value()?.unwrap_or_default()).into())).collect()
}

pub fn notification_channel(body: &[u8]) -> Result<&[u8], Malformed> {
    let mut fields = Fields(body);
    fields.int()?;
    fields.text()
}
