//! DescribeUserScramCredentials and AlterUserScramCredentials.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError::{
    DuplicateResource, ResourceNotFound, UnacceptableCredential, UnsupportedSaslMechanism,
};
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use crate::api::access::CLUSTER;
use crate::api::context::{Context, NAME_BYTES_MAX, code_and_message, refusal, repeated};
use crate::config::{Mechanism, ScramHash};
use crate::metadata::{Action, GrantChange, Refusal};
use crate::security::scram::{self, ITERATIONS};

const REPEATED: &str = "The request names this user more than once.";

pub async fn describe(
    cx: &Context,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let (image, asked) = (cx.broker.image(), request.users.unwrap_or_default());
    let failed = |user: &str, refusal| {
        let (code, message) = code_and_message(Err(refusal));
        let result =
            DescribeUserScramCredentialsResult::default().with_user(user.to_owned().into());
        result.with_error_code(code).with_error_message(message)
    };
    let response = DescribeUserScramCredentialsResponse::default();
    if let Err(denied) = cx.require(Action::DESCRIBE, CLUSTER) {
        let (code, message) = code_and_message(Err(denied.into()));
        let results = asked.iter().map(|_| failed("", denied.into())).collect();
        return response.with_error_code(code).with_error_message(message).with_results(results);
    }
    let (credentials, asked) = (&image.grants.credentials, asked.iter().map(|it| it.name.as_str()));
    let (repeats, mut users) = (repeated(asked.clone()), asked.collect::<Vec<_>>());
    if users.is_empty() {
        users.extend(credentials.keys().map(|(user, _)| user.as_str()));
    }
    users.sort_unstable();
    users.dedup();
    let results = users.into_iter().map(|user| {
        let infos = ScramHash::ALL.into_iter().filter_map(|hash| {
            let iterations = credentials.get(&(user.to_owned(), hash))?.iterations as i32;
            Some(CredentialInfo::default().with_mechanism(hash as i8).with_iterations(iterations))
        });
        match infos.collect::<Vec<_>>() {
            _ if repeats.contains(user) => failed(user, refusal(DuplicateResource, REPEATED)),
            infos if infos.is_empty() => {
                failed(user, refusal(ResourceNotFound, "The user has no SCRAM password."))
            }
            infos => DescribeUserScramCredentialsResult::default()
                .with_user(user.to_owned().into())
                .with_credential_infos(infos),
        }
    });
    response.with_results(results.collect())
}

pub async fn alter(
    cx: &Context,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let admitted = cx.require(Action::ALTER, CLUSTER).map_err(Refusal::from);
    let deletions = request.deletions.iter().map(|asked| {
        (
            &asked.name,
            key(cx, &asked.name, asked.mechanism).map(|key| GrantChange::Credential(key, None)),
        )
    });
    let upsertions = request.upsertions.iter().map(|asked| (&asked.name, upsertion(cx, asked)));
    let mut plans = BTreeMap::<_, Result<_, Refusal>>::new();
    for (user, change) in deletions.chain(upsertions) {
        let plan = admitted.clone().and(change).map(|change| vec![change]);
        let repeat = || plan.clone().and(Err(refusal(DuplicateResource, REPEATED)));
        plans
            .entry(user.clone())
            .and_modify(|earlier| *earlier = earlier.clone().and(repeat()))
            .or_insert(plan);
    }
    let (users, plans): (Vec<_>, Vec<_>) = plans.into_iter().unzip();
    let results = users.into_iter().zip(cx.change_grants(plans).await).map(|(user, outcome)| {
        let (code, message) = code_and_message(outcome);
        let result = AlterUserScramCredentialsResult::default().with_user(user);
        result.with_error_code(code).with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(results.collect())
}

fn key(cx: &Context, user: &str, mechanism: i8) -> Result<(String, ScramHash), Refusal> {
    if user.is_empty() || user.len() > NAME_BYTES_MAX {
        let message = format!("A user's name has 1 to {NAME_BYTES_MAX} bytes.");
        return Err(refusal(UnacceptableCredential, message));
    }
    let Some(hash) = ScramHash::from_wire(mechanism) else {
        return Err(refusal(UnsupportedSaslMechanism, "Use SCRAM-SHA-256 or SCRAM-SHA-512."));
    };
    let listeners = cx.broker.config().security.listeners.values();
    let mut logins = listeners.flat_map(|it| &it.sasl).flat_map(|sasl| &sasl.users);
    if logins.any(|login| login.mechanism == Mechanism::Scram(hash) && login.user == user) {
        let message = "This user's password is in the nodes' sasl.jaas.config. Change it there.";
        return Err(refusal(UnacceptableCredential, message));
    }
    Ok((user.into(), hash))
}

fn upsertion(cx: &Context, asked: &ScramCredentialUpsertion) -> Result<GrantChange, Refusal> {
    let (user, hash) = key(cx, &asked.name, asked.mechanism)?;
    let Some(iterations) =
        u32::try_from(asked.iterations).ok().filter(|it| ITERATIONS.contains(it))
    else {
        let message = format!("Use {} to {} iterations.", ITERATIONS.start(), ITERATIONS.end());
        return Err(refusal(UnacceptableCredential, message));
    };
    if !(1..=NAME_BYTES_MAX).contains(&asked.salt.len())
        || asked.salted_password.len() != scram::key_bytes(hash)
    {
        let message = "The salt or the salted password has an impossible length.";
        return Err(refusal(UnacceptableCredential, message));
    }
    let credential = scram::credential(hash, &asked.salted_password, &asked.salt, iterations);
    Ok(GrantChange::Credential((user, hash), Some(credential)))
}
