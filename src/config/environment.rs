//! `${NAME}` and `${NAME:-default}` in a file's values.

// YAML would take the braces of an unquoted `${NAME}` inside `{…}` for its own, so these stand in while it is parsed.
const OPEN: char = '\u{e000}';
const CLOSE: char = '\u{e001}';

/// Marks each `${…}` in a file for `expand`. `$${` is a literal `${`.
pub fn mark_references(source: &str) -> String {
    let (mut marked, mut rest) = (String::new(), source);
    while let Some((before, after)) = rest.split_once("${") {
        marked += before;
        rest = after;
        if before.ends_with('$') {
            marked.push('{');
        } else if let Some((reference, after)) =
            after.split_once('}').filter(|(inside, _)| !inside.contains(['\n', '\r']))
        {
            marked += &format!("{OPEN}{reference}{CLOSE}");
            rest = after;
        } else {
            marked += "${";
        }
    }
    marked + rest
}

pub fn expand(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once(OPEN) {
        let (reference, after) = after.split_once(CLOSE).ok_or("put a value with ${…} in quotes")?;
        let value = match reference.split_once(":-") {
            Some((name, default)) => lookup(name).filter(|value| !value.is_empty()).unwrap_or(default.into()),
            None => lookup(reference).ok_or(format!("the environment variable {reference} is not set"))?,
        };
        expanded += &(before.to_string() + &value);
        rest = after;
    }
    Ok(expanded + rest)
}

/// Text that is read back as it is, whatever it has in it.
pub fn literal(text: &str) -> Result<String, String> {
    if text.contains([OPEN, CLOSE]) {
        return Err("a value cannot contain U+E000 or U+E001".into());
    }
    Ok(text.replace("${", "$${"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String, String> {
        expand(&mark_references(text), |name| (name == "SET").then(|| "a${B}: #c".into()))
    }

    #[test]
    fn the_environment_is_read_as_text_and_only_once() {
        assert_eq!(expanded("${SET}/${UNSET:-d}/$${e}/$f").unwrap(), "a${B}: #c/d/${e}/$f");
        assert_eq!(expanded("${UNSET}").unwrap_err(), "the environment variable UNSET is not set");
    }
}
