//! Asks every broker who loads it, and adds up their answers.

use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::ResponseError::ClusterAuthorizationFailed;
use kafka_protocol::messages::DescribeClusterRequest;
use serde::Serialize;

use super::nodes::Broker;
use super::{Client, Connection, Error, Identity, Result};
use crate::wire::traffic::{self, Query, Report};

/// A broker that takes longer is left out, so that it does not hold up the view of the others.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Each broker is asked for at least this many rows, since a client that is spread over all brokers
/// may be among the busiest on none.
const ROWS_MIN: usize = 200;

#[derive(Clone, Debug, Default, Serialize)]
pub struct ClusterTraffic {
    /// The brokers that the report covers.
    pub brokers: Vec<i32>,
    /// The others, each with the reason.
    pub missing_brokers: BTreeMap<i32, String>,
    #[serde(flatten)]
    pub report: Report,
}

/// Keeps a connection to each broker from one reading to the next.
#[derive(Default)]
pub struct TrafficReader {
    connections: BTreeMap<i32, Connection>,
}

impl TrafficReader {
    /// Asks all brokers at the same time. It fails only if none gives a report.
    pub fn read(&mut self, client: &mut Client, query: &Query) -> Result<ClusterTraffic> {
        let (_, brokers) = client.node_admin().brokers().map_err(|error| match error {
            // Kafka before 4.0 cannot list its fenced brokers.
            Error::Protocol { address, problem } => {
                Error::Protocol { address, problem: format!("{problem}; is it Corelane?") }
            }
            other => other,
        })?;
        let (mut kept, identity) = (std::mem::take(&mut self.connections), &client.identity);
        let asked = &Query { limit: query.limit.max(ROWS_MIN), ..query.clone() };
        let answers: Vec<_> = std::thread::scope(|scope| {
            let threads = brokers.iter().map(|broker| {
                let kept = kept.remove(&broker.id);
                scope.spawn(move || ask(broker, kept, identity, asked))
            });
            let threads: Vec<_> = threads.collect();
            threads.into_iter().map(|it| it.join().expect("asking does not panic")).collect()
        });
        let (mut traffic, mut reports, mut failures) = (ClusterTraffic::default(), vec![], vec![]);
        for (broker, answer) in brokers.iter().zip(answers) {
            match answer {
                Ok((connection, report)) => {
                    self.connections.insert(broker.id, connection);
                    traffic.brokers.push(broker.id);
                    reports.push(report);
                }
                Err(error) => {
                    traffic.missing_brokers.insert(broker.id, error.to_string());
                    failures.push((broker.is_fenced, error));
                }
            }
        }
        match failures.into_iter().min_by_key(|(is_fenced, _)| *is_fenced) {
            Some((_, error)) if reports.is_empty() => Err(error),
            _ => Ok(ClusterTraffic { report: Report::merge(reports, query), ..traffic }),
        }
    }
}

fn ask(
    broker: &Broker,
    kept: Option<Connection>,
    identity: &Identity,
    query: &Query,
) -> Result<(Connection, Report)> {
    if broker.is_fenced {
        return Err(Error::Protocol { address: broker.address.clone(), problem: "is down".into() });
    }
    let mut connection = match kept.filter(|kept| kept.check_open().is_ok()) {
        Some(kept) => kept,
        None => Connection::open(&broker.address, identity)?,
    };
    let query = serde_json::to_vec(query).expect("numbers and names always serialize");
    let request =
        DescribeClusterRequest::default().with_unknown_tagged_field(traffic::TAG, query.into());
    let reply = connection.call(&request, TIMEOUT)?;
    let Some(json) = reply.unknown_tagged_fields.get(&traffic::TAG) else {
        let problem = "does not report its traffic: it is not Corelane, or is an older release";
        return Err(connection.violation(problem.into()));
    };
    match serde_json::from_slice(json) {
        Ok(Some(report)) => Ok((connection, report)),
        Ok(None) => {
            let message = "it takes the Describe permission on the cluster".into();
            Err(Error::refused("the traffic".into(), ClusterAuthorizationFailed, Some(&message)))
        }
        Err(error) => Err(connection.violation(format!("sent a malformed report: {error}"))),
    }
}
