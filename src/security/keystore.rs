//! Reads keys and certificates from PEM.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::{Pem, Secret};

const FILE_BYTES_MAX: u64 = 16 << 20;
const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
/// PKCS#12 begins with an ASN.1 sequence.
const SEQUENCE: u8 = 0x30;
const BEGIN: &str = "-----BEGIN ";
const CUT_SHORT: &str = "a block has no -----END line; copy the whole file";
const REENCRYPT: &str =
    "encrypt it anew with `openssl pkcs8 -topk8 -v2 aes-256-cbc -in OLD -out NEW`";

#[derive(Default)]
pub(super) struct Contents {
    pub certificates: Vec<CertificateDer<'static>>,
    pub key: Option<PrivateKeyDer<'static>>,
}

/// `password` is needed only for an encrypted key.
pub(super) fn read(sources: &[Pem], password: Option<&Secret>) -> Result<Contents> {
    let mut contents = Contents::default();
    for source in sources {
        let added = text(source).and_then(|text| contents.add(&text, password));
        added.with_context(|| format!("cannot use {source}"))?;
    }
    Ok(contents)
}

fn text(source: &Pem) -> Result<String> {
    let mut bytes = Vec::new();
    match source {
        Pem::Inline(_, text) => bytes.extend(text.reveal()),
        Pem::File(_, path) => {
            std::fs::File::open(path)?.take(FILE_BYTES_MAX).read_to_end(&mut bytes)?;
        }
    }
    let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
    if !text.contains(BEGIN) {
        let is_jks = bytes.starts_with(&JKS_MAGIC);
        ensure!(is_jks || bytes.first() == Some(&SEQUENCE), "it has no -----BEGIN line of PEM");
        bail!("it is a binary store, and only PEM is read; {}", source.conversion(is_jks));
    }
    Ok(text)
}

impl Contents {
    /// Parses PEM itself, because a settings file joins the lines of a block, and PEM libraries
    /// refuse that.
    fn add(&mut self, text: &str, password: Option<&Secret>) -> Result<()> {
        let last_line = text.rsplit('\n').next().unwrap_or_default();
        ensure!(last_line.is_empty() || !BEGIN.starts_with(last_line), CUT_SHORT);
        for block in text.split(BEGIN).skip(1) {
            let (label, rest) = block.split_once("-----").context(CUT_SHORT)?;
            let ended = rest.split_once("-----END ").filter(|(_, end)| end.contains("-----"));
            let (body, _) = ended.context(CUT_SHORT)?;
            ensure!(!body.contains("Proc-Type:"), "its key's encryption is outdated; {REENCRYPT}");
            let der = BASE64_STANDARD.decode(body.replace(char::is_whitespace, ""));
            let der = der.map_err(|_| anyhow!("a block is not Base64"))?;
            match label {
                "CERTIFICATE" => self.certificates.push(der.into()),
                "PRIVATE KEY" => self.key = Some(PrivateKeyDer::Pkcs8(der.into())),
                "RSA PRIVATE KEY" => self.key = Some(PrivateKeyDer::Pkcs1(der.into())),
                "EC PRIVATE KEY" => self.key = Some(PrivateKeyDer::Sec1(der.into())),
                "ENCRYPTED PRIVATE KEY" => self.key = Some(decrypt(&der, password)?),
                _ => {}
            }
        }
        Ok(())
    }
}

fn decrypt(der: &[u8], password: Option<&Secret>) -> Result<PrivateKeyDer<'static>> {
    let password = password.context("its key is encrypted; set ssl.key.password")?;
    let encrypted = EncryptedPrivateKeyInfoRef::try_from(der)
        .map_err(|_| anyhow!("its key's encryption is outdated; {REENCRYPT}"))?;
    let key = encrypted.decrypt(password.reveal()).map_err(|_| {
        anyhow!("ssl.key.password does not open its key; correct it, or {REENCRYPT}")
    })?;
    Ok(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()))
}
