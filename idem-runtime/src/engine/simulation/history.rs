//! What happened in a schedule, as its clients, handlers and network saw it.

use std::fmt::Write;

use uuid::Uuid;

use super::{
    Time,
    link::Fate,
    operator::Choice,
    plan::{DETACHED_TIMEOUT, NEVER, STEPPED_KEY},
};
use crate::{
    record::{
        ending::Ending,
        status::{Phase, Stage},
    },
    refusal::Refusal,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    pub(super) requests: Vec<Request>,
    pub(super) runs: Vec<Run>,
    pub(super) steps: Vec<Step>,
    pub(super) reads: Vec<Read>,
    /// The names of the calls whose checkpoints the database took.
    pub(super) checkpoints: Vec<String>,
    /// The provider's books.
    pub(super) charges: Vec<Charge>,
    pub(super) mends: Vec<Mend>,
    /// How often `on_parked` was called.
    pub(super) alerts: usize,
    pub(super) rest: Rest,
    pub(super) troubles: Vec<Trouble>,
    pub(super) writes: Vec<Written>,
    /// The handlers' writes that were committed.
    pub(super) effects: Vec<Effect>,
    /// Caps that were passed, and whatever was left over at the end.
    pub(super) excesses: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) key: usize,
    pub(super) content: u8,
    pub(super) process: usize,
    pub(super) sent: Time,
    pub(super) ended: Time,
    /// `None` while it is open, and if its process died.
    pub(super) reply: Option<Reply>,
    /// When it came, its caller had used up a cap that refuses new keys.
    pub(super) met_cap: bool,
}

impl Request {
    pub(super) fn has_client(&self) -> bool {
        self.reply != Some(Reply::NoClient)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Charge {
    pub(super) key: Uuid,
    /// When it lands, which may be after its call has failed.
    pub(super) at: Time,
    /// When the provider's search starts to find it.
    pub(super) shows_at: Time,
    pub(super) is_refunded: bool,
}

/// An operator's use of a verb.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mend {
    pub(super) choice: Choice,
    /// The method that the operator saw the operation in.
    pub(super) method: Phase,
    pub(super) process: usize,
    pub(super) began: Time,
    pub(super) ended: Time,
    /// `None` if the operator was not told.
    pub(super) is_done: Option<bool>,
}

/// Where the key that has steps stands once all is quiet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Rest {
    #[default]
    Unbegun,
    Unfinished,
    /// It is also listed as that, and its alert has gone out.
    Parked,
    Answered(Option<Ending>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    /// The answer of the run with this number.
    Ran(usize),
    Replayed(usize),
    Failed,
    Panicked,
    Refused(Refusal),
    HungUp,
    /// The handler failed to make a response of its saga's stored answer.
    NotRendered,
    /// No client sent it. It stands for a call of a saga's method in the background.
    NoClient,
    /// The response that an operator gave.
    Closed,
}

/// One call of a handler, or of a saga's method.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) request: usize,
    pub(super) started: Time,
    pub(super) ended: Time,
    pub(super) end: End,
    pub(super) method: Phase,
    /// The request that its saga's value comes from.
    pub(super) saga_value: Option<usize>,
    pub(super) is_retry: bool,
    pub(super) downstream_key: Uuid,
}

/// One start of a step's closure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub(super) run: usize,
    pub(super) name: &'static str,
    pub(super) started: Time,
    /// When it returned `Ok`.
    pub(super) succeeded: Option<Time>,
    /// When it returned `Err`.
    pub(super) failed: Option<Time>,
    /// It is false for a search that finds nothing, and for a `try_commit` that is refused.
    pub(super) says_yes: bool,
    /// What a `run` sent to its provider. A `commit` has none.
    pub(super) provider_key: Option<Uuid>,
}

/// A step's value, as a run got it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Read {
    pub(super) at: Time,
    pub(super) run: usize,
    pub(super) name: &'static str,
    /// The place in `steps` of the start that it comes from, unless an operator gave it.
    pub(super) step: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// With this much padding.
    Answered(usize),
    /// With success, although a step has no value.
    Swallowed,
    /// With this 4xx.
    Declined(u16),
    /// With `Outcome::Refused`, to which the handler gives this status.
    Refused(u16),
    /// With `Failure::retry_after`.
    Paused(Time),
    /// With `Failure::park`.
    Parked,
    /// `cleanly` says that no call to another service can have taken effect.
    Failed {
        cleanly: bool,
    },
    Panicked,
    /// It was dropped, or its process died.
    Unfinished,
}

impl End {
    pub(super) fn is_final_refusal(self) -> bool {
        matches!(self, Self::Declined(403 | 409) | Self::Refused(_))
    }

    pub(super) fn is_success(self) -> bool {
        matches!(self, Self::Answered(_) | Self::Swallowed)
    }
}

/// A call that met a fault, from when it was sent until its caller stopped waiting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Trouble {
    pub(super) process: usize,
    pub(super) key: usize,
    pub(super) from: Time,
    pub(super) until: Time,
    pub(super) fate: Fate,
}

/// A record that the database took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Written {
    pub(super) at: Time,
    pub(super) key: usize,
    /// The letter that `docs/format.md` gives its kind.
    pub(super) kind: char,
    pub(super) stage: Option<Stage>,
}

impl Written {
    pub(super) fn is_final(&self) -> bool {
        is_final(self.kind)
    }
}

/// Whether a key's record of this kind is its last.
pub(super) fn is_final(kind: char) -> bool {
    matches!(kind, 'a' | 'u' | 'e')
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Run(usize),
    Step(usize),
}

impl History {
    /// What a full set of schedules has to reach.
    pub(super) const SITUATIONS: &[&str] = &[
        "ran",
        "replayed",
        "failed",
        "panicked",
        "hung up",
        "died",
        "committed",
        "ran again",
        "dropped",
        "recovered",
        "refunded",
        "skipped a step",
        "undid",
        "closed",
        "continued",
        "not rendered",
        "rendered",
        "paused run",
        "paused then",
        "paused undo",
        "parked run",
        "parked then",
        "parked undo",
        "panicked in run",
        "panicked in then",
        "panicked in undo",
        "hung in run",
        "hung in then",
        "hung in undo",
        "swallowed in run",
        "swallowed in then",
        "swallowed in undo",
        "refused with a call in doubt",
        "was refused its first commit",
        "refunded a charge that landed late",
        "withdrew",
        "idempotency_try_again",
        "idempotency_undone",
        "declined",
        "asked for a retry",
        "parked",
        "resolved",
        "mended",
        "was too late to mend",
        "idempotency_misconfigured",
        "idempotency_parked",
        "idempotency_in_progress",
        "idempotency_key_reused",
        "idempotency_outcome_unknown",
        "idempotency_overloaded",
        "idempotency_response_not_stored",
        "idempotency_store_unavailable",
    ];

    pub(super) fn situations(&self) -> impl Iterator<Item = &'static str> {
        let replies = self.requests.iter().map(|request| match &request.reply {
            Some(Reply::Ran(_)) => "ran",
            Some(Reply::Replayed(_)) => "replayed",
            Some(Reply::Failed) => "failed",
            Some(Reply::Panicked) => "panicked",
            Some(Reply::Refused(refusal)) => refusal.code(),
            Some(Reply::HungUp) => "hung up",
            Some(Reply::NotRendered) => "not rendered",
            Some(Reply::NoClient) => "recovered",
            Some(Reply::Closed) => "closed",
            None => "died",
        });
        let any_run = |test: fn(&Run) -> bool| self.runs.iter().any(test);
        let values = || self.reads.iter().filter_map(|read| read.step);
        let is_reused = |value| values().filter(|it| *it == value).count() > 1;
        let is_in_doubt = |step: &Step| step.provider_key.is_some() && step.succeeded.is_none();
        let is_late = |charge: &Charge| self.steps.iter().all(|step| step.started != charge.at);
        let is_rendered = |request: &Request| {
            matches!(request.reply, Some(Reply::Replayed(run))
                if !self.requests[self.runs[run].request].has_client())
        };
        let mishaps = self.runs.iter().filter(|run| run.saga_value.is_some()).filter_map(|run| {
            let [in_run, in_then, in_undo] = match run.end {
                End::Paused(_) => ["paused run", "paused then", "paused undo"],
                End::Parked => ["parked run", "parked then", "parked undo"],
                End::Panicked => ["panicked in run", "panicked in then", "panicked in undo"],
                End::Swallowed => ["swallowed in run", "swallowed in then", "swallowed in undo"],
                End::Unfinished
                    if (run.started + DETACHED_TIMEOUT - 100..NEVER).contains(&run.ended) =>
                {
                    ["hung in run", "hung in then", "hung in undo"]
                }
                _ => return None,
            };
            Some(match run.method {
                Phase::Forward => in_run,
                Phase::Continuing => in_then,
                Phase::Undoing => in_undo,
            })
        });
        let others = [
            values().any(is_reused).then_some("skipped a step"),
            self.charges.iter().any(|charge| charge.is_refunded).then_some("refunded"),
            any_run(|run| run.method == Phase::Continuing).then_some("continued"),
            any_run(|run| run.method == Phase::Undoing).then_some("undid"),
            self.requests.iter().any(is_rendered).then_some("rendered"),
            (self
                .steps
                .iter()
                .any(|it| is_in_doubt(it) && self.runs[it.run].end.is_final_refusal()))
            .then_some("refused with a call in doubt"),
            (values().any(|it| self.steps[it].name == "order" && !self.steps[it].says_yes))
                .then_some("was refused its first commit"),
            (self.charges.iter().any(|charge| charge.is_refunded && is_late(charge)))
                .then_some("refunded a charge that landed late"),
            (self.mends.iter().any(|it| (it.choice, it.is_done) == (Choice::Withdraw, Some(true))))
                .then_some("withdrew"),
            any_run(|run| run.end.is_final_refusal()).then_some("declined"),
            any_run(|run| run.end == End::Declined(429)).then_some("asked for a retry"),
            (self.rest == Rest::Parked).then_some("parked"),
            self.reads.iter().any(|read| read.step.is_none()).then_some("resolved"),
            self.mends.iter().any(|it| it.is_done == Some(true)).then_some("mended"),
            self.mends.iter().any(|it| it.is_done == Some(false)).then_some("was too late to mend"),
            (!self.effects.is_empty()).then_some("committed"),
            any_run(|run| run.is_retry).then_some("ran again"),
            any_run(|run| run.end == End::Unfinished && run.ended != NEVER).then_some("dropped"),
        ];
        replies.chain(mishaps).chain(others.into_iter().flatten())
    }

    pub(super) fn note_write(&mut self, at: Time, written: Option<Written>) {
        self.writes.extend(written.map(|written| Written { at, ..written }));
    }

    /// The events of one key in the order of time, or those of all keys.
    pub(super) fn story(&self, key: Option<usize>) -> String {
        let requests = self.requests.iter().enumerate();
        let requests = requests.map(|(n, it)| (it.sent, it.key, format!("{n} {it:?}")));
        let runs = self.runs.iter().enumerate();
        let runs =
            runs.map(|(n, it)| (it.started, self.requests[it.request].key, format!("{n} {it:?}")));
        let steps = self.steps.iter().enumerate();
        let steps = steps.map(|(n, it)| (it.started, STEPPED_KEY, format!("{n} {it:?}")));
        let values = self.reads.iter().map(|it| (it.at, STEPPED_KEY, format!("  {it:?}")));
        let troubles = self.troubles.iter().map(|it| (it.from, it.key, format!("  {it:?}")));
        let writes = self.writes.iter().map(|it| (it.at, it.key, format!("  {it:?}")));
        let mends = self.mends.iter().map(|it| (it.began, STEPPED_KEY, format!("{it:?}")));
        let charges = self.charges.iter().map(|it| (it.at, STEPPED_KEY, format!("  {it:?}")));
        let events = requests
            .chain(mends)
            .chain(charges)
            .chain(troubles)
            .chain(writes)
            .chain(runs)
            .chain(steps)
            .chain(values);
        let mut events: Vec<_> =
            events.filter(|(_, of, _)| key.is_none_or(|it| it == *of)).collect();
        events.sort_by_key(|(at, ..)| *at);
        events.into_iter().fold(String::new(), |mut story, (at, _, event)| {
            writeln!(story, "{at:>7} {event}").unwrap();
            story
        })
    }
}
