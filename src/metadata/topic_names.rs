//! What Kafka assumes about a topic from its name alone.

use kafka_protocol::ResponseError;

use super::Refusal;

/// Kafka's limit, which leaves room in a file name for the partition's number.
pub const BYTES_MAX: usize = 249;
/// Kafka keeps its metadata in partition 0 of this topic.
pub const METADATA_TOPIC: &str = "__cluster_metadata";

pub fn check(name: &str) -> Result<(), Refusal> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let message = if matches!(name, "" | "." | "..") {
        "A topic's name cannot be empty, '.' or '..'.".to_owned()
    } else if let Some(illegal) = name.chars().find(|&c| !is_legal(c)) {
        format!(
            "A topic's name cannot hold {illegal:?}. Use ASCII letters, digits, '.', '_' and '-'."
        )
    } else if name.len() > BYTES_MAX {
        format!("A topic's name may have {BYTES_MAX} characters at most, not {}.", name.len())
    } else {
        return Ok(());
    };
    Err(Refusal { error: ResponseError::InvalidTopicException, message })
}

pub fn is_legal(name: &str) -> bool {
    check(name).is_ok()
}

/// The error for a name that no topic has.
pub fn missing(name: &str) -> ResponseError {
    check(name).map_or_else(|refusal| refusal.error, |()| ResponseError::UnknownTopicOrPartition)
}

pub fn is_internal(name: &str) -> bool {
    matches!(name, "__consumer_offsets" | "__transaction_state" | "__share_group_state")
}
