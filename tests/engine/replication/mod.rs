//! Stories of three replicas.

mod chasing;
mod cleaning;
mod cluster;
mod connections;
mod coordinators;
mod divergence;
mod fetching;
mod isr;
mod moves;
mod producing;
mod racks;
mod repair;
mod restored;
mod share_groups;
mod stragglers;
mod throttles;
mod transactions;
mod transfers;
