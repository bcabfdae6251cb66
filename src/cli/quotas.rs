//! `corelane quotas`: byte rates of users and client ids.

use anyhow::{Result, ensure};
use clap::ArgGroup;
use serde_json::json;

use super::table::Table;
use super::tool::Bootstrap;
use crate::metadata::{QuotaEntity, QuotaKind, QuotaName};

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true).multiple(true).args(["list", "producer_byte_rate", "consumer_byte_rate"])))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Show the quotas of this user or client id, or all
    #[arg(long, conflicts_with_all = ["producer_byte_rate", "consumer_byte_rate"])]
    list: bool,
    /// Set the bytes a second that each broker takes, or `none`
    #[arg(long, value_name = "BYTES", value_parser = parse_rate)]
    producer_byte_rate: Option<Rate>,
    /// Set the bytes a second that each broker serves, or `none`
    #[arg(long, value_name = "BYTES", value_parser = parse_rate)]
    consumer_byte_rate: Option<Rate>,
    /// For this user, without `User:`
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// For each user that has no quota of its own
    #[arg(long, conflicts_with = "user")]
    user_defaults: bool,
    /// For this client id
    #[arg(long, value_name = "ID")]
    client: Option<String>,
    /// For each client id that has no quota of its own
    #[arg(long, conflicts_with = "client")]
    client_defaults: bool,
    /// Print the quotas as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug)]
struct Rate(Option<f64>);

fn parse_rate(text: &str) -> Result<Rate, &'static str> {
    match text.parse::<u64>() {
        Ok(rate @ 1..) => Ok(Rate(Some(rate as f64))),
        _ if text.eq_ignore_ascii_case("none") => Ok(Rate(None)),
        _ => Err("write a whole number of bytes a second from 1 up, or none"),
    }
}

fn quota_name(name: &Option<String>, is_default: bool) -> QuotaName {
    name.clone()
        .map_or(if is_default { QuotaName::Default } else { QuotaName::Unnamed }, QuotaName::Named)
}

pub fn run(args: Args) -> Result<()> {
    let (user, client) = (
        quota_name(&args.user, args.user_defaults),
        quota_name(&args.client, args.client_defaults),
    );
    let asked = QuotaEntity { user, client };
    ensure!(
        args.list || asked.parts().count() > 0,
        "name a --user or a --client, or their defaults"
    );
    let mut client = args.bootstrap.connect("corelane-quotas")?;
    if !args.list {
        let rates = [
            (QuotaKind::Produce, args.producer_byte_rate),
            (QuotaKind::Fetch, args.consumer_byte_rate),
        ];
        let edits = rates.into_iter().filter_map(|(kind, rate)| Some((kind.key().into(), rate?.0)));
        client.security_admin().alter_quotas(&asked, &edits.collect::<Vec<_>>())?;
    }
    let mut table = Table::new(&["USER", "CLIENT", "KEY", "VALUE"]);
    for (entity, key, value) in client.security_admin().quotas()? {
        if asked.parts().all(|part| entity.parts().any(|own| own == part)) {
            let [user, client] = [entity.user, entity.client].map(|quota_name| match quota_name {
                QuotaName::Unnamed => None,
                QuotaName::Default => Some("<default>".into()),
                QuotaName::Named(name) => Some(name),
            });
            table.push(json!([user, client, key, value as u64]));
        }
    }
    table.print(args.json)
}
