//! Who is on a client's connection, and how far its SASL login has come.

use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;
use std::time::Instant;

use crate::config::Mechanism;
use crate::metadata::Grants;
use crate::security::sasl::{Exchange, Failure, Step, StoredLogin, Users};
use crate::security::{Caller, ListenerSecurity};

/// Which of a connection's requests are served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AuthState {
    /// Only those of a login, which must be done by this time.
    LoggingIn(Instant),
    /// All, until this time. The client must log in again before it.
    ValidUntil(Instant),
    /// All, for as long as the connection lasts.
    Valid,
    /// None. The login failed, and the client has until this time to read the refusal.
    Refused(Instant),
}

struct Login {
    exchange: Exchange,
    /// Its messages come without a Kafka request around them, as after SaslHandshake version 0.
    is_bare: bool,
}

pub struct Authentication {
    listener: Arc<ListenerSecurity>,
    caller: RefCell<Arc<Caller>>,
    state: Cell<AuthState>,
    login: RefCell<Option<Login>>,
    has_logged_in: Cell<bool>,
    /// `None` unless the login used a credential in the metadata, which can be deleted.
    stored_login: RefCell<Option<StoredLogin>>,
}

impl Authentication {
    /// `caller` is who the TLS handshake showed. It stays so on a listener without SASL.
    pub(crate) fn new(listener: Arc<ListenerSecurity>, caller: Caller, deadline: Instant) -> Self {
        let state =
            listener.users.as_ref().map_or(AuthState::Valid, |_| AuthState::LoggingIn(deadline));
        let (caller, state) = (RefCell::new(caller.into()), Cell::new(state));
        let (login, has_logged_in, stored_login) = Default::default();
        Self { listener, caller, state, login, has_logged_in, stored_login }
    }

    /// For a connection that moves to another shard.
    pub(super) fn take(&self) -> Self {
        Self {
            listener: self.listener.clone(),
            caller: self.caller.clone(),
            state: self.state.clone(),
            login: self.login.take().into(),
            has_logged_in: self.has_logged_in.clone(),
            stored_login: self.stored_login.clone(),
        }
    }

    pub fn caller(&self) -> Ref<'_, Arc<Caller>> {
        self.caller.borrow()
    }

    pub fn state(&self) -> AuthState {
        self.state.get()
    }

    /// When the connection is closed for lack of a login. `None` once it is authenticated.
    pub(super) fn login_deadline(&self) -> Option<Instant> {
        match self.state() {
            AuthState::LoggingIn(deadline) | AuthState::Refused(deadline) => Some(deadline),
            AuthState::ValidUntil(_) | AuthState::Valid => None,
        }
    }

    /// `None` on a listener without SASL.
    pub fn users(&self) -> Option<&Users> {
        self.listener.users.as_ref()
    }

    pub fn is_mid_login(&self) -> bool {
        self.login.borrow().is_some()
    }

    pub fn expects_bare_message(&self) -> bool {
        self.login.borrow().as_ref().is_some_and(|login| login.is_bare)
    }

    /// A connection that was authenticated has until `reauthenticate_by` to finish. A new one
    /// keeps its first deadline.
    pub fn begin_login(&self, mechanism: Mechanism, is_bare: bool, reauthenticate_by: Instant) {
        if !matches!(self.state(), AuthState::LoggingIn(_)) {
            self.state.set(AuthState::LoggingIn(reauthenticate_by));
        }
        self.login.replace(Some(Login { exchange: Exchange::of(mechanism), is_bare }));
    }

    /// Takes the client's next SASL message, and returns the answer. `None` if no login has begun.
    pub fn step(
        &self,
        message: &[u8],
        grants: &Grants,
        (now, now_ms): (Instant, i64),
    ) -> Option<Result<String, Failure>> {
        let (users, Login { exchange, is_bare }) = (self.users()?, self.login.take()?);
        Some(users.step(exchange, message, (grants, now_ms)).and_then(|step| match step {
            Step::Continue(exchange, message) => {
                self.login.replace(Some(Login { exchange, is_bare }));
                Ok(message)
            }
            Step::LoggedIn { user, stored, lifetime, message } => {
                let mut caller = self.caller.borrow_mut();
                if self.has_logged_in.replace(true) && caller.user() != user {
                    return Err("a connection may log in again only as the same user".into());
                }
                *caller = Caller::new(&user, caller.address).into();
                self.stored_login.replace(stored);
                let limited = |lifetime| AuthState::ValidUntil(now + lifetime);
                self.state.set(lifetime.map_or(AuthState::Valid, limited));
                Ok(message)
            }
        }))
    }

    pub fn refuse(&self, close_at: Instant) {
        self.state.set(AuthState::Refused(close_at));
    }

    pub fn is_credential_deleted(&self, grants: &Grants) -> bool {
        self.stored_login.borrow().as_ref().is_some_and(|login| login.is_deleted(grants))
    }

    /// Awaits `work`. Until it is done, the connection is not closed for a deleted credential.
    pub async fn despite_deletion<T>(&self, work: impl Future<Output = T>) -> T {
        let login = self.stored_login.take();
        let outcome = work.await;
        // A newer login may have been read meanwhile.
        self.stored_login.replace_with(|newer| newer.take().or(login));
        outcome
    }
}
