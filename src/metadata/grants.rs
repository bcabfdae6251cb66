//! What the cluster knows of its users: ACLs, SCRAM credentials and quotas.

use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;

use super::topic_changes::sides;
use super::{Acl, Acls};
use crate::config::{Mechanism, ScramHash};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grants {
    pub acls: Arc<Acls>,
    pub credentials: Arc<OrdMap<(String, ScramHash), Credential>>,
    pub quotas: Arc<Quotas>,
}

/// Bytes a second, on each broker.
pub type Quotas = OrdMap<(QuotaEntity, QuotaKind), u64>;

/// Enough to check a SCRAM login, but not to make one (RFC 5802).
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
    /// The metadata version in which the user got this mechanism, or 0 if that was before feature
    /// level 2. A change of password keeps it, which tells that from a deletion and a creation.
    pub created: u64,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}

/// How a quota names its user, or its client id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QuotaName {
    /// The quota does not tell them apart, so all share it.
    Unnamed,
    /// Each gets a quota of this size, unless it has one of its own.
    Default,
    Named(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QuotaEntity {
    pub user: QuotaName,
    pub client: QuotaName,
}

impl QuotaEntity {
    pub const USER: &str = "user";
    pub const CLIENT: &str = "client-id";

    /// As the protocol lists it: each type with a name, or none for the default.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        [(Self::USER, &self.user), (Self::CLIENT, &self.client)].into_iter().filter_map(
            |(kind, party)| match party {
                QuotaName::Unnamed => None,
                QuotaName::Default => Some((kind, None)),
                QuotaName::Named(name) => Some((kind, Some(name.as_str()))),
            },
        )
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(kind, name)| match name {
            Some(name) => format!("{kind} {name:?}"),
            None => format!("each {kind}"),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum QuotaKind {
    Produce,
    Fetch,
}

impl QuotaKind {
    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
        }
    }

    pub fn of_key(key: &str) -> Option<Self> {
        [Self::Produce, Self::Fetch].into_iter().find(|flow| flow.key() == key)
    }
}

/// Sets an entry, or removes it if the value is `None` or `false`.
#[derive(Clone, Debug, PartialEq)]
pub enum GrantChange {
    Acl(Acl, bool),
    Credential((String, ScramHash), Option<Credential>),
    Quota((QuotaEntity, QuotaKind), Option<u64>),
}

impl fmt::Display for GrantChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = |stays| if stays { "set" } else { "removed" };
        match self {
            Self::Acl(acl, stays) => write!(f, "{} the ACL {acl}", verb(*stays)),
            Self::Credential((user, hash), credential) => {
                let (verb, mechanism) = (verb(credential.is_some()), Mechanism::Scram(*hash));
                write!(f, "{verb} the {mechanism} password of {user:?}")
            }
            Self::Quota((entity, flow), rate) => {
                write!(f, "{} the {} of {entity}", verb(rate.is_some()), flow.key())?;
                rate.map_or(Ok(()), |rate| write!(f, " to {rate}"))
            }
        }
    }
}

impl Grants {
    pub fn count(&self) -> usize {
        self.acls.count() + self.credentials.len() + self.quotas.len()
    }

    /// Whether `change` would leave all as it is.
    pub fn reflects(&self, change: &GrantChange) -> bool {
        match change {
            GrantChange::Acl(acl, stays) => self.acls.contains(acl) == *stays,
            GrantChange::Credential(key, value) => self.credentials.get(key) == value.as_ref(),
            GrantChange::Quota(key, value) => self.quotas.get(key) == value.as_ref(),
        }
    }

    pub fn apply(&mut self, change: GrantChange) {
        match change {
            GrantChange::Acl(acl, true) => Arc::make_mut(&mut self.acls).insert(acl),
            GrantChange::Acl(acl, false) => Arc::make_mut(&mut self.acls).remove(&acl),
            GrantChange::Credential(key, value) => set(&mut self.credentials, key, value),
            GrantChange::Quota(key, value) => set(&mut self.quotas, key, value),
        }
    }

    pub fn changes_to(&self, new: &Self) -> Vec<GrantChange> {
        let mut changes = self.acls.changes_to(&new.acls);
        changes.extend(differences(&self.credentials, &new.credentials, GrantChange::Credential));
        changes.extend(differences(&self.quotas, &new.quotas, GrantChange::Quota));
        changes
    }
}

fn set<K: Ord + Clone, V: Clone>(map: &mut Arc<OrdMap<K, V>>, key: K, value: Option<V>) {
    match value {
        Some(value) => Arc::make_mut(map).insert(key, value),
        None => Arc::make_mut(map).remove(&key),
    };
}

fn differences<K: Ord + Clone, V: PartialEq + Clone>(
    old: &OrdMap<K, V>,
    new: &OrdMap<K, V>,
    change: fn(K, Option<V>) -> GrantChange,
) -> Vec<GrantChange> {
    old.diff(new).map(sides).map(|(key, _, value)| change(key.clone(), value.cloned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::{Action, Pattern, Permission, Resource, Rule};

    impl GrantChange {
        pub(crate) fn one_of_each() -> [Self; 3] {
            let rule =
                Rule { host: "*".into(), action: Action::WRITE, permission: Permission::DENY };
            let (name, principal) = ("t".into(), "User:u".into());
            let acl = Acl {
                resource: Resource::GROUP,
                pattern: Pattern::PREFIXED,
                name,
                principal,
                rule,
            };
            let (salt, stored_key, server_key) = (vec![7], vec![8], vec![9]);
            let keys = Credential { salt, iterations: 5, stored_key, server_key, created: 0 };
            let entity =
                QuotaEntity { user: QuotaName::Default, client: QuotaName::Named("c".into()) };
            [
                Self::Acl(acl, true),
                Self::Credential(("u".into(), ScramHash::Sha512), Some(keys)),
                Self::Quota((entity, QuotaKind::Fetch), Some(6)),
            ]
        }
    }

    #[test]
    fn the_changes_between_two_states_lead_from_one_to_the_other() {
        let mut full = Grants::default();
        GrantChange::one_of_each().into_iter().for_each(|change| full.apply(change));
        assert_eq!(Grants::default().changes_to(&full), GrantChange::one_of_each());
        full.changes_to(&Grants::default()).into_iter().for_each(|change| full.apply(change));
        assert_eq!(full, Grants::default());
    }
}
