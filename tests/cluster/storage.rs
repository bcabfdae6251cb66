//! What stays on disk, and what is found wrong there.
