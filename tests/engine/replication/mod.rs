//! Stories of three replicas.

mod cluster;
mod divergence;
mod fetching;
mod isr;
mod node;
mod producing;
