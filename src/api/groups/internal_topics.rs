//! Creates the topics that hold the state of coordinators, when a client first needs them.

use std::sync::Arc;

use kafka_protocol::ResponseError::{CoordinatorNotAvailable, TopicAlreadyExists};

use crate::api::context::{Context, refusal};
use crate::config::NodeConfig;
use crate::ids::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::metadata::{FeatureLevel, Image, Layout, NewTopic, Refusal, Request, Response};

/// Short, because the connection's other requests wait behind this one.
const CREATION_TIMEOUT_MS: i32 = 2000;

/// An image that has the topic `name`, unless this broker has yet to hear of its creation.
pub async fn image_with(cx: &Context, name: &str) -> Result<Arc<Image>, Refusal> {
    let image = cx.broker.image();
    let Some(topic) = plan(name, cx.broker.config(), &image) else {
        let why = "transactions need feature level 2: finish upgrading the cluster's nodes";
        return Err(refusal(CoordinatorNotAvailable, why));
    };
    if image.topic_named(name).is_some() {
        return Ok(image);
    }
    let ask = Request::CreateTopics { topics: vec![topic], validate_only: false };
    let answers = cx.ask_about_each(ask, 1, CREATION_TIMEOUT_MS, |response| match response {
        Response::CreateTopics(results) => Some(results),
        _ => None,
    });
    match answers.await.remove(0) {
        Err(Refusal { error, message }) if error != TopicAlreadyExists => {
            let keys =
                if name == OFFSETS_TOPIC { "offsets.topic" } else { "transaction.state.log" };
            let why =
                format!("{name} cannot be created yet (see {keys}.replication.factor): {message}");
            Err(refusal(CoordinatorNotAvailable, why))
        }
        _ => Ok(cx.broker.image()),
    }
}

/// `None` unless `name` is the topic of a coordinator that the cluster can run.
pub fn plan(name: &str, config: &NodeConfig, image: &Image) -> Option<NewTopic> {
    let (groups, transactions) = (&config.groups, &config.transactions);
    let mut configs = vec![("cleanup.policy", "compact".to_owned())];
    let (partitions, replication_factor, segment_bytes) = match name {
        OFFSETS_TOPIC => {
            configs.push(("compression.type", "producer".into()));
            // From level 2 on the controller decides, and lets the topic grow as brokers join. An
            // older one would take `default.replication.factor`, which may leave too few copies.
            let usual = (image.feature_level < FeatureLevel::V2)
                .then(|| image.usual_replication_factor(config) as i16);
            let factor = groups.topic_replication_factor.or(usual);
            (groups.topic_partitions, factor, groups.topic_segment_bytes)
        }
        TRANSACTIONS_TOPIC if image.feature_level >= FeatureLevel::V2 => {
            let min_isr = transactions.topic_min_isr;
            configs.push(("compression.type", "uncompressed".into()));
            configs.push(("unclean.leader.election.enable", "false".into()));
            configs.extend(min_isr.map(|count| ("min.insync.replicas", count.to_string())));
            let factor = transactions.topic_replication_factor;
            (transactions.topic_partitions, factor, transactions.topic_segment_bytes)
        }
        _ => return None,
    };
    configs.push(("segment.bytes", segment_bytes.to_string()));
    Some(NewTopic {
        name: name.to_owned(),
        layout: Layout::Spread { partitions: Some(partitions), replication_factor },
        configs: configs.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
    })
}
