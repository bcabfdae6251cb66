//! Where `corelane consume` gets its records, and whom it tells that they are printed.

use std::ops::ControlFlow;
use std::time::Duration;

use super::group_member::{GroupMember, warn_unless_left};
use super::tool;
use crate::client::Result;
use crate::client::consumer::{Consumed, Consumer};
use crate::client::share_consumer::ShareConsumer;

pub enum Source {
    Partitions(Box<Consumer>, Option<Box<GroupMember>>),
    Share(Box<ShareConsumer>),
}

impl Source {
    /// Call before each poll. Returns whether its group was rebalancing.
    pub fn keep_membership(&mut self) -> Result<bool> {
        match self {
            Self::Partitions(_, None) => Ok(false),
            Self::Partitions(consumer, Some(member)) => member.heartbeat_or_rejoin(consumer),
            Self::Share(consumer) => Ok(consumer.heartbeat_if_due()? || consumer.is_unassigned()),
        }
    }

    /// `wanted` is the most records that `visit` will take.
    pub fn poll(
        &mut self,
        (wait, wanted): (Duration, u64),
        visit: &mut impl FnMut(Consumed<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        match self {
            Self::Partitions(consumer, member) => consumer
                .poll(member.as_ref().map_or(wait, |it| it.time_to_spare().min(wait)), visit),
            Self::Share(consumer) => consumer.poll((wait, wanted), visit),
        }
    }

    /// Call once all that the poll has shown is written out.
    pub fn note_printed(&mut self) {
        match self {
            Self::Partitions(_, None) => {}
            Self::Partitions(consumer, Some(member)) => member.note_printed(consumer),
            Self::Share(consumer) => {
                if let Err(error) = consumer.accept() {
                    tool::note(format_args!(
                        "warning: some records may be delivered again: {error}"
                    ));
                }
            }
        }
    }

    pub fn finish(self) -> anyhow::Result<()> {
        match self {
            Self::Partitions(_, member) => member.map_or(Ok(()), |member| member.finish()),
            Self::Share(consumer) => {
                warn_unless_left(consumer.leave());
                Ok(())
            }
        }
    }
}
