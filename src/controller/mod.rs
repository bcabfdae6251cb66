//! Decisions about the cluster: placement, fencing and elections.
