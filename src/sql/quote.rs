//! Puts users' bytes into our own SQL so that they stay data.

use std::fmt::Write;

/// A string literal in plain ASCII, which reads the same in every client encoding and string syntax.
/// Its bytes are taken to be in the server's encoding.
pub fn literal(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len() + 3);
    text.push_str("E'");
    for &byte in bytes {
        match byte {
            b'\'' => text.push_str("''"),
            b' '..=b'~' if byte != b'\\' => text.push(byte.into()),
            _ => _ = write!(text, "\\x{byte:02x}"),
        }
    }
    text + "'"
}

pub fn name(bytes: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = bytes.split(|&byte| byte == b'"').collect();
    [b"\"", &parts.join(&b"\"\""[..])[..], b"\""].concat()
}

/// An expression for a text value as base64 of its bytes in the server's encoding: ASCII for any client.
pub fn encoded(expression: &str) -> String {
    format!("pg_catalog.encode(pg_catalog.convert_to({expression}, pg_catalog.getdatabaseencoding()), 'base64')")
}

/// The bytes of an [`encoded`] value.
pub fn decode(encoded: &str) -> Option<Vec<u8>> {
    base64::Engine::decode(&base64::prelude::BASE64_STANDARD, encoded.replace('\n', "")).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn quotes_and_backslashes_cannot_end_a_literal_or_a_name() {
        assert_eq!(super::literal("a'\\é".as_bytes()), r"E'a''\x5c\xc3\xa9'");
        assert_eq!(super::name(b"a\"b"), b"\"a\"\"b\"");
    }
}
