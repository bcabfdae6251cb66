//! What the subcommands that act as clients have in common.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};
use std::io;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use crate::client::{Client, Identity};
use crate::config::{self, ConfigError, Protection};
use crate::security::Tls;

const DEFAULT_SERVER: &str = "127.0.0.1:9092";
pub const NO_JAVA: &str = "a Java class cannot run here";

#[derive(Debug, clap::Args)]
pub struct Bootstrap {
    /// One or more of the cluster's brokers, separated by commas [default: 127.0.0.1:9092]
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// A file of Kafka's client settings, such as those for TLS and SASL. Flags win over it, and
    /// tuning keys are ignored
    #[arg(long, value_name = "FILE", value_parser = PropertiesFile::read)]
    #[arg(aliases = ["consumer.config", "producer.config"])]
    pub command_config: Option<PropertiesFile>,
}

impl Bootstrap {
    /// Connects as `client_id`, unless the settings file names a client id.
    pub fn connect(&self, client_id: &str) -> Result<Client> {
        self.connect_as(self.setting("client.id").unwrap_or(client_id))
    }

    pub fn connect_as(&self, client_id: &str) -> Result<Client> {
        let servers = self.bootstrap_server.as_deref().or(self.setting("bootstrap.servers"));
        let identity = identity(self.command_config.as_ref(), client_id)?;
        Ok(Client::connect(servers.unwrap_or(DEFAULT_SERVER), identity)?)
    }

    /// Refuses a key of the settings file that this command cannot obey, unless it has the
    /// `harmless` value.
    pub fn refuse(&self, key: &str, harmless: &str, why: &str) -> Result<()> {
        let value = self.setting(key).unwrap_or_default();
        ensure!(
            value.is_empty() || value.eq_ignore_ascii_case(harmless),
            "--command-config has {key}, but {why}; remove it"
        );
        Ok(())
    }

    pub fn setting(&self, key: &str) -> Option<&str> {
        self.command_config.as_ref()?.get(key)
    }
}

/// A client identity with the TLS and login settings of `file`.
pub fn identity(file: Option<&PropertiesFile>, client_id: &str) -> Result<Identity> {
    let mut properties = config::Properties::default();
    for (key, value) in file.iter().flat_map(|file| &file.0) {
        properties.insert(key, value, "--command-config".into());
    }
    let Protection { tls, login, .. } = Protection::of_client(&properties)?;
    let tls = tls.as_ref().map(Tls::load).transpose()?.map(Into::into);
    Ok(Identity { client_id: client_id.into(), tls, login })
}

/// A Java properties file that a flag names.
#[derive(Clone)]
pub struct PropertiesFile(pub BTreeMap<String, String>);

impl PropertiesFile {
    pub fn read(path: &str) -> Result<Self, ConfigError> {
        let mut properties = config::Properties::read(path.as_ref())?;
        properties.expand_variables()?;
        properties.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(Self(properties.into_pairs().collect()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|value| value.trim())
    }

    /// The file's pairs, followed by `pairs`, which override them.
    pub fn under(file: &Option<Self>, pairs: &[Pair]) -> Vec<Pair> {
        file.iter().flat_map(|file| file.0.clone()).chain(pairs.to_vec()).collect()
    }
}

impl Debug for PropertiesFile {
    /// Shows only the keys, since a value may be a secret.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_set().entries(self.0.keys()).finish()
    }
}

/// A file's text, in UTF-8 or in the encoding that its byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub type Pair = (String, String);

pub fn parse_pair(text: &str) -> Result<Pair, String> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().into(), value.into())),
        _ => Err("write it as KEY=VALUE".to_owned()),
    }
}

/// A flag's `KEY=VALUE` pairs. The keys that the command asks for are the ones it supports.
pub struct Properties {
    flag: &'static str,
    given: BTreeMap<String, String>,
    /// Pairs from a file that other programs also read, so unknown keys there are not errors.
    shared: BTreeMap<String, String>,
    supported: Vec<&'static str>,
}

impl Properties {
    pub fn new(flag: &'static str, pairs: &[Pair]) -> Self {
        let given = pairs.iter().cloned().collect();
        Self { flag, given, shared: BTreeMap::new(), supported: Vec::new() }
    }

    pub fn over(self, file: &Option<PropertiesFile>) -> Self {
        Self { shared: file.clone().map(|file| file.0).unwrap_or_default(), ..self }
    }

    /// Ignores the file's value for `key`, because a flag overrides it.
    pub fn ignore_from_file(&mut self, key: &str) {
        self.shared.remove(key);
    }

    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.supported.push(key);
        self.given.remove(key).or(self.shared.remove(key))
    }

    pub fn parse_with<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let source = if self.given.contains_key(key) { self.flag } else { "--command-config" };
        let Some(text) = self.text(key) else { return Ok(None) };
        match parse(&text.trim().to_ascii_lowercase()) {
            Ok(value) => Ok(Some(value)),
            Err(why) => bail!("{source} {key} cannot be {text:?}: {why}"),
        }
    }

    pub fn parse<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.parse_with(key, str::parse)
    }

    /// A separator, in which `\t`, `\n` and `\r` stand for what is awkward to type in a shell.
    pub fn separator(&mut self, key: &'static str, default: &str) -> Vec<u8> {
        let text = self.text(key).unwrap_or_else(|| default.to_owned());
        text.replace("\\t", "\t").replace("\\n", "\n").replace("\\r", "\r").into_bytes()
    }

    /// Refuses any given key that the command did not read.
    pub fn finish(self) -> Result<()> {
        let Some(key) = self.given.keys().next() else { return Ok(()) };
        let near = self.supported.iter().find(|known| strsim::damerau_levenshtein(key, known) <= 2);
        let hint = match near {
            Some(known) => format!("did you mean {known}?"),
            None => format!("it takes {}", self.supported.join(", ")),
        };
        bail!("{} does not take {key:?}: {hint}", self.flag)
    }
}

/// Treats a closed pipe as success, since a reader such as `head` may stop early.
pub fn finish_output(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

pub fn print(text: &str) -> Result<()> {
    use io::Write;
    let mut stdout = io::stdout().lock();
    finish_output(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic if stderr is a closed pipe.
pub fn note(line: impl Display) {
    use io::Write;
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn commas(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

pub fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

#[cfg(test)]
pub fn pairs(texts: &[&str]) -> Vec<Pair> {
    texts.iter().map(|text| parse_pair(text).unwrap()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_property_is_refused_with_the_nearest_one() {
        let mut properties = Properties::new("--property", &pairs(&["parse.keys=true"]));
        assert_eq!(properties.parse::<bool>("parse.key").unwrap(), None);
        assert_eq!(
            properties.finish().unwrap_err().to_string(),
            "--property does not take \"parse.keys\": did you mean parse.key?"
        );
    }
}
