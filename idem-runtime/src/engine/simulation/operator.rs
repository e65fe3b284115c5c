//! A person who looks at the unfinished operation, thinks for a while, and uses any verb.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::{
    handler::CLOSED,
    history::Mend,
    payment::RESOLVED,
    plan::{NEVER, STEPPED_KEY},
    world::{World, identity_of},
};
use crate::{
    engine::steps::mend::{MendError, Verb, mend},
    identity::Caller,
    record::{Answer, link::Note, status::Phase},
    store::{Priority, Source},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Resume,
    Undo,
    Resolve,
    /// Gives a value to a name that no step has.
    Mistype,
    /// Takes that value back.
    Withdraw,
    Close,
}

pub(super) async fn work_a_shift(world: Arc<World>) {
    for _ in 0..5 {
        world.sleep(world.with(|state| state.dice.pick(&[500, 2_000, 5_000, 8_000]))).await;
        let process = world.any_live_process();
        world.on(process, Box::pin(intervene(&world, process))).await;
    }
}

async fn intervene(world: &Arc<World>, process: usize) -> Option<()> {
    let (engine, id) = (world.engine(process), identity_of(STEPPED_KEY).id);
    let found = engine.calls(Priority::New, Caller::NOBODY).load(id, Source::Any).await;
    let seen = found.ok()??.snapshot(&engine)?;
    let (version, method) = (seen.version(), seen.status.phase);
    world.sleep(world.with(|state| state.dice.pick(&[0, 0, 1_000]))).await;
    let (choice, number) = world.with(|state| {
        use Choice::*;
        let last = state.history.mends.iter().rfind(|it| it.is_done != Some(false));
        // They resolve only a charge that the provider's dashboard shows, and that `run` waits for.
        let may_resolve = method == Phase::Forward
            && !state.history.charges.is_empty()
            && state.has_no_charge_on_its_way();
        let choices: &[_] = match last.map(|mend| mend.choice) {
            Some(Mistype) => &[Withdraw, Withdraw, Withdraw, Resume],
            _ => &[Resume, Resume, Undo, Undo, Resolve, Resolve, Mistype, Close],
        };
        let choice = match state.dice.pick(choices) {
            Resolve if !may_resolve => Resume,
            choice => choice,
        };
        let mend = Mend { choice, method, process, began: state.now, ended: NEVER, is_done: None };
        state.history.mends.push(mend);
        (choice, state.history.mends.len() - 1)
    });
    let value = Some(RESOLVED.to_string().into());
    let verb = match choice {
        Choice::Resume => Verb::Resume,
        Choice::Undo => Verb::Undo,
        Choice::Resolve => Verb::Resolve { step: "charge".into(), value },
        Choice::Mistype => Verb::Resolve { step: "Charge".into(), value },
        Choice::Withdraw => Verb::Resolve { step: "Charge".into(), value: None },
        Choice::Close => Verb::Close(Answer {
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            body: Bytes::from(format!(r#"[{CLOSED},""]"#)),
        }),
    };
    let note = Note {
        is_spent: false,
        at: 0,
        operator: "on call".into(),
        verb: String::new(),
        reason: String::new(),
    };
    let is_done = match mend(&engine, id, version, verb, note).await {
        Ok(()) => Some(true),
        Err(MendError::Store(_)) => None,
        Err(_) => Some(false),
    };
    world.with(|state| {
        let mend = &mut state.history.mends[number];
        (mend.ended, mend.is_done) = (state.now, is_done);
    });
    Some(())
}
