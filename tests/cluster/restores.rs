//! Directories that were restored, copied or not mounted.
