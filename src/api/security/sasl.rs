//! SaslHandshake and SaslAuthenticate. A connection's standing changes as each is read, so that
//! requests sent behind it are judged by its outcome.

use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, IllegalSaslState, SaslAuthenticationFailed, UnsupportedSaslMechanism,
};
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};

use crate::api::dispatch::send;
use crate::runtime::Runtime;
use crate::security::sasl::{Exchange, Failure, Step};
use crate::security::{Caller, LOGIN_TIME_MAX};
use crate::shard::{Close, Connection, Pass, Reply, Shard};
use crate::wire::{self, RequestHeader};

/// Ends a connection that may not send this request now.
pub(in crate::api) fn check_pass<R: Runtime>(
    shard: &Shard<R>,
    connection: &Connection,
    api_key: ApiKey,
) -> Result<(), Close> {
    match (connection.pass.get(), api_key) {
        (Pass::Refused(_), _) => Err(Close(String::new())),
        (_, ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) => Ok(()),
        (Pass::Awaited(_), _) => {
            Err(Close(format!("it sent {api_key:?} without a login; check its security.protocol")))
        }
        (Pass::Until(end), _) if end < shard.runtime.now() => {
            Err(Close("it did not log in again within connections.max.reauth.ms".into()))
        }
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
    let Some(users) = &connection.security.users else {
        return Ok(answer(connection, reply(response.with_error_code(IllegalSaslState.code()))));
    };
    if connection.login.borrow().is_some() {
        return Err(Close("it sent a second SaslHandshake during its login".into()));
    }
    if !matches!(connection.pass.get(), Pass::Awaited(_)) {
        // It is no stranger, and its reply may have to wait behind a fetch or a rebalance.
        connection.pass.set(Pass::Awaited(shard.runtime.now() + shard.config.connections_max_idle));
    }
    let response =
        response.with_mechanisms(users.mechanisms.iter().map(|it| it.name().into()).collect());
    let Some(&mechanism) = users.mechanisms.iter().find(|it| *it.name() == *asked) else {
        let response = response.with_error_code(UnsupportedSaslMechanism.code());
        let failure = Failure::Protocol("its sasl.mechanism is not in sasl.enabled.mechanisms");
        return Ok(refuse(shard, connection, &failure, reply(response)));
    };
    connection.login.replace(Some((Exchange::of(mechanism), version == 0)));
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
    Ok(match step(shard, connection, &message) {
        None => answer(connection, failed(IllegalSaslState, "No login is under way.".into())),
        Some(Err(failure)) => {
            let message = format!("Authentication failed: {}", failure.public_message());
            refuse(shard, connection, &failure, failed(SaslAuthenticationFailed, message))
        }
        Some(Ok(message)) => {
            let lifetime =
                connection.security.users.as_ref().and_then(|users| users.session_lifetime);
            let lifetime = lifetime.filter(|_| version > 0 && connection.login.borrow().is_none());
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
    connection.login.borrow().as_ref().filter(|(_, is_bare)| *is_bare)?;
    Some(match step(shard, connection, frame)? {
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
        let login = connection.stored_login.take();
        reply.await?;
        let Some(login) = login else { return Ok(()) };
        if login.is_deleted(&shard.image().grants) {
            return Err(Close("it deleted its own password".into()));
        }
        connection.stored_login.borrow_mut().get_or_insert(login);
        Ok(())
    })
}

/// `None` if no login is under way.
fn step<R: Runtime>(
    shard: &Shard<R>,
    connection: &Connection,
    message: &[u8],
) -> Option<Result<String, Failure>> {
    let (users, (exchange, is_bare)) =
        (connection.security.users.as_ref()?, connection.login.take()?);
    Some(users.step(exchange, message, &shard.image().grants).and_then(|step| match step {
        Step::Continue(exchange, message) => {
            connection.login.replace(Some((exchange, is_bare)));
            Ok(message)
        }
        Step::LoggedIn { user, stored, message } => {
            let mut caller = connection.caller.borrow_mut();
            if connection.has_logged_in.replace(true) && caller.user() != user {
                return Err("a connection may log in again only as the same user".into());
            }
            *caller = Caller::new(&user, caller.address).into();
            connection.stored_login.replace(stored);
            let limited = |lifetime| Pass::Until(shard.runtime.now() + lifetime);
            connection.pass.set(users.session_lifetime.map_or(Pass::ForEver, limited));
            Ok(message)
        }
    }))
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
    shard.warn_of_login(&connection.listener, connection.peer, format_args!("{failure}"));
    let (connection, at) =
        (connection.clone(), shard.runtime.now() + shard.config.security.failed_login_delay);
    connection.pass.set(Pass::Refused(at + LOGIN_TIME_MAX));
    let pause = shard.runtime.sleep_until(at);
    Box::pin(async move {
        pause.await;
        write(&connection)?;
        Err(Close(String::new()))
    })
}
