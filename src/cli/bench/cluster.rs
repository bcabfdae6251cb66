//! Which cluster a run measured, as far as its brokers will say.

use std::fmt;

use bytes::Bytes;
use kafka_protocol::messages::{ApiVersionsRequest, DescribeClusterRequest};
use serde::{Deserialize, Serialize};

use crate::client::Client;
use crate::client::admin::PATIENCE;
use crate::wire::lag::VERSION_TAG;

/// Kafka does not tell its version, but each release supports a higher `metadata.version`. These
/// are the first levels of each.
const KAFKA_RELEASES: &[(i16, &str)] = &[
    (4, "3.3"),
    (8, "3.4"),
    (9, "3.5"),
    (12, "3.6"),
    (15, "3.7"),
    (20, "3.8"),
    (21, "3.9"),
    (22, "4.0"),
    (26, "4.1"),
    (28, "4.2"),
    (30, "4.3"),
    (31, "4.4"),
    (34, "4.5 or later"),
];

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Cluster {
    /// None for the command's own local nodes.
    pub bootstrap_server: Option<String>,
    pub id: Option<String>,
    /// That of one broker, such as "Kafka 4.4".
    pub version: Option<String>,
}

impl Cluster {
    /// What a broker refuses to tell is left out.
    pub fn describe(client: &mut Client, bootstrap_server: Option<String>) -> Self {
        let tags = [(VERSION_TAG, Bytes::new())].into();
        let request = DescribeClusterRequest::default().with_unknown_tagged_fields(tags);
        let reply = client.call_any(&request, PATIENCE).unwrap_or_default();
        let own = reply.unknown_tagged_fields.get(&VERSION_TAG);
        let own = own.and_then(|json| serde_json::from_slice::<String>(json).ok());
        Self {
            bootstrap_server,
            id: Some(reply.cluster_id.to_string()).filter(|id| !id.is_empty()),
            version: own.map(|it| format!("Corelane {it}")).or_else(|| kafka_version(client)),
        }
    }
}

fn kafka_version(client: &mut Client) -> Option<String> {
    let request = ApiVersionsRequest::default()
        .with_client_software_name("corelane".into())
        .with_client_software_version(env!("CARGO_PKG_VERSION").into());
    let features = client.call_any(&request, PATIENCE).ok()?.supported_features;
    let level = features.iter().find(|it| &*it.name == "metadata.version")?.max_version;
    let (_, release) = KAFKA_RELEASES.iter().rfind(|(first, _)| *first <= level)?;
    Some(format!("Kafka {release}"))
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.version.as_deref().unwrap_or("a broker of unknown version"))?;
        match &self.bootstrap_server {
            Some(address) => write!(f, " at {address}")?,
            None => f.write_str(" on local nodes")?,
        }
        self.id.iter().try_for_each(|id| write!(f, ", cluster {id}"))
    }
}
