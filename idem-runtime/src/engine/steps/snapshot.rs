//! What a read shows of a key, and of its operation if that is unfinished.

use std::time::Duration;

use bytes::Bytes;

use super::schedule::Duty;
use crate::{
    engine::{
        Engine, Mode, Task,
        calls::{Calls, refusal},
        claim::Vacant,
        decide,
        policy::Policy,
    },
    identity::{Caller, Digest, Fingerprint, Identity, RecordId},
    record::{
        Generation, Progress, Record, State, Unreadable, Vacancy, listing::Listing, status::Status,
    },
    refusal::Refusal,
    store::{Entry, Source},
    telemetry,
};

/// A key's live record.
pub(crate) struct Loaded {
    pub(crate) id: RecordId,
    pub(crate) bytes: Bytes,
    pub(crate) record: Record,
    pub(crate) remaining: Duration,
}

/// An unfinished operation at one moment.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) id: RecordId,
    pub(crate) status: Status,
    pub(crate) age: Duration,
    /// `None` while it has an owner.
    pub(crate) vacancy: Option<Vacancy>,
    /// How long until its saga is next called, if it will be.
    pub(crate) next_try_in: Option<Duration>,
}

impl Calls<'_> {
    /// Reads and opens a key's record. Its cookies stay sealed.
    pub(crate) async fn try_load(
        self,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Result<Loaded, (Unreadable, Entry)>>, Refusal> {
        let entry = self.read(id, source).await.map_err(|error| refusal(id, error))?;
        Ok(entry.map(|entry| {
            let (bytes, remaining) = (entry.record.clone(), entry.remaining);
            let record = Record::open(
                &self.engine.codec,
                Identity::keyless(id, Caller::NOBODY),
                bytes.clone(),
            );
            record.map(|record| Loaded { id, bytes, record, remaining }).map_err(|why| (why, entry))
        }))
    }

    pub(crate) async fn load(
        self,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Loaded>, Refusal> {
        self.try_load(id, source)
            .await?
            .transpose()
            .map_err(|(why, _)| telemetry::unavailable(id, why))
    }
}

impl Loaded {
    /// How much of its lease is left, if it has an owner.
    pub(crate) fn lease_left(&self) -> Option<Duration> {
        match self.record.state {
            State::Running { ttl, .. } if decide::is_leased(ttl, self.remaining) => {
                Some(self.remaining - ttl)
            }
            _ => None,
        }
    }

    /// `None` if it has an owner or a response.
    pub(crate) fn vacancy(&self) -> Option<Vacancy> {
        match self.record.state {
            State::Vacant { vacancy, .. } => Some(vacancy),
            State::Running { .. } if self.lease_left().is_none() => Some(Vacancy::Crashed),
            _ => None,
        }
    }

    /// The generation of its steps of format 1, if it is unfinished and may have any.
    pub(crate) fn inherited_generation(&self) -> Option<Generation> {
        match (&self.record.state, &self.record.progress) {
            (State::Vacant { vacancy: Vacancy::Open, .. }, _) => None,
            (State::Running { owner, .. } | State::Vacant { owner, .. }, Progress::Plain) => {
                Some(owner.generation())
            }
            (_, Progress::Unbegun { generation, is_inherited: true }) => Some(*generation),
            _ => None,
        }
    }

    pub(crate) fn snapshot(&self, engine: &Engine) -> Option<Snapshot> {
        let status = self.record.progress.status()?;
        Some(Snapshot::new(
            engine,
            self.id,
            status.clone(),
            status.age(self.remaining),
            self.vacancy(),
        ))
    }

    /// What it takes to own the key without its request, unless it has an owner or a response.
    pub(super) fn for_takeover(self, policy: Policy, derived: bool) -> Option<(Task, Vacant)> {
        let Self { id, bytes, record, remaining } = self;
        let (identity, fingerprint) = (Identity::keyless(id, record.caller), record.fingerprint);
        let task = Task {
            identity,
            fingerprint,
            plain_fingerprint: Fingerprint::NONE,
            policy,
            derived,
            mode: Mode::Steps,
        };
        Some((task, Vacant::of(bytes, record, Some(remaining))?))
    }
}

impl Status {
    /// The route's options, for an owner that has no request.
    pub(super) fn policy(&self) -> Policy {
        let options = self.options;
        Policy {
            ttl: options.ttl,
            lease: options.lease,
            deadline: options.time_allowed,
            ..Policy::DEFAULT
        }
    }
}

impl Snapshot {
    pub(super) fn new(
        engine: &Engine,
        id: RecordId,
        status: Status,
        age: Duration,
        vacancy: Option<Vacancy>,
    ) -> Self {
        let (duty, at) =
            engine.setup.abilities(&status.route).or_elsewhere(&status).next(&status, age);
        let is_tried = vacancy.is_some() && matches!(duty, Duty::Try | Duty::StartUndo);
        Self { id, status, age, vacancy, next_try_in: is_tried.then(|| at.saturating_sub(age)) }
    }

    /// The operation as its entry has it, for when its key cannot be read.
    pub(crate) fn as_listed(engine: &Engine, Listing { id, status, .. }: Listing) -> Self {
        let age = Duration::from_millis(super::unix_millis().saturating_sub(status.began_at));
        Self::new(engine, id, status, age, Some(Vacancy::Released))
    }

    /// Changes whenever an owner comes or goes.
    pub(crate) fn version(&self) -> u64 {
        let mut digest = Digest::new();
        digest.part(self.status.log.as_bytes()).part(self.status.changes.to_be_bytes());
        digest.count(self.vacancy.is_some().into());
        digest.short()
    }
}
