//! The examples that end each subcommand's `--help`.

use std::fs;

use clap::{Command, CommandFactory};
use corelane::cli::Cli;

use crate::Outcome;
use crate::support::corelane;

/// The words that name each subcommand under `command`, such as `["cluster", "rebalance"]`.
fn subcommands(command: &Command) -> Vec<Vec<&str>> {
    let mut paths = Vec::new();
    for subcommand in command.get_subcommands() {
        let name = subcommand.get_name();
        paths.push(vec![name]);
        paths.extend(subcommands(subcommand).iter().map(|rest| [&[name], &rest[..]].concat()));
    }
    paths
}

#[test]
fn every_subcommand_has_examples_that_parse() {
    // The parser reads the file that `--command-config` names.
    let directory = tempfile::tempdir().unwrap();
    let settings = directory.path().join("admin.properties");
    fs::write(&settings, "client.id=admin").unwrap();

    let cli = Cli::command();
    let paths = subcommands(&cli);
    assert!(paths.contains(&vec!["cluster", "rebalance"]));
    for path in paths {
        let outcome = Outcome::of(corelane(&path).arg("--help"));
        let help = outcome.success();
        let (_, examples) = help.split_once("Examples:\n").unwrap_or_default();
        assert!(!examples.trim().is_empty(), "{path:?} has no example");
        for example in examples.lines() {
            let line = example.replace("admin.properties", settings.to_str().unwrap());
            let words = line.split_whitespace().skip_while(|&word| word != "corelane");
            let words: Vec<_> = words.take_while(|&word| word != ">").collect();
            assert!(words[1..].starts_with(&path), "{example} is not an example of {path:?}");
            if let Err(error) = Cli::command().try_get_matches_from(words) {
                panic!("{example} does not parse: {error}");
            }
        }
    }
}
