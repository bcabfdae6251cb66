//! Leader and follower rules.
