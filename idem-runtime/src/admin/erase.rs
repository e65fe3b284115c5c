//! Erases what is stored of one caller.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::unfinished::AT_ONCE;
use crate::{
    engine::calls::refusal,
    identity::{Caller, Identity, RecordId, Scope},
    record::{self, State, Writer},
    refusal::Refusal,
    store::{Condition, Priority, Put, Source, Write},
    web::idempotency::Idempotency,
};

/// So much of a finished record's start tells it from any other under its key.
const UNIQUE_PREFIX: usize = 64;

/// What [`Idempotency::erase`] has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Erasure {
    /// How many finished keys have lost what was stored with them.
    pub erased: u64,
    /// The operations that are running or unfinished, and were left alone. Erase again once they
    /// have ended. A record that this instance cannot open is here too.
    pub left: Vec<RecordId>,
}

enum Fate {
    Erased,
    Left(RecordId),
    HadNothing,
}

impl Idempotency {
    /// Erases the caller's stored responses, step values and labels.
    ///
    /// An erased key is still known to have run, so its retry gets 410 and never runs the handler.
    /// This reads the start of every record in the store, a thousand at a time, behind the calls of
    /// requests. It is safe to call again after an error.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), idem_runtime::Refusal> {
    /// let erasure = idempotency.erase(idem_runtime::Scope::user("ada")).await?;
    /// assert!(erasure.left.is_empty(), "a payment of hers is still under way");
    /// # Ok(()) }
    /// ```
    pub async fn erase(&self, scope: Scope) -> Result<Erasure, Refusal> {
        let (index, caller) = (self.engine.index()?, Caller::new(&self.engine.namespace, &scope)?);
        let (calls, mut erasure, mut cursor) =
            (self.engine.calls(Priority::Recovery, caller), Erasure::default(), None);
        loop {
            let page = calls.send("index", || index.records(cursor.clone())).await;
            let page = page.map_err(|error| refusal("index", error))?;
            let own = page.heads.iter().filter(|(_, head)| record::caller_of(head) == Some(caller));
            let own: Vec<_> = own.map(|(id, _)| *id).collect();
            let fates: Vec<_> = stream::iter(own)
                .map(|id| self.erase_key(id))
                .buffer_unordered(AT_ONCE)
                .try_collect()
                .await?;
            for fate in fates {
                match fate {
                    Fate::Erased => erasure.erased += 1,
                    Fate::Left(id) if !erasure.left.contains(&id) => erasure.left.push(id),
                    Fate::Left(_) | Fate::HadNothing => {}
                }
            }
            cursor = page.next;
            if cursor.is_none() {
                tracing::info!(
                    erasure.erased,
                    left = erasure.left.len(),
                    "erased a caller's records"
                );
                return Ok(erasure);
            }
        }
    }

    async fn erase_key(&self, id: RecordId) -> Result<Fate, Refusal> {
        let found = match self.calls().try_load(id, Source::Primary).await? {
            None => return Ok(Fate::HadNothing),
            Some(Ok(found)) => found,
            Some(Err((unreadable, _))) => {
                tracing::warn!(%id, %unreadable, "a record was not erased");
                return Ok(Fate::Left(id));
            }
        };
        let (State::Answered(answer) | State::Unstored(answer)) = &found.record.state else {
            let is_under_way =
                found.lease_left().is_some() || found.record.progress.status().is_some();
            return Ok(if is_under_way { Fate::Left(id) } else { Fate::HadNothing });
        };
        self.spend_log(id, found.remaining).await?;
        if matches!(found.record.state, State::Unstored(_)) && answer.headers.is_empty() {
            return Ok(Fate::HadNothing);
        }
        let (identity, fingerprint) =
            (Identity::keyless(id, found.record.caller), found.record.fingerprint);
        let note =
            Writer { codec: &self.engine.codec, identity, fingerprint, limit: 0, ended: None }
                .finished(answer.status, std::iter::empty(), None);
        let prefix = &found.bytes[..found.bytes.len().min(UNIQUE_PREFIX)];
        let written = self
            .calls()
            .write(Put::new(id, &note, found.remaining).condition(Condition::Prefix(prefix)))
            .await;
        Ok(match written.map_err(|error| refusal(id, error))? {
            Write::Blocked(other) if *other != *note => Fate::Left(id),
            _ => Fate::Erased,
        })
    }
}
