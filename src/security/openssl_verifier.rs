//! Verifies the chains that Java takes and webpki does not, such as one with a certificate of
//! X.509 version 1, or with `CA:TRUE` on the peer's own.

use std::io;
use std::sync::Arc;

use openssl::error::ErrorStack;
use openssl::stack::Stack;
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::verify::{X509VerifyFlags, X509VerifyParam};
use openssl::x509::{X509, X509PurposeId, X509StoreContext, X509VerifyResult};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, Error, OtherError};

/// Refuses MD5, SHA-1 and RSA keys below 1,024 bits.
const SECURITY_LEVEL: i32 = 1;
/// Bounds the work that a peer can ask for.
const CHAIN_MAX: usize = 8;

/// `authorities` may issue whether or not they are roots.
pub(super) fn verify(
    (shown, chain): (&CertificateDer, &[CertificateDer]),
    authorities: &[X509],
    purpose: X509PurposeId,
    now: UnixTime,
) -> Result<(), Error> {
    let verdict = || -> Result<Option<X509VerifyResult>, ErrorStack> {
        let mut rules = X509VerifyParam::new()?;
        rules.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
        rules.set_purpose(purpose)?;
        rules.set_auth_level(SECURITY_LEVEL);
        rules.set_time(now.as_secs() as _);
        let (mut store, mut untrusted) = (X509StoreBuilder::new()?, Stack::new()?);
        store.set_param(&rules)?;
        for authority in authorities {
            store.add_cert(authority.clone())?;
        }
        for issuer in chain.iter().take(CHAIN_MAX) {
            untrusted.push(X509::from_der(issuer)?)?;
        }
        let (store, shown) = (store.build(), X509::from_der(shown)?);
        X509StoreContext::new()?.init(&store, &shown, &untrusted, |context| {
            Ok((!context.verify_cert()?).then(|| context.error()))
        })
    };
    match verdict() {
        Ok(None) => Ok(()),
        Ok(Some(fault)) => Err(in_rustls_terms(fault).into()),
        Err(_) => Err(CertificateError::BadEncoding.into()),
    }
}

/// The numbers are OpenSSL's `X509_V_ERR_*`, which the crate does not name.
fn in_rustls_terms(fault: X509VerifyResult) -> CertificateError {
    match fault.as_raw() {
        2 | 18..=21 => CertificateError::UnknownIssuer,
        7 => CertificateError::BadSignature,
        9 => CertificateError::NotValidYet,
        10 => CertificateError::Expired,
        26 => CertificateError::InvalidPurpose,
        _ => CertificateError::Other(OtherError(Arc::new(io::Error::other(fault.error_string())))),
    }
}
