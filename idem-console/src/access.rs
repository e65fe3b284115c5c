//! What an authorizer says of a visitor.

use axum::response::{IntoResponse, Response};

use crate::problem::Problem;

/// Who an operator is, and what they may do. Nothing is allowed until it is granted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Access {
    pub(crate) name: String,
    pub(crate) reads: bool,
    pub(crate) sees_values: bool,
    pub(crate) acts: bool,
    pub(crate) sign_out: Option<String>,
}

impl Access {
    /// An operator who may do nothing yet. The name goes on record with each of their actions.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), reads: false, sees_values: false, acts: false, sign_out: None }
    }

    /// Whether they may see operations, with their labels, failure messages and the names of their
    /// steps. Without this, the other rights count for nothing.
    pub fn read(self, reads: bool) -> Self {
        Self { reads, ..self }
    }

    /// Whether they may see the values that steps have recorded.
    pub fn see_values(self, sees_values: bool) -> Self {
        Self { sees_values, ..self }
    }

    /// Whether they may resume, undo, resolve, withdraw and close.
    pub fn act(self, acts: bool) -> Self {
        Self { acts, ..self }
    }

    /// Gives every page a "Sign out" button, which posts to this path of your app.
    pub fn sign_out_at(self, path: impl Into<String>) -> Self {
        Self { sign_out: Some(path.into()), ..self }
    }

    pub(crate) fn check_acts(&self) -> Result<(), Problem> {
        self.acts.then_some(()).ok_or_else(|| Problem::forbidden(&self.name, "act on operations"))
    }
}

/// An authorizer's error for an unknown visitor: 401, with a page that asks them to sign in.
///
/// It combines with headers as any response does, such as `WWW-Authenticate`.
#[derive(Clone, Copy, Debug)]
pub struct NotSignedIn;

impl IntoResponse for NotSignedIn {
    fn into_response(self) -> Response {
        Problem::not_signed_in().into_response()
    }
}
