//! A broker's connection to the controller. It stands in for `src/quorum/broker/`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use corelane::ids::BrokerEpoch;
use corelane::log::Signal;
use corelane::metadata::{
    Admission, BrokerStatus, Delta, Heartbeat, Image, Registration, Request, Response,
};
use corelane::peer::control::Message;
use futures_channel::oneshot;

use super::ensure;
use super::process::{Identity, Process};
use super::quorum::Connection;
use crate::sim::Alarm;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct ControllerClient {
    image: RefCell<Arc<Image>>,
    epoch: Cell<Option<BrokerEpoch>>,
    is_leaving: Cell<bool>,
    stored_version: Cell<u64>,
    published: RefCell<Signal>,
    calls: RefCell<Vec<(Request, Option<oneshot::Sender<Response>>)>>,
    work: RefCell<Signal>,
}

impl ControllerClient {
    pub fn submit(&self, request: Request) {
        self.call(request, None);
    }

    /// Repeats the request on each new connection.
    pub async fn ask(&self, request: Request) -> Response {
        loop {
            let (reply, response) = oneshot::channel();
            self.call(request.clone(), Some(reply));
            if let Ok(response) = response.await {
                return response;
            }
        }
    }

    fn call(&self, request: Request, reply: Option<oneshot::Sender<Response>>) {
        self.calls.borrow_mut().push((request, reply));
        self.work.borrow_mut().raise();
    }

    /// `None` unless the broker has registered and is not stopping.
    pub fn serving_epoch(&self) -> Option<BrokerEpoch> {
        self.epoch.get().filter(|_| !self.is_leaving.get())
    }

    pub fn image_version(&self) -> u64 {
        self.image.borrow().version
    }

    pub fn leave(&self) {
        self.is_leaving.set(true);
        self.work.borrow_mut().raise();
    }
}

/// One connection to one controller.
struct ControllerSession<'a> {
    process: &'a Process,
    registration: &'a Registration,
    connection: Connection,
    alarm: Alarm,
    /// `None` until the controller's welcome.
    next_beat: Option<Instant>,
    silent_since: Option<Instant>,
    has_said_leaving: bool,
    said_stored: u64,
    asked: BTreeMap<u64, oneshot::Sender<Response>>,
    next_number: u64,
}

impl Process {
    pub async fn follow_controller(self: Rc<Self>, registration: Registration) {
        loop {
            if let Some(connection) = self.world.call_controller(self.node).await {
                let mut session = ControllerSession {
                    process: &self,
                    registration: &registration,
                    connection,
                    alarm: Alarm::default(),
                    next_beat: None,
                    silent_since: Some(self.world.clock.now()),
                    has_said_leaving: false,
                    said_stored: 0,
                    asked: BTreeMap::new(),
                    next_number: 0,
                };
                poll_fn(|cx| session.poll(cx)).await;
            }
            self.world.clock.sleep(RETRY_PAUSE / 5).await;
        }
    }

    /// Records the latest metadata position in the identity file, as the control thread does.
    pub async fn store_applied(self: Rc<Self>) {
        let link = &self.link;
        loop {
            let applied = poll_fn(|cx| {
                link.published.borrow_mut().register(cx.waker());
                let position = link.epoch.get().and(link.image.borrow().position());
                let news = position.filter(|it| it.version != link.stored_version.get());
                news.map_or(Poll::Pending, Poll::Ready)
            })
            .await;
            self.world.sleep(0..3).await;
            let (disks, mut members) =
                (self.shards[0].storage.disks(), self.identity.get().members);
            for id in disks.online_roots().map(|root| disks.directory(root).id) {
                members.iter_mut().find(|it| it.id == id).unwrap().applied_version =
                    applied.version;
            }
            self.identity.update(|old| Identity {
                members,
                applied: Some(applied),
                is_snapshot: false,
                ..old
            });
            link.stored_version.set(applied.version);
            link.work.borrow_mut().raise();
            self.world.sleep(0..50).await;
        }
    }

    pub fn has_left(&self) -> bool {
        let image = self.link.image.borrow();
        let own = self.link.epoch.get().and(image.brokers.get(&self.node));
        own.is_none_or(|own| own.status == BrokerStatus::Fenced)
    }
}

impl ControllerSession<'_> {
    /// Ready when the controller is lost.
    fn poll(&mut self, cx: &Context<'_>) -> Poll<()> {
        let (world, link) = (&self.process.world, &self.process.link);
        let (now, timeout) = (world.clock.now(), world.config.broker_session_timeout);
        while let Poll::Ready(message) = self.connection.poll_receive(cx) {
            let Some(message) = message else { return Poll::Ready(()) };
            self.on_message(message, now);
            if self.process.has_exited.get() {
                return Poll::Pending;
            }
        }
        link.work.borrow_mut().register(cx.waker());
        let has_news = link.is_leaving.get() != self.has_said_leaving
            || link.stored_version.get() != self.said_stored;
        if self.next_beat.is_some_and(|at| at <= now || has_news) {
            self.beat(now);
        }
        if self.next_beat.is_some() && link.epoch.get().is_some() {
            for (request, reply) in link.calls.take() {
                if !reply.as_ref().is_some_and(oneshot::Sender::is_canceled) {
                    self.next_number += 1;
                    self.asked.extend(reply.map(|reply| (self.next_number, reply)));
                    self.connection.send(Message::Request(self.next_number, request));
                }
            }
        }
        let give_up = self.silent_since.map(|since| since + timeout / 2);
        let deadline = give_up.into_iter().chain(self.next_beat).min();
        self.alarm.poll(cx, &world.clock, deadline.expect("it waits for one or the other"))
    }

    fn beat(&mut self, now: Instant) {
        let Process { world, link, node, .. } = self.process;
        (self.has_said_leaving, self.said_stored) =
            (link.is_leaving.get(), link.stored_version.get());
        self.connection.send(match link.epoch.get() {
            None => Message::Register(self.registration.clone()),
            Some(epoch) => {
                let (version, leaving) = (link.image.borrow().version, self.has_said_leaving);
                let stored_version = self.said_stored;
                Message::Heartbeat(Heartbeat {
                    node: *node,
                    epoch,
                    version,
                    stored_version,
                    leaving,
                })
            }
        });
        self.next_beat = Some(now + world.config.broker_heartbeat_interval);
        self.silent_since.get_or_insert(now);
    }

    fn on_message(&mut self, message: Message, now: Instant) {
        let link = &self.process.link;
        self.silent_since = None;
        match message {
            Message::Welcome { snapshot, .. } => {
                let theirs = Image::default().apply(snapshot).unwrap();
                if link.epoch.get().is_none() {
                    link.image.take();
                } else if theirs.history.recovery != link.image.borrow().history.recovery {
                    return self.process.has_exited.set(true);
                }
                let delta = Delta::between(&link.image.borrow(), &theirs);
                self.apply(delta);
                self.next_beat = Some(now);
            }
            Message::Changed(delta) => {
                self.apply(delta);
                if link.epoch.get().is_some() {
                    self.next_beat = Some(now);
                }
            }
            Message::HeartbeatAnswer => {}
            Message::RegisterAnswer(_) if link.epoch.get().is_some() => {}
            Message::RegisterAnswer(Admission::Granted(epoch)) => {
                link.epoch.set(Some(epoch));
                self.next_beat = Some(now);
                self.publish();
            }
            Message::RegisterAnswer(Admission::OlderMetadata) => {
                self.process.world.on_older_metadata(self.process.node);
                self.process.has_exited.set(true);
            }
            Message::RegisterAnswer(_) => self.next_beat = Some(now + RETRY_PAUSE),
            Message::Response(number, response) => {
                if let Response::AllocateProducerIds(ids) = &response {
                    let mut issued = self.process.world.producer_id_blocks.borrow_mut();
                    let last = issued.range(..ids.end).next_back();
                    let is_new = last.is_none_or(|(_, &end)| end <= ids.start);
                    ensure!(is_new, "no producer id is issued twice", "{ids:?}");
                    issued.insert(ids.start, ids.end);
                }
                self.asked.remove(&number).and_then(|reply| reply.send(response).ok());
            }
            message => unreachable!("no controller sends {message:?}"),
        }
    }

    fn apply(&self, delta: Delta) {
        let image = &self.process.link.image;
        if delta.version != image.borrow().version {
            image.replace_with(|old| Arc::new(old.apply(delta).unwrap()));
            self.publish();
        }
    }

    fn publish(&self) {
        let Process { link, node, .. } = self.process;
        let (Some(epoch), image) = (link.epoch.get(), link.image.borrow()) else { return };
        ensure!(
            image.brokers.get(node).is_some_and(|own| own.epoch == epoch),
            "a dead process never replaces a live one",
            "node {node} has lost its registration {epoch}"
        );
        self.process.post_image(&image, epoch);
        link.published.borrow_mut().raise();
    }
}
