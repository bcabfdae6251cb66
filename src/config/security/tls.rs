//! The `ssl.*` settings of a listener or a client.

use std::fmt;
use std::path::{Path, PathBuf};

use super::Secret;
use super::values::ListenerScope;
use crate::config::{Result, quoted, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

/// A source of PEM keys or certificates, with the name of its setting for messages.
#[derive(Clone, Debug, PartialEq)]
pub enum Pem {
    File(&'static str, PathBuf),
    Inline(&'static str, Secret),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TlsConfig {
    /// The sources of the key and its certificates. Empty for a client without a certificate.
    pub keystore: Vec<Pem>,
    pub key_password: Option<Secret>,
    pub truststore: Option<Pem>,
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
        let config = Self {
            keystore: store(scope, "ssl.keystore.type", "ssl.keystore.location", &keys)?,
            key_password: scope.entry("ssl.key.password")?.map(|entry| Secret::new(&entry.value)),
            truststore: store(scope, "ssl.truststore.type", "ssl.truststore.location", &trusted)?
                .pop(),
            client_auth: match scope.word("ssl.client.auth")? {
                Some("required") => ClientAuth::Required,
                Some("requested") => ClientAuth::Requested,
                _ => ClientAuth::None,
            },
            principal_rules: scope.text("ssl.principal.mapping.rules")?.into(),
            checks_names: identification.is_none_or(|entry| !entry.value.is_empty()),
            trusts_own_certificate: false,
            versions: scope.list("ssl.enabled.protocols")?,
            cipher_suites: scope.list("ssl.cipher.suites")?,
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
) -> Result<Vec<Pem>> {
    let (mut inline, location) = (Vec::new(), scope.entry(location_key)?);
    let is_overridden = |key| scope.is_own(location_key) && !scope.is_own(key);
    for &key in inline_keys.iter().filter(|key| !is_overridden(key)) {
        inline.extend(scope.entry(key)?.map(|entry| Pem::Inline(key, Secret::new(&entry.value))));
    }
    let Some(location) = location.filter(|_| inline.is_empty()) else { return Ok(inline) };
    if location.value.contains("-----") {
        refuse!(
            "{}: {location_key} takes a path; put PEM text in {}",
            location.place,
            inline_keys[0]
        );
    }
    let (file, kind) = (Pem::File(location_key, (&location.value).into()), scope.text(type_key)?);
    if !kind.eq_ignore_ascii_case("PEM") {
        let conversion = file.conversion(kind.eq_ignore_ascii_case("JKS"));
        refuse!("{type_key} is {}, and only PEM is read; {conversion}", quoted(kind));
    }
    Ok(vec![file])
}

impl Pem {
    /// How to turn this Java key store or PKCS#12 file into PEM.
    pub fn conversion(&self, is_jks: bool) -> String {
        let Self::File(key, path) = self else { return "write it as PEM".into() };
        let mut commands = Vec::new();
        let pkcs12 = if is_jks { path.with_extension("converted.p12") } else { path.clone() };
        if is_jks {
            commands.push(format!(
                "keytool -importkeystore -srckeystore {} -destkeystore {} -deststoretype PKCS12",
                for_shell(path),
                for_shell(&pkcs12)
            ));
        }
        let pem = for_shell(&path.with_extension("converted.pem"));
        let keys = if key.contains("keystore") { "-nodes" } else { "-nokeys" };
        commands.push(format!("openssl pkcs12 -in {} {keys} -out {pem}", for_shell(&pkcs12)));
        format!(
            "convert it with `{}`, then set {key} to that file and {} to PEM",
            commands.join(" && "),
            key.replace("location", "type")
        )
    }
}

fn for_shell(path: &Path) -> String {
    let text = path.to_string_lossy().replace(char::is_control, "?");
    if text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl fmt::Display for Pem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(key, path) => write!(f, "{path:?} ({key})"),
            Self::Inline(key, _) => f.write_str(key),
        }
    }
}
