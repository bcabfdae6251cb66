//! One pinned executor and everything that it owns.
