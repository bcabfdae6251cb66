//! The HTTP server and its routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::page::View;
use super::{Monitor, exposition, token};

/// Further ones wait in the kernel's queue.
const CONNECTIONS_MAX: usize = 32;
const HEADER_BYTES_MAX: usize = 16 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// For one request, its reply included.
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

const TEXT: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
/// The page runs no script, so a script injected through a name could not run either.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";

type Response = hyper::Response<Full<Bytes>>;

pub(super) async fn serve(monitor: &Arc<Monitor>, socket: TcpListener) {
    let slots = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = socket.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let monitor = monitor.clone();
        tokio::spawn(async move {
            let answer = service_fn(|request| {
                let (monitor, request) = (&monitor, request.map(drop));
                async move { Ok::<_, Infallible>(route(monitor, request).await) }
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIMEOUT)
                .max_buf_size(HEADER_BYTES_MAX)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), answer);
            let _ = timeout(CONNECTION_TIME_MAX, connection).await;
            drop(slot);
        });
    }
}

async fn route(monitor: &Monitor, request: Request<()>) -> Response {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut refusal = reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into());
        refusal.headers_mut().insert(header::ALLOW, header::HeaderValue::from_static("GET, HEAD"));
        return refusal;
    }
    let is_health = ["/healthz", "/readyz"].contains(&request.uri().path());
    if !is_health
        && let Err(remedy) = token::check(&monitor.node.config.security, request.headers())
    {
        let mut refusal = reply(StatusCode::UNAUTHORIZED, TEXT, remedy.into());
        let challenge = header::HeaderValue::from_static("Basic realm=\"corelane\"");
        refusal.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        return refusal;
    }
    let (kind, body) = match request.uri().path() {
        "/" => (HTML, monitor.page(&View::parse(request.uri().query().unwrap_or_default())).await),
        "/metrics" => (exposition::CONTENT_TYPE, monitor.metrics().await),
        "/healthz" => (TEXT, monitor.node.ask_shards(|_| async {}).await.map(|_| "ok\n".into())),
        "/readyz" => match monitor.health.unreadiness().await {
            Ok(Some(reason)) => (TEXT, Err(anyhow::anyhow!(reason))),
            outcome => (TEXT, outcome.map(|_| "ready\n".into())),
        },
        _ => {
            let routes = "there are /, /metrics, /healthz and /readyz\n";
            return reply(StatusCode::NOT_FOUND, TEXT, routes.into());
        }
    };
    match body {
        Ok(body) => reply(StatusCode::OK, kind, body),
        Err(error) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error}\n")),
    }
}

fn reply(status: StatusCode, kind: &'static str, body: String) -> Response {
    let response = hyper::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CONTENT_SECURITY_POLICY, POLICY);
    response.body(body.into()).expect("the headers are constants")
}
