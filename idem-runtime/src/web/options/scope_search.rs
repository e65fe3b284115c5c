//! Finds the one argument that implements a scope trait, by its traits and never by its name.
//!
//! The attribute probes each argument, folds the results with [`either`], and ends with
//! [`the_user`] or [`the_tenant`]. None and two each fail a bound that has its own message.

use std::ops::Deref;

use axum::Extension;
use serde::Serialize;

use crate::identity::{Scope, TenantScope, UserScope};

impl<T: UserScope> UserScope for Extension<T> {
    fn user_id(&self) -> impl Serialize {
        self.0.user_id()
    }
}

impl<T: TenantScope> TenantScope for Extension<T> {
    fn tenant_id(&self) -> impl Serialize {
        self.0.tenant_id()
    }
}

pub struct Present(Scope);
pub struct Absent;

/// Where a method's bound does not hold, method lookup goes on to the one on [`Absent`].
pub struct Probe<'a, T>(pub &'a T);

impl<T: UserScope> Probe<'_, T> {
    pub fn user(&self) -> Present {
        Present(Scope::user(self.0.user_id()))
    }
}

impl<T: TenantScope> Probe<'_, T> {
    pub fn tenant(&self) -> Present {
        Present(Scope::tenant(self.0.tenant_id()))
    }
}

impl<T> Deref for Probe<'_, T> {
    type Target = Absent;

    fn deref(&self) -> &Absent {
        &Absent
    }
}

impl Absent {
    pub fn user(&self) -> Self {
        Self
    }

    pub fn tenant(&self) -> Self {
        Self
    }
}

#[diagnostic::on_unimplemented(
    message = "two arguments of this handler could give the scope",
    label = "this is the second",
    note = "say which with an expression, such as `scope = claims.user_id()`"
)]
pub trait AtMostOne {
    type Found;

    fn found(self) -> Self::Found;
}

#[diagnostic::do_not_recommend]
impl<T> AtMostOne for (Absent, T) {
    type Found = T;

    fn found(self) -> T {
        self.1
    }
}

#[diagnostic::do_not_recommend]
impl AtMostOne for (Present, Absent) {
    type Found = Present;

    fn found(self) -> Present {
        self.0
    }
}

pub fn either<T: AtMostOne>(pair: T) -> T::Found {
    pair.found()
}

#[diagnostic::on_unimplemented(
    message = "no argument of this handler says which user is calling",
    label = "keys are kept apart by user, unless `scope` says otherwise",
    note = "take your auth extractor as an argument, and implement `UserScope` for it",
    note = "or write `scope = \"tenant\"`, an expression such as `scope = auth.id`, or \
            `scope = \"global\"` if all callers may share keys and responses"
)]
pub trait FoundUser {
    fn scope(self) -> Scope;
}

#[diagnostic::on_unimplemented(
    message = "no argument of this handler says which tenant is calling",
    label = "this needs an argument that implements `TenantScope`",
    note = "take your auth extractor as an argument, and implement `TenantScope` for it",
    note = "or write an expression, such as `scope = api_key.tenant`"
)]
pub trait FoundTenant {
    fn scope(self) -> Scope;
}

#[diagnostic::do_not_recommend]
impl FoundUser for Present {
    fn scope(self) -> Scope {
        self.0
    }
}

#[diagnostic::do_not_recommend]
impl FoundTenant for Present {
    fn scope(self) -> Scope {
        self.0
    }
}

pub fn the_user(found: impl FoundUser) -> Scope {
    found.scope()
}

pub fn the_tenant(found: impl FoundTenant) -> Scope {
    found.scope()
}
