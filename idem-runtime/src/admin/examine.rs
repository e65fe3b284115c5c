//! Reads all that is known of an operation.

use super::{
    operation::{Name, Operation},
    summary::{History, Unfinished},
};
use crate::{
    engine::{
        key::LiveKey,
        legacy,
        operations::state::{OperationState, load_unopened},
    },
    record::{self, Progress, State},
    refusal::Refusal,
    store::{Source, operations::Which},
    web::idempotency::Idempotency,
};

impl Idempotency {
    /// All that is known of one unfinished operation. `None` if it has ended, or has begun no step.
    pub async fn examine(&self, operation: &Operation) -> Result<Option<Unfinished>, Refusal> {
        let state = match operation.0 {
            Name::Exactly(id) => {
                let by_id = OperationState::load(self.calls(), Which::Id(id), Source::Any).await?;
                let state = match by_id {
                    Some(state) => Some(state),
                    // Only its key leads to an operation that an earlier release holds.
                    None => self.find_by_key(operation).await?,
                };
                state.filter(|state| state.id == id)
            }
            Name::Key { .. } | Name::Id(_) => self.find_by_key(operation).await?,
        };
        Ok(state.and_then(|state| Unfinished::of(&self.engine, &state)))
    }

    /// What is left of an operation that has ended. `None` if it has not, or if its
    /// [history](Self::keep_history_for) is gone. Of a key that has had several, this is the last.
    pub async fn history(&self, operation: &Operation) -> Result<Option<History>, Refusal> {
        Ok(self.latest(operation).await?.and_then(|state| History::of(&self.engine, &state)))
    }

    /// The operation that the key leads to now. `None` if the key's record is finished.
    async fn find_by_key(&self, operation: &Operation) -> Result<Option<OperationState>, Refusal> {
        match LiveKey::read(self.calls(), self.record_id(operation)?, Source::Any).await? {
            Some(found) if record::is_finished(&found.bytes) => Ok(None),
            Some(found) => Box::pin(self.operation_under(&found)).await,
            // The store may have lost the key alone.
            None => self.latest(operation).await,
        }
    }

    /// `None` too where the namespace has had no operation, since such an app may lack their tables.
    async fn latest(&self, operation: &Operation) -> Result<Option<OperationState>, Refusal> {
        let which = match &operation.0 {
            Name::Exactly(id) => Which::Id(*id),
            _ if self.routes().await?.is_empty() => return Ok(None),
            _ => Which::Key(self.record_id(operation)?),
        };
        OperationState::load(self.calls(), which, Source::Any).await
    }

    /// The operation that a key's record belongs to, if it is still kept.
    pub(super) async fn operation_under(
        &self,
        found: &LiveKey,
    ) -> Result<Option<OperationState>, Refusal> {
        let (calls, key) = (self.calls(), found.id);
        if let Progress::Legacy(_) = found.record.progress {
            if let Some(held) = Box::pin(legacy::upgrade(calls, key)).await? {
                return Ok(Some(held));
            }
        } else if legacy::has_steps(calls, found).await? {
            self.upgrade_earlier_releases().await?;
            if found.is_leased() {
                let held = Box::pin(legacy::held(calls)).await?;
                return Ok(held.into_iter().find(|held| held.id.key == key));
            }
        } else if found.record.ended.is_some() {
            // An earlier release may have ended it, and its history may be sealed with a retired key.
            let latest = load_unopened(calls, Which::Key(key), Source::Any).await?;
            let latest = latest.and_then(|latest| OperationState::open(&self.engine, latest).ok());
            let has_answer = |it: &OperationState| {
                it.status
                    .history()
                    .is_some_and(|ended| it.age() < ended.answer_until + found.remaining)
            };
            return Ok(latest.filter(has_answer));
        } else if !matches!(found.record.state, State::Operation(_)) {
            return Ok(None);
        }
        OperationState::load(calls, Which::Key(key), Source::Any).await
    }
}
