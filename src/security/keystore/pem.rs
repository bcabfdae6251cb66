//! Keys and certificates in PEM.

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use openssl::pkey::PKey;
use rustls::pki_types::PrivateKeyDer;

use super::{Contents, for_openssl};
use crate::config::Secret;

pub(super) const BEGIN: &str = "-----BEGIN ";
const CUT_SHORT: &str = "a block has no -----END line; copy the whole file";
const REENCRYPT: &str =
    "encrypt it anew with `openssl pkcs8 -topk8 -v2 aes-256-cbc -in OLD -out NEW`";

/// Parses PEM itself, because a settings file joins the lines of a block, and PEM libraries refuse
/// that.
pub(super) fn read(text: &str, password: Option<&Secret>) -> Result<Contents> {
    let (mut contents, last_line) =
        (Contents::default(), text.rsplit('\n').next().unwrap_or_default());
    ensure!(last_line.is_empty() || !BEGIN.starts_with(last_line), CUT_SHORT);
    for block in text.split(BEGIN).skip(1) {
        let (label, rest) = block.split_once("-----").context(CUT_SHORT)?;
        let ended = rest.split_once("-----END ").filter(|(_, end)| end.contains("-----"));
        let (body, _) = ended.context(CUT_SHORT)?;
        ensure!(!body.contains("Proc-Type:"), "its key's encryption is outdated; {REENCRYPT}");
        let der = BASE64_STANDARD.decode(body.replace(char::is_whitespace, ""));
        let der = der.map_err(|_| anyhow!("a block is not Base64"))?;
        match label {
            "CERTIFICATE" => contents.certificates.push(der.into()),
            "PRIVATE KEY" => contents.key = Some(PrivateKeyDer::Pkcs8(der.into())),
            "RSA PRIVATE KEY" => contents.key = Some(PrivateKeyDer::Pkcs1(der.into())),
            "EC PRIVATE KEY" => contents.key = Some(PrivateKeyDer::Sec1(der.into())),
            "ENCRYPTED PRIVATE KEY" => contents.key = Some(decrypt(&der, password)?),
            _ => {}
        }
    }
    Ok(contents)
}

fn decrypt(der: &[u8], password: Option<&Secret>) -> Result<PrivateKeyDer<'static>> {
    let password = for_openssl(password.context("its key is encrypted; set ssl.key.password")?)?;
    let key = PKey::private_key_from_pkcs8_passphrase(der, password.as_bytes()).map_err(|_| {
        anyhow!("ssl.key.password does not open its key; correct it, or {REENCRYPT}")
    })?;
    Ok(PrivateKeyDer::Pkcs8(key.private_key_to_pkcs8()?.into()))
}
