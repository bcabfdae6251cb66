//! Kafka's config providers, which fill in `${provider:path:key}` from a file, a directory or the
//! environment.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use super::key::items;
use super::properties::{Entry, read_text};
use super::{Properties, Result, quoted, refuse, whole_name_pattern};

const LIST: &str = "config.providers";
const PACKAGE: &str = "org.apache.kafka.common.config.provider.";

/// The `config.providers*` keys.
pub(super) struct Providers(BTreeMap<String, Entry>);

impl Providers {
    pub fn take_from(entries: &mut BTreeMap<String, Entry>) -> Self {
        let is_own = |key: &String, _: &mut Entry| {
            key.strip_prefix(LIST).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        Self(entries.extract_if(.., is_own).collect())
    }

    fn setting(&self, provider: &str, key: &str) -> Option<&str> {
        self.0.get(&format!("{LIST}.{provider}.{key}")).map(|entry| entry.value.as_str())
    }

    /// A variable that names no provider stays, since a password may look like one. What is filled
    /// in is not expanded again.
    pub fn expand(&self, mut text: &str) -> Result<String> {
        let listed = self.0.get(LIST).map_or("", |entry| &entry.value);
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            expanded += before;
            let variable = rest.split_once('}').and_then(|(inside, after)| {
                let (provider, name) = inside.split_once(':')?;
                items(listed).any(|it| it == provider).then_some((provider, name, after))
            });
            let Some((provider, name, after)) = variable else {
                (expanded, text) = (expanded + "${", rest);
                continue;
            };
            expanded += &self.look_up(provider, name.split_once(':').unwrap_or(("", name)))?;
            text = after;
        }
        Ok(expanded + text)
    }

    fn look_up(&self, provider: &str, (path, key): (&str, &str)) -> Result<String> {
        match self.setting(provider, "class").and_then(|class| class.strip_prefix(PACKAGE)) {
            Some("FileConfigProvider") => {
                let file = Properties::read(self.allowed(provider, Path::new(path))?)?;
                match file.entries.get(key) {
                    Some(entry) => Ok(entry.untrimmed.clone()),
                    None => refuse!("{path:?} has no key {}; add it there", quoted(key)),
                }
            }
            Some("DirectoryConfigProvider") if !key.contains('/') => {
                let text = read_text(self.allowed(provider, &Path::new(path).join(key))?)?;
                Ok(text.trim_end_matches(['\r', '\n']).into())
            }
            Some("DirectoryConfigProvider") => {
                refuse!(
                    "{} is not a file's name; write ${{{provider}:DIRECTORY:FILE}}",
                    quoted(key)
                )
            }
            Some("EnvVarConfigProvider") => self.variable(provider, key),
            _ => refuse!(
                "a Java class cannot run here; set {LIST}.{provider}.class to {PACKAGE}\
                 FileConfigProvider, DirectoryConfigProvider or EnvVarConfigProvider"
            ),
        }
    }

    fn allowed<'a>(&self, provider: &str, path: &'a Path) -> Result<&'a Path> {
        let allowed = self.setting(provider, "param.allowed.paths").filter(|it| !it.is_empty());
        let climbs = path.components().any(|part| part == Component::ParentDir);
        if allowed.is_some_and(|list| climbs || !items(list).any(|it| path.starts_with(it))) {
            refuse!("{path:?} is outside {LIST}.{provider}.param.allowed.paths; add it there");
        }
        Ok(path)
    }

    fn variable(&self, provider: &str, name: &str) -> Result<String> {
        let pattern = self.setting(provider, "param.allowlist.pattern").unwrap_or(".*");
        if !whole_name_pattern(pattern).is_ok_and(|pattern| pattern.is_match(name)) {
            refuse!("{LIST}.{provider}.param.allowlist.pattern does not match {}", quoted(name));
        }
        std::env::var(name)
            .or_else(|_| refuse!("the variable {} is not set, or is not UTF-8", quoted(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_filled_in_or_refused_without_showing_a_secret() {
        let directory = tempfile::tempdir().unwrap();
        let dir = directory.path().to_str().unwrap();
        std::fs::write(format!("{dir}/secrets"), "a=hunter2\nb=${f:x:y}").unwrap();
        std::fs::write(format!("{dir}/word"), "hunter2\n").unwrap();
        let expand = |value: &str| {
            let file = format!(
                "{LIST}=f, d,e,vault\n{LIST}.f.class={PACKAGE}FileConfigProvider\n\
                 {LIST}.d.class={PACKAGE}DirectoryConfigProvider\n{LIST}.d.param.allowed.paths={dir}\n\
                 {LIST}.e.class={PACKAGE}EnvVarConfigProvider\n\
                 {LIST}.e.param.allowlist.pattern=CARGO_.*\n{LIST}.vault.class=a.Vault\nkey={value}"
            );
            let mut properties = Properties::parse(file.replace("DIR", dir).as_bytes(), "file")?;
            properties.expand_variables()?;
            assert_eq!(properties.entries.len(), 1);
            Ok(properties.entries["key"].value.clone())
        };
        for (value, expected) in [
            ("x${f:DIR/secrets:a}y${d:DIR:word}z", "xhunter2yhunter2z"),
            ("${e:CARGO_PKG_NAME}", "corelane"),
            ("${f:DIR/secrets:b}", "${f:x:y}"),
            ("${other:a}${${e:CARGO_PKG_NAME}${f", "${other:a}${corelane${f"),
        ] {
            assert_eq!(expand(value), Result::Ok(expected.to_owned()));
        }
        for (value, remedy) in [
            ("${f:DIR/secrets:c}", "has no key \"c\""),
            ("${f:DIR/absent:a}", "cannot read"),
            ("${d:DIR/..:word}", "allowed.paths"),
            ("${d:DIR:../word}", "not a file's name"),
            ("${e:PATH}", "allowlist.pattern"),
            ("${e:CARGO_ABSENT}", "is not set"),
            ("${vault:a}", "a Java class"),
        ] {
            let error = expand(&format!("hunter2{value}")).unwrap_err().to_string();
            assert!(error.starts_with("file, line 8: key") && error.contains(remedy), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
