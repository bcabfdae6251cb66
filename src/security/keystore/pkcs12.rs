//! PKCS#12 stores, which `keytool` writes by default.

use anyhow::{Result, anyhow};
use openssl::pkcs12::Pkcs12;
use openssl::x509::{X509, X509VerifyResult};
use rustls::pki_types::PrivateKeyDer;

use super::{Contents, Passwords, Purpose, for_openssl};

pub(super) fn read(bytes: &[u8], purpose: Purpose, passwords: Passwords) -> Result<Contents> {
    let store = Pkcs12::from_der(bytes).map_err(|_| {
        anyhow!("it is not PEM, JKS or a whole PKCS#12 store; copy the whole file, or convert it")
    })?;
    let parsed = store.parse2(&passwords.store.map(for_openssl).transpose()?.unwrap_or_default());
    let parsed = parsed.map_err(|errors| {
        let reason = errors.errors().first().and_then(|error| error.reason()).unwrap_or_default();
        anyhow!("{} does not open it ({reason}); set that to its password", purpose.password_key())
    })?;
    let mut others: Vec<X509> = parsed.ca.into_iter().flatten().collect();
    let mut wanted = Vec::from_iter(parsed.cert);
    match purpose {
        Purpose::Key => {
            while let Some(last) = wanted.last().filter(|it| it.issued(it) != X509VerifyResult::OK)
                && let Some(at) =
                    others.iter().position(|it| it.issued(last) == X509VerifyResult::OK)
            {
                wanted.push(others.swap_remove(at));
            }
        }
        // Java does not trust the issuers in a key's chain. Those have no alias, or their subject.
        Purpose::Trust => {
            let is_entry = |it: &X509| it.alias().is_some_and(|alias| !alias.contains(&b'='));
            wanted.extend(others.into_iter().filter(|it| parsed.pkey.is_none() || is_entry(it)));
        }
    }
    let certificates = wanted.iter().map(|it| Ok(it.to_der()?.into())).collect::<Result<_>>()?;
    let key = parsed.pkey.map(|key| key.private_key_to_pkcs8()).transpose()?;
    Ok(Contents { certificates, key: key.map(|key| PrivateKeyDer::Pkcs8(key.into())) })
}
