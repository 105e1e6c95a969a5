//! Single values, as people write them: with units, in any letter case, and with `${NAME}` from the environment.

use std::fmt;
use std::marker::PhantomData;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer, Visitor};

use super::environment::expand;
use crate::admission::OnOverload;
use crate::protocol::scram::Verifier;
use crate::sql::Pattern;

pub trait Value: Sized + Clone {
    /// The word for having none.
    const ABSENT: &str = "off";

    fn parse(text: &str) -> Result<Self, String>;

    /// As it could be written in a file, unless it is a secret.
    fn show(&self) -> String;

    fn is_zero_time(&self) -> bool {
        false
    }

    /// Makes a relative path start from this folder.
    fn anchor(&mut self, _folder: &Path) {}
}

/// A value in a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Given<T>(pub T);

impl<'de, T: Value> Deserialize<'de> for Given<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_string(Scalars(PhantomData)).map(|mut one| Self(one.remove(0)))
    }
}

pub fn given<T: Clone>(value: &Option<Given<T>>) -> Option<T> {
    value.as_ref().map(|value| value.0.clone())
}

/// One value or a list of them.
#[derive(Clone, Debug, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<'de, T: Value> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Scalars(PhantomData)).map(Self)
    }
}

struct Scalars<T>(PhantomData<T>);

impl<'de, T: Value> Visitor<'de> for Scalars<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text, such as 127.0.0.1:6432")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        let text = expand(text, |name| std::env::var(name).ok()).map_err(E::custom)?;
        Ok(vec![T::parse(&text).map_err(E::custom)?])
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).map(|item| item.map(|Given(value)| value)).collect()
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') { Err("a value cannot contain a NUL".into()) } else { Ok(text.into()) }
    }

    fn show(&self) -> String {
        self.clone()
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { String::parse(text).map(Self::from) }
    }

    fn anchor(&mut self, folder: &Path) {
        *self = folder.join(&self);
    }

    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        let is_absent = ["unlimited", "off", "none"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        // As in PostgreSQL, a time limit of zero is no limit.
        if is_absent { Ok(None) } else { Ok(Some(T::parse(text)?).filter(|value| !value.is_zero_time())) }
    }

    fn anchor(&mut self, folder: &Path) {
        self.iter_mut().for_each(|value| value.anchor(folder));
    }

    fn show(&self) -> String {
        self.as_ref().map_or(T::ABSENT.into(), T::show)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Auto<T>(pub Option<T>);

impl<T: Value> Value for Auto<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            Ok(Self(None))
        } else {
            T::parse(text).map(Some).map(Self).map_err(|cause| cause + " (or write `auto`)")
        }
    }

    fn is_zero_time(&self) -> bool {
        self.0.as_ref().is_some_and(T::is_zero_time)
    }

    fn show(&self) -> String {
        self.0.as_ref().map_or("auto".into(), T::show)
    }
}

/// For a time whose zero would be taken by some for "at once" and by others for "never".
pub fn above_zero<'de, D: Deserializer<'de>, T: Value>(deserializer: D) -> Result<Option<Given<T>>, D::Error> {
    #[derive(Clone)]
    struct AboveZero<T>(T);

    impl<T: Value> Value for AboveZero<T> {
        fn parse(text: &str) -> Result<Self, String> {
            let value = Some(T::parse(text)?).filter(|value| !value.is_zero_time());
            value
                .map(Self)
                .ok_or("this time cannot be zero: give a short one such as 1ms, or a long one such as 1y".into())
        }

        fn show(&self) -> String {
            self.0.show()
        }
    }

    Ok(Option::deserialize(deserializer)?.map(|Given(AboveZero(value))| Given(value)))
}

macro_rules! whole_numbers {
    ($($kind:ty: $expected:literal),*) => {$(
        impl Value for $kind {
            fn parse(text: &str) -> Result<Self, String> {
                text.trim().replace('_', "").parse().map_err(|_| format!("`{text}` is not {}", $expected))
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )*};
}

whole_numbers!(
    usize: "a whole number",
    NonZeroUsize: "a whole number above zero",
    NonZeroU32: "a whole number above zero",
    NonZeroU16: "a port from 1 to 65535"
);

impl Value for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        let number = text.trim().replace('_', "").parse().ok().filter(|number| (0.0..=1e9).contains(number));
        number.ok_or(format!("`{text}` is not a number from 0 to 1000000000"))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// A rate per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerSecond(pub f64);

impl Value for PerSecond {
    const ABSENT: &str = "unlimited";

    fn parse(text: &str) -> Result<Self, String> {
        let rate = f64::parse(text).ok().filter(|&rate| rate >= 0.001).map(Self);
        rate.ok_or(format!("`{text}` is not a rate: give a number per second, at least 0.001, or `unlimited`"))
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let duration = crate::sql::parse_duration(&text.to_lowercase());
        duration.ok_or(format!("`{text}` is not a duration: give a number and a unit, such as 250ms, 15s or 1h"))
    }

    fn is_zero_time(&self) -> bool {
        self.is_zero()
    }

    fn show(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| text.trim().eq_ignore_ascii_case(name)).map(|choice| choice.1);
    let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
    found.ok_or(format!("`{text}` is not one of {}", names.join(", ")))
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        choice(text, &[("true", true), ("false", false), ("yes", true), ("no", false), ("on", true), ("off", false)])
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batching {
    Never,
    WhenItHelps,
    /// Whatever a read's pace or company, to exercise batching.
    Always,
}

impl Value for Batching {
    fn parse(text: &str) -> Result<Self, String> {
        match bool::parse(text) {
            Ok(is_on) => Ok(if is_on { Self::WhenItHelps } else { Self::Never }),
            Err(_) => choice(text, &[("true", Self::WhenItHelps), ("false", Self::Never), ("always", Self::Always)]),
        }
    }

    fn show(&self) -> String {
        match self {
            Self::Never => "false",
            Self::WhenItHelps => "true",
            Self::Always => "always",
        }
        .into()
    }
}

impl Value for OnOverload {
    fn parse(text: &str) -> Result<Self, String> {
        choice(text, &[("auto", Self::Auto), ("wait", Self::Wait), ("refuse", Self::Refuse)])
    }

    fn show(&self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Value for Pattern {
    fn parse(text: &str) -> Result<Self, String> {
        Self::new(text).ok_or("give some words of the statement to match".into())
    }

    fn show(&self) -> String {
        "(a pattern)".into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SqlState(pub String);

impl Value for SqlState {
    fn parse(text: &str) -> Result<Self, String> {
        let is_code = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_code
            .then(|| Self(text.to_uppercase()))
            .ok_or(format!("`{text}` is not a SQLSTATE of five letters and digits"))
    }

    fn show(&self) -> String {
        self.0.clone()
    }
}

/// In bytes. As in PostgreSQL, a kB is 1024 of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub usize);

impl Value for Size {
    fn parse(text: &str) -> Result<Self, String> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let units = [("b", 0), ("kb", 10), ("kib", 10), ("mb", 20), ("mib", 20), ("gb", 30), ("gib", 30)];
        let size = f64::parse(number).ok().zip(choice(unit, &units).ok());
        let size = size.map(|(number, shift)| Self((number * f64::from(1 << shift)) as usize));
        size.ok_or(format!("`{text}` is not a size: give a number and a unit, such as 512kB or 64MB"))
    }

    fn show(&self) -> String {
        let (unit, shift) = [("GB", 30), ("MB", 20), ("kB", 10)]
            .into_iter()
            .find(|unit| self.0.trailing_zeros() >= unit.1)
            .unwrap_or(("B", 0));
        format!("{}{unit}", self.0 >> shift)
    }
}

impl Value for tracing::Level {
    fn parse(text: &str) -> Result<Self, String> {
        choice(text, &[("error", Self::ERROR), ("warn", Self::WARN), ("info", Self::INFO), ("debug", Self::DEBUG)])
    }

    fn show(&self) -> String {
        self.as_str().to_lowercase()
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Password {
    Plain(String),
    Scram(Verifier),
    /// The 32 hex digits of md5(password + user), in lower case.
    Md5(String),
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Password(hidden)")
    }
}

impl Value for Password {
    fn parse(text: &str) -> Result<Self, String> {
        let is_md5 = text.len() == 35 && text.starts_with("md5") && text[3..].bytes().all(|b| b.is_ascii_hexdigit());
        if text.is_empty() {
            Err("the password is empty".into())
        } else if is_md5 {
            Ok(Self::Md5(text[3..].to_lowercase()))
        } else if text.starts_with("SCRAM-SHA-256$") {
            Verifier::parse(text).map(Self::Scram).ok_or("the SCRAM verifier is incomplete".into())
        } else {
            String::parse(text).map(Self::Plain)
        }
    }

    fn show(&self) -> String {
        "(hidden)".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_needs_its_unit_in_any_case() {
        assert_eq!(Duration::parse("10M"), Ok(Duration::from_secs(600)));
        assert!(Duration::parse("15").is_err());
    }
}
