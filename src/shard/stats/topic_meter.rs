//! What one shard's connections have written to a topic and read from it.

use std::cell::RefCell;

use super::tally::Tally;

pub struct TopicMeter {
    pub(super) name: String,
    pub(super) tally: RefCell<Tally>,
}
