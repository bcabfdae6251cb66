//! The `ssl.*` settings of a listener or a client.

use std::fmt;
use std::path::PathBuf;

use super::Secret;
use super::values::ListenerScope;
use crate::config::{Result, quoted, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

/// A source of keys or certificates, with the name of its setting for messages.
#[derive(Clone, Debug, PartialEq)]
pub enum KeySource {
    File(&'static str, PathBuf),
    Inline(&'static str, Secret),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TlsConfig {
    /// The sources of the key and its certificates. Empty for a client without a certificate.
    pub keystore: Vec<KeySource>,
    pub keystore_password: Option<Secret>,
    pub key_password: Option<Secret>,
    pub truststore: Option<KeySource>,
    pub truststore_password: Option<Secret>,
    pub client_auth: ClientAuth,
    pub principal_rules: String,
    pub checks_names: bool,
    /// Lets a node connect to itself even if its own authority is not in the trust store.
    pub trusts_own_certificate: bool,
    pub versions: Vec<String>,
    /// Empty for all.
    pub cipher_suites: Vec<String>,
}

impl TlsConfig {
    pub(super) fn of(scope: ListenerScope<'_>) -> Result<Self> {
        scope.refuse_plug_in("ssl.engine.factory.class")?;
        scope.check_tls_keys()?;
        let keys = ["ssl.keystore.key", "ssl.keystore.certificate.chain"];
        let trusted = ["ssl.truststore.certificates"];
        let identification = scope.written("ssl.endpoint.identification.algorithm");
        let password = |key| scope.entry(key).map(|entry| Secret::new(&entry.value));
        let config = Self {
            keystore: store(scope, "ssl.keystore.type", "ssl.keystore.location", &keys)?,
            keystore_password: password("ssl.keystore.password"),
            key_password: password("ssl.key.password"),
            truststore_password: password("ssl.truststore.password"),
            truststore: store(scope, "ssl.truststore.type", "ssl.truststore.location", &trusted)?
                .pop(),
            client_auth: match scope.word("ssl.client.auth")? {
                Some("required") => ClientAuth::Required,
                Some("requested") => ClientAuth::Requested,
                _ => ClientAuth::None,
            },
            principal_rules: scope.text("ssl.principal.mapping.rules").into(),
            checks_names: identification.is_none_or(|entry| !entry.value.is_empty()),
            trusts_own_certificate: false,
            versions: scope.list("ssl.enabled.protocols"),
            cipher_suites: scope.list("ssl.cipher.suites"),
        };
        if config.client_auth != ClientAuth::None && config.truststore.is_none() {
            refuse!(
                "ssl.client.auth is set without ssl.truststore.location, so any certificate from \
                 a public authority would pass; name the file of your own authority"
            );
        }
        Ok(config)
    }
}

fn store(
    scope: ListenerScope<'_>,
    type_key: &str,
    location_key: &'static str,
    inline_keys: &[&'static str],
) -> Result<Vec<KeySource>> {
    let (mut inline, location) = (Vec::new(), scope.entry(location_key));
    let is_overridden = |key| scope.is_own(location_key) && !scope.is_own(key);
    for &key in inline_keys.iter().filter(|key| !is_overridden(key)) {
        inline.extend(
            scope.entry(key).map(|entry| KeySource::Inline(key, Secret::new(&entry.value))),
        );
    }
    let Some(location) = location.filter(|_| inline.is_empty()) else { return Ok(inline) };
    if location.value.contains("-----") {
        refuse!(
            "{}: {location_key} takes a path; put PEM text in {}",
            location.place,
            inline_keys[0]
        );
    }
    let kind = scope.text(type_key);
    if !["PEM", "JKS", "PKCS12"].iter().any(|known| kind.eq_ignore_ascii_case(known)) {
        refuse!(
            "{type_key} is {}, and only PEM, JKS and PKCS12 are read; convert the store with \
             `keytool -importkeystore -deststoretype PKCS12`",
            quoted(kind)
        );
    }
    Ok(vec![KeySource::File(location_key, (&location.value).into())])
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(key, path) => write!(f, "{path:?} ({key})"),
            Self::Inline(key, _) => f.write_str(key),
        }
    }
}
