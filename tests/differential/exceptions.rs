//! Every difference that is meant. `docs/compatibility.md` gives the reason under the same name.

use crate::compare::ABSENT;
use crate::side::OUTCOME;

/// All but the name are patterns. A difference is let pass only if both answers are as stated.
pub struct Exception {
    pub name: &'static str,
    /// As `Request: case`.
    pub case: &'static str,
    /// If this is the outcome, the rest of the reply is not compared.
    pub field: &'static str,
    pub kafka: &'static str,
    pub corelane: &'static str,
}

const fn outcome(name: &'static str, case: &'static str, answers: [&'static str; 2]) -> Exception {
    field(name, case, OUTCOME, answers)
}

const fn field(
    name: &'static str,
    case: &'static str,
    field: &'static str,
    [kafka, corelane]: [&'static str; 2],
) -> Exception {
    Exception { name, case, field, kafka, corelane }
}

const BROKER: &str = "DescribeConfigs: every broker setting";
const SESSION: &str = "`broker.session.timeout.ms`, `broker.heartbeat.interval.ms`";
const HEARTBEAT: &str = "`group.consumer.heartbeat.interval.ms`, `group.share.heartbeat.interval.ms` and their minimums";
const FIXED_KEYS: &str = "*[listener.security.protocol.map].read_only|*[log.cleaner.backoff.ms].read_only|\
                          *[max.connection*].read_only|*[producer.id.expiration.ms].read_only";

#[rustfmt::skip]
pub const EXCEPTIONS: &[Exception] = &[
    field("`flush.messages`", "*", "*[flush.messages]*.value", ["\"9223372036854775807\"", "\"1\""]),
    field("`flush.messages`", BROKER, "*[log.flush.interval.messages].value", ["\"9223372036854775807\"", "\"1\""]),
    field(SESSION, BROKER, "*[broker.session.timeout.ms].value", ["\"9000\"", "\"2000\""]),
    field(SESSION, BROKER, "*[broker.heartbeat.interval.ms].value", ["\"2000\"", "\"500\""]),
    field(HEARTBEAT, "DescribeConfigs: *", "*heartbeat.interval.ms]*.value", ["\"5000\"", "\"1000\""]),
    field(HEARTBEAT, "ConsumerGroupHeartbeat: *|ShareGroupHeartbeat: *", "heartbeat_interval_ms", ["5000", "*"]),
    field("`node.id`", "DescribeConfigs: the broker", "*[node.id].synonyms[1].*", [ABSENT, "*"]),
    field("`min.insync.replicas`", "*", "*[min.insync.replicas]*source", ["3", "5"]),
    field("`min.insync.replicas`", "*", "*[min.insync.replicas].synonyms[1].*", ["*", ABSENT]),
    field("`min.insync.replicas`", "DescribeConfigs: all brokers", "*[min.insync.replicas]*", ["*", ABSENT]),

    field("Explained errors", "*", "*error_message", ["None|\"\"", "<text>"]),
    field("Whole batches", "Fetch: *", "*.cut_off_batch", ["present", ABSENT]),

    outcome("Unanswered requests", "Produce: null records", ["Silent", "InvalidRecord"]),
    outcome("Unanswered requests", "AlterConfigs: a topic twice", ["Silent", "InvalidRequest"]),
    field("Lengths below -1", "Fetch: *length of -2*", "*.payload", ["b'*", "<rebuilt>"]),
    field("Spare bytes", "Fetch: *spare byte* after *", "*.payload", ["* bytes, crc *", "<rebuilt>"]),
    field("Spare bytes", "Fetch: *spare byte* after *", "*].records", ["*SpareBytes*", "*b'k'*b'v'*Ok(())"]),
    field("Surrogates", "OffsetFetch: after a surrogate", "*.metadata", ["\"\u{fffd}a\"", "\"\u{fffd}\u{fffd}\u{fffd}a\""]),
    field("Wrong inner offsets", "Fetch: *inner offset*", "*.payload", ["b'*", "<rebuilt>"]),
    field("Wrong inner offsets", "Fetch: *inner offset*", "*].records", ["[(19, *(24, *|[(21, *(21, *", "[(19, *b'k'*b'v'*(20, *|[(21, *b'k'*b'v'*(22, *"]),
    field("An emptied log", "ListOffsets: after a deletion before -1, time -3", "*.offset", ["7", "-1"]),
    field("An emptied log", "ListOffsets: after a deletion before -1, time -3", "*.timestamp|*.leader_epoch", ["*", "-1"]),
    outcome("A quorum that can always change", "RemoveRaftVoter: a stranger", ["UnsupportedVersion", "VoterNotFound"]),
    field("A quorum that can always change", "DescribeQuorum: *", "*.replica_directory_id", ["00000000-*", "<uuid *"]),
    outcome("Controllers do not register", "UnregisterController: a stranger", ["ControllerIdNotRegistered", "Ok"]),
    field("A granted update", "UpdateFeatures: the present levels", "results[*].error_message", ["<text>", "None"]),
    outcome("Brokers with replicas", "UnregisterBroker: the only broker", ["Ok", "InvalidRequest"]),
    field("A static member's new topics", "JoinGroup: an instance with another topic", "generation_id|leader|members[*|skip_assignment", ["*", "*"]),
    outcome("A commit after an abort", "EndTxn: the other outcome|EndTxn: a commit after its timeout", ["InvalidTxnState", "ProducerFenced"]),
    outcome("A share consumer's missing topic", "ShareFetch: a missing topic|ShareAcknowledge: a missing topic", ["UnknownServerError", "UnknownTopicId"]),
    field("A share group's start", "DescribeShareGroupOffsets: all|DescribeShareGroupOffsets: one partition", "*.start_offset", ["0", "3"]),
    field("A share group's start", "DescribeShareGroupOffsets: when all is finished", "*.start_offset", ["7", "9"]),
    field("A partition twice", "Produce: a partition twice", "*[1'].*", [ABSENT, "*"]),

    field("Fewer requests", "ApiVersions: *", "api_keys[*", ["*", ABSENT]),
    field("Fewer requests", "ApiVersions: *", "*features[*", ["*", "*"]),
    field("Fewer requests", "ApiVersions: *", "finalized_features_epoch", ["*", "*"]),
    field("Fewer settings", "*", "*[local.retention.*].synonyms*|*[remote.copy.lag.*].synonyms*", ["*", ABSENT]),
    field("Fixed settings", BROKER, FIXED_KEYS, ["false", "true"]),
    field("Own settings", BROKER, "*[shard.*]*|*[io.backend]*|*[http.*]*|*[replica.straggler.time.max.ms]*|*[log.dir.reserved.bytes]*|*[log.dir.stall.timeout.ms]*", [ABSENT, "*"]),
    field("Own settings", BROKER, "*[group.consumer.regex.refresh.interval.ms]*|*[balancer.*]*", [ABSENT, "*"]),
    field("Older versions", "ApiVersions: *", "api_keys[24].max_version", ["5", "3"]),
];
