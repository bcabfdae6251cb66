//! A JoinGroup request, checked and copied out of its buffer.

use bytes::Bytes;
use kafka_protocol::messages::JoinGroupRequest;
use kafka_protocol::protocol::StrBytes;

use super::member::{JoinTerms, millis};
use crate::coordinator::group::{TEXT_BYTES_MAX, copy_text};

/// Clients offer one to three. Choosing among them costs their square for each member.
const PROTOCOLS_MAX: usize = 32;

/// Of the client id or instance id, which a member id begins with.
const ID_PREFIX_BYTES_MAX: usize = 1000;

const MEMBER_ID_REQUIRED_FROM: i16 = 4;

/// Who sent a request with which a member may join.
#[derive(Clone, Debug)]
pub struct Joiner {
    pub version: i16,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
}

impl Joiner {
    /// With a client id that is short enough to store.
    pub fn clipped(self) -> Self {
        Self { client_id: copy_text(clip(&self.client_id, TEXT_BYTES_MAX)), ..self }
    }
}

pub struct Join {
    pub joiner: Joiner,
    pub instance: Option<StrBytes>,
    pub protocol_type: StrBytes,
    pub terms: JoinTerms,
}

impl Join {
    /// `None` if it has too many protocols, or a name that is too long to store.
    pub fn new(joiner: Joiner, request: &JoinGroupRequest) -> Option<Self> {
        let names = request.protocols.iter().map(|protocol| &protocol.name);
        let mut texts = names.chain(&request.group_instance_id).chain([&request.protocol_type]);
        if request.protocols.len() > PROTOCOLS_MAX || texts.any(|t| t.len() > TEXT_BYTES_MAX) {
            return None;
        }
        let joiner = joiner.clipped();
        let protocols = request.protocols.iter();
        let terms = JoinTerms {
            session_timeout: millis(request.session_timeout_ms),
            rebalance_timeout: millis(match joiner.version {
                0 => request.session_timeout_ms,
                _ => request.rebalance_timeout_ms,
            }),
            protocols: protocols
                .map(|p| (copy_text(&p.name), Bytes::copy_from_slice(&p.metadata)))
                .collect(),
        };
        let instance = request.group_instance_id.as_deref().map(copy_text);
        Some(Self { joiner, instance, protocol_type: copy_text(&request.protocol_type), terms })
    }

    /// Whether a new member must join a second time, with the id that it is given.
    pub fn must_ask_for_id(&self) -> bool {
        self.instance.is_none() && self.joiner.version >= MEMBER_ID_REQUIRED_FROM
    }

    pub fn new_member_id(&self, random: uuid::Uuid) -> StrBytes {
        let prefix = self.instance.as_ref().unwrap_or(&self.joiner.client_id);
        StrBytes::from_string(format!("{}-{random}", clip(prefix, ID_PREFIX_BYTES_MAX)))
    }
}

fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
