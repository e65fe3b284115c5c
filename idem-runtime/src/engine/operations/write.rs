//! Turns a change to an operation into one call of the store.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    log::Log,
    state::{InStore, OperationState, Version, place},
};
use crate::{
    engine::{Engine, calls::Calls, policy::LONGEST},
    record::{
        checkpoint::Entry,
        ending::Cause,
        stage::Stage,
        status::{End, Event, LastOwner, Phase, Standing, Status, Told},
    },
    store::{
        StoreError,
        operations::{
            Begin, Changed, Checkpoint, Checkpoints, Description, Expects, KeyRecord, Next, Save,
            State,
        },
    },
    telemetry,
};

/// No store counts further.
const FOREVER: Duration = LONGEST.saturating_mul(2);

/// What one write does.
#[derive(Default)]
pub(crate) struct Change {
    /// `None` leaves the stored status as it is.
    pub(crate) status: Option<Status>,
    pub(crate) entries: Vec<Entry>,
    /// The key's last record. With this, the operation ends.
    pub(crate) record: Option<KeyRecord>,
}

/// Tells one change from all others, through all of its sends.
#[derive(Clone, Copy)]
pub(crate) struct WriteId(u64);

impl WriteId {
    pub(crate) fn random() -> Self {
        Self(rand::random())
    }
}

/// A change in the store's terms.
pub(crate) struct Prepared {
    call: Call,
    change: Change,
}

enum Call {
    Begin(Begin),
    Append(u64, Checkpoint),
    Save(Save),
    Finish(Save, KeyRecord),
}

impl Change {
    pub(crate) fn to(status: &Status) -> Self {
        Self { status: Some(status.clone()), ..Self::default() }
    }

    pub(crate) fn with(mut self, entries: impl IntoIterator<Item = Entry>) -> Self {
        self.entries.extend(entries);
        self
    }
}

impl OperationState {
    /// The change that ends the operation. `last` is what its history gets beyond its log.
    pub(crate) fn ending(
        &self,
        engine: &Engine,
        end: End,
        record: KeyRecord,
        last: Option<Event>,
    ) -> Change {
        // A fence must outlast the owner that it stops.
        let has_fence = self.needs_fence || self.log.entries().contains(&Entry::Fence);
        let owner_time = 2 * (self.status.options.lease + engine.detached_timeout);
        let mut status = self.status.clone();
        let events = self.log.events().chain(last).collect();
        status.end(end, events, self.age(), if has_fence { owner_time } else { Duration::ZERO });
        Change { status: Some(status), entries: Vec::new(), record: Some(record) }
    }

    /// Stores a change for someone who does not own the operation.
    pub(crate) async fn write(
        &mut self,
        calls: Calls<'_>,
        change: Change,
    ) -> Result<Changed, StoreError> {
        let prepared = self.prepare(calls.engine, WriteId::random(), change);
        let changed = prepared.send(calls).await?;
        if changed == Changed::Done {
            self.apply(calls.engine, prepared);
        }
        Ok(changed)
    }

    /// Resends the write that gave the present version. That changes nothing, and waits for the replicas.
    pub(super) async fn confirm(&self, calls: Calls<'_>) -> Result<Changed, StoreError> {
        let Some(version) = self.version() else { return Ok(Changed::Conflict) };
        let save = Save {
            id: self.id,
            // So it cannot be taken for a new write.
            expects: Expects::Version(!version),
            state: State { version, ..self.state(calls.engine, WriteId::random(), &self.status) },
            checkpoints: Checkpoints { first: self.log.end(), bodies: Vec::new() },
        };
        Prepared { call: Call::Save(save), change: Change::default() }.send(calls).await
    }

    /// The checkpoint that `entry` would be, at the end of the log.
    pub(crate) fn checkpoint(&self, engine: &Engine, entry: &Entry) -> Checkpoint {
        let (id, position) = (self.id, self.log.end());
        Checkpoint { id, position, body: entry.encode(&engine.codec, place(id, Some(position))) }
    }

    pub(super) fn prepare(&self, engine: &Engine, write: WriteId, mut change: Change) -> Prepared {
        if self.needs_fence {
            change.entries.insert(0, Entry::Fence);
        }
        if let (None, Some(version), [entry]) = (&change.status, self.version(), &*change.entries) {
            return Prepared {
                call: Call::Append(version, self.checkpoint(engine, entry)),
                change,
            };
        }
        let told = change.status.as_ref().unwrap_or(&self.status).told;
        let is_due = |it: &Bytes| told == Told::Response && self.log.response() != Some(it);
        change.entries.extend(self.unstored_response.clone().filter(is_due).map(Entry::Response));
        let (id, first) = (self.id, self.log.end());
        let encode = |(at, entry): (u32, &Entry)| entry.encode(&engine.codec, place(id, Some(at)));
        let bodies = (first..).zip(&change.entries).map(encode).collect();
        let checkpoints = Checkpoints { first, bodies };
        let state =
            self.state(engine, write, change.status.get_or_insert_with(|| self.status.clone()));
        let call = match &self.in_store {
            InStore::Nothing(beginning) => Call::Begin(Begin {
                id,
                replaces: beginning.replaces.clone(),
                record: KeyRecord {
                    record: self.writer(engine).operation(id.number),
                    lifetime: FOREVER,
                },
                age: beginning.age,
                subject: beginning.subject,
                state,
                checkpoints,
            }),
            InStore::Version(stored) => {
                let save = Save { id, expects: stored.expects, state, checkpoints };
                match change.record.clone() {
                    Some(record) => Call::Finish(save, record),
                    None => Call::Save(save),
                }
            }
        };
        Prepared { call, change }
    }

    fn state(&self, engine: &Engine, write: WriteId, status: &Status) -> State {
        let until = |at: Duration| at.saturating_sub(self.age()).min(FOREVER);
        let queue = engine.queue(&status.route, status.line(&engine.setup));
        let next = match (status.owner, status.next_action(&engine.setup), status.history()) {
            (LastOwner::Holding(_), ..) => Next::Leased { queue, lease: status.options.lease },
            (_, Some((_, at)), _) => Next::Due { queue, after: until(at) },
            (_, None, Some(history)) => Next::Deleted { after: until(history.kept_until) },
            (_, None, None) => Next::Idle,
        };
        let stored_tags = match &self.in_store {
            InStore::Version(stored) => stored.tags.as_ref(),
            InStore::Nothing(_) => None,
        };
        State {
            // A resend has the same version. The same change on top of another version has not.
            version: write.0 ^ self.version().unwrap_or(0).rotate_left(1),
            body: status.encode(&engine.codec, place(self.id, None)),
            next,
            list: engine.list_of(status),
            tags: Some(engine.tags_of(status)).filter(|tags| Some(tags) != stored_tags),
            holds_subject: status.history().is_none_or(|history| history.holds_subject),
            description: Description {
                namespace: engine.namespace.clone(),
                route: status.route.clone(),
                stage: status.stage().as_str(),
                ending: status.history().and_then(|it| Some(it.ending()?.as_str())),
            },
        }
    }

    /// Notes a change that the store has taken.
    pub(super) fn apply(&mut self, engine: &Engine, Prepared { call, change }: Prepared) {
        self.needs_fence = false;
        change.entries.into_iter().for_each(|entry| self.log.push(entry));
        if change.record.is_some() {
            self.log = Log::default();
        }
        let (Some(state), Some(status)) = (call.state(), change.status) else { return };
        let (age, showed) = match &self.in_store {
            InStore::Nothing(beginning) => ((beginning.age, Instant::now()), None),
            InStore::Version(stored) => (stored.age, Some(stored.shows)),
        };
        showed.inspect(|showed| self.report(*showed, &status));
        let expects = match state.next {
            Next::Leased { .. } => Expects::Version(state.version),
            _ => Expects::Unleased(state.version),
        };
        if let Next::Leased { lease: after, .. } | Next::Due { after, .. } = state.next {
            let line = status.line(&engine.setup);
            engine.scheduler.route(engine, &status.route).expect_work(line, after);
        }
        let (shows, tags) = ((status.stage(), status.phase), Some(engine.tags_of(&status)));
        self.in_store = InStore::Version(Version { expects, age, shows, tags });
        self.status = status;
    }

    /// Logs what a person should know of the status that has just been stored.
    fn report(&self, (stage, phase): (Stage, Phase), status: &Status) {
        let (id, route) = (self.id.key, &*status.route);
        match &status.standing {
            Standing::Parked { why, .. } if stage != Stage::Parked => {
                telemetry::parked(id, route, reason_for_parking(status, *why));
            }
            Standing::Ended(it) if it.end == End::Dropped && stage != Stage::Ended => {
                telemetry::dropped(id, route);
            }
            Standing::Active { .. }
                if (phase, status.phase, status.cause)
                    == (Phase::Forward, Phase::Undoing, Some(Cause::Deadline)) =>
            {
                tracing::warn!(%id, route, "the deadline has passed, so the operation is undone");
            }
            _ => {}
        }
    }
}

/// It ends a sentence in the log.
fn reason_for_parking(status: &Status, why: Cause) -> &'static str {
    match (why, status.phase) {
        (Cause::Failure, _) => "no further try can help; its last failure says why",
        (Cause::Refused, _) => "it was refused with a call in doubt, and is no saga",
        (Cause::Cancelled, _) => "it was cancelled, and its last try did not fit what is recorded",
        (Cause::WaitLimit, _) => "a wait has reached its limit",
        _ if status.in_phase.wait.is_some() => "its checks have failed since a wait's limit",
        (_, Phase::Undoing) => "its undo has not succeeded in time",
        (_, Phase::Forward) if status.told == Told::Promise => {
            "its deadline has passed, and its client was told of success"
        }
        (_, Phase::Forward) if status.in_phase.has_strayed => {
            "its deadline has passed, and its last try did not fit what is recorded"
        }
        _ => "its deadline has passed",
    }
}

impl Call {
    fn state(&self) -> Option<&State> {
        match self {
            Self::Begin(Begin { state, .. })
            | Self::Save(Save { state, .. })
            | Self::Finish(Save { state, .. }, _) => Some(state),
            Self::Append(..) => None,
        }
    }
}

impl Prepared {
    /// Whether it renews the lease of an owner.
    pub(super) fn has_status(&self) -> bool {
        self.call.state().is_some()
    }

    /// Whether it is an owner's last write.
    pub(super) fn leaves(&self) -> bool {
        self.call.state().is_some_and(|state| !matches!(state.next, Next::Leased { .. }))
    }

    pub(super) async fn send(&self, calls: Calls<'_>) -> Result<Changed, StoreError> {
        let store = calls.engine.operations().map_err(|lack| StoreError::Rejected(lack.into()))?;
        if let Some(state) = self.call.state() {
            calls.register(&state.description.route).await?;
        }
        match &self.call {
            Call::Begin(begin) => {
                calls.send("begin operation", || store.begin(begin.clone())).await
            }
            Call::Append(version, it) => {
                calls.send("append", || store.append(*version, it.clone())).await
            }
            Call::Save(save) => calls.send("save", || store.save(save.clone())).await,
            Call::Finish(save, record) => {
                calls.send("finish", || store.finish(save.clone(), record.clone())).await
            }
        }
    }
}
