//! The stored and sent form of changes to ACLs, SCRAM credentials and quotas.
//!
//! They are lists of [`Record`] in postcard's encoding, which goes by position. So the types here
//! never change. A new field takes a new variant at the end, and a feature level that allows it.

use flatbuffers::{Vector, WIPOffset};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::flat::{Builder, Malformed};
use crate::config::ScramHash;
use crate::metadata::{
    Acl, Action, Credential, GrantChange, Pattern, Permission, QuotaEntity, QuotaKind, QuotaName,
    Resource, Rule,
};

#[derive(Serialize, Deserialize)]
enum Record {
    AclV1 {
        acl: AclV1,
        stays: bool,
    },
    CredentialV1 {
        user: String,
        hash: HashV1,
        keys: Option<KeysV1>,
    },
    QuotaV1 {
        user: PartyV1,
        client: PartyV1,
        flow: FlowV1,
        rate: Option<u64>,
    },
    /// From feature level 2 on.
    CredentialV2 {
        user: String,
        hash: HashV1,
        keys: KeysV1,
        created: u64,
    },
}

/// The numbers are those of Kafka's protocol.
#[derive(Serialize, Deserialize)]
struct AclV1 {
    resource: i8,
    pattern: i8,
    name: String,
    principal: String,
    host: String,
    action: i8,
    permission: i8,
}

#[derive(Serialize, Deserialize)]
enum HashV1 {
    Sha256,
    Sha512,
}

#[derive(Serialize, Deserialize)]
struct KeysV1 {
    salt: Vec<u8>,
    iterations: u32,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum PartyV1 {
    Unnamed,
    Default,
    Named(String),
}

#[derive(Serialize, Deserialize)]
enum FlowV1 {
    Produce,
    Fetch,
}

type Encoded<'a> = Vector<'a, u8>;

pub(super) fn write_changes(
    b: &mut Builder,
    changes: &[GrantChange],
) -> WIPOffset<Encoded<'static>> {
    write(b, &records(changes))
}

pub(super) fn read_changes(bytes: Encoded) -> Result<Vec<GrantChange>, Malformed> {
    read(bytes).map(changes)
}

pub(super) fn write_lists(
    b: &mut Builder,
    lists: &[Vec<GrantChange>],
) -> WIPOffset<Encoded<'static>> {
    write(b, &lists.iter().map(|list| records(list)).collect::<Vec<_>>())
}

pub(super) fn read_lists(bytes: Encoded) -> Result<Vec<Vec<GrantChange>>, Malformed> {
    Ok(read::<Vec<_>>(bytes)?.into_iter().map(changes).collect())
}

fn write(b: &mut Builder, records: &impl Serialize) -> WIPOffset<Encoded<'static>> {
    b.create_vector(&postcard::to_stdvec(records).expect("a vector has room for anything"))
}

fn read<T: DeserializeOwned>(bytes: Encoded) -> Result<T, Malformed> {
    postcard::from_bytes(bytes.bytes()).map_err(|_| Malformed::Value("ACL, credential or quota"))
}

fn records(changes: &[GrantChange]) -> Vec<Record> {
    changes.iter().cloned().map(Record::from).collect()
}

fn changes(records: Vec<Record>) -> Vec<GrantChange> {
    records.into_iter().map(GrantChange::from).collect()
}

/// Uses the oldest variant that can hold the whole change, so that older nodes can read it.
impl From<GrantChange> for Record {
    fn from(change: GrantChange) -> Self {
        match change {
            GrantChange::Acl(Acl { resource, pattern, name, principal, rule }, stays) => {
                let Rule { host, action: Action(action), permission: Permission(permission) } =
                    rule;
                let (resource, pattern) = (resource.0, pattern.0);
                let acl = AclV1 { resource, pattern, name, principal, host, action, permission };
                Self::AclV1 { acl, stays }
            }
            GrantChange::Credential((user, hash), credential) => {
                let hash = match hash {
                    ScramHash::Sha256 => HashV1::Sha256,
                    ScramHash::Sha512 => HashV1::Sha512,
                };
                let Some(Credential { salt, iterations, stored_key, server_key, created }) =
                    credential
                else {
                    return Self::CredentialV1 { user, hash, keys: None };
                };
                let keys = KeysV1 { salt, iterations, stored_key, server_key };
                match created {
                    0 => Self::CredentialV1 { user, hash, keys: Some(keys) },
                    _ => Self::CredentialV2 { user, hash, keys, created },
                }
            }
            GrantChange::Quota((QuotaEntity { user, client }, flow), rate) => {
                let [user, client] = [user, client].map(|party| match party {
                    QuotaName::Unnamed => PartyV1::Unnamed,
                    QuotaName::Default => PartyV1::Default,
                    QuotaName::Named(name) => PartyV1::Named(name),
                });
                let flow = match flow {
                    QuotaKind::Produce => FlowV1::Produce,
                    QuotaKind::Fetch => FlowV1::Fetch,
                };
                Self::QuotaV1 { user, client, flow, rate }
            }
        }
    }
}

impl From<Record> for GrantChange {
    fn from(record: Record) -> Self {
        match record {
            Record::AclV1 { acl, stays } => {
                let AclV1 { resource, pattern, name, principal, host, action, permission } = acl;
                let rule =
                    Rule { host, action: Action(action), permission: Permission(permission) };
                let (resource, pattern) = (Resource(resource), Pattern(pattern));
                Self::Acl(Acl { resource, pattern, name, principal, rule }, stays)
            }
            Record::CredentialV1 { user, hash, keys } => credential(user, hash, keys, 0),
            Record::CredentialV2 { user, hash, keys, created } => {
                credential(user, hash, Some(keys), created)
            }
            Record::QuotaV1 { user, client, flow, rate } => {
                let [user, client] = [user, client].map(|party| match party {
                    PartyV1::Unnamed => QuotaName::Unnamed,
                    PartyV1::Default => QuotaName::Default,
                    PartyV1::Named(name) => QuotaName::Named(name),
                });
                let flow = match flow {
                    FlowV1::Produce => QuotaKind::Produce,
                    FlowV1::Fetch => QuotaKind::Fetch,
                };
                Self::Quota((QuotaEntity { user, client }, flow), rate)
            }
        }
    }
}

fn credential(user: String, hash: HashV1, keys: Option<KeysV1>, created: u64) -> GrantChange {
    let hash = match hash {
        HashV1::Sha256 => ScramHash::Sha256,
        HashV1::Sha512 => ScramHash::Sha512,
    };
    let credential = keys.map(|KeysV1 { salt, iterations, stored_key, server_key }| Credential {
        salt,
        iterations,
        stored_key,
        server_key,
        created,
    });
    GrantChange::Credential((user, hash), credential)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_stored_as(change: GrantChange, stored: &[u8]) {
        assert_eq!(postcard::to_stdvec(&Record::from(change.clone())).unwrap(), stored);
        assert_eq!(GrantChange::from(postcard::from_bytes::<Record>(stored).unwrap()), change);
    }

    #[test]
    fn the_stored_forms_never_change() {
        let [acl, password, quota] = GrantChange::one_of_each();
        assert_stored_as(acl, b"\0\x03\x04\x01t\x06User:u\x01*\x04\x02\x01");
        assert_stored_as(password.clone(), b"\x01\x01u\x01\x01\x01\x07\x05\x01\x08\x01\x09");
        assert_stored_as(quota, b"\x02\x01\x02\x01c\x01\x01\x06");

        let GrantChange::Credential(key, Some(keys)) = password else { panic!() };
        assert_stored_as(GrantChange::Credential(key.clone(), None), b"\x01\x01u\x01\0");
        let dated = GrantChange::Credential(key, Some(Credential { created: 4, ..keys }));
        assert_stored_as(dated, b"\x03\x01u\x01\x01\x07\x05\x01\x08\x01\x09\x04");
    }
}
