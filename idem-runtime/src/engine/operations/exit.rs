//! How an owner leaves an operation: ended, or released for a retry, the scheduler or a person.

use std::{
    panic::resume_unwind,
    pin::Pin,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use super::{
    due,
    hold::Hold,
    state::OperationState,
    write::{Change, WriteId},
};
use crate::{
    engine::{
        decide,
        holder::Holder,
        owner::{Owner, hold_while},
        pending_write::LastRecord,
        policy::SHORTEST,
    },
    record::{
        Progress, Token, Vacancy,
        ending::Ending,
        status::{End, Origin},
    },
    store::{
        Priority, StoreError, Write,
        operations::{Changed, KeyRecord},
    },
};

pub(crate) const HUNG: &str = "It hung, and was dropped.";

pub(crate) enum Exit {
    /// The operation ends, and this is its key's last record.
    End(End, Arc<[u8]>),
    /// `may_have_effects` is for what the handler did outside its steps.
    Release { may_have_effects: bool },
    /// The response is stored, and this owner goes on to the next phase if it gets a turn.
    GoOn,
    /// The text is for an operator.
    Crash(&'static str),
    /// A parked operation's time is up.
    Drop,
}

/// What an owner's last write is to do with its record.
#[derive(Clone, Copy)]
pub(crate) struct Leaving {
    write: WriteId,
    /// Without an end, the record is what the key becomes if the operation turns out to have had no effect.
    end: Option<End>,
}

impl Exit {
    pub(crate) const RELEASE: Self = Self::Release { may_have_effects: true };

    pub(super) fn last_record(self, hold: &Hold) -> LastRecord<Leaving> {
        let (task, writer) = (&hold.task, hold.engine.writer(&hold.task));
        let last = |end, bytes, lifetime| LastRecord {
            bytes,
            lifetime,
            intent: Leaving { write: WriteId::random(), end },
        };
        let vacancy = match self {
            Self::End(end, record) => return last(Some(end), record, task.policy.ttl),
            Self::Drop => {
                let open = writer.vacant(Vacancy::Open, Token::random(), &Progress::Plain);
                return last(Some(End::Dropped), open, SHORTEST);
            }
            Self::Crash(message) => {
                let state = &mut *hold.state.lock();
                state.status.note_crash(message, state.age(), &state.log);
                Vacancy::Crashed
            }
            Self::GoOn => Vacancy::Released,
            Self::Release { may_have_effects } => match &hold.key {
                Some(key) => decide::release(task, key.took_over, may_have_effects),
                None => Vacancy::Released,
            },
        };
        if let Some(LastRecord { bytes, lifetime, .. }) =
            hold.key.as_ref().map(|it| it.vacant(vacancy))
        {
            return last(None, bytes, lifetime);
        }
        let Origin { generation, is_inherited, .. } = hold.state.lock().status.origin;
        let progress = Progress::Unbegun { generation, is_inherited };
        last(None, writer.vacant(vacancy, Token::random(), &progress), task.policy.ttl)
    }
}

/// Renews the lease while `turn` runs, and then leaves as that says. Also says whether the store is
/// known to have that.
///
/// `turn` is boxed because a debug build copies a future onto the stack in each caller that holds it.
pub(crate) async fn hold_and_leave<T>(
    mut owner: Owner<Hold>,
    turn: Pin<Box<impl Future<Output = (Exit, T)>>>,
) -> (T, bool) {
    let hold = Arc::clone(&owner.holder);
    let (exit, value) = match hold_while(&*hold, turn).await {
        Ok((Exit::GoOn, value)) => {
            due::go_on(owner);
            return (value, true);
        }
        Ok((exit, value)) => (exit, Ok(value)),
        Err(panic) => (Exit::Crash("It panicked."), Err(panic)),
    };
    let patience = hold.engine.patience(Priority::Outcome);
    let is_written = owner.settle(exit.last_record(&hold), patience).await;
    drop(owner);
    (value.unwrap_or_else(|panic| resume_unwind(panic)), is_written)
}

/// Sends an owner's last write once.
pub(super) async fn send(hold: Arc<Hold>, last: LastRecord<Leaving>) -> Result<Write, StoreError> {
    let calls = hold.engine.calls(Priority::Outcome, hold.task.caller()).sending_once();
    let is_stored = hold.state.lock().is_stored();
    if let Some(key) = hold.key.as_ref().filter(|_| !is_stored) {
        let LastRecord { bytes, lifetime, .. } = last.clone();
        let written = key.send(&LastRecord { bytes, lifetime, intent: () }).await?;
        let is_blocked = matches!(&written, Write::Blocked(found) if **found != *last.bytes);
        if !is_blocked || !hold.is_stored_after_all(calls).await? {
            return Ok(written);
        }
    }
    let written = hold.write(calls, last.intent.write, |state| plan(&hold, state, &last)).await?;
    Ok(if written == Changed::Done { Write::Done } else { Write::Missing })
}

fn plan(hold: &Hold, state: &OperationState, last: &LastRecord<Leaving>) -> Change {
    let record = KeyRecord { record: Arc::clone(&last.bytes), lifetime: last.lifetime };
    let end = match last.intent.end {
        Some(End::Reached(Ending::Finished) | End::Dropped) if state.status.must_undo() => None,
        None if !state.has_begun() => Some(End::Discarded),
        end => end,
    };
    if let Some(end) = end {
        return state.ending(&hold.engine, end, record, None);
    }
    let mut status = state.status.clone();
    hold.is_overruled.fetch_or(status.release(state.age()), SeqCst);
    Change::to(&status)
}
