//! Checks callers against the ACLs in the shard's metadata.

use std::rc::Rc;
use std::sync::Arc;

use crate::metadata::{Action, Resource};
use crate::security::{Caller, Security};
use crate::shard::metadata_cache::MetadataCache;
use crate::shard::warnings::ClientWarnings;

/// A client chooses the name in a denial, so only this much of it is logged.
const LOGGED_NAME_BYTES: usize = 256;

pub struct AccessControl {
    security: Arc<Security>,
    metadata: Rc<MetadataCache>,
    warnings: Rc<ClientWarnings>,
}

impl AccessControl {
    pub(crate) fn new(
        security: Arc<Security>,
        metadata: Rc<MetadataCache>,
        warnings: Rc<ClientWarnings>,
    ) -> Self {
        Self { security, metadata, warnings }
    }

    /// Logs nothing, so it suits a reply that lists only what the caller may see.
    #[inline]
    pub fn allows(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool {
        self.security.authorizer.as_ref().is_none_or(|authorizer| {
            authorizer.allows(&self.metadata.grants().acls, caller, action, what)
        })
    }

    /// As [`Self::allows`], for something that the caller has asked to do. A denial is logged.
    #[inline]
    pub fn authorize(&self, caller: &Caller, action: Action, what: (Resource, &str)) -> bool {
        let is_allowed = self.allows(caller, action, what);
        if !is_allowed {
            let (Caller { principal, address }, (resource, name)) = (caller, what);
            let [action, resource] =
                [action.name(), resource.name()].map(Option::unwrap_or_default);
            let name = &name[..name.floor_char_boundary(LOGGED_NAME_BYTES)];
            let line = format_args!(
                "denied {principal:?} from {address}: {action} on {resource} {name:?}"
            );
            self.warnings.warn("denied", line);
        }
        is_allowed
    }
}
