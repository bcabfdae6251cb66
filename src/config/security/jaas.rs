//! The text of `sasl.jaas.config`: `module flag key="value" ...;`.

use std::collections::BTreeMap;

pub(super) struct Jaas {
    pub module: String,
    pub options: BTreeMap<String, String>,
}

/// An error says what is wrong and quotes nothing, since any part may be a secret.
pub(super) fn parse(text: &str) -> Result<Jaas, &'static str> {
    let mut rest = text;
    let module = word(&mut rest)?;
    let flag = word(&mut rest)?.to_lowercase();
    if !["required", "requisite", "sufficient", "optional"].contains(&flag.as_str()) {
        return Err("the login module's name must be followed by `required`");
    }
    let mut options = BTreeMap::new();
    loop {
        rest = past_comments(rest);
        match rest.strip_prefix(';') {
            Some(after) if past_comments(after).is_empty() => return Ok(Jaas { module, options }),
            Some(_) => return Err("there is more after the `;`"),
            None if rest.is_empty() => {
                return Err("it must end with `;`, and each line before the last with `\\`");
            }
            None => {}
        }
        let key = word(&mut rest)?;
        rest = rest.trim_start().strip_prefix('=').ok_or("each option must be key=\"value\"")?;
        options.insert(key, word(&mut rest)?);
    }
}

fn past_comments(mut text: &str) -> &str {
    while let Some((_, after)) =
        text.trim_start().strip_prefix("/*").and_then(|it| it.split_once("*/"))
    {
        text = after;
    }
    text.trim_start()
}

fn word(rest: &mut &str) -> Result<String, &'static str> {
    let text = past_comments(rest);
    let mut characters = text.chars();
    let Some(quote @ ('"' | '\'')) = characters.next() else {
        let ends = |c: char| c.is_whitespace() || "=;\"'".contains(c);
        let word;
        (word, *rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        return if word.is_empty() { Err("a name or a value is missing") } else { Ok(word.into()) };
    };
    let (mut word, unclosed) = (String::new(), "a quotation mark is not closed");
    loop {
        match characters.next().ok_or(unclosed)? {
            '\\' => word.push(match characters.next().ok_or(unclosed)? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                other => other,
            }),
            character if character == quote => break,
            character => word.push(character),
        }
    }
    *rest = characters.as_str();
    Ok(word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_may_be_bare_or_in_either_quotes() {
        let jaas =
            parse(r#" a.B  REQUIRED /* z=2; */ x=1 y = 'a "b";' "user_c@d"="e\"\\=" ; "#).unwrap();
        assert_eq!(jaas.module, "a.B");
        let options: Vec<_> = jaas.options.iter().map(|(k, v)| format!("{k} {v}")).collect();
        assert_eq!(options, [r#"user_c@d e"\="#, "x 1", r#"y a "b";"#]);
    }

    #[test]
    fn what_is_cut_short_or_runs_on_is_refused() {
        for text in ["", "a", "a x=1;", "a required x=1", "a required x;", "a required x='1;"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert!(parse("a required; b required;").is_err());
    }
}
