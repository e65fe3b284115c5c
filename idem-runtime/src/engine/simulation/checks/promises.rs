//! The promises that a history can break.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine::simulation) enum Promise {
    /// A plain handler runs again only for a reason that the manual lists.
    RunsOnce,
    /// The writes of a `Tx` commit once, and every answer comes from that commit.
    CommitsOnce,
    /// A key stays bound to its request, and its retries get the same downstream keys.
    KeyStaysBound,
    /// Every replay of a key is the same answer, given to the same request.
    ReplaysAgree,
    /// A stored answer is replayed at every cap, and while the store refuses writes.
    ReplaysGoOn,
    RefusalsHaveACause,
    /// A step has one recorded value, one commit and one provider key, and is then not run again.
    StepsRunOnce,
    /// Once a successor or a recovery has started, the owners before it record nothing.
    LateOwnersAreFenced,
    /// An operation that may have had an effect is finished, undone or parked.
    NothingIsStranded,
    /// No step follows a failed one, and none goes forward after a refusal or a decision to undo.
    TakesOneBranch,
    /// No operation ends on a step that has no value.
    EndsOnValues,
    /// A try retraces the last one, and reads an operator's value, before it does anything new.
    Retraces,
    /// An undo waits for the settle time after a call that has no value.
    WaitsToSettle,
    /// No step starts past its method's deadline.
    KeepsItsDeadline,
    /// An operation is undone or parked only when asked to, or after its method's whole deadline.
    HasItsWholeDeadline,
    /// No try starts during the pause that a saga has asked for, or once it has asked for a person.
    HeedsItsFailures,
    /// No undo runs after a first `try_commit` that was refused or rolled back.
    UndoesOnlyEffects,
    /// No retry gets a success for an operation that is being undone, or has been.
    UndoneIsNoSuccess,
    /// A finished operation has one charge, and an undone one has none that is not refunded.
    BooksBalance,
    /// A saga goes past a wait only once a check has given a value, and "not yet" is never stored as
    /// its answer.
    WaitsForItsValue,
    /// A saga that waits has no owner.
    WaitsWithoutALease,
    /// A wait is given up only after a check at its limit has said "no". One that fails has not.
    OnlyANoEndsAWait,
    /// A wake causes a check, and a wake during a check causes another.
    WakesAreHeard,
    /// A key has no effect while another holds its subject.
    OneHoldsASubject,
    /// After a cancel that was accepted, nothing goes forward but the call that was under way.
    CancelsAreObeyed,
    /// Only an operator undoes a saga that has finished.
    FinishedStaysFinished,
    /// A handler that has started goes on, until `detached_timeout` after its client left.
    HandlersFinish,
    /// No handler starts after its client has left, unless its operation has begun.
    LeavesWithItsClient,
    /// Background work stays within its caps, and ends.
    CapsHold,
}
