//! The verbs with which a person settles an unfinished operation.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, header::SET_COOKIE};

use super::Seen;
use crate::{
    engine::{
        Engine,
        operations::{
            unix_millis,
            verbs::{self, MendError, Verb},
        },
    },
    record::{Answer, checkpoint::Note},
    web::idempotency::Idempotency,
};

const MAX_NAME_BYTES: usize = 255;
const MAX_REASON_BYTES: usize = 2000;

impl Idempotency {
    /// Lets the person `name` act on unfinished operations, for this `reason`. Both stay with the
    /// operation and go into the log. They may have 255 and 2,000 bytes, and neither may be empty.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), Box<dyn std::error::Error>> {
    /// use idem_runtime::operations::Filter;
    ///
    /// for payment in idempotency.list(&Filter::default().label("1042")).await?.operations {
    ///     idempotency.operator("ada", "The provider is back.").resume(payment.seen).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn operator(&self, name: &str, reason: &str) -> Operator {
        Operator {
            engine: Arc::clone(&self.engine),
            name: name.trim().to_owned(),
            reason: reason.trim().to_owned(),
        }
    }
}

/// The verbs of one person, from [`Idempotency::operator`].
///
/// Each is one write, together with its note, and acts only on the state that was [`Seen`]. So it is
/// safe against recovery, a client's retry, another operator and a double click.
#[must_use = "nothing happens until a verb is called and awaited"]
pub struct Operator {
    pub(super) engine: Arc<Engine>,
    name: String,
    reason: String,
}

impl Operator {
    /// Lets the operation go on now, in the [stage](super::Summary::resumes_as) that it was in. If
    /// its deadline has passed, it gets a new one.
    ///
    /// A provider may have forgotten its key by then, and would act on a repeated call. So first
    /// [`resolve`](Self::resolve) a step that has taken effect without a value.
    pub async fn resume(&self, seen: Seen) -> Result<(), MendError> {
        self.act(seen, Verb::Resume).await
    }

    /// Records the decision to undo the operation. Its saga's `undo` starts once any call in doubt has
    /// had its [settle time](Idempotency::settle_time).
    ///
    /// Tries that have been made since it was seen do not count as a change. If one is running, no further
    /// step of it goes forward.
    pub async fn undo(&self, seen: Seen) -> Result<(), MendError> {
        self.act(seen, Verb::Undo).await
    }

    /// Takes back a value that was [given](Self::resolve) to `step`, and that no code has read.
    pub async fn withdraw(&self, seen: Seen, step: &str) -> Result<(), MendError> {
        let verb = Verb::Resolve { step: step.to_owned(), value: None };
        self.act(seen, verb).await
    }

    /// Ends an operation that has been settled by hand. A late retry gets `response`, without its
    /// cookies. For [`once`](Idempotency::once), the body is the value as JSON.
    ///
    /// A status of 400 or more frees the operation's [subject](crate::Saga::subject).
    pub async fn close(
        &self,
        seen: Seen,
        response: Response<impl Into<Bytes>>,
    ) -> Result<(), MendError> {
        let (mut head, body) = response.map(Into::into).into_parts();
        head.headers.remove(SET_COOKIE);
        self.act(seen, Verb::Close(Answer { status: head.status, headers: head.headers, body }))
            .await
    }

    pub(super) async fn act(&self, seen: Seen, verb: Verb) -> Result<(), MendError> {
        let note = self.note(&verb)?;
        verbs::apply(&self.engine, (seen.id, seen.revision), verb, note).await
    }

    pub(super) fn note(&self, verb: &Verb) -> Result<Note, MendError> {
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) {
            return Err(MendError::Invalid("An operator's name has 1 to 255 bytes."));
        }
        if !(1..=MAX_REASON_BYTES).contains(&self.reason.len()) {
            return Err(MendError::Invalid("Give a reason, of 2,000 bytes at most."));
        }
        Ok(Note {
            id: Some(rand::random()),
            at: unix_millis(),
            age: Duration::ZERO,
            operator: self.name.clone(),
            verb: verb.name(),
            reason: self.reason.clone(),
        })
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("name", &self.name).finish_non_exhaustive()
    }
}
