//! Decides by the ACLs, as Kafka's `StandardAuthorizer` does.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use crate::config::SecurityConfig;
use crate::metadata::{Acls, Action, Pattern, Permission, Resource, Rule, Rules, WILDCARD};

const EVERY_USER: &str = "User:*";

#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    /// Such as `User:alice`.
    pub principal: Arc<str>,
    pub address: IpAddr,
}

impl Caller {
    pub const ANONYMOUS: &str = "ANONYMOUS";

    pub fn new(user: &str, address: IpAddr) -> Self {
        Self { principal: format!("User:{user}").into(), address: address.to_canonical() }
    }

    pub fn user(&self) -> &str {
        &self.principal["User:".len()..]
    }

    /// The rules that apply to this caller and to `action`.
    fn rules_for<'a>(&'a self, rules: &'a Rules, action: Action) -> impl Iterator<Item = &'a Rule> {
        let own = [&*self.principal, EVERY_USER].into_iter().filter_map(|name| rules.get(name));
        own.flatten().filter(move |rule| covers(rule, action) && is_host(&rule.host, self.address))
    }

    fn has(&self, permission: Permission, rules: &Rules, action: Action) -> bool {
        self.rules_for(rules, action).any(|rule| rule.permission == permission)
    }
}

/// Whether `rule` applies to the action. Allowing an operation also allows describing the resource,
/// but denying one does not deny describing it.
fn covers(rule: &Rule, asked: Action) -> bool {
    let implied = match rule.action {
        Action::READ | Action::WRITE | Action::DELETE | Action::ALTER => Some(Action::DESCRIBE),
        Action::ALTER_CONFIGS => Some(Action::DESCRIBE_CONFIGS),
        _ => None,
    };
    [asked, Action::ALL].contains(&rule.action)
        || (rule.permission == Permission::ALLOW && implied == Some(asked))
}

/// `host` is the wildcard, an address, or a block such as `10.0.0.0/8`.
fn is_host(host: &str, address: IpAddr) -> bool {
    if host == WILDCARD {
        return true;
    }
    let (network, length) = host.split_once('/').unwrap_or((host, "128"));
    let differing = match (network.parse().map(|it: IpAddr| it.to_canonical()), address) {
        (Ok(IpAddr::V4(a)), IpAddr::V4(b)) => u128::from(a.to_bits() ^ b.to_bits()) << 96,
        (Ok(IpAddr::V6(a)), IpAddr::V6(b)) => a.to_bits() ^ b.to_bits(),
        _ => return false,
    };
    length.parse().is_ok_and(|length| differing.leading_zeros() >= length)
}

#[derive(Clone, Debug, Default)]
pub struct Authorizer {
    pub super_users: BTreeSet<String>,
    pub allows_without_acl: bool,
}

impl Authorizer {
    pub fn of(config: &SecurityConfig) -> Option<Self> {
        config.has_authorizer.then(|| Self {
            super_users: config.super_users.clone(),
            allows_without_acl: config.allows_without_acl,
        })
    }

    pub fn allows(
        &self,
        acls: &Acls,
        caller: &Caller,
        action: Action,
        (resource, name): (Resource, &str),
    ) -> bool {
        if self.super_users.contains(&*caller.principal) {
            return true;
        }
        let (mut is_named, mut is_allowed) = (false, false);
        for rules in acls.bearing_on(resource, name) {
            is_named = true;
            for rule in caller.rules_for(rules, action) {
                if rule.permission == Permission::DENY {
                    return false;
                }
                is_allowed = true;
            }
        }
        is_allowed || (self.allows_without_acl && !is_named)
    }

    /// Whether some topic could exist that `caller` may write to.
    pub fn allows_some_write(&self, acls: &Acls, caller: &Caller) -> bool {
        let (action, topic) = (Action::WRITE, Resource::TOPIC);
        // No topic has a NUL in its name, so only wildcard and prefix ACLs match these names.
        let allows_under =
            |prefix: &str| self.allows(acls, caller, action, (topic, &format!("{prefix}\0")));
        let granted = |pattern| {
            let names = acls.named(topic, pattern);
            names.filter(|(_, rules)| caller.has(Permission::ALLOW, rules, action)).map(|it| it.0)
        };
        allows_under("")
            || granted(Pattern::LITERAL)
                .any(|name| self.allows(acls, caller, action, (topic, name)))
            || granted(Pattern::PREFIXED).any(allows_under)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::Acl;

    /// Each line is `allow|deny user host action name`; a name that ends in `-` is a prefix.
    fn acls(lines: &[&str]) -> Acls {
        let mut acls = Acls::default();
        for line in lines {
            let words: Vec<_> = line.split(' ').collect();
            let permission = if words[0] == "allow" { Permission::ALLOW } else { Permission::DENY };
            let action = Action::NAMED.iter().find(|it| it.1 == words[3]).unwrap().0;
            acls.insert(Acl {
                resource: Resource::TOPIC,
                pattern: if line.ends_with('-') { Pattern::PREFIXED } else { Pattern::LITERAL },
                name: words[4].into(),
                principal: format!("User:{}", words[1]),
                rule: Rule { host: words[2].into(), action, permission },
            });
        }
        acls
    }

    fn app() -> Caller {
        Caller::new("app", "::ffff:10.1.2.3".parse().unwrap())
    }

    fn allows(authorizer: &Authorizer, lines: &[&str], action: Action) -> bool {
        authorizer.allows(&acls(lines), &app(), action, (Resource::TOPIC, "a-b"))
    }

    #[test]
    fn a_denial_wins_and_a_use_implies_describing() {
        for (lines, action, expected) in [
            (&[][..], Action::READ, false),
            (&["allow app * READ a-b"], Action::READ, true),
            (&["allow app * READ a-b"], Action::WRITE, false),
            (&["allow app * READ a-"], Action::DESCRIBE, true),
            (&["allow app * READ a"], Action::READ, false),
            (&["allow other * ALL *"], Action::READ, false),
            (&["allow * * ALL *"], Action::ALTER, true),
            (&["allow app * READ a-b", "deny * * ALL a-"], Action::READ, false),
            (&["allow app * WRITE *", "deny app * READ a-b"], Action::DESCRIBE, true),
            (&["allow app * ALTER_CONFIGS *"], Action::DESCRIBE_CONFIGS, true),
            (&["allow app * ALTER_CONFIGS *"], Action::DESCRIBE, false),
            (&["allow app 10.1.2.3 READ *"], Action::READ, true),
            (&["allow app 10.1.2.4 READ *"], Action::READ, false),
            (&["allow app 10.0.0.0/15 READ *"], Action::READ, true),
            (&["allow app 10.0.0.0/16 READ *"], Action::READ, false),
            (&["allow app ::/0 READ *"], Action::READ, false),
        ] {
            assert_eq!(allows(&Authorizer::default(), lines, action), expected, "{lines:?}");
        }
    }

    #[test]
    fn any_acl_closes_a_resource_except_to_super_users() {
        let open = Authorizer { allows_without_acl: true, ..Authorizer::default() };
        assert!(allows(&open, &["allow other * READ b"], Action::WRITE));
        assert!(!allows(&open, &["allow other * READ a-"], Action::WRITE));
        let ruled = Authorizer { super_users: ["User:app".into()].into(), ..open };
        assert!(allows(&ruled, &["deny app * ALL *"], Action::WRITE));
    }

    #[test]
    fn a_writer_needs_one_name_that_no_denial_covers() {
        for (lines, expected) in [
            (&["allow app * READ *"][..], false),
            (&["allow app * WRITE a"], true),
            (&["allow app * WRITE a-", "deny app * WRITE a-b"], true),
            (&["allow app * WRITE a-b-", "allow app * ALL a-c", "deny app * WRITE a-"], false),
            (&["allow app * WRITE a", "deny * * ALL *"], false),
        ] {
            let found = Authorizer::default().allows_some_write(&acls(lines), &app());
            assert_eq!(found, expected, "{lines:?}");
        }
    }
}
