//! The sagas that an app has registered, behind one type that the engine can call.

use std::{
    any::{TypeId, type_name},
    collections::HashMap,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;

use super::{
    handle::Steps,
    saga::{Failure, Outcome, Saga},
    values,
};
use crate::record::status::{Phase, SAGA_ROUTE};

/// What a saga's method has returned. An answer is JSON.
#[derive(Clone, Debug)]
pub(crate) enum Returned {
    Finished {
        answer: Bytes,
        has_then: bool,
    },
    Refused {
        answer: Bytes,
    },
    Waiting {
        answer: Bytes,
    },
    /// `then` or `undo` has returned `Ok`.
    Done,
    Failed(Failure),
    /// The method was not called, since the stored value does not read as the saga's type.
    Unreadable(String),
}

/// A saga with its state.
pub(crate) trait AnySaga: Send + Sync {
    /// Calls the method of `phase` on the saga whose value is the JSON `value`.
    fn call<'a>(
        &'a self,
        phase: Phase,
        value: Bytes,
        steps: &'a mut Steps,
    ) -> BoxFuture<'a, Returned>;
}

#[derive(Clone)]
pub(crate) struct Registered {
    pub(crate) name: &'static str,
    /// `saga` and its name.
    pub(crate) route: Arc<str>,
    pub(crate) saga: Arc<dyn AnySaga>,
    type_id: TypeId,
    type_name: &'static str,
}

/// Each saga under its own route, and under those that it takes over. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Sagas(Arc<RwLock<HashMap<Arc<str>, Registered>>>);

impl Sagas {
    /// Adds `S`. If it is here already, these stay as they are and the result is a copy. So
    /// clones for different namespaces keep their own states.
    #[track_caller]
    pub(crate) fn with<S: Saga>(&self, state: S::State) -> Self {
        let sagas = match self.get::<S>() {
            Some(_) => Self(Arc::new(self.0.read().clone().into())),
            None => self.clone(),
        };
        let registered = Registered {
            name: S::NAME,
            route: route_of::<S>().into(),
            saga: Arc::new(WithState::<S>(state)),
            type_id: TypeId::of::<S>(),
            type_name: type_name::<S>(),
        };
        let mut routes = vec![Arc::clone(&registered.route)];
        for route in S::TAKES_OVER {
            routes.push(taken_over(route));
        }
        let mut by_route = sagas.0.write();
        for route in &routes {
            if let Some(other) = by_route.get(route).filter(|it| it.type_id != registered.type_id) {
                panic!("`{}` and `{}` both claim {route:?}", other.type_name, registered.type_name);
            }
        }
        by_route.extend(routes.into_iter().map(|route| (route, registered.clone())));
        drop(by_route);
        sagas
    }

    pub(crate) fn get<S: Saga>(&self) -> Option<Registered> {
        self.of_route(&route_of::<S>()).filter(|it| it.type_id == TypeId::of::<S>())
    }

    /// The saga that an operation of this route is, or is taken over by.
    pub(crate) fn of_route(&self, route: &str) -> Option<Registered> {
        self.0.read().get(route).cloned()
    }

    pub(crate) fn routes(&self) -> Vec<Arc<str>> {
        self.0.read().keys().cloned().collect()
    }
}

fn route_of<S: Saga>() -> String {
    format!("{SAGA_ROUTE}{}", S::NAME)
}

/// An entry of `TAKES_OVER`, as a status spells it.
#[track_caller]
fn taken_over(route: &str) -> Arc<str> {
    match route.trim().split_once(' ').map(|(kind, name)| (kind, name.trim_start())) {
        Some((kind, name)) if kind.eq_ignore_ascii_case("once") => format!("once {name}").into(),
        Some((method, path)) if path.starts_with('/') => {
            format!("{} {path}", method.to_ascii_uppercase()).into()
        }
        _ => panic!("`TAKES_OVER` has {route:?}, where it needs \"POST /path\" or \"once name\""),
    }
}

struct WithState<S: Saga>(S::State);

impl<S: Saga> AnySaga for WithState<S> {
    fn call<'a>(
        &'a self,
        phase: Phase,
        value: Bytes,
        steps: &'a mut Steps,
    ) -> BoxFuture<'a, Returned> {
        Box::pin(async move {
            let saga = match values::decode::<S>(&value) {
                Ok(saga) => saga,
                Err(fault) => return Returned::Unreadable(format!("the saga {fault}")),
            };
            let returned = match phase {
                Phase::Forward => self.run(&saga, steps).await,
                Phase::Continuing => saga.then(&self.0, steps).await.map(|()| Returned::Done),
                Phase::Undoing => saga.undo(&self.0, steps).await.map(|()| Returned::Done),
            };
            returned.unwrap_or_else(Returned::Failed)
        })
    }
}

impl<S: Saga> WithState<S> {
    async fn run(&self, saga: &S, steps: &mut Steps) -> Result<Returned, Failure> {
        let json =
            |answer| values::encode_readable(&answer).map_err(|fault| format!("`run` {fault}"));
        Ok(match saga.run(&self.0, steps).await? {
            Outcome::Refused(answer) => Returned::Refused { answer: json(answer)? },
            Outcome::Waiting(answer) => Returned::Waiting { answer: json(answer)? },
            Outcome::Finished(answer) => {
                // `run` may have called the `then` of a saga that it is made of.
                steps.0.take_default_then();
                // The future is never polled. Only the default `then` does anything at the call.
                drop(saga.then(&self.0, steps));
                Returned::Finished { answer: json(answer)?, has_then: !steps.0.take_default_then() }
            }
        })
    }
}
