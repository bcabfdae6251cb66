//! Reads keys and certificates from PEM, JKS or PKCS#12. As in Java, the contents tell which.

mod jks;
mod pem;
mod pkcs12;

use std::io::Read;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use openssl::ec::EcKey;
use openssl::pkey::PKey;
use openssl::provider::Provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::{KeySource, Secret, TlsConfig};

const FILE_BYTES_MAX: u64 = 16 << 20;
/// PKCS#12 begins with an ASN.1 sequence.
const SEQUENCE: u8 = 0x30;

/// Java 8 encrypts a store's certificates with RC2, which only this provider has.
static LEGACY_CIPHERS: LazyLock<Option<Provider>> =
    LazyLock::new(|| Provider::try_load(None, "legacy", true).ok());

#[derive(Default)]
pub(super) struct Contents {
    pub certificates: Vec<CertificateDer<'static>>,
    pub key: Option<PrivateKeyDer<'static>>,
}

/// Whether a key with its chain is wanted of a store, or the certificates to trust.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Key,
    Trust,
}

#[derive(Clone, Copy)]
struct Passwords<'a> {
    store: Option<&'a Secret>,
    key: Option<&'a Secret>,
}

impl Purpose {
    fn password_key(self) -> &'static str {
        if self == Self::Key { "ssl.keystore.password" } else { "ssl.truststore.password" }
    }
}

pub(super) fn read(config: &TlsConfig, purpose: Purpose) -> Result<Contents> {
    let (sources, store) = match purpose {
        Purpose::Key => (&config.keystore[..], &config.keystore_password),
        Purpose::Trust => (config.truststore.as_slice(), &config.truststore_password),
    };
    let passwords = Passwords { store: store.as_ref(), key: config.key_password.as_ref() };
    let mut all = Contents::default();
    for source in sources {
        let contents = read_one(source, purpose, passwords);
        let contents = contents.with_context(|| format!("cannot use {source}"))?;
        all.certificates.extend(contents.certificates);
        all.key = contents.key.map(with_public_key).or(all.key);
    }
    Ok(all)
}

fn read_one(source: &KeySource, purpose: Purpose, passwords: Passwords) -> Result<Contents> {
    let mut bytes = Vec::new();
    match source {
        KeySource::Inline(_, text) => bytes.extend(text.reveal()),
        KeySource::File(_, path) => {
            std::fs::File::open(path)?.take(FILE_BYTES_MAX).read_to_end(&mut bytes)?;
        }
    }
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    if bytes.starts_with(&jks::MAGIC) {
        jks::read(&bytes, purpose, passwords)
    } else if text.contains(pem::BEGIN) {
        pem::read(&text, passwords.key)
    } else if bytes.first() == Some(&SEQUENCE) {
        pkcs12::read(&bytes, purpose, passwords)
    } else {
        bail!("it has no -----BEGIN line of PEM, and is no JKS or PKCS#12 store")
    }
}

/// A password that OpenSSL can take. Also readies OpenSSL for old ciphers.
fn for_openssl(password: &Secret) -> Result<String> {
    LazyLock::force(&LEGACY_CIPHERS);
    ensure!(!password.reveal().contains(&0), "its password has a NUL character; remove that");
    Ok(String::from_utf8_lossy(password.reveal()).into_owned())
}

/// Java leaves the public part out of an elliptic curve key, and ring needs it.
fn with_public_key(key: PrivateKeyDer<'static>) -> PrivateKeyDer<'static> {
    let completed = || {
        let own = PKey::private_key_from_pkcs8(key.secret_der())?.ec_key()?;
        let whole =
            EcKey::from_private_components(own.group(), own.private_key(), own.public_key())?;
        PKey::from_ec_key(whole)?.private_key_to_pkcs8()
    };
    completed().map_or(key, |der| PrivateKeyDer::Pkcs8(der.into()))
}
