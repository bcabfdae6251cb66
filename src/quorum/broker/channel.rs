//! Carries other threads' requests to whichever controller is active.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use super::liveness::Liveness;
use crate::config::NodeConfig;
use crate::metadata::{ControllerLink, GrantChange, OnAnswer, Request, Response, Unanswered};

/// Past this many waiting requests, further ones fail at once.
pub const REQUESTS_MAX: usize = 1024;

pub type Call = (Request, oneshot::Sender<Response>);

pub struct ControllerChannel {
    runtime: Handle,
    room: Arc<Semaphore>,
    /// The latest session's queue, which is closed once that session has ended.
    session: watch::Sender<Option<mpsc::Sender<Call>>>,
    /// How many ISR changes wait for their answers.
    isr_changes: watch::Sender<usize>,
    pub liveness: Liveness,
    pub has_majority: AtomicBool,
}

impl ControllerChannel {
    pub fn new(runtime: Handle, config: &NodeConfig) -> Self {
        let room = Arc::new(Semaphore::new(REQUESTS_MAX));
        let liveness =
            Liveness::new(config.shard_cores.len(), config.broker_session_timeout, Instant::now());
        let (session, isr_changes) = (watch::Sender::new(None), watch::Sender::new(0));
        ControllerChannel {
            runtime,
            room,
            session,
            isr_changes,
            liveness,
            has_majority: false.into(),
        }
    }

    pub async fn until_isr_change_waits(&self) {
        let _ = self.isr_changes.subscribe().wait_for(|&waiting| waiting > 0).await;
    }

    /// Sends requests to the returned queue from now on.
    pub fn open_session(&self) -> mpsc::Receiver<Call> {
        let (sender, calls) = mpsc::channel(REQUESTS_MAX);
        self.session.send_replace(Some(sender));
        calls
    }
}

impl ControllerLink for ControllerChannel {
    fn submit(&self, request: Request, timeout: Duration, on_answer: OnAnswer) {
        let answer = Answer(Some(on_answer));
        let Ok(permit) = self.room.clone().try_acquire_owned() else { return };
        let session = self.session.subscribe();
        let changes_isr =
            matches!(request, Request::AlterIsr { .. } | Request::ReportDiskFailure(_));
        let count = changes_isr.then(|| self.isr_changes.clone());
        self.runtime.spawn(async move {
            count.iter().for_each(|count| count.send_modify(|waiting| *waiting += 1));
            let response = tokio::time::timeout(timeout, ask(session, request)).await;
            count.iter().for_each(|count| count.send_modify(|waiting| *waiting -= 1));
            drop(permit);
            if let Ok(Some(response)) = response {
                answer.give(response);
            }
        });
    }

    fn report_progress(&self, shard: usize) {
        self.liveness.report_progress(shard, Instant::now());
    }

    fn report_lost_connection(&self) {
        self.liveness.note_shard_suspicion(Instant::now());
    }

    fn settled_version(&self) -> Option<u64> {
        self.liveness.settled_version(Instant::now())
    }

    fn has_majority(&self) -> bool {
        self.has_majority.load(Ordering::Relaxed)
    }
}

async fn ask(
    mut session: watch::Receiver<Option<mpsc::Sender<Call>>>,
    request: Request,
) -> Option<Response> {
    loop {
        let is_open = |queue: &Option<mpsc::Sender<_>>| queue.iter().any(|q| !q.is_closed());
        let queue = session.wait_for(is_open).await.ok()?.clone()?;
        let (reply, response) = oneshot::channel();
        if queue.send((request.clone(), reply)).await.is_err() {
            continue;
        }
        match response.await {
            Ok(response) => return Some(response),
            Err(_) if is_safe_to_repeat(&request) => {}
            Err(_) => return None,
        }
    }
}

/// Repeating a creation or deletion that was applied would report it as failed. So would
/// repeating a change of voters, but the active controller can leave only by way of its successor.
fn is_safe_to_repeat(request: &Request) -> bool {
    match request {
        Request::AlterIsr { .. }
        | Request::AllocateProducerIds
        | Request::DescribeQuorum
        | Request::ChangeVoter(_)
        | Request::AlterConfigs { .. }
        | Request::ChangeLanes(_)
        | Request::EndLeaderEpochs(_)
        | Request::ReportDiskFailure(_)
        | Request::ReportLoad { .. }
        | Request::ReportLogEnds { .. } => true,
        Request::CreateTopics { validate_only, .. }
        | Request::CreatePartitions { validate_only, .. } => *validate_only,
        Request::Reassign { partitions, .. } => partitions.iter().all(|p| p.target.is_some()),
        Request::ChangeGrants(lists) => {
            !lists.iter().flatten().any(|change| matches!(change, GrantChange::Credential(_, None)))
        }
        Request::DeleteTopics(_) | Request::ElectLeaders { .. } | Request::UnregisterBroker(_) => {
            false
        }
    }
}

/// Calls back exactly once, even if its task is dropped with the runtime.
struct Answer(Option<OnAnswer>);

impl Answer {
    fn give(mut self, response: Response) {
        if let Some(on_answer) = self.0.take() {
            on_answer(Ok(response));
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if let Some(on_answer) = self.0.take() {
            on_answer(Err(Unanswered));
        }
    }
}
