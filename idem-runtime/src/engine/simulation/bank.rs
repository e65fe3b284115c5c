//! What a saga waits for. The bank makes up its mind, or never does, and its webhooks come on time,
//! early, twice or not at all.

use std::sync::Arc;

use super::{
    Time,
    history::Wake,
    plan::{CALM_FROM, NEVER, QUIET_FROM, Route},
    sabotage::Sabotage,
    world::{State, World},
};

impl World {
    /// Whether the bank says yes now. It decides when it will on the first time that it is asked.
    pub(super) fn ask_bank(self: &Arc<Self>, key: usize, name: &'static str, route: Route) -> bool {
        let limit = route.wait_limit.expect("only a route that waits asks the bank");
        self.with(|State { history, dice, now, .. }| {
            let approvals = &mut history.ledgers[key].approvals;
            if let Some((_, at)) = approvals.iter().find(|(asked, _)| *asked == name) {
                return *at <= *now;
            }
            let delays =
                [0, 20, 200, 700, 2_000, 2_000, limit - 20, limit + 20, limit + 200, NEVER];
            // A payment that begins once all is quiet has nobody to ask again for it.
            let delay = if *now < 3 * CALM_FROM { dice.pick(&delays) } else { 0 };
            approvals.push((name, now.saturating_add(delay)));
            let on_time = delay.min(limit);
            let webhooks = [on_time, on_time, on_time + 30, on_time / 2, 10, limit + 150];
            for _ in 0..if route.has_subject && *now < QUIET_FROM {
                dice.pick(&[0, 1, 1, 2, 3])
            } else {
                0
            } {
                tokio::spawn(Arc::clone(self).send_webhook(dice.pick(&webhooks)));
            }
            delay == 0
        })
    }

    pub(super) async fn send_webhook(self: Arc<Self>, after: Time) {
        self.sleep(after).await;
        let process = self.any_live_process();
        let wake = async {
            let began = self.now();
            let is_dropped =
                self.meets(Sabotage::DropsWakesDuringTries) && self.has_a_running_try();
            let is_done = is_dropped || self.subject(process).wake().await.is_ok();
            self.with(|state| state.history.wakes.push(Wake { began, ended: state.now, is_done }));
        };
        self.on(process, Box::pin(wake)).await;
    }

    pub(super) fn has_a_running_try(&self) -> bool {
        self.with(|State { history, .. }| {
            history.runs.iter().any(|run| run.saga_value.is_some() && run.ended == NEVER)
        })
    }
}
