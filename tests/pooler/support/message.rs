//! A client's messages, built without the pooler's own code.

pub type Message = Vec<u8>;

pub fn message(tag: u8, parts: &[&[u8]]) -> Message {
    [vec![tag], packet(parts)].concat()
}

/// A message without a tag, as at the start of a connection.
pub fn packet(parts: &[&[u8]]) -> Message {
    let body = parts.concat();
    [&(body.len() as u32 + 4).to_be_bytes()[..], &body].concat()
}

pub fn tls_request() -> Message {
    packet(&[&80_877_103_u32.to_be_bytes()])
}

pub fn query(sql: impl AsRef<[u8]>) -> Message {
    message(b'Q', &[sql.as_ref(), b"\0"])
}

pub fn parse(name: &str, sql: impl AsRef<[u8]>) -> Message {
    parse_typed(name, sql, &[])
}

pub fn parse_typed(name: &str, sql: impl AsRef<[u8]>, types: &[u32]) -> Message {
    let oids: Vec<u8> = types.iter().flat_map(|oid| oid.to_be_bytes()).collect();
    message(b'P', &[name.as_bytes(), b"\0", sql.as_ref(), b"\0", &(types.len() as u16).to_be_bytes(), &oids])
}

fn values(values: &[&str]) -> Vec<u8> {
    let values_bytes = values.iter().map(|value| [&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat());
    [(values.len() as u16).to_be_bytes().to_vec()].into_iter().chain(values_bytes).collect::<Vec<_>>().concat()
}

/// Parameters and results are text.
pub fn bind(portal: &str, statement: &str, parameters: &[&str]) -> Message {
    message(b'B', &[portal.as_bytes(), b"\0", statement.as_bytes(), b"\0\0\0", &values(parameters), b"\0\0"])
}

/// `kind` is `b'S'` for a statement or `b'P'` for a portal.
pub fn describe(kind: u8, name: &str) -> Message {
    message(b'D', &[&[kind], name.as_bytes(), b"\0"])
}

pub fn close(kind: u8, name: &str) -> Message {
    message(b'C', &[&[kind], name.as_bytes(), b"\0"])
}

pub fn execute(portal: &str, max_rows: u32) -> Message {
    message(b'E', &[portal.as_bytes(), b"\0", &max_rows.to_be_bytes()])
}

/// Bind and Execute, with the unnamed portal.
pub fn run(statement: &str, parameters: &[&str]) -> Message {
    [bind("", statement, parameters), execute("", 0)].concat()
}

/// Parse, Bind and Execute, all unnamed.
pub fn extended(sql: &str, parameters: &[&str]) -> Message {
    [parse("", sql), run("", parameters)].concat()
}

pub fn function_call(oid: u32, arguments: &[&str]) -> Message {
    message(b'F', &[&oid.to_be_bytes(), b"\0\0", &values(arguments), b"\0\0"])
}

pub fn copy_data(data: &str) -> Message {
    message(b'd', &[data.as_bytes()])
}

pub fn copy_done() -> Message {
    message(b'c', &[])
}

pub fn copy_fail() -> Message {
    message(b'f', &[b"the client gave up\0"])
}

pub fn flush() -> Message {
    message(b'H', &[])
}

pub fn sync() -> Message {
    message(b'S', &[])
}

pub fn terminate() -> Message {
    message(b'X', &[])
}
