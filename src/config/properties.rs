//! What the user wrote: a Java properties file, then the environment, then overrides.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use java_properties::{LineContent, PropertiesIter};

use super::environment::{VARIABLE_PREFIX, key_of, variable_for};
use super::providers::Providers;
use super::{Result, kafka_image, names, quoted, refuse, table};

/// Far above any settings file, so that naming a segment by mistake fails quickly.
const FILE_BYTES_MAX: u64 = 4 << 20;

/// Keys and values as written, not yet checked. Not `Debug`, since a value may be a secret.
#[derive(Clone, Default)]
pub struct Properties {
    pub(super) entries: BTreeMap<String, Entry>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub value: String,
    /// The value with any white space that escapes such as `\t` put at its ends.
    pub untrimmed: String,
    /// Where it was written, for messages.
    pub place: String,
    /// Whether it came from an environment variable, whose name is then `place`.
    pub is_variable: bool,
}

impl Properties {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_bytes(path)?, &format!("{path:?}"))
    }

    /// Parses a file's contents. `source` names the file in messages.
    pub fn parse(bytes: &[u8], source: &str) -> Result<Self> {
        let text = decode(bytes);
        if text.contains('\0') {
            refuse!("{source} is not a text file; save it as UTF-8 with one key=value on a line");
        }
        let mut properties = Self::default();
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
            let line = match line {
                Ok(line) => line,
                Err(error) => refuse!("{source} is not a valid properties file: {error}"),
            };
            let place = format!("{source}, line {}", line.line_number());
            if let LineContent::KVPair(key, value) = line.consume_content() {
                properties.add_line(&key, &value, place);
            }
        }
        if properties.entries.is_empty() {
            properties.warnings.push(format!("{source} holds no settings"));
        }
        Ok(properties)
    }

    /// As in Kafka, the last of several lines with one key counts.
    fn add_line(&mut self, key: &str, value: &str, place: String) {
        if let Some(earlier) = self.entries.get(key).filter(|entry| entry.value != value.trim()) {
            self.warnings.push(format!(
                "{} is set twice: the value at {place} replaces the one at {}",
                quoted(key),
                earlier.place
            ));
        }
        self.insert(key, value, place);
    }

    /// The value of `key`, or `None` if it is unset or empty.
    pub(super) fn value(&self, key: &str) -> Option<&str> {
        self.entries.get(key).map(|entry| entry.value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn into_pairs(self) -> impl Iterator<Item = (String, String)> {
        self.entries.into_iter().map(|(key, entry)| (key, entry.untrimmed))
    }

    /// Applies the `CORELANE_*` variables among `variables`, replacing values that are already set.
    /// In our image, the `KAFKA_*` ones come first.
    pub fn apply_environment(
        &mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<()> {
        let named =
            variables.into_iter().map(|(name, value)| (name.to_string_lossy().into(), value));
        let variables: BTreeMap<String, _> = named.collect();
        if let Some(root) = variables.get(kafka_image::ROOT_VARIABLE).filter(|it| !it.is_empty()) {
            kafka_image::apply(self, root.as_ref(), &variables)?;
        }
        for (name, value) in &variables {
            if let Some(key) = key_of(name) {
                self.set_from_variable(key, name, value)?;
            }
        }
        self.warn_of_outranked_variables();
        Ok(())
    }

    pub(super) fn set_from_variable(
        &mut self,
        key: String,
        name: &str,
        value: &OsStr,
    ) -> Result<()> {
        let place = name.escape_debug().to_string();
        if names::is_read_from_file(&key) && value.to_str().is_none() {
            refuse!("{place}: the value is not UTF-8; set the variable again in that encoding");
        }
        let value = value.to_string_lossy().trim().to_owned();
        self.entries
            .insert(key, Entry { untrimmed: value.clone(), value, place, is_variable: true });
        Ok(())
    }

    /// Fills in the variables of the providers that `config.providers` lists, and removes the keys
    /// that set those up.
    pub fn expand_variables(&mut self) -> Result<()> {
        let providers = Providers::take_from(&mut self.entries);
        for (key, entry) in &mut self.entries {
            entry.untrimmed = match providers.expand(&entry.untrimmed) {
                Ok(expanded) => expanded,
                Err(error) => refuse!("{}: {key} cannot be filled in: {error}", entry.place),
            };
            entry.value = entry.untrimmed.trim().into();
        }
        Ok(())
    }

    /// Warns of a variable for a fallback or alias key, when a weaker source sets the key that is
    /// preferred.
    fn warn_of_outranked_variables(&mut self) {
        let rank =
            |it: &Entry| (it.is_variable, it.is_variable && it.place.starts_with(VARIABLE_PREFIX));
        for (lesser, key) in table::with_preferred_keys() {
            if let (Some(lesser), Some(winner)) = (self.entries.get(lesser), self.entries.get(key))
                && rank(lesser) > rank(winner)
            {
                self.warnings.push(format!(
                    "{} has no effect, since {key} is set at {}; use {}",
                    lesser.place,
                    winner.place,
                    variable_for(key)
                ));
            }
        }
    }

    /// Applies one `--override key=value`.
    pub fn apply_override(&mut self, assignment: &str) -> Result<()> {
        match assignment.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() => self.set(key, value),
            _ => refuse!("--override takes key=value, not {}", quoted(assignment)),
        }
        Ok(())
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.insert(key, value, "--override".into());
    }

    pub fn insert(&mut self, key: &str, value: &str, place: String) {
        let entry = Entry {
            value: value.trim().into(),
            untrimmed: value.into(),
            place,
            is_variable: false,
        };
        self.entries.insert(key.trim().into(), entry);
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)) {
        Err(error) => refuse!("cannot read the settings file {path:?}: {error}"),
        Ok(length) if length as u64 > FILE_BYTES_MAX => {
            refuse!("{path:?} is too large to be a settings file")
        }
        Ok(_) => Ok(bytes),
    }
}

/// A file that a setting names, decoded as a settings file is.
pub(super) fn read_text(path: &Path) -> Result<String> {
    read_bytes(path).map(|bytes| decode(&bytes))
}

/// Undoes what editors do to a file: encoding, byte-order marks, line ends and trailing spaces.
fn decode(bytes: &[u8]) -> String {
    let unmarked: &Encoding = if str::from_utf8(bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let (text, ..) = unmarked.decode(bytes);
    // Files joined with `cat` have marks in the middle too.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
    text.split(['\n', '\r']).flat_map(|line| [line.trim(), "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str =
        "# Zürich\nbroker.rack = zürich\nlisteners: A://:1,\\\n  B://:2\nnode.id 7\n";

    fn pairs(bytes: &[u8]) -> Vec<String> {
        let properties = Properties::parse(bytes, "file").unwrap();
        properties.entries.iter().map(|(key, entry)| format!("{key}={}", entry.value)).collect()
    }

    #[test]
    fn the_way_a_file_was_saved_changes_nothing() {
        let marked = format!("\u{feff}{PLAIN}");
        for bytes in [
            PLAIN.as_bytes().to_vec(),
            PLAIN.trim_end().into(),
            PLAIN.replace('\n', "\r\n").into(),
            PLAIN.replace('\n', "\r").into(),
            PLAIN.replace('\n', " \t\u{a0}\r\n").into(),
            PLAIN.replace("\nnode", "\n\u{feff}node").into(),
            PLAIN.replace('ü', "\\u00fc").into(),
            marked.clone().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            WINDOWS_1252.encode(PLAIN).0.into(),
        ] {
            let expected = ["broker.rack=zürich", "listeners=A://:1,B://:2", "node.id=7"];
            assert_eq!(pairs(&bytes), expected, "{:?}", String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn the_last_duplicate_counts_and_a_conflict_is_reported() {
        let properties = Properties::parse(b"a=1\nb=2\nb=2\na=3\n", "file").unwrap();
        assert_eq!(properties.entries["a"].value, "3");
        assert_eq!(
            properties.warnings,
            ["\"a\" is set twice: the value at file, line 4 replaces the one at file, line 1"]
        );
    }

    #[test]
    fn an_override_splits_at_its_first_equals_sign() {
        let mut properties = Properties::parse(b"a=1", "file").unwrap();
        properties.apply_override("a = x=y").unwrap();
        assert_eq!(properties.entries["a"].value, "x=y");
        assert!(properties.warnings.is_empty());
        assert!(properties.apply_override("a").is_err());
        assert!(properties.apply_override("=1").is_err());
    }

    #[test]
    fn other_kinds_of_file_are_refused() {
        for bytes in [&b"\0\0\0\x01binary"[..], b"log.dirs=C:\\users"] {
            let error = Properties::parse(bytes, "file").err().unwrap();
            assert!(error.to_string().starts_with("file is not a"), "{error}");
        }
    }
}
