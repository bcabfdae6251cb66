//! The real [`Controller`], driven as `src/quorum/controller/` does, on a model of the Raft log.
//!
//! The model keeps Raft's promise and no more: entries commit in one order, after a delay. The
//! entry that a deposed leader was writing may or may not commit, and the deposed leader may go on
//! answering heartbeats for a while.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use corelane::controller::{BrokerLevels, ConnectionId, Controller, Draft, Probe, restore};
use corelane::ids::{DirectoryId, NodeId, PartitionId};
use corelane::log::Signal;
use corelane::metadata::{Delta, Image, Registration, Topic, topic_names};
use corelane::peer::control::Message;
use futures_lite::future::or;

use super::balancer;
use super::consumer::Consumer;
use super::counts::Event;
use super::history::History;
use super::produced::Acks;
use super::producer::Producer;
use super::world::{CONTROLLER, World};
use crate::sim::{Alarm, CONNECT_TIMEOUT, End};

pub type Connection = End<Message, Message>;

#[derive(Default)]
pub struct Quorum {
    pub image: RefCell<Arc<Image>>,
    /// The entry that the leader is writing, and its lines for the log.
    proposed: RefCell<Option<(Delta, Vec<String>)>>,
    term: RefCell<Weak<Term>>,
    elected: RefCell<Signal>,
    pub backup: RefCell<Option<Arc<Image>>>,
    /// The backup has been put back, which happens once in a run.
    pub is_restored: Cell<bool>,
    /// No controller has committed an entry since the backup was put back.
    pub is_copy: Cell<bool>,
}

/// The time for which one controller is active.
#[derive(Default)]
struct Term {
    inputs: RefCell<Vec<Input>>,
    has_input: RefCell<Signal>,
    brokers: RefCell<Vec<Weak<Broker>>>,
    is_deposed: Cell<bool>,
    is_over: Cell<bool>,
    ended: RefCell<Signal>,
}

struct Broker {
    id: ConnectionId,
    connection: Connection,
    sent: RefCell<Arc<Image>>,
}

#[expect(clippy::large_enum_variant, reason = "nearly every input is a message")]
enum Input {
    Message(Rc<Broker>, Message),
    Closed(ConnectionId),
    Refused(Probe),
}

impl Term {
    fn post(&self, input: Input) {
        self.inputs.borrow_mut().push(input);
        self.has_input.borrow_mut().raise();
    }

    async fn until_over(&self) {
        poll_fn(|cx| {
            self.ended.borrow_mut().register(cx.waker());
            if self.is_over.get() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    async fn read_from(&self, broker: Rc<Broker>) {
        while let Some(message) = broker.connection.receive().await {
            if let Message::Heartbeat(_) | Message::Register(_) = message {
                broker.connection.send(Message::HeartbeatAnswer);
            }
            self.post(Input::Message(broker.clone(), message));
        }
        self.post(Input::Closed(broker.id));
    }
}

impl World {
    pub fn elect_controller(self: &Rc<Self>, after: Duration) {
        let world = self.clone();
        self.executor.spawn(async move {
            world.clock.sleep(after).await;
            world.network.set_dark(CONTROLLER, false);
            if world.one_in(2) {
                world.apply_proposal();
            }
            let term = Rc::new(Term::default());
            or(term.until_over(), world.hold(&term)).await;
        });
    }

    /// The leader is gone after `lingering`, and another is elected after `gap`. False if there
    /// is none at present.
    pub fn depose_controller(self: &Rc<Self>, lingering: Duration, gap: Duration) -> bool {
        let Some(term) = self.quorum.term.take().upgrade() else { return false };
        term.is_deposed.set(true);
        self.network.set_dark(CONTROLLER, self.one_in(2));
        self.elect_controller(gap);
        let clock = self.clock.clone();
        self.executor.spawn(async move {
            clock.sleep(lingering).await;
            term.is_over.set(true);
            term.ended.borrow_mut().raise();
        });
        true
    }

    /// Waits for an active controller, and gives the broker's end of a connection to it.
    pub async fn call_controller(self: &Rc<Self>, node: NodeId) -> Option<Connection> {
        poll_fn(|cx| {
            self.quorum.elected.borrow_mut().register(cx.waker());
            self.quorum.term.borrow().upgrade().map_or(Poll::Pending, |_| Poll::Ready(()))
        })
        .await;
        let (theirs, connection) = self.network.connect(node, CONTROLLER, CONNECT_TIMEOUT).await?;
        let (term, image) = (self.quorum.term.borrow().upgrade()?, self.image());
        let session_timeout = self.config.broker_session_timeout;
        connection.send(Message::Welcome { session_timeout, snapshot: Delta::snapshot(&image) });
        let id = ConnectionId(term.brokers.borrow().len() as u64 + 1);
        let broker = Rc::new(Broker { id, connection, sent: image.into() });
        term.brokers.borrow_mut().push(Rc::downgrade(&broker));
        self.executor.spawn(async move { or(term.until_over(), term.read_from(broker)).await });
        Some(theirs)
    }

    async fn hold(self: &Rc<Self>, term: &Rc<Term>) {
        let (mut draft, seed) = (Draft::new(self.image()), self.draw(|random| random.u64(..)));
        restore::skip_issued_producer_ids(&mut draft, self.clock.now_ms());
        if self.quorum.is_copy.get() {
            restore::resume_from_copy(&mut draft, self.clock.now_ms());
        }
        BrokerLevels::default().raise_feature_level(&mut draft, []);
        let mut controller =
            Controller::new(self.config.clone(), &mut draft, seed, self.clock.now());
        self.commit(term, draft.finish()).await;
        self.quorum.is_copy.set(false);
        tracing::info!("a controller becomes active");
        self.quorum.term.replace(Rc::downgrade(term));
        self.quorum.elected.borrow_mut().raise();

        let (mut alarm, mut image) = (Alarm::default(), self.image());
        loop {
            let next_tick = controller.next_tick(&image);
            poll_fn(|cx| {
                term.has_input.borrow_mut().register(cx.waker());
                let is_idle = term.inputs.borrow().is_empty();
                if is_idle { alarm.poll(cx, &self.clock, next_tick) } else { Poll::Ready(()) }
            })
            .await;
            let (mut draft, mut answers) = (Draft::new(image.clone()), Vec::new());
            for input in term.inputs.take() {
                answers.extend(self.decide(&mut controller, &mut draft, input));
            }
            for probe in controller.tick(&mut draft, self.clock.now()) {
                self.executor.spawn(self.clone().probe(term.clone(), probe));
            }
            let change = draft.finish();
            if change.is_none() && answers.is_empty() {
                continue;
            }
            self.commit(term, change).await;
            image = self.image();
            for broker in term.brokers.borrow().iter().filter_map(Weak::upgrade) {
                let sent = broker.sent.replace(image.clone());
                if sent.version != image.version {
                    broker.connection.send(Message::Changed(Delta::between(&sent, &image)));
                }
            }
            answers.into_iter().for_each(|(broker, answer)| broker.connection.send(answer));
        }
    }

    fn decide(
        &self,
        controller: &mut Controller,
        draft: &mut Draft,
        input: Input,
    ) -> Option<(Rc<Broker>, Message)> {
        let now = self.clock.now();
        match input {
            Input::Message(broker, Message::Register(registration)) => {
                self.note_losses(draft.image(), &registration);
                let admission = controller.register(draft, broker.id, registration, now);
                return Some((broker, Message::RegisterAnswer(admission)));
            }
            Input::Message(broker, Message::Request(number, request)) => {
                if controller.is_current(broker.id) {
                    let response = controller.request(draft, request);
                    return Some((broker, Message::Response(number, response)));
                }
            }
            Input::Message(broker, Message::Heartbeat(beat)) => {
                controller.heartbeat(draft, broker.id, beat, now);
            }
            Input::Message(_, message) => unreachable!("no broker sends {message:?}"),
            Input::Closed(connection) => controller.closed(connection, now),
            Input::Refused(probe) => controller.refused(draft, &probe),
        }
        None
    }

    /// A node that has lost everything is not trusted even with a partition made since. A disk
    /// that was only not mounted costs nothing, unless it has missed something meanwhile.
    fn note_losses(&self, image: &Image, registration: &Registration) {
        let Registration { broker, suspect_partitions, .. } = registration;
        let is_other =
            image.brokers.get(&broker.id).is_some_and(|old| old.directory != broker.directory)
                && !self.empty_mounts.borrow().contains(&broker.directory);
        let is_gone = |id: &DirectoryId| {
            registration.disks.iter().all(|it| it.id != *id) && !broker.disks.failed.contains(id)
        };
        let last = image.brokers.get(&broker.id).filter(|old| old.directory == broker.directory);
        let has_lost_disk = last.is_some_and(|old| old.disks.registered.iter().any(is_gone));
        for (id, partition) in image.partitions().filter(|(_, p)| p.replicas.contains(&broker.id)) {
            let is_awaited = partition.absent.iter().any(|copy| {
                let mut disks = registration.disks.iter().filter(|_| !registration.is_snapshot);
                disks.any(|it| {
                    it.id == copy.directory && copy.versions.contains(&it.applied_version)
                })
            });
            let is_held = registration.disks.iter().any(|disk| disk.partitions.contains(&id));
            if is_awaited {
                self.count(Event::DirectoriesReturned);
            }
            if let Some(history) = self.histories.borrow_mut().get_mut(&id) {
                history.has_lost_records |= (is_other && !is_awaited)
                    || (has_lost_disk && !is_held)
                    || suspect_partitions.contains(&PartitionId::EVERY);
            }
        }
    }

    async fn probe(self: Rc<Self>, term: Rc<Term>, probe: Probe) {
        let connecting = self.network.connect::<(), ()>(CONTROLLER, probe.node, CONNECT_TIMEOUT);
        if connecting.await.is_some() && !self.tcp.is_listening(probe.node) {
            term.post(Input::Refused(probe));
        }
    }

    /// Without a change it only confirms the leadership. For a deposed leader it never returns.
    async fn commit(self: &Rc<Self>, term: &Term, change: Option<(Delta, Vec<String>)>) {
        if !term.is_deposed.get() {
            self.quorum.proposed.replace(change);
        }
        self.sleep(if self.has_faults() && self.one_in(25) { 0..500 } else { 0..4 }).await;
        if term.is_deposed.get() {
            pending::<()>().await;
        }
        self.apply_proposal();
    }

    fn apply_proposal(self: &Rc<Self>) {
        let Some((delta, notes)) = self.quorum.proposed.take() else { return };
        notes.iter().for_each(|note| tracing::info!("controller: {note}"));
        let new = self.image().apply(delta).expect("it was decided on this image");
        self.set_image(Arc::new(new));
    }

    /// Stops the controller, with whatever it was writing, and gives the next one `image`.
    pub fn replace_metadata(self: &Rc<Self>, image: Arc<Image>, downtime: Duration) {
        assert!(self.depose_controller(Duration::ZERO, downtime), "a controller was active");
        self.quorum.proposed.take();
        self.set_image(image);
    }

    pub fn has_controller(&self) -> bool {
        self.quorum.term.borrow().upgrade().is_some()
    }

    fn set_image(self: &Rc<Self>, new: Arc<Image>) {
        let old = self.quorum.image.replace(new.clone());
        let removed = old.topics.keys().filter(|id| !new.topics.contains_key(*id));
        self.counts.borrow_mut().add(Event::TopicsDeleted, removed.count());
        for (id, history) in self.histories.borrow_mut().iter_mut() {
            if history.is_deleted && new.partition(*id).is_some() {
                history.on_restored_metadata();
                self.start_clients(&new.topics[&id.topic], *id);
            }
            history.is_deleted = new.partition(*id).is_none();
        }
        for topic in new.topics.values() {
            (0..topic.partitions.len()).for_each(|index| self.note_partition(topic, index as i32));
        }
    }

    fn start_clients(self: &Rc<Self>, topic: &Topic, id: PartitionId) {
        if topic_names::is_internal(&topic.name) {
            return;
        }
        let name = format!("{}-{}", topic.name, id.index);
        for acks in [Acks::All, Acks::Leader] {
            let producer = Producer::new(self.clone(), id, acks);
            self.start_client(format!("the producer of {name} at {acks:?}"), producer.run());
        }
        self.start_client(format!("the consumer of {name}"), Consumer::new(self.clone(), id).run());
    }

    fn note_partition(self: &Rc<Self>, topic: &Topic, index: i32) {
        let (id, new) = (PartitionId { topic: topic.id, index }, &topic.partitions[index as usize]);
        let mut histories = self.histories.borrow_mut();
        let history = histories.entry(id).or_insert_with(|| {
            tracing::info!(
                "{}-{index}: replicas {:?}, {:?}",
                topic.name,
                new.replicas,
                topic.configs
            );
            self.start_clients(topic, id);
            History::new(topic, index)
        });
        let old = &history.partition;
        balancer::check_change(self, &self.image(), &history.name, old, new);
        if new.leader.is_some() && new.leader_epoch != old.leader_epoch {
            self.count(Event::Elections);
        }
        if old.successor.is_some() && new.leader == old.successor {
            self.count(Event::PlannedMoves);
        }
        if new.offline.len() > old.offline.len() {
            self.count(Event::ReplicasOffline);
        }
        if new.isr != old.isr {
            self.count(Event::IsrChanges);
        }
        if let Some(moving) = old.reassignment.as_ref().filter(|_| new.reassignment.is_none()) {
            let is_undone = new.replicas == moving.original;
            self.count(if is_undone {
                Event::ReassignmentsCancelled
            } else {
                Event::Reassignments
            });
        }
        if new.replicas.iter().any(|n| !old.replicas.contains(n) && history.has_left(*n)) {
            self.count(Event::ReplicasReturned);
        }
        let is_new_whole = |node| old.complete().any(|whole| whole == node);
        if new.unclean_epoch > old.unclean_epoch {
            self.count(Event::UncleanElections);
        } else if old.leader.is_none() && old.eligible.is_empty() && new.leader.is_some() {
            self.count(Event::ElectionsOfRestored);
        } else if new
            .absent
            .iter()
            .any(|copy| copy.versions.is_empty() && Some(copy.node) == old.leader)
            || (old.leader.is_some() && new.leader.is_some_and(|leader| !is_new_whole(leader)))
        {
            self.count(Event::LeadersRefuted);
        }
        history.on_change(topic, new);
    }
}
