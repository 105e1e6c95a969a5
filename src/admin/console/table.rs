//! Results of the console, and their form on the wire as text or in binary.

use std::time::{Duration, Instant, SystemTime};

use bytes::BufMut;

use crate::protocol::backend;
use crate::protocol::frame::{self, put_text};

/// Names separated by spaces. Each is text, unless it ends in `:int`, `:bigint`, `:bytea` or `:numeric`.
#[derive(Clone, Copy)]
pub struct Columns(pub &'static str);

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Int,
    BigInt,
    Numeric,
    Bytes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Cell {
    #[default]
    Null,
    Text(String),
    Number(u64),
}

/// Columns past its end are NULL.
pub type Row = Vec<Cell>;

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($crate::admin::console::table::Cell::from($cell)),*] };
}
pub(super) use row;

macro_rules! cells {
    ($($from:ty: |$value:ident| $cell:expr,)*) => {$(
        impl From<$from> for Cell {
            fn from($value: $from) -> Self {
                $cell
            }
        }
    )*};
}

cells! {
    String: |text| Self::Text(text),
    &str: |text| Self::Text(text.into()),
    &String: |text| Self::Text(text.clone()),
    u64: |number| Self::Number(number),
    usize: |number| Self::Number(number as u64),
    u32: |number| Self::Number(number.into()),
    u16: |number| Self::Number(number.into()),
    i32: |number| number.try_into().map_or(Self::Null, Self::Number),
    bool: |flag| Self::Number(flag.into()),
    Duration: |time| Self::Number(time.as_micros() as u64),
    Instant: |at| {
        let text = humantime::format_rfc3339_seconds(SystemTime::now() - at.elapsed()).to_string();
        Self::Text(text.replace('T', " ").replace('Z', " UTC"))
    },
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

pub fn yes_or_no(flag: bool) -> &'static str {
    if flag { "yes" } else { "no" }
}

impl Columns {
    fn iter(self) -> impl Iterator<Item = (&'static str, Kind)> {
        self.0.split_whitespace().map(|column| match column.split_once(':') {
            Some((name, "int")) => (name, Kind::Int),
            Some((name, "bigint")) => (name, Kind::BigInt),
            Some((name, "bytea")) => (name, Kind::Bytes),
            Some((name, _)) => (name, Kind::Numeric),
            None => (column, Kind::Text),
        })
    }

    pub fn len(self) -> usize {
        self.iter().count()
    }

    /// `binary` says which columns are asked for in binary; those past its end are text.
    pub fn describe(self, out: &mut Vec<u8>, binary: &[bool]) {
        frame::write(out, backend::ROW_DESCRIPTION, |out| {
            out.put_u16(self.len() as u16);
            for (index, (name, kind)) in self.iter().enumerate() {
                let (type_oid, type_size) = match kind {
                    Kind::Text => (25, -1),
                    Kind::Int => (23, 4),
                    Kind::BigInt => (20, 8),
                    Kind::Numeric => (1700, -1),
                    Kind::Bytes => (17, -1),
                };
                put_text(out, name.as_bytes());
                out.put_slice(&[0; 6]);
                out.put_u32(type_oid);
                out.put_i16(type_size);
                out.put_i32(-1);
                out.put_u16((binary.get(index) == Some(&true)).into());
            }
        });
    }

    pub fn write_row(self, out: &mut Vec<u8>, row: &[Cell], binary: &[bool]) {
        debug_assert!(row.len() <= self.len(), "too many cells for {}", self.0);
        frame::write(out, backend::DATA_ROW, |out| {
            out.put_u16(self.len() as u16);
            for (index, (_, kind)) in self.iter().enumerate() {
                match row.get(index).and_then(|cell| cell.encode(kind, binary.get(index) == Some(&true))) {
                    Some(value) => {
                        out.put_u32(value.len() as u32);
                        out.put_slice(&value);
                    }
                    None => out.put_i32(-1),
                }
            }
        });
    }
}

impl Cell {
    fn encode(&self, kind: Kind, binary: bool) -> Option<Vec<u8>> {
        let number = match (self, kind) {
            (Self::Null, _) => return None,
            (Self::Text(text), _) => return Some(text.as_bytes().into()),
            (Self::Number(number), Kind::Int) => (*number).min(i32::MAX as u64),
            (Self::Number(number), Kind::BigInt) => (*number).min(i64::MAX as u64),
            (Self::Number(number), _) => *number,
        };
        Some(match kind {
            Kind::Int if binary => (number as u32).to_be_bytes().into(),
            Kind::BigInt if binary => number.to_be_bytes().into(),
            Kind::Numeric if binary => numeric(number),
            _ => number.to_string().into(),
        })
    }
}

/// The count of digits, the weight of the first, the sign and the scale; then the digits, in base 10,000.
fn numeric(number: u64) -> Vec<u8> {
    let count = number.checked_ilog(10_000).map_or(0, |weight| weight + 1);
    let digits = (0..count).rev().map(|place| (number / 10_000_u64.pow(place) % 10_000) as u16);
    [count as u16, count.saturating_sub(1) as u16, 0, 0].into_iter().chain(digits).flat_map(u16::to_be_bytes).collect()
}
