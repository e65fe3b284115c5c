//! What happened in a schedule, as its clients, handlers and network saw it.

use std::fmt::{Debug, Write};

use uuid::Uuid;

use super::{Time, ledger::Ledger, link::Fate, plan::KEYS};
use crate::{record::status::Phase, refusal::Refusal};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    pub(super) requests: Vec<Request>,
    pub(super) runs: Vec<Run>,
    /// One for each key. It is empty unless that has steps.
    pub(super) ledgers: [Ledger; KEYS],
    pub(super) wakes: Vec<Wake>,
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

/// A webhook, which wakes the subject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Wake {
    pub(super) began: Time,
    pub(super) ended: Time,
    /// Otherwise it ended in an error.
    pub(super) is_done: bool,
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
    /// A wait has said "not yet".
    Waiting,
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
    /// `None` for a call that concerns every key with steps.
    pub(super) key: Option<usize>,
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
}

impl Written {
    pub(super) fn is_final(&self) -> bool {
        is_final(self.kind)
    }
}

/// Whether a key's record of this kind is its last.
pub(super) fn is_final(kind: char) -> bool {
    matches!(kind, 'a' | 'u' | 'e' | 'E')
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Run(usize),
    /// A key, and a place in its ledger.
    Step(usize, usize),
}

impl History {
    /// The events of one key in the order of time, or those of all keys.
    pub(super) fn story(&self, key: Option<usize>) -> String {
        let mut events = Vec::new();
        let mut tell = |at, of: Option<usize>, number: Option<usize>, event: &dyn Debug| {
            let is_told = key.zip(of).is_none_or(|(key, of)| key == of);
            let number = number.map_or(" ".into(), |number| number.to_string());
            events.extend(is_told.then(|| (at, format!("{number} {event:?}"))));
        };
        self.requests
            .iter()
            .enumerate()
            .for_each(|(n, it)| tell(it.sent, Some(it.key), Some(n), it));
        self.wakes.iter().enumerate().for_each(|(n, it)| tell(it.began, None, Some(n), it));
        self.troubles.iter().for_each(|it| tell(it.from, it.key, None, it));
        self.writes.iter().for_each(|it| tell(it.at, Some(it.key), None, it));
        for (key, ledger) in self.ledgers.iter().enumerate() {
            ledger.mends.iter().for_each(|it| tell(it.began, Some(key), None, it));
            ledger.saves.iter().for_each(|it| tell(it.at, Some(key), None, it));
            ledger.checkpoints.iter().for_each(|it| tell(it.1, Some(key), None, it));
            ledger.charges.iter().for_each(|it| tell(it.at, Some(key), None, it));
        }
        for (n, it) in self.runs.iter().enumerate() {
            tell(it.started, Some(self.requests[it.request].key), Some(n), it);
        }
        for (key, Ledger { steps, checks, reads, .. }) in self.ledgers.iter().enumerate() {
            steps.iter().enumerate().for_each(|(n, it)| tell(it.started, Some(key), Some(n), it));
            checks.iter().enumerate().for_each(|(n, it)| tell(it.started, Some(key), Some(n), it));
            reads.iter().for_each(|it| tell(it.at, Some(key), None, it));
        }
        events.sort_by_key(|(at, ..)| *at);
        events.into_iter().fold(String::new(), |mut story, (at, event)| {
            writeln!(story, "{at:>7} {event}").unwrap();
            story
        })
    }
}
