//! Looks at what a schedule has left behind, once its faults are over.

use std::sync::Arc;

use futures_util::future::poll_immediate;

use super::{
    Time,
    history::{Rest, Written},
    plan::{Client, DAY, PARKED_FOR, PATH, QUIET_FROM, Route, STEPPED_KEY, TTL},
    world::{State, World, identity_of},
};
use crate::{
    background::Load,
    engine::jobs::Jobs,
    record::{Record, listing::Listing, status::Stage},
};

impl World {
    /// Asks for each key, and again just before its `ttl` ends. Then it waits for all to expire.
    pub(super) async fn inspect(self: &Arc<Self>) {
        let inspector = self.plan.inspector();
        self.sleep_until(QUIET_FROM).await;
        let rest = self.rest();
        self.with(|state| state.history.rest = rest);
        for time in [QUIET_FROM, TTL - 1_000] {
            self.sleep_until(time).await;
            for key in 0..self.plan.keys.len() {
                let client = Client { key, content: 1, starts: time, tries: 1, process: None };
                self.send(client, inspector, None).await;
            }
            self.stop_engines();
        }
        self.sleep_until(QUIET_FROM + 3 * TTL).await;
        if self.has_entries(Stage::Parked) {
            self.sleep_until(PARKED_FOR + DAY).await;
            self.engine(inspector).watch();
            self.sleep(30_000).await;
            self.stop_engines();
            self.sleep(3 * TTL).await;
        }
        // A pointer outlasts its key, and so may a fence that was cut out of its log. Neither
        // holds a value.
        // A key whose owner died just before its first step has no entry, and waits for its client.
        if self.rest() != Rest::Unfinished {
            self.expect_no_records_but(&['n', 'p'], 0);
        }
        self.sleep(125 * DAY).await;
        // The links of a parked operation are given ten years, and such a fence keeps them.
        let is_parked = |written: &Written| written.stage == Some(Stage::Parked);
        let was_parked = self.with(|state| state.history.writes.iter().any(is_parked));
        self.expect_no_records_but(if was_parked { &['n'] } else { &[] }, 0);
        self.expect_no_records_but(&[], 3650 * DAY);
        if Stage::ALL.iter().any(|stage| self.has_entries(*stage)) {
            self.report("an entry is left in the index".into());
        }
        for (process, jobs) in self.jobs.iter().enumerate() {
            let Jobs {
                detached_handlers, pending_writes, withdrawals, cleanups, recoveries, ..
            } = jobs;
            let left = [detached_handlers, pending_writes, withdrawals, cleanups, recoveries];
            let left = left.map(|jobs| jobs.used());
            if left != [Load::default(); 5] || poll_immediate(jobs.in_flight.wait()).await.is_none()
            {
                self.report(format!("process {process} still has work: {left:?}"));
            }
        }
    }

    fn expect_no_records_but(&self, allowed: &[char], after: Time) {
        let kinds = self.with(|State { database, now, .. }| database.live_kinds(*now + after));
        if kinds.iter().any(|kind| !allowed.contains(kind)) {
            self.report(format!("records outlive their ttl: {kinds:?}"));
        }
    }

    fn report(&self, excess: String) {
        self.with(|state| state.history.excesses.push(excess));
    }

    pub(super) fn has_entries(&self, stage: Stage) -> bool {
        let list = Listing::list("", self.plan.route().map_or(PATH, Route::name), stage);
        self.with(|state| !state.database.listed(list).is_empty())
    }

    /// What the store says of the key that has steps.
    pub(super) fn rest(&self) -> Rest {
        let identity = identity_of(STEPPED_KEY);
        let Some(entry) = self.with(|state| state.database.read(state.now, identity.id)) else {
            return Rest::Unbegun;
        };
        let is_finished = crate::record::is_finished(&entry.record);
        let record = Record::open(&self.codec, identity, entry.record).unwrap();
        if is_finished {
            return Rest::Answered(record.ended.map(|ended| ended.how));
        }
        match record.progress.status().map(|status| status.parked) {
            None => Rest::Unbegun,
            Some(Some(parked)) if parked.is_alerted && self.has_entries(Stage::Parked) => {
                Rest::Parked
            }
            Some(_) => Rest::Unfinished,
        }
    }
}
