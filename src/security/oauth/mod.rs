//! SASL OAUTHBEARER (RFC 7628): a client logs in with a JWT that its issuer has signed.

mod jwk;
mod jwks;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;
use serde_json::{Map, Value};

use self::jwk::from_base64;
use self::jwks::Jwks;
use super::scram::Fault;
use crate::config::OAuthConfig;

/// The first answer to a bad token. The client acknowledges it, and is then refused.
pub(super) const REJECTION: &str = r#"{"status":"invalid_token"}"#;
const MALFORMED: Fault = "the token is not a signed JWT";
/// Keeps a session's end within what an `Instant` holds.
const LIFETIME_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

type Object = Map<String, Value>;

pub(super) struct TokenValidator {
    config: OAuthConfig,
    jwks: Jwks,
}

/// A client's first message.
pub(super) struct Bearer<'a> {
    acts_as: Option<String>,
    token: &'a str,
}

impl<'a> Bearer<'a> {
    /// Extensions are ignored.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut parts = str::from_utf8(message).ok()?.strip_suffix("\x01\x01")?.split('\x01');
        let acts_as = match parts.next()?.strip_prefix("n,")?.strip_suffix(',')? {
            "" => None,
            name => Some(name.strip_prefix("a=")?.replace("=2C", ",").replace("=3D", "=")),
        };
        let (scheme, token) = parts.find_map(|part| part.strip_prefix("auth="))?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| Self { acts_as, token: token.trim_start() })
    }
}

impl TokenValidator {
    pub fn start(config: &OAuthConfig) -> Result<Self> {
        Ok(Self { config: config.clone(), jwks: Jwks::start(config)? })
    }

    /// The user, and how long its session may last. It never waits for the issuer.
    pub fn validate(&self, bearer: &Bearer, now_ms: i64) -> Result<(String, Duration), Fault> {
        let (signed, signature) = bearer.token.rsplit_once('.').ok_or(MALFORMED)?;
        let (header, claims) = signed.split_once('.').ok_or(MALFORMED)?;
        let (header, signature) = (object(header)?, from_base64(signature).ok_or(MALFORMED)?);
        if header.contains_key("crit") {
            return Err("the token needs an extension that is not supported");
        }
        let (id, algorithm) = (text(&header, "kid"), text(&header, "alg").ok_or(MALFORMED)?);
        self.jwks.verify((id, algorithm), signed.as_bytes(), &signature)?;

        let claims = object(claims)?;
        self.check_parties(&claims)?;
        let lifetime = self.lifetime(&claims, now_ms as f64 / 1000.0)?;
        let user =
            text(&claims, &self.config.subject_claim).map(str::trim).filter(|it| !it.is_empty());
        let user =
            user.ok_or("the token lacks the claim that sasl.oauthbearer.sub.claim.name names")?;
        if bearer.acts_as.as_ref().is_some_and(|name| name != user) {
            return Err("a user may act only as itself");
        }
        Ok((user.into(), lifetime))
    }

    fn check_parties(&self, claims: &Object) -> Result<(), Fault> {
        let OAuthConfig { issuer, audiences, .. } = &self.config;
        if issuer.is_some() && text(claims, "iss") != issuer.as_deref() {
            return Err("the token's issuer is not sasl.oauthbearer.expected.issuer");
        }
        let named = match claims.get("aud") {
            Some(Value::Array(several)) => several,
            one => one.map_or(&[][..], std::slice::from_ref),
        };
        if !audiences.is_empty() && !audiences.iter().any(|ours| named.iter().any(|it| it == ours))
        {
            return Err("the token's audience is not in sasl.oauthbearer.expected.audience");
        }
        Ok(())
    }

    /// All in seconds.
    fn lifetime(&self, claims: &Object, now: f64) -> Result<Duration, Fault> {
        let (time, skew) =
            (|name| claims.get(name)?.as_f64(), self.config.clock_skew.as_secs_f64());
        let expiry = time("iat").and(time("exp")).ok_or("the token lacks the claim exp or iat")?;
        if claims.contains_key("nbf") && time("nbf").is_none_or(|start| start > now + skew) {
            return Err("the token is not valid yet; check the clocks");
        }
        let left = if expiry > now { expiry - now } else { expiry + skew - now };
        // A client takes a lifetime of 0 ms for none.
        if left < 0.001 {
            return Err("the token has expired");
        }
        Ok(Duration::from_secs_f64(left.min(LIFETIME_MAX.as_secs_f64())))
    }
}

fn object(part: &str) -> Result<Object, Fault> {
    from_base64(part).and_then(|json| serde_json::from_slice(&json).ok()).ok_or(MALFORMED)
}

fn text<'a>(object: &'a Object, name: &str) -> Option<&'a str> {
    object.get(name)?.as_str()
}
