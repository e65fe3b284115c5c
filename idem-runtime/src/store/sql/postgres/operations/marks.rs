//! Where a look at a queue starts.
//!
//! Each change of an operation leaves a dead entry in the index of its queue, and none can be removed
//! while an older snapshot is open. A look from the start of the queue would read them all.
//!
//! No write makes an operation due in the past. So once a look has found nothing before some time,
//! later looks can start there. That misses a write whose commit was very slow, and one made after the
//! clock was set back. A full look now and then finds those.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long after it has read the clock a write is expected to have committed.
const COMMIT_MILLIS: i64 = 2000;
/// The pause after a full look is this many times as long as that took, within the limits below.
const PAUSE_FACTOR: u32 = 100;
const MIN_PAUSE: Duration = Duration::from_secs(10);
const MAX_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct LowWaterMarks(Mutex<HashMap<u64, Mark>>);

struct Mark {
    /// In milliseconds since 1970.
    from: i64,
    next_full_look: Instant,
}

/// A look that is on its way.
pub(super) struct Look {
    queue: u64,
    /// `None` for a full look.
    from: Option<i64>,
    started: Instant,
}

impl Look {
    /// The earliest due time that it must read, in milliseconds since 1970.
    pub(super) fn from(&self) -> i64 {
        self.from.unwrap_or(0)
    }
}

impl LowWaterMarks {
    pub(super) fn start(&self, queue: u64) -> Look {
        let (marks, started) = (self.0.lock(), Instant::now());
        let mark = marks.get(&queue).filter(|mark| started < mark.next_full_look);
        Look { queue, from: mark.map(|mark| mark.from), started }
    }

    /// Takes the first due time that `look` saw, and the server's time.
    pub(super) fn end(&self, look: Look, first: Option<i64>, now: i64) {
        let from = first.unwrap_or(i64::MAX).min(now.saturating_sub(COMMIT_MILLIS));
        let mut marks = self.0.lock();
        if look.from.is_none() {
            let pause = (look.started.elapsed() * PAUSE_FACTOR).clamp(MIN_PAUSE, MAX_PAUSE);
            marks.insert(look.queue, Mark { from, next_full_look: Instant::now() + pause });
        } else if let Some(mark) = marks.get_mut(&look.queue)
            // Otherwise a full look has since found something that this one began after.
            && look.from() <= mark.from
        {
            mark.from = from;
        }
    }
}
