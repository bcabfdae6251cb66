//! rustls, set up from Kafka's settings, and again whenever their files change.

use std::io;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, CommonState, Error,
    ServerConfig, SupportedProtocolVersion,
};

use super::naming::Naming;
use super::trust::Trust;
use super::{Session, certificate, keystore};
use crate::config::{ClientAuth, Pem, TlsConfig};

/// Each file's inode, length and time of change.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

pub struct Tls {
    pub(super) config: TlsConfig,
    naming: Naming,
    latest: Mutex<(Stamps, Arc<Loaded>)>,
}

pub(super) struct Loaded {
    /// Both are `None` without a certificate of one's own.
    pub server: Option<Arc<ServerConfig>>,
    pub certificate: Option<CertificateDer<'static>>,
    pub client: Arc<ClientConfig>,
}

impl Tls {
    pub fn load(config: &TlsConfig) -> Result<Self> {
        Ok(Self {
            naming: Naming::parse(&config.principal_rules)?,
            latest: Mutex::new((stamps(config), load(config)?.into())),
            config: config.clone(),
        })
    }

    /// Looks at the files before each handshake, so a replaced one counts at once.
    pub(super) fn current(&self) -> Arc<Loaded> {
        let mut latest = self.latest.lock().expect("its holders do not panic");
        let stamps = stamps(&self.config);
        if latest.0 != stamps {
            latest.0 = stamps;
            match load(&self.config) {
                Ok(loaded) => {
                    latest.1 = loaded.into();
                    tracing::info!("read the changed TLS files");
                }
                Err(error) => tracing::warn!("the earlier TLS files stay in use: {error:#}"),
            }
        }
        latest.1.clone()
    }

    pub(super) fn user(&self, certificate: &CertificateDer) -> Result<String> {
        let subject = certificate::subject(certificate)?;
        let user = self.naming.user(&subject);
        user.with_context(|| format!("no ssl.principal.mapping.rules match {subject:?}"))
    }

    /// A blocking handshake with the server that is called as `host`.
    pub fn connect(&self, socket: &mut TcpStream, host: &str) -> io::Result<Session> {
        let name = server_name(host)?;
        let mut tls = ClientConnection::new(self.current().client.clone(), name.clone())
            .map_err(io::Error::other)?;
        while tls.is_handshaking() {
            tls.complete_io(socket)?;
        }
        if self.config.checks_names {
            check_server_name(&tls, &name)?;
        }
        Ok(Session::new(tls.into()))
    }
}

pub(super) fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    let without_zone = host.split('%').next().unwrap_or(host);
    ServerName::try_from(without_zone.to_owned()).map_err(io::Error::other)
}

pub(super) fn check_server_name(tls: &CommonState, name: &ServerName) -> io::Result<()> {
    let shown =
        tls.peer_certificates().and_then(<[_]>::first).ok_or(Error::NoCertificatesPresented);
    shown.and_then(|shown| certificate::check_name(shown, name)).map_err(io::Error::other)
}

fn stamps(config: &TlsConfig) -> Stamps {
    let stamp = |source: &Pem| {
        let Pem::File(_, path) = source else { return None };
        let file = path.metadata().ok()?;
        Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    };
    config.keystore.iter().chain(&config.truststore).map(stamp).collect()
}

fn load(config: &TlsConfig) -> Result<Loaded> {
    let (provider, versions) = (provider(config)?, versions(config)?);
    let trust =
        Trust::new(trusted(config)?, &provider, config.client_auth == ClientAuth::Required)?;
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
    let Some(own) = own_key(config, &provider)? else {
        return Ok(Loaded {
            server: None,
            certificate: None,
            client: finish(client.with_no_client_auth()),
        });
    };
    let certificate = own.cert.first().cloned();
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
    let certificates =
        keystore::read(std::slice::from_ref(store), config.key_password.as_ref())?.certificates;
    ensure!(!certificates.is_empty(), "{store} has no certificate; put the authority's there");
    Ok(certificates)
}

fn own_key(config: &TlsConfig, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
    let Some(store) = config.keystore.last() else { return Ok(None) };
    let contents = keystore::read(&config.keystore, config.key_password.as_ref())?;
    let Some((key, first)) = contents.key.zip(contents.certificates.first()) else {
        bail!("{store} needs a private key and its certificate; join the two with `cat`");
    };
    if let Err(error) = certificate::check_dates(first, UnixTime::now()) {
        tracing::warn!("{store} will be refused: {}", describe(&error));
    }
    let own = CertifiedKey::from_der(contents.certificates, key, provider);
    own.map(Some).map_err(|error| anyhow!("cannot use {store}: {}", describe(&error)))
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
        Error::InvalidCertificate(Bad::Other(cause))
            if cause.to_string().contains("CertVersion") =>
        {
            "its certificate is of X.509 version 1; issue it with any extension, such as \
             subjectAltName"
        }
        Error::InvalidCertificate(Bad::Other(cause)) if cause.to_string().contains("CaUsedAs") => {
            "its certificate is an authority's own; add that to ssl.truststore.location"
        }
        Error::NoCertificatesPresented => "it has no certificate; give it ssl.keystore.location",
        Error::InconsistentKeys(_) => "the key is not that of the first certificate",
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
