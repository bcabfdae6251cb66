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

/// Returns when to log in again, if the broker limits the session's life.
pub(super) fn log_in(connection: &mut Connection, login: &Login) -> Result<Option<Instant>> {
    let started = Instant::now();
    handshake(connection, login.mechanism)?;
    let last = match login.mechanism {
        Mechanism::Plain => authenticate(
            connection,
            [b"", login.user.as_bytes(), login.password.reveal()].join(&0),
        )?,
        Mechanism::OAuthBearer => unreachable!("the settings give no such login"),
        Mechanism::Scram(hash) => {
            let client = scram::Client::new(hash, &login.user);
            let challenge = authenticate(connection, client.first_message().into())?.auth_bytes;
            let distrust = |connection: &Connection, fault| {
                connection.violation(format!("is not trusted: {fault}"))
            };
            let (proof, expected) =
                client.prove(&login.password, &challenge).map_err(|it| distrust(connection, it))?;
            let last = authenticate(connection, proof.into())?;
            expected.check(&last.auth_bytes).map_err(|it| distrust(connection, it))?;
            last
        }
    };
    let lifetime = u32::try_from(last.session_lifetime_ms).ok().filter(|&millis| millis > 0);
    let renew_at = |millis: u32| started + Duration::from_millis(millis.into()) * 3 / 4;
    Ok(lifetime.map(renew_at))
}

fn handshake(connection: &mut Connection, mechanism: Mechanism) -> Result<()> {
    let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
    let reply = connection.call(&request, HANDSHAKE_TIMEOUT)?;
    let offered: Vec<_> = reply.mechanisms.iter().map(|name| name.as_str()).collect();
    let remedy = match ResponseError::try_from_code(reply.error_code) {
        Some(ResponseError::UnsupportedSaslMechanism) => {
            format!("set sasl.mechanism to {}", offered.join(" or "))
        }
        _ => "this listener takes no login; check security.protocol".into(),
    };
    Error::check(reply.error_code, Some(&remedy.into()), || connection.address().to_owned())
}

fn authenticate(connection: &mut Connection, message: Vec<u8>) -> Result<SaslAuthenticateResponse> {
    let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
    let reply = connection.call(&request, HANDSHAKE_TIMEOUT)?;
    Error::check(reply.error_code, reply.error_message.as_ref(), || {
        connection.address().to_owned()
    })?;
    Ok(reply)
}
