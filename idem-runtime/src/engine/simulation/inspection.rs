//! Looks at what a schedule has left behind, once its faults are over.

use std::sync::Arc;

use futures_util::future::poll_immediate;

use super::{
    Time,
    ledger::Rest,
    plan::{Client, DAY, PARKED_FOR, QUIET_FROM, TTL},
    world::{State, World, identity_of},
};
use crate::{
    background::Load,
    engine::{jobs::Jobs, operations::overview::tally},
    identity::Caller,
    record::{
        Record,
        status::{Hook, Standing},
    },
    store::Priority,
};

impl World {
    /// Asks for each key, and again just before its `ttl` ends. Then it waits for all to expire.
    pub(super) async fn inspect(self: &Arc<Self>) {
        let inspector = self.plan.inspector();
        self.sleep_until(QUIET_FROM).await;
        let listed = self.count_listed().await;
        for key in self.plan.stepped_keys() {
            let rest = self.rest(key, listed);
            self.with(|state| state.history.ledgers[key].rest = rest);
        }
        for time in [QUIET_FROM, TTL - 1_000] {
            self.sleep_until(time).await;
            for key in 0..self.plan.keys.len() {
                let client = Client { key, content: 1, starts: time, tries: 1, process: None };
                self.send(client, inspector, None).await;
            }
            self.stop_engines();
        }
        self.sleep_until(QUIET_FROM + 3 * TTL).await;
        self.stop_engines();
        if self.with(|state| state.history.ledgers.iter().any(|it| it.rest == Rest::Parked)) {
            self.sleep_until(PARKED_FOR + DAY).await;
            self.engine(inspector).watch();
            self.sleep(30_000).await;
            self.stop_engines();
            self.sleep(3 * TTL).await;
        }
        self.expect_only_histories();
        self.sleep(8 * DAY).await;
        if self.with(|State { database, now, .. }| database.rows(*now).next().is_some()) {
            self.report("an operation outlives its history".into());
        }
        for (process, jobs) in self.jobs.iter().enumerate() {
            let Jobs { detached_handlers, pending_writes, withdrawals, recoveries, .. } = jobs;
            let left = [detached_handlers, pending_writes, withdrawals, recoveries];
            let left = left.map(|jobs| jobs.used());
            if left != [Load::default(); 4] || poll_immediate(jobs.in_flight.wait()).await.is_none()
            {
                self.report(format!("process {process} still has work: {left:?}"));
            }
        }
        self.with(|state| state.history.excesses.append(&mut state.database.misuses));
    }

    /// No record is left, and no checkpoint that holds a value.
    fn expect_only_histories(&self) {
        let (kinds, has_values) = self.with(|State { database, now, .. }| {
            let mut checkpoints = database.rows(*now).flat_map(|(_, row)| row.checkpoints.values());
            (database.live_kinds(*now), checkpoints.any(|body| !body.is_empty()))
        });
        if !kinds.is_empty() {
            self.report(format!("records outlive their ttl: {kinds:?}"));
        }
        if has_values {
            self.report("values outlive their operation".into());
        }
    }

    fn report(&self, excess: String) {
        self.with(|state| state.history.excesses.push(excess));
    }

    /// How many unfinished operations an operator's overview has, with the oldest of each list.
    async fn count_listed(self: &Arc<Self>) -> u64 {
        if self.plan.route().is_none() {
            return 0;
        }
        let engine = self.engine(self.plan.inspector());
        let tallies = tally(engine.calls(Priority::Begun, Caller::NOBODY)).await.unwrap();
        tallies.iter().filter(|tally| tally.oldest.is_some()).map(|tally| tally.count).sum()
    }

    /// Whether any operation falls due before this time.
    pub(super) fn has_work_before(&self, time: Time) -> bool {
        self.with(|State { database, now, .. }| {
            database.rows(*now).filter_map(|(_, row)| row.due()).any(|(_, at)| at < time)
        })
    }

    /// What the store says of a key that has steps.
    fn rest(&self, key: usize, listed: u64) -> Rest {
        let identity = identity_of(key);
        self.with(|State { database, now, .. }| {
            let statuses = database.rows(*now).map(|(id, row)| (id.key, self.status_of(*id, row)));
            let unfinished: Vec<_> = statuses.filter(|(_, it)| it.history().is_none()).collect();
            if let Some((_, status)) = unfinished.iter().find(|(id, _)| *id == identity.id) {
                let is_alerted =
                    matches!(status.standing, Standing::Parked { alert: Hook::Done, .. });
                let is_listed = listed == unfinished.len() as u64;
                return if is_alerted && is_listed { Rest::Parked } else { Rest::Unfinished };
            }
            let Some(entry) = database.read(*now, identity.id) else { return Rest::Unbegun };
            let is_finished = crate::record::is_finished(&entry.record);
            let record = Record::open(&self.codec, identity, entry.record).unwrap();
            match (is_finished, record.has_begun()) {
                (true, _) => Rest::Answered(record.ended.map(|ended| ended.how)),
                (false, true) => Rest::Unfinished,
                (false, false) => Rest::Unbegun,
            }
        })
    }
}
