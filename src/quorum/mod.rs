//! The replicated metadata log, and a broker's link to it.
