//! Faults that are planted to show that the checks would notice them.

/// Undoes one of the engine's safeguards, as if the engine lacked it. The database does that, unless
/// a variant says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sabotage {
    /// A write that names an owner replaces any record.
    IgnoresOwners,
    /// The renewal of a key's lease is acknowledged and changes nothing.
    IgnoresRenewals,
    /// A renewal is acknowledged even if the key has a new owner, as if a slow claim went on without
    /// asking.
    ConfirmsLostLeases,
    /// A write that needs its owner's record also succeeds where there is none.
    IgnoresAbsence,
    /// No record is ever removed.
    NeverRemoves,
    /// A commit keeps the handler's writes alone.
    CommitsNoRecord,
    /// `begin` asks neither for the key's record nor for its operations.
    BeginsOverAnything,
    /// `begin` takes a subject that another operation holds.
    SharesSubjects,
    /// An `append` that conflicts is acknowledged.
    ConfirmsLostAppends,
    /// `renew` is acknowledged and changes nothing.
    RenewsNothing,
    /// A `renew` that conflicts is acknowledged, as if a late owner went on without asking.
    ConfirmsLostOperations,
    /// `save` does not compare versions.
    SavesOverAnyVersion,
    /// An owner's last `save` is acknowledged and changes nothing, so a decision in it is lost.
    IgnoresReleases,
    /// A commit passes a fence, as if the engine had put none.
    IgnoresFences,
    /// `finish` leaves the key's record as it is.
    FinishesWithoutItsRecord,
    /// `finish` keeps the values.
    FinishesWithItsValues,
    /// `load` gives a fence in place of the last checkpoint.
    LoadsTooLittle,
    /// `next_due` finds every queue empty.
    HasNothingDue,
    /// What `claim` takes never falls due again.
    ClaimsForGood,
    /// `find` gives no operation.
    FindsNothing,
    /// Not the store: the engine is given a far longer deadline than the route's.
    IgnoresDeadlines,
    /// Not the store: the engine is given half of the route's deadline.
    HalvesDeadlines,
    /// Not the store: the engine is given no settle time.
    NeverSettles,
    /// Not the store: the engine is handed a value for each call that fails.
    HidesErrors,
    /// Not the store: each try asks for every call's value and throws it away, so none lies unread.
    ExcusesUnreadSteps,
    /// Not the store: the engine is handed "not yet" for each check that fails.
    TakesFailuresForNo,
    /// Not the store: the engine is given half of a wait's limit.
    HalvesWaits,
    /// Not the store: a wake that comes while a try runs is acknowledged and not sent.
    DropsWakesDuringTries,
    /// Not the store: the same for a cancel.
    DropsCancelsDuringTries,
    /// Not the store: a cancel is sent as an operator's undo, which also undoes a finished saga.
    CancelsAsAnOperator,
}
