//! A listener's users, and the server's side of a login.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use subtle::ConstantTimeEq;

use super::oauth::{Bearer, REJECTION, TokenValidator};
use super::scram::{self, Challenge, ClientFirst, Fault};
use crate::config::{Mechanism, SaslConfig, ScramHash, Secret};
use crate::metadata::{Credential, Grants};

/// Makes up the salts of unknown users, so that a challenge does not tell who exists.
static DECOY_KEY: LazyLock<[u8; 24]> = LazyLock::new(scram::random_bytes);

/// A user of the settings file.
struct User {
    password: Secret,
    credential: OnceLock<Credential>,
}

pub struct Users {
    pub mechanisms: Vec<Mechanism>,
    session_lifetime: Option<Duration>,
    node_mechanism: Option<Mechanism>,
    tokens: Option<TokenValidator>,
    by_mechanism: BTreeMap<Mechanism, BTreeMap<String, User>>,
}

/// The message that a login expects next.
pub enum Exchange {
    Plain,
    Bearer,
    /// The client's acknowledgement that its token was refused, for this reason.
    BearerRefused(Fault),
    /// Nodes log in to each other with SCRAM even if their mechanism is PLAIN.
    ScramFirst(Mechanism),
    ScramProof {
        mechanism: Mechanism,
        user: String,
        challenge: Box<Challenge>,
    },
}

/// The outcome of one message of a login, with the reply to send.
pub enum Step {
    Continue(Exchange, String),
    LoggedIn {
        user: String,
        stored: Option<StoredLogin>,
        lifetime: Option<Duration>,
        message: String,
    },
}

/// The credential in the metadata that a connection logged in with.
#[derive(Clone, Debug)]
pub struct StoredLogin {
    key: (String, ScramHash),
    created: u64,
}

impl StoredLogin {
    /// True also if the credential was deleted and created again. A change of password does not
    /// count.
    pub fn is_deleted(&self, grants: &Grants) -> bool {
        grants.credentials.get(&self.key).is_none_or(|now| now.created != self.created)
    }
}

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// The name stays out of the log, since it may be a password in the wrong field.
    UnknownUser,
    WrongPassword(String),
    Protocol(Fault),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownUser => f.write_str("the user is unknown"),
            Self::WrongPassword(user) => write!(f, "the password of {user:?} is wrong"),
            Self::Protocol(fault) => f.write_str(fault),
        }
    }
}

impl Failure {
    /// The text for the client, which does not reveal whether the user exists.
    pub fn public_message(&self) -> &'static str {
        if let Self::Protocol(fault) = self { fault } else { "Invalid username or password" }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Protocol(fault)
    }
}

impl Exchange {
    pub fn of(mechanism: Mechanism) -> Self {
        match mechanism {
            Mechanism::Plain => Self::Plain,
            Mechanism::Scram(_) => Self::ScramFirst(mechanism),
            Mechanism::OAuthBearer => Self::Bearer,
        }
    }
}

pub(super) fn hash_of(mechanism: Mechanism) -> ScramHash {
    if let Mechanism::Scram(hash) = mechanism { hash } else { ScramHash::Sha256 }
}

impl User {
    fn credential(&self, hash: ScramHash) -> &Credential {
        self.credential.get_or_init(|| {
            let (salt, rounds) = (scram::random_bytes(), *scram::ITERATIONS.start());
            let salted = scram::salted_password(hash, &self.password, &salt, rounds);
            scram::credential(hash, &salted, &salt, rounds)
        })
    }
}

impl Users {
    pub fn new(config: &SaslConfig) -> anyhow::Result<Self> {
        let mut by_mechanism = BTreeMap::<_, BTreeMap<_, _>>::new();
        for login in &config.users {
            let user = User { password: login.password.clone(), credential: OnceLock::new() };
            // Hashed now, so that no shard has to.
            if let Mechanism::Scram(hash) = login.mechanism {
                user.credential(hash);
            }
            by_mechanism.entry(login.mechanism).or_default().insert(login.user.clone(), user);
        }
        Ok(Self {
            mechanisms: config.mechanisms.clone(),
            session_lifetime: config.session_lifetime,
            node_mechanism: config.node_mechanism,
            tokens: config.oauth.as_ref().map(TokenValidator::start).transpose()?,
            by_mechanism,
        })
    }

    pub fn accepts(&self, mechanism: Mechanism) -> bool {
        self.mechanisms.contains(&mechanism) || self.node_mechanism == Some(mechanism)
    }

    pub fn step(
        &self,
        exchange: Exchange,
        message: &[u8],
        (grants, now_ms): (&Grants, i64),
    ) -> Result<Step, Failure> {
        match exchange {
            Exchange::Plain => self.check_plain(message),
            Exchange::Bearer => self.check_token(message, now_ms),
            Exchange::BearerRefused(fault) => Err(fault.into()),
            Exchange::ScramFirst(mechanism) => {
                let (opening, hash) = (ClientFirst::parse(message)?, hash_of(mechanism));
                let known = self.credential(mechanism, &opening.user, grants).cloned();
                let (challenge, message) =
                    opening.challenge(hash, known.unwrap_or_else(|| decoy(hash, &opening.user)));
                let (user, challenge) = (opening.user, challenge.into());
                Ok(Step::Continue(Exchange::ScramProof { mechanism, user, challenge }, message))
            }
            Exchange::ScramProof { mechanism, user, challenge } => {
                // Looked up again, since it may have been removed meanwhile.
                match (challenge.verify(message)?, self.credential(mechanism, &user, grants)) {
                    (Some(message), Some(current)) if *current == challenge.credential => {
                        let stored = (self.user(mechanism, &user).is_none()).then(|| StoredLogin {
                            key: (user.clone(), hash_of(mechanism)),
                            created: current.created,
                        });
                        Ok(Step::LoggedIn {
                            user,
                            stored,
                            lifetime: self.session_lifetime,
                            message,
                        })
                    }
                    (_, Some(_)) => Err(Failure::WrongPassword(user)),
                    (_, None) => Err(Failure::UnknownUser),
                }
            }
        }
    }

    /// Users in the settings file take precedence over those in the metadata, so that no request
    /// can lock the nodes out of their own cluster.
    fn credential<'a>(
        &'a self,
        mechanism: Mechanism,
        name: &str,
        grants: &'a Grants,
    ) -> Option<&'a Credential> {
        match (self.user(mechanism, name), mechanism) {
            (Some(user), _) => Some(user.credential(hash_of(mechanism))),
            (None, Mechanism::Scram(hash)) if self.mechanisms.contains(&mechanism) => {
                grants.credentials.get(&(name.to_owned(), hash))
            }
            (None, _) => None,
        }
    }

    fn user(&self, mechanism: Mechanism, name: &str) -> Option<&User> {
        self.by_mechanism.get(&mechanism)?.get(name)
    }

    fn check_token(&self, message: &[u8], now_ms: i64) -> Result<Step, Failure> {
        let tokens = self.tokens.as_ref().ok_or("this listener takes no tokens")?;
        let bearer = Bearer::parse(message).ok_or("an OAUTHBEARER message is malformed")?;
        Ok(match tokens.validate(&bearer, now_ms) {
            Ok((user, left)) => {
                let lifetime = Some(self.session_lifetime.map_or(left, |limit| limit.min(left)));
                Step::LoggedIn { user, stored: None, lifetime, message: String::new() }
            }
            Err(fault) => Step::Continue(Exchange::BearerRefused(fault), REJECTION.into()),
        })
    }

    fn check_plain(&self, message: &[u8]) -> Result<Step, Failure> {
        let parts = str::from_utf8(message).map(|text| text.split('\0').collect::<Vec<_>>());
        let Ok(&[acts_as, name, password]) = parts.as_deref() else {
            return Err("a PLAIN message is malformed".into());
        };
        if !acts_as.is_empty() && acts_as != name {
            return Err("a user may act only as itself".into());
        }
        // Compares digests, so that the time taken does not reveal the password's length.
        let digest = |password| scram::digest(ScramHash::Sha256, password);
        let known = self.user(Mechanism::Plain, name).map(|user| user.password.reveal());
        let matches = digest(known.unwrap_or_default()).ct_eq(&digest(password.as_bytes()));
        match known {
            None => Err(Failure::UnknownUser),
            Some(_) if matches.into() => {
                let (user, lifetime) = (name.into(), self.session_lifetime);
                Ok(Step::LoggedIn { user, stored: None, lifetime, message: String::new() })
            }
            Some(_) => Err(Failure::WrongPassword(name.into())),
        }
    }
}

/// A credential for an unknown user. Its stored key is empty, so no proof matches it.
fn decoy(hash: ScramHash, user: &str) -> Credential {
    Credential {
        salt: scram::sign(hash, &*DECOY_KEY, user)[..DECOY_KEY.len()].into(),
        iterations: *scram::ITERATIONS.start(),
        ..Credential::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Login;

    #[test]
    fn plain_takes_only_a_users_own_name_and_whole_password() {
        let (mechanism, password) = (Mechanism::Plain, Secret::new("secret"));
        let users = vec![Login { mechanism, user: "app".into(), password }];
        let (mechanisms, (session_lifetime, node_mechanism, oauth)) =
            (vec![mechanism], Default::default());
        let config = SaslConfig { mechanisms, users, session_lifetime, node_mechanism, oauth };
        let users = Users::new(&config).unwrap();
        let failure = |text: &str| {
            users.step(Exchange::Plain, text.as_bytes(), (&Grants::default(), 0)).err()
        };
        assert_eq!([failure("\0app\0secret"), failure("app\0app\0secret")], [None, None]);
        for wrong in ["\0app\0secre", "\0app\0", "\0app\0secrets"] {
            assert_eq!(failure(wrong), Some(Failure::WrongPassword("app".into())));
        }
        assert_eq!(failure("\0other\0"), Some(Failure::UnknownUser));
        for malformed in ["", "app\0secret", "\0app\0secret\0", "admin\0app\0secret"] {
            assert!(matches!(failure(malformed), Some(Failure::Protocol(_))), "{malformed:?}");
        }
    }
}
