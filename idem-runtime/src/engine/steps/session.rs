//! One owner's view of an operation: its status and its log, from the takeover to the release.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::future::{try_join, try_join3};
use parking_lot::Mutex;

use super::{
    conclusion::Try,
    index::EntryKey,
    log::{Log, superseded},
    method::Verdict,
    names::Names,
    schedule::Abilities,
    slot::{CrashInjector, Moment, Stop},
};
use crate::{
    engine::{
        Engine,
        calls::{Calls, refusal},
        lease::Lease,
        policy::LONGEST,
    },
    identity::RecordId,
    record::{
        Generation, Progress, Vacancy, Writer,
        link::Content,
        status::{Doubt, FailedTry, Options, Phase, Request, Status},
    },
    refusal::Refusal,
    store::{Condition, Priority},
    telemetry,
};

/// An unfinished key lives at least this much longer than it can be needed, and its links as much
/// longer again.
pub(super) const MARGIN: Duration = Duration::from_hours(24);
/// A key gets this much more, so that its links seldom have to be rewritten.
pub(super) const SLACK: Duration = Duration::from_hours(30 * 24);
/// An operation that is not parked outlives its deadlines by this much, in case no instance is up.
pub(super) const DOWNTIME: Duration = Duration::from_hours(90 * 24);
const MAX_MESSAGE_BYTES: usize = 1024;

pub(super) struct Session {
    pub(super) lease: Arc<Lease>,
    /// The route that the owner came by.
    pub(super) route: Arc<str>,
    pub(super) injector: Option<CrashInjector>,
    /// That of a client's try, of an operator or of recovery.
    priority: Priority,
    /// It is held while a link is written, so links go in one at a time.
    pub(super) log: tokio::sync::Mutex<Log>,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// `None` until the first step. What is changed here is stored by the next save or the release.
    pub(super) status: Option<Status>,
    /// The status has changes that must be stored before the next step.
    pub(super) is_unsaved: bool,
    /// The entries that the operation may have in the index.
    pub(super) entries: Vec<EntryKey>,
    /// The log has a step or a saga's value, or may have.
    pub(super) may_have_steps: bool,
    /// This owner could not take the log over.
    pub(super) is_log_unreadable: bool,
    /// `None` if it is masked with a secret that this instance lacks.
    pub(super) seed: Option<[u8; 16]>,
    pub(super) epoch: u32,
    /// Those that were set before the first step.
    pub(super) labels: BTreeMap<String, String>,
    pub(super) names: Names,
    pub(super) saga: SagaTry,
    /// The route and the value of a saga that is not recorded yet. It is before any step starts.
    pub(super) unrecorded_saga: Option<(Arc<str>, Bytes)>,
    /// This try does not fit what is recorded.
    pub(super) has_strayed: bool,
    /// Why the steps were stopped, for an operator.
    pub(super) misuse: Option<String>,
}

/// How far this try has got with its saga.
#[derive(Default)]
pub(super) enum SagaTry {
    #[default]
    NotStarted,
    Running,
    Returned(Verdict),
}

impl Session {
    pub(super) fn new(
        lease: &Arc<Lease>,
        route: Arc<str>,
        priority: Priority,
        injector: Option<CrashInjector>,
    ) -> Arc<Self> {
        let (progress, id) = (lease.progress(), lease.task.id());
        let mut status = progress.status().cloned();
        if let Some(status) = status.as_mut().filter(|_| lease.took_over == Some(Vacancy::Crashed))
        {
            note_crash(status, lease.age());
        }
        let state = State {
            entries: status.iter().map(|status| lease.engine.entry_of(status)).collect(),
            may_have_steps: !matches!(progress, Progress::Unbegun { is_inherited: false, .. }),
            is_unsaved: false,
            is_log_unreadable: false,
            seed: None,
            epoch: 0,
            labels: BTreeMap::new(),
            names: Names::new(Phase::Forward, ""),
            saga: SagaTry::NotStarted,
            unrecorded_saga: None,
            has_strayed: false,
            misuse: None,
            status,
        };
        let log =
            Log::new(id, state.status.as_ref().map_or_else(RecordId::random, |status| status.log));
        let (lease, log, state) = (Arc::clone(lease), log.into(), Mutex::new(state));
        Arc::new(Self { lease, route, injector, priority, log, state })
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.lease.engine
    }

    pub(super) fn id(&self) -> RecordId {
        self.lease.task.id()
    }

    pub(super) fn calls(&self) -> Calls<'_> {
        self.engine().calls(self.priority, self.lease.task.caller())
    }

    pub(super) fn writer(&self) -> Writer<'_> {
        self.engine().writer(&self.lease.task)
    }

    pub(super) fn abilities(&self, status: &Status) -> Abilities {
        self.engine().setup.abilities(&status.route)
    }

    pub(super) fn status(&self) -> Option<Status> {
        self.state.lock().status.clone()
    }

    /// Changes the status, if there is one. Each stage has its own list, and so its own entry.
    pub(super) fn change(&self, change: impl FnOnce(&mut Status)) {
        let state = &mut *self.state.lock();
        let Some(status) = &mut state.status else { return };
        let list = self.engine().entry_of(status).list;
        change(status);
        if self.engine().entry_of(status).list != list {
            status.entry = rand::random();
        }
        state.is_unsaved = true;
    }

    /// Whether the operation must come to an ending: it has a saga or a step, or may have.
    pub(super) fn has_begun(&self) -> bool {
        let state = self.state.lock();
        let goes_on = |status: &Status| status.has_called || status.phase != Phase::Forward;
        state.may_have_steps || state.status.as_ref().is_some_and(goes_on)
    }

    /// Whether a step has had an effect, or may have.
    pub(super) async fn has_effects(&self) -> bool {
        let has_effects = self.log.lock().await.has_effects();
        has_effects || self.state.lock().status.as_ref().is_some_and(|status| status.has_called)
    }

    /// Whether only a saga may take the operation forward, and no step of a handler's own.
    pub(super) fn needs_saga(&self) -> bool {
        let is_sagas = |status: &Status| status.is_saga() || status.is_recovering;
        let is_sagas = self.state.lock().status.as_ref().is_some_and(is_sagas);
        is_sagas && self.has_begun()
    }

    pub(super) fn seed(&self) -> Result<[u8; 16], Refusal> {
        self.state.lock().seed.ok_or_else(|| lacks_secret(self.id()))
    }

    pub(super) fn request(&self) -> Request {
        Request::new(self.lease.task.caller(), self.lease.task.fingerprint)
    }

    pub(super) fn options(&self) -> Options {
        let (task, setup) = (&self.lease.task, &self.engine().setup);
        Options {
            ttl: task.policy.ttl,
            lease: task.policy.lease,
            time_allowed: task.policy.deadline,
            key_recurs: !task.derived,
            settle_time: setup.settle_time,
            has_alert: setup.on_parked.is_some(),
        }
    }

    pub(super) fn first_status(
        &self,
        log: RecordId,
        generation: Generation,
        is_inherited: bool,
    ) -> Result<Status, Refusal> {
        let (options, seed) = (self.options(), self.engine().secrets.mask(self.id(), self.seed()?));
        let span = self.span_for(options.time_allowed, DOWNTIME) + SLACK;
        let state = &mut *self.state.lock();
        let route = state.unrecorded_saga.as_ref().map_or(&self.route, |(route, _)| route);
        Ok(Status {
            route: route.to_string(),
            phase: Phase::Forward,
            parked: None,
            log,
            entry: rand::random(),
            response: None,
            seed,
            generation,
            is_inherited,
            epoch: state.epoch,
            began_at: unix_millis(),
            span,
            deadline: options.time_allowed,
            touched: Duration::ZERO,
            options,
            changes: 0,
            tries: 0,
            has_called: false,
            is_recovering: false,
            is_urgent: false,
            labels: std::mem::take(&mut state.labels),
            failure: None,
            doubt: Doubt::default(),
            left_in_doubt: None,
            rolled_back: BTreeSet::new(),
            retry_at: Duration::ZERO,
            settles_at: Duration::ZERO,
            is_promised: false,
            has_strayed: false,
            cause: None,
            shares_names: None,
            renames: state.names.former.clone(),
            request: Some(self.request()),
        })
    }

    /// The age up to which the key may be needed, if it waits for `wait` after its deadlines.
    pub(super) fn span_for(&self, deadline: Duration, wait: Duration) -> Duration {
        // The phase that follows the present one has a whole deadline too.
        let Options { settle_time, time_allowed, .. } = self.options();
        let needed = deadline.max(self.lease.age()) + settle_time + time_allowed + wait;
        (needed + MARGIN).min(self.lease.age() + 2 * LONGEST - SLACK - MARGIN)
    }

    /// Makes the key and its links live longer, if it is parked, or if a late takeover or a new
    /// deadline calls for it.
    pub(super) async fn outlast_its_needs(&self) -> Result<(), Refusal> {
        let Some(status) = self.status() else { return Ok(()) };
        let needed = self.span_for(status.deadline, status.parked.map_or(DOWNTIME, |_| LONGEST));
        if status.span < needed && !self.state.lock().is_log_unreadable {
            let lifetime = (needed + SLACK + MARGIN).saturating_sub(self.lease.age());
            self.log.lock().await.extend(self.calls(), lifetime).await?;
            self.change(|status| status.span = needed + SLACK);
        }
        Ok(())
    }

    pub(super) fn link_lifetime(&self) -> Duration {
        let span = self.state.lock().status.as_ref().map_or(Duration::ZERO, |status| status.span);
        span.saturating_sub(self.lease.age()) + MARGIN
    }

    /// Starts the operation's clock, unless an earlier step has.
    pub(super) async fn begin(&self) -> Result<(), Refusal> {
        let Progress::Unbegun { generation, is_inherited } = self.lease.progress() else {
            return Ok(());
        };
        // A status that is not stored yet has the labels already.
        if self.state.lock().status.is_some() {
            return Ok(());
        }
        // New operations must not pile up work that can no longer be refused.
        let queue = self.engine().store.admission().map(|admission| &admission.transactions);
        if queue.is_some_and(|queue| queue.is_behind_on_begun_work()) {
            let turn = self.engine().transaction_place(Priority::New, self.lease.task.caller());
            turn.await.map_err(|error| refusal(self.id(), error))?;
        }
        self.lease.set_age(Duration::ZERO);
        let status = self.first_status(self.log.lock().await.first, generation, is_inherited)?;
        let state = &mut *self.state.lock();
        (state.status, state.is_unsaved) = (Some(status), true);
        Ok(())
    }

    /// What is known of the try that has just returned, and the end of a sentence about any step
    /// that has no value.
    pub(super) async fn review(&self, has_client: bool) -> (Try, Option<String>) {
        let (has_effects, log) = (self.has_effects().await, self.log.lock().await);
        let state = self.state.lock();
        let status = state.status.as_ref();
        let (gap, fault) = status.and_then(|status| state.names.gap(&log, status)).unzip();
        let is_promised = status.is_some_and(|status| status.is_promised);
        let has_crashed = status.is_some_and(|status| status.doubt.is_unnamed);
        (Try { has_effects, gap, has_crashed, has_client, is_promised }, fault)
    }

    /// Lets a test stop the operation at this moment of this step.
    pub(super) fn pass(&self, name: &str, moment: Moment) -> Result<(), Stop> {
        match &self.injector {
            Some(it) if (it.strikes)(&self.state.lock().names.stored(name), moment) => {
                Err(Refusal::StoreUnavailable.into())
            }
            _ => Ok(()),
        }
    }

    /// Stores the status, the entry and the pointer, if the status has changed. This also proves
    /// that the key is still ours: a slow owner's fence may follow that of its own successor.
    pub(super) async fn save(&self) -> Result<(), Refusal> {
        let (status, entry) = {
            let state = &mut *self.state.lock();
            let Some(status) = state.status.clone().filter(|_| state.is_unsaved) else {
                return Ok(());
            };
            let entry = self.engine().entry_of(&status);
            state.note_entry(entry);
            state.is_unsaved = false;
            (status, entry)
        };
        // If this owner dies, its entry is due by the time that anything could be done.
        let (age, options) = (self.lease.age(), status.options);
        let left = status.deadline.checked_sub(age).unwrap_or(options.lease);
        let list = self.calls().list(self.id(), &status, age, options.lease.min(left));
        let point =
            self.calls().point(self.id(), &status, options.ttl, Condition::AbsentOrPrefix(&[]));
        let save = self.save_status(status.clone());
        if self.lease.progress().status().is_some_and(|it| self.engine().entry_of(it) != entry) {
            // Recovery deletes an entry that the key does not name, and that delete may land late.
            save.await?;
            try_join(list, point).await?;
        } else {
            try_join3(save, list, point).await?;
        }
        let spent_for = self.engine().spent_lifetime(options.ttl, options.lease);
        self.log.lock().await.tidy(self.calls(), self.link_lifetime(), spent_for).await
    }

    pub(super) async fn save_status(&self, status: Status) -> Result<(), Refusal> {
        let is_ours = self.lease.save(status, self.priority).await;
        self.still_ours(is_ours)
    }

    /// A process that was frozen or cut off may have lost the key without having heard of it.
    pub(super) async fn confirm_lease(&self) -> Result<(), Refusal> {
        self.still_ours(self.lease.confirm().await)
    }

    fn still_ours(&self, reply: Result<bool, crate::store::StoreError>) -> Result<(), Refusal> {
        reply
            .map_err(|error| refusal(self.id(), error))?
            .then_some(())
            .ok_or_else(|| superseded(self.id()))
    }

    /// Starts the time allowed anew if nothing has happened yet, so that the wait for a first
    /// transaction does not use it up. That costs a write, so a short wait is left to count.
    pub(super) fn discount_first_wait(&self) {
        let age = self.lease.age();
        let is_long = |status: &Status| age > status.options.time_allowed / 10;
        let was_long = self.state.lock().status.as_ref().is_some_and(is_long);
        if was_long && !self.has_begun() {
            self.change(|status| status.deadline = age + status.options.time_allowed);
        }
    }

    pub(super) fn check_time(&self) -> Result<(), Stop> {
        let limit = self.state.lock().status.as_ref().map(|status| status.deadline);
        if limit.is_some_and(|limit| self.lease.age() >= limit) {
            Err(Stop::OutOfTime)
        } else {
            Ok(())
        }
    }

    /// Returns once `detached_timeout` has passed since the last moment at which a step could
    /// start. A step that has not returned by then must not keep its operation from ending.
    pub(super) async fn overrun(&self) {
        let grace = self.engine().detached_timeout;
        loop {
            let limit = self.state.lock().status.as_ref().map(|status| status.deadline);
            let left = match limit {
                Some(limit) => (limit + grace).saturating_sub(self.lease.age()),
                None => self.lease.task.policy.deadline + grace,
            };
            if left.is_zero() {
                return;
            }
            tokio::time::sleep(left).await;
        }
    }

    pub(super) async fn append(&self, content: Content) -> Result<RecordId, Refusal> {
        let mut log = self.log.lock().await;
        log.append(self.calls().at(Priority::Outcome), content, self.link_lifetime()).await
    }

    /// `status` is `None` for a crash.
    pub(super) fn note_failure(&self, status: Option<u16>, message: Option<String>) {
        let (step, misuse, has_strayed) = {
            let state = &mut *self.state.lock();
            (state.names.unrecorded.clone(), state.misuse.take(), state.has_strayed)
        };
        let message = misuse
            .or(message)
            .map(|text| text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned());
        let at = self.lease.age();
        self.change(|it| {
            it.failure = Some(FailedTry { step, status, at, message });
            it.has_strayed |= has_strayed;
        });
    }
}

impl State {
    pub(super) fn note_entry(&mut self, entry: EntryKey) {
        if !self.entries.contains(&entry) {
            self.entries.push(entry);
        }
    }
}

/// Notes that the last owner has crashed, unless it could say more itself.
fn note_crash(status: &mut Status, now: Duration) {
    if status.parked.is_none() {
        // It may have started a call for as long as its lease held.
        status.doubt.at = status.doubt.at.max(now.min(status.touched + status.options.lease));
        status.doubt.is_unnamed = true;
    }
    if status.failure.as_ref().is_none_or(|it| it.at + Duration::from_secs(1) < status.touched) {
        let message = Some("The process stopped, or lost its link to the store.".into());
        status.failure =
            Some(FailedTry { step: None, status: None, at: status.touched.min(now), message });
    }
}

pub(super) fn lacks_secret(id: RecordId) -> Refusal {
    telemetry::unavailable(id, "the operation needs a `fingerprint_secret` that is not known here")
}

pub(crate) fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
