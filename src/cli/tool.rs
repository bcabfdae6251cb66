//! What the subcommands that act as clients have in common.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::client::Client;

#[derive(Debug, clap::Args)]
pub struct Bootstrap {
    /// One or more of the cluster's brokers, separated by commas
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9092")]
    bootstrap_server: String,
}

impl Bootstrap {
    pub fn connect(&self, client_id: &str) -> Result<Client> {
        Ok(Client::connect(&self.bootstrap_server, client_id)?)
    }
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
    supported: Vec<&'static str>,
}

impl Properties {
    pub fn new(flag: &'static str, pairs: &[Pair]) -> Self {
        Self { flag, given: pairs.iter().cloned().collect(), supported: Vec::new() }
    }

    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.supported.push(key);
        self.given.remove(key)
    }

    pub fn parse_with<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        match parse(&text.trim().to_ascii_lowercase()) {
            Ok(value) => Ok(Some(value)),
            Err(why) => bail!("{} {key} cannot be {text:?}: {why}", self.flag),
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

    /// Refuses whatever was not asked for.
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

/// A reader that has had enough, as `head` does, is not a failure.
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
