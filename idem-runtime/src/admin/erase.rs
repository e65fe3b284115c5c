//! Erases what is stored of one caller.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::AT_ONCE;
use crate::{
    background::Backoff,
    engine::{
        calls::refusal,
        key::LiveKey,
        legacy,
        operations::{
            amend::amend,
            state::{OperationState, load_unopened},
            write::Change,
        },
    },
    identity::{Caller, Identity, RecordId, Scope},
    record::{
        self, Record, State, Unreadable, Writer,
        ending::Ending,
        status::{Hook, Status},
    },
    refusal::Refusal,
    store::{
        Condition, Priority, Put, Source, Write,
        operations::{Among, Which},
    },
    web::idempotency::Idempotency,
};

/// So much of a finished record's start tells it from any other under its key.
const UNIQUE_PREFIX: usize = 64;
/// How many histories are read in one call.
const HISTORIES_PER_PAGE: usize = 512;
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

enum Fate {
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
    fn is_settled(&self) -> bool {
        matches!(self, Self::Erased | Self::HadNothing)
    }
}

impl Idempotency {
    /// Erases the caller's stored responses, step values, labels and history.
    ///
    /// An erased key is still known to have run, so its retry gets 410 and never runs the handler.
    /// This reads the start of every record in the store and every history in the namespace, a page at
    /// a time, behind the calls of requests. It succeeds only if it has seen them all, and is safe to call again after an error.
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
        self.erase_histories(caller, &mut erasure).await?;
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

    /// A history outlives its key, so the keys do not lead to them all.
    async fn erase_histories(&self, caller: Caller, erasure: &mut Erasure) -> Result<(), Refusal> {
        let (calls, failed) =
            (self.engine.calls(Priority::Recovery, caller), |it| refusal("history", it));
        let routes = calls.routes().await.map_err(failed)?;
        let lists: Vec<_> = (routes.iter())
            .flat_map(|route| Ending::ALL.iter().map(|it| self.engine.list(route, it.as_str())))
            .collect();
        for list in lists {
            let (store, mut after) = (self.engine.operations()?, None);
            loop {
                let find = || store.find(Among::List(list), after, HISTORIES_PER_PAGE);
                let page = calls.send("find", find).await.map_err(failed)?;
                for stored in page.iter().filter(|it| record::caller_of(&it.body) == Some(caller)) {
                    let id = stored.position.id;
                    if !self.erase_history(Which::Id(id)).await? && !erasure.left.contains(&id.key)
                    {
                        self.erase_later(id.key).await?;
                        erasure.left.push(id.key);
                    }
                }
                let Some(last) = page.get(HISTORIES_PER_PAGE - 1) else { break };
                after = Some(last.position);
            }
        }
        Ok(())
    }

    /// Says whether nothing is left of it. `on_ended` has its call first, and one that does not open
    /// is left to an instance that has its key.
    async fn erase_history(&self, which: Which) -> Result<bool, Refusal> {
        let is_left =
            |state: &OperationState| state.status.history().is_some_and(|it| it.events.is_some());
        let loaded = load_unopened(self.calls(), which, Source::Primary);
        let which = match loaded.await?.map(|loaded| OperationState::open(&self.engine, loaded)) {
            Some(Ok(state)) if is_left(&state) => Which::Id(state.id),
            opened => return Ok(!matches!(opened, Some(Err(_)))),
        };
        let apply = |edit: fn(&mut Status)| {
            amend(self.calls(), which, move |state| {
                let is_done = state.status.history().is_some_and(|it| it.hook == Hook::Done);
                let may_erase = is_left(state) && is_done && !state.is_leased();
                Ok::<_, Refusal>(may_erase.then(|| {
                    edit(&mut state.status);
                    Change::to(&state.status)
                }))
            })
        };
        // An erased history is in no list, so a retry could not find it. It stays in its list until the
        // replicas have confirmed that it is empty.
        apply(Status::empty_history).await?;
        Ok(!apply(Status::erase_history).await?.as_ref().is_some_and(is_left))
    }

    /// Erases a key that an erasure had to leave, and its operation's history. Says whether that is all.
    pub(super) async fn erase_leftover(&self, id: RecordId) -> Result<bool, Refusal> {
        let has_operations = async { Ok::<_, Refusal>(!self.routes().await?.is_empty()) };
        Ok(self.erase_key(id).await?.is_settled()
            && (!has_operations.await? || self.erase_history(Which::Key(id)).await?))
    }

    async fn erase_key(&self, id: RecordId) -> Result<Fate, Refusal> {
        let found = match LiveKey::try_read(self.calls(), id, Source::Primary).await? {
            None => return Ok(Fate::HadNothing),
            Some(Ok(found)) => found,
            Some(Err((unreadable, _))) => return Ok(Fate::Unreadable(unreadable)),
        };
        let Record { caller, fingerprint, ref state, ended, ref saga_answer, .. } = found.record;
        let status = match state {
            State::Answered(answer) | State::Unstored(answer) => answer.status,
            State::Unrendered(answer) => answer.ended.status(),
            State::Running { .. } | State::Vacant { .. } | State::Operation(_) => {
                let is_under_way = found.is_leased() || found.record.has_begun();
                return Ok(if is_under_way { Fate::Left } else { Fate::Unanswered });
            }
        };
        legacy::erase(self.calls(), id, found.remaining).await?;
        let had_nothing = matches!(state, State::Unstored(answer) if answer.headers.is_empty())
            && saga_answer.is_none();
        let (codec, identity) = (&self.engine.codec, Identity::keyless(id, caller));
        let writer = Writer { ended, ..Writer::new(codec, identity, fingerprint) };
        let note = match had_nothing {
            // It is written over itself, because an earlier try may have reached only the primary.
            true => Arc::from(&*found.bytes),
            false => writer.finished(status, std::iter::empty(), None),
        };
        let prefix = &found.bytes[..found.bytes.len().min(UNIQUE_PREFIX)];
        let written = self
            .calls()
            .write(Put::new(id, &note, found.remaining).condition(Condition::Prefix(prefix)))
            .await;
        Ok(match written.map_err(|error| refusal(id, error))? {
            Write::Blocked(other) if *other != *note => Fate::Left,
            _ if had_nothing => Fate::HadNothing,
            _ => Fate::Erased,
        })
    }
}
