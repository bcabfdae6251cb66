//! SaslHandshake and SaslAuthenticate. A connection's standing changes as each is read, so that
//! requests sent behind it are judged by its outcome.

use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, IllegalSaslState, SaslAuthenticationFailed, UnsupportedSaslMechanism,
};
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};

use crate::api::dispatch::send;
use crate::config::Mechanism;
use crate::runtime::Runtime;
use crate::security::LOGIN_TIME_MAX;
use crate::security::sasl::Failure;
use crate::shard::{AuthState, Close, Connection, Reply, Shard};
use crate::wire::{self, RequestHeader};

/// Closes the connection if its state of authentication does not allow this request.
pub(in crate::api) fn check_login<R: Runtime>(
    shard: &Shard<R>,
    connection: &Connection,
    api_key: ApiKey,
) -> Result<(), Close> {
    match (connection.auth.state(), api_key) {
        (AuthState::Refused(_), _) => Err(Close(None)),
        (_, ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) => Ok(()),
        (AuthState::LoggingIn(_), _) => Err(Close::because(format!(
            "it sent {api_key:?} without a login; check its security.protocol"
        ))),
        (AuthState::ValidUntil(end), _) if end < shard.runtime.now() => Err(Close::because(
            "it did not log in again within connections.max.reauth.ms, or before its token expired",
        )),
        _ => Ok(()),
    }
}

pub(in crate::api) fn handshake<R: Runtime>(
    shard: &Shard<R>,
    connection: &Rc<Connection>,
    header: &RequestHeader,
    body: Bytes,
) -> Result<Reply, Close> {
    let asked = wire::decode::<SaslHandshakeRequest>(body, header.version)?.mechanism;
    let response = SaslHandshakeResponse::default();
    let (id, version) = (header.correlation_id, header.version);
    let reply = |response| move |connection: &Connection| send(connection, &response, id, version);
    let Some(users) = connection.auth.users() else {
        return Ok(answer(connection, reply(response.with_error_code(IllegalSaslState.code()))));
    };
    if connection.auth.is_mid_login() {
        return Err(Close::because("it sent a second SaslHandshake during its login"));
    }
    let response =
        response.with_mechanisms(users.mechanisms.iter().map(|it| it.name().into()).collect());
    let named = Mechanism::ALL.into_iter().find(|it| *it.name() == *asked);
    let Some(mechanism) = named.filter(|&it| users.accepts(it)) else {
        let response = response.with_error_code(UnsupportedSaslMechanism.code());
        let failure = Failure::Protocol("its sasl.mechanism is not in sasl.enabled.mechanisms");
        return Ok(refuse(shard, connection, &failure, reply(response)));
    };
    // A second login gets more time than the first, since its replies may wait behind a fetch or a
    // rebalance.
    let deadline = shard.runtime.now() + shard.config.connections_max_idle;
    connection.auth.begin_login(mechanism, version == 0, deadline);
    Ok(answer(connection, reply(response)))
}

pub(in crate::api) fn authenticate<R: Runtime>(
    shard: &Shard<R>,
    connection: &Rc<Connection>,
    header: &RequestHeader,
    body: Bytes,
) -> Result<Reply, Close> {
    let message = wire::decode::<SaslAuthenticateRequest>(body, header.version)?.auth_bytes;
    let (id, version) = (header.correlation_id, header.version);
    let reply = |response| move |connection: &Connection| send(connection, &response, id, version);
    let failed = |error: ResponseError, message: String| {
        let response = SaslAuthenticateResponse::default().with_error_code(error.code());
        reply(response.with_error_message(Some(message.into())))
    };
    let now = shard.runtime.now();
    Ok(match step(shard, connection, &message, now) {
        None => answer(connection, failed(IllegalSaslState, "No login is under way.".into())),
        Some(Err(failure)) => {
            let message = format!("Authentication failed: {}", failure.public_message());
            refuse(shard, connection, &failure, failed(SaslAuthenticationFailed, message))
        }
        Some(Ok(message)) => {
            let lifetime = match connection.auth.state() {
                AuthState::ValidUntil(end) if version > 0 => Some(end - now),
                _ => None,
            };
            let response = SaslAuthenticateResponse::default()
                .with_auth_bytes(message.into())
                .with_session_lifetime_ms(lifetime.map_or(0, |time| time.as_millis() as i64));
            answer(connection, reply(response))
        }
    })
}

/// After version 0 of the handshake, a frame is a SASL message with no request around it.
pub(in crate::api) fn bare_message<R: Runtime>(
    shard: &Shard<R>,
    connection: &Rc<Connection>,
    frame: &[u8],
) -> Option<Reply> {
    connection.auth.expects_bare_message().then_some(())?;
    Some(match step(shard, connection, frame, shard.runtime.now())? {
        Err(failure) => refuse(shard, connection, &failure, |_| Ok(())),
        Ok(message) => answer(connection, move |connection| {
            connection.output.borrow_mut().frame(|output| output.push(message.as_bytes()));
            Ok(())
        }),
    })
}

/// Lets a user who deletes its own credential have the answer before its connection closes.
pub(in crate::api) fn answer_before_closing<R: Runtime>(
    shard: Rc<Shard<R>>,
    connection: Rc<Connection>,
    reply: Reply,
) -> Reply {
    Box::pin(async move {
        connection.auth.despite_deletion(reply).await?;
        if connection.auth.is_credential_deleted(&shard.image().grants) {
            return Err(Close::because("it deleted its own password"));
        }
        Ok(())
    })
}

/// `None` if no login is under way.
fn step<R: Runtime>(
    shard: &Shard<R>,
    connection: &Connection,
    message: &[u8],
    now: Instant,
) -> Option<Result<String, Failure>> {
    connection.auth.step(message, &shard.image().grants, (now, shard.runtime.wall_clock_ms()))
}

fn answer(
    connection: &Rc<Connection>,
    write: impl FnOnce(&Connection) -> Result<(), Close> + 'static,
) -> Reply {
    let connection = connection.clone();
    Box::pin(async move { write(&connection) })
}

/// Ends the connection after a pause, which slows guessing down.
fn refuse<R: Runtime>(
    shard: &Shard<R>,
    connection: &Rc<Connection>,
    failure: &Failure,
    write: impl FnOnce(&Connection) -> Result<(), Close> + 'static,
) -> Reply {
    shard.warnings.login_failed(&connection.listener, connection.peer, format_args!("{failure}"));
    let (connection, at) =
        (connection.clone(), shard.runtime.now() + shard.config.security.failed_login_delay);
    connection.auth.refuse(at + LOGIN_TIME_MAX);
    let pause = shard.runtime.sleep_until(at);
    Box::pin(async move {
        pause.await;
        write(&connection)?;
        Err(Close(None))
    })
}
