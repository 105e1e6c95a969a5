//! What a section of the settings can do, and the macro that declares one.
//!
//! Each section has a twin, its patch, in which every key is optional, so that a database can override single keys.

use std::path::Path;

use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use super::value::{Given, List, Value};

/// Dotted keys and their values.
pub type Rows = Vec<(String, String)>;

pub trait Setting: Sized {
    type Patch: Clone;

    fn apply(&mut self, patch: Self::Patch);

    /// Makes its relative paths start from this folder.
    fn anchor_paths(&mut self, _folder: &Path) {}

    fn list(&self, key: &str, rows: &mut Rows);

    fn patched(mut self, patch: &Option<Self::Patch>) -> Self {
        patch.iter().cloned().for_each(|patch| self.apply(patch));
        self
    }

    fn anchored(mut self, folder: &Path) -> Self {
        self.anchor_paths(folder);
        self
    }

    fn rows(&self, key: &str) -> Rows {
        let mut rows = Rows::new();
        self.list(key, &mut rows);
        rows
    }
}

impl<T: Value> Setting for T {
    type Patch = Given<T>;

    fn apply(&mut self, patch: Given<T>) {
        *self = patch.0;
    }

    fn anchor_paths(&mut self, folder: &Path) {
        self.anchor(folder);
    }

    fn list(&self, key: &str, rows: &mut Rows) {
        rows.push((key.into(), self.show()));
    }
}

impl<T: Value> Setting for Vec<T> {
    type Patch = List<T>;

    fn apply(&mut self, patch: List<T>) {
        *self = patch.0;
    }

    fn list(&self, key: &str, rows: &mut Rows) {
        rows.push((key.into(), self.iter().map(T::show).collect::<Vec<_>>().join(",")));
    }
}

/// A part of a file, and its line for errors that are found later.
#[derive(Clone, Debug)]
pub struct Located<T> {
    pub value: T,
    pub line: Option<u64>,
}

impl<T> From<T> for Located<T> {
    fn from(value: T) -> Self {
        Self { value, line: None }
    }
}

/// To move a part is not to change it.
impl<T: PartialEq> PartialEq for Located<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Located<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Spanned::deserialize(deserializer).map(|part| Self { line: Some(part.referenced.line()), value: part.value })
    }
}

pub fn dotted(section: &str, key: &str) -> String {
    if section.is_empty() { key.into() } else { format!("{section}.{key}") }
}

/// Declares maps of a file. Their doc comments are the reference and the JSON Schema.
macro_rules! entries {
    ($($entry:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[serde(deny_unknown_fields)]
        $entry
    )*};
}

/// Declares sections and their patches. Other code makes the fields after `+` out of the keys after `from`.
macro_rules! sections {
    ($(
        $name:ident, $patch:ident { $($(#[$about:meta])* $key:ident: $kind:ty $(= $default:literal)?,)* }
        $(+ { $($made:tt)* } from { $($read:tt)* })?
    )*) => {$(
        sections!(@section $name { $($key: $kind $(= $default)?,)* } $($($made)*)?);

        entries! {
            #[derive(Default)]
            pub struct $patch {
                $($(#[$about])* pub(super) $key: Option<<$kind as Setting>::Patch>,)*
                $($($read)*)?
            }
        }

        impl Setting for $name {
            type Patch = Located<$patch>;

            fn apply(&mut self, patch: Self::Patch) {
                $(patch.value.$key.into_iter().for_each(|patch| self.$key.apply(patch));)*
            }

            fn anchor_paths(&mut self, folder: &std::path::Path) {
                $(self.$key.anchor_paths(folder);)*
            }

            fn list(&self, key: &str, rows: &mut Rows) {
                $(self.$key.list(&dotted(key, stringify!($key)), rows);)*
            }
        }
    )*};
    (
        @section $name:ident { $($key:ident: $kind:ty $(= $default:literal)?,)* }
        $($(#[$about:meta])* $visibility:vis $made:ident: $made_kind:ty,)*
    ) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name { $(pub $key: $kind,)* $($(#[$about])* $visibility $made: $made_kind,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: sections!(@default $($default)?),)* $($made: Default::default(),)* }
            }
        }
    };
    (@default) => { Default::default() };
    (@default $text:literal) => { super::value::Value::parse($text).expect("defaults are valid") };
}

pub(super) use {entries, sections};
