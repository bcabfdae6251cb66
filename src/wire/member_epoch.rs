//! The member epochs that have a meaning of their own in a consumer or share group's heartbeat.

pub const JOINING: i32 = 0;
pub const LEAVING: i32 = -1;
/// Of a static member that has left for a while, and whose partitions wait for it.
pub const AWAY: i32 = -2;
