//! Names an operation by its key or its id.

use std::fmt;

use http::Method;
use serde::Serialize;

use super::Seen;
use crate::{
    identity::{Identity, Key, RecordId, Scope, Target},
    refusal::Refusal,
    store::operations::OperationId,
    web::idempotency::Idempotency,
};

/// Names one use of a key, for [`inspect`](Idempotency::inspect) and
/// [`forget`](Idempotency::forget).
#[derive(Clone)]
pub struct Operation(pub(super) Name);

#[derive(Clone)]
pub(super) enum Name {
    Key {
        scope: Scope,
        /// `None` for a call of `once`.
        method: Option<Method>,
        name: String,
        key: Result<Key, Refusal>,
    },
    Id(RecordId),
    /// One of the operations that a key has had.
    Exactly(OperationId),
}

impl Operation {
    /// A request. `path` is the one that the client sent, such as `/api/orders/7/refunds`; a query
    /// is ignored. `key` is the header's text without quotes, or the `key` expression's value.
    pub fn request(scope: Scope, method: Method, path: &str, key: impl Serialize) -> Self {
        let name = path.split('?').next().unwrap_or_default().to_owned();
        Self(Name::Key { scope, method: Some(method), name, key: Key::from_value(key) })
    }

    /// A call of [`once`](Idempotency::once).
    pub fn once(scope: Scope, name: &str, key: impl Serialize) -> Self {
        Self(Name::Key { scope, method: None, name: name.to_owned(), key: Key::from_value(key) })
    }

    /// The operation that a log or [`list`](Idempotency::list) has named by its id.
    pub fn with_id(id: RecordId) -> Self {
        Self(Name::Id(id))
    }
}

/// Names the very operation that was seen, even if its key has been used again since.
impl From<Seen> for Operation {
    fn from(seen: Seen) -> Self {
        Self(Name::Exactly(seen.id))
    }
}

/// Leaves out the key and the scope's id, since this may end up in a log.
impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Operation");
        match &self.0 {
            Name::Key { method, .. } => fields.field("method", method),
            Name::Id(id) | Name::Exactly(OperationId { key: id, .. }) => fields.field("id", id),
        }
        .finish_non_exhaustive()
    }
}

impl Idempotency {
    /// The id under which the operation's record is stored and logged.
    pub fn record_id(&self, operation: &Operation) -> Result<RecordId, Refusal> {
        let (scope, method, name, key) = match &operation.0 {
            Name::Key { scope, method, name, key } => (scope, method, name, key),
            Name::Id(id) | Name::Exactly(OperationId { key: id, .. }) => return Ok(*id),
        };
        let target = match method {
            Some(method) => Target::Request { method: method.as_str(), path: name },
            None => Target::Once { name },
        };
        Ok(Identity::new(&self.engine.namespace, scope, target, &key.clone()?)?.id)
    }
}
