//! A `postgres://` URL. Errors never quote it, since it holds a password.

use std::num::NonZeroU16;

use percent_encoding::percent_decode_str;

use super::value::{Password, Value};

#[derive(Clone, Debug, Default)]
pub struct Url {
    pub host: Option<String>,
    pub port: Option<NonZeroU16>,
    pub dbname: Option<String>,
    pub user: Option<String>,
    pub password: Option<Password>,
}

fn decoded(part: &str) -> Result<Option<String>, String> {
    let text = percent_decode_str(part).decode_utf8().map_err(|_| "the URL has an escape that is not UTF-8")?;
    String::parse(&text).map(|text| Some(text).filter(|text| !text.is_empty()))
}

impl Value for Url {
    fn parse(text: &str) -> Result<Self, String> {
        // libpq lets the host be empty after a user, to be given as `?host=`.
        let url = url::Url::parse(&text.trim().replacen("@/", "@localhost/", 1))
            .map_err(|cause| format!("the URL is not valid: {cause} (write / ? # in a password as %2F %3F %23)"))?;
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err("the URL must start with postgres://".into());
        }
        let mut parsed = Self {
            host: decoded(url.host_str().unwrap_or_default().trim_matches(['[', ']']))?,
            port: url.port().and_then(NonZeroU16::new),
            dbname: decoded(url.path().trim_start_matches('/'))?,
            user: decoded(url.username())?,
            password: decoded(url.password().unwrap_or_default())?.map(Password::Plain),
        };
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            match (key, decoded(value)?) {
                ("host", host) => parsed.host = host,
                ("port", port) => parsed.port = port.as_deref().map(Value::parse).transpose()?,
                ("dbname", dbname) => parsed.dbname = dbname,
                ("user", user) => parsed.user = user,
                ("password", password) => parsed.password = password.map(Password::Plain),
                ("sslmode", Some(mode)) if ["disable", "allow", "prefer"].contains(&&*mode) => {}
                ("sslmode", _) => return Err("the URL's sslmode asks for TLS, which pgsluice does not speak".into()),
                _ => return Err(format!("the URL parameter `{key}` is not supported")),
            }
        }
        if parsed.user.is_none() && parsed.password.is_some() {
            return Err("the URL has a password but no user".into());
        }
        Ok(parsed)
    }
}
