//! The ACL requests, and what every request answers to users that have few rights.

use std::fmt::Debug;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{ApiKey, CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use kafka_protocol::protocol::Request;

use super::topics::Topic;
use super::{text, users};
use crate::requests::{self, Asker};
use crate::side::Side;

/// Resource type, pattern type, operation and permission.
type Codes = [i8; 4];

fn acl(
    [resource, pattern, operation, permission]: Codes,
    name: &str,
    principal: &str,
) -> AclCreation {
    AclCreation::default()
        .with_resource_type(resource)
        .with_resource_pattern_type(pattern)
        .with_resource_name(text(name))
        .with_principal(text(principal))
        .with_host(text("*"))
        .with_operation(operation)
        .with_permission_type(permission)
}

/// The two requests spell a filter alike.
macro_rules! filter {
    ($message:ty, $codes:expr, $name:expr) => {
        <$message>::default()
            .with_resource_type_filter($codes[0])
            .with_pattern_type_filter($codes[1])
            .with_operation($codes[2])
            .with_permission_type($codes[3])
            .with_resource_name_filter($name.map(text))
            .with_principal_filter(None)
            .with_host_filter(None)
    };
}

fn wait_for_count(side: &mut Side, count: usize) {
    let all = filter!(DescribeAclsRequest, [1; 4], None::<&str>);
    side.wait_until("the ACLs show", (3, &all), |reply| {
        reply.resources.iter().map(|it| it.acls.len()).sum::<usize>() == count
    });
}

pub fn acls(side: &mut Side, version: i16) {
    let sound = vec![
        acl([2, 3, 3, 3], "orders", "User:a"),
        acl([2, 3, 4, 2], "orders", "User:b"),
        acl([2, 4, 2, 3], "ord", "User:a"),
        acl([2, 3, 8, 3], "*", "User:*"),
        acl([3, 3, 3, 3], "billing", "Team:a"),
        acl([4, 3, 7, 3], "kafka-cluster", "User:a"),
        acl([5, 3, 4, 3], "payments", "User:a"),
    ];
    for (case, creations) in [
        ("sound ones", sound.clone()),
        ("one that exists", sound[..1].into()),
        ("none", vec![]),
        ("another cluster", vec![acl([4, 3, 7, 3], "other", "User:a")]),
        ("no name", vec![acl([2, 3, 3, 3], "", "User:a")]),
        ("a principal without a type", vec![acl([2, 3, 3, 3], "orders", "a")]),
        ("any operation", vec![acl([2, 3, 1, 3], "orders", "User:a")]),
        ("an unknown resource", vec![acl([0, 3, 3, 3], "orders", "User:a")]),
    ] {
        side.call(case, version, &CreateAclsRequest::default().with_creations(creations));
    }
    wait_for_count(side, sound.len());
    let filters = [
        ("an unknown operation", [1, 1, 0, 1], None),
        ("no such name", [1, 1, 1, 1], Some("missing")),
        ("denials", [1, 1, 1, 2], None),
        ("prefixes", [2, 4, 1, 1], None),
        ("a literal name", [2, 3, 1, 1], Some("orders")),
        ("all that bear on a name", [2, 2, 1, 1], Some("orders")),
        ("all", [1; 4], None),
    ];
    for (case, codes, name) in filters {
        side.call(case, version, &filter!(DescribeAclsRequest, codes, name));
    }
    for (case, codes, name) in filters {
        let filters = vec![filter!(DeleteAclsFilter, codes, name)];
        side.call(case, version, &DeleteAclsRequest::default().with_filters(filters));
    }
    wait_for_count(side, 0);
}

struct Guest<'a, 'b>(&'a mut Side<'b>, String);

impl Asker for Guest<'_, '_> {
    fn ask<R: Request<Response: Debug> + Debug>(&mut self, version: i16, request: R) {
        self.0.call(&self.1, version, &request);
    }
}

pub fn every_request(side: &mut Side, _: i16) {
    let (topic, missing) = (Topic::new(side, "a", 1, &[]), side.name("missing"));
    let describing = [2, 3].map(|resource| acl([resource, 4, 8, 3], &side.name(""), "User:viewer"));
    side.probe(3, &CreateAclsRequest::default().with_creations(describing.into()));
    wait_for_count(side, 2);
    for (&key, versions) in &side.plan.versions {
        let key = ApiKey::try_from(key).unwrap();
        if matches!(key, ApiKey::SaslHandshake | ApiKey::SaslAuthenticate | ApiKey::ApiVersions) {
            continue;
        }
        for version in versions.clone().filter(|&version| version >= key.valid_versions().min) {
            for (user, what, name) in [
                ("nobody", "a", &topic.name),
                ("viewer", "a", &topic.name),
                ("viewer", "no", &missing),
            ] {
                users::log_in(side, user);
                let mut guest = Guest(side, format!("as {user}, about {what} topic"));
                requests::ask(&mut guest, (key, version), (name, topic.id));
            }
        }
    }
    side.become_admin();
}
