//! The stored format. `docs/format.md` lays it out, and released bytes never change meaning.

mod answer;
pub(crate) mod checkpoint;
pub(crate) mod doubt;
pub(crate) mod ending;
pub(crate) mod envelope;
pub(crate) mod lists;
pub(crate) mod seal;
pub(crate) mod stage;
pub(crate) mod status;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use http::{HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

pub(crate) use self::answer::Answer;
use self::{
    ending::{Ended, Unrendered},
    envelope::{Codec, Envelope, HEAD},
};
use crate::identity::{Caller, Fingerprint, Identity, Masked};

const RUNNING: u8 = b'r';
const RELEASED: u8 = b'f';
const OPEN: u8 = b'o';
const CRASHED: u8 = b'c';
const ANSWERED: u8 = b'a';
const UNSTORED: u8 = b'u';
/// It says how an operation with steps has ended, and holds one of the two above or the one below.
const ENDED: u8 = b'e';
const UNRENDERED: u8 = b'j';
/// As `ENDED`, and it has the saga's own answer too.
const ENDED_WITH_ANSWER: u8 = b'E';
/// The key belongs to an operation that has begun its steps.
const OPERATION: u8 = b'O';

/// The size of a plain handler's running record, without encryption.
pub(crate) const CLAIM_BYTES: usize = HEAD + 48;

/// Tells one claim of a key from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub(crate) [u8; 16]);

impl Token {
    pub(crate) fn random() -> Self {
        Self(rand::random::<u128>().to_ne_bytes())
    }

    /// In format 1, the first half of a token is its generation.
    pub(crate) fn generation(self) -> Generation {
        Generation((u128::from_be_bytes(self.0) >> 64) as u64)
    }
}

/// Tells one use of a key from the uses before and after it. Each successor inherits it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Generation(pub(crate) u64);

/// What is stored under a key's own id.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) caller: Caller,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) state: State,
    pub(crate) progress: Progress,
    /// How its operation has ended, if that had begun its steps.
    pub(crate) ended: Option<Ended>,
    /// The answer of a saga that has a subject, as JSON.
    pub(crate) saga_answer: Option<Bytes>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// The lease is over once `ttl` or less of the record's lifetime remains. `revision` tells one
    /// claim of its owner from another.
    Running {
        owner: Token,
        revision: u32,
        ttl: Duration,
    },
    /// The last owner's token stays, so that a late copy of an earlier takeover cannot match.
    Vacant {
        owner: Token,
        vacancy: Vacancy,
    },
    /// Its operation has begun, and has this number. That holds the lease from then on.
    Operation(u32),
    Answered(Answer),
    /// The handler ran, but only the status and `Location` of its response are known.
    Unstored(Answer),
    Unrendered(Unrendered),
}

/// Why a key that has been used has neither an owner nor a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vacancy {
    Released,
    /// Released, and no longer bound to its request, so that a corrected one may take it.
    Open,
    Crashed,
}

/// What a running or vacant key says of its handler's steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Progress {
    /// Its handler takes no `Steps`, or the record is of format 1 and does not say.
    #[default]
    #[serde(skip)]
    Plain,
    /// Its handler takes `Steps`, and has begun none.
    Unbegun {
        generation: Generation,
        /// The key comes from a plain handler or from format 1. It keeps their downstream keys,
        /// and may have steps of format 1.
        is_inherited: bool,
    },
    /// An earlier release has begun its steps. Only `legacy` reads this JSON.
    #[serde(skip)]
    Legacy(Bytes),
}

impl Progress {
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::Plain => Vec::new(),
            Self::Unbegun { .. } => json(self),
            Self::Legacy(json) => json.to_vec(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("the record has format version {0}, which this release does not know")]
    Version(u8),
    #[error("the record is damaged")]
    Damaged,
    #[error("the record is encrypted, and was altered or sealed with a key that is not known here")]
    Sealed,
}

/// Makes the records of one key.
#[derive(Clone, Copy)]
pub(crate) struct Writer<'a> {
    pub(crate) codec: &'a Codec,
    pub(crate) identity: Identity,
    pub(crate) fingerprint: Fingerprint,
    /// The most that a stored response's headers and body may take.
    pub(crate) limit: usize,
    /// What a last record says of its operation's end.
    pub(crate) ended: Option<Ended>,
    /// What such a record keeps beside its response, for [`Subject`](crate::Subject).
    pub(crate) saga_answer: Option<&'a [u8]>,
}

/// How one owner's running records start.
pub(crate) struct OwnerPrefix([u8; HEAD + 20]);

impl OwnerPrefix {
    pub(crate) fn any_revision(&self) -> &[u8] {
        &self.0[..HEAD + 16]
    }

    pub(crate) fn this_revision(&self) -> &[u8] {
        &self.0
    }
}

impl<'w> Writer<'w> {
    /// A writer that stores no response's body.
    pub(crate) fn new(codec: &'w Codec, identity: Identity, fingerprint: Fingerprint) -> Self {
        Self { codec, identity, fingerprint, limit: 0, ended: None, saga_answer: None }
    }

    pub(crate) fn prefix(self, owner: Token, revision: u32) -> OwnerPrefix {
        let mut prefix = [0; HEAD + 20];
        prefix[..HEAD].copy_from_slice(&self.codec.head(RUNNING, self.identity.caller));
        prefix[HEAD..HEAD + 16].copy_from_slice(&owner.0);
        prefix[HEAD + 16..].copy_from_slice(&revision.to_be_bytes());
        OwnerPrefix(prefix)
    }

    /// `renewals` changes the bytes on each renewal, which voids a takeover that was about to happen.
    pub(crate) fn running(
        self,
        prefix: &OwnerPrefix,
        ttl: Duration,
        renewals: u32,
        progress: &Progress,
    ) -> Arc<[u8]> {
        let (ttl, renewals) = (millis(ttl).to_be_bytes(), renewals.to_be_bytes());
        let body = [&self.fingerprint.0[..], &ttl, &renewals, &progress.encode()];
        self.codec.wrap(self.identity.id, &prefix.0, &body)
    }

    pub(crate) fn vacant(self, why: Vacancy, owner: Token, progress: &Progress) -> Arc<[u8]> {
        let kind = match why {
            Vacancy::Released => RELEASED,
            Vacancy::Open => OPEN,
            Vacancy::Crashed => CRASHED,
        };
        let clear = [&self.codec.head(kind, self.identity.caller)[..], &owner.0].concat();
        self.codec.wrap(self.identity.id, &clear, &[&self.fingerprint.0, &progress.encode()])
    }

    pub(crate) fn operation(self, number: u32) -> Arc<[u8]> {
        let head = self.codec.head_of_format_3(OPERATION, self.identity.caller);
        self.codec.wrap(self.identity.id, &head, &[&self.fingerprint.0, &number.to_be_bytes()])
    }

    /// Without a `body`, or past the limit, the record is a note that the handler ran.
    pub(crate) fn finished<'a>(
        self,
        status: StatusCode,
        headers: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
        body: Option<&[u8]>,
    ) -> Arc<[u8]> {
        let head = answer::Head::new(self, status, headers, body.map(<[u8]>::len));
        let (kind, body) = match body.filter(|_| head.is_whole) {
            Some(body) => (ANSWERED, body),
            None => (UNSTORED, &[][..]),
        };
        self.last(kind, [&head.word.to_be_bytes(), &head.listed, body])
    }

    /// Past the limit, the record is a note that the saga has ended.
    pub(crate) fn unrendered(self, ended: Ended, seed: Masked, json: &[u8]) -> Arc<[u8]> {
        let writer = self.ending(ended);
        if json.len() > self.limit {
            return writer.finished(ended.status(), std::iter::empty(), None);
        }
        writer.last(UNRENDERED, [&seed.keyed.to_be_bytes(), &seed.masked.to_be_bytes(), json])
    }

    pub(crate) fn ending(self, ended: Ended) -> Self {
        Self { ended: Some(ended), ..self }
    }

    /// A key's last record, with `ended` in place of what it says of the operation's end. The rest
    /// is copied as it is, since its cookies open only for the client.
    pub(crate) fn with_ending(self, record: Bytes, ended: Ended) -> Result<Arc<[u8]>, Unreadable> {
        let Envelope { kind, caller, body, .. } =
            self.codec.unwrap(self.identity.id, record, |_| 0)?;
        let (head, rest): (_, [&[u8]; 2]) = match (kind, &*body) {
            (ENDED_WITH_ANSWER, [_, _, rest @ ..]) => {
                (self.codec.head_of_format_3(kind, caller), [&[], rest])
            }
            (ENDED, [_, _, rest @ ..]) => (self.codec.head(kind, caller), [&[], rest]),
            (ANSWERED | UNSTORED, rest) => (self.codec.head(ENDED, caller), [&[kind], rest]),
            _ => return Err(Unreadable::Damaged),
        };
        Ok(self.codec.wrap(self.identity.id, &head, &[&ended.encode(), rest[0], rest[1]]))
    }

    fn last(self, kind: u8, [first, second, third]: [&[u8]; 3]) -> Arc<[u8]> {
        let Self { codec, identity: Identity { id, caller, .. }, .. } = self;
        let print = &self.fingerprint.0;
        match (self.ended.map(Ended::encode), self.saga_answer) {
            (None, _) => codec.wrap(id, &codec.head(kind, caller), &[print, first, second, third]),
            (Some(ended), None) => {
                let body = [&ended, &[kind][..], print, first, second, third];
                codec.wrap(id, &codec.head(ENDED, caller), &body)
            }
            (Some(ended), Some(json)) => {
                let length = (json.len() as u32).to_be_bytes();
                let body = [&ended, &length[..], json, &[kind], print, first, second, third];
                codec.wrap(id, &codec.head_of_format_3(ENDED_WITH_ANSWER, caller), &body)
            }
        }
    }
}

impl Record {
    /// A response's cookies open only with the `identity` that the client's own key gives. With any
    /// other they are left out.
    pub(crate) fn open(
        codec: &Codec,
        identity: Identity,
        stored: Bytes,
    ) -> Result<Self, Unreadable> {
        let clear_bytes = |kind| match kind {
            RUNNING => 20,
            RELEASED | OPEN | CRASHED => 16,
            _ => 0,
        };
        let envelope = codec.unwrap(identity.id, stored, clear_bytes)?;
        Self::decode(envelope, identity).ok_or(Unreadable::Damaged)
    }

    fn decode(envelope: Envelope, identity: Identity) -> Option<Self> {
        let Envelope { is_version_1, kind, caller, mut clear, mut body } = envelope;
        let has_ended = matches!(kind, ENDED | ENDED_WITH_ANSWER) && !is_version_1;
        let ended = if has_ended { Some(Ended::decode(&mut body)?) } else { None };
        let mut saga_answer = None;
        if has_ended && kind == ENDED_WITH_ANSWER {
            let length = body.try_get_u32().ok()?.try_into().ok()?;
            saga_answer = Some(take(&mut body, length)?);
        }
        let kind = if has_ended { body.try_get_u8().ok()? } else { kind };
        if has_ended || matches!(kind, ANSWERED | UNSTORED | OPERATION) {
            let fingerprint = Fingerprint(sixteen(&mut body)?);
            let answer = |body| Answer::decode(body, (!is_version_1).then_some(identity.secret));
            let state = match kind {
                ANSWERED => State::Answered(answer(body)?),
                UNSTORED => State::Unstored(answer(body).filter(|it| it.body.is_empty())?),
                UNRENDERED => State::Unrendered(Unrendered::decode(ended?, body)?),
                OPERATION if !has_ended => State::Operation(body.try_get_u32().ok()?),
                _ => return None,
            };
            let progress = Progress::Plain;
            return Some(Self { caller, fingerprint, state, progress, ended, saga_answer });
        }
        let owner = Token(sixteen(if is_version_1 { &mut body } else { &mut clear })?);
        let fingerprint = Fingerprint(sixteen(&mut body)?);
        let state = match kind {
            RUNNING => {
                let ttl = Duration::from_millis(body.try_get_u64().ok()?);
                let _renewals = body.try_get_u32().ok()?;
                State::Running { owner, revision: clear.try_get_u32().unwrap_or(0), ttl }
            }
            RELEASED => State::Vacant { owner, vacancy: Vacancy::Released },
            OPEN => State::Vacant { owner, vacancy: Vacancy::Open },
            CRASHED => State::Vacant { owner, vacancy: Vacancy::Crashed },
            _ => return None,
        };
        let progress = match body.is_empty() {
            true => Progress::Plain,
            false if is_version_1 => return None,
            false => serde_json::from_slice(&body).unwrap_or(Progress::Legacy(body)),
        };
        Some(Self { caller, fingerprint, state, progress, ended, saga_answer })
    }

    /// Whether its operation has begun its steps and has not ended.
    pub(crate) fn has_begun(&self) -> bool {
        matches!(self.state, State::Operation(_)) || matches!(self.progress, Progress::Legacy(_))
    }
}

/// Whose a key's record or an operation's status is, given its start. It is `None` for format 1 and for steps.
pub(crate) fn caller_of(head: &[u8]) -> Option<Caller> {
    match head {
        [
            envelope::VERSION,
            RUNNING | RELEASED | OPEN | CRASHED | ANSWERED | UNSTORED | ENDED,
            rest @ ..,
        ]
        | [envelope::VERSION_3, _, rest @ ..] => rest.first_chunk().copied().map(Caller),
        _ => None,
    }
}

/// Whether a key's record is its last, going by its start. Format 1 sealed no other.
pub(crate) fn is_finished(head: &[u8]) -> bool {
    matches!(head, [_, ANSWERED | UNSTORED | ENDED | ENDED_WITH_ANSWER, ..] | [1, b's', ..])
}

/// Whether a key's record may be the last one of an operation with steps, going by its start.
pub(crate) fn may_end_an_operation(head: &[u8]) -> bool {
    matches!(head, [_, ENDED | ENDED_WITH_ANSWER, ..])
}

/// The types here have only string keys and finite numbers, so this cannot fail.
pub(crate) fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

pub(crate) fn sixteen(bytes: &mut Bytes) -> Option<[u8; 16]> {
    bytes.try_get_u128().ok().map(u128::to_be_bytes)
}

fn take(bytes: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= bytes.len()).then(|| bytes.split_to(length))
}

/// A lifetime as stores count it. It is at least one, because Redis takes no less.
pub(crate) fn millis(lifetime: Duration) -> i64 {
    i64::try_from(lifetime.as_millis()).unwrap_or(i64::MAX).max(1)
}
