//! Begins an operation under a key that earlier operations may have used.
//!
//! Its downstream keys must differ from theirs, or a provider would take its charge for a repeat. Yet
//! they must be the same as before if the store has lost everything. So they are made from the request
//! and an **epoch**, which counts the key's earlier operations.
//!
//! Nearly every key is new. So the epoch is taken for zero, and is looked up only if the store refuses
//! to begin with that.

use std::time::Duration;

use super::{session::Session, slot::Stop};
use crate::{
    engine::{
        attempt,
        calls::refusal,
        legacy,
        operations::{
            state::{OperationState, load_unopened},
            unix_millis,
            write::{Change, WriteId},
        },
    },
    record::{
        ending::{Ended, Ending},
        status::{self, End},
    },
    refusal::Refusal,
    store::{
        Priority, Source,
        operations::{Changed, Loaded, Which},
    },
    telemetry,
};

/// So long before an answer expires, its absence already counts as its end and not as a loss.
const EXPIRY_LEAD: Duration = Duration::from_secs(1);

/// What a try knows of its key's earlier operations.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EarlierUse {
    Unknown,
    /// The same, and the app's code has been given a downstream key as if there were none.
    Assumed,
    Known,
}

/// Gives a new operation its downstream keys, before its handler starts.
pub(super) async fn prepare(session: &Session, takes_attempt: bool) -> Result<(), Stop> {
    let (hold, Some(key)) = (&session.hold, &session.hold.key) else { return Ok(()) };
    set_epoch(session, 0);
    // An `Attempt` cannot change once its handler has it, and a key that was used may have a past.
    if takes_attempt || key.took_over.is_some() || legacy::may_have_used_keys(hold.calls()).await? {
        Box::pin(follow_earlier_use(session)).await?;
    }
    if let Some(entries) = legacy::inherit(hold).await? {
        let plan = |state: &OperationState| Change::to(&state.status).with(entries.clone());
        session.as_owner(hold.write(hold.calls(), WriteId::random(), plan).await)?;
        hold.state.lock().adopt(&hold.engine);
    }
    Ok(())
}

/// Makes the operation's first write.
pub(super) async fn begin(
    session: &Session,
    plan: impl Fn(&OperationState) -> Change,
) -> Result<(), Stop> {
    let (engine, hold) = (session.engine(), &session.hold);
    // New operations must not pile up work that can no longer be refused.
    let queue = engine.store.admission().map(|admission| &admission.transactions);
    if queue.is_some_and(|queue| queue.is_behind_on_begun_work()) {
        let turn = engine.transaction_place(Priority::New, hold.task.caller());
        turn.await.map_err(|error| refusal(session.id(), error))?;
    }
    hold.change(|status, _| status.origin.began_at = unix_millis());
    let mut written = hold.write(hold.calls(), WriteId::random(), &plan).await;
    let earlier_use = session.this_try.lock().earlier_use;
    if matches!(written, Ok(Changed::Conflict)) && earlier_use != EarlierUse::Known {
        let assumed = session.seed()?;
        Box::pin(follow_earlier_use(session)).await?;
        if earlier_use == EarlierUse::Assumed && session.seed()? != assumed {
            // The retry finds the key released, and so looks first.
            return Err(Refusal::TryAgain { after: Duration::ZERO }.into());
        }
        written = hold.write(hold.calls(), WriteId::random(), &plan).await;
    }
    Ok(session.as_owner(written)?)
}

async fn follow_earlier_use(session: &Session) -> Result<(), Stop> {
    let (calls, key) = (session.hold.calls(), session.id());
    let latest = load_unopened(calls, Which::Key(key), Source::Primary).await?;
    if latest.is_some() {
        // It is no earlier operation if a retry has taken the key from us since, and has begun it.
        session.renew().await?;
    }
    let number = latest.as_ref().map_or(0, |latest| latest.stored.position.id.number + 1);
    let epoch = latest.map(|latest| epoch_after(session, latest)).transpose()?;
    let earlier_epoch = match session.hold.task.derived {
        true => 0,
        false => legacy::next_epoch(calls, key, epoch.is_some()).await?,
    };
    set_epoch(session, epoch.unwrap_or(0).max(earlier_epoch));
    session.with(|this_try, state| {
        (this_try.earlier_use, state.id.number) = (EarlierUse::Known, number)
    });
    Ok(())
}

/// The epoch that follows the key's `latest` operation. The key was free, so that must have ended,
/// and its answer must have expired. Otherwise the store has lost the key's record.
fn epoch_after(session: &Session, latest: Loaded) -> Result<u32, Stop> {
    let (engine, has_ended) = (session.engine(), status::is_history(&latest.stored.body));
    let latest = match OperationState::open(engine, latest) {
        Ok(latest) => latest,
        // It was sealed with a key that has been retired since.
        Err(_) if has_ended => return Ok(rand::random::<u32>() / 2),
        Err(unreadable) => return Err(telemetry::unavailable(session.id(), unreadable).into()),
    };
    let Some(history) = latest.status.history() else {
        tracing::error!(id = %session.id(), "the store has lost the key of an unfinished operation, so it is written again");
        return Err(Stop::KeyWasLost(latest.writer(engine).operation(latest.id.number)));
    };
    let lead = (history.answer_until.saturating_sub(history.at) / 2).min(EXPIRY_LEAD);
    match history.end {
        End::Discarded => Ok(latest.status.origin.epoch),
        End::Reached(how) if latest.age() + lead < history.answer_until => {
            tracing::error!(id = %session.id(), "the store has lost the answer of an operation that has ended");
            let status = Ended { how, cause: None }.status();
            Err(Stop::Failed(match how {
                Ending::Undone => Refusal::Undone,
                _ => Refusal::ResponseNotStored { status, location: None },
            }))
        }
        End::Reached(_) | End::Dropped => Ok(latest.status.origin.epoch.wrapping_add(1)),
    }
}

fn set_epoch(session: &Session, epoch: u32) {
    let task = &session.hold.task;
    session.hold.change(|status, _| {
        let origin = &mut status.origin;
        let seed = match origin.is_inherited {
            true => attempt::inherited_seed(task, origin.generation),
            false => attempt::steps_seed(task, origin.generation, epoch),
        };
        (origin.epoch, origin.seed) = (epoch, Some(session.engine().secrets.mask(task.id(), seed)));
    });
}
