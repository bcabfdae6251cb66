//! CreatePartitions.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use crate::api::access;
use crate::api::context::{Context, code_and_message, refusal, repeated};
use crate::ids::NodeId;
use crate::ids::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::metadata::{Action, NewPartitions, Request};

pub async fn handle(cx: &Context, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let repeats = repeated(request.topics.iter().map(|topic| &topic.name));
    let mut seen = BTreeSet::new();
    let mut topics: Vec<_> =
        request.topics.iter().filter(|topic| seen.insert(&topic.name)).collect();
    topics.sort_by_key(|topic| !repeats.contains(&topic.name));
    let plans = topics.iter().map(|topic| {
        if repeats.contains(&topic.name) {
            return Err(refusal(InvalidRequest, "The request names this topic more than once."));
        }
        cx.require(Action::ALTER, access::topic(&topic.name))?;
        if matches!(topic.name.as_str(), OFFSETS_TOPIC | TRANSACTIONS_TOPIC) {
            let why = "Ids are placed by this topic's partition count, so more would lose them.";
            return Err(refusal(InvalidRequest, why));
        }
        Ok(growth(topic))
    });
    let ask = |topics| Request::CreatePartitions { topics, validate_only: request.validate_only };
    let outcomes = cx.change_each(plans.collect(), request.timeout_ms, ask).await;
    let results = topics.iter().zip(outcomes).map(|(topic, outcome)| {
        let (code, message) = code_and_message(outcome);
        CreatePartitionsTopicResult::default()
            .with_name(topic.name.clone())
            .with_error_code(code)
            .with_error_message(message)
    });
    CreatePartitionsResponse::default().with_results(results.collect())
}

fn growth(topic: &CreatePartitionsTopic) -> NewPartitions {
    let nodes =
        |list: &CreatePartitionsAssignment| list.broker_ids.iter().map(|id| NodeId(id.0)).collect();
    NewPartitions {
        topic: topic.name.to_string(),
        count: topic.count,
        assignment: topic.assignments.as_ref().map(|lists| lists.iter().map(nodes).collect()),
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{ApiKey, TopicName};

    use super::*;
    use crate::api::fake::{Fake, versions};
    use crate::metadata::Response;

    #[test]
    fn a_repeated_topic_is_refused_once_and_the_others_go_ahead() {
        let topic = |name: &'static str| {
            let topic = CreatePartitionsTopic::default().with_name(TopicName(name.into()));
            topic.with_count(5).with_assignments(None)
        };
        let request = CreatePartitionsRequest::default()
            .with_topics(["b", "a", "a"].map(topic).into())
            .with_timeout_ms(1000);
        for version in versions(ApiKey::CreatePartitions) {
            let fake = Fake::new();
            fake.will_answer(Response::Outcomes(vec![Ok(())]));
            let results = fake.call(version, handle, request.clone()).results;
            let codes: Vec<_> = results.iter().map(|r| (r.name.as_str(), r.error_code)).collect();
            assert_eq!(codes, [("a", 42), ("b", 0)]);
            let topics = vec![NewPartitions { topic: "b".into(), count: 5, assignment: None }];
            assert_eq!(fake.asked(), [Request::CreatePartitions { topics, validate_only: false }]);
        }
    }

    #[test]
    fn a_request_with_no_time_to_wait_times_out_and_is_carried_out() {
        let fake = Fake::new();
        fake.will_answer(Response::Outcomes(vec![Ok(())]));
        let request = CreatePartitionsRequest::default().with_topics(vec![Default::default()]);
        let results = fake.call(3, handle, request.with_timeout_ms(0)).results;
        assert_eq!((results[0].error_code, fake.asked().len()), (7, 1));
    }
}
