//! Runs a handler inside the transaction that holds its key.

pub(super) mod head_start;
pub(crate) mod slot;

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use self::slot::TransactionSlot;
use super::{
    Engine, Output, Task, Work,
    attempt::Start,
    calls,
    decide::{self, Ending},
    detach,
    policy::{Correction, OnCrash, OnStoreError, Policy},
};
use crate::{
    identity::Caller,
    record::{Progress, Token, Vacancy},
    refusal::Refusal,
    store::{
        Begun, Commit, Committed, Hold, Priority, StoreError, Transaction, TransactionalStore,
        admission::{Place, TurnedAway},
    },
    telemetry::{self, StoreTimer},
};

/// An open transaction, with its place in the store's queue.
pub(super) struct Opened {
    pub(super) transaction: Box<dyn Transaction>,
    pub(super) place: Place,
}

/// What a try at a key has found, and the place in which it was made, if it got that far.
pub(super) type Try = (Begun, Option<Place>);

/// A transaction that holds a key.
pub(super) struct Held {
    pub(super) opened: Opened,
    /// The vacant record that its own will replace.
    pub(super) replaces: Option<Bytes>,
    /// What an earlier copy left.
    pub(super) took_over: Option<Vacancy>,
    /// The token in `replaces`, if this copy wrote that record to bind the key.
    pub(super) bound_by: Option<Token>,
}

/// A transaction that has been lent out, until it is committed or rolled back.
pub(super) struct Lent<'a> {
    engine: &'a Engine,
    slot: &'a TransactionSlot,
    lease: Duration,
    since: Instant,
    time_limit: Option<Duration>,
    _place: Place,
}

/// Fails if the store or the options rule transactions out.
pub(super) fn check_setup(engine: &Engine, policy: &Policy) -> Result<(), Refusal> {
    if policy.on_crash == OnCrash::Refuse {
        return Err(telemetry::misconfigured(
            "a crash rolls `Tx` back and leaves nothing to refuse: remove `on_crash = \"refuse\"`",
        ));
    }
    if policy.on_store_error == OnStoreError::Run {
        return Err(telemetry::misconfigured(
            "`Tx` cannot run without its store: remove `on_store_error = \"run\"`",
        ));
    }
    engine.transactions().map(drop)
}

impl Engine {
    pub(super) fn transactions(&self) -> Result<&dyn TransactionalStore, Refusal> {
        self.store.transactions().ok_or_else(|| {
            telemetry::misconfigured(
                "`Tx` needs PostgreSQL, MySQL or SQLite: give `Idempotency::new` the store of the \
                 `Tx`'s own driver, and pass on `Store::transactions` in a store that wraps it",
            )
        })
    }

    /// Waits for a turn at a transaction.
    pub(super) async fn queue_for_transaction(
        &self,
        priority: Priority,
        caller: Caller,
    ) -> Result<Place, StoreError> {
        let Some(admission) = self.store.admission() else { return Ok(Place::UNLIMITED) };
        admission
            .transactions
            .enter(priority, caller, detach::held_bytes())
            .await
            .map_err(|why| StoreError::Busy(why.into()))
    }

    /// The same for a step. Its handler has started, so it is not dropped with its client. But
    /// while it queues as new it has had no effect, and it then waits only as long as its client.
    pub(super) async fn transaction_place(
        &self,
        priority: Priority,
        caller: Caller,
    ) -> Result<Place, StoreError> {
        tokio::select! {
            biased;
            place = self.queue_for_transaction(priority, caller) => place,
            () = detach::until_caller_leaves(), if priority == Priority::New => {
                Err(StoreError::Busy(TurnedAway::CallerLeft.into()))
            }
        }
    }

    /// Begins a transaction for a caller that has its place. Each try may wait for the app's pool
    /// for as long as that lets it.
    pub(super) async fn begin(
        &self,
        hold: Option<Hold>,
        lease: Duration,
        priority: Priority,
    ) -> Result<Begun, StoreError> {
        let store = self.transactions().map_err(|refusal| StoreError::Rejected(refusal.into()))?;
        let (_timer, started) = (StoreTimer::start("begin"), Instant::now());
        let pool_wait =
            self.store.admission().map_or(Duration::ZERO, |it| it.transactions.patience());
        let mut backoff = calls::RESENDS;
        loop {
            let begun =
                timeout(pool_wait + self.store_timeout, store.begin(hold.clone(), lease)).await;
            let error = match begun.unwrap_or_else(|_| Err(self.timed_out())) {
                Ok(begun) => return Ok(begun),
                Err(error) => error,
            };
            let (pause, limit) = match error {
                StoreError::Busy(_) => (backoff.pause(), self.patience(priority)),
                _ => (backoff.pause(), self.store_timeout * 3 / 4),
            };
            if !calls::is_transient(&error) || started.elapsed() + pause >= limit {
                return Err(error);
            }
            sleep(pause).await;
        }
    }

    /// Begins a transaction that holds the task's key, after waiting for a place if it has none.
    pub(super) async fn try_key(
        &self,
        task: &Task,
        replaces: Option<Bytes>,
        place: Option<Place>,
    ) -> Result<Try, StoreError> {
        let (id, admission) = (task.id(), self.store.admission());
        let place = match place {
            Some(place) => place,
            None if admission.is_some_and(|it| it.transactions.is_full_and_holds(id)) => {
                return Ok((Begun::Locked, None));
            }
            None => self.queue_for_transaction(Priority::New, task.caller()).await?,
        };
        let begun =
            self.begin(Some(Hold { id, replaces }), task.policy.lease, Priority::New).await?;
        Ok((begun, Some(place)))
    }

    /// Begins a transaction for a step.
    pub(super) async fn open_transaction(
        &self,
        lease: Duration,
        priority: Priority,
        caller: Caller,
    ) -> Result<Opened, Refusal> {
        self.open_without_key(self.transaction_place(priority, caller), lease, priority).await
    }

    async fn open_without_key(
        &self,
        place: impl Future<Output = Result<Place, StoreError>>,
        lease: Duration,
        priority: Priority,
    ) -> Result<Opened, Refusal> {
        self.transactions()?;
        let open = async {
            let place = place.await?;
            match self.begin(None, lease, priority).await? {
                Begun::Open(transaction) => Ok(Opened { transaction, place }),
                _ => Err(StoreError::Rejected("it reported a conflict over no key".into())),
            }
        };
        open.await.map_err(|error| calls::refusal("the handler's transaction", error))
    }
}

impl Held {
    pub(super) async fn run<W: Work>(
        self,
        engine: &Engine,
        task: &Task,
        work: W,
    ) -> Result<W::Output, Refusal> {
        let slot = work.transaction().ok_or(Refusal::Misconfigured)?;
        let lent = Lent::new(engine, &slot, self.opened, task.policy.lease).await?;
        let start = Start::keyed(task, self.took_over.is_some());
        let (mut output, ending) = lent.run(&task.policy, work, start).await?;
        let transaction = lent.recall()?;
        let commit = |record| Commit {
            what: Committed::Record {
                id: task.id(),
                record,
                lifetime: task.policy.ttl,
                replaces: self.replaces,
            },
            undo_writes: ending != Ending::Effective,
        };
        if ending.is_stored() {
            let answer = output.capture(engine.writer(task)).await;
            lent.commit(transaction, Some(commit(answer))).await?;
            return Ok(output);
        }
        let has_effects = output.may_have_effects();
        let vacant = match (self.bound_by, decide::release(task, self.took_over, has_effects)) {
            (Some(token), Vacancy::Open) => Some((Vacancy::Open, token)),
            // The copy that bound the key may still wait for its transaction. New bytes tell it
            // that another has run, so that it does not open the key.
            (None, _)
                if has_effects
                    && decide::is_bound(self.took_over)
                    && task.policy.correction == Correction::Allow =>
            {
                Some((Vacancy::Released, Token::random()))
            }
            _ => None,
        };
        match vacant {
            // Under the key's lock, or it could change the record of the next copy in mid-run. If
            // this fails, the key just stays bound.
            Some((vacancy, token)) => {
                let record = engine.writer(task).vacant(vacancy, token, &Progress::Plain);
                let _ = lent.commit(transaction, Some(commit(record))).await;
            }
            None => lent.roll_back(transaction).await,
        }
        Ok(output)
    }
}

/// Gives a request that has no key an ordinary transaction, which ends by the same rules.
pub(crate) async fn run_keyless<W: Work>(
    engine: &Engine,
    policy: &Policy,
    caller: Caller,
    work: W,
    slot: Arc<TransactionSlot>,
) -> Result<W::Output, Refusal> {
    check_setup(engine, policy)?;
    let place = engine.queue_for_transaction(Priority::New, caller);
    let opened = engine.open_without_key(place, policy.lease, Priority::New).await?;
    let lent = Lent::new(engine, &slot, opened, policy.lease).await?;
    let (output, ending) = lent.run(policy, work, Start::KEYLESS).await?;
    match ending {
        Ending::Effective => lent.commit(lent.recall()?, None).await?,
        _ => lent.roll_back(lent.recall()?).await,
    }
    Ok(output)
}

impl<'a> Lent<'a> {
    pub(super) async fn new(
        engine: &'a Engine,
        slot: &'a TransactionSlot,
        Opened { transaction, place }: Opened,
        lease: Duration,
    ) -> Result<Self, Refusal> {
        let time_limit = transaction.time_limit();
        let lent = Self { engine, slot, lease, since: Instant::now(), time_limit, _place: place };
        if slot.fill(transaction) {
            return Ok(lent);
        }
        lent.abort().await;
        Err(telemetry::misconfigured(format_args!(
            "the store lends another driver's transactions than `{}`: take the `Tx` that belongs \
             to the store",
            slot.handle_name
        )))
    }

    async fn run<W: Work>(
        &self,
        policy: &Policy,
        work: W,
        start: Start,
    ) -> Result<(W::Output, Ending), Refusal> {
        let mut output =
            match self.in_time(AssertUnwindSafe(work.run(start)).catch_unwind()).await? {
                Ok(output) => output,
                Err(panic) => {
                    self.abort().await;
                    resume_unwind(panic)
                }
            };
        let ending = output.ending(policy.keep);
        if ending == Ending::Disowned {
            self.abort().await;
            return Err(telemetry::misconfigured(
                "`Keep::Never` undoes the writes of `Tx`, so the response cannot report success: \
                 give it an error status, or say with `Keep::RollBack` that the status is meant",
            ));
        }
        Ok((output, ending))
    }

    /// Drops `work` and rolls back if it outlasts the transaction's time limit.
    pub(super) async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        let Some(lease) = self.time_limit else { return Ok(work.await) };
        let finished = timeout(lease, work).await;
        if let Ok(output) = finished {
            return Ok(output);
        }
        self.abort().await;
        tracing::error!(
            ?lease,
            "the handler was stopped, since its transaction kept other writers waiting for \
             `lease`: raise `lease`, or move slow calls out of `Tx`"
        );
        Err(Refusal::StoreUnavailable)
    }

    pub(super) fn recall(&self) -> Result<Box<dyn Transaction>, Refusal> {
        self.slot.recall().ok_or_else(|| {
            telemetry::misconfigured(
                "`Tx` was kept past the handler's end, so nothing was committed: do not move it \
                 into a task or a response",
            )
        })
    }

    /// A commit is never sent twice. If its reply is lost, the client's retry finds out what
    /// happened.
    pub(super) async fn commit(
        &self,
        transaction: Box<dyn Transaction>,
        record: Option<Commit>,
    ) -> Result<(), Refusal> {
        let _timer = StoreTimer::start("commit");
        self.end(transaction.commit(record)).await.map_err(|error| match error {
            StoreError::Violation(cause) => telemetry::writes_rejected(cause),
            error => telemetry::commit_failed(error),
        })
    }

    /// Awaited, so that the key is free before the response leaves. If it fails, the transaction
    /// ends with its connection or its idle timeout.
    pub(super) async fn roll_back(&self, transaction: Box<dyn Transaction>) {
        let _ = self.end(transaction.rollback()).await;
    }

    pub(super) async fn abort(&self) {
        if let Some(transaction) = self.slot.recall() {
            self.roll_back(transaction).await;
        }
    }

    async fn end(
        &self,
        end: impl Future<Output = Result<(), StoreError>>,
    ) -> Result<(), StoreError> {
        let (lease, open_for) = (self.lease, self.since.elapsed());
        let ended = timeout(self.engine.store_timeout, end).await;
        ended.unwrap_or_else(|_| Err(self.engine.timed_out())).inspect_err(|_| {
            // The driver reports only a broken link, and the handler may have swallowed even that.
            if open_for >= lease {
                tracing::error!(
                    ?lease,
                    ?open_for,
                    "the transaction was lost, as happens when it sits idle for `lease`: raise \
                     `lease`, or move slow calls out of `Tx`"
                );
            }
        })
    }
}
