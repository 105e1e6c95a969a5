//! Bytes from the network.

use super::parts;
use crate::client::Incoming;
use crate::protocol::frame::{HEADER_LEN, Messages};
use crate::protocol::frontend::{self, Bind, Execute, Parse, Target};
use crate::protocol::proxy::Header;
use crate::protocol::scram::{Binding, ClientExchange, Keys, MECHANISM, Salt, ServerExchange, Verifier};
use crate::protocol::startup::{CancelKey, Packet};
use crate::protocol::{Description, PgError, Reported, Request, backend};
use crate::session::Settings;
use crate::sql::Dialect;

/// What we write must be whole messages, whatever went into them.
fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    let mut messages = Messages(&out);
    messages.by_ref().for_each(drop);
    assert!(messages.0.is_empty());
    out
}

/// Its fields must end with one empty one, or a driver would misread it.
pub(super) fn check_own_error(error: &PgError) {
    let out = written(|out| error.write(out));
    let fields = out[HEADER_LEN..].strip_suffix(b"\0\0").expect("an error is terminated");
    assert!(fields.split(|&byte| byte == 0).all(|field| field.first().is_some_and(|kind| b"SVCMHDR".contains(kind))));
}

pub fn startup(input: &[u8]) {
    match Packet::read(input) {
        Ok(Packet::Startup(startup)) => {
            assert!(!startup.user.is_empty() && !startup.database.is_empty());
            written(|out| startup.write_negotiation(out));
            let settings: Settings = startup.settings.into_iter().collect();
            _ = (settings.statement_timeout(), settings.idle_session_timeout(), settings.anonymous());
            assert!(settings.replay(None).iter().all(|statement| !statement.contains('\0')));
        }
        Ok(_) => {}
        Err(error) => check_own_error(&error),
    }
}

pub fn from_client(input: &[u8]) {
    if let Ok(Some(incoming)) = Incoming::peek(input) {
        assert_eq!(HEADER_LEN + incoming.body().len() + incoming.unread(), incoming.size);
    }
    if let Some((_, size)) = Request::recognise(input) {
        assert_eq!(Messages(&input[..size]).map(|message| message.0.len()).sum::<usize>(), size);
    }
    // We write these again from their fields, so one that we accept must come out as it went in.
    for message in Messages(input) {
        let body = message.body();
        let again = match message.tag() {
            frontend::QUERY => frontend::query_text(body).map(|text| written(|out| frontend::write_query(out, text))),
            frontend::PARSE => Parse::read(body).map(|parse| written(|out| parse.write(out))),
            frontend::EXECUTE => Execute::read(body).map(|execute| written(|out| execute.write(out))),
            tag @ (frontend::DESCRIBE | frontend::CLOSE) => {
                Target::read(body).map(|target| written(|out| target.write(out, tag)))
            }
            frontend::BIND => Bind::read(body).map(|bind| {
                (0..4).for_each(|number| _ = bind.parameter(number));
                _ = bind.layout();
                written(|out| bind.write(out))
            }),
            _ => continue,
        };
        // As in PostgreSQL, a long name is cut.
        let has_long_name = body.split(|&byte| byte == 0).any(|name| name.len() > frontend::MAX_NAME_LEN);
        again.into_iter().filter(|_| !has_long_name).for_each(|again| assert_eq!(again, message.0));
    }
}

pub fn from_server(input: &[u8]) {
    let description = Description::new(input);
    assert!(description.matches(&description));
    _ = (description.matches(&Description::new(parts::<2>(input)[1])), description.has_no_rows());
    let mut reported = Reported::default();
    for body in Messages(input).map(|message| message.body()) {
        _ = (backend::read_data_row(body), backend::notification_channel(body), backend::Status::read(body));
        _ = CancelKey::read(body);
        let error = PgError::from_body(body).renaming(b"a", b"longer").with_hint("hint").into_fatal();
        assert!(error.is_fatal());
        written(|out| error.write(out));
        let told = reported.clone();
        reported.update(body);
        written(|out| reported.write_changes(&told, out));
        Dialect::of(&reported);
    }
}

pub fn scram(input: &[u8]) {
    let [first, last] = parts(input);
    _ = str::from_utf8(first).map(Verifier::parse);
    let keys = Keys::derive("secret", Salt { bytes: b"salt".into(), iterations: 1 });
    for binding in [Binding::Unused, Binding::To(b"certificate")] {
        let channel = if let Binding::To(hash) = binding { Some(hash) } else { None };
        for mechanism in [MECHANISM, binding.mechanism()] {
            let server = ServerExchange::start(keys.verifier.clone(), channel, (mechanism.as_bytes(), first), [0; 18]);
            assert!(!matches!(server.and_then(|server| server.finish(last)), Ok(Some(_))), "in without the password");
        }
        _ = (ClientExchange::salt(first), ClientExchange::start(binding, [0; 18]).prove(first, &keys));
    }
}

pub fn proxy(input: &[u8]) {
    if let Ok(whole @ Header::Whole { len, .. }) = Header::read(input) {
        assert_eq!(Header::read(&input[..len]), Ok(whole));
        assert_eq!(Header::read(&input[..len - 1]), Ok(Header::Incomplete));
    }
}
