//! What an operator sees of one unfinished operation.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    ops::Deref,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use http::StatusCode;

use super::{KeyState, Operation};
use crate::{
    engine::{
        calls::refusal,
        policy,
        steps::{log::Log, snapshot::Snapshot, unix_millis},
    },
    identity::RecordId,
    record::{
        Vacancy,
        ending::Cause,
        link::Note,
        listing::{FirstListing, Listing},
        status::{Phase, Stage},
    },
    refusal::Refusal,
    store::Source,
    web::idempotency::Idempotency,
};

/// How many operations are read at once.
pub(super) const AT_ONCE: usize = 16;

/// An operation that has begun its [`Steps`](crate::Steps) and has not ended. It derefs to its
/// [`Summary`], which has its id, route and state.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// All but its steps and interventions.
    pub summary: Summary,
    /// The value that its saga was started with, as JSON.
    pub value: Option<String>,
    /// Its recorded steps, in order. Those of `then` and `undo` have `then/` or `undo/` before their names.
    pub steps: Vec<RecordedStep>,
    /// What operators have done to it, in order.
    pub interventions: Vec<Intervention>,
}

/// Leaves out the saga's value, since this may end up in a log.
impl fmt::Debug for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unfinished")
            .field("summary", &self.summary)
            .field("steps", &self.steps)
            .field("interventions", &self.interventions)
            .finish_non_exhaustive()
    }
}

impl Deref for Unfinished {
    type Target = Summary;

    fn deref(&self) -> &Summary {
        &self.summary
    }
}

/// Where an unfinished operation stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Its record's id, for [`Operation::with_id`].
    pub id: RecordId,
    /// `saga` and its name. Without a saga, it is the method and the route's pattern, such as
    /// `POST /orders/{id}/pay`, or `once` and a name.
    pub route: String,
    /// `Running`, `Released`, `Crashed`, `Undoing`, `Continuing` or `Parked`.
    pub state: KeyState,
    /// The list that it is in.
    pub stage: Stage,
    /// The stage that it goes on in if it is resumed. This differs only while it is parked.
    pub resumes_as: Stage,
    /// What its handler has [labelled](crate::Steps::label) it with.
    pub labels: BTreeMap<String, String>,
    /// When its first step began, by that instance's clock.
    pub began_at: SystemTime,
    /// The time since then, by the store's clock.
    pub age: Duration,
    /// The age from which no step of its present stage starts.
    pub deadline: Duration,
    /// How long until its saga is next called, if that is to be.
    pub next_try_in: Option<Duration>,
    /// How many tries its present stage has had without a client. A resume starts the count again.
    pub recoveries: u32,
    /// Why its last try failed, if one has.
    pub last_failure: Option<LastFailure>,
    /// What first took it off its way to being finished, if anything has.
    pub cause: Option<Cause>,
    /// A call of its present stage has no value, and may have had an effect.
    pub has_call_in_doubt: bool,
    /// Its client has been given a response, which retries replay.
    pub is_answered: bool,
    /// It is a [`Saga`](crate::Saga), or one takes it over. So it goes on without its client, and
    /// can be undone.
    pub has_saga: bool,
    /// What an [operator's](Idempotency::operator) verb takes, so that it acts only on this state.
    pub seen: Seen,
}

/// A step that has finished.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordedStep {
    /// Its name.
    pub name: String,
    /// The operation's age when it was recorded.
    pub at: Duration,
    /// Its value as JSON, unless that could not be recorded.
    pub json: Option<String>,
    /// An operator gave the value, and no code has read it yet. So it can be given again.
    pub is_resolved: bool,
}

/// Leaves out the value, since this may end up in a log.
impl fmt::Debug for RecordedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordedStep")
            .field("name", &self.name)
            .field("at", &self.at)
            .finish_non_exhaustive()
    }
}

/// The last try that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LastFailure {
    /// The step that it had started and not recorded, if that is known.
    pub step: Option<String>,
    /// The status that it ended with. It is `None` for a crash.
    pub status: Option<StatusCode>,
    /// The operation's age at the time.
    pub at: Duration,
    /// The text of the app's [`Failure`](crate::Failure) or [`FailureMessage`](crate::FailureMessage),
    /// or Idem's own reason.
    pub message: Option<String>,
}

/// One use of an operator's verb.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Intervention {
    /// Who used it.
    pub operator: String,
    /// When, by that instance's clock.
    pub at: SystemTime,
    /// `resume`, `undo`, `close`, or `resolve` or `withdraw` and the step's name.
    pub verb: String,
    /// Why.
    pub reason: String,
}

impl Intervention {
    pub(super) fn of(note: &Note) -> Self {
        let Note { at, operator, verb, reason, .. } = note.clone();
        Self { operator, at: time(at), verb, reason }
    }
}

fn time(unix_millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis.min(1 << 45))
}

/// One operation in the state in which someone saw it. It prints as text that parses again, so it
/// can travel in a form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    pub(crate) id: RecordId,
    pub(crate) version: u64,
}

impl Seen {
    /// The operation's id.
    pub fn id(self) -> RecordId {
        self.id
    }
}

/// The text is not what a [`Seen`] or a [`Cursor`](super::Cursor) prints as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the text did not come from Idem, or was changed on its way")]
#[non_exhaustive]
pub struct ParseError;

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:x}", self.id, self.version)
    }
}

impl FromStr for Seen {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (id, version) = text.trim().split_once('.').ok_or(ParseError)?;
        Ok(Self {
            id: id.parse().or(Err(ParseError))?,
            version: u64::from_str_radix(version, 16).or(Err(ParseError))?,
        })
    }
}

impl Summary {
    pub(super) fn of(snapshot: &Snapshot) -> Self {
        let Snapshot { id, status, age, vacancy, next_try_in } = snapshot.clone();
        let (stage, seen) = (status.stage(), Seen { id, version: snapshot.version() });
        Self {
            id,
            has_saga: status.is_saga(),
            route: status.route,
            state: KeyState::of_unfinished(vacancy, stage),
            stage,
            resumes_as: match status.phase {
                Phase::Forward => Stage::Forward,
                Phase::Undoing => Stage::Undoing,
                Phase::Continuing => Stage::Continuing,
            },
            labels: status.labels,
            began_at: time(status.began_at),
            age,
            deadline: status.deadline,
            next_try_in,
            recoveries: status.tries,
            last_failure: status.failure.map(|failure| LastFailure {
                step: failure.step,
                status: failure.status.and_then(|status| StatusCode::from_u16(status).ok()),
                at: failure.at,
                message: failure.message,
            }),
            cause: status.cause,
            has_call_in_doubt: status.doubt.exists() || vacancy == Some(Vacancy::Crashed),
            is_answered: status.response.is_some(),
            seen,
        }
    }
}

impl Unfinished {
    fn new(summary: Summary, log: &Log) -> Self {
        let text = |json: &Bytes| String::from_utf8_lossy(json).into_owned();
        let steps = log.steps().map(|step| RecordedStep {
            name: step.name.clone(),
            at: step.at,
            json: step.value.as_ref().map(text),
            is_resolved: step.is_given(),
        });
        Self {
            summary,
            value: log.saga().map(text),
            steps: steps.collect(),
            interventions: log.notes().map(Intervention::of).collect(),
        }
    }
}

/// What an [`on_parked`](Idempotency::on_parked) function may return: `()`, or a future of `()` or
/// of a `Result`. `M` only tells those apart.
pub trait Alerting<M>: Send + 'static {
    /// Says whether the alert has gone out.
    #[doc(hidden)]
    fn finish(self) -> BoxFuture<'static, bool>;
}

impl Alerting<()> for () {
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async { true })
    }
}

impl<F: Future<Output = ()> + Send + 'static> Alerting<[(); 1]> for F {
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async {
            self.await;
            true
        })
    }
}

impl<F: Future<Output = Result<T, E>> + Send + 'static, T, E: fmt::Display> Alerting<[(); 2]>
    for F
{
    fn finish(self) -> BoxFuture<'static, bool> {
        Box::pin(async {
            self.await
                .inspect_err(
                    |error| tracing::warn!(%error, "`on_parked` failed, and will be called again"),
                )
                .is_ok()
        })
    }
}

impl Idempotency {
    /// Calls `function` for each operation that is parked, at least once and on one instance at a
    /// time. After a panic or an `Err` it is called again a minute later.
    ///
    /// ```
    /// # async fn page_someone(_: String) {}
    /// let idempotency = idem_runtime::Idempotency::default()
    ///     .on_parked(|operation| page_someone(format!("{} needs you: {}", operation.route, operation.id)));
    /// ```
    #[must_use]
    pub fn on_parked<A: Alerting<M>, M>(
        self,
        function: impl Fn(Unfinished) -> A + Send + Sync + 'static,
    ) -> Self {
        let alert = move |snapshot: &Snapshot, log: &Log| {
            function(Unfinished::new(Summary::of(snapshot), log)).finish()
        };
        self.with(|engine| engine.setup.on_parked = Some(Arc::new(alert)))
    }

    /// Limits how long a parked operation is kept. By default, it stays until it is settled.
    ///
    /// Past the limit it is dropped, an error is logged, and its key is as new. Give every instance
    /// that shares the namespace the same value. One that was parked under a longer limit, or under
    /// none, may stay for that long.
    ///
    /// # Panics
    ///
    /// If `time` is less than a millisecond.
    #[must_use]
    #[track_caller]
    pub fn keep_parked_for(self, time: Duration) -> Self {
        let time = policy::checked("keep_parked_for", time);
        self.with(|engine| engine.setup.parked_for = Some(time))
    }

    /// All that is known of one unfinished operation. `None` if it has ended, or has begun no step.
    pub async fn examine(&self, operation: &Operation) -> Result<Option<Unfinished>, Refusal> {
        let found = self.calls().load(self.record_id(operation)?, Source::Any).await?;
        let Some((snapshot, found)) =
            found.and_then(|found| Some((found.snapshot(&self.engine)?, found)))
        else {
            return Ok(None);
        };
        Ok(Some(Unfinished::new(self.summary(&snapshot), &self.log_of(&found).await?)))
    }

    /// This instance may have a saga that takes the operation over.
    pub(super) fn summary(&self, snapshot: &Snapshot) -> Summary {
        let status = &snapshot.status;
        let has_saga = self.engine.setup.abilities(&status.route).can_undo(status);
        Summary { has_saga, ..Summary::of(snapshot) }
    }

    /// All of the namespace's operations that have begun their [`Steps`](crate::Steps) and not
    /// ended, oldest first. It reads every step of each, so for more than a few use
    /// [`list`](Self::list).
    pub async fn unfinished(&self) -> Result<Vec<Unfinished>, Refusal> {
        let (calls, index, namespace) =
            (self.calls(), self.engine.index()?, &self.engine.namespace);
        let failed = |error| refusal("index", error);
        // An operation only ever leaves this list for the others, so it is read first.
        let old = calls.scan_all(index, FirstListing::list(namespace)).await.map_err(failed)?;
        let old: Vec<_> = old.into_iter().filter_map(FirstListing::decode).collect();
        let mut ids: HashSet<_> = old.iter().map(|listing| listing.id).collect();
        for route in calls.routes(index).await.map_err(failed)? {
            for stage in Stage::ALL.iter().rev() {
                let entries = calls
                    .scan_all(index, Listing::list(namespace, &route, *stage))
                    .await
                    .map_err(failed)?;
                ids.extend(
                    entries
                        .into_iter()
                        .filter_map(|entry| Some(Listing::open(&self.engine.codec, entry)?.id)),
                );
            }
        }
        let old = &old;
        let examine = |id| async move {
            match (
                self.examine(&Operation::with_id(id)).await?,
                old.iter().find(|listing| listing.id == id),
            ) {
                (None, Some(listing)) => self.examine_old(listing).await,
                (examined, _) => Ok(examined),
            }
        };
        let examined: Vec<_> =
            stream::iter(ids).map(examine).buffer_unordered(AT_ONCE).try_collect().await?;
        let mut unfinished: Vec<_> = examined.into_iter().flatten().collect();
        unfinished.sort_by_key(|operation| operation.began_at);
        Ok(unfinished)
    }

    /// An operation of format 1 that no instance has brought into format 2 yet.
    async fn examine_old(&self, listing: &FirstListing) -> Result<Option<Unfinished>, Refusal> {
        let found = self.calls().load(listing.id, Source::Any).await?;
        let Some(found) = found.filter(|it| it.inherited_generation() == Some(listing.generation))
        else {
            return Ok(None);
        };
        let summary = Summary {
            id: listing.id,
            route: listing.route.clone(),
            state: KeyState::of(&found),
            stage: Stage::Forward,
            resumes_as: Stage::Forward,
            labels: BTreeMap::new(),
            began_at: time(listing.began_at),
            age: Duration::from_millis(unix_millis().saturating_sub(listing.began_at)),
            deadline: self.engine.setup.default_deadline,
            next_try_in: None,
            recoveries: listing.recoveries,
            last_failure: None,
            cause: None,
            has_call_in_doubt: true,
            is_answered: false,
            has_saga: self.engine.setup.sagas.of_route(&listing.route).is_some(),
            seen: Seen { id: listing.id, version: 0 },
        };
        Ok(Some(Unfinished::new(summary, &self.log_of(&found).await?)))
    }
}
