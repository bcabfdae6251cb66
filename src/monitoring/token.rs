//! Checks `http.token`, which every route but the health checks requires.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use subtle::ConstantTimeEq;

use crate::config::SecurityConfig;

pub(super) fn check(config: &SecurityConfig, headers: &HeaderMap) -> Result<(), &'static str> {
    match &config.http_token {
        None if config.is_closed() => Err("this node is secured; set http.token to see more\n"),
        None => Ok(()),
        Some(token) if shown(headers).is_some_and(|it| it.ct_eq(token.reveal()).into()) => Ok(()),
        Some(_) => Err("send http.token as a bearer token, or as the password of any user\n"),
    }
}

fn shown(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, text) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("Basic") {
        let pair = BASE64_STANDARD.decode(text.trim()).ok()?;
        return Some(pair.splitn(2, |&byte| byte == b':').nth(1)?.into());
    }
    scheme.eq_ignore_ascii_case("Bearer").then(|| text.trim().into())
}
