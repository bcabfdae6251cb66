//! rustls, set up from Kafka's settings, and again whenever their files change.

use std::io;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, CommonState, Error,
    RootCertStore, ServerConfig, SupportedProtocolVersion,
};
use tokio_rustls::{TlsConnector, client};

use super::keystore::Purpose;
use super::principal_mapping::PrincipalMapping;
use super::reloading::Reloading;
use super::verifier::CertificateVerifier;
use super::{TlsSession, certificate, keystore};
use crate::config::{ClientAuth, TlsConfig};

pub struct Tls {
    pub(super) config: TlsConfig,
    mapping: PrincipalMapping,
    latest: Mutex<Latest>,
}

/// The two stores are reloaded separately, so that a bad key file cannot keep a removed authority
/// trusted.
struct Latest {
    keystore: Reloading<Option<Arc<CertifiedKey>>>,
    truststore: Reloading<Vec<CertificateDer<'static>>>,
    loaded: Arc<Loaded>,
}

/// When one certificate expires.
pub struct Expiry {
    /// `own`, `chain` or `trusted`.
    pub role: &'static str,
    pub subject: String,
    /// In seconds since 1970.
    pub at: u64,
}

pub(super) struct Loaded {
    /// This and `certificate` are `None` if there is no key store.
    pub server: Option<Arc<ServerConfig>>,
    pub certificate: Option<CertificateDer<'static>>,
    pub client: Arc<ClientConfig>,
}

impl Tls {
    pub fn load(config: &TlsConfig) -> Result<Self> {
        let truststore = Reloading::open(config.truststore.as_slice(), || trusted(config))?;
        let keystore = Reloading::open(&config.keystore, || own_key(config))?;
        if let Some((own, store)) = keystore.contents.as_ref().zip(config.keystore.last())
            && let Err(error) = certificate::check_dates(&own.cert[0], UnixTime::now())
        {
            tracing::warn!("{store} will be refused: {}", describe(&error));
        }
        let loaded = set_up(config, &keystore.contents, &truststore.contents)?.into();
        Ok(Self {
            mapping: PrincipalMapping::parse(&config.principal_rules)?,
            latest: Mutex::new(Latest { keystore, truststore, loaded }),
            config: config.clone(),
        })
    }

    /// Checks the files for changes, so that the next handshake uses a replaced one.
    pub(super) fn current(&self) -> Arc<Loaded> {
        self.at(UnixTime::now())
    }

    fn at(&self, now: UnixTime) -> Arc<Loaded> {
        let mut latest = self.latest.lock().expect("its holders do not panic");
        let (Latest { keystore, truststore, loaded }, config) = (&mut *latest, &self.config);
        let has_new_key = keystore.refresh(now, |old| renewed_key(config, old.as_deref(), now));
        if truststore.refresh(now, |old| renewed_trust(config, old, now)) || has_new_key {
            let new = set_up(config, &keystore.contents, &truststore.contents);
            *loaded = new.expect("the same settings passed at the start").into();
        }
        loaded.clone()
    }

    pub(super) fn has_expired_certificate(&self) -> bool {
        let dates = |own| certificate::check_dates(own, UnixTime::now());
        self.current().certificate.as_ref().map(dates)
            == Some(Err(CertificateError::Expired.into()))
    }

    /// Those of the key store, and of the trust store unless that is the system's.
    pub(super) fn expiries(&self) -> Vec<Expiry> {
        self.current();
        let latest = self.latest.lock().expect("its holders do not panic");
        let own = latest.keystore.contents.iter().flat_map(|own| &own.cert);
        let own = own.zip(["own"].into_iter().chain(std::iter::repeat("chain")));
        let trusted =
            latest.truststore.contents.iter().filter(|_| self.config.truststore.is_some());
        let read = |(it, role)| {
            let (subject, at) = (certificate::subject(it).ok()?, certificate::expiry(it).ok()?);
            Some(Expiry { role, subject, at })
        };
        own.chain(trusted.map(|it| (it, "trusted"))).filter_map(read).collect()
    }

    pub(super) fn user(&self, certificate: &CertificateDer) -> Result<String> {
        let subject = certificate::subject(certificate)?;
        let user = self.mapping.user(&subject);
        user.with_context(|| format!("no ssl.principal.mapping.rules match {subject:?}"))
    }

    /// Does a blocking handshake as the client of `host`.
    pub fn connect(&self, socket: &mut TcpStream, host: &str) -> io::Result<TlsSession> {
        let name = server_name(host)?;
        let mut tls = ClientConnection::new(self.current().client.clone(), name.clone())
            .map_err(io::Error::other)?;
        while tls.is_handshaking() {
            tls.complete_io(socket)?;
        }
        if self.config.checks_names {
            check_server_name(&tls, &name)?;
        }
        Ok(TlsSession::new(tls.into()))
    }

    /// As [`Self::connect`]. Without `needs_name`, the certificate need not be for `host`.
    pub(super) async fn connect_async(
        &self,
        socket: tokio::net::TcpStream,
        host: &str,
        needs_name: bool,
    ) -> Result<client::TlsStream<tokio::net::TcpStream>> {
        let (name, connector) =
            (server_name(host)?, TlsConnector::from(self.current().client.clone()));
        let stream = connector.connect(name.clone(), socket).await.map_err(explained)?;
        if needs_name && self.config.checks_names {
            check_server_name(stream.get_ref().1, &name).map_err(explained)?;
        }
        Ok(stream)
    }
}

pub(super) fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    let without_zone = host.split('%').next().unwrap_or(host);
    ServerName::try_from(without_zone.to_owned()).map_err(io::Error::other)
}

fn check_server_name(tls: &CommonState, name: &ServerName) -> io::Result<()> {
    let shown =
        tls.peer_certificates().and_then(<[_]>::first).ok_or(Error::NoCertificatesPresented);
    shown.and_then(|shown| certificate::check_name(shown, name)).map_err(io::Error::other)
}

fn set_up(
    config: &TlsConfig,
    own: &Option<Arc<CertifiedKey>>,
    trusted: &[CertificateDer<'static>],
) -> Result<Loaded> {
    let (provider, versions) = (provider(config)?, versions(config)?);
    let certificate = own.as_ref().map(|own| own.cert[0].clone());
    let trust = CertificateVerifier::new(
        trusted.into(),
        certificate.clone().filter(|_| config.trusts_own_certificate),
        &provider,
        config.client_auth == ClientAuth::Required,
    );
    let unfit = "ssl.cipher.suites has none for ssl.enabled.protocols";
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .context(unfit)?
        .dangerous()
        .with_custom_certificate_verifier(trust.clone());
    // A resumed session would outlive a certificate's removal from the trust store.
    let finish = |mut client: ClientConfig| {
        client.resumption = rustls::client::Resumption::disabled();
        Arc::new(client)
    };
    let Some(own) = own.clone() else {
        return Ok(Loaded {
            server: None,
            certificate: None,
            client: finish(client.with_no_client_auth()),
        });
    };
    let own = Arc::new(SingleCertAndKey::from(own));
    let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&versions)?;
    let server = match config.client_auth {
        ClientAuth::None => server.with_no_client_auth(),
        _ => server.with_client_cert_verifier(trust),
    };
    let mut server = server.with_cert_resolver(own.clone());
    server.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    let client = finish(client.with_client_cert_resolver(own));
    Ok(Loaded { server: Some(server.into()), certificate, client })
}

fn trusted(config: &TlsConfig) -> Result<Vec<CertificateDer<'static>>> {
    let Some(store) = &config.truststore else {
        return Ok(rustls_native_certs::load_native_certs().certs);
    };
    let certificates = keystore::read(config, Purpose::Trust)?.certificates;
    ensure!(!certificates.is_empty(), "{store} has no certificate; put the authority's there");
    let (_, unreadable) = RootCertStore::empty().add_parsable_certificates(certificates.clone());
    ensure!(unreadable == 0, "{store} has a damaged certificate; remove it, or copy it anew");
    Ok(certificates)
}

/// A store with no valid certificate does not replace one that has some.
fn renewed_trust(
    config: &TlsConfig,
    old: &[CertificateDer],
    now: UnixTime,
) -> Result<Vec<CertificateDer<'static>>> {
    let is_valid =
        |certificate: &CertificateDer| certificate::check_dates(certificate, now).is_ok();
    let new = trusted(config)?;
    if let Some(store) = &config.truststore {
        ensure!(
            new.iter().any(is_valid) || !old.iter().any(is_valid),
            "every certificate in {store} has expired or is not valid yet; add one that is valid"
        );
    }
    Ok(new)
}

fn own_key(config: &TlsConfig) -> Result<Option<Arc<CertifiedKey>>> {
    let Some(store) = config.keystore.last() else { return Ok(None) };
    let contents = keystore::read(config, Purpose::Key)?;
    let Some(key) = contents.key.filter(|_| !contents.certificates.is_empty()) else {
        bail!("{store} needs a private key and its certificate; put both in it");
    };
    // `CertifiedKey::from_der` would refuse a certificate of version 1.
    let key = provider(config)?.key_provider.load_private_key(key);
    let both = key.and_then(|key| Ok((key, certificate::public_key(&contents.certificates[0])?)));
    let (key, certified) =
        both.map_err(|error| anyhow!("cannot use {store}: {}", describe(&error)))?;
    ensure!(
        key.public_key().is_none_or(|own| own == certified),
        "cannot use {store}: the key is not that of the first certificate"
    );
    Ok(Some(CertifiedKey::new(contents.certificates, key).into()))
}

/// A valid certificate is replaced only by a valid one. The rest of the chain is checked
/// separately, since some authorities append an expired certificate for old clients.
fn renewed_key(
    config: &TlsConfig,
    old: Option<&CertifiedKey>,
    now: UnixTime,
) -> Result<Option<Arc<CertifiedKey>>> {
    let new = own_key(config)?;
    let (Some(old), Some(own), Some(store)) = (old, &new, config.keystore.last()) else {
        return Ok(new);
    };
    for (length, part) in [(1, "use"), (usize::MAX, "use an issuer in")] {
        let check = |key: &CertifiedKey| {
            key.cert.iter().take(length).try_for_each(|it| certificate::check_dates(it, now))
        };
        if let (Ok(()), Err(error)) = (check(old), check(own)) {
            bail!("cannot {part} {store}: {}", describe(&error));
        }
    }
    Ok(new)
}

fn provider(config: &TlsConfig) -> Result<Arc<CryptoProvider>> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let mut provider = rustls::crypto::ring::default_provider();
    if !config.cipher_suites.is_empty() {
        let name = |suite: &rustls::SupportedCipherSuite| {
            format!("{:?}", suite.suite()).replace("TLS13_", "TLS_")
        };
        let all = provider.cipher_suites.iter().map(name).collect::<Vec<_>>().join(", ");
        provider.cipher_suites.retain(|suite| config.cipher_suites.contains(&name(suite)));
        ensure!(!provider.cipher_suites.is_empty(), "ssl.cipher.suites needs one of {all}");
    }
    Ok(provider.into())
}

fn versions(config: &TlsConfig) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let known = [("TLSv1.3", &rustls::version::TLS13), ("TLSv1.2", &rustls::version::TLS12)];
    let wanted = known.into_iter().filter(|(name, _)| config.versions.iter().any(|it| it == name));
    let versions: Vec<_> = wanted.map(|(_, version)| version).collect();
    ensure!(!versions.is_empty(), "ssl.enabled.protocols needs TLSv1.3 or TLSv1.2");
    Ok(versions)
}

/// The cause and the remedy, if `error` is one of TLS and not of the network.
pub fn explain(error: &io::Error) -> Option<String> {
    error.get_ref()?.downcast_ref().map(describe)
}

pub(super) fn explained(error: io::Error) -> anyhow::Error {
    explain(&error).map_or_else(|| error.into(), |words| anyhow!("TLS failed: {words}"))
}

fn describe(error: &Error) -> String {
    use AlertDescription as Alert;
    use CertificateError as Bad;
    let words = match error {
        Error::InvalidCertificate(Bad::UnknownIssuer | Bad::BadSignature) => {
            "its certificate is from an unknown authority; add that to ssl.truststore.location"
        }
        Error::InvalidCertificate(Bad::Expired | Bad::ExpiredContext { .. }) => {
            "its certificate has expired; renew it"
        }
        Error::InvalidCertificate(Bad::NotValidYet | Bad::NotValidYetContext { .. }) => {
            "its certificate is not valid yet; check the clocks"
        }
        Error::NoCertificatesPresented => {
            "it has no certificate, or none from an authority in ssl.truststore.location; give it \
             one in ssl.keystore.location"
        }
        Error::InvalidMessage(_) => "it does not speak TLS; check security.protocol and the port",
        Error::AlertReceived(
            Alert::UnknownCA | Alert::CertificateUnknown | Alert::DecryptError,
        ) => "it does not trust our certificate; check its trust store and the certificate's names",
        Error::AlertReceived(Alert::CertificateExpired) => "our certificate has expired; renew it",
        Error::AlertReceived(Alert::CertificateRequired) => {
            "it asks for a certificate; set ssl.keystore.location"
        }
        other => return other.to_string(),
    };
    words.into()
}

#[cfg(test)]
mod tests;
