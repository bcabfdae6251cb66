//! Whose certificates are believed.

use std::sync::Arc;

use anyhow::ensure;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::certificate;

/// As in Java, a certificate passes if an authority in the store signed it, or if it is in the
/// store itself. The name in a server's certificate is checked after the handshake.
#[derive(Debug)]
pub(super) struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    authorities: Arc<RootCertStore>,
    clients: Option<Arc<dyn ClientCertVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
    requires_certificate: bool,
}

impl Trust {
    pub fn new(
        certificates: Vec<CertificateDer<'static>>,
        provider: &Arc<CryptoProvider>,
        requires_certificate: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let mut authorities = RootCertStore::empty();
        let (usable, _) = authorities.add_parsable_certificates(certificates.iter().cloned());
        ensure!(usable > 0 || certificates.is_empty(), "no certificate to trust can be read");
        let authorities = Arc::new(authorities);
        let clients =
            WebPkiClientVerifier::builder_with_provider(authorities.clone(), provider.clone());
        Ok(Arc::new(Self {
            certificates,
            authorities,
            clients: clients.build().ok(),
            algorithms: provider.signature_verification_algorithms,
            requires_certificate,
        }))
    }

    fn verify(
        &self,
        own: &CertificateDer,
        now: UnixTime,
        by_chain: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.certificates.contains(own) {
            certificate::check_dates(own, now)
        } else {
            by_chain()
        }
    }
}

/// The methods that both kinds of verifier have.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::verify_tls12_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            )
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(own, now, || {
            let (own, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&own, &self.authorities, chain, now, all)
        })?;
        Ok(ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Trust {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate
    }

    /// With hints, a client whose certificate is from another authority sends none, and the log
    /// could not say what is wrong with it.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(own, now, || {
            let clients = self.clients.as_ref().ok_or(rustls::CertificateError::UnknownIssuer)?;
            clients.verify_client_cert(own, chain, now).map(drop)
        })?;
        Ok(ClientCertVerified::assertion())
    }

    signatures!();
}
