//! Requests for authentication, ACLs, credentials and quotas.

pub mod acls;
pub mod client_quotas;
pub mod sasl;
pub mod scram_credentials;
