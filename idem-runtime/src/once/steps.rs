//! `Steps` for work that is not an HTTP request.

use std::{fmt::Display, time::Duration};

use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};

use super::{Job, Once, OnceError, Value};
use crate::engine::{
    policy,
    steps::{handle::Steps, slot::StepsSlot},
};

impl<T, E: Display> Value<T, E> {
    fn explained(result: Result<T, E>) -> Self {
        Self { message: result.as_ref().err().map(E::to_string), result }
    }
}

impl Once {
    /// How long the work may start steps: three hours by default. A saga's `run`, `then` and `undo`
    /// each have this long.
    #[track_caller]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.policy.deadline = policy::checked("deadline", deadline);
        self
    }

    /// As [`run`](Self::run), for work that [starts a saga](Steps::start), or that records
    /// [`Steps`] of its own.
    ///
    /// A saga that has failed or has been undone gives [`OnceError::Refused`]. Without a saga, the
    /// text of an `Err` is kept for an operator, and the next call goes on from the recorded steps.
    pub async fn run_with_steps<T, E, F>(
        self,
        start: impl FnOnce(Steps) -> F + Send + 'static,
    ) -> Result<T, OnceError<E>>
    where
        F: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Display + Send + 'static,
    {
        // No method is written in lower case, so this is no request's route.
        let slot = StepsSlot::new(format!("once {}", self.name).into(), None);
        let steps = slot.lend().expect("a new slot is free");
        self.execute(Job {
            start: |_| start(steps).map(Value::explained),
            transaction: None,
            steps: Some(slot),
        })
        .await
    }
}
