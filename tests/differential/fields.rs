//! Flattens a message into named fields. Everything that two nodes may say differently without it
//! being a difference is evened out here, and nowhere else.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use corelane::wire::batch::{self, HEADER_BYTES};
use corelane::wire::records::for_each_record;
use kafka_protocol::messages::ApiKey::{self, *};
use uuid::Uuid;

use crate::tree::Tree;

pub type Fields = BTreeMap<String, String>;

/// The lists that Kafka fills from a hash table, or shuffles. Their items are compared by name.
const UNORDERED: &[(ApiKey, &[&str])] = &[
    (Produce, &["responses", "partition_responses"]),
    (ListOffsets, &["topics", "partitions"]),
    (Metadata, &["topics", "partitions"]),
    (ApiVersions, &["api_keys", "supported_features", "finalized_features"]),
    (CreateTopics, &["topics", "configs"]),
    (DeleteTopics, &["responses"]),
    (DeleteRecords, &["topics", "partitions"]),
    (DescribeConfigs, &["configs"]),
    (AlterReplicaLogDirs, &["results", "partitions"]),
    (DescribeLogDirs, &["topics", "partitions"]),
    (OffsetFetch, &["topics", "partitions"]),
    (JoinGroup, &["members"]),
    (DescribeGroups, &["groups", "members"]),
    (ConsumerGroupDescribe, &["groups", "members"]),
    (ShareGroupDescribe, &["groups", "members"]),
    (UpdateFeatures, &["results"]),
    (ListConfigResources, &["config_resources"]),
    (ListGroups, &["groups"]),
    (DeleteGroups, &["results"]),
    (AddPartitionsToTxn, &["results_by_topic_v3_and_below", "results_by_partition"]),
    (WriteTxnMarkers, &["topics", "partitions"]),
    (ListTransactions, &["transaction_states"]),
    (DescribeAcls, &["resources", "acls"]),
    (DeleteAcls, &["matching_acls"]),
    (DescribeClientQuotas, &["entity", "values"]),
    (AlterClientQuotas, &["entity"]),
    (DescribeUserScramCredentials, &["results", "credential_infos"]),
    (AlterUserScramCredentials, &["results"]),
];

/// The fields that tell the items of a list apart.
const NAMING: &[&str] = &[
    "name",
    "topic_name",
    "topic_id",
    "index",
    "partition_index",
    "api_key",
    "group_id",
    "member_id",
    "resource_name",
    "principal",
    "entity_type",
    "key",
    "user",
    "mechanism",
    "transactional_id",
];

const UUID_LENGTH: usize = 36;

/// What one node has drawn and been sent so far.
pub struct Normaliser {
    ports: [u16; 2],
    started_ms: i64,
    /// For each kind of id, the values in the order of their first appearance.
    ids: BTreeMap<&'static str, Vec<String>>,
    /// The batches that were produced, to tell which come back untouched.
    produced: BTreeSet<(u32, u32)>,
}

impl Normaliser {
    pub fn new(ports: [u16; 2], started_ms: i64) -> Self {
        Self { ports, started_ms, ids: BTreeMap::new(), produced: BTreeSet::new() }
    }

    /// Starts afresh, so that one difference does not shift the numbers of all later ids.
    pub fn forget(&mut self) {
        self.produced.clear();
        self.ids.retain(|kind, _| *kind == "cluster");
    }

    pub fn fields(&mut self, key: ApiKey, tree: &Tree) -> Fields {
        let mut fields = Fields::new();
        self.flatten(key, ("", ""), tree, &mut fields);
        fields
    }

    fn flatten(&mut self, key: ApiKey, (path, name): (&str, &str), tree: &Tree, out: &mut Fields) {
        match tree {
            Tree::Atom(atom) if is_history(key, name, atom) => {
                out.insert(path.into(), "<positive>".into());
            }
            Tree::Atom(atom) => drop(out.insert(path.into(), self.atom(name, atom))),
            Tree::Bytes(bytes) if name == "records" && matches!(key, Fetch | ShareFetch) => {
                self.batches(path, bytes, out);
            }
            Tree::Bytes(bytes) if name == "records" => {
                self.produced.extend(fingerprint(bytes));
                out.insert(path.into(), digest(bytes));
            }
            Tree::Bytes(bytes) => drop(out.insert(path.into(), digest(bytes))),
            Tree::Struct(fields) => {
                for (name, value) in fields {
                    let path = if path.is_empty() { name } else { &format!("{path}.{name}") };
                    self.flatten(key, (path, name), value, out);
                }
            }
            Tree::List(items) => {
                for (label, item) in self.label(key, name, items) {
                    self.flatten(key, (&format!("{path}[{label}]"), name), item, out);
                }
            }
        }
    }

    fn label<'a>(&self, key: ApiKey, list: &str, items: &'a [Tree]) -> Vec<(String, &'a Tree)> {
        if !UNORDERED.iter().any(|(of, lists)| *of == key && lists.contains(&list)) {
            return items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect();
        }
        let mut named: Vec<_> = items.iter().map(|item| (self.name_of(item), item)).collect();
        named.sort_by_key(|(name, item)| (name.clone(), item.atom("error_code")));
        let mut mentions = BTreeMap::<String, usize>::new();
        for (name, _) in &mut named {
            let earlier = mentions.entry(name.clone()).or_default();
            *name += &"'".repeat(*earlier);
            *earlier += 1;
        }
        named
    }

    fn name_of(&self, item: &Tree) -> String {
        let mut names = NAMING.iter().filter_map(|field| item.atom(field));
        let name = names.find(|name| !matches!(*name, "None" | "\"\"")).unwrap_or_default();
        let name = name.trim_matches('"');
        let Some((stem, id)) = split_uuid(name) else { return name.into() };
        let known = self.ids.get("uuid").and_then(|ids| ids.iter().position(|known| known == id));
        format!("{stem}uuid {known:?}")
    }

    fn id(&mut self, kind: &'static str, value: &str) -> String {
        let ids = self.ids.entry(kind).or_default();
        let number = ids.iter().position(|known| known == value).unwrap_or_else(|| {
            ids.push(value.into());
            ids.len() - 1
        });
        format!("<{kind} {number}>")
    }

    fn atom(&mut self, name: &str, atom: &str) -> String {
        let number = atom.parse::<i64>().ok();
        let is_positive = number.is_some_and(|number| number > 0);
        match name {
            "error_message"
            | "acknowledge_error_message"
            | "batch_index_error_message"
            | "documentation"
                if !matches!(atom, "None" | "\"\"") =>
            {
                "<text>".into()
            }
            "port" if self.ports.iter().any(|&port| number == Some(port.into())) => "<port>".into(),
            "log_dir" | "path" => atom.rsplit('/').next().unwrap().into(),
            "offset_lag" if is_positive => "<positive>".into(),
            "partition_size" | "total_bytes" | "usable_bytes" if is_positive => "<size>".into(),
            "cluster_id" if atom.len() > 20 => self.id("cluster", atom),
            "session_id" if number != Some(0) => self.id("session", atom),
            "producer_id" | "v3_and_below_producer_id" | "producer_id_filters"
                if number >= Some(0) =>
            {
                self.id("producer", atom)
            }
            "log_append_time_ms"
            | "timestamp"
            | "last_timestamp"
            | "transaction_start_time_ms"
            | "last_fetch_timestamp"
            | "last_caught_up_timestamp" => self.time(number.unwrap()),
            _ => match split_uuid(atom.trim_matches('"')) {
                Some((stem, id)) => format!("{stem}{}", self.id("uuid", id)),
                None => atom.into(),
            },
        }
    }

    /// The cases' own timestamps are before the start, or far after it.
    fn time(&self, ms: i64) -> String {
        match ms.saturating_sub(self.started_ms) {
            0..600_000 => "<the node's clock>".into(),
            _ => ms.to_string(),
        }
    }

    fn batches(&mut self, path: &str, mut bytes: &[u8], out: &mut Fields) {
        out.insert(path.into(), "not null".into());
        for (at, (header, batch)) in batch::batches(bytes).enumerate() {
            let mut put = |name: &str, value| out.insert(format!("{path}[{at}].{name}"), value);
            let id = header.producer_id().to_string();
            let id = if header.is_transactional() { self.id("producer", &id) } else { id };
            let producer = (id, header.producer_epoch(), header.base_sequence());
            put("offsets", format!("{}..={}", header.base_offset(), header.last_offset()));
            put("leader_epoch", header.leader_epoch().0.to_string());
            put("attributes", format!("{:?}", &batch[21..23]));
            put("max_timestamp", self.time(header.max_timestamp()));
            put("producer", format!("{producer:?}"));
            put("checksum_holds", batch::checksum_holds(batch).to_string());
            // A node that compresses for itself may get other bytes from the same records.
            let payload = &batch[HEADER_BYTES..];
            let is_as_sent = fingerprint(batch).is_some_and(|print| self.produced.contains(&print));
            put("payload", if is_as_sent { digest(payload) } else { "<rebuilt>".into() });
            let mut records = Vec::new();
            let outcome = for_each_record(batch, |record| {
                let headers = format!("{:?}", record.headers.collect::<Vec<_>>());
                let parts = [record.key, record.value, Some(headers.as_bytes())];
                records.push((
                    record.offset,
                    self.time(record.timestamp),
                    parts.map(|p| p.map(digest)),
                ));
                ControlFlow::Continue(())
            });
            put("records", format!("{records:?} {outcome:?}"));
            bytes = &bytes[batch.len()..];
        }
        if !bytes.is_empty() {
            out.insert(format!("{path}.cut_off_batch"), "present".into());
        }
    }
}

/// Whether it is a number that depends on what a node's quorum has been through, or was given, or on
/// how many steps a share group has taken to assign its partitions.
fn is_history(key: ApiKey, name: &str, atom: &str) -> bool {
    matches!(
        (key, name),
        (DescribeQuorum, "leader_epoch" | "high_watermark" | "log_end_offset" | "port")
            | (
                ShareGroupHeartbeat | ShareGroupDescribe,
                "member_epoch" | "group_epoch" | "assignment_epoch"
            )
    ) && atom.parse::<i64>().is_ok_and(|number| number > 0)
}

/// Checksums of a batch's first timestamp and of its records' bytes.
fn fingerprint(batch: &[u8]) -> Option<(u32, u32)> {
    Some((crc32c::crc32c(batch.get(27..35)?), crc32c::crc32c(batch.get(HEADER_BYTES..)?)))
}

/// Splits off the random id that `text` ends with.
fn split_uuid(text: &str) -> Option<(&str, &str)> {
    let (stem, id) = text.split_at_checked(text.len().checked_sub(UUID_LENGTH)?)?;
    Uuid::try_parse(id).is_ok_and(|id| !id.is_nil()).then_some((stem, id))
}

fn digest(bytes: &[u8]) -> String {
    match bytes.len() {
        ..=24 => format!("b'{}'", bytes.escape_ascii()),
        length => format!("{length} bytes, crc {:08x}", crc32c::crc32c(bytes)),
    }
}
