//! Which topics a consumer reads.

use kafka_protocol::ResponseError;
use regex_lite::Regex;

use super::{Client, Result, Topic};

#[derive(Clone, Debug)]
pub enum Subscription {
    Topic(String),
    /// Internal topics never match, as in Kafka.
    Matching(Regex),
}

impl Subscription {
    /// The subscribed topics that exist now, by name. It is an error if a named topic does not.
    pub fn topics(&self, client: &mut Client) -> Result<Vec<Topic>> {
        match self {
            Self::Topic(name) => Ok(vec![client.topic(name)?]),
            Self::Matching(pattern) => {
                let mut topics = client.topics()?;
                topics.retain(|topic| !topic.is_internal && pattern.is_match(&topic.name));
                Ok(topics)
            }
        }
    }

    /// The topic names to send to a group, including a named topic that does not exist yet.
    pub(super) fn names(&self, client: &mut Client) -> Result<Vec<String>> {
        match (self, self.topics(client)) {
            (Self::Topic(name), Err(error))
                if error.code() == Some(ResponseError::UnknownTopicOrPartition) =>
            {
                Ok(vec![name.clone()])
            }
            (_, topics) => Ok(topics?.into_iter().map(|topic| topic.name).collect()),
        }
    }
}
