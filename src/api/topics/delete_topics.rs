//! DeleteTopics, by name or by id.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{InvalidRequest, UnknownTopicId, UnknownTopicOrPartition};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse, TopicName};
use uuid::Uuid;

use crate::api::access::{self, CLUSTER};
use crate::api::context::{Context, refusal};
use crate::ids::TopicId;
use crate::metadata::{Action, Refusal, Request, Response, TopicRef};

/// A name, an id, or wrongly both or neither.
type Mention = (Option<TopicName>, Uuid);

pub async fn handle(cx: &Context, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let named = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let mut mentions = BTreeMap::<Mention, usize>::new();
    for mention in named.chain(request.topics.into_iter().map(|t| (t.name, t.topic_id))) {
        *mentions.entry(mention).or_default() += 1;
    }
    let (mut results, mut topics, mut asked) = (Vec::new(), Vec::new(), Vec::new());
    for (mention, count) in fold_aliases(cx, mentions) {
        let topic = topic_ref(&mention, count).map_err(|message| refusal(InvalidRequest, message));
        match topic.and_then(|topic| check_access(cx, &topic).map(|()| topic)) {
            Ok(topic) => {
                topics.push(topic);
                asked.push(mention);
            }
            Err(refusal) => results.push(failure(mention, refusal)),
        }
    }
    let ask = Request::DeleteTopics(topics);
    let answers = cx.ask_about_each(ask, asked.len(), request.timeout_ms, |answer| match answer {
        Response::DeleteTopics(results) => Some(results),
        _ => None,
    });
    let answers = answers.await;
    results.extend(asked.into_iter().zip(answers).map(|(mention, answer)| {
        match answer {
            Ok(deleted) => DeletableTopicResult::default()
                .with_name(Some(TopicName(deleted.name.into())))
                .with_topic_id(deleted.id.0),
            Err(refusal) => failure(mention, refusal),
        }
    }));
    DeleteTopicsResponse::default().with_responses(results)
}

fn check_access(cx: &Context, topic: &TopicRef) -> Result<(), Refusal> {
    if cx.may(Action::DELETE, CLUSTER) {
        return Ok(());
    }
    let image = cx.broker.image();
    let name = match topic {
        TopicRef::Name(name) => name.as_str(),
        TopicRef::Id(id) => match image.topics.get(id) {
            Some(topic) => &topic.name,
            None => return Err(refusal(UnknownTopicId, "No topic has this id.")),
        },
    };
    cx.require(Action::DESCRIBE, access::topic(name))?;
    if image.topic_named(name).is_none() && !cx.may(Action::DELETE, access::topic(name)) {
        return Err(refusal(UnknownTopicOrPartition, "No topic has this name."));
    }
    Ok(cx.require(Action::DELETE, access::topic(name))?)
}

/// Turns a topic's name and its id, listed apart, into one mention of both, as Kafka answers them.
fn fold_aliases(cx: &Context, mut mentions: BTreeMap<Mention, usize>) -> BTreeMap<Mention, usize> {
    let image = cx.broker.image();
    let ids: Vec<_> = mentions.keys().filter(|(name, _)| name.is_none()).map(|m| m.1).collect();
    let topics = ids.into_iter().filter_map(|id| image.topics.get(&TopicId(id)));
    for topic in topics.filter(|topic| cx.may(Action::DESCRIBE, access::topic(&topic.name))) {
        let name = Some(TopicName(topic.name.to_string().into()));
        if mentions.remove(&(name.clone(), Uuid::nil())).is_some() {
            mentions.remove(&(None, topic.id.0));
            mentions.insert((name, topic.id.0), 1);
        }
    }
    mentions
}

fn topic_ref((name, id): &Mention, count: usize) -> Result<TopicRef, &'static str> {
    match (name, id.is_nil()) {
        (None, true) => Err("Give the topic's name or its id."),
        (Some(_), false) => Err("Give the topic's name or its id, not both."),
        _ if count > 1 => Err("The request names this topic more than once."),
        (Some(name), true) => Ok(TopicRef::Name(name.to_string())),
        (None, false) => Ok(TopicRef::Id(TopicId(*id))),
    }
}

fn failure((name, id): Mention, refusal: Refusal) -> DeletableTopicResult {
    DeletableTopicResult::default()
        .with_name(name)
        .with_topic_id(id)
        .with_error_code(refusal.error.code())
        .with_error_message(Some(refusal.message.into()))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::ResponseError::UnknownTopicOrPartition;
    use kafka_protocol::messages::ApiKey;
    use kafka_protocol::messages::delete_topics_request::DeleteTopicState;

    use super::*;
    use crate::api::fake::{Fake, ORDERS, versions};
    use crate::metadata::DeletedTopic;

    fn request(mentions: &[(Option<&'static str>, Uuid)]) -> DeleteTopicsRequest {
        let topics = mentions.iter().map(|&(name, id)| {
            let name = name.map(|name| TopicName(name.into()));
            DeleteTopicState::default().with_name(name).with_topic_id(id)
        });
        DeleteTopicsRequest::default().with_topics(topics.collect()).with_timeout_ms(1000)
    }

    fn results(response: &DeleteTopicsResponse) -> Vec<(Option<&str>, i16)> {
        let topics = response.responses.iter();
        topics.map(|t| (t.name.as_ref().map(|name| name.as_str()), t.error_code)).collect()
    }

    fn deleted() -> Result<DeletedTopic, Refusal> {
        Ok(DeletedTopic { id: ORDERS, name: "orders".into() })
    }

    #[test]
    fn each_name_gets_one_answer() {
        for version in versions(ApiKey::DeleteTopics) {
            let fake = Fake::new();
            let unknown = Err(refusal(UnknownTopicOrPartition, "unknown"));
            fake.will_answer(Response::DeleteTopics(vec![unknown, deleted()]));
            let names = ["twice", "orders", "absent", "twice"].map(|name| TopicName(name.into()));
            let request = DeleteTopicsRequest::default()
                .with_topic_names(names.to_vec())
                .with_timeout_ms(1000);
            assert_eq!(
                results(&fake.call(version, handle, request)),
                [(Some("twice"), 42), (Some("absent"), 3), (Some("orders"), 0)]
            );
        }
    }

    #[test]
    fn deleting_by_id_reports_the_name() {
        let fake = Fake::new();
        fake.will_answer(Response::DeleteTopics(vec![deleted()]));
        let response = fake.call(6, handle, request(&[(None, ORDERS.0)]));
        assert_eq!(results(&response), [(Some("orders"), 0)]);
        assert_eq!(fake.asked(), [Request::DeleteTopics(vec![TopicRef::Id(ORDERS)])]);
    }

    #[test]
    fn an_ambiguous_mention_deletes_nothing() {
        let (orders, nil) = (Some("orders"), Uuid::nil());
        let cases: [&[_]; 3] =
            [&[(None, nil)], &[(orders, ORDERS.0)], &[(orders, nil), (None, ORDERS.0)]];
        for mentions in cases {
            let fake = Fake::new();
            assert_eq!(results(&fake.call(6, handle, request(mentions))), [(mentions[0].0, 42)]);
            assert_eq!(fake.asked(), []);
        }
    }
}
