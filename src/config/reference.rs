//! Makes the JSON Schema and the settings reference out of the doc comments of the settings, and tests that the files
//! are current. `UPDATE_REFERENCE=1 cargo test --lib reference` writes them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value as Json, json};

use super::places::{FileMode, Host, HostEntry, Listen, Roots};
use super::schema::{Config, File};
use super::setting::{Located, Setting, dotted};
use super::url::Url;
use super::value::{Auto, Batching, Given, List, Password, PerSecond, Size, SqlState, Value};
use crate::admission::OnOverload;
use crate::sql::Pattern;

const INTRODUCTION: &str = "# Settings

<!-- Generated from the doc comments in src/config: UPDATE_REFERENCE=1 cargo test --lib reference -->

Only `databases` is required. Durations and sizes carry units (`250ms`, `15s`, `1h`, `64MB`). `${NAME}` and
`${NAME:-default}` read the environment in any value, and `$${` is a literal `${`. Relative paths of files start from
the folder of the settings file. [config/pgsluice.yaml](../config/pgsluice.yaml) is an example, and editors can check a
file against [config/pgsluice.schema.json](../config/pgsluice.schema.json).

A `url` is read as libpq reads it, with several hosts, `sslmode`, `sslrootcert`, `sslcert`, `sslkey`, `sslnegotiation`,
`ssl_min_protocol_version`, `channel_binding`, `target_session_attrs`, `options`, `application_name` and
`client_encoding`. Parameters that tune a driver, such as `connect_timeout` or Prisma's `schema`, are ignored. Any other
is refused by name.
";

/// How a value is written.
pub struct Form {
    name: String,
    /// JSON Schemas, of which one must hold.
    choices: Vec<Json>,
}

impl Form {
    fn of(name: &str, schema: Json) -> Self {
        Self { name: name.into(), choices: vec![schema] }
    }

    pub fn words(words: &[&str]) -> Self {
        // YAML reads `1.2` as a number, and some of its readers take `off` for false.
        let typed = words.iter().filter_map(|word| word.replace("off", "false").parse::<Json>().ok());
        let all: Vec<_> = words.iter().map(|&word| word.into()).chain(typed).collect();
        Self::of(&words.iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", "), json!({"enum": all}))
    }

    fn or(self, word: &str) -> Self {
        let other = Self::words(&[word]);
        Self { name: format!("{}, {}", self.name, other.name), choices: [self.choices, other.choices].concat() }
    }
}

pub trait Described {
    fn form() -> Form;
}

macro_rules! forms {
    ($($($kind:ty),+ => $form:expr;)*) => {$($(
        impl Described for $kind {
            fn form() -> Form {
                $form
            }
        }
    )+)*};
}

fn text(name: &str) -> Form {
    Form::of(name, json!({"type": ["string", "number"]}))
}

fn number(kind: &str, minimum: f64) -> Form {
    Form::of("number", json!({"type": [kind, "string"], "minimum": minimum, "pattern": "^[0-9][0-9_.]*$"}))
}

fn with_unit(name: &str) -> Form {
    let pattern = "^(0|([0-9][0-9_.]* *[a-zA-Zµ]+ *)+)$";
    Form::of(name, json!({"type": ["string", "integer"], "pattern": pattern, "minimum": 0, "maximum": 0}))
}

forms! {
    String, Pattern, Password, SqlState => text("text");
    PathBuf => text("path");
    Roots => text("path").or("system");
    Url => text("URL");
    Host, HostEntry => text("host");
    SocketAddr => text("address");
    Listen => text("address or folder");
    IpNet => text("network");
    FileMode => text("octal");
    usize => number("integer", 0.0);
    NonZeroUsize, NonZeroU32, NonZeroU16 => number("integer", 1.0);
    f64 => number("number", 0.0);
    PerSecond => number("number", 0.001);
    Duration => with_unit("duration");
    Size => with_unit("size");
    bool => Form::words(&["true", "false"]);
    Batching => Form::words(&["true", "false", "always"]);
    OnOverload => Form::words(&["auto", "wait", "refuse"]);
    tracing::Level => Form::words(&["error", "warn", "info", "debug"]);
}

impl<T: Described + Value> Described for Option<T> {
    fn form() -> Form {
        T::form().or(T::ABSENT)
    }
}

impl<T: Described> Described for Auto<T> {
    fn form() -> Form {
        T::form().or("auto")
    }
}

macro_rules! inline_schemas {
    ($($wrapper:ident<$bound:ident>: |$generator:pat_param| $schema:expr;)*) => {$(
        impl<T: $bound> JsonSchema for $wrapper<T> {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    )*};
}

inline_schemas! {
    Given<Described>: |_| {
        let Form { name, mut choices } = T::form();
        choices.push(json!({"type": "string", "pattern": "\\$\\{"}));
        json_schema!({"title": name, "anyOf": choices})
    };
    List<Described>: |generator| {
        let one = generator.subschema_for::<Given<T>>();
        json_schema!({"title": format!("{}, or a list", T::form().name), "anyOf": [one, {"type": "array", "items": one}]})
    };
    Located<JsonSchema>: |generator| generator.subschema_for::<T>();
}

/// The part of an optional key's schema that is not for null.
fn present(schema: &Json) -> &Json {
    match schema["anyOf"].as_array().map(Vec::as_slice) {
        Some([present, null]) if null["type"] == "null" => present,
        _ => schema,
    }
}

struct Reference {
    schema: Json,
    defaults: BTreeMap<String, String>,
    /// The key under which each map was first described.
    described: BTreeMap<String, String>,
    page: String,
}

impl Reference {
    fn new() -> Self {
        let generator = schemars::generate::SchemaSettings::draft07().into_generator();
        let mut schema = generator.into_root_schema_for::<File>().to_value();
        schema["title"] = "pgsluice settings".into();
        schema["required"] = json!(["databases"]);
        let defaults = Config::defaults().rows("").into_iter().collect();
        let mut reference = Self { schema, defaults, described: BTreeMap::new(), page: INTRODUCTION.into() };
        let keys = reference.keys("");
        let (sections, plain): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| reference.map_in("", key).is_some());
        reference.heading("General", "");
        plain.iter().for_each(|key| reference.row("", "", key));
        // Entries override the sections, so they come after them.
        let (sections, entries): (Vec<_>, Vec<_>) =
            sections.into_iter().partition(|key| reference.map_in("", key).unwrap().1.is_empty());
        for key in sections.iter().chain(&entries) {
            reference.heading(&format!("`{key}`"), &reference.about("", key));
            reference.describe("", "", key);
        }
        reference
    }

    fn property(&self, map: &str, key: &str) -> &Json {
        &self.schema.pointer(map).unwrap()["properties"][key]
    }

    fn keys(&self, map: &str) -> Vec<String> {
        self.schema.pointer(map).unwrap()["properties"].as_object().unwrap().keys().cloned().collect()
    }

    fn about(&self, map: &str, key: &str) -> String {
        let about = self.property(map, key)["description"].as_str();
        about.unwrap_or_else(|| panic!("`{key}` has no doc comment")).replace('\n', " ")
    }

    /// Where the map that a key holds is defined, and what stands between the key and the map's own.
    fn map_in(&self, map: &str, key: &str) -> Option<(String, &'static str)> {
        let schema = present(self.property(map, key));
        let places = [(schema, ""), (&schema["additionalProperties"], ".NAME"), (&schema["items"], "[]")];
        places.into_iter().find_map(|(schema, step)| Some((schema["$ref"].as_str()?[1..].into(), step)))
    }

    fn heading(&mut self, title: &str, about: &str) {
        let about = if about.is_empty() { String::new() } else { format!("{about}\n\n") };
        write!(self.page, "\n## {title}\n\n{about}| Key | Values | Default | Meaning |\n|---|---|---|---|\n").unwrap();
    }

    fn describe(&mut self, map: &str, prefix: &str, key: &str) {
        match self.map_in(map, key) {
            Some((inner, step)) if !self.described.contains_key(&inner) => {
                if !prefix.is_empty() {
                    self.row(map, prefix, key);
                }
                let prefix = dotted(prefix, key) + step;
                self.described.insert(inner.clone(), prefix.clone());
                self.keys(&inner).iter().for_each(|key| self.describe(&inner, &prefix, key));
            }
            _ => self.row(map, prefix, key),
        }
    }

    fn row(&mut self, map: &str, prefix: &str, key: &str) {
        let (name, schema) = (dotted(prefix, key), present(self.property(map, key)));
        let values =
            match (self.map_in(map, key).and_then(|inner| self.described.get(&inner.0)), schema["title"].as_str()) {
                (Some(first), _) => format!("keys of `{first}`"),
                (None, Some(form)) => form.into(),
                (None, None) => if schema["items"].is_null() { "map" } else { "list" }.into(),
            };
        let default = self.defaults.get(&name).filter(|default| !default.is_empty()).cloned();
        let shown = default.as_ref().map(|default| format!("`{default}`")).unwrap_or_default();
        let about = self.about(map, key);
        writeln!(self.page, "| `{name}` | {values} | {shown} | {about} |").unwrap();
        let property = self.schema.pointer_mut(map).unwrap()["properties"][key].as_object_mut().unwrap();
        property.remove("default");
        property.extend(default.map(|default| ("default".into(), default.parse().unwrap_or(default.into()))));
    }

    /// One key to a line.
    fn schema_text(&self) -> String {
        fn write(json: &Json, depth: usize) -> String {
            let Some(map) = json.as_object().filter(|map| !map.contains_key("description")) else {
                return json.to_string();
            };
            let indent = "  ".repeat(depth);
            let lines: Vec<_> =
                map.iter().map(|(key, value)| format!("{indent}  {key:?}: {}", write(value, depth + 1))).collect();
            format!("{{\n{}\n{indent}}}", lines.join(",\n"))
        }
        write(&self.schema, 0) + "\n"
    }
}

#[test]
fn the_reference_and_the_schema_are_current() {
    let reference = Reference::new();
    for (path, text) in
        [("docs/settings.md", &reference.page), ("config/pgsluice.schema.json", &reference.schema_text())]
    {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        if std::env::var_os("UPDATE_REFERENCE").is_some() {
            std::fs::write(&file, text).unwrap();
        }
        let is_current = std::fs::read_to_string(file).is_ok_and(|written| written == *text);
        assert!(is_current, "{path} is stale: run UPDATE_REFERENCE=1 cargo test --lib reference");
    }
}
