//! What each request needs.

use std::fmt::Debug;

use corelane::api::cluster::api_versions::SERVED;
use kafka_protocol::ResponseError::TopicAuthorizationFailed;
use kafka_protocol::messages::ApiKey::{self, *};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::share_acknowledge_request::{
    AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch,
};
use kafka_protocol::messages::{
    CreateAclsRequest, GroupId, ListGroupsRequest, MetadataRequest, ShareAcknowledgeRequest,
    ShareFetchRequest,
};
use kafka_protocol::protocol::Request;
use serde_json::json;

use super::requests::{self, Asker};
use super::{ADMIN, client_file, connect_as, sasl_client, start_with_admin, with_acls, with_sasl};
use crate::support::{ALL, BY_NAME, Connection, Layout, PATIENCE, fetch_request, wait_until};
use corelane::metadata::{Action, CLUSTER_NAME, Resource};

const TOPIC: Resource = Resource::TOPIC;
const GROUP: Resource = Resource::GROUP;
const ID: Resource = Resource::TRANSACTIONAL_ID;
const CLUSTER: Resource = Resource::CLUSTER;

/// All of them together. Nothing for a request that shows and changes nothing that an ACL guards.
fn needs(key: ApiKey) -> &'static [(Action, Resource)] {
    match key {
        ApiVersions | SaslHandshake | SaslAuthenticate | DescribeCluster => &[],
        // These list only what may be described.
        ListGroups | ListTransactions => &[],
        ConsumerGroupHeartbeat | ShareGroupHeartbeat => {
            &[(Action::READ, GROUP), (Action::DESCRIBE, TOPIC)]
        }
        Produce | InitProducerId => &[(Action::WRITE, TOPIC)],
        Fetch | DescribeProducers => &[(Action::READ, TOPIC)],
        Metadata | DescribeTopicPartitions | ListOffsets | OffsetForLeaderEpoch => {
            &[(Action::DESCRIBE, TOPIC)]
        }
        CreateTopics => &[(Action::CREATE, TOPIC)],
        CreatePartitions => &[(Action::ALTER, TOPIC)],
        DeleteTopics | DeleteRecords => &[(Action::DELETE, TOPIC)],
        DescribeConfigs => &[(Action::DESCRIBE_CONFIGS, TOPIC)],
        AlterConfigs | IncrementalAlterConfigs => &[(Action::ALTER_CONFIGS, TOPIC)],
        FindCoordinator | DescribeGroups | ConsumerGroupDescribe | ShareGroupDescribe => {
            &[(Action::DESCRIBE, GROUP)]
        }
        JoinGroup | SyncGroup | Heartbeat | LeaveGroup | ShareAcknowledge => {
            &[(Action::READ, GROUP)]
        }
        DeleteGroups => &[(Action::DELETE, GROUP)],
        OffsetCommit | ShareFetch | AlterShareGroupOffsets => {
            &[(Action::READ, GROUP), (Action::READ, TOPIC)]
        }
        OffsetFetch | DescribeShareGroupOffsets => {
            &[(Action::DESCRIBE, GROUP), (Action::DESCRIBE, TOPIC)]
        }
        OffsetDelete | DeleteShareGroupOffsets => &[(Action::DELETE, GROUP), (Action::READ, TOPIC)],
        EndTxn => &[(Action::WRITE, ID)],
        AddPartitionsToTxn => &[(Action::WRITE, ID), (Action::WRITE, TOPIC)],
        AddOffsetsToTxn => &[(Action::WRITE, ID), (Action::READ, GROUP)],
        TxnOffsetCommit => &[(Action::WRITE, ID), (Action::READ, GROUP), (Action::READ, TOPIC)],
        DescribeTransactions => &[(Action::DESCRIBE, ID)],
        DescribeLogDirs
        | ListPartitionReassignments
        | DescribeQuorum
        | DescribeAcls
        | DescribeUserScramCredentials => &[(Action::DESCRIBE, CLUSTER)],
        ElectLeaders
        | AlterPartitionReassignments
        | AlterReplicaLogDirs
        | AddRaftVoter
        | RemoveRaftVoter
        | UnregisterBroker
        | UnregisterController
        | UpdateFeatures
        | WriteTxnMarkers
        | CreateAcls
        | DeleteAcls
        | AlterUserScramCredentials => &[(Action::ALTER, CLUSTER)],
        DescribeClientQuotas | ListConfigResources => &[(Action::DESCRIBE_CONFIGS, CLUSTER)],
        AlterClientQuotas => &[(Action::ALTER_CONFIGS, CLUSTER)],
        _ => panic!("{key:?} is served, so it needs an authorization rule"),
    }
}

struct Caller {
    connection: Connection,
    reply: String,
}

impl Asker for Caller {
    fn ask<R: Request<Response: Debug> + Debug>(&mut self, version: i16, request: R) {
        self.reply = format!("{:?}", self.connection.call(version, &request));
    }
}

impl Caller {
    fn is_denied(&self) -> bool {
        ["29,", "30,", "31,", "53,", "29 ", "30 ", "31 ", "53 "].iter().any(|code| self.reply.contains(&format!("error_code: {code}")))
            // Its old versions have no place for an error.
            || (self.reply.starts_with("DescribeLogDirs") && self.reply.contains("results: []"))
    }
}

fn allow(admin: &mut Connection, user: &str, (action, resource): (Action, Resource)) {
    let acl = AclCreation::default()
        .with_resource_type(resource.0)
        .with_resource_name(if resource == CLUSTER { CLUSTER_NAME } else { user }.to_owned().into())
        .with_principal(format!("User:{user}").into())
        .with_host("*".into())
        .with_operation(action.0)
        .with_permission_type(3);
    let reply = admin.call(3, &CreateAclsRequest::default().with_creations(vec![acl]));
    assert_eq!(reply.results[0].error_code, 0);
}

#[test]
fn every_advertised_request_is_refused_until_its_acls_are_there() {
    let users: Vec<_> = SERVED.iter().map(|(key, _)| format!("{key:?}")).collect();
    let users: Vec<_> = users.iter().map(String::as_str).collect();
    // With one shard, an ACL is in force once its creation is answered.
    let one_shard = format!("shard.cores={}", corelane::config::allowed_cores()[0]);
    let cluster = with_acls(with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &users))
        .with(&one_shard)
        .start();
    let mut admin = Caller { connection: connect_as(&cluster, "admin"), reply: String::new() };
    for ((key, versions), user) in SERVED.iter().zip(users) {
        let mut caller = Caller { connection: connect_as(&cluster, user), reply: String::new() };
        assert_eq!(admin.connection.create_topic(user, 1, 1, &[]), Ok(()));
        let topic = (user, admin.connection.metadata(&[user]).topics[0].topic_id);
        let commit =
            if user.contains("Share") { (AlterShareGroupOffsets, 0) } else { (OffsetCommit, 8) };
        wait_until("the group has an offset", || {
            requests::ask(&mut admin, (FindCoordinator, 3), topic);
            requests::ask(&mut admin, commit, topic);
            admin.reply.contains("error_code: 0")
        });
        for &need in needs(*key) {
            for version in versions.clone() {
                requests::ask(&mut caller, (*key, version), topic);
                assert!(caller.is_denied(), "version {version} without {need:?}: {}", caller.reply);
            }
            allow(&mut admin.connection, user, need);
        }
        requests::ask(&mut caller, (*key, *versions.end()), topic);
        assert!(!caller.is_denied(), "{}", caller.reply);
        assert!(
            !needs(*key).is_empty() || !caller.reply.contains(&format!("{user:?}")),
            "{}",
            caller.reply
        );
    }
}

#[test]
fn a_user_sees_only_its_own_topics_and_groups_and_loses_them_at_once() {
    let mut cluster =
        start_with_admin(with_acls(with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["app"])));
    for name in ["app-orders", "payroll"] {
        cluster.run_with_input(&format!("produce --topic {name} {ADMIN}"), "a\n");
        cluster.run(&format!(
            "consume --topic {name} --group {name} --from-beginning --max-messages 1 {ADMIN}"
        ));
    }
    let grant =
        "--allow-principal User:app --topic app- --group app- --resource-pattern-type prefixed";
    let added = cluster.run_json(&format!("acls --add --consumer {grant} {ADMIN}"));
    assert_eq!((added.as_array().unwrap().len(), &added[0]["pattern"]), (3, &json!("PREFIXED")));
    cluster.kill_all();
    cluster.start_all();

    let mut app = connect_as(&cluster, "app");
    let all = app.call(12, &MetadataRequest::default().with_topics(None));
    assert_eq!(
        all.topics.iter().map(|it| it.name.as_ref().unwrap().as_str()).collect::<Vec<_>>(),
        ["app-orders"]
    );
    let hidden = app.metadata(&["payroll", "missing"]).topics;
    assert!(
        hidden.len() == 2 && hidden.iter().all(|it| it.error_code == 29 && it.topic_id.is_nil())
    );
    wait_until("its group alone is listed", || {
        let groups = app.call(4, &ListGroupsRequest::default()).groups;
        groups.iter().map(|group| group.group_id.as_str()).eq(["app-orders"])
    });
    assert_eq!(app.produce("app-orders", 0, ALL, &["b"]), Err(TopicAuthorizationFailed));
    let (group, member) = (Some(GroupId("app-queue".into())), Some("member".into()));
    let opening = ShareFetchRequest::default().with_group_id(group).with_member_id(member);
    assert_eq!(app.call(1, &opening).error_code, 0);
    let accept = AcknowledgementBatch::default().with_acknowledge_types(vec![1]);
    let payroll = AcknowledgeTopic::default()
        .with_topic_id(connect_as(&cluster, "admin").metadata(&["payroll"]).topics[0].topic_id)
        .with_partitions(vec![
            AcknowledgePartition::default().with_acknowledgement_batches(vec![accept]),
        ]);
    let acknowledging = ShareAcknowledgeRequest::default()
        .with_group_id(opening.group_id)
        .with_member_id(opening.member_id)
        .with_share_session_epoch(1)
        .with_topics(vec![payroll]);
    assert_eq!(app.call(1, &acknowledging).responses[0].partitions[0].error_code, 29);
    let as_app =
        client_file(&cluster, "app", &sasl_client("SASL_PLAINTEXT", "PLAIN", "app", "app-secret"));
    assert!(
        cluster.refusal(&format!("acls --list {as_app}")).contains("needs DESCRIBE on the cluster")
    );

    let waiting = app.send(BY_NAME, &fetch_request("app-orders", 0, 1, PATIENCE)).unwrap();
    assert!(
        cluster
            .refusal(&format!("acls --remove {grant} --operation Read {ADMIN}"))
            .contains("--force")
    );
    cluster.run(&format!("acls --remove --force {grant} --operation Read {ADMIN}"));
    cluster.run_with_input(&format!("produce --topic app-orders {ADMIN}"), "secret\n");
    let reply = app.receive::<kafka_protocol::messages::FetchRequest>(BY_NAME, waiting).unwrap();
    assert_eq!(reply.responses[0].partitions[0].error_code, 29);
    let left = cluster
        .run_json(&format!("acls --list --topic app-orders --resource-pattern-type match {ADMIN}"));
    assert_eq!((left.as_array().unwrap().len(), &left[0]["operation"]), (1, &json!("DESCRIBE")));
    assert!(
        cluster
            .process(1)
            .stderr()
            .contains(r#"denied "User:app" from 127.0.0.1: WRITE on TOPIC "app-orders""#)
    );
}
