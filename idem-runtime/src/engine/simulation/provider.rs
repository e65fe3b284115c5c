//! A payment provider. Its calls may land late, its search lags, and it forgets its keys.

use uuid::Uuid;

use super::{
    Time,
    ledger::Charge,
    plan::{CALM_FROM, PROVIDER_BACK, Route, SETTLE_TIME},
    world::State,
};

/// The longest that a call is on its way, and that the search lags. Both fit into the settle time.
const LATEST: Time = SETTLE_TIME / 2;
const LONGEST_LAG: Time = SETTLE_TIME - LATEST - 100;

impl State {
    /// Charges for the payment `of` a client's key. Says whether its caller may hear of a success.
    pub(super) fn charge(&mut self, route: Route, of: usize, key: Uuid) -> bool {
        let (now, charges) = (self.now, &mut self.history.ledgers[of].charges);
        if !charges.iter().any(|it| it.key == key && now < it.at + route.provider_memory()) {
            let is_slow = route.provider_lags && now < CALM_FROM;
            let mut up_to = |most| if is_slow { self.dice.pick(&[0, 300, most]) } else { 0 };
            let at = now + up_to(LATEST);
            charges.push(Charge { key, at, shows_at: at + up_to(LONGEST_LAG), is_refunded: false });
        }
        // The first call times out, and those that overtake it hear that the key is in use.
        self.has_no_charge_on_its_way(of) && (!route.provider_hangs || now >= PROVIDER_BACK)
    }

    pub(super) fn refund(&mut self, of: usize, key: Uuid) {
        let charges = self.history.ledgers[of].charges.iter_mut();
        charges
            .filter(|it| it.key == key && it.at <= self.now)
            .for_each(|it| it.is_refunded = true);
    }

    pub(super) fn search_shows(&self, of: usize, key: Uuid) -> bool {
        self.history.ledgers[of].charges.iter().any(|it| it.key == key && it.shows_at <= self.now)
    }

    pub(super) fn has_no_charge_on_its_way(&self, of: usize) -> bool {
        self.history.ledgers[of].charges.iter().all(|it| it.at <= self.now)
    }
}
