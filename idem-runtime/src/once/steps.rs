//! `Steps` for work that is not an HTTP request.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures_util::FutureExt;
use http::{HeaderMap, StatusCode};
use serde::{Serialize, de::DeserializeOwned};

use super::{Job, Once, OnceError, Value};
use crate::{
    engine::{
        Output,
        policy::{self, KeepRule},
        steps::{
            functions::{Function, Returned},
            handle::Steps,
            slot::StepsSlot,
        },
    },
    record::Answer,
    web::idempotency::Idempotency,
};

/// No method is written in lower case, so this is no request's route.
fn route(name: &str) -> Arc<str> {
    format!("once {name}").into()
}

impl<T, E: Display> Value<T, E> {
    fn explained(result: Result<T, E>) -> Self {
        Self { message: result.as_ref().err().map(E::to_string), result }
    }
}

impl Once {
    /// How long after its first step the work may still go forward: 20 hours by default.
    #[track_caller]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.policy.deadline = policy::checked("deadline", deadline);
        self
    }

    /// As [`run`](Self::run), for work that records its [`Steps`].
    ///
    /// An `Err` counts as a 5xx does for a handler, and its text is kept for an operator. The next
    /// call, or the function given to [`recover_once`](Idempotency::recover_once), goes on from the
    /// recorded steps. [`Steps::refuse`] counts as a 4xx. A later call gets
    /// [`Refusal::Undone`](crate::Refusal::Undone) for work that was undone in any other way.
    pub async fn run_with_steps<T, E, F>(
        self,
        start: impl FnOnce(Steps) -> F + Send + 'static,
    ) -> Result<T, OnceError<E>>
    where
        F: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Display + Send + 'static,
    {
        let slot = StepsSlot::new(route(self.name), None);
        let steps = slot.lend().expect("a new slot is free");
        self.execute(Job {
            start: |_| start(steps).map(Value::explained),
            transaction: None,
            steps: Some(slot),
        })
        .await
    }
}

impl Idempotency {
    /// As [`recover`](Self::recover), for the calls of [`once`](Self::once) with this `name`. The
    /// `Ok` value of `function` is what a later call gets.
    ///
    /// # Panics
    ///
    /// If `after` is less than a millisecond.
    #[must_use]
    #[track_caller]
    pub fn recover_once<T, E, F>(
        self,
        name: &str,
        after: Duration,
        function: impl Fn(Steps) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Serialize + Send + 'static,
        E: Display + Send + 'static,
    {
        let recover = (policy::checked("after", after), erased(function, StatusCode::OK));
        self.with(|engine| {
            engine.functions.routes.entry(route(name)).or_default().recover = Some(recover)
        })
    }

    /// As [`undo`](Self::undo), for the calls of [`once`](Self::once) with this `name`.
    #[must_use]
    pub fn undo_once<E, F>(
        self,
        name: &str,
        function: impl Fn(Steps) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Display + Send + 'static,
    {
        let undo = erased(function, StatusCode::GONE);
        self.with(|engine| {
            engine.functions.routes.entry(route(name)).or_default().undo = Some(undo)
        })
    }
}

/// `if_ok` is the status that an `Ok` value is stored with.
fn erased<T, E, F>(
    function: impl Fn(Steps) -> F + Send + Sync + 'static,
    if_ok: StatusCode,
) -> Function
where
    F: Future<Output = Result<T, E>> + Send + 'static,
    T: Serialize + Send + 'static,
    E: Display + Send + 'static,
{
    Arc::new(move |steps, limit| {
        Box::pin(function(steps).map(move |result| {
            let mut value = Value::explained(result);
            let (remarks, ending) = (value.remarks(), value.ending(KeepRule::Final));
            let (status, body) = match value.result {
                Ok(_) => (if_ok, value.json().filter(|json| json.len() <= limit)),
                Err(_) => (remarks.status, Some(Vec::new())),
            };
            let (is_whole, body) = (body.is_some(), body.unwrap_or_default().into());
            Returned {
                answer: Answer { status, headers: HeaderMap::new(), body },
                is_whole,
                ending,
                remarks,
            }
        }))
    })
}
