//! A claim as a state machine, for plain, transactional and step requests alike. Each state names
//! one call to the store, and [`ClaimState::next`] takes its reply. Nothing here does I/O.
//!
//! ```text
//!  plain, steps ─► Writing ──written──► won
//!                   │ ▲  └─refused─► Peeking ─► a replay, or Writing again
//!     lease in way  ▼ │ vacant
//!              ReadingPrimary
//!
//!  Tx ─► Peeking ─► (Writing, to bind the key) ─► Beginning ──open──► won
//! ```
//!
//! A record in the way ends the claim with a replay or a refusal, or leads to a takeover: the same
//! state again, now naming the very bytes to replace. A standby may answer a peek, so only a write
//! or the primary can start a handler or declare a crash.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    engine::{
        Mode, Task,
        decide::{self, Decision},
    },
    record::{Answer, Progress, Record, State, Token, Vacancy, ending::Unrendered},
    refusal::Refusal,
};

#[derive(Debug)]
pub(super) enum ClaimState {
    /// Reads the key from any server.
    Peeking(AfterPeek),
    /// Writes a running record, or for a transaction the record that binds the key to its request.
    Writing {
        replaces: Option<Vacant>,
        has_peeked: bool,
    },
    /// Reads the key from the primary, to learn how much of its lifetime is left.
    ReadingPrimary,
    /// Begins a transaction that holds the key.
    Beginning {
        took_over: Option<Vacancy>,
        /// The record that its own will replace.
        replaces: Option<Bytes>,
        /// This claim wrote that record, to bind the key.
        is_bound_here: bool,
    },
    /// Loads the key's operation, and takes it over if this retry is to go on with it. One that an
    /// earlier release has begun has no number yet.
    Rejoining(Option<u32>),
    Ended(End),
}

/// What follows a peek that settles nothing.
#[derive(Debug)]
pub(super) enum AfterPeek {
    Claim,
    /// The store has refused a write as a standby does, which may pass.
    WriteAgain(Option<Vacant>),
    /// The store is full.
    Full,
    /// Background work is at a cap.
    Overloaded,
}

#[derive(Debug)]
pub(super) enum End {
    /// The last call has taken the key.
    Won,
    Replay(Answer),
    Render(Unrendered),
    Refused(Refusal),
    /// The store gave no usable answer.
    Failed {
        /// The first call met an outage, or the store is full and lacks the key. Only then may
        /// `on_store_error` run the handler.
        is_down: bool,
    },
}

/// A key that has been used, and that nobody holds: it was released, or its lease is over.
#[derive(Clone, Debug)]
pub(crate) struct Vacant {
    pub(crate) bytes: Bytes,
    pub(crate) vacancy: Vacancy,
    pub(crate) last_owner: Token,
    pub(crate) progress: Progress,
}

/// A record in the way.
pub(super) struct Found {
    pub(super) bytes: Bytes,
    pub(super) record: Record,
    /// Its remaining lifetime, if the store has said.
    pub(super) remaining: Option<Duration>,
}

impl Found {
    /// The token and the revision of a running record.
    pub(super) fn holder(&self) -> Option<(Token, u32)> {
        match self.record.state {
            State::Running { owner, revision, .. } => Some((owner, revision)),
            _ => None,
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each replay an allocation")]
pub(super) enum ClaimReply {
    /// The write landed, or the transaction is open.
    Taken,
    /// A transaction's binding is in the store, with these bytes.
    Bound(Bytes),
    Absent,
    Found(Found),
    /// Another transaction holds the key, or its operation is not this retry's to go on with.
    Refused(Refusal),
    ReadOnly,
    Full,
    /// The queue has turned the request away.
    Busy,
    Outage,
    /// Any other error, or a record that cannot be read. That is never taken for an absent one.
    Error,
}

impl Vacant {
    /// `None` for a record that is finished, or whose lease holds.
    pub(crate) fn of(bytes: Bytes, record: Record, remaining: Option<Duration>) -> Option<Self> {
        let (last_owner, vacancy) = match record.state {
            State::Vacant { owner, vacancy } => (owner, vacancy),
            State::Running { owner, ttl, .. } if !decide::is_leased(ttl, remaining?) => {
                (owner, Vacancy::Crashed)
            }
            _ => return None,
        };
        Some(Self { bytes, vacancy, last_owner, progress: record.progress })
    }
}

impl ClaimState {
    pub(super) fn first(task: &Task, is_overloaded: bool) -> Self {
        match task.mode {
            _ if is_overloaded => Self::Peeking(AfterPeek::Overloaded),
            // A replay must not wait for a transaction.
            Mode::Transaction { .. } => Self::Peeking(AfterPeek::Claim),
            Mode::Plain | Mode::Steps => Self::taking(task, None),
        }
    }

    /// The call that takes a key which is absent, or else `vacant`.
    fn taking(task: &Task, vacant: Option<Vacant>) -> Self {
        let took_over = vacant.as_ref().map(|vacant| vacant.vacancy);
        match task.mode {
            Mode::Transaction { binds } if !binds || decide::is_bound(took_over) => {
                Self::Beginning {
                    took_over,
                    replaces: vacant.map(|it| it.bytes),
                    is_bound_here: false,
                }
            }
            _ => Self::Writing { replaces: vacant, has_peeked: false },
        }
    }

    /// `is_first` says that no earlier call has shown the store to be up.
    pub(super) fn next(self, task: &Task, reply: ClaimReply, is_first: bool) -> Self {
        use ClaimReply as R;
        let refuse = |refusal| Self::Ended(End::Refused(refusal));
        let fail = |is_down| Self::Ended(End::Failed { is_down });
        match (self, reply) {
            (Self::Peeking(then), R::Found(found)) => Self::after_peek(task, then, Some(found)),
            (Self::Peeking(then), R::Absent) => Self::after_peek(task, then, None),
            (Self::Peeking(AfterPeek::Overloaded), _) | (_, R::Busy) => refuse(Refusal::Overloaded),

            (Self::Writing { replaces, .. }, R::Bound(binding)) => {
                let took_over = replaces.map(|vacant| vacant.vacancy);
                Self::Beginning { took_over, replaces: Some(binding), is_bound_here: true }
            }
            (Self::Writing { replaces, has_peeked: false }, R::ReadOnly) => {
                Self::Peeking(AfterPeek::WriteAgain(replaces))
            }
            (Self::Writing { .. }, R::Full) => Self::Peeking(AfterPeek::Full),

            // The key's record has changed since, as when its operation has ended.
            (Self::Rejoining(_), R::Absent) => Self::ReadingPrimary,

            (_, R::Taken) => Self::Ended(End::Won),
            (_, R::Absent) => Self::taking(task, None),
            (_, R::Found(found)) => Self::meeting(task, found),
            (_, R::Refused(refusal)) => refuse(refusal),
            (_, R::Outage) => fail(is_first),
            (_, R::Bound(_) | R::ReadOnly | R::Full | R::Error) => fail(false),
        }
    }

    fn meeting(task: &Task, Found { bytes, record, remaining }: Found) -> Self {
        match decide::claim(task, &record, remaining) {
            Decision::ReadPrimary => Self::ReadingPrimary,
            Decision::TakeOver => Self::taking(task, Vacant::of(bytes, record, remaining)),
            settled => Self::settled(settled, record),
        }
    }

    fn after_peek(task: &Task, then: AfterPeek, found: Option<Found>) -> Self {
        let is_absent = found.is_none();
        if let Some(Found { record, remaining, .. }) = found
            && let Some(decision) = decide::from_read(task, &record, remaining)
        {
            return Self::settled(decision, record);
        }
        match then {
            AfterPeek::Claim => Self::taking(task, None),
            AfterPeek::WriteAgain(replaces) => Self::Writing { replaces, has_peeked: true },
            // A full store counts as down, but only for a key that it is known not to have.
            AfterPeek::Full => Self::Ended(End::Failed { is_down: is_absent }),
            AfterPeek::Overloaded => Self::Ended(End::Refused(Refusal::Overloaded)),
        }
    }

    fn settled(decision: Decision, record: Record) -> Self {
        match (decision, record.state) {
            (Decision::Replay, State::Answered(answer)) => Self::Ended(End::Replay(answer)),
            (Decision::Render, State::Unrendered(answer)) => Self::Ended(End::Render(answer)),
            (Decision::LoadOperation, State::Operation(number)) => Self::Rejoining(Some(number)),
            (Decision::LoadOperation, _) => Self::Rejoining(None),
            (Decision::Refuse(refusal), _) => Self::Ended(End::Refused(refusal)),
            _ => Self::Ended(End::Refused(Refusal::InProgress)),
        }
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, StatusCode};

    use super::{ClaimReply as R, ClaimState::*, *};
    use crate::{
        engine::policy::Policy,
        identity::{Caller, Fingerprint, Identity, RecordId, Secrets},
    };

    const TTL: Duration = Policy::DEFAULT.ttl;
    const OWNER: Token = Token([1; 16]);
    const TX: Mode = Mode::Transaction { binds: false };
    const BINDING_TX: Mode = Mode::Transaction { binds: true };

    fn found(state: State, progress: Progress, remaining: Option<Duration>) -> R {
        let record = Record {
            caller: Caller::NOBODY,
            fingerprint: Fingerprint::NONE,
            state,
            progress,
            ended: None,
            saga_answer: None,
        };
        R::Found(Found { bytes: Bytes::from_static(b"found"), record, remaining })
    }

    fn running(remaining: Option<Duration>) -> R {
        found(State::Running { owner: OWNER, revision: 0, ttl: TTL }, Progress::Plain, remaining)
    }

    fn vacant(vacancy: Vacancy) -> R {
        found(State::Vacant { owner: OWNER, vacancy }, Progress::Plain, Some(TTL))
    }

    fn begun() -> R {
        found(State::Operation(7), Progress::Plain, Some(TTL))
    }

    fn answered() -> R {
        let answer = Answer { status: StatusCode::OK, headers: HeaderMap::new(), body: "".into() };
        found(State::Answered(answer), Progress::Plain, None)
    }

    /// The state that a claim has reached after these replies.
    fn after<const N: usize>(mode: Mode, is_overloaded: bool, replies: [R; N]) -> ClaimState {
        let identity = Identity::keyless(RecordId::random(), Caller::NOBODY);
        let task = Task::new(&Secrets::default(), identity, Fingerprint::NONE, Policy::DEFAULT);
        let task = Task { mode, ..task };
        let first = ClaimState::first(&task, is_overloaded);
        let next = |state: ClaimState, (call, reply)| state.next(&task, reply, call == 0);
        replies.into_iter().enumerate().fold(first, next)
    }

    macro_rules! assert_reaches {
        ($mode:expr, $replies:expr, $state:pat) => {
            assert_reaches!($mode, overloaded = false, $replies, $state)
        };
        ($mode:expr, overloaded = $is_overloaded:expr, $replies:expr, $state:pat) => {
            let reached = after($mode, $is_overloaded, $replies);
            assert!(matches!(reached, $state), "{reached:?}");
        };
    }

    #[test]
    fn a_running_record_is_taken_over_only_once_the_primary_shows_its_lease_to_be_over() {
        let leased = Some(TTL + Duration::from_millis(1));
        assert_reaches!(Mode::Plain, [running(None)], ReadingPrimary);
        assert_reaches!(Mode::Plain, [running(leased)], Ended(End::Refused(Refusal::InProgress)));
        assert_reaches!(
            Mode::Plain,
            [running(None), running(Some(TTL))],
            Writing { replaces: Some(Vacant { vacancy: Vacancy::Crashed, .. }), has_peeked: false }
        );
        assert_reaches!(Mode::Plain, [running(None), R::Absent], Writing { replaces: None, .. });
    }

    #[test]
    fn a_standby_may_give_a_replay_but_gets_only_one_more_write() {
        assert_reaches!(Mode::Plain, [R::ReadOnly, answered()], Ended(End::Replay(_)));
        assert_reaches!(
            Mode::Plain,
            [R::ReadOnly, running(Some(TTL))],
            Writing { replaces: None, has_peeked: true }
        );
        assert_reaches!(
            Mode::Plain,
            [R::ReadOnly, R::Absent, R::ReadOnly],
            Ended(End::Failed { is_down: false })
        );
    }

    #[test]
    fn a_store_counts_as_down_only_if_it_has_shown_no_earlier_copy() {
        let released = || vacant(Vacancy::Released);
        assert_reaches!(Mode::Plain, [R::Outage], Ended(End::Failed { is_down: true }));
        assert_reaches!(Mode::Plain, [R::Full, R::Absent], Ended(End::Failed { is_down: true }));
        assert_reaches!(Mode::Plain, [R::Error], Ended(End::Failed { is_down: false }));
        assert_reaches!(
            Mode::Plain,
            [released(), R::Outage],
            Ended(End::Failed { is_down: false })
        );
        assert_reaches!(Mode::Plain, [R::Full, released()], Ended(End::Failed { is_down: false }));
    }

    #[test]
    fn load_refuses_neither_a_replay_nor_an_operation_that_has_begun() {
        assert_reaches!(Mode::Steps, overloaded = true, [answered()], Ended(End::Replay(_)));
        assert_reaches!(Mode::Steps, overloaded = true, [begun()], Rejoining(Some(7)));
        assert_reaches!(Mode::Steps, [R::Full, begun()], Rejoining(Some(7)));
        for reply in [R::Absent, R::Outage, vacant(Vacancy::Released)] {
            assert_reaches!(
                Mode::Steps,
                overloaded = true,
                [reply],
                Ended(End::Refused(Refusal::Overloaded))
            );
        }
        assert_reaches!(Mode::Steps, [R::Busy], Ended(End::Refused(Refusal::Overloaded)));
    }

    #[test]
    fn a_transaction_binds_its_key_only_if_it_must_and_nothing_else_has() {
        assert_reaches!(TX, [R::Absent], Beginning { replaces: None, is_bound_here: false, .. });
        assert_reaches!(
            TX,
            [R::Absent, R::Refused(Refusal::InProgress)],
            Ended(End::Refused(Refusal::InProgress))
        );
        assert_reaches!(
            BINDING_TX,
            [R::Absent, R::Bound(Bytes::new())],
            Beginning { took_over: None, replaces: Some(_), is_bound_here: true }
        );
        assert_reaches!(
            BINDING_TX,
            [R::Absent, vacant(Vacancy::Released)],
            Beginning {
                took_over: Some(Vacancy::Released),
                replaces: Some(_),
                is_bound_here: false
            }
        );
        assert_reaches!(
            BINDING_TX,
            [R::Absent, vacant(Vacancy::Open)],
            Writing { replaces: Some(_), .. }
        );
    }

    #[test]
    fn an_operation_that_has_ended_meanwhile_is_looked_for_under_its_key() {
        assert_reaches!(Mode::Steps, [begun()], Rejoining(Some(7)));
        assert_reaches!(Mode::Steps, [begun(), answered()], Ended(End::Replay(_)));
        assert_reaches!(Mode::Steps, [begun(), R::Absent], ReadingPrimary);
    }
}
