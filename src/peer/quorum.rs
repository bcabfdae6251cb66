//! The part of `schemas/control.fbs` that describes the quorum.

use std::time::Duration;

use super::control::{Body, read_uuid, write_uuid};
use super::flat::{Builder, body, tables};
use super::generated::control_generated as fb;
use super::metadata::{decode_controller, encode_controller};
use crate::ids::{DirectoryId, NodeId};
use crate::metadata::{QuorumMember, QuorumStatus};

pub(super) fn write_status(b: &mut Builder, status: &QuorumStatus) -> Body {
    let members = Some(tables(b, &status.members, |b, member| {
        let args = fb::QuorumMemberArgs {
            node: member.node.0,
            directory: Some(&write_uuid(member.directory.0)),
            advertised: member
                .advertised
                .as_ref()
                .map(|advertised| b.create_vector(&encode_controller(advertised))),
            is_voter: member.is_voter,
            log_end: member.log_end,
            silence_ms: member.silence.map(|silence| silence.as_millis() as u64),
        };
        fb::QuorumMember::create(b, &args)
    }));
    let (leader, term, committed) = (status.leader.0, status.term, status.committed);
    body!(b, QuorumAnswer(fb::QuorumAnswerArgs { leader, term, committed, members }))
}

pub(super) fn read_status(status: fb::QuorumAnswer) -> Option<QuorumStatus> {
    let member = |member: fb::QuorumMember| {
        Some(QuorumMember {
            node: NodeId(member.node()),
            directory: DirectoryId(read_uuid(member.directory())),
            advertised: member
                .advertised()
                .map(|advertised| decode_controller(advertised.bytes()))
                .transpose()
                .ok()?,
            is_voter: member.is_voter(),
            log_end: member.log_end(),
            silence: member.silence_ms().map(Duration::from_millis),
        })
    };
    Some(QuorumStatus {
        leader: NodeId(status.leader()),
        term: status.term(),
        committed: status.committed(),
        members: status.members().iter().map(member).collect::<Option<_>>()?,
    })
}
