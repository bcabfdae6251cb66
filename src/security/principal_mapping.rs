//! `ssl.principal.mapping.rules`: from a certificate's subject to a user's name.

use anyhow::{Context, Result, bail};
use regex_lite::Regex;

use crate::config::whole_name_pattern;

const FORM: &str = "ssl.principal.mapping.rules must list DEFAULT or RULE:pattern/replacement/";

enum Rule {
    Default,
    Replace { pattern: Regex, replacement: String, case: Option<char> },
}

pub(super) struct PrincipalMapping(Vec<Rule>);

impl PrincipalMapping {
    pub fn parse(mut text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        loop {
            text = text.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
            if let Some(rest) = text.strip_prefix("DEFAULT") {
                rules.push(Rule::Default);
                text = rest;
            } else if let Some(rest) = text.strip_prefix("RULE:") {
                let (pattern, rest) = up_to_slash(rest).context(FORM)?;
                let (replacement, rest) = up_to_slash(rest).context(FORM)?;
                let case = rest.chars().next().filter(|c| "LU".contains(*c));
                text = &rest[usize::from(case.is_some())..];
                let pattern = whole_name_pattern(pattern)
                    .context("ssl.principal.mapping.rules has a bad pattern")?;
                rules.push(Rule::Replace { pattern, replacement: replacement.into(), case });
            } else if text.is_empty() {
                return Ok(Self(rules));
            } else {
                bail!(FORM);
            }
        }
    }

    pub fn user(&self, subject: &str) -> Option<String> {
        self.0.iter().find_map(|rule| {
            let Rule::Replace { pattern, replacement, case } = rule else {
                return Some(subject.into());
            };
            let (groups, mut user) = (pattern.captures(subject)?, String::new());
            let mut characters = replacement.chars().peekable();
            while let Some(character) = characters.next() {
                match (character, characters.peek().and_then(|next| next.to_digit(10))) {
                    ('$', Some(group)) => {
                        characters.next();
                        user.extend(groups.get(group as usize).map(|found| found.as_str()));
                    }
                    ('\\', _) => user.extend(characters.next()),
                    _ => user.push(character),
                }
            }
            Some(match case {
                Some('L') => user.to_lowercase(),
                Some(_) => user.to_uppercase(),
                None => user,
            })
        })
    }
}

/// Splits at the first slash that no backslash protects.
fn up_to_slash(text: &str) -> Option<(&str, &str)> {
    let mut is_escaped = false;
    text.split_once(|character| {
        let was_escaped = is_escaped;
        is_escaped = character == '\\' && !was_escaped;
        character == '/' && !was_escaped
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_names_the_user() {
        let rules = r"RULE:CN=(.*?),OU=a\/b/$1_x\/y/L, RULE:^CN=([a-z]+)$/$1/U";
        let mapping = PrincipalMapping::parse(rules).unwrap();
        assert_eq!(mapping.user("CN=App,OU=a/b").unwrap(), "app_x/y");
        assert_eq!(mapping.user("CN=app").unwrap(), "APP");
        assert_eq!(mapping.user("CN=App,OU=a/b,O=c"), None);
        assert_eq!(
            PrincipalMapping::parse(&format!("{rules},DEFAULT")).unwrap().user("O=c").unwrap(),
            "O=c"
        );
        for bad in ["RULE:a/b", "RULE:(/b/", "default", "RULE:a/b/X"] {
            assert!(PrincipalMapping::parse(bad).is_err(), "{bad}");
        }
    }
}
