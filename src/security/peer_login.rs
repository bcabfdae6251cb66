//! How one node logs in to another on a SASL listener.
//!
//! It is SCRAM whatever the mechanism, so each side proves that it knows the password and neither
//! sends it. After [`PREAMBLE`], each message is a big-endian `u16` length and text: the mechanism's
//! name, and then SCRAM's four. A refusal is `e=` and the reason.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::sasl::{Exchange, Step, StoredLogin, Users, hash_of};
use super::{LOGIN_BYTES_MAX, MaybeTlsStream, scram};
use crate::config::{Login, Mechanism};
use crate::metadata::Grants;

/// A negative length, so no Kafka request begins so. The last byte is the version.
pub const PREAMBLE: [u8; 4] = [0xC0, b'L', b'A', 1];

async fn send(stream: &mut MaybeTlsStream, mut bytes: Vec<u8>, messages: &[&str]) -> Result<()> {
    for message in messages {
        bytes.extend(u16::try_from(message.len())?.to_be_bytes());
        bytes.extend(message.as_bytes());
    }
    stream.write_all(&bytes).await?;
    Ok(stream.flush().await?)
}

async fn receive(stream: &mut MaybeTlsStream) -> Result<Vec<u8>> {
    let length = stream.read_u16().await?.into();
    ensure!(length <= LOGIN_BYTES_MAX, "it does not speak the nodes' login");
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn answer(stream: &mut MaybeTlsStream) -> Result<Vec<u8>> {
    let message = receive(stream)
        .await
        .context("the login got no answer; compare the listeners' protocols")?;
    match message.strip_prefix(b"e=") {
        Some(reason) => {
            bail!("it refused this node's login: {:?}", String::from_utf8_lossy(reason))
        }
        None => Ok(message),
    }
}

pub(super) async fn log_in(stream: &mut MaybeTlsStream, login: &Login) -> Result<()> {
    let client = scram::Client::new(hash_of(login.mechanism), &login.user);
    send(stream, PREAMBLE.into(), &[login.mechanism.name(), &client.first_message()]).await?;
    let challenge = answer(stream).await?;
    let (proof, expected) =
        client.prove(&login.password, &challenge).map_err(anyhow::Error::msg)?;
    send(stream, Vec::new(), &[&proof]).await?;
    expected.check(&answer(stream).await?).map_err(anyhow::Error::msg)
}

/// Serves a login whose preamble has been read. Returns the user, whom `check` has accepted as a
/// node.
pub(super) async fn serve(
    stream: &mut MaybeTlsStream,
    (users, grants): (&Users, &Grants),
    failure_delay: Duration,
    check: impl Fn(&str) -> Result<()>,
) -> Result<(String, Option<StoredLogin>)> {
    let mechanism = Mechanism::named(&String::from_utf8_lossy(&receive(stream).await?));
    let mut message = receive(stream).await?;
    let mut exchange = match mechanism.filter(|&it| users.accepts(it)) {
        Some(mechanism) => Exchange::ScramFirst(mechanism),
        None => return refuse(stream, None, anyhow!("the mechanism is not enabled")).await,
    };
    loop {
        // Only a token's check needs the time.
        match users.step(exchange, &message, (grants, 0)) {
            Ok(Step::Continue(next, challenge)) => {
                send(stream, Vec::new(), &[&challenge]).await?;
                (exchange, message) = (next, receive(stream).await?);
            }
            Ok(Step::LoggedIn { user, stored, message, .. }) => {
                if let Err(error) = check(&user) {
                    return refuse(stream, None, error).await;
                }
                return send(stream, Vec::new(), &[&message]).await.map(|()| (user, stored));
            }
            Err(failure) => {
                tokio::time::sleep(failure_delay).await;
                return refuse(stream, Some(failure.public_message()), anyhow!("{failure}")).await;
            }
        }
    }
}

async fn refuse<T>(
    stream: &mut MaybeTlsStream,
    public_message: Option<&str>,
    error: anyhow::Error,
) -> Result<T> {
    let reason = public_message.map_or_else(|| error.to_string(), String::from);
    let _ = send(stream, Vec::new(), &[&format!("e={reason}")]).await;
    Err(error)
}
