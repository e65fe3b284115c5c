//! The stages by which operations are listed and counted.

/// Where an operation stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Nothing runs by itself. It waits for a person.
    Parked,
    /// Its saga's `undo` is running, or waits for its next try.
    Undoing,
    /// Its client has had the response, and its saga's `then` is to do the rest.
    Continuing,
    /// Its handler or its saga's `run` is running, or waits for its next try.
    Forward,
    /// One of its saga's methods [waits](crate::Steps::wait) for something outside, such as a bank.
    Waiting,
    /// It has ended, and only its history is left.
    Ended,
}

impl Stage {
    /// Every stage of an unfinished operation, with the one that most needs attention first.
    pub const ALL: &[Self] =
        &[Self::Parked, Self::Undoing, Self::Continuing, Self::Forward, Self::Waiting];

    /// Its name in lower case, such as `parked`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Parked => "parked",
            Self::Undoing => "undoing",
            Self::Continuing => "continuing",
            Self::Forward => "forward",
            Self::Waiting => "waiting",
            Self::Ended => "ended",
        }
    }
}
