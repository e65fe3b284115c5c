//! How an operation with steps has ended, as its key's last record says.

use bytes::{Buf, Bytes};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::identity::Masked;

/// How an operation with steps has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// It has done all of its work.
    Finished,
    /// Its undo has succeeded, or it had no effect to undo.
    Undone,
    /// An operator has settled it by hand.
    Closed,
}

impl Ending {
    /// Every ending.
    pub const ALL: &[Self] = &[Self::Finished, Self::Undone, Self::Closed];

    /// Its name in lower case, such as `undone`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Undone => "undone",
            Self::Closed => "closed",
        }
    }
}

/// What first took an operation off its way to being finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Its saga returned `Outcome::Refused`, or its handler gave a final 4xx with a call in doubt.
    Refused,
    /// Its deadline passed.
    Deadline,
    /// An operator undid it or closed it.
    Operator,
    /// Its saga returned `Failure::park`.
    Failure,
    /// An earlier release began it, and the store still had its checkpoints but not its key's record.
    LostKey,
    /// A [`wait`](crate::Steps::wait) reached its limit.
    WaitLimit,
    /// The app [cancelled](crate::Subject::cancel) it.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ended {
    pub(crate) how: Ending,
    pub(crate) cause: Option<Cause>,
}

const ENDINGS: [(u8, Ending); 3] =
    [(b'f', Ending::Finished), (b'u', Ending::Undone), (b'c', Ending::Closed)];
const CAUSES: [(u8, Option<Cause>); 8] = [
    (b'-', None),
    (b'r', Some(Cause::Refused)),
    (b'd', Some(Cause::Deadline)),
    (b'o', Some(Cause::Operator)),
    (b'f', Some(Cause::Failure)),
    (b'l', Some(Cause::LostKey)),
    (b'w', Some(Cause::WaitLimit)),
    (b'c', Some(Cause::Cancelled)),
];

impl Ended {
    pub(super) fn encode(self) -> [u8; 2] {
        fn letter<T: PartialEq>(table: &[(u8, T)], value: T) -> u8 {
            table.iter().find(|(_, listed)| *listed == value).map_or(0, |(letter, _)| *letter)
        }
        [letter(&ENDINGS, self.how), letter(&CAUSES, self.cause)]
    }

    pub(super) fn decode(body: &mut Bytes) -> Option<Self> {
        fn value<T: Copy>(table: &[(u8, T)], letter: u8) -> Option<T> {
            table.iter().find(|(listed, _)| *listed == letter).map(|(_, value)| *value)
        }
        let [how, cause] = body.try_get_u16().ok()?.to_be_bytes();
        Some(Self { how: value(&ENDINGS, how)?, cause: value(&CAUSES, cause)? })
    }

    /// The status that stands for a saga's answer where no handler has given it one.
    pub(crate) fn status(self) -> StatusCode {
        if self.how == Ending::Finished { StatusCode::OK } else { StatusCode::CONFLICT }
    }
}

/// A saga's answer that no handler has made a response of yet, as after a recovery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Unrendered {
    pub(crate) ended: Ended,
    /// What the operation's downstream keys are made from, for the handler that renders it.
    pub(crate) seed: Masked,
    pub(crate) json: Bytes,
}

impl Unrendered {
    pub(super) fn decode(ended: Ended, mut body: Bytes) -> Option<Self> {
        let seed = Masked { keyed: body.try_get_u128().ok()?, masked: body.try_get_u128().ok()? };
        Some(Self { ended, seed, json: body })
    }
}
