//! JoinGroup.

use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use kafka_protocol::protocol::StrBytes;

use super::classic::{Group, State};
use super::member::{Member, Terms, millis};
use super::writes::{Env, Then};
use super::{Activity, Later, TEXT_BYTES_MAX, Turn, Waiter, own};

const MEMBER_ID_REQUIRED_FROM: i16 = 4;
const SKIP_ASSIGNMENT_FROM: i16 = 9;
/// A client that gives up on its first join leaves a member that nobody will ever speak for.
const NEW_MEMBER_PATIENCE: Duration = Duration::from_secs(300);
/// Clients offer one to three. Choosing among them costs their square for each member.
const PROTOCOLS_MAX: usize = 32;
/// Far more than fits in the one record that a group is stored in.
const GROUP_BYTES_MAX: usize = 32 << 20;
const INVITED_MAX: usize = 10_000;
/// Of the client id or instance id, which a member id begins with.
const ID_PREFIX_BYTES_MAX: usize = 1000;

/// Who sent a JoinGroup request.
#[derive(Clone, Debug)]
pub struct Joiner {
    pub version: i16,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
}

/// A static member's return, which is answered once its new id is replicated.
pub(super) struct Return {
    member: StrBytes,
    previous_leader: StrBytes,
    can_skip_assignment: bool,
}

struct Join {
    joiner: Joiner,
    instance: Option<StrBytes>,
    protocol_type: StrBytes,
    terms: Terms,
}

pub fn refused_join(error: ResponseError, member_id: StrBytes) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(error.code())
        .with_protocol_name(None)
        .with_member_id(member_id)
}

fn at_once(response: JoinGroupResponse) -> Later<JoinGroupResponse> {
    let (waiter, later) = oneshot::channel();
    let _ = waiter.send(response);
    later
}

fn refuse(error: ResponseError, member_id: &StrBytes) -> Later<JoinGroupResponse> {
    at_once(refused_join(error, member_id.clone()))
}

impl Join {
    fn new(mut joiner: Joiner, request: &JoinGroupRequest) -> Option<Self> {
        let names = request.protocols.iter().map(|protocol| &protocol.name);
        let mut texts = names.chain(&request.group_instance_id).chain([&request.protocol_type]);
        if request.protocols.len() > PROTOCOLS_MAX || texts.any(|t| t.len() > TEXT_BYTES_MAX) {
            return None;
        }
        joiner.client_id = own(clip(&joiner.client_id, TEXT_BYTES_MAX));
        let protocols = request.protocols.iter();
        let terms = Terms {
            session_timeout: millis(request.session_timeout_ms),
            rebalance_timeout: millis(match joiner.version {
                0 => request.session_timeout_ms,
                _ => request.rebalance_timeout_ms,
            }),
            protocols: protocols
                .map(|p| (own(&p.name), Bytes::copy_from_slice(&p.metadata)))
                .collect(),
        };
        let instance = request.group_instance_id.as_deref().map(own);
        Some(Self { joiner, instance, protocol_type: own(&request.protocol_type), terms })
    }
}

fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

impl Turn<'_> {
    pub fn join(&mut self, joiner: Joiner, request: &JoinGroupRequest) -> Later<JoinGroupResponse> {
        let (group_id, id) = (&request.group_id.0, &request.member_id);
        let Some(join) = Join::new(joiner, request) else {
            return refuse(ResponseError::InvalidRequest, id);
        };
        if id.is_empty() && !self.groups.contains(group_id) {
            let created = self.new_group(group_id, Activity::Active).and_then(|group| {
                self.env.save(&group)?;
                self.groups.insert(group);
                Ok(())
            });
            if let Err(error) = created {
                return refuse(error, id);
            }
        }
        self.with_group(group_id, |group, env| group.join(env, id, join))
            .unwrap_or_else(|| refuse(ResponseError::UnknownMemberId, id))
    }
}

impl Group {
    fn join(&mut self, env: &mut Env<'_>, id: &StrBytes, join: Join) -> Later<JoinGroupResponse> {
        let returning = join.instance.as_ref().and_then(|instance| self.instances.get(instance));
        let known_as = returning.filter(|_| id.is_empty()).unwrap_or(id).clone();
        if !self.has_room_for(&known_as, &join.terms, env.config.max_size) {
            let limit = "it has group.max.size members, or 32 MiB of their metadata; split it";
            env.warn_of(&self.id, limit);
            let was_member = self.members.contains(id);
            self.remove(id);
            if was_member {
                self.rebalance(env, "it is too large");
            }
            return refuse(ResponseError::GroupMaxSizeReached, &StrBytes::default());
        }
        let growth = self.growth(&known_as, &join);
        if let Err(error) = env.check_room(&self.id, Activity::Active, growth) {
            return refuse(error, id);
        }
        if !self.accepts_protocols(&join) {
            return refuse(ResponseError::InconsistentGroupProtocol, id);
        }
        if !id.is_empty() {
            if join.instance.is_none() && self.invited.remove(id).is_some() {
                return self.admit(env, own(id), join);
            }
            return match self.check_member(id, join.instance.as_ref()) {
                Ok(()) => self.rejoin(env, id, join.terms),
                Err(error) => refuse(error, id),
            };
        }
        let prefix = join.instance.as_ref().unwrap_or(&join.joiner.client_id);
        let new_id = format!("{}-{}", clip(prefix, ID_PREFIX_BYTES_MAX), env.host.random_id());
        let new_id = StrBytes::from_string(new_id);
        if !known_as.is_empty() {
            self.take_back(env, known_as, new_id, join)
        } else if join.instance.is_some() || join.joiner.version < MEMBER_ID_REQUIRED_FROM {
            self.admit(env, new_id, join)
        } else if self.invited.len() >= INVITED_MAX {
            env.warn_of(&self.id, "10,000 member ids were given out and not used; fix its clients");
            refuse(ResponseError::CoordinatorLoadInProgress, id)
        } else {
            let deadline = env.now + join.terms.session_timeout;
            self.invited.set(new_id.clone(), deadline);
            self.wake_by(deadline);
            refuse(ResponseError::MemberIdRequired, &new_id)
        }
    }

    /// How much more memory the group takes if this join is accepted.
    fn growth(&self, id: &StrBytes, join: &Join) -> usize {
        let asked = join.joiner.client_id.len() + join.terms.bytes();
        match self.members.get(id) {
            // A subscription lists what its member owns, which changes with each generation.
            Some(known) => asked.saturating_sub(
                known.client_id.len() + known.terms.bytes().max(Member::OVERHEAD_BYTES),
            ),
            None => Member::OVERHEAD_BYTES + asked + join.instance.as_ref().map_or(0, |i| i.len()),
        }
    }

    fn has_room_for(&self, id: &StrBytes, terms: &Terms, members_max: usize) -> bool {
        let known = self.members.get(id);
        let fits = match self.state {
            // Counting only those who came lets a group that is too large shrink.
            State::PreparingRebalance => {
                let has_come = known.is_some_and(|member| member.joining.is_some());
                self.members.joining() - usize::from(has_come) < members_max
            }
            _ => known.is_some() || self.members.len() < members_max,
        };
        let others = self.members.memory_bytes() - known.map_or(0, Member::memory_bytes);
        fits && others + terms.bytes() <= GROUP_BYTES_MAX
    }

    fn accepts_protocols(&self, join: &Join) -> bool {
        let type_fits = match self.state {
            State::Empty => !join.protocol_type.is_empty(),
            _ => self.protocol_type.as_ref() == Some(&join.protocol_type),
        };
        type_fits && join.terms.protocols.iter().any(|(name, _)| self.members.all_offer(name))
    }

    fn admit(&mut self, env: &mut Env<'_>, id: StrBytes, join: Join) -> Later<JoinGroupResponse> {
        let (waiter, later) = oneshot::channel();
        let deadline = env.now + NEW_MEMBER_PATIENCE;
        let member = Member {
            instance: join.instance,
            client_id: join.joiner.client_id,
            client_host: join.joiner.client_host,
            terms: join.terms,
            is_new: true,
            joining: Some(waiter),
            ..Member::default()
        };
        let reason = format!("{:?} joined", id.as_str());
        self.protocol_type = Some(join.protocol_type);
        self.sessions.set(id.clone(), deadline);
        self.insert(id, member);
        self.wake_by(deadline);
        if let Some(gathering) = &mut self.gathering {
            gathering.has_newcomer = true;
        }
        self.rebalance(env, &reason);
        later
    }

    fn rejoin(
        &mut self,
        env: &mut Env<'_>,
        id: &StrBytes,
        terms: Terms,
    ) -> Later<JoinGroupResponse> {
        let is_unchanged = self.member(id).terms.protocols == terms.protocols;
        let only_missed_the_reply = match self.state {
            State::CompletingRebalance => is_unchanged,
            // A leader joins again when something changed that only it can see, such as a topic.
            State::Stable => is_unchanged && !self.is_leader(id),
            State::Empty | State::PreparingRebalance => false,
        };
        if only_missed_the_reply {
            return at_once(self.generation_for(id));
        }
        let (waiter, later) = oneshot::channel();
        self.member(id).terms = terms;
        self.await_generation(id, waiter);
        self.rebalance(env, &format!("{:?} joined again", id.as_str()));
        later
    }

    fn await_generation(&mut self, id: &StrBytes, waiter: Waiter<JoinGroupResponse>) {
        let mut member = self.member(id);
        member.answer_join(refused_join(ResponseError::RebalanceInProgress, id.clone()));
        member.joining = Some(waiter);
    }

    /// Gives a static member's place to its new process, and fences the old one.
    fn take_back(
        &mut self,
        env: &mut Env<'_>,
        old_id: StrBytes,
        id: StrBytes,
        join: Join,
    ) -> Later<JoinGroupResponse> {
        let previous_leader = self.leader.clone().unwrap_or_default();
        let old_topics = self.members.get(&old_id).and_then(|old| self.topics_of(&old.terms));
        let keeps_topics = old_topics == self.topics_of(&join.terms);
        self.rename(&old_id, &id);
        let old_terms = std::mem::replace(&mut self.member(&id).terms, join.terms);
        let client = (join.joiner.client_id, join.joiner.client_host);
        let old_client = self.swap_client(&id, client);
        // Kafka does not compare the topics, and so leaves a member with those of its last process.
        let keeps_generation =
            self.state == State::Stable && keeps_topics && self.elect_protocol() == self.protocol;
        if keeps_generation {
            match env.save(self) {
                Ok(end) => {
                    let can_skip_assignment = join.joiner.version >= SKIP_ASSIGNMENT_FROM;
                    let back = Return { member: id.clone(), previous_leader, can_skip_assignment };
                    env.once_replicated(end, Then::Return(self.id.clone(), back));
                    self.note_subscriptions();
                }
                Err(error) => {
                    self.member(&id).terms = old_terms;
                    self.swap_client(&id, old_client);
                    self.rename(&id, &old_id);
                    return refuse(error, &StrBytes::default());
                }
            }
        }
        let (waiter, later) = oneshot::channel();
        self.member(&id).dismiss(ResponseError::FencedInstanceId, old_id);
        self.member(&id).owes_sync = false;
        self.await_generation(&id, waiter);
        self.renew_session(&id, env.now);
        if !keeps_generation {
            self.rebalance(env, &format!("{:?} came back", id.as_str()));
        }
        later
    }

    fn rename(&mut self, from: &StrBytes, to: &StrBytes) {
        let member = self.members.remove(from).expect("every instance has a member");
        self.leader.take_if(|leader| leader == from);
        if let Some(deadline) = self.sessions.remove(from) {
            self.sessions.set(to.clone(), deadline);
        }
        self.insert(to.clone(), member);
    }

    fn swap_client(&mut self, id: &StrBytes, new: (StrBytes, StrBytes)) -> (StrBytes, StrBytes) {
        let Member { client_id, client_host, .. } = &mut *self.member(id);
        (std::mem::replace(client_id, new.0), std::mem::replace(client_host, new.1))
    }

    pub fn finish_return(&mut self, env: &Env<'_>, back: Return, saved: Result<(), ResponseError>) {
        // A rebalance that has begun since answers it instead.
        if self.state != State::Stable || !self.members.contains(&back.member) {
            return;
        }
        let generation = self.generation_for(&back.member);
        let response = match saved {
            Err(error) => refused_join(error, StrBytes::default()),
            Ok(()) if back.can_skip_assignment => {
                generation.with_skip_assignment(self.is_leader(&back.member))
            }
            // An older client would make a new assignment if it knew that it leads.
            Ok(()) => generation.with_leader(back.previous_leader).with_members(Vec::new()),
        };
        if self.member(&back.member).answer_join(response) {
            self.renew_session(&back.member, env.now);
        }
    }
}
