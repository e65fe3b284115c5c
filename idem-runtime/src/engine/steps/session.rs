//! One try's link to its operation, through which its steps read and write that.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    beginning::{self},
    conclusion::Try,
    injector::{CrashInjector, Moment},
    slot::Stop,
    this_try::ThisTry,
};
use crate::{
    engine::{
        Engine,
        calls::refusal,
        holder::{self, Holder},
        operations::{
            hold::Hold,
            state::OperationState,
            write::{Change, WriteId},
        },
    },
    identity::RecordId,
    record::{Writer, checkpoint::Entry, status::Told},
    refusal::Refusal,
    store::{Priority, StoreError, operations::Changed},
    telemetry,
};

/// An owner learns of a request to undo from its writes. If it has made none for this long, it asks
/// before its next step.
const NEWS_LIMIT: Duration = Duration::from_millis(250);

pub(super) struct Session {
    pub(super) hold: Arc<Hold>,
    /// The route of the handler, if this is a client's try.
    pub(super) route: Option<Arc<str>>,
    pub(super) injector: Option<CrashInjector>,
    /// It is locked before the hold's state.
    pub(super) this_try: Mutex<ThisTry>,
}

impl Session {
    pub(super) fn new(
        hold: &Arc<Hold>,
        route: Option<Arc<str>>,
        injector: Option<CrashInjector>,
    ) -> Arc<Self> {
        let this_try = Mutex::new(ThisTry::new());
        Arc::new(Self { hold: Arc::clone(hold), route, injector, this_try })
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.hold.engine
    }

    pub(super) fn id(&self) -> RecordId {
        self.hold.task.id()
    }

    pub(super) fn writer(&self) -> Writer<'_> {
        self.engine().writer(&self.hold.task)
    }

    pub(super) fn with<T>(&self, change: impl FnOnce(&mut ThisTry, &mut OperationState) -> T) -> T {
        change(&mut self.this_try.lock(), &mut self.hold.state.lock())
    }

    pub(super) fn has_begun(&self) -> bool {
        self.hold.state.lock().has_begun()
    }

    /// Whether only a saga may take the operation forward, and no step of a handler's own.
    pub(super) fn needs_saga(&self) -> bool {
        let state = self.hold.state.lock();
        (state.status.is_saga() || state.status.naming.needs_saga) && state.has_begun()
    }

    pub(super) fn seed(&self) -> Result<[u8; 16], Refusal> {
        let masked = self.hold.state.lock().status.origin.seed;
        let seed = masked.and_then(|masked| self.engine().secrets.unmask(self.id(), masked));
        seed.ok_or_else(|| lacks_secret(self.id()))
    }

    /// Fails unless this instance can read all that the operation has stored.
    pub(super) fn check_readable(&self) -> Result<(), Refusal> {
        let unreadable = self.hold.state.lock().log.unreadable;
        unreadable.map_or(Ok(()), |why| Err(telemetry::unavailable(self.id(), why)))?;
        self.seed().map(drop)
    }

    /// Fails if no further step may start.
    pub(super) fn check_may_go_on(&self) -> Result<(), Stop> {
        self.hold.change(|status, now| {
            if status.must_undo() {
                return Err(Stop::UndoRequested);
            }
            (now < status.in_phase.deadline).then_some(()).ok_or(Stop::OutOfTime)
        })
    }

    /// Returns once `detached_timeout` has passed since the last moment at which a step could
    /// start. A step that has not returned by then must not keep its operation from ending.
    pub(super) async fn overrun(&self) {
        let grace = self.engine().detached_timeout;
        loop {
            let left =
                self.hold.change(|it, now| (it.in_phase.deadline + grace).saturating_sub(now));
            if left.is_zero() {
                return;
            }
            // The end of a wait brings the deadline forward.
            tokio::time::sleep(left.min(self.hold.task.policy.deadline + grace)).await;
        }
    }

    /// Lets a test stop the operation at this moment of this step.
    pub(super) fn pass(&self, name: &str, moment: Moment) -> Result<(), Stop> {
        match &self.injector {
            Some(it) if (it.strikes)(&self.this_try.lock().names.stored(name), moment) => {
                Err(Refusal::StoreUnavailable.into())
            }
            _ => Ok(()),
        }
    }

    /// Stores what must be there before a step starts. The first time, that is the store's `begin`. Later it
    /// is a `save`, which only a new label, name or route or a first call needs.
    pub(super) async fn store_changes(&self) -> Result<(), Stop> {
        let (saga, is_unsaved, is_stored) = self.with(|this_try, state| {
            (this_try.unrecorded_saga.clone(), this_try.is_unsaved, state.is_stored())
        });
        let plan =
            |state: &OperationState| Change::to(&state.status).with(saga.clone().map(Entry::Saga));
        if !is_stored {
            beginning::begin(self, plan).await?;
        } else if is_unsaved || saga.is_some() {
            self.as_owner(self.hold.write(self.hold.calls(), WriteId::random(), plan).await)?;
        }
        let this_try = &mut *self.this_try.lock();
        (this_try.unrecorded_saga, this_try.is_unsaved) = (None, false);
        Ok(())
    }

    pub(super) async fn append(&self, entry: Entry) -> Result<(), Refusal> {
        let (calls, plan) = (self.hold.calls(), |_: &_| Change::default().with([entry.clone()]));
        self.as_owner(self.hold.write(calls.at(Priority::Outcome), WriteId::random(), plan).await)
    }

    /// A process that was frozen or cut off may have lost its lease without having heard of it.
    pub(super) async fn confirm_lease(&self) -> Result<(), Refusal> {
        if self.this_try.lock().heard_at.elapsed() > NEWS_LIMIT {
            self.renew().await?;
        }
        self.as_owner(holder::confirm(&*self.hold).await.map(changed))
    }

    pub(super) async fn renew(&self) -> Result<(), Refusal> {
        self.as_owner(self.hold.renew().await.map(changed))
    }

    /// Fails unless a write was made, by the operation's owner.
    pub(super) fn as_owner(&self, written: Result<Changed, StoreError>) -> Result<(), Refusal> {
        match written.map_err(|error| refusal(self.id(), error))? {
            Changed::Done => {
                self.this_try.lock().heard_at = Instant::now();
                Ok(())
            }
            Changed::SubjectTaken => Err(Refusal::SubjectTaken),
            Changed::Conflict => {
                tracing::warn!(id = %self.id(), "the key has a new owner, so this copy stops");
                Err(Refusal::StoreUnavailable)
            }
        }
    }

    pub(super) fn review(&self) -> (Try, Option<String>) {
        self.with(|this_try, state| this_try.review(state, self.route.is_some()))
    }

    /// Its client is told of a success that is not stored.
    pub(super) fn promise(&self) {
        self.hold.change(|status, _| {
            status.told = Told::Promise;
            status.note_decision();
        });
    }

    /// `status` is `None` for a try that gave no response.
    pub(super) fn note_failure(&self, status: Option<u16>, message: Option<String>) {
        self.with(|this_try, state| this_try.note_failure(state, status, message));
    }
}

fn changed(is_ours: bool) -> Changed {
    if is_ours { Changed::Done } else { Changed::Conflict }
}

pub(super) fn lacks_secret(id: RecordId) -> Refusal {
    telemetry::unavailable(id, "the operation needs a `fingerprint_secret` that is not known here")
}
