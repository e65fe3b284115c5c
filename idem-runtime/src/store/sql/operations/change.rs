//! The writes of an operation, as one value that can wait in a queue.

use std::{sync::Arc, time::Duration};

use crate::{
    identity::RecordId,
    store::{
        Priority,
        operations::{Begin, Changed, Checkpoint, KeyRecord, OperationId, Save, State},
        sql::queue::Queueable,
    },
};

/// The call of [`Operations`](crate::store::Operations) with the same name.
#[derive(Clone)]
pub(crate) enum Change {
    Begin(Begin),
    Append { version: u64, checkpoint: Checkpoint },
    Renew { id: OperationId, version: u64, lease: Duration },
    Save(Save),
    Finish(Save, KeyRecord),
}

impl Change {
    pub(crate) fn id(&self) -> OperationId {
        match self {
            Self::Begin(Begin { id, .. })
            | Self::Append { checkpoint: Checkpoint { id, .. }, .. }
            | Self::Renew { id, .. }
            | Self::Save(Save { id, .. })
            | Self::Finish(Save { id, .. }, _) => *id,
        }
    }

    /// The state that it writes.
    pub(crate) fn state(&self) -> Option<&State> {
        match self {
            Self::Begin(Begin { state, .. })
            | Self::Save(Save { state, .. })
            | Self::Finish(Save { state, .. }, _) => Some(state),
            Self::Append { .. } | Self::Renew { .. } => None,
        }
    }

    /// The record that it writes under the key.
    pub(crate) fn record(&self) -> Option<&KeyRecord> {
        match self {
            Self::Begin(Begin { record, .. }) | Self::Finish(_, record) => Some(record),
            Self::Append { .. } | Self::Renew { .. } | Self::Save(_) => None,
        }
    }

    /// The checkpoints that it adds, each with its position.
    pub(crate) fn checkpoints(&self) -> impl Iterator<Item = (u32, &Arc<[u8]>)> {
        let (first, bodies) = match self {
            Self::Begin(Begin { checkpoints, .. })
            | Self::Save(Save { checkpoints, .. })
            | Self::Finish(Save { checkpoints, .. }, _) => {
                (checkpoints.first, &*checkpoints.bodies)
            }
            Self::Append { checkpoint, .. } => {
                (checkpoint.position, std::slice::from_ref(&checkpoint.body))
            }
            Self::Renew { .. } => (0, [].as_slice()),
        };
        (first..=u32::MAX).zip(bodies)
    }
}

impl Queueable for Change {
    type Answer = Changed;

    fn key(&self) -> RecordId {
        self.id().key
    }

    fn priority(&self) -> Priority {
        match self {
            Self::Renew { .. } => Priority::Renewal,
            _ => Priority::Outcome,
        }
    }

    fn size(&self) -> usize {
        self.state().map_or(0, |state| state.body.len())
            + self.record().map_or(0, |it| it.record.len())
            + self.checkpoints().map(|(_, body)| body.len()).sum::<usize>()
    }
}
