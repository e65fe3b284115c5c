//! Lets a handler make its response of a saga's stored answer, as for a retry after a recovery.
//!
//! The handler runs without the key. `Steps::start` gives it the answer at once, and no step runs.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use super::{
    client::is_final,
    session::lacks_secret,
    slot::{Context, Rendering},
};
use crate::{
    engine::{Engine, Outcome, Output, Task, Work, attempt::Start},
    record::{State, ending::Unrendered},
    refusal::Refusal,
    store::{Condition, Priority, Put, Source},
};

pub(crate) async fn render<W: Work>(
    engine: &Arc<Engine>,
    task: &Task,
    answer: Unrendered,
    work: W,
) -> Outcome<W::Output> {
    let (Some(slot), Some(seed)) = (work.steps(), engine.secrets.unmask(task.id(), answer.seed))
    else {
        return Outcome::Refused(lacks_secret(task.id()));
    };
    let rendering = Arc::new(Rendering { seed, json: answer.json.clone(), is_read: false.into() });
    slot.bind(Context::Rendering(Arc::clone(&rendering)));
    let not_rendered = || {
        tracing::error!(
            id = %task.id(),
            "a retry did not get its saga's answer: let the handler reach `Steps::start`, with a \
             saga whose `Answer` reads what is stored"
        );
        Outcome::Refused(Refusal::ResponseNotStored {
            status: answer.ended.status(),
            location: None,
        })
    };
    let Ok(mut output) = slot.until_stopped(work.run(Start::seeded(seed, true))).await else {
        return not_rendered();
    };
    let remarks = output.remarks();
    match rendering.is_read.load(SeqCst) {
        false if remarks.is_success() || remarks.is_refusal() => not_rendered(),
        true if is_final(&mut output, &remarks, answer.ended, task) => {
            output.hold_back();
            let record = output.capture(engine.writer(task).ending(answer.ended)).await;
            let _ = replace(engine, task, answer, &record).await;
            Outcome::Rendered(output)
        }
        // A client would not retry a failure that is marked as a replay.
        true if !remarks.status.is_server_error() => Outcome::Rendered(output),
        _ => Outcome::Ran(output),
    }
}

/// Stores the response in the answer's place, so that later retries skip the handler. It does nothing
/// while the saga goes on.
async fn replace(
    engine: &Engine,
    task: &Task,
    answer: Unrendered,
    record: &Arc<[u8]>,
) -> Option<()> {
    let calls = engine.calls(Priority::Begun, task.caller());
    let found = calls.load(task.id(), Source::Primary).await.ok()??;
    (found.record.state == State::Unrendered(answer)).then_some(())?;
    let put =
        Put::new(task.id(), record, found.remaining).condition(Condition::Prefix(&found.bytes));
    calls.write(put).await.ok().map(drop)
}
