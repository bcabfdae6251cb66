//! Verifies a peer's certificate against the trust store.

use std::sync::{Arc, OnceLock};

use openssl::x509::{X509, X509PurposeId};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use webpki::RawPublicKeyEntity;

use super::{certificate, openssl_verifier};

/// Java takes a handshake message of 32 KiB at most.
const HINT_BYTES_MAX: usize = 30 << 10;

/// As in Java, a certificate passes if an authority in the store signed it, or if it is in the
/// store itself. The name in a server's certificate is checked after the handshake.
#[derive(Debug)]
pub(super) struct CertificateVerifier {
    certificates: Vec<CertificateDer<'static>>,
    /// The certificates that may sign others. webpki would let any trust anchor sign.
    authorities: Arc<RootCertStore>,
    /// The same for OpenSSL, which is slow to parse them and seldom needed.
    parsed_authorities: OnceLock<Vec<X509>>,
    /// This node's own certificate, which is trusted so that the node can connect to itself.
    own: Option<CertificateDer<'static>>,
    /// The issuers that a client is told to choose its certificate by.
    hints: Vec<DistinguishedName>,
    clients: Option<Arc<dyn ClientCertVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
    requires_certificate: bool,
}

impl CertificateVerifier {
    pub fn new(
        certificates: Vec<CertificateDer<'static>>,
        own: Option<CertificateDer<'static>>,
        provider: &Arc<CryptoProvider>,
        requires_certificate: bool,
    ) -> Arc<Self> {
        let (signers, pinned): (Vec<_>, Vec<_>) =
            certificates.iter().partition(|it| certificate::is_authority(it));
        let mut authorities = RootCertStore::empty();
        authorities.add_parsable_certificates(signers.into_iter().cloned());
        let mut hints = authorities.subjects();
        hints.extend(pinned.into_iter().filter_map(certificate::issuer));
        hints.sort_by(|a, b| a.as_ref().cmp(b.as_ref()));
        hints.dedup_by(|a, b| a.as_ref() == b.as_ref());
        // With no hints a client may offer any certificate. A shortened list would exclude the
        // issuers left out.
        if hints.iter().map(|hint| 2 + hint.as_ref().len()).sum::<usize>() > HINT_BYTES_MAX {
            hints.clear();
        }
        let authorities = Arc::new(authorities);
        let clients =
            WebPkiClientVerifier::builder_with_provider(authorities.clone(), provider.clone());
        Arc::new(Self {
            certificates,
            authorities,
            parsed_authorities: OnceLock::new(),
            own,
            hints,
            clients: clients.build().ok(),
            algorithms: provider.signature_verification_algorithms,
            requires_certificate,
        })
    }

    fn verify(
        &self,
        (shown, chain): (&CertificateDer, &[CertificateDer]),
        (purpose, now): (X509PurposeId, UnixTime),
        by_chain: impl FnOnce(&[CertificateDer]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.own.as_ref() == Some(shown) {
            Ok(())
        } else if self.certificates.contains(shown) {
            certificate::check_dates(shown, now)
        } else {
            // webpki does not look at an intermediate's key usage.
            let signers = chain.iter().filter(|it| certificate::is_authority(it));
            let signers: Vec<_> = signers.cloned().collect();
            // OpenSSL is much slower, so it gets only what webpki has refused.
            by_chain(&signers).or_else(|error| {
                if error == CertificateError::UnknownIssuer.into() {
                    return Err(error);
                }
                let authorities = self.parsed_authorities.get_or_init(|| {
                    let all = self.certificates.iter().filter(|it| certificate::is_authority(it));
                    all.filter_map(|it| X509::from_der(it).ok()).collect()
                });
                openssl_verifier::verify((shown, &signers), authorities, purpose, now)
            })
        }
    }

    /// rustls's own check takes only a certificate that webpki can read. In TLS 1.2 a scheme does
    /// not name the curve, so it may stand for several algorithms.
    fn verify_tls12(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = certificate::public_key(certificate)?;
        let key = RawPublicKeyEntity::try_from(&key).or(Err(CertificateError::BadEncoding))?;
        let of_scheme =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|&it| key.verify_signature(it, message, signed.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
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
            self.verify_tls12(message, certificate, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &certificate::public_key(certificate)?,
                signature,
                &self.algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify((own, chain), (X509PurposeId::SSL_SERVER, now), |chain| {
            let (own, all) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&own, &self.authorities, chain, now, all)
        })?;
        Ok(ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for CertificateVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify((own, chain), (X509PurposeId::SSL_CLIENT, now), |chain| {
            let clients = self.clients.as_ref().ok_or(CertificateError::UnknownIssuer)?;
            clients.verify_client_cert(own, chain, now).map(drop)
        })?;
        Ok(ClientCertVerified::assertion())
    }

    signatures!();
}
