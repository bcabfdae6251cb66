//! The `sasl.oauthbearer.*` settings of a listener.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use hyper::Uri;

use super::values::{ListenerScope, SecurityValues};
use super::{Mechanism, TlsConfig};
use crate::config::{Properties, Result, refuse};

const URL: &str = "sasl.oauthbearer.jwks.endpoint.url";

/// Where the issuer's public keys are.
#[derive(Clone, Debug, PartialEq)]
pub enum JwksSource {
    File(PathBuf),
    /// With the TLS settings if it is HTTPS.
    Http(Uri, Option<Box<TlsConfig>>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct OAuthConfig {
    pub jwks: JwksSource,
    pub refresh_interval: Duration,
    /// Empty, as `issuer` is `None`, only if its check was waived.
    pub audiences: Vec<String>,
    pub issuer: Option<String>,
    pub subject_claim: String,
    pub clock_skew: Duration,
}

impl OAuthConfig {
    /// `options` are those of the login module, where Kafka keeps the TLS settings for the issuer.
    pub(super) fn of(scope: ListenerScope<'_>, options: &BTreeMap<String, String>) -> Result<Self> {
        let scope = scope.of_mechanism(Mechanism::OAuthBearer);
        let jwks = jwks_source(scope, options)?;
        let expected = |claim: &str| {
            let [key, waiver] =
                ["expected", "allow.unverified"].map(|it| format!("sasl.oauthbearer.{it}.{claim}"));
            let values = scope.list(&key);
            if values.is_empty() && scope.word(&waiver)? != Some("true") {
                refuse!(
                    "OAUTHBEARER would take a token of any {claim}; set {key}, or else {waiver}=true"
                );
            }
            Ok(values)
        };
        let issuer = scope.text("sasl.oauthbearer.expected.issuer");
        Ok(Self {
            jwks,
            refresh_interval: scope.millis("sasl.oauthbearer.jwks.endpoint.refresh.ms")?,
            audiences: expected("audience")?,
            issuer: (!expected("issuer")?.is_empty()).then(|| issuer.into()),
            subject_claim: scope.text("sasl.oauthbearer.sub.claim.name").into(),
            clock_skew: Duration::from_secs(scope.number("sasl.oauthbearer.clock.skew.seconds")?),
        })
    }
}

fn jwks_source(scope: ListenerScope<'_>, options: &BTreeMap<String, String>) -> Result<JwksSource> {
    let Some(entry) = scope.entry(URL) else {
        refuse!("OAUTHBEARER takes only signed tokens; set {URL} to the issuer's keys");
    };
    if let Some(path) = entry.value.strip_prefix("file:") {
        return Ok(JwksSource::File(path.strip_prefix("//").unwrap_or(path).into()));
    }
    // The address is logged, so it must hold no password.
    let has_host = |uri: &Uri| uri.authority().is_some_and(|it| !it.as_str().contains('@'));
    match entry.value.parse::<Uri>().ok().filter(has_host) {
        Some(uri) if uri.scheme_str() == Some("http") => Ok(JwksSource::Http(uri, None)),
        Some(uri) if uri.scheme_str() == Some("https") => {
            let mut properties = Properties::default();
            for (key, value) in options {
                properties.insert(key, value, "an option of OAuthBearerLoginModule".into());
            }
            let tls = TlsConfig::of(SecurityValues::of(&properties).all())?;
            Ok(JwksSource::Http(uri, Some(tls.into())))
        }
        _ => refuse!(
            "{}: {URL} must be https://HOST/PATH, http://HOST/PATH or file:PATH",
            entry.place
        ),
    }
}
