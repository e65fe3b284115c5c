//! The transaction of a `commit` step, which also stores the step's checkpoint.

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    injector::Moment,
    slot::Stop,
    step::{NewStep, misused},
};
use crate::{
    engine::{
        holder::Holder,
        transaction::{Lent, slot::TransactionSlot},
    },
    record::checkpoint::ValueSource,
    refusal::Refusal,
    store::{Commit, Committed, Priority},
};

pub(super) async fn begin<'a>(
    step: &NewStep<'a>,
    transaction: &'a TransactionSlot,
) -> Result<Lent<'a>, Stop> {
    let session = step.session;
    let (engine, task) = (session.engine(), &session.hold.task);
    engine.transactions()?;
    step.prepare().await?;
    let priority = if session.has_begun() { session.hold.priority() } else { Priority::New };
    let queued_at = Instant::now();
    let opened = engine.open_transaction(task.policy.lease, priority, task.caller()).await;
    session.hold.change(|status, _| status.discount(queued_at.elapsed()));
    let lent = Lent::new(engine, transaction, opened?, task.policy.lease).await?;
    if let Err(stop) = session.check_may_go_on() {
        lent.abort().await;
        return Err(stop);
    }
    session.with(|this_try, state| {
        state.status.in_phase.rolled_back.insert(this_try.names.stored(step.name));
    });
    Ok(lent)
}

pub(super) async fn finish(
    step: &NewStep<'_>,
    lent: Lent<'_>,
    json: Result<Bytes, String>,
    undo_writes: bool,
) -> Result<(), Stop> {
    let NewStep { slot, session, name, .. } = *step;
    let json =
        json.map_err(|fault| misused(session, name, fault + ", so its writes are undone").into());
    let checked = json.and_then(|json| {
        session.pass(name, Moment::BeforeCheckpoint)?;
        Ok(json)
    });
    let json = match checked {
        Ok(json) => json,
        Err(stop) => {
            lent.abort().await;
            return Err(stop);
        }
    };
    let source = if undo_writes { ValueSource::RolledBack } else { ValueSource::Ran };
    let (transaction, entry) = (lent.recall()?, step.entry(Some(json), source));
    let commit = |checkpoint| {
        lent.commit(
            transaction,
            Some(Commit { what: Committed::Checkpoint(checkpoint), undo_writes }),
        )
    };
    let committed = slot.uncancellable(session.hold.commit(entry, commit)).await;
    drop(lent);
    if let Err(refusal) = committed {
        // The fence of a request to undo fails a commit, and is no fault of the store. A renewal
        // reads that request.
        let is_ours = refusal == Refusal::StoreUnavailable
            && matches!(slot.uncancellable(session.hold.renew()).await, Ok(true));
        let is_fenced = is_ours && session.hold.change(|status, _| status.must_undo());
        return Err(if is_fenced { Stop::UndoRequested } else { refusal.into() });
    }
    session.this_try.lock().heard_at = Instant::now();
    step.after_checkpoint()
}
