//! openraft's values to and from the tables of `schemas/raft.fbs`.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use flatbuffers::WIPOffset;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StoredMembership};

use super::{Entry, LogId, MemberId, Membership, Proposal, Snapshot, SnapshotMeta, Vote};
use crate::peer::flat::{self, Builder, Malformed, tables};
use crate::peer::generated::raft_generated as fb;
use crate::peer::metadata::{decode_controller, decode_delta, encode_controller};

pub(super) fn write_log_id(id: LogId) -> fb::LogId {
    fb::LogId::new(id.leader_id.term, id.leader_id.node_id.0, id.index)
}

pub(super) fn read_log_id(id: &fb::LogId) -> LogId {
    LogId::new(LeaderId { term: id.term(), node_id: MemberId(id.leader()) }, id.index())
}

pub(super) fn write_vote(vote: Vote) -> fb::Vote {
    fb::Vote::new(vote.leader_id.term, vote.leader_id.node_id.0, vote.committed)
}

pub(super) fn read_vote(vote: &fb::Vote) -> Vote {
    let leader_id = LeaderId { term: vote.term(), node_id: MemberId(vote.leader()) };
    Vote { leader_id, committed: vote.committed() }
}

pub(super) fn write_entry(b: &mut Builder, entry: &Entry) -> WIPOffset<fb::Entry<'static>> {
    let mut args = fb::EntryArgs { id: Some(&write_log_id(entry.log_id)), ..Default::default() };
    match &entry.payload {
        EntryPayload::Blank => {}
        EntryPayload::Normal(proposal) => args.delta = Some(flat::bytes(b, &proposal.0)),
        EntryPayload::Membership(new) => args.membership = Some(write_membership(b, new)),
    }
    fb::Entry::create(b, &args)
}

pub(super) fn read_entry(entry: fb::Entry) -> Result<Entry, Malformed> {
    let payload = match (entry.delta(), entry.membership()) {
        (Some(delta), _) => EntryPayload::Normal(read_delta(delta.bytes())?),
        (None, Some(membership)) => EntryPayload::Membership(read_membership(membership)?),
        (None, None) => EntryPayload::Blank,
    };
    Ok(Entry { log_id: read_log_id(entry.id()), payload })
}

pub(super) fn write_snapshot(
    b: &mut Builder,
    snapshot: &Snapshot,
) -> WIPOffset<fb::Snapshot<'static>> {
    let last = snapshot.meta.last_log_id.map(write_log_id);
    let membership_id = snapshot.meta.last_membership.log_id().map(write_log_id);
    let args = fb::SnapshotArgs {
        last: last.as_ref(),
        membership_id: membership_id.as_ref(),
        membership: Some(write_membership(b, snapshot.meta.last_membership.membership())),
        image: Some(flat::bytes(b, &snapshot.snapshot)),
    };
    fb::Snapshot::create(b, &args)
}

pub(super) fn read_snapshot(snapshot: fb::Snapshot) -> Result<Snapshot, Malformed> {
    let membership_id = snapshot.membership_id().map(read_log_id);
    let membership = read_membership(snapshot.membership())?;
    let meta = SnapshotMeta {
        last_log_id: snapshot.last().map(read_log_id),
        last_membership: StoredMembership::new(membership_id, membership),
    };
    Ok(Snapshot { meta, snapshot: read_delta(snapshot.image().bytes())?.0 })
}

/// Checked on arrival: a committed entry that does not decode would stop every voter for good.
fn read_delta(bytes: &[u8]) -> Result<Proposal, Malformed> {
    let level = decode_delta(bytes)?.feature_level;
    Ok(Proposal(Bytes::copy_from_slice(bytes), level))
}

fn write_membership(b: &mut Builder, of: &Membership) -> WIPOffset<fb::Membership<'static>> {
    let voters = tables(b, of.get_joint_config(), |b, voters| {
        let members = Some(b.create_vector_from_iter(voters.iter().map(|member| member.0)));
        fb::Voters::create(b, &fb::VotersArgs { members })
    });
    let members: Vec<_> = of.nodes().map(|(member, _)| member.0).collect();
    let members = Some(b.create_vector(&members));
    let known =
        of.nodes().filter_map(|(member, advertised)| Some((member.0, advertised.as_ref()?)));
    let controllers = Some(tables(b, known, |b, (member, advertised)| {
        let advertised = Some(b.create_vector(&encode_controller(advertised)));
        fb::MemberAddress::create(b, &fb::MemberAddressArgs { member, advertised })
    }));
    fb::Membership::create(b, &fb::MembershipArgs { voters: Some(voters), members, controllers })
}

fn read_membership(membership: fb::Membership) -> Result<Membership, Malformed> {
    let set = |voters: fb::Voters| voters.members().iter().map(MemberId).collect::<BTreeSet<_>>();
    let voters: Vec<_> = membership.voters().iter().map(set).collect();
    if voters.is_empty() {
        return Ok(Membership::default());
    }
    let mut members: BTreeMap<_, _> =
        membership.members().iter().map(|member| (MemberId(member), None)).collect();
    for known in membership.controllers().into_iter().flatten() {
        members
            .insert(MemberId(known.member()), Some(decode_controller(known.advertised().bytes())?));
    }
    Membership::new(voters, members).map_err(|_| Malformed::Value("membership"))
}
