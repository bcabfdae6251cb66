//! Java's own format of key stores.
//!
//! The `jks` crate panics on a damaged file, and a running node reads files that are being replaced.

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Buf;
use openssl::sha::sha1;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::{Any, Decode};

use super::{Contents, Passwords, Purpose};
use crate::config::Secret;

pub(super) const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const DIGEST_BYTES: usize = 20;
/// The format puts this between the password and the contents in its checksum.
const CHECKSUM_SALT: &[u8] = b"Mighty Aphrodite";
const KEY_ENTRY: u32 = 1;
const TRUSTED_ENTRY: u32 = 2;
const DAMAGED: &str = "it is a JKS store that is damaged or cut short; copy the whole file";

struct Reader<'a> {
    rest: &'a [u8],
    version: u32,
}

impl<'a> Reader<'a> {
    fn number(&mut self) -> Result<u32> {
        self.rest.try_get_u32().context(DAMAGED)
    }

    fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).context(DAMAGED)
    }

    fn skip_text(&mut self) -> Result<()> {
        let length = self.rest.try_get_u16().context(DAMAGED)?;
        self.bytes(length.into()).map(drop)
    }

    fn field(&mut self) -> Result<&'a [u8]> {
        let length = self.number()?;
        self.bytes(length as usize)
    }

    fn certificate(&mut self) -> Result<CertificateDer<'static>> {
        if self.version > 1 {
            self.skip_text()?;
        }
        Ok(self.field()?.to_vec().into())
    }
}

/// As in Java, the checksum is checked only if there is a password.
pub(super) fn read(bytes: &[u8], purpose: Purpose, passwords: Passwords) -> Result<Contents> {
    let (body, checksum) = bytes.split_last_chunk::<DIGEST_BYTES>().context(DAMAGED)?;
    let mut reader = Reader { rest: body.get(MAGIC.len()..).context(DAMAGED)?, version: 0 };
    reader.version = reader.number()?;
    let (mut contents, mut key) = (Contents::default(), None);
    for _ in 0..reader.number()? {
        let kind = reader.number()?;
        reader.skip_text()?;
        let _created = reader.bytes(size_of::<u64>())?;
        let (encrypted, count) = match kind {
            KEY_ENTRY => (Some(reader.field()?), reader.number()?),
            TRUSTED_ENTRY => (None, 1),
            _ => bail!(DAMAGED),
        };
        let chain = (0..count).map(|_| reader.certificate()).collect::<Result<Vec<_>>>()?;
        if purpose == Purpose::Trust {
            // Of a key's chain, Java trusts only the key's own certificate.
            contents.certificates.extend(chain.into_iter().next());
        } else if key.is_none() && encrypted.is_some() {
            (key, contents.certificates) = (encrypted, chain);
        }
    }
    ensure!(reader.rest.is_empty(), DAMAGED);
    if let Some(password) = passwords.store {
        let is_right = sha1(&[&utf16(password), CHECKSUM_SALT, body].concat()) == *checksum;
        ensure!(is_right, "{} does not open it; correct that", purpose.password_key());
    }
    if let Some(encrypted) = key {
        let password = passwords.key.or(passwords.store).context("set ssl.keystore.password")?;
        contents.key = Some(decrypt(encrypted, &utf16(password))?);
    }
    Ok(contents)
}

fn utf16(password: &Secret) -> Vec<u8> {
    String::from_utf8_lossy(password.reveal()).encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// The field holds a salt, the key under a stream of digests, and a digest of the key.
fn decrypt(der: &[u8], password: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let fields = Vec::<Any>::from_der(der).map_err(|_| anyhow!(DAMAGED))?;
    let sealed = fields.get(1).and_then(|field| field.value().split_first_chunk::<DIGEST_BYTES>());
    let (salt, rest) = sealed.context(DAMAGED)?;
    let (encrypted, checksum) = rest.split_last_chunk::<DIGEST_BYTES>().context(DAMAGED)?;
    let digest = |bytes: &[u8]| sha1(&[password, bytes].concat());
    let stream = std::iter::successors(Some(digest(salt)), |last| Some(digest(last))).flatten();
    let key: Vec<_> = encrypted.iter().zip(stream).map(|(byte, mask)| byte ^ mask).collect();
    ensure!(
        digest(&key) == *checksum,
        "its key has another password; set ssl.key.password to that"
    );
    Ok(PrivateKeyDer::Pkcs8(key.into()))
}
