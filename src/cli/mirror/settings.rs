//! Which of a topic's settings its copy gets.

use anyhow::{Result, bail, ensure};

use crate::client::Topic;
use crate::client::admin::Settings;
use crate::config::{mirror, validate_topic_configs};
use crate::ids::TopicId;

/// These decide which records a topic holds. So where the clusters' defaults differ, the copy gets
/// the source's as its own setting.
const INHERITED: [&str; 9] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

/// Such a key means something only in the cluster that has it.
fn is_local(key: &str) -> bool {
    mirror::KEYS.contains(&key) || key.ends_with(".throttled.replicas")
}

fn is_supported(key: &str, value: &str) -> bool {
    validate_topic_configs(&[(key.into(), value.into())].into()).is_ok()
}

fn own(settings: &Settings) -> impl Iterator<Item = (&String, &String)> {
    let own = settings.iter().filter(|(key, setting)| setting.is_own && !is_local(key));
    own.map(|(key, setting)| (key, &setting.value))
}

/// Each as `key=value`.
pub fn unsupported(source: &Settings) -> Vec<String> {
    let unsupported = own(source).filter(|(key, value)| !is_supported(key, value));
    unsupported.map(|(key, value)| format!("{key}={value}")).collect()
}

/// The value of `mirror.source` for a copy of `topic`.
pub fn origin(cluster_id: &str, topic: &Topic) -> String {
    format!("{cluster_id}/{}", TopicId(topic.id))
}

pub fn of_new_copy(origin: String) -> Vec<(String, String)> {
    vec![(mirror::SOURCE.into(), origin), (mirror::ACTIVE.into(), "true".into())]
}

pub fn is_active(copy: &Settings) -> bool {
    copy.get(mirror::ACTIVE).is_some_and(|setting| setting.value == "true")
}

/// The id of the cluster that a topic was copied from.
pub fn source_cluster(copy: &Settings) -> Option<&str> {
    Some(copy.get(mirror::SOURCE)?.value.rsplit_once('/')?.0)
}

pub fn is_copy_from(cluster_id: &str, copy: &Settings) -> bool {
    source_cluster(copy) == Some(cluster_id)
}

/// Fails unless the topic with the settings `copy` was made from `source`.
pub fn check_origin(cluster_id: &str, source: &Topic, copy: &Settings) -> Result<()> {
    const REMEDY: &str = "delete it here, or leave it out with --exclude-topic";
    let Some(known) = copy.get(mirror::SOURCE) else {
        bail!("this cluster has a topic of that name, which is no mirror; {REMEDY}");
    };
    ensure!(is_copy_from(cluster_id, copy), "it was copied from another cluster; {REMEDY}");
    ensure!(
        known.value == origin(cluster_id, source),
        "the source has deleted it and created it again, and the copy is of the old one; {REMEDY}"
    );
    Ok(())
}

/// What to set on the copy, and what to delete.
pub fn edits(source: &Settings, copy: &Settings) -> Vec<(String, Option<String>)> {
    let is_copied = |key: &str| {
        source.get(key).is_some_and(|it| {
            (it.is_own || INHERITED.contains(&key))
                && !is_local(key)
                && is_supported(key, &it.value)
        })
    };
    let differing = source.iter().filter(|&(key, theirs)| {
        let ours = copy.get(key).filter(|ours| ours.is_own || !theirs.is_own);
        ours.is_none_or(|ours| ours.value != theirs.value) && is_copied(key)
    });
    let set = differing.map(|(key, theirs)| (key.clone(), Some(theirs.value.clone())));
    let deleted = own(copy).filter(|(key, _)| !is_copied(key));
    set.chain(deleted.map(|(key, _)| (key.clone(), None))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::admin::Setting;

    /// `key=value` is the topic's own, and `key:value` is a default.
    fn settings(lines: &[&str]) -> Settings {
        let parse = |line: &&str| {
            let ((key, value), is_own) = (line.split_once(['=', ':']).unwrap(), line.contains('='));
            (key.into(), Setting { value: value.into(), is_default: !is_own, is_own })
        };
        lines.iter().map(parse).collect()
    }

    #[test]
    fn a_copy_gets_own_settings_and_the_defaults_that_decide_its_records() {
        let source = settings(&[
            "cleanup.policy:delete",
            "flush.messages:9223372036854775807",
            "leader.replication.throttled.replicas=*",
            "mirror.source=a/b",
            "remote.storage.enable=true",
            "retention.ms:-1",
            "segment.bytes:1073741824",
            "segment.ms=604800000",
        ]);
        let copy = settings(&[
            "cleanup.policy:delete",
            "flush.messages:1",
            "mirror.active=true",
            "mirror.source=c/d",
            "retention.ms:604800000",
            "segment.bytes=2000000",
            "segment.ms:604800000",
        ]);
        let edits =
            edits(&source, &copy).into_iter().map(|(key, value)| format!("{key} {value:?}"));
        assert_eq!(
            edits.collect::<Vec<_>>(),
            ["retention.ms Some(\"-1\")", "segment.ms Some(\"604800000\")", "segment.bytes None"]
        );
        assert_eq!(unsupported(&source), ["remote.storage.enable=true"]);
    }
}
