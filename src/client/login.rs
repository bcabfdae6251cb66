//! Who a client is, and its side of SASL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use super::connection::HANDSHAKE_TIMEOUT;
use super::{Connection, Error, Result};
use crate::config::{Login, Mechanism};
use crate::security::{Tls, scram};

#[derive(Clone, Default)]
pub struct Identity {
    pub client_id: String,
    pub tls: Option<Arc<Tls>>,
    pub login: Option<Login>,
}

impl Connection {
    pub(super) fn log_in(&mut self, login: &Login) -> Result<()> {
        let started = Instant::now();
        self.choose(login.mechanism)?;
        let last = match login.mechanism {
            Mechanism::Plain => {
                self.say([b"", login.user.as_bytes(), login.password.reveal()].join(&0))?
            }
            Mechanism::Scram(hash) => {
                let client = scram::Client::new(hash, &login.user);
                let challenge = self.say(client.first_message().into())?.auth_bytes;
                let distrust = |connection: &Self, fault| {
                    connection.violation(format!("is not trusted: {fault}"))
                };
                let (proof, expected) =
                    client.prove(&login.password, &challenge).map_err(|it| distrust(self, it))?;
                let last = self.say(proof.into())?;
                expected.check(&last.auth_bytes).map_err(|it| distrust(self, it))?;
                last
            }
        };
        let lifetime = u32::try_from(last.session_lifetime_ms).ok().filter(|&millis| millis > 0);
        let renew_at = |millis: u32| started + Duration::from_millis(millis.into()) * 3 / 4;
        self.renewal = lifetime.map(|millis| (renew_at(millis), login.clone()));
        Ok(())
    }

    fn choose(&mut self, mechanism: Mechanism) -> Result<()> {
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
        let reply = self.call(&request, HANDSHAKE_TIMEOUT)?;
        let offered: Vec<_> = reply.mechanisms.iter().map(|name| name.as_str()).collect();
        let remedy = match ResponseError::try_from_code(reply.error_code) {
            Some(ResponseError::UnsupportedSaslMechanism) => {
                format!("set sasl.mechanism to {}", offered.join(" or "))
            }
            _ => "this listener takes no login; check security.protocol".into(),
        };
        Error::check(reply.error_code, Some(&remedy.into()), || self.address.clone())
    }

    fn say(&mut self, message: Vec<u8>) -> Result<SaslAuthenticateResponse> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let reply = self.call(&request, HANDSHAKE_TIMEOUT)?;
        Error::check(reply.error_code, reply.error_message.as_ref(), || self.address.clone())?;
        Ok(reply)
    }
}
