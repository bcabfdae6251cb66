//! Finds what is wrong with a pair of transcripts.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::ApiKey;

use crate::exceptions::{EXCEPTIONS, Exception};
use crate::side::{Exchange, OUTCOME, Plan, Transcript};

const DOCS: &str = include_str!("../../docs/compatibility.md");
/// By a lone Kafka node with a fixed quorum.
const NEVER_GRANTED: [ApiKey; 3] =
    [ApiKey::AddRaftVoter, ApiKey::RemoveRaftVoter, ApiKey::UnregisterController];
const FIELDS_SHOWN: usize = 5;
pub const ABSENT: &str = "absent";

pub fn problems(plan: &Plan, kafka: &Transcript, corelane: &Transcript) -> Vec<String> {
    let mut problems = Vec::new();
    for (name, transcript) in [("Kafka", kafka), ("Corelane", corelane)] {
        let scenarios = transcript.broken_off.iter();
        problems.extend(scenarios.map(|scenario| format!("{scenario} broke off on {name}")));
    }
    let mut met = BTreeSet::new();
    problems.extend(differences(kafka, corelane, &mut met));
    for (at, Exception { name, case, field, .. }) in EXCEPTIONS.iter().enumerate() {
        if !met.contains(&at) {
            problems.push(format!("the exception {name:?} is not needed for {case:?}, {field}"));
        }
        if !DOCS.contains(&format!("| {name} |")) {
            problems.push(format!("docs/compatibility.md does not list {name:?}"));
        }
    }
    problems.extend(gaps(plan, kafka));
    problems
}

/// Every advertised version must get a request that Kafka grants and one that it refuses.
fn gaps(plan: &Plan, kafka: &Transcript) -> Vec<String> {
    let kind = |e: &Exchange| (e.key as i16, e.version, e.reply[OUTCOME] == "Ok");
    let well_formed = kafka.exchanges.iter().filter(|e| e.scenario != "bodiless");
    let sent: BTreeSet<_> = well_formed.map(kind).collect();
    let mut gaps = Vec::new();
    for (&number, versions) in &plan.versions {
        let key = ApiKey::try_from(number).unwrap();
        for version in versions.clone() {
            let is_off = NEVER_GRANTED.contains(&key) || version < key.valid_versions().min;
            if !is_off && !sent.contains(&(number, version, true)) {
                gaps.push(format!("no case sends a valid {key:?} at v{version}"));
            }
            if can_be_refused(key, version) && !sent.contains(&(number, version, false)) {
                gaps.push(format!("no case sends an invalid {key:?} at v{version}"));
            }
        }
    }
    gaps
}

/// To the others a lone Kafka node says yes whatever they ask, so only malformed ones are invalid.
fn can_be_refused(key: ApiKey, version: i16) -> bool {
    use ApiKey::*;
    !matches!(
        (key, version),
        (OffsetFetch | ListGroups | DescribeLogDirs | ListPartitionReassignments, _)
            | (ApiVersions, ..3)
            | (DescribeGroups, ..6)
            | (ListTransactions, ..2)
            | (FindCoordinator | DescribeCluster, 0)
    )
}

/// One entry for each case that differs, with its first occurrence in full.
fn differences(kafka: &Transcript, ours: &Transcript, met: &mut BTreeSet<usize>) -> Vec<String> {
    let mut found = BTreeMap::<_, (String, BTreeSet<i16>)>::new();
    let mut ours = by_scenario(ours);
    for (scenario, theirs) in by_scenario(kafka) {
        let ours = ours.remove(scenario).unwrap_or_default();
        for (step, (theirs, ours)) in theirs.iter().zip(ours).enumerate() {
            let is_same_request = theirs.request == ours.request;
            let mut lines = match is_same_request {
                true => differing_fields(theirs, ours, met),
                false => vec!["the requests differ, so the scenario ends here".into()],
            };
            if !lines.is_empty() {
                lines.truncate(FIELDS_SHOWN);
                let text =
                    format!("first in {scenario}, step {step}\n    {}", lines.join("\n    "));
                let kind = (ours.key as i16, format!("{:?}: {}", ours.key, ours.case));
                found.entry(kind).or_insert((text, BTreeSet::new())).1.insert(ours.version);
            }
            if !is_same_request {
                break;
            }
        }
    }
    let entries = found.into_iter();
    entries
        .map(|((_, case), (text, versions))| format!("{case}, at {versions:?}, {text}"))
        .collect()
}

fn by_scenario(transcript: &Transcript) -> BTreeMap<&str, Vec<&Exchange>> {
    let mut scenarios = BTreeMap::<_, Vec<_>>::new();
    for exchange in &transcript.exchanges {
        scenarios.entry(exchange.scenario.as_str()).or_default().push(exchange);
    }
    scenarios
}

fn differing_fields(
    kafka: &Exchange,
    corelane: &Exchange,
    met: &mut BTreeSet<usize>,
) -> Vec<String> {
    let case = format!("{:?}: {}", corelane.key, corelane.case);
    let exceptions = || EXCEPTIONS.iter().enumerate().filter(|(_, e)| matches(e.case, &case));
    let answers = |path: &str| {
        [kafka, corelane].map(|side| side.reply.get(path).map_or(ABSENT, String::as_str))
    };
    let mut is_excepted = |path: &str| {
        let [theirs, ours] = answers(path);
        let fits = |e: &Exception| {
            matches(e.field, path) && matches(e.kafka, theirs) && matches(e.corelane, ours)
        };
        exceptions().find(|(_, exception)| fits(exception)).map(|(at, _)| met.insert(at)).is_some()
    };
    let line = |path: &str| {
        let [theirs, ours] = answers(path);
        format!("{path}: Kafka {theirs:.200}, Corelane {ours:.200}")
    };
    let [theirs, ours] = answers(OUTCOME);
    if theirs != ours && is_excepted(OUTCOME) {
        return Vec::new();
    }
    let paths: BTreeSet<_> = kafka.reply.keys().chain(corelane.reply.keys()).collect();
    let mut paths: Vec<_> = paths.into_iter().map(String::as_str).collect();
    paths.retain(|path| answers(path)[0] != answers(path)[1] && !is_excepted(path));
    paths.sort_by_key(|path| *path != OUTCOME);
    paths.into_iter().map(line).collect()
}

/// In `pattern`, `*` stands for any text and `|` separates alternatives.
fn matches(pattern: &str, text: &str) -> bool {
    pattern.split('|').any(|pattern| match pattern.split_once('*') {
        None => pattern == text,
        Some((start, pattern)) => text.strip_prefix(start).is_some_and(|text| {
            (0..=text.len()).any(|at| text.get(at..).is_some_and(|rest| matches(pattern, rest)))
        }),
    })
}
