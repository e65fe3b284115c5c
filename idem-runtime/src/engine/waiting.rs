//! Duplicates that wait for the first copy's response.
//!
//! The waiters for one operation stand in line, and only the one in front asks the store. It hands
//! its answer down the line, so a thousand waiters poll no more than one does.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::Span;

use super::{Engine, Outcome, Task, Tried, Work, policy::OnStoreError, try_key};
use crate::{
    background::Backoff,
    identity::{Fingerprint, RecordId},
    record::Answer,
    refusal::Refusal,
};

const POLLING: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100));

type Operation = (RecordId, Fingerprint);

#[derive(Default)]
pub(super) struct Lines(Mutex<HashMap<Operation, Weak<Line>>>);

struct Line {
    /// Whoever holds this lock is in front.
    answer: tokio::sync::Mutex<Option<Answer>>,
    operation: Operation,
    lines: Arc<Lines>,
}

impl Line {
    fn join(lines: &Arc<Lines>, operation: Operation) -> Arc<Self> {
        let mut open = lines.0.lock();
        let place = open.entry(operation).or_default();
        place.upgrade().unwrap_or_else(|| {
            let line = Arc::new(Self { answer: None.into(), operation, lines: Arc::clone(lines) });
            *place = Arc::downgrade(&line);
            line
        })
    }

    /// Sends later arrivals to a new line.
    fn close(&self) {
        let mut open = self.lines.0.lock();
        if open.get(&self.operation).is_some_and(|line| std::ptr::eq(line.as_ptr(), self)) {
            open.remove(&self.operation);
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.close();
    }
}

/// This future is not detached, so a waiter stops when its client leaves.
pub(super) async fn wait<W: Work>(
    engine: &Arc<Engine>,
    mut task: Task,
    mut work: W,
) -> Outcome<W::Output> {
    // Another copy is known to exist, so a failing store is no reason to run.
    task.policy.on_store_error = OnStoreError::Refuse;
    let deadline = Instant::now() + task.policy.wait;
    let line = Line::join(&engine.lines, (task.id(), task.fingerprint));
    let Ok(mut shared) = timeout_at(deadline, line.answer.lock()).await else {
        return Outcome::Refused(Refusal::InProgress);
    };
    if let Some(answer) = &*shared {
        return Outcome::Replayed(answer.clone());
    }
    let mut backoff = POLLING;
    loop {
        // A waiter that takes the key over stays in front while it runs, so nobody polls for it.
        work = match try_key(engine, task, work, Span::current()).await {
            Tried::Busy(work) if Instant::now() < deadline => work,
            Tried::Busy(_) => return Outcome::Refused(Refusal::InProgress),
            Tried::Ended(outcome) => {
                if let Outcome::Replayed(answer) = &outcome {
                    // Someone who arrives later may be waiting for a later use of the key.
                    line.close();
                    *shared = Some(answer.clone());
                }
                return outcome;
            }
        };
        sleep_until(deadline.min(Instant::now() + backoff.pause())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_forgotten_when_its_last_waiter_leaves() {
        let (lines, operation) =
            (Arc::default(), (RecordId::from_bytes([0; 16]), Fingerprint::NONE));
        let [first, second] = [(); 2].map(|()| Line::join(&lines, operation));
        drop(first);
        assert_eq!(lines.0.lock().len(), 1);
        drop(second);
        assert!(lines.0.lock().is_empty());
    }
}
