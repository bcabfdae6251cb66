//! Asks the brokers who loads the cluster. Visitors who ask the same share one answer.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::node::LocalNode;
use super::survey::{NO_ANSWER_YET, Survey};
use crate::client::Client;
use crate::client::traffic::{ClusterTraffic, TrafficReader};
use crate::wire::traffic::{Measure, Query};

pub(super) const ROWS_MAX: usize = 200;
/// Above the time for which a frozen broker holds a survey up.
const USABLE_FOR: Duration = Duration::from_secs(10);
/// Bounds the memory and the threads that searches take.
const SURVEYS_MAX: usize = 8;

/// The traffic, or why it is not known.
pub(super) type Traffic = Result<ClusterTraffic, String>;
/// An order, and the text that is sought.
type Question = (Measure, String);

pub(super) struct TrafficSurveys {
    node: Arc<LocalNode>,
    /// The one that was asked last is last.
    surveys: Mutex<Vec<(Question, Arc<Survey<Traffic>>)>>,
}

impl TrafficSurveys {
    pub fn new(node: Arc<LocalNode>) -> Self {
        Self { node, surveys: Mutex::default() }
    }

    pub async fn ask(&self, order: Measure, matching: &str) -> Arc<Traffic> {
        let answer = async {
            let (address, identity) = self.node.own_address()?;
            let query = Query { limit: ROWS_MAX, order, matching: matching.into() };
            let run = move || {
                let client = Client::connect(&address, identity);
                let traffic =
                    client.and_then(|mut it| TrafficReader::default().read(&mut it, &query));
                traffic.map_err(|error| error.to_string())
            };
            self.survey((order, matching.into()))?.findings(USABLE_FOR, run).await
        };
        answer.await.unwrap_or_else(|| Arc::new(Err(NO_ANSWER_YET.into())))
    }

    /// `None` if there is no room for another.
    fn survey(&self, question: Question) -> Option<Arc<Survey<Traffic>>> {
        let mut surveys = self.surveys.lock().expect("its holders do not panic");
        let known = surveys.iter().position(|(asked, _)| *asked == question);
        let survey = known.map(|at| surveys.remove(at).1).unwrap_or_default();
        if surveys.len() == SURVEYS_MAX {
            let idle = surveys.iter().position(|(_, survey)| !survey.is_running())?;
            surveys.remove(idle);
        }
        surveys.push((question, survey.clone()));
        Some(survey)
    }
}
