//! TLS, SASL, ACLs and quotas.

mod deleted_users;
mod logins;
mod peers;
pub mod pki;
mod privacy;
mod quotas;
mod requests;
mod rules;
mod tls;
mod traffic;
mod transactions;

use std::fs;

use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use crate::support::{Cluster, Connection, Layout};

pub const ADMIN: &str = "--command-config admin.properties";

/// Every listener has `protocol`, and the nodes log in as `admin`. The PLAIN password of each of
/// `users` is its name with `-secret` after it.
pub fn with_sasl(layout: Layout, protocol: &str, users: &[&str]) -> Layout {
    let users: String = users.iter().map(|user| format!(" user_{user}={user}-secret")).collect();
    let own = "username=admin password=admin-secret";
    layout
        .with(&format!("listener.security.protocol.map=PLAINTEXT:{protocol},CONTROLLER:{protocol}"))
        .with("sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512")
        .with(&format!("sasl.jaas.config=PlainLoginModule required {own}{users};"))
        .with("super.users=User:admin")
        .with("offsets.topic.num.partitions=1")
}

pub fn with_acls(layout: Layout) -> Layout {
    layout.with("authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer")
}

pub fn sasl_client(protocol: &str, mechanism: &str, user: &str, password: &str) -> String {
    format!(
        "security.protocol={protocol}\nsasl.mechanism={mechanism}\nssl.truststore.location=ca.pem\n\
         sasl.jaas.config=ScramLoginModule required username=\"{user}\" password=\"{password}\";\n"
    )
}

/// Returns the flag that names the file.
pub fn client_file(cluster: &Cluster, name: &str, settings: &str) -> String {
    fs::write(cluster.scratch.join(format!("{name}.properties")), settings).unwrap();
    format!("--command-config {name}.properties")
}

pub fn start_with_admin(layout: Layout) -> Cluster {
    let cluster = layout.start();
    client_file(
        &cluster,
        "admin",
        &sasl_client("SASL_PLAINTEXT", "PLAIN", "admin", "admin-secret"),
    );
    cluster
}

impl Connection {
    fn try_plain(&mut self, user: &str, password: &str) -> SaslAuthenticateResponse {
        self.call(1, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into()));
        let message = format!("\0{user}\0{password}");
        self.call(2, &SaslAuthenticateRequest::default().with_auth_bytes(message.into()))
    }
}

pub fn connect_as(cluster: &Cluster, user: &str) -> Connection {
    let mut connection = cluster.connect(1);
    assert_eq!(connection.try_plain(user, &format!("{user}-secret")).error_code, 0);
    connection
}
