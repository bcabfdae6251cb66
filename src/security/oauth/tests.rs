use std::fs;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair};
use serde_json::json;

use super::*;
use crate::config::JwksSource;

const NOW: i64 = 1_000_000;

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn new_key() -> EcdsaKeyPair {
    let der = EcdsaKeyPair::generate_pkcs8(&P256, &SystemRandom::new()).unwrap();
    EcdsaKeyPair::from_pkcs8(&P256, der.as_ref(), &SystemRandom::new()).unwrap()
}

/// A valid token, but for `changes` to its header and claims. A null removes one.
fn token(key: &EcdsaKeyPair, changes: &Value) -> String {
    let header = json!({"alg": "ES256", "kid": "one"});
    let claims = json!({"iss": "us", "aud": "kafka", "sub": "app", "iat": NOW, "exp": NOW + 60});
    let [header, claims] = [header, claims].map(|mut part| {
        let fields = part.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        encode(part.to_string())
    });
    let signed = format!("{header}.{claims}");
    format!("{signed}.{}", encode(key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
}

#[test]
fn a_token_passes_only_with_its_issuers_signature_and_the_expected_claims() {
    let (key, file) = (new_key(), tempfile::NamedTempFile::new().unwrap());
    let (x, y) = key.public_key().as_ref()[1..].split_at(32);
    let own = json!({"kty": "EC", "crv": "P-256", "kid": "one", "x": encode(x), "y": encode(y)});
    let others = [json!({"kty": "oct", "kid": "shared", "k": "AA"}), json!(7)];
    fs::write(&file, json!({"keys": [others[0], others[1], own]}).to_string()).unwrap();
    let config = OAuthConfig {
        jwks: JwksSource::File(file.path().into()),
        refresh_interval: Duration::from_secs(3600),
        audiences: vec!["other".into(), "kafka".into()],
        issuer: Some("us".into()),
        subject_claim: "sub".into(),
        clock_skew: Duration::from_secs(30),
    };
    let validator = TokenValidator::start(&config).unwrap();
    let log_in = |acts_as: &str, token: &str| {
        let message = format!("n,{acts_as},\x01host=a\x01auth=Bearer {token}\x01x=y\x01\x01");
        let outcome = validator.validate(&Bearer::parse(message.as_bytes()).unwrap(), NOW * 1000);
        outcome.map(|(user, lifetime)| (user, lifetime.as_secs()))
    };
    for (changes, seconds) in [
        (json!({}), 60),
        (json!({"kid": null, "aud": ["x", "kafka"], "nbf": NOW + 30}), 60),
        (json!({"exp": NOW - 20}), 10),
        (json!({"exp": 1e300}), LIFETIME_MAX.as_secs()),
    ] {
        assert_eq!(log_in("a=app", &token(&key, &changes)), Ok(("app".into(), seconds)));
    }
    for (changes, cause) in [
        (json!({"exp": NOW - 30}), "expired"),
        (json!({"exp": "never"}), "exp or iat"),
        (json!({"iat": null}), "exp or iat"),
        (json!({"nbf": NOW + 31}), "not valid yet"),
        (json!({"iss": "them"}), "issuer is not"),
        (json!({"iss": null}), "issuer is not"),
        (json!({"aud": ["x"]}), "audience"),
        (json!({"aud": null}), "audience"),
        (json!({"sub": " "}), "sub.claim.name"),
        (json!({"alg": "none"}), "algorithm"),
        (json!({"alg": "RS256"}), "algorithm"),
        (json!({"alg": "HS256", "kid": "shared"}), "not among"),
        (json!({"crit": ["b64"]}), "extension"),
    ] {
        assert!(log_in("", &token(&key, &changes)).unwrap_err().contains(cause), "{changes}");
    }
    let valid = token(&key, &json!({}));
    assert!(log_in("a=admin", &valid).unwrap_err().contains("only as itself"));
    assert!(log_in("", &token(&new_key(), &json!({}))).unwrap_err().contains("signature"));
    assert!((0..valid.len()).all(|length| log_in("", &valid[..length]).is_err()));
    for malformed in
        ["", "\x01", "n,,\x01\x01", "y,,\x01auth=Bearer a\x01\x01", "n,,\x01auth=Basic a\x01\x01"]
    {
        assert!(Bearer::parse(malformed.as_bytes()).is_none(), "{malformed:?}");
    }
    fs::write(&file, "{}").unwrap();
    assert!(TokenValidator::start(&config).is_err());
}
