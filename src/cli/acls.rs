//! `corelane acls`, with the flags of `kafka-acls`.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, ValueEnum};
use serde_json::json;

use super::table::Table;
use super::tool::{self, Bootstrap};
use crate::client::Client;
use crate::metadata::{
    Acl, AclFilter, Action, CLUSTER_NAME, Pattern, Permission, Resource, Rule, WILDCARD,
};

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true).args(["list", "add", "remove"])))]
#[command(group(ArgGroup::new("rules").multiple(true).conflicts_with("list").args([
    "allow_principal", "deny_principal", "allow_host", "deny_host", "operation", "producer", "consumer",
])))]
pub struct Args {
    #[command(flatten)]
    bootstrap: Bootstrap,
    /// Show the ACLs of these resources and principals, or all
    #[arg(long)]
    list: bool,
    /// Add ACLs
    #[arg(long)]
    add: bool,
    /// Remove ACLs. Without a principal, remove all ACLs of the named resources
    #[arg(long)]
    remove: bool,
    /// A topic, or * for all; may be repeated
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// A consumer group, or * for all; may be repeated
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// A transactional id, or * for all; may be repeated
    #[arg(long, value_name = "ID")]
    transactional_id: Vec<String>,
    /// The cluster
    #[arg(long)]
    cluster: bool,
    /// How to match names. `any` and `match` are only for --list and --remove; `match` finds every
    /// ACL that applies to a name
    #[arg(long, value_name = "TYPE", default_value = "literal", ignore_case = true)]
    resource_pattern_type: PatternType,
    /// Whom to allow, such as User:alice or User:*; may be repeated
    #[arg(long, value_name = "PRINCIPAL", value_parser = parse_principal)]
    allow_principal: Vec<String>,
    /// Whom to deny, even if another ACL allows them; may be repeated
    #[arg(long, value_name = "PRINCIPAL", value_parser = parse_principal)]
    deny_principal: Vec<String>,
    /// From which address to allow; may be repeated [default: *]
    #[arg(long, value_name = "IP", requires = "allow_principal", value_parser = parse_host)]
    allow_host: Vec<String>,
    /// From which address to deny; may be repeated [default: *]
    #[arg(long, value_name = "IP", requires = "deny_principal", value_parser = parse_host)]
    deny_host: Vec<String>,
    /// Such as Read, Write, Describe or ClusterAction; may be repeated [default: All]
    #[arg(long, value_name = "NAME", value_parser = parse_action)]
    operation: Vec<Action>,
    /// Write, Describe and Create on the topics, and Write and Describe on the transactional ids
    #[arg(long, requires = "topic", conflicts_with_all = ["operation", "deny_principal"])]
    producer: bool,
    /// Read and Describe on the topics, and Read on the groups
    #[arg(long, requires_all = ["topic", "group"], conflicts_with_all = ["operation", "deny_principal"])]
    consumer: bool,
    /// With --producer: IdempotentWrite on the cluster, which Write on any topic implies
    #[arg(long, requires = "producer")]
    idempotent: bool,
    /// With --list: only the ACLs of this principal; may be repeated
    #[arg(long, value_name = "PRINCIPAL", requires = "list", value_parser = parse_principal)]
    principal: Vec<String>,
    /// Remove without asking
    #[arg(long)]
    force: bool,
    /// Print the ACLs that were found, added or removed as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum PatternType {
    Literal,
    Prefixed,
    Any,
    Match,
}

fn parse_principal(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    text.starts_with("User:").then(|| text.into()).ok_or("write it as User:NAME")
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    let is_address =
        text.split('/').next().is_some_and(|ip| ip.parse::<std::net::IpAddr>().is_ok());
    (is_address || text == WILDCARD).then(|| text.into()).ok_or("write an IP address, or *")
}

fn parse_action(text: &str) -> Result<Action, String> {
    let plain = |name: &str| name.replace(['_', '-'], "").to_uppercase();
    let found = Action::NAMED.iter().find(|(_, name)| plain(name) == plain(text));
    let names = Action::NAMED.iter().map(|(_, name)| *name);
    found.map(|(action, _)| *action).ok_or_else(|| format!("there are {}", tool::commas(names)))
}

impl Args {
    fn resources(&self) -> Vec<(Resource, Pattern, String)> {
        let pattern = match self.resource_pattern_type {
            PatternType::Literal => Pattern::LITERAL,
            PatternType::Prefixed => Pattern::PREFIXED,
            PatternType::Any => Pattern::ANY,
            PatternType::Match => Pattern::MATCH,
        };
        let topics = self.topic.iter().map(|name| (Resource::TOPIC, pattern, name.clone()));
        let groups = self.group.iter().map(|name| (Resource::GROUP, pattern, name.clone()));
        let ids = self.transactional_id.iter();
        let ids = ids.map(|id| (Resource::TRANSACTIONAL_ID, pattern, id.clone()));
        let cluster = (Resource::CLUSTER, Pattern::LITERAL, CLUSTER_NAME.into());
        let cluster = (self.cluster || self.idempotent).then_some(cluster);
        topics.chain(groups).chain(ids).chain(cluster).collect()
    }

    fn actions(&self, resource: Resource) -> Result<Vec<Action>> {
        if !self.producer && !self.consumer {
            let idle = self.operation.iter().find(|&&it| it != Action::ALL && !resource.takes(it));
            if let (Some(action), Some(resource)) = (idle.and_then(|it| it.name()), resource.name())
            {
                bail!("{action} means nothing on a {}", resource.to_lowercase());
            }
            return Ok(if self.operation.is_empty() {
                vec![Action::ALL]
            } else {
                self.operation.clone()
            });
        }
        let uses = [
            (
                self.producer,
                Resource::TOPIC,
                &[Action::WRITE, Action::DESCRIBE, Action::CREATE][..],
            ),
            (self.producer, Resource::TRANSACTIONAL_ID, &[Action::WRITE, Action::DESCRIBE]),
            (self.consumer, Resource::TOPIC, &[Action::READ, Action::DESCRIBE]),
            (self.consumer, Resource::GROUP, &[Action::READ]),
            (self.idempotent, Resource::CLUSTER, &[Action::IDEMPOTENT_WRITE]),
        ];
        Ok(uses.iter().filter(|it| it.0 && it.1 == resource).flat_map(|it| it.2).copied().collect())
    }

    fn acls(&self) -> Result<Vec<Acl>> {
        let (mut acls, everywhere) = (BTreeSet::new(), [WILDCARD.to_owned()]);
        for (resource, pattern, name) in self.resources() {
            for (permission, principals, hosts) in [
                (Permission::ALLOW, &self.allow_principal, &self.allow_host),
                (Permission::DENY, &self.deny_principal, &self.deny_host),
            ] {
                let hosts = if hosts.is_empty() { &everywhere[..] } else { hosts };
                let callers =
                    principals.iter().flat_map(|it| hosts.iter().map(move |host| (it, host)));
                for (principal, host) in callers {
                    acls.extend(self.actions(resource)?.into_iter().map(|action| {
                        let rule = Rule { host: host.clone(), action, permission };
                        Acl {
                            resource,
                            pattern,
                            name: name.clone(),
                            principal: principal.clone(),
                            rule,
                        }
                    }));
                }
            }
        }
        Ok(acls.into_iter().collect())
    }

    /// Never empty.
    fn filters(&self) -> Result<Vec<AclFilter>> {
        let whole = |(resource, pattern, name)| AclFilter {
            resource,
            pattern,
            name: Some(name),
            ..AclFilter::ALL
        };
        let exact = |Acl { resource, pattern, name, principal, rule }| AclFilter {
            principal: Some(principal),
            host: Some(rule.host),
            action: rule.action,
            permission: rule.permission,
            ..whole((resource, pattern, name))
        };
        Ok(match (self.resources(), self.acls()?) {
            (resources, _) if resources.is_empty() => vec![AclFilter::ALL],
            (resources, acls) if acls.is_empty() => resources.into_iter().map(whole).collect(),
            (_, acls) => acls.into_iter().map(exact).collect(),
        })
    }
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        args.list || !args.resources().is_empty(),
        "name a --topic, a --group, a --transactional-id or the --cluster"
    );
    let (named, filters) = (args.acls()?, args.filters()?);
    let needs_principal = args.add || args.producer || args.consumer || !args.operation.is_empty();
    ensure!(!needs_principal || !named.is_empty(), "add --allow-principal or --deny-principal");
    ensure!(
        !args.add || named.iter().all(|acl| acl.pattern.name().is_some()),
        "--add takes --resource-pattern-type literal or prefixed"
    );
    let mut client = args.bootstrap.connect("corelane-acls")?;
    if args.add {
        client.security_admin().create_acls(&named)?;
        return table(&named).print(args.json);
    }
    let mut found = find(&mut client, &filters)?;
    if args.list {
        found.retain(|acl| args.principal.is_empty() || args.principal.contains(&acl.principal));
        return table(&found).print(args.json);
    }
    if found.is_empty() {
        tool::note("warning: no ACL matches; --list shows them");
    } else if !args.force {
        confirm(&found)?;
    }
    table(&client.security_admin().delete_acls(&filters)?).print(args.json)
}

fn find(client: &mut Client, filters: &[AclFilter]) -> Result<Vec<Acl>> {
    let mut found = BTreeSet::new();
    for filter in filters {
        found.extend(client.security_admin().acls(filter)?);
    }
    Ok(found.into_iter().collect())
}

fn confirm(acls: &[Acl]) -> Result<()> {
    acls.iter().for_each(tool::note);
    tool::note(format_args!("Remove these {}? (y/n)", acls.len()));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    let hint = if io::stdin().is_terminal() { "" } else { "; a script gives --force" };
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was removed{hint}");
    Ok(())
}

fn table(acls: &[Acl]) -> Table {
    let mut table = Table::new(&[
        "RESOURCE",
        "PATTERN",
        "NAME",
        "PRINCIPAL",
        "HOST",
        "OPERATION",
        "PERMISSION",
    ]);
    for Acl { resource, pattern, name, principal, rule } in acls {
        let (action, permission) = (rule.action.name(), rule.permission.name());
        table.push(json!([
            resource.name(),
            pattern.name(),
            name,
            principal,
            rule.host,
            action,
            permission
        ]));
    }
    table
}
