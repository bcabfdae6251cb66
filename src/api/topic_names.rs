//! What Kafka's requests assume about a topic from its name alone.

pub const LEGAL_NAMES: &str =
    "A topic's name has 1 to 249 ASCII letters, digits, '.', '_' or '-', and is not '.' or '..'.";

pub fn is_legal(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= 249
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

pub fn is_internal(name: &str) -> bool {
    matches!(name, "__consumer_offsets" | "__transaction_state" | "__share_group_state")
}
