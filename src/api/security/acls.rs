//! DescribeAcls, CreateAcls and DeleteAcls.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError::{InvalidRequest, SecurityDisabled, UnknownServerError};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::api::access::CLUSTER;
use crate::api::context::{Context, NAME_BYTES_MAX, code_and_message, refusal};
use crate::metadata::{
    Acl, AclFilter, Acls, Action, CLUSTER_NAME, GrantChange, Pattern, Permission, Refusal,
    Resource, Rule,
};
use crate::shard::Close;

/// Bounds the work of one request: a filter without a name visits every ACL, and blocks its shard
/// meanwhile.
const VISITS_MAX: usize = 10_000_000;

fn admit(cx: &Context, action: Action) -> Result<(), Refusal> {
    cx.require(action, CLUSTER)?;
    let remedy = "The broker has no authorizer. Set authorizer.class.name on every node.";
    cx.broker.authorizer().map(drop).ok_or_else(|| refusal(SecurityDisabled, remedy))
}

/// DescribeAcls and DeleteAcls have the same fields for a filter.
macro_rules! filter_of {
    ($asked:expr) => {
        AclFilter {
            resource: Resource($asked.resource_type_filter),
            pattern: Pattern($asked.pattern_type_filter),
            name: $asked.resource_name_filter.as_ref().map(StrBytes::to_string),
            principal: $asked.principal_filter.as_ref().map(StrBytes::to_string),
            host: $asked.host_filter.as_ref().map(StrBytes::to_string),
            action: Action($asked.operation),
            permission: Permission($asked.permission_type),
        }
    };
}

/// As in Kafka, an unknown code makes the request malformed.
fn check_codes([resource, pattern, action, permission]: [i8; 4]) -> Result<(), Close> {
    let is_known = (Resource::ANY.0..=Resource::USER.0).contains(&resource)
        && (Pattern::ANY.0..=Pattern::PREFIXED.0).contains(&pattern)
        && (Action::ANY.0..=Action::TWO_PHASE_COMMIT.0).contains(&action)
        && (Permission::ANY.0..=Permission::ALLOW.0).contains(&permission);
    let fault = "an ACL has an unknown resource type, pattern type, operation or permission";
    is_known.then_some(()).ok_or_else(|| Close::because(fault))
}

pub fn check_description(it: &DescribeAclsRequest) -> Result<(), Close> {
    check_codes([it.resource_type_filter, it.pattern_type_filter, it.operation, it.permission_type])
}

pub fn check_creation(request: &CreateAclsRequest) -> Result<(), Close> {
    request.creations.iter().try_for_each(|it| {
        check_codes([it.resource_type, it.resource_pattern_type, it.operation, it.permission_type])
    })
}

pub fn check_deletion(request: &DeleteAclsRequest) -> Result<(), Close> {
    request.filters.iter().try_for_each(|it| {
        check_codes([
            it.resource_type_filter,
            it.pattern_type_filter,
            it.operation,
            it.permission_type,
        ])
    })
}

pub async fn describe(cx: &Context, request: DescribeAclsRequest) -> DescribeAclsResponse {
    if let refused @ Err(_) = admit(cx, Action::DESCRIBE) {
        let (code, message) = code_and_message(refused);
        return DescribeAclsResponse::default().with_error_code(code).with_error_message(message);
    }
    let found = cx.broker.image().grants.acls.matching(&filter_of!(request));
    let resources = found.chunk_by(Acl::is_beside).map(|acls| {
        let entries = acls.iter().map(|Acl { principal, rule, .. }| {
            AclDescription::default()
                .with_principal(principal.clone().into())
                .with_host(rule.host.clone().into())
                .with_operation(rule.action.0)
                .with_permission_type(rule.permission.0)
        });
        DescribeAclsResource::default()
            .with_resource_type(acls[0].resource.0)
            .with_resource_name(acls[0].name.clone().into())
            .with_pattern_type(acls[0].pattern.0)
            .with_acls(entries.collect())
    });
    DescribeAclsResponse::default().with_resources(resources.collect())
}

pub async fn create(cx: &Context, request: CreateAclsRequest) -> CreateAclsResponse {
    let admitted = admit(cx, Action::ALTER);
    let plan = |asked| Ok(vec![GrantChange::Acl(admitted.clone().and(new_acl(asked))?, true)]);
    let outcomes = cx.change_grants(request.creations.iter().map(plan).collect()).await;
    let results = outcomes.into_iter().map(|outcome| {
        let (code, message) = code_and_message(outcome);
        AclCreationResult::default()
            .with_error_code(code)
            .with_error_message(Some(message.unwrap_or_default()))
    });
    CreateAclsResponse::default().with_results(results.collect())
}

fn new_acl(asked: &AclCreation) -> Result<Acl, Refusal> {
    let (action, permission) = (Action(asked.operation), Permission(asked.permission_type));
    let acl = Acl {
        resource: Resource(asked.resource_type),
        pattern: Pattern(asked.resource_pattern_type),
        name: asked.resource_name.to_string(),
        principal: asked.principal.to_string(),
        rule: Rule { host: asked.host.to_string(), action, permission },
    };
    let names = [acl.resource.name(), acl.pattern.name(), action.name(), permission.name()];
    let fault = if names.contains(&None) {
        return Err(refusal(UnknownServerError, "ANY and MATCH are for filters, not for ACLs."));
    } else if acl.resource == Resource::CLUSTER && acl.name != CLUSTER_NAME {
        format!("The cluster's name in an ACL is {CLUSTER_NAME}.")
    } else if acl.name.is_empty() {
        "The resource's name is empty. Write * for all.".into()
    } else if !acl.principal.contains(':') {
        "A principal has a type and a name, as in User:alice.".into()
    } else if [&acl.name, &acl.principal, &acl.rule.host].iter().any(|it| it.len() > NAME_BYTES_MAX)
    {
        format!("A name, principal or host may have {NAME_BYTES_MAX} bytes at most.")
    } else {
        return Ok(acl);
    };
    Err(refusal(InvalidRequest, fault))
}

pub async fn delete(cx: &Context, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let found = match admit(cx, Action::ALTER) {
        // An empty change brings this broker up to date, so no ACL made through another is missed.
        Ok(()) => cx.change_grants(vec![Ok(Vec::new())]).await.remove(0),
        refused => refused,
    };
    let found = match found {
        Ok(()) => find(&cx.broker.image().grants.acls, &request.filters),
        Err(refusal) => vec![Err(refusal); request.filters.len()],
    };
    let removals =
        |acls: Vec<Acl>| acls.into_iter().map(|acl| GrantChange::Acl(acl, false)).collect();
    let plans = found.iter().map(|acls| acls.clone().map(removals));
    let outcomes = cx.change_grants(plans.collect()).await;
    let results = found.into_iter().zip(outcomes).map(|(acls, outcome)| {
        let removed = acls.ok().filter(|_| outcome.is_ok()).into_iter().flatten().map(removed);
        let (code, message) = code_and_message(outcome);
        DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_matching_acls(removed.collect())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

/// Each ACL is reported under the first filter that matches it, so a reply lists no ACL twice.
fn find(acls: &Acls, filters: &[DeleteAclsFilter]) -> Vec<Result<Vec<Acl>, Refusal>> {
    let (mut taken, mut visits) = (BTreeSet::new(), 0);
    let find = |asked: &DeleteAclsFilter| {
        if visits > VISITS_MAX {
            return Err(refusal(InvalidRequest, "The request has too many filters. Split it."));
        }
        let (mut found, cost) = acls.search(&filter_of!(asked));
        visits += cost + 20 * found.len();
        found.retain(|acl| taken.insert(acl.clone()));
        Ok(found)
    };
    filters.iter().map(find).collect()
}

fn removed(acl: Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource.0)
        .with_resource_name(acl.name.into())
        .with_pattern_type(acl.pattern.0)
        .with_principal(acl.principal.into())
        .with_host(acl.rule.host.into())
        .with_operation(acl.rule.action.0)
        .with_permission_type(acl.rule.permission.0)
}
