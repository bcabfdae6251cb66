//! Writes a reply's fields.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Encodable;

use super::routing::{LeaderHint, NodeEndpoint, TOPIC_IDS_FROM, TopicKey};
use super::{Output, varint};

pub struct Writer<'a> {
    output: &'a mut Output,
    /// Whether lengths are varints and structures end in tagged fields.
    flexible: bool,
}

impl Writer<'_> {
    /// Queues one whole reply: its length, its header, and the body that `write` writes.
    #[inline]
    pub fn reply(
        output: &mut Output,
        correlation_id: i32,
        flexible: bool,
        write: impl FnOnce(&mut Writer<'_>),
    ) {
        output.frame(|output| {
            let mut writer = Writer { output, flexible };
            writer.i32(correlation_id);
            writer.tag_count(0);
            write(&mut writer);
        });
    }

    pub fn message(&mut self, message: &impl Encodable, version: i16) -> anyhow::Result<()> {
        message.encode(self.output.tail(), version)
    }

    pub fn i16(&mut self, value: i16) {
        self.output.push(&value.to_be_bytes());
    }

    #[inline]
    pub fn i32(&mut self, value: i32) {
        self.output.push(&value.to_be_bytes());
    }

    #[inline]
    pub fn i64(&mut self, value: i64) {
        self.output.push(&value.to_be_bytes());
    }

    #[inline]
    pub fn error(&mut self, error: Option<ResponseError>) {
        self.output.push(&error.map_or(0, |error| error.code()).to_be_bytes());
    }

    #[inline]
    fn varint(&mut self, value: usize) {
        varint::put_unsigned(self.output.tail(), value as u64);
    }

    /// The length of an array or of bytes; `None` is null.
    #[inline]
    pub fn length(&mut self, length: Option<usize>) {
        if self.flexible {
            self.varint(length.map_or(0, |length| length + 1));
        } else {
            self.i32(length.map_or(-1, |length| length as i32));
        }
    }

    /// Cuts the text at the protocol's limit of 32767 bytes.
    #[inline]
    pub fn string(&mut self, text: Option<&str>) {
        let text = text.map(|text| &text[..text.floor_char_boundary(i16::MAX as usize)]);
        if self.flexible {
            self.length(text.map(str::len));
        } else {
            self.output.push(&text.map_or(-1, |text| text.len() as i16).to_be_bytes());
        }
        self.output.push(text.unwrap_or_default().as_bytes());
    }

    /// Writes `pieces`, by reference, as one field.
    pub fn records(&mut self, pieces: impl AsRef<[Bytes]> + IntoIterator<Item = Bytes>) {
        self.length(Some(pieces.as_ref().iter().map(Bytes::len).sum()));
        pieces.into_iter().for_each(|piece| self.output.push_shared(piece));
    }

    #[inline]
    pub fn topic(&mut self, topic: &TopicKey, version: i16) {
        match (topic, version >= TOPIC_IDS_FROM) {
            (TopicKey::Name(name), false) => self.string(Some(name)),
            (TopicKey::Id(id), true) => self.output.push(id.0.as_bytes()),
            _ => panic!("a reply must name a topic the way its request did"),
        }
    }

    /// Ends a structure; `count` calls of [`Self::tagged`] must follow.
    #[inline]
    pub fn tag_count(&mut self, count: usize) {
        if self.flexible {
            self.varint(count);
        }
    }

    /// Writes a tagged field, which may not hold records.
    pub fn tagged(&mut self, tag: usize, write: impl FnOnce(&mut Self)) {
        self.varint(tag);
        let start = self.output.tail().len();
        write(self);
        let length = self.output.tail().len() - start;
        // The length goes first, but its own size is known only now.
        self.varint(length);
        self.output.tail()[start..].rotate_left(length);
    }

    pub fn leader_hint(&mut self, tag: usize, hint: LeaderHint) {
        self.tagged(tag, |writer| {
            writer.i32(hint.leader.0);
            writer.i32(hint.epoch.0);
            writer.tag_count(0);
        });
    }

    /// Ends a Produce or Fetch reply, whose only tagged field is the hinted leaders' addresses.
    #[inline]
    pub fn finish_with_endpoints(&mut self, endpoints: &[NodeEndpoint]) {
        if endpoints.is_empty() {
            return self.tag_count(0);
        }
        self.tag_count(1);
        self.tagged(0, |writer| writer.endpoints(endpoints));
    }

    pub fn endpoints(&mut self, endpoints: &[NodeEndpoint]) {
        self.length(Some(endpoints.len()));
        for endpoint in endpoints {
            self.i32(endpoint.node.0);
            self.string(Some(&endpoint.host));
            self.i32(endpoint.port.into());
            self.string(endpoint.rack.as_deref());
            self.tag_count(0);
        }
    }
}
