//! Logs every request of the clients that an operator has named.

use std::time::{Duration, Instant};

use super::connection_meter::clip;
use super::request_notes::{Answered, RequestNotes};
use crate::logging;
use crate::wire::error_name;
use crate::wire::traffic::Origin;

/// Writing a line holds the shard, so a client that sends more than this is logged only in part.
const LINES_PER_SECOND_MAX: u64 = 1000;

#[derive(Default)]
pub(super) struct RequestLog {
    pub client_ids: Vec<String>,
    second_ends_at: Option<Instant>,
    lines: u64,
    left_out: u64,
}

impl RequestLog {
    #[inline]
    pub fn covers(&self, client_id: &[u8]) -> bool {
        self.client_ids.iter().any(|id| clip(id.as_bytes()) == client_id)
    }

    #[cold]
    pub fn write(&mut self, origin: Origin, request: &Answered, notes: &RequestNotes) {
        let Some(key) = request.key() else { return };
        if self.second_ends_at <= Some(request.answered_at) {
            self.second_ends_at = Some(request.answered_at + Duration::from_secs(1));
            self.lines = 0;
        }
        if self.lines == LINES_PER_SECOND_MAX {
            self.left_out += 1;
            return;
        }
        self.lines += 1;
        let [_, _, version @ .., a, b, c, d] = request.header;
        let errors: Vec<_> = notes.errors.iter().map(|&error| error_name(error)).collect();
        let partition = notes.partition.as_ref().map(|(topic, index)| format!("{topic}-{index}"));
        // The subscriber quotes and escapes these texts.
        tracing::info!(
            target: logging::REQUESTS,
            client_id = origin.client_id,
            user = origin.user,
            address = origin.address,
            version = i16::from_be_bytes(version),
            correlation_id = i32::from_be_bytes([a, b, c, d]),
            partition,
            bytes_in = request.bytes,
            bytes_out = request.reply_bytes,
            time_us = (request.answered_at - request.read_at).as_micros() as u64,
            errors = (!errors.is_empty()).then(|| errors.join(",")),
            left_out = Some(std::mem::take(&mut self.left_out)).filter(|&count| count > 0),
            "answered {key:?}"
        );
    }
}
