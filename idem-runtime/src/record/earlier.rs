//! Reads the statuses that were stored before there were sagas.
//!
//! Today's are stored under another name, so that an instance from that time cannot read them. It
//! would run a saga's steps by its own rules.

use std::time::Duration;

use serde::Deserialize;

use super::{
    Progress,
    listing::Listing,
    status::{Doubt, Phase, Status, as_millis},
};
use crate::identity::RecordId;

/// So long past the deadline, an undo could go on.
const UNDO_TIME: Duration = Duration::from_hours(3);

pub(super) fn progress(json: &[u8]) -> Option<Progress> {
    #[derive(Deserialize)]
    struct Stored {
        begun: Status,
    }
    let Stored { begun } = serde_json::from_slice(json).ok()?;
    Some(Progress::Begun(Box::new(upgraded(begun))))
}

pub(super) fn listing(json: &[u8]) -> Option<Listing> {
    #[derive(Deserialize)]
    struct Stored {
        id: RecordId,
        #[serde(with = "as_millis")]
        due: Duration,
        status: Status,
    }
    let Stored { id, due, status } = serde_json::from_slice(json).ok()?;
    Some(Listing { id, due, status: upgraded(status) })
}

fn upgraded(mut status: Status) -> Status {
    if status.phase == Phase::Undoing {
        status.deadline += UNDO_TIME;
        status.shares_names = Some(Phase::Undoing);
    }
    // Such a status does not say whether its last failure was a call. Going forward, it may be.
    if let (Phase::Forward, Some(failure)) = (status.phase, &status.failure) {
        let steps = failure.step.iter().cloned().collect();
        status.doubt = Doubt { steps, is_unnamed: failure.step.is_none(), at: status.touched };
    }
    status
}
