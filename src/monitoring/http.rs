//! The HTTP server and its routes.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::page::{self, Query, Route};
use super::visitor::Visitor;
use super::{Monitor, exposition, token};

/// Further ones wait in the kernel's queue.
const CONNECTIONS_MAX: usize = 32;
const HEADER_BYTES_MAX: usize = 16 << 10;
const FORM_BYTES_MAX: usize = 8 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// For one request, its reply included.
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

const TEXT: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
/// Only `page.js` may run, so markup that slipped in through a name or a record could do nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

type Response = hyper::Response<Full<Bytes>>;
/// The addresses of a connection: the visitor's, and the node's.
type Ends = (SocketAddr, SocketAddr);

pub(super) async fn serve(monitor: &Arc<Monitor>, socket: TcpListener) {
    let slots = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, peer)) = socket.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let Ok(local) = stream.local_addr() else { continue };
        let monitor = monitor.clone();
        tokio::spawn(async move {
            let answer = service_fn(|request| {
                let monitor = &monitor;
                async move { Ok::<_, Infallible>(route(monitor, (peer, local), request).await) }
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

async fn route(monitor: &Monitor, ends: Ends, request: Request<Incoming>) -> Response {
    let (Parts { method, uri, headers, .. }, body) = request.into_parts();
    let (path, page) = (uri.path(), Route::of(uri.path()));
    // A POST changes nothing either. It keeps a password out of the address.
    let has_form = method == Method::POST && page == Some(Route::Topic);
    if !has_form && ![Method::GET, Method::HEAD].contains(&method) {
        let mut refusal = reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into());
        refusal.headers_mut().insert(header::ALLOW, header::HeaderValue::from_static("GET, HEAD"));
        return refusal;
    }
    let is_health = ["/healthz", "/readyz"].contains(&path);
    if !is_health && let Err(remedy) = token::check(&monitor.node.config.security, &headers) {
        let mut refusal = reply(StatusCode::UNAUTHORIZED, TEXT, remedy.into());
        let challenge = header::HeaderValue::from_static("Basic realm=\"corelane\"");
        refusal.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        return refusal;
    }
    let Some(page) = page else { return other_route(monitor, path).await };
    let mut form = None;
    if has_form {
        let Ok(body) = Limited::new(body, FORM_BYTES_MAX).collect().await else {
            let reason = format!("a form must arrive whole and fit in {FORM_BYTES_MAX} bytes\n");
            return reply(StatusCode::PAYLOAD_TOO_LARGE, TEXT, reason);
        };
        form = Some(Query::parse(&body.to_bytes()));
    }
    let mut visitor = Visitor::new(ends.0, headers);
    let query = Query::parse(uri.query().unwrap_or_default().as_bytes());
    // It reads the kernel's list of all connections, so the pages that hide nothing skip it.
    if matches!(page, Route::Topic | Route::Group | Route::Traffic) || query.has("topic") {
        visitor.identify(ends.1).await;
    }
    let rendered = page::render(monitor, visitor, (page, query), form).await;
    rendered.map_or_else(unavailable, |(status, html)| reply(status, HTML, html))
}

async fn other_route(monitor: &Monitor, path: &str) -> Response {
    let (kind, body) = match path {
        "/page.css" => ("text/css; charset=utf-8", Ok(page::STYLE.into())),
        "/page.js" => ("text/javascript; charset=utf-8", Ok(page::SCRIPT.into())),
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
    body.map_or_else(unavailable, |body| reply(StatusCode::OK, kind, body))
}

fn unavailable(error: anyhow::Error) -> Response {
    reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{error}\n"))
}

fn reply(status: StatusCode, kind: &'static str, body: String) -> Response {
    let response = hyper::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header("cross-origin-resource-policy", "same-origin")
        .header(header::CONTENT_SECURITY_POLICY, POLICY);
    response.body(body.into()).expect("the headers are constants")
}
