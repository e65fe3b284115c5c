//! A payment as one type.

use std::{fmt::Display, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use super::handle::Steps;

#[doc = include_str!("saga.md")]
pub trait Saga: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// What the store, the log and an operator know it by. Keep it for as long as any of its
    /// operations is unfinished.
    const NAME: &'static str;

    /// The routes whose unfinished operations it takes to their ends, although they began as no
    /// saga. Spell each as the console does: `"POST /orders/{id}/pay"`, or `"once payout"`.
    ///
    /// The saga's value is then that of the operation's first step. Its steps keep their values and
    /// their keys, so give them the names that they had. Such an operation holds no
    /// [`subject`](Self::subject), since it took none when it began.
    const TAKES_OVER: &'static [&'static str] = &[];

    /// What its methods need and the store must not hold, such as a provider's client.
    type State: Send + Sync + 'static;

    /// What the client is told, be it a success or a refusal.
    type Answer: Serialize + DeserializeOwned + Send + 'static;

    /// What it is about, such as an order. While one operation of this saga holds a subject, another
    /// key gets [`Refusal::SubjectTaken`](crate::Refusal::SubjectTaken) before any step starts.
    ///
    /// An undo that has ended frees the subject. A saga that has finished holds it for as long as
    /// its [history](crate::Idempotency::keep_history_for) is kept.
    /// [`Idempotency::subject`](crate::Idempotency::subject) finds the saga by it.
    ///
    /// It is compared exactly, and shared by all callers of the namespace. So check that the caller
    /// owns the order before you start the saga, and put the tenant into it if order numbers repeat.
    fn subject(&self) -> Option<String> {
        None
    }

    /// Does the work that the client waits for.
    fn run(
        &self,
        state: &Self::State,
        steps: &mut Steps,
    ) -> impl Future<Output = Result<Outcome<Self::Answer>, Failure>> + Send;

    /// Reverses what `run` has done, after [`Outcome::Refused`], at the deadline or a wait's limit, after
    /// a cancel, or when an operator asks. It is not called if no step can have had an effect.
    ///
    /// `run` may have stopped at any step. [`Steps::recorded`] gives the value of one that has
    /// finished, and [`Steps::key`] finds the effect of one that has no value.
    fn undo(
        &self,
        state: &Self::State,
        steps: &mut Steps,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Does the work that the client need not wait for, such as a receipt. It starts once `run` has
    /// finished and its answer is stored, and is parked if it has not succeeded by its deadline.
    fn then(
        &self,
        state: &Self::State,
        steps: &mut Steps,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        let _ = state;
        // This runs at the call, where the body of an `async fn` would not. So the engine can tell
        // that a saga has no `then` before it stores the answer.
        steps.0.note_default_then();
        std::future::ready(Ok(()))
    }
}

/// How a try of a [`Saga`]'s `run` has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome<A> {
    /// It has succeeded. The answer is stored for every retry, and `then` starts.
    Finished(A),
    /// It will never succeed, as for a declined card. The answer is stored, and `undo` starts.
    Refused(A),
    /// A [`wait`](Steps::wait) has said "not yet". The answer is sent but not stored, so a retry
    /// asks again.
    Waiting(A),
}

/// Why a try of a [`Saga`] has failed. `?` makes one of any error that implements `Display`.
///
/// The client gets 503, and Idem tries again after a pause that starts near a second and doubles.
/// Only an operator sees the text, of which 1 KiB is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub(super) message: String,
    pub(super) remedy: Remedy,
}

/// What follows a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    BackOff,
    RetryAfter(Duration),
    Park,
}

impl Failure {
    /// A failure after which no try starts for `pause`, not even for the client's retry. Use it for
    /// a provider's `Retry-After`.
    pub fn retry_after(pause: Duration, cause: impl Display) -> Self {
        Self { message: cause.to_string(), remedy: Remedy::RetryAfter(pause) }
    }

    /// A failure that no retry can overcome, such as the refund of a disputed charge. The operation
    /// is parked now, and a person is told.
    pub fn park(cause: impl Display) -> Self {
        Self { message: cause.to_string(), remedy: Remedy::Park }
    }

    /// The text that an operator sees.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl<E: Display> From<E> for Failure {
    fn from(cause: E) -> Self {
        // With the alternate flag, `anyhow` and its like give their causes too.
        Self { message: format!("{cause:#}"), remedy: Remedy::BackOff }
    }
}
