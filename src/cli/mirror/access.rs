//! Copies ACLs and quotas.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kafka_protocol::ResponseError::{ClusterAuthorizationFailed, SecurityDisabled};

use super::Clusters;
use crate::client::{self, Client};
use crate::metadata::{
    Acl, AclFilter, Acls, Action, Pattern, Permission, QuotaEntity, QuotaKind, Resource,
};

const ACLS_PER_REQUEST: usize = 1000;

/// What a cluster says about something that only an administrator may see.
pub enum Seen<T> {
    Is(T),
    /// It has no authorizer.
    Disabled,
    Denied,
}

pub fn seen<T>(outcome: client::Result<T>) -> client::Result<Seen<T>> {
    match outcome.as_ref().err().and_then(client::Error::code) {
        Some(SecurityDisabled) => Ok(Seen::Disabled),
        Some(ClusterAuthorizationFailed) => Ok(Seen::Denied),
        _ => outcome.map(Seen::Is),
    }
}

pub fn acls_of(client: &mut Client) -> client::Result<Seen<BTreeSet<Acl>>> {
    seen(client.security_admin().acls(&AclFilter::ALL).map(BTreeSet::from_iter))
}

pub fn is_supported(entity: &QuotaEntity, key: &str) -> bool {
    QuotaKind::of_key(key).is_some() && entity.parts().next().is_some()
}

type Quotas = BTreeMap<(QuotaEntity, String), u64>;

fn supported(quotas: Vec<(QuotaEntity, String, f64)>) -> Quotas {
    let supported = quotas.into_iter().filter(|(entity, key, _)| is_supported(entity, key));
    supported.map(|(entity, key, rate)| ((entity, key), (rate as u64).max(1))).collect()
}

/// It removes only what it has seen the source remove, since this cluster has ACLs of its own.
pub struct AccessSync {
    clusters: Clusters,
    last_acls: BTreeSet<Acl>,
    last_quotas: Quotas,
}

impl AccessSync {
    pub fn new(clusters: Clusters) -> Self {
        Self { clusters, last_acls: BTreeSet::new(), last_quotas: Quotas::new() }
    }

    pub fn sync(&mut self) -> Result<()> {
        let (acls, quotas) = (self.sync_acls(), self.sync_quotas());
        acls.and(quotas)
    }

    /// The copied ACLs that keep a producer out of one of `topics`.
    pub fn denials_of_write(&self, topics: &[String]) -> BTreeSet<Acl> {
        let mut denials = Acls::default();
        for acl in &self.last_acls {
            let is_of_write = [Action::WRITE, Action::ALL].contains(&acl.rule.action);
            if is_of_write && acl.rule.permission == Permission::DENY {
                denials.insert(acl.clone());
            }
        }
        let any =
            AclFilter { resource: Resource::TOPIC, pattern: Pattern::MATCH, ..AclFilter::ALL };
        let of_topic = |name: &String| AclFilter { name: Some(name.clone()), ..any.clone() };
        topics.iter().flat_map(|name| denials.matching(&of_topic(name))).collect()
    }

    fn sync_acls(&mut self) -> Result<()> {
        let Seen::Is(theirs) = acls_of(&mut self.clusters.source).context("in the source")? else {
            return Ok(());
        };
        let mut admin = self.clusters.target.security_admin();
        let ours: BTreeSet<_> = match admin.acls(&AclFilter::ALL) {
            Err(error) if error.code() == Some(SecurityDisabled) => return Ok(()),
            ours => ours?.into_iter().collect(),
        };
        let added: Vec<_> = theirs.difference(&ours).cloned().collect();
        added.chunks(ACLS_PER_REQUEST).try_for_each(|some| admin.create_acls(some))?;
        let removed: Vec<_> = self.last_acls.difference(&theirs).map(exactly).collect();
        removed.chunks(ACLS_PER_REQUEST).try_for_each(|some| admin.delete_acls(some).map(drop))?;
        self.last_acls = theirs;
        Ok(())
    }

    fn sync_quotas(&mut self) -> Result<()> {
        let theirs = seen(self.clusters.source.security_admin().quotas());
        let Seen::Is(theirs) = theirs.context("in the source")? else { return Ok(()) };
        let (theirs, mut admin) = (supported(theirs), self.clusters.target.security_admin());
        if theirs.is_empty() && self.last_quotas.is_empty() {
            return Ok(());
        }
        let ours = supported(admin.quotas()?);
        for quota @ (entity, key) in
            theirs.keys().chain(self.last_quotas.keys()).collect::<BTreeSet<_>>()
        {
            if theirs.get(quota) != ours.get(quota) {
                let rate = theirs.get(quota).map(|&rate| rate as f64);
                admin.alter_quotas(entity, &[(key.clone(), rate)])?;
            }
        }
        self.last_quotas = theirs;
        Ok(())
    }
}

fn exactly(acl: &Acl) -> AclFilter {
    let Acl { resource, pattern, name, principal, rule } = acl.clone();
    let (name, principal, host) = (Some(name), Some(principal), Some(rule.host));
    let (action, permission) = (rule.action, rule.permission);
    AclFilter { resource, pattern, name, principal, host, action, permission }
}
