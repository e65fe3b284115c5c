//! Opens what the database takes, to write it into the history.

use bytes::Bytes;

use super::{
    Time,
    database::Database,
    history::Written,
    ledger::Saved,
    plan::NEVER,
    table::Row,
    world::{State, World, key_of},
};
use crate::{
    engine::operations::state::place,
    record::{
        checkpoint::Entry,
        stage::Stage,
        status::{LastOwner, Standing, Status},
    },
    store::operations::OperationId,
};

impl World {
    /// Lets `write` change an operation, and notes what it has changed.
    pub(super) fn noting<T>(
        &self,
        State { database, history, now, .. }: &mut State,
        id: OperationId,
        write: impl FnOnce(&mut Database, Time) -> T,
    ) -> T {
        let (now, key) = (*now, key_of(id.key).expect("an operation has a client's key"));
        let record = |database: &Database| database.read(now, id.key).map(|entry| entry.record);
        let (before, record_before) = (database.row(now, id).cloned(), record(database));
        let reply = write(database, now);
        if let Some(record) = record(database).filter(|it| Some(it) != record_before.as_ref()) {
            history.writes.push(Written { at: now, key, kind: record[1].into() });
        }
        let (Some(row), ledger) = (database.row(now, id), &mut history.ledgers[key]) else {
            return reply;
        };
        for (position, body) in &row.checkpoints {
            if before.as_ref().is_none_or(|before| !before.checkpoints.contains_key(position))
                && let Ok(Entry::Step(step)) =
                    Entry::open(&self.codec, place(id, Some(*position)), body.clone())
                && step.is_final()
            {
                ledger.checkpoints.push((step.name, now));
            }
        }
        if before.is_none_or(|before| before.state.version != row.state.version) {
            let status = self.status_of(id, row);
            ledger.saves.push(Saved {
                at: now,
                number: id.number,
                stage: if status.stage() == Stage::Waiting {
                    status.phase.stage()
                } else {
                    status.stage()
                },
                phase: status.phase,
                waits: status.in_phase.wait.is_some(),
                has_owner: matches!(status.owner, LastOwner::Holding(_)),
                tries: status.revision.tries,
                due: match status.standing {
                    Standing::Active { due_at, .. } => {
                        row.began_at as Time
                            + due_at.max(status.in_phase.retry_at).as_millis() as Time
                    }
                    _ => NEVER,
                },
                end: status.history().map(|history| history.end),
            });
        }
        reply
    }

    pub(super) fn status_of(&self, id: OperationId, row: &Row) -> Status {
        Status::open(&self.codec, place(id, None), Bytes::copy_from_slice(&row.state.body)).unwrap()
    }
}
