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
    /// Those that exist now, by name. A named topic must.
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

    /// What to tell a group.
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
