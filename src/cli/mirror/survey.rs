//! Lists what a mirror will not carry over.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::json;

use super::access::{self, Seen, seen};
use super::{Clusters, groups, settings, tails, topics};
use crate::cli::table::printable;
use crate::cli::tool;
use crate::client::admin::Settings;
use crate::client::{Client, Topic};

const ALWAYS: &str = "the brokers' own settings, the groups' settings, and transactional ids, \
                      whose producers begin anew";

pub fn not_carried_over(clusters: &mut Clusters, copies_access: bool) -> Result<Vec<String>> {
    let mut lines = of_topics(clusters)?;
    let Clusters { source, target, .. } = clusters;
    for group in source.group_admin().groups().context("in the source")? {
        let (name, kind) = (group.group_id.as_str(), &*group.protocol_type);
        if kind == "streams" {
            lines.push(format!("group {name}: its protocol; set group.protocol=classic"));
        } else if !groups::has_offsets(&group) && kind != "connect" {
            lines.push(format!("group {name}: its state, since it is a {kind} group"));
        }
    }
    lines.extend(of_passwords(source, target)?);
    if copies_access {
        lines.extend(of_acls(source, target)?);
        lines.extend(of_quotas(source)?);
    }
    lines.push(ALWAYS.into());
    Ok(lines)
}

pub fn print(lines: &[String], as_json: bool) -> Result<()> {
    if as_json {
        return tool::print(&format!("{}\n", json!({ "not_carried_over": lines })));
    }
    let lines: String = lines.iter().map(|line| format!("  {}\n", printable(line))).collect();
    tool::print(&format!("These do not carry over:\n{lines}"))
}

fn of_topics(clusters: &mut Clusters) -> Result<Vec<String>> {
    let Clusters { source, target, selection, .. } = clusters;
    let sources = topics::describe(source, selection).context("in the source")?;
    let (copies, mut lines) = (topics::describe(target, selection)?, Vec::new());
    if sources.is_empty() {
        tool::note("warning: the source shows this user no topic that is selected");
    }
    for (name, described) in sources {
        let problem = described.and_then(|(topic, theirs)| {
            if let Some(Ok(copy)) = copies.get(&name) {
                check_copy(clusters, &topic, copy).map_err(|it| format!("{it:#}"))?;
            }
            match &settings::unsupported(&theirs)[..] {
                [] => Ok(()),
                unsupported => Err(format!("the unsupported {}", unsupported.join(", "))),
            }
        });
        lines.extend(problem.err().map(|problem| format!("topic {name}: {problem}")));
    }
    Ok(lines)
}

fn check_copy(
    clusters: &mut Clusters,
    source: &Topic,
    (copy, ours): &(Topic, Settings),
) -> Result<()> {
    settings::check_origin(&clusters.source_id, source, ours)?;
    match settings::is_active(ours) {
        true => topics::refuse_extra_partitions(source, copy),
        false => tails::check_open_copy(clusters, (source, copy), None).map(drop),
    }
}

fn of_passwords(source: &mut Client, target: &mut Client) -> Result<Option<String>> {
    let users = |client: &mut Client| {
        let passwords = client.security_admin().passwords();
        seen(passwords.map(|all| all.into_iter().map(|it| it.0).collect::<BTreeSet<_>>()))
    };
    let Seen::Is(mut missing) = users(source).context("in the source")? else {
        return Ok(Some("any SCRAM passwords; the source does not let this user list them".into()));
    };
    if let Seen::Is(known) = users(target)? {
        missing.retain(|user| !known.contains(user));
    }
    Ok((!missing.is_empty()).then(|| {
        let users = tool::commas(&missing);
        format!("the SCRAM passwords of {users}; add them with `corelane users --add`")
    }))
}

fn of_acls(source: &mut Client, target: &mut Client) -> Result<Vec<String>> {
    let theirs = access::acls_of(source).context("in the source")?;
    Ok(match (theirs, access::acls_of(target)?) {
        (Seen::Denied, _) => vec!["ACLs; allow this user Describe on the source's cluster".into()],
        (Seen::Is(_), Seen::Disabled) => {
            vec!["ACLs, so every user may do everything here; set authorizer.class.name".into()]
        }
        (Seen::Is(theirs), Seen::Is(ours)) => {
            let only_here = ours.difference(&theirs);
            only_here.map(|acl| format!("the absence of {acl}, which stays here")).collect()
        }
        _ => Vec::new(),
    })
}

fn of_quotas(source: &mut Client) -> Result<Vec<String>> {
    let Seen::Is(quotas) = seen(source.security_admin().quotas()).context("in the source")? else {
        return Ok(vec!["quotas; allow this user DescribeConfigs on the source's cluster".into()]);
    };
    let unsupported = quotas.iter().filter(|(entity, key, _)| !access::is_supported(entity, key));
    let line = unsupported.map(|(entity, key, _)| match entity.parts().next() {
        Some(_) => format!("the unsupported quota {key} of {entity}"),
        None => format!("the unsupported quota {key} of an address"),
    });
    Ok(line.collect())
}
