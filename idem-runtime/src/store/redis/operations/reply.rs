//! What the scripts reply with.

use std::time::Duration;

use bytes::Bytes;
use redis::{FromRedisValue, ParsingError, Value};

use super::names::{self, Place, Subject};
use crate::store::{
    operations::{Changed, Loaded, OperationId, Position, Stored},
    redis::errors::Failure,
};

/// Orders the writes to one operation. It is a time in microseconds, or a little more.
pub(super) type Ticket = u64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Done,
    Conflict,
    SubjectTaken,
    /// Nothing has changed, since the write needs a ticket, or a newer one.
    Unannounced,
}

impl Outcome {
    pub(super) fn changed(self) -> Result<Changed, Failure> {
        match self {
            Self::Done => Ok(Changed::Done),
            Self::Conflict => Ok(Changed::Conflict),
            Self::SubjectTaken => Ok(Changed::SubjectTaken),
            Self::Unannounced => Err(Failure::Contended),
        }
    }

    /// A write is done only once the replicas have it.
    pub(super) fn confirmed(self, is_confirmed: bool) -> Result<Self, Failure> {
        if self == Self::Done && !is_confirmed { Err(Failure::Unconfirmed) } else { Ok(self) }
    }
}

impl FromRedisValue for Outcome {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        match &*String::from_redis_value(value)? {
            "done" => Ok(Self::Done),
            "conflict" => Ok(Self::Conflict),
            "taken" => Ok(Self::SubjectTaken),
            "unannounced" => Ok(Self::Unannounced),
            _ => Err("the outcome of a write is unknown".into()),
        }
    }
}

pub(super) struct Id(pub(super) OperationId);

impl FromRedisValue for Id {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let bytes = Vec::<u8>::from_redis_value(value)?;
        Ok(Self(names::decode(&bytes).ok_or("an operation's id is too short")?.0))
    }
}

impl FromRedisValue for Subject {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        Self::parse(&String::from_redis_value(value)?).ok_or("a subject cannot be read".into())
    }
}

/// An operation without its body and its checkpoints.
pub(super) struct Head {
    pub(super) position: Position,
    version: u64,
    age: Duration,
    is_leased: bool,
    /// Its queue, or the deletions.
    pub(super) timeline: Option<Place>,
    pub(super) due: i64,
    /// Its list and its tags.
    pub(super) listings: Vec<Place>,
    pub(super) subject: Option<Subject>,
    /// The ticket of its `begin`, if it has a subject.
    pub(super) began_with: Ticket,
    pub(super) holds_subject: bool,
}

impl FromRedisValue for Head {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        type Fields = (Id, u64, i64, u64, bool, String, i64, String, String, Ticket, bool);
        let (
            id,
            version,
            began_at,
            age,
            is_leased,
            timeline,
            due,
            listings,
            subject,
            ticket,
            holds,
        ) = Fields::from_redis_value(value)?;
        Ok(Self {
            position: Position { began_at, id: id.0 },
            version,
            age: Duration::from_millis(age),
            is_leased,
            timeline: Place::split(&timeline).next(),
            due,
            listings: Place::split(&listings).collect(),
            subject: Subject::parse(&subject),
            began_with: ticket,
            holds_subject: holds,
        })
    }
}

/// An operation. Its body and its checkpoints are empty unless the call has asked for them.
pub(super) struct Row {
    pub(super) head: Head,
    body: Bytes,
    checkpoints: Vec<Bytes>,
}

impl Row {
    pub(super) fn stored(self) -> Stored {
        self.loaded().stored
    }

    pub(super) fn loaded(self) -> Loaded {
        let Self { head: Head { position, age, version, is_leased, .. }, body, checkpoints } = self;
        Loaded { stored: Stored { position, age, version, is_leased, body }, checkpoints }
    }
}

impl FromRedisValue for Row {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (head, body, checkpoints) = <(Head, Vec<u8>, Vec<Vec<u8>>)>::from_redis_value(value)?;
        let checkpoints = checkpoints.into_iter().map(Bytes::from).collect();
        Ok(Self { head, body: body.into(), checkpoints })
    }
}
