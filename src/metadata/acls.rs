//! Access control lists, in the numbers of Kafka's protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

use imbl::ordset::DiffItem;
use imbl::shared_ptr::DefaultSharedPtr;
use imbl::{GenericHashMap, OrdMap, OrdSet};
use rustc_hash::FxBuildHasher;

use super::GrantChange;
use super::topic_changes::sides;

/// The name of the one cluster resource.
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// As a literal resource name or as a host, this matches every one.
pub const WILDCARD: &str = "*";

/// A number of the protocol. In a filter, 1 matches all; an ACL holds one of the named ones.
macro_rules! codes {
    ($kind:ident { $($name:ident = $code:literal),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $kind(pub i8);

        impl $kind {
            pub const ANY: Self = Self(1);
            $(pub const $name: Self = Self($code);)*
            pub const NAMED: &[(Self, &str)] = &[$((Self::$name, stringify!($name))),*];

            pub fn name(self) -> Option<&'static str> {
                Self::NAMED.iter().find(|(code, _)| *code == self).map(|(_, name)| *name)
            }

            fn admits(self, other: Self) -> bool {
                self == Self::ANY || self == other
            }
        }
    };
}

codes!(Resource {
    TOPIC = 2, GROUP = 3, CLUSTER = 4, TRANSACTIONAL_ID = 5, DELEGATION_TOKEN = 6, USER = 7
});
codes!(Pattern { LITERAL = 3, PREFIXED = 4 });
codes!(Permission { DENY = 2, ALLOW = 3 });
codes!(Action {
    ALL = 2, READ = 3, WRITE = 4, CREATE = 5, DELETE = 6, ALTER = 7, DESCRIBE = 8,
    CLUSTER_ACTION = 9, DESCRIBE_CONFIGS = 10, ALTER_CONFIGS = 11, IDEMPOTENT_WRITE = 12,
    CREATE_TOKENS = 13, DESCRIBE_TOKENS = 14, TWO_PHASE_COMMIT = 15
});

impl Resource {
    /// Whether `action` applies to this kind of resource.
    pub fn takes(self, action: Action) -> bool {
        let bits = match self {
            Self::TOPIC => 0b1101_1111_1000,
            Self::GROUP => 0b1101_0100_1000,
            Self::TRANSACTIONAL_ID => 0b1000_0001_0001_0000,
            _ => 0b1_1111_1010_0000,
        };
        1_i32.checked_shl(action.0 as u32).is_some_and(|bit| bits & bit != 0)
    }
}

impl Pattern {
    /// In a filter: every ACL that applies to the name.
    pub const MATCH: Self = Self(2);
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    pub resource: Resource,
    pub pattern: Pattern,
    pub name: String,
    pub principal: String,
    pub rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub host: String,
    pub action: Action,
    pub permission: Permission,
}

impl Acl {
    /// Whether both are about the same resource or prefix.
    pub fn is_beside(&self, other: &Self) -> bool {
        (self.resource, self.pattern, &self.name) == (other.resource, other.pattern, &other.name)
    }
}

impl std::fmt::Display for Acl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { resource, pattern, name, principal, rule } = self;
        let [permission, action, pattern, resource] =
            [rule.permission.name(), rule.action.name(), pattern.name(), resource.name()]
                .map(Option::unwrap_or_default);
        let host = &rule.host;
        write!(
            f,
            "{permission} {principal:?} from {host:?} {action} on {pattern} {resource} {name:?}"
        )
    }
}

/// `None` matches all.
#[derive(Clone, Debug, PartialEq)]
pub struct AclFilter {
    pub resource: Resource,
    pub pattern: Pattern,
    pub name: Option<String>,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub action: Action,
    pub permission: Permission,
}

impl AclFilter {
    pub const ALL: Self = Self {
        resource: Resource::ANY,
        pattern: Pattern::ANY,
        name: None,
        principal: None,
        host: None,
        action: Action::ANY,
        permission: Permission::ANY,
    };

    fn admits_name(&self, pattern: Pattern, name: &str) -> bool {
        match (&self.name, self.pattern) {
            (None, Pattern::MATCH) => true,
            (Some(asked), Pattern::MATCH) if pattern == Pattern::PREFIXED => {
                asked.starts_with(name)
            }
            (Some(asked), Pattern::MATCH) => asked == name || name == WILDCARD,
            (asked, wanted) => wanted.admits(pattern) && is_or_any(asked, name),
        }
    }

    fn admits_rule(&self, rule: &Rule) -> bool {
        is_or_any(&self.host, &rule.host)
            && self.action.admits(rule.action)
            && self.permission.admits(rule.permission)
    }
}

fn is_or_any(wanted: &Option<String>, text: &str) -> bool {
    wanted.as_ref().is_none_or(|wanted| wanted == text)
}

/// The rules of one resource name or prefix, by principal. Neither level is ever empty.
pub type Rules = OrdMap<String, OrdSet<Rule>>;

type RulesByHash = GenericHashMap<String, Rules, FxBuildHasher, DefaultSharedPtr>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    by_name: BTreeMap<(Resource, Pattern), OrdMap<String, Rules>>,
    /// The literal names again, for authorizing requests: an ordered lookup takes twice as long.
    literal: BTreeMap<Resource, RulesByHash>,
    count: usize,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let names = self.by_name.get(&(acl.resource, acl.pattern));
        let rules = names.and_then(|names| names.get(&acl.name)?.get(&acl.principal));
        rules.is_some_and(|rules| rules.contains(&acl.rule))
    }

    pub fn insert(&mut self, acl: Acl) {
        let names = self.by_name.entry((acl.resource, acl.pattern)).or_default();
        let rules = names.entry(acl.name.clone()).or_default().entry(acl.principal).or_default();
        self.count += usize::from(rules.insert(acl.rule).is_none());
        self.index((acl.resource, acl.pattern), &acl.name);
    }

    pub fn remove(&mut self, acl: &Acl) {
        let kind = (acl.resource, acl.pattern);
        let Some(names) = self.by_name.get_mut(&kind) else { return };
        let Some(principals) = names.get_mut(&acl.name) else { return };
        let Some(rules) = principals.get_mut(&acl.principal) else { return };
        self.count -= usize::from(rules.remove(&acl.rule).is_some());
        if rules.is_empty() {
            principals.remove(&acl.principal);
        }
        if principals.is_empty() {
            names.remove(&acl.name);
        }
        if names.is_empty() {
            self.by_name.remove(&kind);
        }
        self.index(kind, &acl.name);
    }

    fn index(&mut self, kind @ (resource, pattern): (Resource, Pattern), name: &str) {
        if pattern != Pattern::LITERAL {
            return;
        }
        let index = self.literal.entry(resource).or_default();
        match self.by_name.get(&kind).and_then(|names| names.get(name)) {
            Some(rules) => index.insert(name.to_owned(), rules.clone()),
            None => index.remove(name),
        };
        if index.is_empty() {
            self.literal.remove(&resource);
        }
    }

    /// The ACLs that match, in sorted order.
    pub fn matching(&self, filter: &AclFilter) -> Vec<Acl> {
        self.search(filter).0
    }

    /// Those that match, in order, and how many entries it looked at. A filter that gives a name or
    /// a principal goes straight to it.
    pub fn search(&self, filter: &AclFilter) -> (Vec<Acl>, usize) {
        let (mut found, mut visits) = (Vec::new(), 0);
        let exact_name = filter.name.as_ref().filter(|_| filter.pattern != Pattern::MATCH);
        let kinds = self.by_name.iter().filter(|(kind, _)| filter.resource.admits(kind.0));
        for (&(resource, pattern), names) in kinds {
            for (name, principals) in one_or_all(names, exact_name) {
                visits += 1;
                if !filter.admits_name(pattern, name) {
                    continue;
                }
                for (principal, rules) in one_or_all(principals, filter.principal.as_ref()) {
                    visits += rules.len();
                    let rules = rules.iter().filter(|rule| filter.admits_rule(rule));
                    found.extend(rules.map(|rule| acl((resource, pattern), name, principal, rule)));
                }
            }
        }
        (found, visits)
    }

    /// The ACLs that differ between the two sets. It skips all that they share.
    pub(super) fn changes_to(&self, new: &Self) -> Vec<GrantChange> {
        let (no_names, no_principals, no_rules) = Default::default();
        let mut changes = Vec::new();
        for &kind in self.by_name.keys().chain(new.by_name.keys()).collect::<BTreeSet<_>>() {
            let [old, new] = [self, new].map(|acls| acls.by_name.get(&kind).unwrap_or(&no_names));
            for (name, old, new) in old.diff(new).map(sides) {
                let [old, new] = [old, new].map(|it| it.unwrap_or(&no_principals));
                for (principal, old, new) in old.diff(new).map(sides) {
                    let [old, new] = [old, new].map(|it| it.unwrap_or(&no_rules));
                    changes.extend(old.diff(new).map(|change| {
                        let (DiffItem::Add(rule) | DiffItem::Remove(rule)) = change;
                        let stays = matches!(change, DiffItem::Add(_));
                        GrantChange::Acl(acl(kind, name, principal, rule), stays)
                    }));
                }
            }
        }
        changes
    }

    pub fn named(
        &self,
        resource: Resource,
        pattern: Pattern,
    ) -> impl Iterator<Item = (&str, &Rules)> {
        let names = self.by_name.get(&(resource, pattern)).into_iter().flatten();
        names.map(|(name, rules)| (name.as_str(), rules))
    }

    /// The rules of the name itself, of the wildcard, and of each of its prefixes.
    pub fn bearing_on<'a>(
        &'a self,
        resource: Resource,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Rules> {
        let literal = self.literal.get(&resource);
        let prefixed = self.by_name.get(&(resource, Pattern::PREFIXED));
        let exact = [name, WILDCARD].into_iter().filter_map(move |name| literal?.get(name));
        let mut longest = Some(name);
        // Each lookup finds a prefix, or shows how much shorter the next one must be.
        let prefixes = std::iter::from_fn(move || {
            loop {
                let bound = longest?;
                let (key, rules) = prefixed?.get_prev(bound)?;
                let shared = key.bytes().zip(bound.bytes()).take_while(|(a, b)| a == b).count();
                let is_prefix = shared == key.len();
                let next = shared.checked_sub(is_prefix.into());
                longest = next.map(|bytes| &bound[..bound.floor_char_boundary(bytes)]);
                if is_prefix {
                    return Some(rules);
                }
            }
        });
        exact.chain(prefixes)
    }
}

fn one_or_all<'a, V>(
    map: &'a OrdMap<String, V>,
    key: Option<&String>,
) -> impl Iterator<Item = (&'a String, &'a V)> + use<'a, V> {
    let bound = key.map_or(Unbounded, Included);
    map.range::<_, String>((bound, bound))
}

fn acl((resource, pattern): (Resource, Pattern), name: &str, principal: &str, rule: &Rule) -> Acl {
    Acl { resource, pattern, name: name.into(), principal: principal.into(), rule: rule.clone() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn acl(is_prefix: bool, name: &str) -> Acl {
        Acl {
            resource: Resource::TOPIC,
            pattern: if is_prefix { Pattern::PREFIXED } else { Pattern::LITERAL },
            name: name.into(),
            principal: format!("User:{is_prefix}{name}"),
            rule: Rule { host: "*".into(), action: Action::READ, permission: Permission::ALLOW },
        }
    }

    proptest! {
        #[test]
        fn the_index_finds_what_a_scan_finds(
            all in prop::collection::vec((any::<bool>(), "[aéè*]{0,4}"), 0..40),
            name in "[aéè]{0,5}",
        ) {
            let mut acls = Acls::default();
            all.iter().for_each(|(is_prefix, name)| acls.insert(acl(*is_prefix, name)));
            let indexed: BTreeSet<_> =
                acls.bearing_on(Resource::TOPIC, &name).flat_map(|it| it.keys().cloned()).collect();
            let filter = AclFilter { pattern: Pattern::MATCH, name: Some(name), ..AclFilter::ALL };
            let scanned = acls.matching(&filter).into_iter().map(|acl| acl.principal);
            prop_assert_eq!(indexed, scanned.collect::<BTreeSet<_>>());

            all.iter().for_each(|(is_prefix, name)| acls.remove(&acl(*is_prefix, name)));
            prop_assert_eq!(acls, Acls::default());
        }

        #[test]
        fn filters_and_changes_agree_with_a_plain_set(
            edits in prop::collection::vec((any::<[bool; 2]>(), "[a-e]{1,3}", 0..2_u8, 0..2_u8), 0..400),
            split in 0..400_usize,
        ) {
            let (mut acls, mut set) = (Acls::default(), BTreeSet::new());
            let mut old = (acls.clone(), set.clone());
            for (step, ([stays, is_prefix], name, user, host)) in edits.into_iter().enumerate() {
                let mut acl = Acl { principal: format!("User:{user}"), ..acl(is_prefix, &name) };
                acl.rule.host = host.to_string();
                if stays {
                    acls.insert(acl.clone());
                    set.insert(acl);
                } else {
                    acls.remove(&acl);
                    set.remove(&acl);
                }
                if step == split {
                    old = (acls.clone(), set.clone());
                }
            }
            let changed = old.1.symmetric_difference(&set);
            let expected = changed.map(|acl| GrantChange::Acl(acl.clone(), set.contains(acl)));
            prop_assert_eq!(old.0.changes_to(&acls), expected.collect::<Vec<_>>());

            let (name, principal) = (Some("a".into()), Some("User:1".into()));
            let (found, visits) = acls.search(&AclFilter { name, principal, ..AclFilter::ALL });
            set.retain(|acl| acl.name == "a" && acl.principal == "User:1");
            prop_assert!(visits <= 2 + found.len());
            prop_assert_eq!(found, Vec::from_iter(set));
        }
    }
}
