//! The waiters of one priority, whose callers take turns.

use std::collections::{BTreeMap, HashMap};

use tokio::sync::oneshot;

use super::Place;
use crate::{background::Load, identity::Caller};

#[derive(Default)]
pub(super) struct Class {
    pub(super) waiters: BTreeMap<Turn, Waiter>,
    pub(super) callers: HashMap<Caller, Backlog>,
    pub(super) bytes: usize,
    /// The round of the waiter that was served last.
    round: u64,
}

pub(super) struct Waiter {
    pub(super) caller: Caller,
    /// What its request keeps in memory.
    pub(super) bytes: usize,
    pub(super) grant: oneshot::Sender<Place>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    round: u64,
    arrival: u64,
}

/// One caller's waiters in one class.
pub(super) struct Backlog {
    waiters: usize,
    bytes: usize,
    last_round: u64,
}

impl Class {
    pub(super) fn join(&mut self, waiter: Waiter, arrival: u64) -> Turn {
        let empty = Backlog { waiters: 0, bytes: 0, last_round: self.round };
        let backlog = self.callers.entry(waiter.caller).or_insert(empty);
        backlog.waiters += 1;
        backlog.bytes += waiter.bytes;
        self.bytes += waiter.bytes;
        backlog.last_round = backlog.last_round.max(self.round) + 1;
        let turn = Turn { round: backlog.last_round, arrival };
        self.waiters.insert(turn, waiter);
        turn
    }

    pub(super) fn leave(&mut self, turn: Turn) -> Option<oneshot::Sender<Place>> {
        let Waiter { caller, bytes, grant } = self.waiters.remove(&turn)?;
        let backlog = self.callers.get_mut(&caller)?;
        backlog.waiters -= 1;
        backlog.bytes -= bytes;
        self.bytes -= bytes;
        if backlog.waiters == 0 {
            self.callers.remove(&caller);
        } else if backlog.last_round == turn.round {
            backlog.last_round -= 1;
        }
        Some(grant)
    }

    /// The waiter to turn away, if the class is past `limit`. A lone waiter stays, however large.
    pub(super) fn one_too_many(&self, limit: Load) -> Option<Turn> {
        if self.bytes > limit.bytes && self.waiters.len() > 1 {
            let weight =
                |it: &Waiter| (self.callers.get(&it.caller).map(|own| own.bytes), it.bytes);
            return self.waiters.iter().max_by_key(|(_, it)| weight(it)).map(|(turn, _)| *turn);
        }
        let (last, _) = self.waiters.last_key_value()?;
        (self.waiters.len() > limit.jobs).then_some(*last)
    }

    pub(super) fn serve_first(&mut self) -> Option<oneshot::Sender<Place>> {
        let turn = *self.waiters.first_key_value()?.0;
        self.round = self.round.max(turn.round);
        self.leave(turn)
    }
}
