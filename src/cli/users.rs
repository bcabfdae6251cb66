//! `corelane users`: SCRAM passwords.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, value_parser};
use serde_json::json;

use super::line_reader::LineReader;
use super::table::Table;
use super::tool::{self, Bootstrap};
use crate::config::{Mechanism, ScramHash, Secret};
use crate::security::scram::ITERATIONS;

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true).args(["list", "add", "delete"])))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Show the users, except those in the nodes' own settings
    #[arg(long)]
    list: bool,
    /// Add a user or change its password, which is the first line of standard input
    #[arg(long, value_name = "NAME")]
    add: Option<String>,
    /// Remove a user's passwords, and close the connections that used them. Its ACLs stay
    #[arg(long, value_name = "NAME")]
    delete: Option<String>,
    /// SCRAM-SHA-256 or SCRAM-SHA-512 [default: both]
    #[arg(long, value_name = "NAME", value_parser = parse_hash)]
    mechanism: Option<ScramHash>,
    /// How often the password is hashed
    #[arg(long, value_name = "N", default_value_t = *ITERATIONS.start(), requires = "add")]
    #[arg(value_parser = value_parser!(u32).range(i64::from(*ITERATIONS.start())..=i64::from(*ITERATIONS.end())))]
    iterations: u32,
    /// Print the passwords that were found, set or removed as JSON
    #[arg(long)]
    json: bool,
}

fn parse_hash(name: &str) -> Result<ScramHash, &'static str> {
    match Mechanism::named(name) {
        Some(Mechanism::Scram(hash)) => Ok(hash),
        _ => Err("use SCRAM-SHA-256 or SCRAM-SHA-512; PLAIN's users are in sasl.jaas.config"),
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.bootstrap.connect("corelane-users")?;
    let is_meant = |hash: &ScramHash| args.mechanism.is_none_or(|meant| meant == *hash);
    let mut passwords = Vec::new();
    if let Some(user) = &args.add {
        let password = read_password(user)?;
        for hash in ScramHash::ALL.into_iter().filter(is_meant) {
            client.security_admin().set_password(user, hash, Some((&password, args.iterations)))?;
            passwords.push((user.clone(), hash, args.iterations as i32));
        }
    } else {
        passwords = client.security_admin().passwords()?;
        passwords
            .retain(|(user, hash, _)| is_meant(hash) && args.delete.iter().all(|it| it == user));
    }
    if let Some(user) = &args.delete {
        ensure!(!passwords.is_empty(), "user {user:?} has no such password; --list shows them");
        // A user who deletes itself loses this connection with the password that opened it.
        let own = client.identity.login.as_ref().map(|login| login.mechanism);
        passwords.sort_by_key(|(_, hash, _)| own == Some(Mechanism::Scram(*hash)));
        passwords
            .iter()
            .try_for_each(|(_, hash, _)| client.security_admin().set_password(user, *hash, None))?;
    }
    let mut table = Table::new(&["USER", "MECHANISM", "ITERATIONS"]);
    for (user, hash, iterations) in passwords {
        let mechanism = Mechanism::Scram(hash).name();
        table.push(json!([user, mechanism, iterations]));
    }
    table.print(args.json)
}

/// Reads the password from standard input. A flag would show it to other users of the machine.
fn read_password(user: &str) -> Result<Secret> {
    let password = if io::stdin().is_terminal() {
        tool::note(format_args!("Password for {user:?}:"));
        console::Term::stderr().read_secure_line()?
    } else {
        let line = LineReader::new(io::stdin()).next_line(usize::MAX)?.unwrap_or_default();
        String::from_utf8(line).context("cannot read the password as UTF-8")?
    };
    ensure!(!password.is_empty(), "the password is empty; give it on standard input");
    Ok(Secret::new(&password))
}
