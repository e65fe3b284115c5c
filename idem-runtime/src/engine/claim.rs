//! Gets a key, or learns why not.
//!
//! A read may be served by a standby that lags. So only the reply to a write starts a handler, or
//! declares that an earlier one crashed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    Engine, Task,
    decide::{self, Decision},
    lease::Lease,
    owner::Owner,
    transaction::{Held, slot::TransactionSlot},
    withdraw::withdraw,
};
use crate::{
    record::{self, Answer, Record, Token, Unreadable, Vacancy, step::Generation},
    refusal::Refusal,
    store::{Begun, Entry, Hold, Priority, Put, Source, StoreError, TransactionalStore, Write},
    telemetry,
};

/// A round is lost only when another copy changed the record, so after a few the key is busy.
const ROUNDS: usize = 4;

/// What holds a key while its handler runs.
#[derive(Clone, Copy)]
pub(super) enum Means<'a> {
    /// A running record, which its owner renews.
    Lease,
    /// A lease whose token keeps the generation of the owner before it, and so finds its steps.
    Steps,
    /// An open transaction, which leaves no trace if it rolls back.
    Transaction {
        store: &'a dyn TransactionalStore,
        slot: &'a TransactionSlot,
        /// Whether a record must first bind the key to its request. A call to another service
        /// outlives a rollback, and a changed retry would repeat it under a new downstream key.
        binds: bool,
    },
}

pub(super) enum Claim<'a> {
    Won(Owner<'a>),
    Held(Held<'a>),
    Replay(Answer),
    Refused(Refusal),
    /// The store failed before it showed any sign of an earlier copy.
    StoreDown,
}

/// One request's tries at a key. If it is dropped while one is in doubt, that is withdrawn.
struct Claimant<'a> {
    engine: &'a Arc<Engine>,
    task: &'a Task,
    means: Means<'a>,
    token: Token,
    /// The generation that `token` has from an earlier owner.
    inherited: Option<Generation>,
    /// What the latest takeover was to replace.
    vacancy: Option<Vacancy>,
    /// A send may have landed, or may land yet, with nobody to run the handler.
    in_doubt: AtomicBool,
    /// The store has shown that it is up, so no error counts as an outage any more.
    is_up: AtomicBool,
}

enum Reply<'a> {
    Written,
    Held(Held<'a>),
    /// This record is in the way, with its remaining lifetime if the store has said.
    Blocked(Bytes, Option<Duration>),
    /// The matter is settled without a record to take over.
    Decided(Decision),
}

pub(super) fn claim<'a>(
    engine: &'a Arc<Engine>,
    task: &'a Task,
    means: Means<'a>,
) -> impl Future<Output = Claim<'a>> {
    claim_from(engine, task, means, None)
}

/// Claims an operation that has steps, only if nobody has touched it since its record was `seen`.
pub(super) fn take_over<'a>(
    engine: &'a Arc<Engine>,
    task: &'a Task,
    seen: Bytes,
    vacancy: Vacancy,
) -> impl Future<Output = Claim<'a>> {
    claim_from(engine, task, Means::Steps, Some((seen, vacancy)))
}

async fn claim_from<'a>(
    engine: &'a Arc<Engine>,
    task: &'a Task,
    means: Means<'a>,
    seen: Option<(Bytes, Vacancy)>,
) -> Claim<'a> {
    let (token, in_doubt, is_up) = (Token::random(), false.into(), false.into());
    let (vacant, vacancy) = seen.unzip();
    let mut claimant =
        Claimant { engine, task, means, token, inherited: None, vacancy, in_doubt, is_up };
    let claim = claimant.rounds(vacant).await;
    // The handler's own record, or an answer, is in the way of any send that lands late.
    if let Claim::Won(_) | Claim::Replay(_) = claim {
        claimant.in_doubt.store(false, Relaxed);
    }
    claim
}

impl<'a> Claimant<'a> {
    /// A takeover replaces the very bytes of `vacant`, so it fails if their owner has renewed since.
    async fn rounds(&mut self, mut vacant: Option<Bytes>) -> Claim<'a> {
        let Self { engine, task, .. } = *self;
        let call = if let Means::Transaction { .. } = self.means { "begin" } else { "write" };
        let rounds = if vacant.is_some() { 1 } else { ROUNDS };
        // A running record whose lease a read has shown to be over.
        let mut lapsed: Option<Bytes> = None;
        let sent = Instant::now();

        for _ in 0..rounds {
            let replaces = vacant.take();
            let token = self.token_to_replace(replaces.as_deref());
            let reply = engine.call(call, || self.send(replaces.as_ref())).await;
            let (mut decision, found) = match reply {
                Ok(Reply::Written) => (Decision::Own, Bytes::new()),
                Ok(Reply::Held(held)) => return Claim::Held(held),
                Ok(Reply::Blocked(found, remaining)) => {
                    let is_lapsed = lapsed.as_ref() == Some(&found);
                    let remaining = remaining.or(is_lapsed.then_some(Duration::ZERO));
                    (judge(engine, task, token, found.clone(), remaining), found)
                }
                Ok(Reply::Decided(decision)) => (decision, Bytes::new()),
                Err(error) => return self.failed(error),
            };
            self.is_up.store(true, Relaxed);
            if let Decision::AskClock = decision {
                decision = match Box::pin(engine.read(task.id, Source::Any)).await {
                    Ok(Some(entry)) if entry.record == found => {
                        judge(engine, task, token, entry.record, Some(entry.remaining))
                    }
                    Ok(_) => continue,
                    Err(error) => return self.failed(error),
                };
                // This is final for the client, so a write must meet the same record once more.
                if let Decision::Refuse(Refusal::OutcomeUnknown) = decision {
                    lapsed = Some(found);
                    continue;
                }
            }
            match decision {
                Decision::Own => return self.confirm(sent, replaces.and(self.vacancy)).await,
                Decision::TakeOver(vacancy) => {
                    (vacant, self.vacancy) = (Some(found), Some(vacancy))
                }
                Decision::Replay(answer) => return Claim::Replay(answer),
                Decision::Refuse(refusal) => return Claim::Refused(refusal),
                Decision::AskClock => break,
            }
        }
        Claim::Refused(Refusal::InProgress)
    }

    fn token_to_replace(&mut self, record: Option<&[u8]>) -> Token {
        let generation = record.and_then(record::owner).map(Token::generation);
        if matches!(self.means, Means::Steps) && generation != self.inherited {
            // The old token is never used again, so its withdrawal cannot hit this claim.
            if self.in_doubt.swap(false, Relaxed) {
                withdraw(self.engine, self.task, self.token, self.inherited.and(self.vacancy));
            }
            let token = Token::random();
            self.token = generation.map_or(token, |generation| token.in_generation(generation));
            self.inherited = generation;
        }
        self.token
    }

    async fn send(&self, replaces: Option<&Bytes>) -> Result<Reply<'a>, StoreError> {
        let reply = match self.means {
            Means::Lease | Means::Steps => self.write_running(replaces).await,
            Means::Transaction { store, slot, binds } => {
                Box::pin(self.begin(store, slot, binds, replaces)).await
            }
        };
        match reply {
            Err(refused @ (StoreError::ReadOnly(_) | StoreError::Full)) => {
                Box::pin(self.read_instead(refused)).await
            }
            reply => reply,
        }
    }

    async fn write_running(&self, replaces: Option<&Bytes>) -> Result<Reply<'a>, StoreError> {
        let Task { id, fingerprint, policy, .. } = self.task;
        let running = record::running(self.token, *fingerprint, policy.ttl, 0);
        let (lifetime, replaces) = (policy.ttl + policy.lease, replaces.map(AsRef::as_ref));
        let was_in_doubt = self.in_doubt.load(Relaxed);
        // Set first, since a deadline drops this future without a reply.
        self.in_doubt.store(true, Relaxed);
        let written = self
            .engine
            .store
            .write(claiming(self.task, Put::new(*id, &running, lifetime), replaces))
            .await;
        if !written.as_ref().is_err_and(StoreError::may_have_taken_effect) {
            self.in_doubt.store(was_in_doubt, Relaxed);
        }
        Ok(match written? {
            Write::Done => Reply::Written,
            Write::Missing => Reply::Decided(Decision::Refuse(Refusal::InProgress)),
            Write::Blocked(found) => Reply::Blocked(found, None),
        })
    }

    async fn begin(
        &self,
        store: &dyn TransactionalStore,
        slot: &'a TransactionSlot,
        binds: bool,
        vacant: Option<&Bytes>,
    ) -> Result<Reply<'a>, StoreError> {
        let Task { id, fingerprint, policy, .. } = *self.task;
        let mut replaces = vacant.cloned();
        let took_over = vacant.and(self.vacancy);
        let mut bound_by = None;
        if binds && !decide::is_bound(took_over) {
            // Only a commit changes it afterwards, since that of whichever copy runs must replace it.
            let binding = record::vacant(Vacancy::Released, self.token, fingerprint);
            let (lifetime, open) = (policy.ttl + policy.lease, vacant.map(AsRef::as_ref));
            match self
                .engine
                .store
                .write(claiming(self.task, Put::new(id, &binding, lifetime), open))
                .await?
            {
                Write::Blocked(found) if *found != *binding => {
                    return Ok(Reply::Blocked(found, None));
                }
                _ => (replaces, bound_by) = (Some(Bytes::from_owner(binding)), Some(self.token)),
            }
        }
        let hold = Hold { id, replaces: replaces.clone() };
        Ok(match store.begin(Some(hold), policy.lease).await? {
            Begun::Open(transaction) => {
                Reply::Held(Held { transaction, slot, replaces, took_over, bound_by })
            }
            Begun::Locked => Reply::Decided(Decision::Refuse(Refusal::InProgress)),
            Begun::Found(entry) => Reply::Blocked(entry.record, Some(entry.remaining)),
        })
    }

    /// Lets replays go on while the store takes no new keys.
    async fn read_instead(&self, refused: StoreError) -> Result<Reply<'a>, StoreError> {
        // A full store counts as down, but only for a key that it is known not to have.
        let was_up = self.is_up.swap(true, Relaxed);
        let Some(entry) = self.engine.store.read(self.task.id, Source::Any).await? else {
            self.is_up.store(was_up || !matches!(refused, StoreError::Full), Relaxed);
            return Err(refused);
        };
        if entry.record.starts_with(&self.token.prefix()) {
            return Err(refused);
        }
        judge_read(self.engine, self.task, entry).map(Reply::Decided).ok_or(refused)
    }

    /// Takes up a claim that has landed, no earlier than `sent`.
    async fn confirm(&self, sent: Instant, took_over: Option<Vacancy>) -> Claim<'a> {
        let Self { engine, task, token, .. } = *self;
        let mut lease = Lease::new(task, token, sent);
        // A slow reply may have used up the lease, and another copy may be running by now.
        if lease.is_due() {
            self.in_doubt.store(true, Relaxed);
            match Box::pin(lease.confirm(engine, task)).await {
                Ok(true) => {}
                Ok(false) => return Claim::Refused(Refusal::InProgress),
                Err(error) => return self.failed(error),
            }
        }
        Claim::Won(Owner::new(engine, task, lease, took_over))
    }

    fn failed(&self, error: StoreError) -> Claim<'a> {
        // A store that refuses the call or the login is up. It would go on refusing, and leave
        // every request unprotected.
        let is_up =
            self.is_up.load(Relaxed) || !(error.is_outage() || matches!(error, StoreError::Full));
        let refusal = telemetry::unavailable(self.task.id, error);
        if is_up { Claim::Refused(refusal) } else { Claim::StoreDown }
    }
}

impl Drop for Claimant<'_> {
    fn drop(&mut self) {
        if self.in_doubt.load(Relaxed) {
            withdraw(self.engine, self.task, self.token, self.vacancy);
        }
    }
}

fn claiming<'a>(task: &Task, put: Put<'a>, replaces: Option<&'a [u8]>) -> Put<'a> {
    replaces.map_or(put, |vacant| put.condition(task.owned_by(vacant)).priority(Priority::Begun))
}

/// Opens a record. If it is for the task's request, it gets the task's form of that fingerprint.
fn open(engine: &Engine, task: &Task, found: Bytes) -> Result<Record, Unreadable> {
    let mut record = engine.open(task.id, found)?;
    if engine.secrets.is_earlier_form(task.id, task.plain_fingerprint, record.fingerprint) {
        record.fingerprint = task.fingerprint;
    }
    Ok(record)
}

/// A record that cannot be read is never taken for an absent one.
fn judge(
    engine: &Engine,
    task: &Task,
    token: Token,
    found: Bytes,
    remaining: Option<Duration>,
) -> Decision {
    match open(engine, task, found) {
        Ok(record) => decide::claim(task, token, record, remaining),
        Err(unreadable) => Decision::Refuse(telemetry::unavailable(task.id, unreadable)),
    }
}

/// The replay or refusal that a read alone justifies, if there is one.
pub(super) fn judge_read(engine: &Engine, task: &Task, found: Entry) -> Option<Decision> {
    match open(engine, task, found.record) {
        Ok(record) => decide::from_read(task, record, found.remaining),
        Err(unreadable) => Some(Decision::Refuse(telemetry::unavailable(task.id, unreadable))),
    }
}
