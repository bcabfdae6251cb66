//! Stories of three replicas.

mod cleaning;
mod cluster;
mod divergence;
mod fetching;
mod isr;
mod node;
mod producing;
