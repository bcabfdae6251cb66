//! Login modules, each as `module flag key="value" ...;`: one in `sasl.jaas.config`, or any number
//! in the sections of a JAAS file.

use std::collections::BTreeMap;

pub(super) struct Jaas {
    pub module: String,
    pub options: BTreeMap<String, String>,
}

/// An error says what is wrong and quotes nothing, since any part may be a secret.
pub(super) fn parse(mut text: &str) -> Result<Jaas, &'static str> {
    let jaas = module(&mut text)?;
    if past_comments(text).is_empty() { Ok(jaas) } else { Err("there is more after the `;`") }
}

/// Each section's modules, by its name. An error comes with the number of its line.
pub(super) fn parse_file(text: &str) -> Result<BTreeMap<String, Vec<Jaas>>, (usize, &'static str)> {
    let (mut rest, mut sections) = (past_comments(text), BTreeMap::new());
    while !rest.is_empty() {
        let line = |rest: &str| text[..text.len() - rest.len()].split('\n').count();
        let (name, modules) =
            section(&mut rest).map_err(|fault| (line(past_comments(rest)), fault))?;
        sections.insert(name, modules);
        rest = past_comments(rest);
    }
    Ok(sections)
}

fn section(rest: &mut &str) -> Result<(String, Vec<Jaas>), &'static str> {
    const FORM: &str = "a section must be `Name { modules };`";
    let (name, mut modules) = (word_before(rest, "{")?, Vec::new());
    *rest = past_comments(rest).strip_prefix('{').ok_or(FORM)?;
    loop {
        if let Some(after) = past_comments(rest).strip_prefix('}') {
            *rest = past_comments(after).strip_prefix(';').ok_or(FORM)?;
            return Ok((name, modules));
        }
        modules.push(module(rest)?);
    }
}

fn module(rest: &mut &str) -> Result<Jaas, &'static str> {
    let module = word(rest)?;
    let flag = word(rest)?.to_lowercase();
    if !["required", "requisite", "sufficient", "optional"].contains(&flag.as_str()) {
        return Err("the login module's name must be followed by `required`");
    }
    let mut options = BTreeMap::new();
    loop {
        *rest = past_comments(rest);
        if let Some(after) = rest.strip_prefix(';') {
            *rest = after;
            return Ok(Jaas { module, options });
        } else if rest.starts_with('}') {
            return Err("a module's options must end with `;`");
        } else if rest.is_empty() {
            return Err(
                "it must end with `;`, and in a settings file each line before the last with `\\`",
            );
        }
        let key = word(rest)?;
        *rest = rest.trim_start().strip_prefix('=').ok_or("each option must be key=\"value\"")?;
        options.insert(key, word(rest)?);
    }
}

fn past_comments(mut text: &str) -> &str {
    loop {
        text = text.trim_start();
        let block = text.strip_prefix("/*").and_then(|it| it.split_once("*/"));
        let line = text.strip_prefix("//").map(|it| it.split_once('\n').unwrap_or((it, "")));
        let Some((_, after)) = block.or(line) else { return text };
        text = after;
    }
}

fn word(rest: &mut &str) -> Result<String, &'static str> {
    word_before(rest, "")
}

/// Without quotes, it also ends at any of `stops`.
fn word_before(rest: &mut &str, stops: &str) -> Result<String, &'static str> {
    let text = past_comments(rest);
    let mut characters = text.chars();
    let Some(quote @ ('"' | '\'')) = characters.next() else {
        let ends = |c: char| c.is_whitespace() || "=;\"'".contains(c) || stops.contains(c);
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
    fn a_file_has_sections_of_several_modules_and_an_error_names_its_line() {
        let text = "// a {\nA{ a.B required x=\"//\"; // b\n c.D optional;};\n/* c */ b.C {\n};\n";
        let sections = parse_file(text).unwrap();
        assert_eq!((sections["A"].len(), sections["b.C"].len()), (2, 0));
        assert_eq!(sections["A"][0].options["x"], "//");
        for (broken, line) in [("A {\n a required\n};", 3), ("\nA\na required;", 3), ("A {", 1)] {
            assert_eq!(parse_file(broken).err().unwrap().0, line, "{broken}");
        }
    }

    #[test]
    fn what_is_cut_short_or_runs_on_is_refused() {
        for text in ["", "a", "a x=1;", "a required x=1", "a required x;", "a required x='1;"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert!(parse("a required; b required;").is_err());
    }
}
