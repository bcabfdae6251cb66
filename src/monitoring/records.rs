//! Fetches records for a visitor of the page. It goes through a Kafka listener under the visitor's
//! own login and never under the node's, so the brokers decide what may be read.

use std::sync::Arc;

use hyper::StatusCode;
use kafka_protocol::ResponseError;
use tokio::sync::Semaphore;

use super::node::LocalNode;
use super::visitor::Visitor;
use crate::client::latest::{Latest, latest_records};
use crate::client::{self, Client, Identity};
use crate::config::{ClientAuth, Listener, Login, Mechanism, NodeConfig, Secret, host_and_port};
use crate::metadata::{Action, Resource};
use crate::security::Caller;

/// A listener, and how a visitor logs in there.
pub(super) struct Access<'a> {
    listener: &'a Listener,
    /// `None` where clients are anonymous.
    pub mechanism: Option<Mechanism>,
}

impl<'a> Access<'a> {
    /// All that the page offers. Either each needs a login, or none does.
    pub fn offered(config: &'a NodeConfig) -> Vec<Self> {
        let protection = |listener: &Listener| &config.security.listeners[&listener.name];
        let listeners = config.listeners.iter().filter(|listener| !listener.is_controller);
        // Beside a listener that authenticates, an open one is usually kept for the brokers.
        let needs_login = listeners.clone().any(|listener| protection(listener).authenticates());
        let mut offered = Vec::new();
        for listener in listeners {
            let protection = protection(listener);
            // The node would answer with its own certificate.
            if protection.tls.as_ref().is_some_and(|tls| tls.client_auth != ClientAuth::None) {
                continue;
            }
            let mechanisms = protection.sasl.iter().flat_map(|sasl| &sasl.mechanisms);
            let with_password = mechanisms.filter(|&&it| it != Mechanism::OAuthBearer);
            offered.extend(with_password.map(|&it| Self { listener, mechanism: Some(it) }));
            offered.extend((!needs_login).then_some(Self { listener, mechanism: None }));
        }
        offered.sort_by_key(|access| access.listener.name == config.inter_broker_listener);
        offered
    }

    pub fn name(&self) -> String {
        let mechanism = self.mechanism.map_or("anonymous", Mechanism::name);
        format!("{mechanism} on {}", self.listener.name)
    }
}

/// What a visitor has filled in.
#[derive(Clone)]
pub(super) struct RecordsRequest {
    pub topic: String,
    /// Empty for all.
    pub partition: String,
    /// The name of an [`Access`], or empty for the first.
    pub access: String,
    pub user: String,
    pub password: Secret,
}

pub(super) struct Refusal {
    pub status: StatusCode,
    pub reason: String,
}

impl Refusal {
    fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }
}

impl From<client::Error> for Refusal {
    fn from(error: client::Error) -> Self {
        use ResponseError::*;
        let status = match error.code() {
            Some(SaslAuthenticationFailed | TopicAuthorizationFailed) => StatusCode::FORBIDDEN,
            Some(UnknownTopicOrPartition) => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self::new(status, error.to_string())
    }
}

pub(super) struct RecordReader {
    node: Arc<LocalNode>,
    /// One read at a time, since each may hold a large batch and its expanded records.
    turn: Arc<Semaphore>,
}

impl RecordReader {
    pub fn new(node: Arc<LocalNode>) -> Self {
        Self { node, turn: Arc::new(Semaphore::new(1)) }
    }

    pub async fn read(&self, visitor: Visitor, request: RecordsRequest) -> Result<Latest, Refusal> {
        let may = visitor.may_ask_for_records(&self.node.config);
        may.map_err(|remedy| Refusal::new(StatusCode::FORBIDDEN, remedy))?;
        let (node, turn) = (self.node.clone(), self.turn.clone().acquire_owned().await);
        let outcome = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            read(&node, &visitor, request)
        });
        outcome
            .await
            .map_err(|it| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, it.to_string()))?
    }
}

fn read(node: &LocalNode, visitor: &Visitor, request: RecordsRequest) -> Result<Latest, Refusal> {
    let forbidden = |reason: &str| Refusal::new(StatusCode::FORBIDDEN, reason);
    let RecordsRequest { topic, partition, access, user, password } = request;
    let partition = Some(partition.trim()).filter(|text| !text.is_empty()).map(str::parse);
    let partition = partition.transpose().map_err(|_| {
        Refusal::new(StatusCode::BAD_REQUEST, "Give a partition's number, or nothing for all.")
    })?;
    let mut offered = Access::offered(&node.config).into_iter();
    let Access { listener, mechanism } = (offered
        .find(|it| access.is_empty() || it.name() == access))
    .ok_or_else(|| forbidden("This node offers no such login."))?;
    if mechanism.is_some() && (user.is_empty() || user.contains('\0')) {
        return Err(forbidden("Log in as a Kafka user who may read this topic."));
    }
    let login = mechanism.map(|mechanism| Login { mechanism, user, password });
    let user = login.as_ref().map_or(Caller::ANONYMOUS, |login| &login.user);
    let caller = Caller::new(user, visitor.address.ip());

    let tls = node.security.listener(&listener.name).tls.clone();
    let identity = Identity { client_id: "corelane-page".into(), tls, login };
    let address = host_and_port(&listener.advertised_host, listener.advertised_port);
    let client = Client::connect(&address, identity)?;
    // The brokers see this node's address, so ACLs that name hosts are checked here as well.
    let acls = &node.state().image.grants.acls;
    if let Some(authorizer) = &node.security.authorizer
        && !authorizer.allows(acls, &caller, Action::READ, (Resource::TOPIC, &topic))
    {
        let Caller { principal, address } = caller;
        return Err(forbidden(&format!("No ACL lets {principal} read this topic from {address}.")));
    }
    Ok(latest_records(client, &topic, partition)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Beside the open listener PLAINTEXT.
    fn offered(protocol: &str, settings: &[(&str, &str)]) -> Vec<String> {
        let map = format!("PLAINTEXT:PLAINTEXT,OUTER:{protocol}");
        let common = [
            ("listeners", "PLAINTEXT://127.0.0.1:1,OUTER://127.0.0.1:2"),
            ("listener.security.protocol.map", &map),
            ("sasl.enabled.mechanisms", "SCRAM-SHA-512"),
            ("ssl.keystore.location", "node.pem"),
            ("ssl.truststore.location", "ca.pem"),
        ];
        let config = NodeConfig::from_pairs(&[&common, settings].concat()).unwrap();
        Access::offered(&config).iter().map(Access::name).collect()
    }

    #[test]
    fn an_open_listener_is_not_used_beside_one_that_authenticates() {
        assert_eq!(offered("SSL", &[]), ["anonymous on OUTER", "anonymous on PLAINTEXT"]);
        assert_eq!(offered("SASL_SSL", &[]), ["SCRAM-SHA-512 on OUTER"]);
    }

    #[test]
    fn the_nodes_certificate_never_stands_in_for_a_visitors() {
        let key = "listener.name.outer.ssl.client.auth";
        assert_eq!(offered("SSL", &[(key, "requested")]), ["anonymous on PLAINTEXT"]);
        assert!(offered("SSL", &[(key, "required")]).is_empty());
        assert!(offered("SASL_SSL", &[(key, "required")]).is_empty());
    }
}
