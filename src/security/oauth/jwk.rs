//! One public key of an issuer (RFC 7517), which checks signatures with ring.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};
use serde_json::Value;

/// Marks a point of a curve that is given by both coordinates.
const UNCOMPRESSED: u8 = 4;

pub(super) fn from_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

pub(super) struct Jwk {
    pub id: Option<String>,
    /// The only algorithm that it may be used with, if it names one or its curve implies one.
    algorithm: Option<String>,
    material: Material,
}

enum Material {
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    Curve(UnparsedPublicKey<Vec<u8>>),
}

impl Jwk {
    /// `None` for a key that is not for signatures, or of a kind that is not supported.
    pub fn parse(key: &Value) -> Option<Self> {
        let text = |name: &str| key[name].as_str();
        let bytes = |name| from_base64(text(name)?);
        // Some issuers put a zero in front, as Java's BigInteger does.
        let integer = |name| Some(bytes(name)?.into_iter().skip_while(|&byte| byte == 0).collect());
        let point = |length: usize| {
            let padded = |name| {
                let digits: Vec<u8> = integer(name)?;
                Some([vec![0; length.checked_sub(digits.len())?], digits].concat())
            };
            Some([vec![UNCOMPRESSED], padded("x")?, padded("y")?].concat())
        };
        let curve = |name, algorithm: &'static dyn VerificationAlgorithm, key| {
            (Some(name), Material::Curve(UnparsedPublicKey::new(algorithm, key)))
        };
        let (algorithm, material) = match (text("kty")?, text("crv")) {
            _ if text("use").is_some_and(|purpose| purpose != "sig") => return None,
            ("RSA", _) => (
                text("alg"),
                Material::Rsa(RsaPublicKeyComponents { n: integer("n")?, e: integer("e")? }),
            ),
            ("EC", Some("P-256")) => {
                curve("ES256", &signature::ECDSA_P256_SHA256_FIXED, point(32)?)
            }
            ("EC", Some("P-384")) => {
                curve("ES384", &signature::ECDSA_P384_SHA384_FIXED, point(48)?)
            }
            ("OKP", Some("Ed25519")) => curve("EdDSA", &signature::ED25519, bytes("x")?),
            _ => return None,
        };
        Some(Self {
            id: text("kid").map(String::from),
            algorithm: algorithm.map(String::from),
            material,
        })
    }

    /// The key decides which algorithms a token may name, so `none` and HMAC never pass.
    pub fn allows(&self, algorithm: &str) -> bool {
        let fits = matches!(self.material, Material::Curve(_)) || rsa_padding(algorithm).is_some();
        fits && self.algorithm.as_ref().is_none_or(|own| own == algorithm)
    }

    /// For an algorithm that it [allows](Self::allows).
    pub fn has_signed(&self, algorithm: &str, message: &[u8], signature: &[u8]) -> bool {
        match &self.material {
            Material::Curve(key) => key.verify(message, signature).is_ok(),
            Material::Rsa(key) => {
                rsa_padding(algorithm).is_some_and(|it| key.verify(it, message, signature).is_ok())
            }
        }
    }
}

fn rsa_padding(algorithm: &str) -> Option<&'static signature::RsaParameters> {
    Some(match algorithm {
        "RS256" => &signature::RSA_PKCS1_2048_8192_SHA256,
        "RS384" => &signature::RSA_PKCS1_2048_8192_SHA384,
        "RS512" => &signature::RSA_PKCS1_2048_8192_SHA512,
        "PS256" => &signature::RSA_PSS_2048_8192_SHA256,
        "PS384" => &signature::RSA_PSS_2048_8192_SHA384,
        "PS512" => &signature::RSA_PSS_2048_8192_SHA512,
        _ => return None,
    })
}
