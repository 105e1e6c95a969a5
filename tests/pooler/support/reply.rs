//! A server's messages.

use std::fmt;

#[derive(Clone, PartialEq, Eq)]
pub struct Reply {
    pub tag: u8,
    pub body: Vec<u8>,
}

impl Reply {
    /// The zero-terminated strings that start `skip` bytes into the body.
    pub fn strings(&self, skip: usize) -> Vec<String> {
        self.body[skip..].split(|byte| *byte == 0).map(|text| String::from_utf8_lossy(text).into()).collect()
    }

    /// Of an error or a notice: `'C'` is the SQLSTATE, `'M'` the message, `'S'` the severity, `'H'` the hint.
    pub fn field(&self, kind: char) -> String {
        self.strings(0).iter().find_map(|field| field.strip_prefix(kind)).unwrap_or_default().into()
    }

    /// Of a DataRow. A null reads `NULL`.
    pub fn values(&self) -> Vec<String> {
        let (mut rest, mut values) = (&self.body[2..], Vec::new());
        while let Some((len, tail)) = rest.split_first_chunk() {
            let len = usize::try_from(i32::from_be_bytes(*len));
            values.push(len.map_or("NULL".into(), |len| String::from_utf8_lossy(&tail[..len]).into()));
            rest = &tail[len.unwrap_or(0)..];
        }
        values
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = match self.tag {
            b'E' | b'N' => format!("{} {}", self.field('C'), self.field('M')),
            b'D' => self.values().join("|"),
            _ => self.body.strip_suffix(b"\0").unwrap_or(&self.body).escape_ascii().to_string(),
        };
        write!(f, "{}({text:.200})", char::from(self.tag))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Replies(pub Vec<Reply>);

impl Replies {
    /// Such as `12DCZ`.
    pub fn tags(&self) -> String {
        self.0.iter().map(|reply| char::from(reply.tag)).collect()
    }

    pub fn tagged(&self, tag: u8) -> impl Iterator<Item = &Reply> {
        self.0.iter().filter(move |reply| reply.tag == tag)
    }

    /// Each row, with `|` between its values.
    pub fn rows(&self) -> Vec<String> {
        self.tagged(b'D').map(|row| row.values().join("|")).collect()
    }

    #[track_caller]
    pub fn error(&self) -> &Reply {
        let Some(error) = self.tagged(b'E').next() else { panic!("expected an error: {self:?}") };
        error
    }

    #[track_caller]
    pub fn sqlstate(&self) -> String {
        self.error().field('C')
    }

    /// `I`, `T` or `E`, from the last ReadyForQuery.
    pub fn status(&self) -> char {
        self.tagged(b'Z').last().unwrap().body[0].into()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.tagged(b'E').next().is_none(), "expected success: {self:?}");
        self
    }

    /// The only row.
    #[track_caller]
    pub fn value(self) -> String {
        let mut rows = self.ok().rows();
        assert_eq!(rows.len(), 1, "expected one row: {rows:?}");
        rows.remove(0)
    }
}
