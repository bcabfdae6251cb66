//! A producer of one partition.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use corelane::ids::{NodeId, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::InitProducerIdRequest;

use super::produced::{Acks, Batch, Sent};
use super::world::World;
use crate::sim::{Client, Reply, ensure, produce_request};

/// The limit of Kafka's idempotent clients, and the number of batches that a log remembers.
pub const IN_FLIGHT_MAX: usize = 5;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// How long before the next fault a burst is sent, so that the fault finds it in flight.
const AIM_AHEAD: Duration = Duration::from_millis(2);

type Answer = Reply<Result<(), ResponseError>>;

struct Pending {
    batch: Rc<Batch>,
    is_after_faults: bool,
}

pub struct Producer {
    world: Rc<World>,
    id: PartitionId,
    acks: Acks,
    /// An idempotent producer's id and next sequence number, once it has been given an id.
    numbering: Option<(i64, i32)>,
    /// The batches that are not acknowledged, oldest first.
    window: VecDeque<Pending>,
}

impl Producer {
    /// With `acks=all` it is idempotent and retries for ever. Otherwise it never retries.
    pub fn new(world: Rc<World>, id: PartitionId, acks: Acks) -> Self {
        Self { world, id, acks, numbering: None, window: VecDeque::new() }
    }

    pub async fn run(mut self) {
        while let Some(node) = self.world.guess_leader(self.id).filter(|_| !self.is_done()) {
            let error = self.talk_to(node).await;
            let gives_up = error == Some(ResponseError::OutOfOrderSequenceNumber);
            if self.acks == Acks::Leader || (gives_up && self.world.one_in(3)) {
                self = Self::new(self.world, self.id, self.acks);
            }
            self.world.sleep(10..200).await;
        }
    }

    fn is_done(&self) -> bool {
        let is_needed = self.acks == Acks::All && !self.world.history(self.id).is_writable;
        self.world.faults_are_over.get() && !is_needed
    }

    /// Produces until something fails, and returns the broker's error if there was one.
    async fn talk_to(&mut self, node: NodeId) -> Option<ResponseError> {
        let world = self.world.clone();
        let mut client = Client::connect(&world.tcp, node).await?;
        if self.acks == Acks::All && self.numbering.is_none() {
            self.numbering = Some((self.ask_for_id(&mut client).await?, 0));
        }
        let (mut answers, to) = (VecDeque::new(), (node, world.next_serial()));
        let (mut heard_at, mut next_burst) = (world.clock.now(), world.clock.now());
        while !self.is_done() {
            let now = world.clock.now();
            if self.window.is_empty() {
                heard_at = now;
            } else if now > heard_at + REQUEST_TIMEOUT {
                break;
            }
            if now >= next_burst {
                let room = IN_FLIGHT_MAX - self.window.len();
                (0..room.min(world.among(&[1, 1, 1, 2, 5]))).for_each(|_| self.add_batch());
                next_burst = now + world.among(&[world.millis(0..10), world.millis(50..1400)]);
                let near_fault = world.next_fault.get() + world.millis(0..3) - AIM_AHEAD;
                if near_fault > now + 2 * AIM_AHEAD {
                    next_burst = next_burst.min(near_fault);
                }
            }
            for pending in self.window.iter().skip(answers.len()) {
                answers.push_back(self.send(&mut client, to, pending.batch.clone()));
            }
            let Some(answer) = answers.front() else {
                world.clock.sleep(next_burst - now).await;
                continue;
            };
            let Some(answer) = world.clock.within(next_burst - now, client.receive(answer)).await
            else {
                continue;
            };
            if let Err(error) = answer? {
                return Some(error);
            }
            heard_at = world.clock.now();
            answers.pop_front();
            if self.window.pop_front()?.is_after_faults && self.acks == Acks::All {
                world.history(self.id).is_writable = true;
            }
        }
        None
    }

    async fn ask_for_id(&self, client: &mut Client) -> Option<i64> {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let response = client.call(&request, REQUEST_TIMEOUT, |response| response).await?;
        let id = (response.error_code == 0).then_some(response.producer_id.0)?;
        let is_new = self.world.producer_ids.borrow_mut().insert(id);
        ensure!(is_new, "no producer id is issued twice", "{id}");
        Some(id)
    }

    fn send(&self, client: &mut Client, to: (NodeId, i64), batch: Rc<Batch>) -> Answer {
        let (world, sent) =
            (self.world.clone(), Sent::new(&self.world, to, (self.id, batch), self.acks));
        let request = produce_request(&[sent.in_request()], self.acks as i16, REQUEST_TIMEOUT);
        client.send(&request, move |response| sent.check(&world, &response))
    }

    fn add_batch(&mut self) {
        let batch = Batch::draw(&self.world, self.id, self.numbering.as_mut());
        let is_after_faults = self.world.faults_are_over.get();
        self.window.push_back(Pending { batch, is_after_faults });
    }
}
