//! CreateTopics. The controller judges each topic; this checks only the request's own shape.

use kafka_protocol::ResponseError::{
    InvalidConfig, InvalidReplicaAssignment, InvalidRequest, PolicyViolation, TopicAlreadyExists,
    TopicAuthorizationFailed,
};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};

use crate::api::access;
use crate::api::context::{Context, refusal, repeated};
use crate::config::{describe_topic, mirror};
use crate::ids::NodeId;
use crate::metadata::{Action, CreatedTopic, Layout, NewTopic, Refusal, Request, Response};

/// Bounds the reply, in which each topic takes kilobytes. Kafka creates no more partitions than
/// this in one request.
const DESCRIBED_MAX: usize = 10_000;

pub async fn handle(cx: &Context, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let repeated = repeated(request.topics.iter().map(|topic| &topic.name));
    let plans: Vec<_> = request
        .topics
        .iter()
        .filter(|topic| !repeated.contains(&topic.name))
        .map(|topic| (&topic.name, plan(cx, topic)))
        .collect();

    let topics: Vec<_> = plans.iter().filter_map(|(_, plan)| plan.clone().ok()).collect();
    let count = topics.len();
    let ask = Request::CreateTopics { topics, validate_only: request.validate_only };
    let answers = cx.ask_about_each(ask, count, request.timeout_ms, |response| match response {
        Response::CreateTopics(results) => Some(results),
        _ => None,
    });
    let mut answers = answers.await.into_iter();

    let results = plans.into_iter().enumerate().map(|(position, (name, plan))| {
        let outcome = plan.and_then(|plan| {
            let created = answers.next().expect("there is an answer for each topic asked about")?;
            Ok(success(cx, &plan, &created, position < DESCRIBED_MAX))
        });
        outcome.unwrap_or_else(failure).with_name(name.clone())
    });
    let repeats = repeated.iter().map(|&name| {
        failure(refusal(InvalidRequest, "The request names this topic more than once."))
            .with_name(name.clone())
    });
    CreateTopicsResponse::default().with_topics(results.chain(repeats).collect())
}

fn plan(cx: &Context, topic: &CreatableTopic) -> Result<NewTopic, Refusal> {
    cx.require_here_or_on_cluster(Action::CREATE, access::topic(&topic.name))?;
    if topic.configs.iter().any(|config| mirror::KEYS.contains(&config.name.as_str())) {
        cx.require(Action::ALTER, access::CLUSTER)?;
    }
    new_topic(topic).map_err(|fault| first_fault(cx, topic, fault))
}

/// `TOPIC_ALREADY_EXISTS` takes precedence over any other error in the topic's entry.
fn first_fault(cx: &Context, topic: &CreatableTopic, fault: Refusal) -> Refusal {
    match cx.broker.image().topic_named(&topic.name) {
        Some(found) => {
            refusal(TopicAlreadyExists, format!("Topic '{}' already exists.", found.name))
        }
        None => fault,
    }
}

fn new_topic(topic: &CreatableTopic) -> Result<NewTopic, Refusal> {
    let configs = topic.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => {
            let message = format!("Give {:?} a value, or leave it out.", clip(&config.name));
            Err(refusal(InvalidConfig, message))
        }
    });
    let configs = configs.collect::<Result<_, _>>()?;
    Ok(NewTopic { name: topic.name.to_string(), layout: layout(topic)?, configs })
}

/// Keeps a message that quotes `text` within the protocol's limit on a string.
fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

fn layout(topic: &CreatableTopic) -> Result<Layout, Refusal> {
    let partitions = Some(topic.num_partitions).filter(|&count| count != -1);
    let replication_factor = Some(topic.replication_factor).filter(|&factor| factor != -1);
    if topic.assignments.is_empty() {
        return Ok(Layout::Spread { partitions, replication_factor });
    }
    if partitions.is_some() || replication_factor.is_some() {
        let message = "With an assignment, the partition count and replication factor must be -1.";
        return Err(refusal(InvalidRequest, message));
    }
    let mut assignments: Vec<_> = topic.assignments.iter().collect();
    assignments.sort_by_key(|assignment| assignment.partition_index);
    if assignments.iter().zip(0..).any(|(assignment, index)| assignment.partition_index != index) {
        let message = "The assignment must list each partition once, numbered from 0 without gaps.";
        return Err(refusal(InvalidReplicaAssignment, message));
    }
    let replicas = assignments.iter().map(|a| a.broker_ids.iter().map(|id| NodeId(id.0)).collect());
    Ok(Layout::Assigned(replicas.collect()))
}

fn success(
    cx: &Context,
    plan: &NewTopic,
    created: &CreatedTopic,
    has_room: bool,
) -> CreatableTopicResult {
    let result =
        CreatableTopicResult::default().with_topic_id(created.id.0).with_error_message(None);
    if !cx.may(Action::DESCRIBE_CONFIGS, access::topic(&plan.name)) {
        return result.with_topic_config_error_code(TopicAuthorizationFailed.code());
    }
    if !has_room {
        return result.with_topic_config_error_code(PolicyViolation.code());
    }
    let defaults = &cx.broker.image().topic_defaults(cx.broker.config());
    let mut settings = describe_topic(defaults, &plan.configs, created.replication_factor as usize);
    settings.sort_by_key(|setting| setting.name);
    let configs = settings.into_iter().map(|setting| {
        // This is the only reply in which Kafka repeats a value exactly as the client wrote it.
        let value = plan.configs.get(setting.name).cloned().or(setting.value);
        CreatableTopicConfigs::default()
            .with_name(setting.name.into())
            .with_value(value.map(Into::into))
            .with_read_only(setting.read_only)
            .with_config_source(setting.source as i8)
    });
    result
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.replication_factor)
        .with_configs(Some(configs.collect()))
}

fn failure(refusal: Refusal) -> CreatableTopicResult {
    CreatableTopicResult::default()
        .with_error_code(refusal.error.code())
        .with_error_message(Some(refusal.message.into()))
}

#[cfg(test)]
mod tests {
    use kafka_protocol::ResponseError;
    use kafka_protocol::messages::create_topics_request::{
        CreatableReplicaAssignment, CreatableTopicConfig,
    };
    use kafka_protocol::messages::{ApiKey, BrokerId, TopicName};

    use super::*;
    use crate::api::fake::{Fake, ORDERS, versions};

    fn topic(name: &'static str) -> CreatableTopic {
        CreatableTopic::default()
            .with_name(TopicName(name.into()))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
    }

    fn configured(name: &'static str, value: Option<&'static str>) -> CreatableTopic {
        let config = CreatableTopicConfig::default().with_name("max.message.bytes".into());
        topic(name).with_configs(vec![config.with_value(value.map(Into::into))])
    }

    fn assigned(partitions: &[i32]) -> CreatableTopic {
        let assign = |&index| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(vec![BrokerId(10 + index)])
        };
        topic("assigned").with_assignments(partitions.iter().map(assign).collect())
    }

    fn codes(response: &CreateTopicsResponse) -> Vec<(&str, i16)> {
        response.topics.iter().map(|topic| (topic.name.as_str(), topic.error_code)).collect()
    }

    #[test]
    fn each_topic_gets_its_own_answer() {
        for version in versions(ApiKey::CreateTopics) {
            let fake = Fake::new();
            fake.will_answer(Response::CreateTopics(vec![
                Err(refusal(ResponseError::TopicAlreadyExists, "exists")),
                Ok(CreatedTopic { id: ORDERS, partitions: 6, replication_factor: 3 }),
            ]));
            let (null, new) = (configured("null", None), configured("new", Some("+77")));
            let topics = vec![topic("twice"), topic("old"), null, new, topic("twice")];
            let request =
                CreateTopicsRequest::default().with_topics(topics).with_validate_only(true);
            let response = fake.call(version, handle, request);

            assert_eq!(codes(&response), [("old", 36), ("null", 40), ("new", 0), ("twice", 42)]);
            assert!(matches!(
                &fake.asked()[..],
                [Request::CreateTopics { topics, validate_only: true }] if topics.len() == 2
            ));
            if version >= 5 {
                let new = &response.topics[2];
                assert_eq!((new.num_partitions, new.replication_factor), (6, 3));
                let setting = |name: &str| {
                    let found = new.configs.iter().flatten().find(|c| c.name == *name).unwrap();
                    (found.value.as_deref(), found.config_source)
                };
                assert_eq!(setting("max.message.bytes"), (Some("+77"), 1));
                assert_eq!(setting("min.insync.replicas"), (Some("2"), 5));
            }
        }
    }

    #[test]
    fn a_huge_request_is_carried_out_but_not_all_of_it_is_described() {
        let (fake, count) = (Fake::new(), DESCRIBED_MAX + 1);
        let created = CreatedTopic { id: ORDERS, partitions: 1, replication_factor: 1 };
        fake.will_answer(Response::CreateTopics(vec![Ok(created); count]));
        let numbered = |number: usize| topic("").with_name(TopicName(number.to_string().into()));
        let request =
            CreateTopicsRequest::default().with_topics((0..count).map(numbered).collect());
        let last = fake.call(7, handle, request).topics.split_off(count - 2);
        let errors: Vec<_> =
            last.iter().map(|it| (it.error_code, it.topic_config_error_code)).collect();
        assert_eq!(errors, [(0, 0), (0, PolicyViolation.code())]);
    }

    #[test]
    fn an_assignment_is_put_in_order_and_must_be_complete() {
        let ordered = Layout::Assigned(vec![vec![NodeId(10)], vec![NodeId(11)]]);
        assert_eq!(layout(&assigned(&[1, 0])), Ok(ordered));
        let error = |topic| layout(&topic).unwrap_err().error;
        assert_eq!(error(assigned(&[1])), InvalidReplicaAssignment);
        assert_eq!(error(assigned(&[0, 0])), InvalidReplicaAssignment);
        assert_eq!(error(assigned(&[0]).with_num_partitions(1)), InvalidRequest);
    }

    #[test]
    fn that_a_topic_exists_is_told_before_its_other_faults() {
        let request = CreateTopicsRequest::default().with_topics(vec![configured("orders", None)]);
        assert_eq!(codes(&Fake::new().call(7, handle, request)), [("orders", 36)]);
    }

    #[test]
    fn a_silent_controller_times_every_topic_out() {
        let request = CreateTopicsRequest::default().with_topics(vec![topic("a"), topic("b")]);
        assert_eq!(codes(&Fake::new().call(7, handle, request)), [("a", 7), ("b", 7)]);
    }
}
