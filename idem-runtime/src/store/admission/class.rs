//! The waiters of one priority, whose callers take turns.
//!
//! A caller has one turn for each of its waiters, in rounds that follow each other, and the lowest round
//! goes first. A turn belongs to the caller, and goes to whichever of its waiters came first. A waiter that
//! leaves takes its caller's last turn with it. Otherwise a client that times out and retries would push its
//! caller further back each time, until that was never served.

use std::collections::{BTreeMap, HashMap, VecDeque};

use tokio::sync::oneshot;

use super::Place;
use crate::{background::Load, identity::Caller};

#[derive(Default)]
pub(super) struct Class {
    turns: BTreeMap<Turn, Caller>,
    callers: HashMap<Caller, Backlog>,
    bytes: usize,
    /// The round of the turn that was served last.
    round: u64,
}

/// Names a waiter.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub(super) caller: Caller,
    pub(super) arrival: u64,
}

pub(super) struct Waiter {
    /// What its request keeps in memory.
    pub(super) bytes: usize,
    pub(super) grant: oneshot::Sender<Place>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    round: u64,
    arrival: u64,
}

/// One caller's waiters, by their arrival, and as many turns.
#[derive(Default)]
struct Backlog {
    waiters: BTreeMap<u64, Waiter>,
    turns: VecDeque<Turn>,
    bytes: usize,
}

impl Class {
    pub(super) fn len(&self) -> usize {
        self.turns.len()
    }

    /// Whether nothing is left of those who have waited.
    #[cfg(test)]
    pub(super) fn is_clear(&self) -> bool {
        self.turns.is_empty() && self.callers.is_empty() && self.bytes == 0
    }

    pub(super) fn join(&mut self, Ticket { caller, arrival }: Ticket, waiter: Waiter) {
        let backlog = self.callers.entry(caller).or_default();
        let round = backlog.turns.back().map_or(self.round, |last| last.round) + 1;
        let turn = Turn { round, arrival };
        self.turns.insert(turn, caller);
        self.bytes += waiter.bytes;
        backlog.bytes += waiter.bytes;
        backlog.turns.push_back(turn);
        backlog.waiters.insert(arrival, waiter);
    }

    /// Does nothing if the waiter has been served or has left.
    pub(super) fn leave(&mut self, ticket: Ticket) {
        self.remove(ticket, VecDeque::pop_back);
    }

    pub(super) fn serve_first(&mut self) -> Option<oneshot::Sender<Place>> {
        let (turn, &caller) = self.turns.first_key_value()?;
        let (&arrival, _) = self.callers.get(&caller)?.waiters.first_key_value()?;
        self.round = turn.round;
        Some(self.remove(Ticket { caller, arrival }, VecDeque::pop_front)?.grant)
    }

    /// The waiter to turn away, if the class is past `limit`. A lone waiter stays, however large.
    pub(super) fn one_too_many(&self, limit: Load) -> Option<Ticket> {
        // No caller has two more waiters than the one whose turn is last.
        let (_, &busiest) = self.turns.last_key_value()?;
        if self.bytes > limit.bytes && self.len() > 1 {
            let heaviest = self.callers.iter().max_by_key(|(_, it)| (it.bytes, it.turns.back()));
            let (&caller, backlog) = heaviest?;
            let (&arrival, _) = backlog.waiters.iter().max_by_key(|(_, it)| it.bytes)?;
            Some(Ticket { caller, arrival })
        } else if self.len() > limit.jobs {
            let (&arrival, _) = self.callers.get(&busiest)?.waiters.last_key_value()?;
            Some(Ticket { caller: busiest, arrival })
        } else {
            None
        }
    }

    fn remove(
        &mut self,
        Ticket { caller, arrival }: Ticket,
        take_turn: fn(&mut VecDeque<Turn>) -> Option<Turn>,
    ) -> Option<Waiter> {
        let backlog = self.callers.get_mut(&caller)?;
        let waiter = backlog.waiters.remove(&arrival)?;
        self.turns.remove(&take_turn(&mut backlog.turns)?);
        self.bytes -= waiter.bytes;
        backlog.bytes -= waiter.bytes;
        if backlog.waiters.is_empty() {
            self.callers.remove(&caller);
        }
        Some(waiter)
    }
}
