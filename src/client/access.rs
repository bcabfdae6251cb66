//! Reads and changes ACLs, SCRAM passwords and quotas.

use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterUserScramCredentialsRequest, CreateAclsRequest,
    DeleteAclsRequest, DescribeAclsRequest, DescribeClientQuotasRequest,
    DescribeUserScramCredentialsRequest, alter_client_quotas_request as quotas,
};
use kafka_protocol::protocol::StrBytes;

use super::{Client, Error, Result};
use crate::config::{ScramHash, Secret};
use crate::metadata::{
    Acl, AclFilter, Action, Pattern, Permission, QuotaEntity, QuotaName, Resource, Rule,
};
use crate::security::scram;

/// DescribeAcls and DeleteAcls have the same fields for a filter.
macro_rules! with_filter {
    ($message:ty, $filter:expr) => {
        <$message>::default()
            .with_resource_type_filter($filter.resource.0)
            .with_pattern_type_filter($filter.pattern.0)
            .with_resource_name_filter($filter.name.clone().map(Into::into))
            .with_principal_filter($filter.principal.clone().map(Into::into))
            .with_host_filter($filter.host.clone().map(Into::into))
            .with_operation($filter.action.0)
            .with_permission_type($filter.permission.0)
    };
}

/// Builds an ACL from a reply's resource and one of its entries, which may be the same struct.
macro_rules! acl {
    ($resource:expr, $entry:expr) => {
        Acl {
            resource: Resource($resource.resource_type),
            pattern: Pattern($resource.pattern_type),
            name: $resource.resource_name.to_string(),
            principal: $entry.principal.to_string(),
            rule: Rule {
                host: $entry.host.to_string(),
                action: Action($entry.operation),
                permission: Permission($entry.permission_type),
            },
        }
    };
}

fn check(code: i16, message: &Option<StrBytes>, subject: impl ToString) -> Result<()> {
    Error::check(code, message.as_ref(), || subject.to_string())
}

/// The requests about ACLs, passwords and quotas. [`Client::security_admin`] makes one.
pub struct SecurityAdmin<'a> {
    pub(super) client: &'a mut Client,
}

impl SecurityAdmin<'_> {
    pub fn acls(&mut self, filter: &AclFilter) -> Result<Vec<Acl>> {
        let reply = self.client.ask(&with_filter!(DescribeAclsRequest, filter))?;
        check(reply.error_code, &reply.error_message, "ACLs")?;
        let each =
            reply.resources.iter().flat_map(|it| it.acls.iter().map(move |entry| acl!(it, entry)));
        Ok(each.collect())
    }

    pub fn create_acls(&mut self, acls: &[Acl]) -> Result<()> {
        let creations = acls.iter().cloned().map(|acl| {
            AclCreation::default()
                .with_resource_type(acl.resource.0)
                .with_resource_pattern_type(acl.pattern.0)
                .with_resource_name(acl.name.into())
                .with_principal(acl.principal.into())
                .with_host(acl.rule.host.into())
                .with_operation(acl.rule.action.0)
                .with_permission_type(acl.rule.permission.0)
        });
        let reply =
            self.client.ask(&CreateAclsRequest::default().with_creations(creations.collect()))?;
        let mut results = reply.results.iter().zip(acls);
        results.try_for_each(|(result, acl)| check(result.error_code, &result.error_message, acl))
    }

    /// Returns those that it removed.
    pub fn delete_acls(&mut self, filters: &[AclFilter]) -> Result<Vec<Acl>> {
        let filters = filters.iter().map(|filter| with_filter!(DeleteAclsFilter, filter));
        let reply =
            self.client.ask(&DeleteAclsRequest::default().with_filters(filters.collect()))?;
        let mut removed = Vec::new();
        for result in reply.filter_results {
            check(result.error_code, &result.error_message, "ACLs")?;
            for found in result.matching_acls {
                check(found.error_code, &found.error_message, acl!(found, found))?;
                removed.push(acl!(found, found));
            }
        }
        Ok(removed)
    }

    /// Each password's user, hash and iterations.
    pub fn passwords(&mut self) -> Result<Vec<(String, ScramHash, i32)>> {
        let reply =
            self.client.ask(&DescribeUserScramCredentialsRequest::default().with_users(None))?;
        check(reply.error_code, &reply.error_message, "users")?;
        let each = reply.results.iter().flat_map(|result| {
            result.credential_infos.iter().filter_map(|info| {
                Some((
                    result.user.to_string(),
                    ScramHash::from_wire(info.mechanism)?,
                    info.iterations,
                ))
            })
        });
        Ok(each.collect())
    }

    /// Sends a salted hash, never the password itself. `None` removes the password.
    pub fn set_password(
        &mut self,
        user: &str,
        hash: ScramHash,
        new: Option<(&Secret, u32)>,
    ) -> Result<()> {
        let (name, mut request) =
            (user.to_owned().into(), AlterUserScramCredentialsRequest::default());
        match new {
            None => request.deletions.push(
                ScramCredentialDeletion::default().with_name(name).with_mechanism(hash as i8),
            ),
            Some((password, iterations)) => {
                let salt = scram::random_bytes();
                let upsertion = ScramCredentialUpsertion::default()
                    .with_name(name)
                    .with_mechanism(hash as i8)
                    .with_iterations(iterations as i32)
                    .with_salted_password(
                        scram::salted_password(hash, password, &salt, iterations).into(),
                    )
                    .with_salt(salt.to_vec().into());
                request.upsertions.push(upsertion);
            }
        }
        let (reply, subject) = (self.client.ask(&request)?, format!("user {user:?}"));
        reply.results.iter().try_for_each(|it| check(it.error_code, &it.error_message, &subject))
    }

    /// Each quota's entity, key and value.
    pub fn quotas(&mut self) -> Result<Vec<(QuotaEntity, String, f64)>> {
        let reply = self.client.ask(&DescribeClientQuotasRequest::default())?;
        check(reply.error_code, &reply.error_message, "quotas")?;
        let each = reply.entries.iter().flatten().flat_map(|entry| {
            let [user, client] = [QuotaEntity::USER, QuotaEntity::CLIENT].map(|kind| {
                match entry.entity.iter().find(|part| *part.entity_type == *kind) {
                    None => QuotaName::Unnamed,
                    Some(part) => part
                        .entity_name
                        .as_ref()
                        .map_or(QuotaName::Default, |it| QuotaName::Named(it.to_string())),
                }
            });
            let entity = QuotaEntity { user, client };
            entry
                .values
                .iter()
                .map(move |quota| (entity.clone(), quota.key.to_string(), quota.value))
        });
        Ok(each.collect())
    }

    /// Sets each key that has a value and deletes the others, all or none.
    pub fn alter_quotas(
        &mut self,
        entity: &QuotaEntity,
        edits: &[(String, Option<f64>)],
    ) -> Result<()> {
        let parts = entity.parts().map(|(kind, name)| {
            let part = quotas::EntityData::default().with_entity_type(kind.into());
            part.with_entity_name(name.map(|name| name.to_owned().into()))
        });
        let ops = edits.iter().map(|(key, value)| {
            let op = quotas::OpData::default().with_key(key.clone().into());
            op.with_remove(value.is_none()).with_value(value.unwrap_or_default())
        });
        let entry =
            quotas::EntryData::default().with_entity(parts.collect()).with_ops(ops.collect());
        let reply =
            self.client.ask(&AlterClientQuotasRequest::default().with_entries(vec![entry]))?;
        reply.entries.iter().try_for_each(|it| check(it.error_code, &it.error_message, entity))
    }
}
