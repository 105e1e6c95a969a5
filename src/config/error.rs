//! What is wrong with the settings, in words that never show a password.

use regex_lite::Regex;

use super::setting::Located;

#[derive(Debug, thiserror::Error)]
#[error("{}{cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct ConfigError {
    line: Option<u64>,
    cause: String,
}

impl From<String> for ConfigError {
    fn from(cause: String) -> Self {
        Self { line: None, cause }
    }
}

impl From<serde_saphyr::Error> for ConfigError {
    fn from(error: serde_saphyr::Error) -> Self {
        // Without the snippet of the file, which could show a password.
        let cause = match error.without_snippet() {
            serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => {
                unknown("key", field, expected.iter().copied())
            }
            other => {
                let text = other.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).replace(
                    "expected mapping start",
                    "expected `key: value`, with a plain space after the colon, or {}",
                )
            }
        };
        Self { line: error.location().map(|location| location.line()), cause }
    }
}

impl ConfigError {
    pub(super) fn at<T>(part: Option<&Located<T>>, cause: impl Into<String>) -> Self {
        Self { line: part.and_then(|part| part.line), cause: cause.into() }
    }

    pub fn without_line(self) -> Self {
        self.cause.into()
    }
}

/// A slip can make a key of a password, or of part of one, so only what looks like a key is repeated.
pub fn unknown<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let name: String = name.chars().take_while(|c| !":=@".contains(*c)).take(100).collect();
    let (known, distance) = (Vec::from_iter(known), |key| strsim::damerau_levenshtein(key, &name.to_lowercase()));
    let nearest = known.iter().copied().min_by_key(|key| distance(key)).unwrap_or_default();
    if known.contains(&"password") && distance(nearest) > name.len() / 3 {
        return format!("unknown {kind}; the nearest is `{nearest}`. A password with punctuation needs quotes.");
    }
    format!("unknown {kind} `{}`; did you mean `{nearest}`?", name.escape_debug())
}

/// For a message that may quote a URL which was given in the wrong place.
pub fn without_credentials(message: &str) -> String {
    let credentials = Regex::new(r"://\S*@").expect("the pattern is valid");
    credentials.replace_all(message, "://...@").into()
}
