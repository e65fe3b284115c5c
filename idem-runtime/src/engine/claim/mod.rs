//! Gets a key, or learns why not. [`state`] decides, and this module makes the calls.

mod sending;
mod state;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

pub(crate) use self::state::Vacant;
use self::{
    sending::Sending,
    state::{AfterPeek, ClaimReply, ClaimState, End, Found},
};
use super::{
    Engine, Mode, Task,
    calls::{self, Calls},
    holder::{self, Holder},
    lease::Lease,
    operations::{
        hold::Hold as OperationHold,
        rejoin::{Rejoined, rejoin},
    },
    owner::Owner,
    transaction::{Held, Opened, head_start::HeadStart},
    withdraw::withdraw,
};
use crate::{
    record::{Answer, Progress, Record, Token, Vacancy, ending::Unrendered},
    refusal::Refusal,
    store::{Begun, Condition, Priority, Put, Source, StoreError, Write, admission::Place},
    telemetry,
};

/// A claim takes more calls only if other copies keep changing the record, so the key is busy.
const MAX_CALLS: u32 = 10;

pub(super) enum Claim {
    Won(Owner<Lease>),
    /// The key's operation had begun, and this retry goes on with it.
    Resumed(Owner<OperationHold>),
    Held(Held),
    Replay(Answer),
    Render(Unrendered),
    Refused(Refusal),
    /// The store failed before it showed any sign of an earlier copy.
    StoreDown,
}

/// `overload` names the cap that background work has reached, if it has.
pub(super) async fn claim(
    engine: &Arc<Engine>,
    task: &Task,
    overload: Option<&'static str>,
) -> Claim {
    let mut claimant = Claimant::new(engine, task);
    let mut state = ClaimState::first(task, overload.is_some());
    while claimant.calls_made < MAX_CALLS && !matches!(state, ClaimState::Ended(_)) {
        let reply = claimant.call(&state).await;
        state = state.next(task, reply, claimant.calls_made == 1);
    }
    if let (Mode::Transaction { .. }, Some(admission)) = (task.mode, engine.store.admission()) {
        admission.note_key(matches!(state, ClaimState::Ended(End::Won)));
    }
    match state {
        ClaimState::Ended(End::Won) => claimant.take_up().await,
        ClaimState::Ended(End::Replay(answer)) => {
            // The answer is in the way of any send that lands late.
            claimant.in_doubt.clear();
            Claim::Replay(answer)
        }
        ClaimState::Ended(End::Render(answer)) => Claim::Render(answer),
        ClaimState::Ended(End::Refused(Refusal::Overloaded))
            if claimant.error.is_some() || overload.is_some() =>
        {
            Claim::Refused(match claimant.error.take() {
                Some(StoreError::Busy(cause)) => telemetry::overloaded(cause),
                _ => telemetry::overloaded(overload.unwrap_or_default()),
            })
        }
        ClaimState::Ended(End::Refused(refusal)) => Claim::Refused(refusal),
        ClaimState::Ended(End::Failed { is_down }) => {
            claimant.error.take().inspect(|error| _ = telemetry::unavailable(task.id(), error));
            if is_down { Claim::StoreDown } else { Claim::Refused(Refusal::StoreUnavailable) }
        }
        _ => Claim::Refused(Refusal::InProgress),
    }
}

/// One request's calls for a key. If it is dropped while a write is in doubt, that is withdrawn.
struct Claimant<'a> {
    engine: &'a Arc<Engine>,
    task: &'a Task,
    priority: Priority,
    token: Token,
    calls_made: u32,
    /// The writes that may have landed, or may land yet, with nobody to run the handler. The last
    /// one is the latest.
    in_doubt: Vec<Arc<Lease>>,
    /// What the last call has taken.
    taken: Option<Taken>,
    /// Its turn at a transaction, which it keeps from one call to the next.
    place: Option<Place>,
    /// A transaction that was begun ahead of the peek.
    head_start: Option<Box<HeadStart<'a>>>,
    error: Option<StoreError>,
}

enum Taken {
    Lease(Arc<Lease>),
    Operation(Owner<OperationHold>),
    Transaction(Held),
}

impl<'a> Claimant<'a> {
    fn new(engine: &'a Arc<Engine>, task: &'a Task) -> Self {
        let (token, in_doubt) = (Token::random(), Vec::new());
        Self {
            engine,
            task,
            priority: Priority::New,
            token,
            calls_made: 0,
            in_doubt,
            taken: None,
            place: None,
            head_start: None,
            error: None,
        }
    }

    fn calls(&self) -> Calls<'a> {
        self.engine.calls(self.priority, self.task.caller())
    }

    async fn call(&mut self, state: &ClaimState) -> ClaimReply {
        self.calls_made += 1;
        let reply = match (state, self.task.mode) {
            (ClaimState::Writing { replaces, has_peeked }, Mode::Plain | Mode::Steps) => {
                self.write_running(replaces.as_ref(), *has_peeked).await
            }
            // Boxed, so that the usual claim's future stays small.
            _ => Box::pin(self.call_otherwise(state)).await,
        };
        // A request that has had its turn does not go to the back of the queue for its next call.
        // Only binding a key and beginning a transaction queue as new again.
        if self.priority == Priority::New {
            self.priority = Priority::Begun;
        }
        reply.unwrap_or_else(|error| {
            let reply = match &error {
                StoreError::ReadOnly(_) => ClaimReply::ReadOnly,
                StoreError::Full => ClaimReply::Full,
                StoreError::Busy(_) => ClaimReply::Busy,
                error if error.is_outage() => ClaimReply::Outage,
                _ => ClaimReply::Error,
            };
            self.error = Some(error);
            reply
        })
    }

    async fn call_otherwise(&mut self, state: &ClaimState) -> Result<ClaimReply, StoreError> {
        match state {
            ClaimState::Peeking(AfterPeek::Claim) => self.peek_for_transaction().await,
            ClaimState::Peeking(_) => self.peek().await,
            ClaimState::ReadingPrimary => self.read(Source::Primary).await,
            ClaimState::Writing { replaces, .. } => self.bind(replaces.as_ref()).await,
            ClaimState::Beginning { took_over, replaces, is_bound_here } => {
                self.begin(*took_over, replaces.clone(), *is_bound_here).await
            }
            ClaimState::Rejoining(number) => Ok(self.rejoin(*number).await),
            ClaimState::Ended(_) => Ok(ClaimReply::Error),
        }
    }

    async fn write_running(
        &mut self,
        replaces: Option<&Vacant>,
        has_peeked: bool,
    ) -> Result<ClaimReply, StoreError> {
        // Each call has a revision of its own, so that none is taken for another that lands late.
        let (token, revision) = (self.token, self.calls_made);
        let lease = Arc::new(Lease::new(self.engine, self.task, token, revision, replaces));
        let replaces = replaces.map(|vacant| vacant.bytes.clone());
        let written = if let Some(memory) = &self.engine.memory {
            sending::write_at_once(memory, &lease, replaces.as_deref(), self.priority)
        } else {
            let mut sending = Sending::new(&lease, replaces, self.priority, has_peeked);
            let written = sending.reply().await;
            if sending.is_in_doubt() {
                self.in_doubt.push(Arc::clone(&lease));
            }
            written
        };

        let reply = self.reply_to(written?);
        let is_own = |found: &Found| found.holder() == Some((token, revision));
        match reply {
            ClaimReply::Found(found) if !is_own(&found) => return Ok(ClaimReply::Found(found)),
            ClaimReply::Found(_) | ClaimReply::Taken => self.taken = Some(Taken::Lease(lease)),
            other => return Ok(other),
        }
        Ok(ClaimReply::Taken)
    }

    /// A call to another service outlives a rollback, and a changed retry would repeat it under a
    /// new downstream key. So a record binds the key to its request first. Only a commit may change that
    /// record, because the commit of the copy that runs is conditioned on its bytes.
    async fn bind(&mut self, open: Option<&Vacant>) -> Result<ClaimReply, StoreError> {
        let (id, policy) = (self.task.id(), self.task.policy);
        let binding =
            self.engine.writer(self.task).vacant(Vacancy::Released, self.token, &Progress::Plain);
        let condition = open.map_or(Condition::Absent, |open| Condition::Prefix(&open.bytes));
        let put = Put::new(id, &binding, policy.ttl + policy.lease).condition(condition);
        let written = self.calls().at(Priority::New).write(put).await?;
        Ok(match self.reply_to(written) {
            ClaimReply::Taken => ClaimReply::Bound(Bytes::from_owner(binding)),
            ClaimReply::Found(found) if found.bytes == *binding => ClaimReply::Bound(found.bytes),
            other => other,
        })
    }

    async fn begin(
        &mut self,
        took_over: Option<Vacancy>,
        replaces: Option<Bytes>,
        is_bound_here: bool,
    ) -> Result<ClaimReply, StoreError> {
        let (engine, task) = (self.engine, self.task);
        let (begun, place) = match self.head_start.take() {
            Some(head_start) => head_start.finish().await?,
            None => engine.try_key(task, replaces.clone(), self.place.take()).await?,
        };
        let Some(place) = place else { return Ok(ClaimReply::Refused(Refusal::InProgress)) };
        Ok(match begun {
            Begun::Open(transaction) => {
                let (opened, bound_by) = (
                    Opened { transaction, place: place.holding(task.id()) },
                    is_bound_here.then_some(self.token),
                );
                self.taken =
                    Some(Taken::Transaction(Held { opened, replaces, took_over, bound_by }));
                ClaimReply::Taken
            }
            Begun::Locked => ClaimReply::Refused(Refusal::InProgress),
            Begun::Found(entry) => {
                self.place = Some(place);
                self.found(entry.record, Some(entry.remaining))
            }
        })
    }

    /// If the transaction has looked at the key in time, the next call takes up what it found.
    async fn peek_for_transaction(&mut self) -> Result<ClaimReply, StoreError> {
        let Some(mut head_start) = HeadStart::new(self.engine, self.task) else {
            return self.peek().await;
        };
        let reply = head_start.or_read(self.peek()).await;
        self.head_start = Some(Box::new(head_start));
        reply.unwrap_or(Ok(ClaimReply::Absent))
    }

    /// To find this claim's own unconfirmed write means that the store has failed, and not that a
    /// duplicate is running.
    async fn peek(&mut self) -> Result<ClaimReply, StoreError> {
        let own = self.token;
        let is_own = |found: &Found| found.holder().is_some_and(|(token, _)| token == own);
        Ok(match self.read(Source::Any).await? {
            ClaimReply::Found(found) if is_own(&found) => ClaimReply::Error,
            reply => reply,
        })
    }

    async fn read(&mut self, source: Source) -> Result<ClaimReply, StoreError> {
        let entry = self.calls().read(self.task.id(), source).await?;
        Ok(entry
            .map_or(ClaimReply::Absent, |entry| self.found(entry.record, Some(entry.remaining))))
    }

    async fn rejoin(&mut self, number: Option<u32>) -> ClaimReply {
        match Box::pin(rejoin(self.engine, self.task, number)).await {
            Ok(Rejoined::Taken(owner)) => {
                self.taken = Some(Taken::Operation(owner));
                ClaimReply::Taken
            }
            Ok(Rejoined::Response(record)) => self.found(record, None),
            Ok(Rejoined::KeyChanged) => ClaimReply::Absent,
            Err(refusal) => ClaimReply::Refused(refusal),
        }
    }

    fn reply_to(&self, written: Write) -> ClaimReply {
        match written {
            Write::Done => ClaimReply::Taken,
            Write::Missing => ClaimReply::Absent,
            Write::Blocked(bytes) => self.found(bytes, None),
        }
    }

    /// If the record is for the task's request, it gets the task's form of that fingerprint.
    fn found(&self, bytes: Bytes, remaining: Option<Duration>) -> ClaimReply {
        let Self { engine, task, .. } = *self;
        match Record::open(&engine.codec, task.identity, bytes.clone()) {
            Ok(mut record) => {
                if record.fingerprint != task.fingerprint
                    && engine.secrets.is_other_form(
                        task.identity,
                        task.plain_fingerprint,
                        record.fingerprint,
                    )
                {
                    record.fingerprint = task.fingerprint;
                }
                ClaimReply::Found(Found { bytes, record, remaining })
            }
            Err(unreadable) => {
                telemetry::unavailable(task.id(), unreadable);
                ClaimReply::Error
            }
        }
    }

    async fn take_up(&mut self) -> Claim {
        match self.taken.take() {
            Some(Taken::Transaction(held)) => Claim::Held(held),
            Some(Taken::Operation(owner)) => Claim::Resumed(owner),
            Some(Taken::Lease(lease)) => {
                self.confirm(lease).await.map_or_else(Claim::Refused, Claim::Won)
            }
            None => Claim::Refused(Refusal::InProgress),
        }
    }

    /// A slow reply may have used up the lease, and another copy may be running by now.
    async fn confirm(&mut self, lease: Arc<Lease>) -> Result<Owner<Lease>, Refusal> {
        if Instant::now() >= lease.pace().renew_at() {
            self.in_doubt.push(Arc::clone(&lease));
            let is_ours = Box::pin(holder::confirm(&*lease))
                .await
                .map_err(|error| calls::refusal(self.task.id(), error))?;
            is_ours.then_some(()).ok_or(Refusal::InProgress)?;
        }
        // The owner's own record is in the way of any send that lands late.
        self.in_doubt.clear();
        Ok(Owner::new(lease))
    }
}

impl Drop for Claimant<'_> {
    fn drop(&mut self) {
        self.in_doubt.dedup_by(|one, other| Arc::ptr_eq(one, other));
        self.in_doubt.drain(..).for_each(withdraw);
    }
}
