//! What one shard's connections have written to a topic and read from it.

use std::cell::RefCell;
use std::rc::Rc;

use super::tally::Tally;

pub struct TopicMeter {
    pub name: Rc<str>,
    pub(super) tally: RefCell<Tally>,
}
