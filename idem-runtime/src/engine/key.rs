//! Reads a key's record for someone who does not have the client's key, such as an operator.

use std::time::Duration;

use bytes::Bytes;

use super::{
    calls::{Calls, refusal},
    decide,
};
use crate::{
    identity::{Caller, Identity, RecordId},
    record::{Record, State, Unreadable, Vacancy},
    refusal::Refusal,
    store::{Entry, Source},
    telemetry,
};

/// A key's live record. Its cookies stay sealed.
pub(crate) struct LiveKey {
    pub(crate) id: RecordId,
    pub(crate) bytes: Bytes,
    pub(crate) record: Record,
    pub(crate) remaining: Duration,
}

impl LiveKey {
    pub(crate) async fn try_read(
        calls: Calls<'_>,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Result<Self, (Unreadable, Entry)>>, Refusal> {
        let entry = calls.read(id, source).await.map_err(|error| refusal(id, error))?;
        Ok(entry.map(|entry| {
            let (bytes, remaining) = (entry.record.clone(), entry.remaining);
            let identity = Identity::keyless(id, Caller::NOBODY);
            match Record::open(&calls.engine.codec, identity, bytes.clone()) {
                Ok(record) => Ok(Self { id, bytes, record, remaining }),
                Err(why) => Err((why, entry)),
            }
        }))
    }

    /// A record that does not open is an error.
    pub(crate) async fn read(
        calls: Calls<'_>,
        id: RecordId,
        source: Source,
    ) -> Result<Option<Self>, Refusal> {
        let found = Self::try_read(calls, id, source).await?;
        found.transpose().map_err(|(why, _)| telemetry::unavailable(id, why))
    }

    pub(crate) fn is_leased(&self) -> bool {
        matches!(self.record.state, State::Running { ttl, .. } if decide::is_leased(ttl, self.remaining))
    }

    /// `None` if it has an owner, an operation or a response.
    pub(crate) fn vacancy(&self) -> Option<Vacancy> {
        match self.record.state {
            State::Vacant { vacancy, .. } => Some(vacancy),
            State::Running { .. } if !self.is_leased() => Some(Vacancy::Crashed),
            _ => None,
        }
    }
}
