//! One copy of an operation, as it was read or as its owner has changed it.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{log::Log, unix_millis};
use crate::{
    engine::{
        Engine, Mode, Task,
        calls::{Calls, refusal},
        policy::Policy,
    },
    identity::{Digest, Fingerprint, Identity, RecordId},
    record::{
        Unreadable, Writer,
        checkpoint::Entry,
        stage::Stage,
        status::{InPhase, LastOwner, Origin, Phase, Status},
    },
    refusal::Refusal,
    store::{
        Source,
        operations::{Expects, Loaded, OperationId, Stored, Which},
    },
    telemetry,
};

pub(crate) struct OperationState {
    pub(crate) id: OperationId,
    pub(crate) status: Status,
    pub(crate) log: Log,
    pub(crate) in_store: InStore,
    /// What its owner has for the client. Any write whose status tells of a response adds it to the log.
    pub(crate) unstored_response: Option<Bytes>,
    /// A `commit` step does not look at the version. So when one must not land, the next write takes its
    /// place at the end of the log with a fence. That is so in three cases:
    ///
    /// - The owner has crashed, and its transaction may still be open. Loading the operation finds that.
    /// - The owner's own commit has had no reply, in [`Hold::commit`](super::hold::Hold::commit).
    /// - Someone asks for the undo while there is an owner, in [`amend`](super::amend::amend).
    pub(crate) needs_fence: bool,
    /// How far [`age`](Self::age) may be behind the store's clock: the time that its reply took.
    pub(crate) age_lag: Duration,
}

/// What the store has of an operation.
pub(crate) enum InStore {
    Nothing(Beginning),
    Version(Version),
}

/// What the first write of an operation needs.
#[derive(Clone)]
pub(crate) struct Beginning {
    /// How the key's record starts, if there is one.
    pub(crate) replaces: Option<Bytes>,
    pub(crate) subject: Option<RecordId>,
    /// It stands still until that write.
    pub(crate) age: Duration,
}

pub(crate) struct Version {
    /// It is `Unleased` unless the operation has an owner.
    pub(super) expects: Expects,
    /// The operation's age by the store's clock, and when that was.
    pub(super) age: (Duration, Instant),
    /// What the stored status says, so that a change can be reported once it is stored.
    pub(super) shows: (Stage, Phase),
    /// `None` if they are not known.
    pub(super) tags: Option<Vec<u64>>,
}

/// What binds a sealed status, or the checkpoint at a `position`, to its operation.
pub(crate) fn place(id: OperationId, position: Option<u32>) -> RecordId {
    let mut digest = Digest::new();
    digest.part("operation").part(id.key.as_bytes()).part(id.number.to_be_bytes());
    digest.count(position.map_or(0, |position| position as usize + 1));
    RecordId::from_bytes(digest.finish())
}

impl OperationState {
    /// An operation that is yet to begin, under a key whose record starts with `replaces`.
    pub(crate) fn new(engine: &Engine, task: &Task, route: &str, replaces: Option<Bytes>) -> Self {
        let origin = Origin {
            caller: u64::from_be_bytes(task.caller().0),
            fingerprint: u128::from_be_bytes(task.fingerprint.0),
            began_at: unix_millis(),
            ..Origin::default()
        };
        let status = Status {
            route: route.to_owned(),
            origin,
            options: engine.setup.options_for(task),
            in_phase: InPhase { deadline: task.policy.deadline, ..InPhase::default() },
            ..Status::default()
        };
        Self {
            id: OperationId { key: task.id(), number: 0 },
            status,
            log: Log::default(),
            in_store: InStore::Nothing(Beginning { replaces, subject: None, age: Duration::ZERO }),
            unstored_response: None,
            needs_fence: false,
            age_lag: Duration::ZERO,
        }
    }

    /// Reads an operation. One that does not open is an error.
    pub(crate) async fn load(
        calls: Calls<'_>,
        which: Which,
        source: Source,
    ) -> Result<Option<Self>, Refusal> {
        let sent = Instant::now();
        let Some(loaded) = load_unopened(calls, which, source).await? else { return Ok(None) };
        let key = loaded.stored.position.id.key;
        let opened =
            Self::open(calls.engine, loaded).map(|it| Self { age_lag: sent.elapsed(), ..it });
        opened.map(Some).map_err(|unreadable| telemetry::unavailable(key, unreadable))
    }

    pub(crate) fn open(engine: &Engine, loaded: Loaded) -> Result<Self, Unreadable> {
        let mut opened = Self::as_stored(engine, loaded)?;
        if let InStore::Version(stored) = &mut opened.in_store {
            stored.tags = Some(engine.tags_of(&opened.status));
        }
        Ok(opened.caught_up())
    }

    /// An operation without its log, as a list has it.
    pub(crate) fn listed(engine: &Engine, stored: Stored) -> Result<Self, Unreadable> {
        let opened = Self::as_stored(engine, Loaded { stored, checkpoints: Vec::new() })?;
        Ok(Self { log: Log::unread(), ..opened }.caught_up())
    }

    pub(super) fn as_stored(engine: &Engine, loaded: Loaded) -> Result<Self, Unreadable> {
        let Stored { position, age, version, is_leased, body } = loaded.stored;
        let (id, codec) = (position.id, &engine.codec);
        let status = Status::open(codec, place(id, None), body)?;
        let open = |(at, bytes)| Entry::open(codec, place(id, Some(at)), bytes);
        let in_store = InStore::Version(Version {
            expects: if is_leased { Expects::Version(version) } else { Expects::Unleased(version) },
            age: (age, Instant::now()),
            shows: (status.stage(), status.phase),
            tags: None,
        });
        let log = (0..).zip(loaded.checkpoints).map(open).collect();
        Ok(Self {
            id,
            status,
            log,
            in_store,
            unstored_response: None,
            needs_fence: false,
            age_lag: Duration::ZERO,
        })
    }

    /// Brings this copy up to date with its log, and with the crash of an owner whose lease has run out.
    fn caught_up(mut self) -> Self {
        let now = self.age();
        self.status.catch_up_with(&self.log);
        if !self.is_leased() && matches!(self.status.owner, LastOwner::Holding(_)) {
            self.needs_fence = self.status.is_active();
            self.status.note_lost_owner(now, &self.log);
        }
        self
    }

    /// Adds what this instance knows: its hooks, its secret, and a saga that takes the route over.
    pub(crate) fn adopt(&mut self, engine: &Engine) {
        let (has_begun, setup, status) = (self.has_begun(), &engine.setup, &mut self.status);
        status.options.has_on_parked |= setup.on_parked.is_some();
        status.options.has_on_ended |= setup.on_ended.is_some();
        if let Some(seed) = status.origin.seed.and_then(|it| engine.secrets.unmask(self.id.key, it))
        {
            status.origin.seed = Some(engine.secrets.mask(self.id.key, seed));
        }
        if has_begun
            && !status.is_saga()
            && status.history().is_none()
            && let Some(saga) = setup.sagas.of_route(&status.route)
        {
            status.hand_to(&saga.route);
        }
    }

    pub(crate) fn age(&self) -> Duration {
        match &self.in_store {
            InStore::Nothing(beginning) => beginning.age,
            InStore::Version(Version { age: (age, then), .. }) => *age + then.elapsed(),
        }
    }

    /// The most that the store's clock can say now. A pause that must not be cut short counts from this.
    pub(crate) fn age_at_most(&self) -> Duration {
        self.age() + self.age_lag
    }

    /// Whether its first write has been made.
    pub(crate) fn is_stored(&self) -> bool {
        matches!(self.in_store, InStore::Version(_))
    }

    /// `None` until it is stored.
    pub(crate) fn version(&self) -> Option<u64> {
        match &self.in_store {
            InStore::Nothing(_) => None,
            InStore::Version(stored) => Some(stored.expects.version()),
        }
    }

    pub(crate) fn is_leased(&self) -> bool {
        match &self.in_store {
            // Its owner has the lease of its key.
            InStore::Nothing(_) => matches!(self.status.owner, LastOwner::Holding(_)),
            InStore::Version(stored) => matches!(stored.expects, Expects::Version(_)),
        }
    }

    /// Whether it must come to an ending, since it has a saga or a step, or may have. Until then it can
    /// be discarded, even if it is stored.
    pub(crate) fn has_begun(&self) -> bool {
        let status = &self.status;
        self.log.has_values()
            || self.has_effects()
            || status.phase != Phase::Forward
            || !status.is_active()
    }

    /// Whether a step has had an effect, or may have.
    pub(crate) fn has_effects(&self) -> bool {
        self.status.has_doubt() || self.log.has_effects()
    }

    /// What stands in for its request, for an owner that has none.
    pub(crate) fn task(&self) -> Task {
        let Status { origin, options, .. } = &self.status;
        let (ttl, lease, deadline) = (options.ttl, options.lease, options.time_allowed);
        Task {
            identity: Identity::keyless(self.id.key, origin.caller()),
            fingerprint: origin.fingerprint(),
            plain_fingerprint: Fingerprint::NONE,
            policy: Policy { ttl, lease, deadline, ..Policy::DEFAULT },
            derived: !options.key_recurs,
            mode: Mode::Steps,
        }
    }

    /// Makes the records of its key.
    pub(crate) fn writer<'a>(&self, engine: &'a Engine) -> Writer<'a> {
        engine.writer(&self.task())
    }
}

pub(crate) async fn load_unopened(
    calls: Calls<'_>,
    which: Which,
    source: Source,
) -> Result<Option<Loaded>, Refusal> {
    let operations = calls.engine.operations()?;
    let (Which::Id(OperationId { key: id, .. }) | Which::Key(id) | Which::Subject(id)) = which;
    calls.send("load", || operations.load(which, source)).await.map_err(|error| refusal(id, error))
}
