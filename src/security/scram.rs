//! SCRAM (RFC 5802), both sides. Only [`salted_password`] is slow, and a server never needs it.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use crate::config::{ScramHash, Secret};
use crate::metadata::Credential;

/// Kafka's bounds.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

/// Why a login failed. It never quotes the peer's message, which may hold a secret.
pub type Fault = &'static str;

const MALFORMED: Fault = "a SCRAM message is malformed";

fn algorithms(hash: ScramHash) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match hash {
        ScramHash::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        ScramHash::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    }
}

pub fn key_bytes(hash: ScramHash) -> usize {
    algorithms(hash).0.digest_algorithm().output_len()
}

pub(super) fn sign(hash: ScramHash, key: &[u8], text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithms(hash).0, key), text.as_bytes()).as_ref().into()
}

pub(super) fn digest(hash: ScramHash, bytes: &[u8]) -> Vec<u8> {
    digest::digest(algorithms(hash).0.digest_algorithm(), bytes).as_ref().into()
}

fn xor(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(a, b)| a ^ b).collect()
}

pub fn random_bytes() -> [u8; 24] {
    let mut bytes = [0; 24];
    SystemRandom::new().fill(&mut bytes).expect("Linux has getrandom");
    bytes
}

pub fn salted_password(hash: ScramHash, password: &Secret, salt: &[u8], rounds: u32) -> Vec<u8> {
    let (mut salted, rounds) = (vec![0; key_bytes(hash)], NonZeroU32::new(rounds));
    let rounds = rounds.unwrap_or(NonZeroU32::MIN);
    pbkdf2::derive(algorithms(hash).1, rounds, salt, password.reveal(), &mut salted);
    salted
}

pub fn credential(hash: ScramHash, salted: &[u8], salt: &[u8], iterations: u32) -> Credential {
    Credential {
        salt: salt.into(),
        iterations,
        stored_key: digest(hash, &sign(hash, salted, "Client Key")),
        server_key: sign(hash, salted, "Server Key"),
        ..Credential::default()
    }
}

fn text(message: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(message).or(Err(MALFORMED))
}

fn attribute<'a>(parts: &mut impl Iterator<Item = &'a str>, key: &str) -> Result<&'a str, Fault> {
    parts
        .next()
        .and_then(|part| part.strip_prefix(key))
        .filter(|it| !it.is_empty())
        .ok_or(MALFORMED)
}

fn decode(base64: &str) -> Result<Vec<u8>, Fault> {
    BASE64.decode(base64).or(Err(MALFORMED))
}

/// A client's first message.
pub struct ClientFirst<'a> {
    pub user: String,
    header: &'a str,
    bare: &'a str,
    nonce: &'a str,
}

impl<'a> ClientFirst<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self, Fault> {
        let message = text(message)?;
        let [binding, acts_as, bare] = message.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return Err(MALFORMED);
        };
        if !["n", "y"].contains(&binding) {
            return Err("SCRAM with channel binding is not supported");
        }
        let mut parts = bare.split(',');
        let (user, nonce) = (attribute(&mut parts, "n=")?, attribute(&mut parts, "r=")?);
        if !acts_as.is_empty() && acts_as.strip_prefix("a=") != Some(user) {
            return Err("a user may act only as itself");
        }
        let (user, header) =
            (user.replace("=2C", ",").replace("=3D", "="), &message[..message.len() - bare.len()]);
        Ok(Self { user, header, bare, nonce })
    }

    /// Returns the state that checks the client's proof, and the server's first message.
    pub fn challenge(&self, hash: ScramHash, credential: Credential) -> (Challenge, String) {
        self.challenge_with(hash, credential, &BASE64.encode(random_bytes()))
    }

    fn challenge_with(
        &self,
        hash: ScramHash,
        credential: Credential,
        own: &str,
    ) -> (Challenge, String) {
        let (nonce, salt) = (format!("{}{own}", self.nonce), BASE64.encode(&credential.salt));
        let message = format!("r={nonce},s={salt},i={}", credential.iterations);
        let (binding, history) = (BASE64.encode(self.header), format!("{},{message}", self.bare));
        (Challenge { hash, credential, nonce, binding, history }, message)
    }
}

pub struct Challenge {
    pub hash: ScramHash,
    pub credential: Credential,
    nonce: String,
    binding: String,
    history: String,
}

impl Challenge {
    /// The server's final message, or `None` if the client's proof does not match the password.
    pub fn verify(&self, message: &[u8]) -> Result<Option<String>, Fault> {
        let (signed, proof) = text(message)?.rsplit_once(",p=").ok_or(MALFORMED)?;
        let mut parts = signed.split(',');
        let (binding, nonce) = (attribute(&mut parts, "c=")?, attribute(&mut parts, "r=")?);
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        if binding != self.binding || !nonce.ends_with(&self.nonce) {
            return Err("a SCRAM message belongs to another exchange");
        }
        let (hash, Credential { stored_key, server_key, .. }) = (self.hash, &self.credential);
        let (history, proof) = (format!("{},{signed}", self.history), decode(proof)?);
        let client_key = xor(&proof, &sign(hash, stored_key, &history));
        let is_proven =
            proof.len() == key_bytes(hash) && digest(hash, &client_key).ct_eq(stored_key).into();
        Ok(is_proven.then(|| format!("v={}", BASE64.encode(sign(hash, server_key, &history)))))
    }
}

pub struct Client {
    hash: ScramHash,
    nonce: String,
    bare: String,
}

/// The final message that the client expects. Only a server that has the credential can make it.
pub struct ServerSignature(String);

impl Client {
    pub fn new(hash: ScramHash, user: &str) -> Self {
        Self::with_nonce(hash, user, BASE64.encode(random_bytes()))
    }

    fn with_nonce(hash: ScramHash, user: &str, nonce: String) -> Self {
        let user = user.replace('=', "=3D").replace(',', "=2C");
        Self { hash, bare: format!("n={user},r={nonce}"), nonce }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.bare)
    }

    pub fn prove(
        &self,
        password: &Secret,
        challenge: &[u8],
    ) -> Result<(String, ServerSignature), Fault> {
        let (hash, challenge) = (self.hash, text(challenge)?);
        let mut parts = challenge.split(',');
        let (nonce, salt) = (attribute(&mut parts, "r=")?, decode(attribute(&mut parts, "s=")?)?);
        let rounds = attribute(&mut parts, "i=")?.parse().or(Err(MALFORMED))?;
        if !nonce.starts_with(&self.nonce) || !ITERATIONS.contains(&rounds) {
            return Err("the server's SCRAM challenge is not acceptable");
        }
        let salted = salted_password(hash, password, &salt, rounds);
        let keys = credential(hash, &salted, &salt, rounds);
        let signed = format!("c=biws,r={nonce}");
        let history = format!("{},{challenge},{signed}", self.bare);
        let proof =
            xor(&sign(hash, &salted, "Client Key"), &sign(hash, &keys.stored_key, &history));
        let expected = format!("v={}", BASE64.encode(sign(hash, &keys.server_key, &history)));
        Ok((format!("{signed},p={}", BASE64.encode(proof)), ServerSignature(expected)))
    }
}

impl ServerSignature {
    pub fn check(&self, message: &[u8]) -> Result<(), Fault> {
        let is_proven: bool = self.0.as_bytes().ct_eq(message).into();
        is_proven.then_some(()).ok_or("the server does not know this user's password")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stored(hash: ScramHash, password: &str, salt: &[u8]) -> Credential {
        credential(hash, &salted_password(hash, &Secret::new(password), salt, 4096), salt, 4096)
    }

    #[test]
    fn the_exchange_of_rfc_7677_comes_out_as_published() {
        let hash = ScramHash::Sha256;
        let client = Client::with_nonce(hash, "user", "rOprNGfwEbeRWgbNEkqO".into());
        let stored = stored(hash, "pencil", &decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap());
        let (challenge, first) = ClientFirst::parse(client.first_message().as_bytes())
            .unwrap()
            .challenge_with(hash, stored, "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let (proof, expected) = client.prove(&Secret::new("pencil"), first.as_bytes()).unwrap();
        assert!(proof.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        let last = challenge.verify(proof.as_bytes()).unwrap().unwrap();
        assert_eq!(last, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert!(expected.check(last.as_bytes()).is_ok() && expected.check(b"v=").is_err());
    }

    #[test]
    fn a_wrong_password_or_a_replayed_proof_fails() {
        let (hash, user) = (ScramHash::Sha512, "a=2C,b");
        let (client, stored) = (Client::new(hash, user), stored(hash, "right", b"salt"));
        let opening = client.first_message();
        let opening = ClientFirst::parse(opening.as_bytes()).unwrap();
        assert_eq!(opening.user, user);
        let (challenge, first) = opening.challenge(hash, stored.clone());
        let prove = |password| client.prove(&Secret::new(password), first.as_bytes()).unwrap().0;
        assert_eq!(challenge.verify(prove("wrong").as_bytes()), Ok(None));
        assert!(challenge.verify(prove("right").as_bytes()).unwrap().is_some());
        assert!(opening.challenge(hash, stored).0.verify(prove("right").as_bytes()).is_err());
    }

    proptest! {
        #[test]
        fn no_made_up_message_passes(message in "([nyp],(a=u)?,)?([nrcp]=[a-zé=]{0,5},?){0,4}") {
            let hash = ScramHash::Sha256;
            let opening = ClientFirst::parse(message.as_bytes()).or(ClientFirst::parse(b"n,,n=u,r=a")).unwrap();
            let (challenge, _) = opening.challenge_with(hash, credential(hash, b"", b"", 1), "");
            prop_assert!(!matches!(challenge.verify(message.as_bytes()), Ok(Some(_))));
        }
    }
}
