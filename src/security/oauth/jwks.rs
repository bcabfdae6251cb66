//! An issuer's public keys, which a thread of their own keeps current.

use std::io::Read;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::header::{ACCEPT, HOST};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use super::jwk::Jwk;
use crate::config::{JwksSource, OAuthConfig};
use crate::security::scram::Fault;
use crate::security::{MaybeTlsStream, Tls};

const BYTES_MAX: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Anyone can name an unknown key, and must not make the node flood the issuer.
const PAUSE_MIN: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// For a token that names no key. Anyone can send one, and a shard does the work.
const TRIES_MAX: usize = 4;

type Keys = Arc<Mutex<Arc<[Jwk]>>>;

pub(super) struct Jwks {
    keys: Keys,
    /// Asks for a refresh. Dropping it ends the thread.
    refresh: SyncSender<()>,
}

struct Refresher {
    source: JwksSource,
    tls: Option<Tls>,
    interval: Duration,
    keys: Keys,
    has_failed: bool,
}

impl Jwks {
    /// A file must be usable now. An issuer may be down, since other listeners must still start.
    pub fn start(config: &OAuthConfig) -> Result<Self> {
        let (source, interval, keys) =
            (config.jwks.clone(), config.refresh_interval, Keys::default());
        let tls = match &source {
            JwksSource::Http(_, Some(tls)) => Some(Tls::load(tls)?),
            _ => None,
        };
        let mut refresher =
            Refresher { source, tls, interval, keys: keys.clone(), has_failed: false };
        if let JwksSource::File(_) = refresher.source {
            refresher.load()?;
        }
        let ((refresh, requests), (tried, first_try)) = (sync_channel(1), sync_channel::<()>(0));
        let work = move || {
            refresher.refresh();
            drop(tried);
            refresher.run(&requests);
        };
        thread::Builder::new().name("jwks".into()).spawn(work)?;
        let _ = first_try.recv();
        Ok(Self { keys, refresh })
    }

    pub fn verify(
        &self,
        (id, algorithm): (Option<&str>, &str),
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), Fault> {
        let keys = self.keys.lock().expect("its holders do not panic").clone();
        let named = || keys.iter().filter(|key| id.is_none() || key.id.as_deref() == id);
        let usable = || named().filter(|key| key.allows(algorithm)).take(TRIES_MAX);
        if usable().any(|key| key.has_signed(algorithm, message, signature)) {
            return Ok(());
        }
        let _ = self.refresh.try_send(());
        Err(match (named().next(), usable().next()) {
            (None, _) => "the token's key is not among the issuer's; if it is new, try again",
            (_, None) => "the token's algorithm is not that of its key",
            _ => "the token's signature is wrong",
        })
    }
}

impl Refresher {
    fn run(mut self, requests: &Receiver<()>) {
        loop {
            thread::sleep(PAUSE_MIN);
            let wait = if self.has_failed { RETRY_PAUSE.min(self.interval) } else { self.interval };
            match requests.recv_timeout(wait.saturating_sub(PAUSE_MIN)) {
                Err(RecvTimeoutError::Disconnected) => return,
                _ => self.refresh(),
            }
        }
    }

    /// Logs only the start and the end of an outage.
    fn refresh(&mut self) {
        let outcome = self.load();
        match (&outcome, std::mem::replace(&mut self.has_failed, outcome.is_err())) {
            (Err(error), false) => tracing::warn!("{error:#}; any earlier keys stay in use"),
            (Ok(()), true) => tracing::info!("read the issuer's keys again"),
            _ => {}
        }
    }

    fn load(&self) -> Result<()> {
        let (bytes, place) = match &self.source {
            JwksSource::File(path) => (read_file(path), format!("{path:?}")),
            JwksSource::Http(uri, _) => (download(uri, self.tls.as_ref()), uri.to_string()),
        };
        let keys = bytes.and_then(|bytes| parse(&bytes)).with_context(|| {
            format!(
                "cannot read the issuer's keys from {place} (sasl.oauthbearer.jwks.endpoint.url)"
            )
        })?;
        *self.keys.lock().expect("its holders do not panic") = keys;
        Ok(())
    }
}

fn parse(bytes: &[u8]) -> Result<Arc<[Jwk]>> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let set: Value = serde_json::from_str(&text).context("it is not JSON")?;
    let listed = set["keys"].as_array().context("it is no JWKS, since it has no list of keys")?;
    let keys: Arc<[_]> = listed.iter().filter_map(Jwk::parse).collect();
    if keys.is_empty() {
        tracing::warn!(
            "the issuer lists no RSA, P-256, P-384 or Ed25519 key, so no token is valid"
        );
    }
    Ok(keys)
}

fn read_file(path: &std::path::Path) -> Result<Bytes> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(BYTES_MAX as u64).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

fn download(uri: &Uri, tls: Option<&Tls>) -> Result<Bytes> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { tokio::time::timeout(TIMEOUT, get(uri, tls)).await });
    // A lookup of the host's name may still hang.
    runtime.shutdown_background();
    outcome.map_err(|_| anyhow!("it did not answer in time"))?
}

async fn get(uri: &Uri, tls: Option<&Tls>) -> Result<Bytes> {
    let authority = uri.authority().context("it names no host")?;
    let host = authority.host().trim_matches(['[', ']']);
    let port = authority.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let socket = TcpStream::connect((host, port)).await?;
    let stream = match tls {
        None => MaybeTlsStream::Plain(socket),
        Some(tls) => {
            MaybeTlsStream::Tls(Box::new(tls.connect_async(socket, host, true).await?.into()))
        }
    };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::get(uri.path_and_query().map_or("/", |path| path.as_str()));
    let request = request.header(HOST, authority.as_str()).header(ACCEPT, "application/json");
    let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    let body = Limited::new(response.into_body(), BYTES_MAX).collect().await;
    Ok(body.map_err(|error| anyhow!(error))?.to_bytes())
}
