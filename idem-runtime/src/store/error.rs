//! Why a store call failed.

use std::error::Error;

type Cause = Box<dyn Error + Send + Sync>;

/// Why a store call failed. The variant tells the engine whether the call may have taken effect,
/// and whether the store is down.
///
/// Only `Unreachable` and `Interrupted` are an outage. Only `Rejected` and `Violation` are lasting.
/// For an error that you do not know, return `Failed`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// No connection could be made, so the call had no effect.
    #[error("the store cannot be reached: {0}")]
    Unreachable(Cause),
    /// The link broke or fell silent. The call may have taken effect, or may still.
    #[error("the store did not answer: {0}")]
    Interrupted(Cause),
    /// The store answered with an error that may pass. The call may have taken effect.
    #[error("the store failed: {0}")]
    Failed(Cause),
    /// The store is up, but has no connection or lock free. The call had no effect, and is sent
    /// again for as long as its caller may wait.
    #[error("the store is busy: {0}")]
    Busy(Cause),
    /// The store refuses writes for now, as a standby does, but may still serve reads. The call
    /// had no effect. Replays go on, and new keys are refused.
    #[error("the store refuses writes: {0}")]
    ReadOnly(Cause),
    /// The store is up, but no session could be had with it, as for a refused login or a bad
    /// certificate. The call had no effect.
    #[error("the store refused the login: {0}")]
    Denied(Cause),
    /// The store has no room for the record.
    #[error("the store is full")]
    Full,
    /// The store refused the call, and is known to refuse it again. A response that gets this is
    /// given up, and its retry gets 410.
    #[error("the store refused the call: {0}")]
    Rejected(Cause),
    /// A commit failed because the handler's writes break a constraint.
    #[error("the writes break a constraint: {0}")]
    Violation(Cause),
}

impl StoreError {
    /// Whether the store counts as down, for `on_store_error`.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Interrupted(_))
    }

    pub(crate) fn may_have_taken_effect(&self) -> bool {
        matches!(self, Self::Interrupted(_) | Self::Failed(_))
    }

    /// The same error for another caller, as when a batch fails. It keeps the text of the cause.
    pub(crate) fn duplicate(&self) -> Self {
        let text = |cause: &Cause| cause.to_string().into();
        match self {
            Self::Unreachable(cause) => Self::Unreachable(text(cause)),
            Self::Interrupted(cause) => Self::Interrupted(text(cause)),
            Self::Failed(cause) => Self::Failed(text(cause)),
            Self::Busy(cause) => Self::Busy(text(cause)),
            Self::ReadOnly(cause) => Self::ReadOnly(text(cause)),
            Self::Denied(cause) => Self::Denied(text(cause)),
            Self::Full => Self::Full,
            Self::Rejected(cause) => Self::Rejected(text(cause)),
            Self::Violation(cause) => Self::Violation(text(cause)),
        }
    }
}
