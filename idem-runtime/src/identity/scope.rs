use std::{fmt, sync::Arc};

use serde::Serialize;

use super::{
    Digest,
    value::{self, Encoded},
};
use crate::refusal::Refusal;

/// Marks the extractor that says which user is calling, for `scope = "user"`.
///
/// ```
/// use idem_runtime::UserScope;
/// use serde::Serialize;
///
/// struct Claims {
///     sub: String,
/// }
///
/// impl UserScope for Claims {
///     fn user_id(&self) -> impl Serialize {
///         &self.sub
///     }
/// }
/// ```
pub trait UserScope {
    /// An id that no other user has, and that stays the same from one request to the next.
    ///
    /// `None` and the empty string are refused with 401.
    fn user_id(&self) -> impl Serialize;
}

/// Marks the extractor that says which tenant is calling, for `scope = "tenant"`.
pub trait TenantScope {
    /// An id that no other tenant has. Everyone within a tenant shares its keys and responses.
    ///
    /// `None` and the empty string are refused with 401.
    fn tenant_id(&self) -> impl Serialize;
}

impl<T: UserScope> UserScope for Arc<T> {
    fn user_id(&self) -> impl Serialize {
        T::user_id(self)
    }
}

impl<T: TenantScope> TenantScope for Arc<T> {
    fn tenant_id(&self) -> impl Serialize {
        T::tenant_id(self)
    }
}

/// Whose keys a key is among, where no attribute says so: in a
/// [`RouterLayer`](crate::RouterLayer), in [`once`](crate::Idempotency::once) and in an
/// [`Operation`](crate::Operation).
///
/// An id counts as its JSON, so `42` and `"42"` are different callers. `None`, the empty string
/// and a tuple or struct that holds either are refused as [`Refusal::ScopeMissing`].
#[derive(Clone)]
pub struct Scope {
    kind: &'static str,
    id: Result<Encoded, Refusal>,
}

impl Scope {
    const GLOBAL: &str = "global";

    /// The same as `scope = "user"` with this [`UserScope::user_id`].
    pub fn user(id: impl Serialize) -> Self {
        Self::new("user", value::encode(id, "user id"))
    }

    /// The same as `scope = "tenant"` with this [`TenantScope::tenant_id`].
    pub fn tenant(id: impl Serialize) -> Self {
        Self::new("tenant", value::encode(id, "tenant id"))
    }

    /// The same as a `scope` expression with this value.
    pub fn custom(id: impl Serialize) -> Self {
        Self::new("custom", value::encode(id, "scope"))
    }

    /// The same as `scope = "global"`: all callers share keys, and the responses behind them.
    pub fn global() -> Self {
        Self { kind: Self::GLOBAL, id: Ok(Encoded::new()) }
    }

    fn new(kind: &'static str, id: Result<Encoded, Refusal>) -> Self {
        let present = |id: Encoded| match value::is_missing(&id) {
            true => Err(Refusal::ScopeMissing),
            false => Ok(id),
        };
        Self { kind, id: id.and_then(present) }
    }

    /// Why it names no caller, if it does not.
    pub(crate) fn fault(&self) -> Option<&Refusal> {
        self.id.as_ref().err()
    }

    pub(crate) fn is_global(&self) -> bool {
        self.kind == Self::GLOBAL
    }

    pub(super) fn add_to(&self, digest: &mut Digest) -> Result<(), Refusal> {
        digest.part(self.kind).part(self.id.as_ref().map_err(Refusal::clone)?);
        Ok(())
    }
}

/// Leaves the id out, since this may end up in a log.
impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("kind", &self.kind).finish_non_exhaustive()
    }
}

/// Stands for one scope in one namespace, without naming it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Caller(pub(crate) [u8; 8]);

impl Caller {
    /// For work that belongs to no scope.
    pub(crate) const NOBODY: Self = Self([0; 8]);

    pub(crate) fn new(namespace: &str, scope: &Scope) -> Result<Self, Refusal> {
        let mut digest = Digest::new();
        scope.add_to(digest.part("caller").part(namespace))?;
        Ok(Self(digest.short().to_be_bytes()))
    }
}
