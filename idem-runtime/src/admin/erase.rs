//! Erases what is stored of one caller.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::unfinished::AT_ONCE;
use crate::{
    background::Backoff,
    engine::calls::refusal,
    identity::{Caller, Identity, RecordId, Scope},
    record::{self, Record, State, Unreadable, Writer},
    refusal::Refusal,
    store::{Condition, Priority, Put, Source, Write},
    web::idempotency::Idempotency,
};

/// So much of a finished record's start tells it from any other under its key.
const UNIQUE_PREFIX: usize = 64;
/// How often one erasure tries a page again, so that it outlasts a failover or a short migration.
const MOST_RETRIES: u32 = 4;
const PAUSES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));

/// What [`Idempotency::erase`] has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Erasure {
    /// How many finished keys have lost what was stored with them.
    pub erased: u64,
    /// The operations that are running or unfinished. Each is erased by itself soon after it has
    /// ended, by any instance. A record that this instance cannot open is here too, and is erased by
    /// one that can.
    pub left: Vec<RecordId>,
}

pub(super) enum Fate {
    Erased,
    /// It is running or unfinished.
    Left,
    /// It holds nothing yet. But a transaction may be running under it, or a retry may take it up.
    Unanswered,
    Unreadable(Unreadable),
    HadNothing,
}

impl Fate {
    /// Whether nothing more can come to be stored for the key's operation.
    pub(super) fn is_settled(&self) -> bool {
        matches!(self, Self::Erased | Self::HadNothing)
    }
}

impl Idempotency {
    /// Erases the caller's stored responses, step values and labels.
    ///
    /// An erased key is still known to have run, so its retry gets 410 and never runs the handler.
    /// This reads the start of every record in the store, a thousand at a time, behind the calls of
    /// requests. It succeeds only if it has seen them all, and is safe to call again after an error.
    ///
    /// ```
    /// # async fn example(idempotency: idem_runtime::Idempotency) -> Result<(), idem_runtime::Refusal> {
    /// let erasure = idempotency.erase(idem_runtime::Scope::user("ada")).await?;
    /// println!("{} erased, and {} to follow", erasure.erased, erasure.left.len());
    /// # Ok(()) }
    /// ```
    pub async fn erase(&self, scope: Scope) -> Result<Erasure, Refusal> {
        let caller = Caller::new(&self.engine.namespace, &scope)?;
        self.engine.follow_up_erasures();
        let (mut erasure, mut cursor) = (Erasure::default(), None);
        let (mut retries, mut backoff) = (0, PAUSES);
        loop {
            match self.erase_page(caller, cursor.clone(), &mut erasure).await {
                Ok(None) => break,
                Ok(next) => cursor = next,
                Err(Refusal::StoreUnavailable) if retries < MOST_RETRIES => {
                    retries += 1;
                    sleep(backoff.pause()).await;
                }
                Err(refusal) => return Err(refusal),
            }
        }
        tracing::info!(erasure.erased, left = erasure.left.len(), "erased a caller's records");
        Ok(erasure)
    }

    /// Returns the cursor of the next page, unless this is the last.
    async fn erase_page(
        &self,
        caller: Caller,
        cursor: Option<Bytes>,
        erasure: &mut Erasure,
    ) -> Result<Option<Bytes>, Refusal> {
        let (index, calls) = (self.engine.index()?, self.engine.calls(Priority::Recovery, caller));
        let page = calls.send("index", || index.records(cursor.clone())).await;
        let page = page.map_err(|error| refusal("index", error))?;
        let own = page.heads.iter().filter(|(_, head)| record::caller_of(head) == Some(caller));
        let own: Vec<_> = own.map(|(id, _)| *id).collect();
        let mut fates = stream::iter(own)
            .map(|id| async move {
                let fate = self.erase_key(id).await?;
                if !fate.is_settled() {
                    self.erase_later(id).await?;
                }
                Ok::<_, Refusal>((id, fate))
            })
            .buffer_unordered(AT_ONCE);
        while let Some((id, fate)) = fates.try_next().await? {
            // A scan may return a record twice, and its operation may have ended in between.
            erasure.left.retain(|left| *left != id);
            match fate {
                Fate::Erased => erasure.erased += 1,
                Fate::Left => erasure.left.push(id),
                Fate::Unreadable(unreadable) => {
                    tracing::warn!(%id, %unreadable, "a record was not erased");
                    erasure.left.push(id);
                }
                Fate::Unanswered | Fate::HadNothing => {}
            }
        }
        Ok(page.next)
    }

    pub(super) async fn erase_key(&self, id: RecordId) -> Result<Fate, Refusal> {
        let found = match self.calls().try_load(id, Source::Primary).await? {
            None => return Ok(Fate::HadNothing),
            Some(Ok(found)) => found,
            Some(Err((unreadable, _))) => return Ok(Fate::Unreadable(unreadable)),
        };
        let Record { caller, fingerprint, ref state, ref progress, ended } = found.record;
        let status = match state {
            State::Answered(answer) | State::Unstored(answer) => answer.status,
            State::Unrendered(answer) => answer.ended.status(),
            State::Running { .. } | State::Vacant { .. } => {
                let is_under_way = found.lease_left().is_some() || progress.status().is_some();
                return Ok(if is_under_way { Fate::Left } else { Fate::Unanswered });
            }
        };
        self.spend_log(id, found.remaining).await?;
        if matches!(state, State::Unstored(answer) if answer.headers.is_empty()) {
            return Ok(Fate::HadNothing);
        }
        let (codec, identity) = (&self.engine.codec, Identity::keyless(id, caller));
        let writer = Writer { codec, identity, fingerprint, limit: 0, ended };
        let note = writer.finished(status, std::iter::empty(), None);
        let prefix = &found.bytes[..found.bytes.len().min(UNIQUE_PREFIX)];
        let written = self
            .calls()
            .write(Put::new(id, &note, found.remaining).condition(Condition::Prefix(prefix)))
            .await;
        Ok(match written.map_err(|error| refusal(id, error))? {
            Write::Blocked(other) if *other != *note => Fate::Left,
            _ => Fate::Erased,
        })
    }
}
