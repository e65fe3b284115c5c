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
    engine::{Engine, Outcome, Output, Task, Work, attempt::Start, key::LiveKey},
    record::{State, Writer, ending::Unrendered},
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
    let info = output.info();
    match rendering.is_read.load(SeqCst) {
        false if info.is_success() || info.is_refusal() => not_rendered(),
        true if is_final(&mut output, &info, answer.ended, task) => {
            output.hold_back();
            let _ = replace(engine, task, answer, &mut output).await;
            Outcome::Rendered(output)
        }
        // A client would not retry a failure that is marked as a replay.
        true if !info.status.is_server_error() => Outcome::Rendered(output),
        _ => Outcome::Ran(output),
    }
}

/// Stores the response in the answer's place, so that later retries skip the handler. It does nothing
/// while the saga goes on.
async fn replace(
    engine: &Engine,
    task: &Task,
    answer: Unrendered,
    output: &mut impl Output,
) -> Option<()> {
    let calls = engine.calls(Priority::Begun, task.caller());
    let found = LiveKey::read(calls, task.id(), Source::Primary).await.ok()??;
    let writer = engine.writer(task).ending(answer.ended);
    (found.record.state == State::Unrendered(answer)).then_some(())?;
    let saga_answer = found.record.saga_answer.as_deref();
    let record = &output.capture(Writer { saga_answer, ..writer }).await;
    let put =
        Put::new(task.id(), record, found.remaining).condition(Condition::Prefix(&found.bytes));
    calls.write(put).await.ok().map(drop)
}
