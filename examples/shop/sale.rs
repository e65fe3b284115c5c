//! The payment of one order. `docs/waiting.md` starts with it.

use std::time::Duration;

use idem_runtime::{Failure, Outcome, Saga, Steps};
use serde::{Deserialize, Serialize};

use super::{
    orders::{Order, Orders},
    stripe::{Cancel, Next, Stripe},
};

/// How long a debit or a refund may take.
const BANK_DAYS: Duration = Duration::from_hours(21 * 24);

/// What a sale needs, and the store must not hold.
#[derive(Clone)]
pub struct Shop {
    pub orders: Orders,
    pub stripe: Stripe,
    /// How long a customer may stay on the bank's page.
    pub time_to_approve: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Sale {
    pub order: Order,
    /// Stripe's id for a card or a bank account.
    pub method: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Checkout {
    Paid,
    Authenticate { bank_page: Option<String> },
    Processing,
    Declined,
    NoSeat,
}

impl Saga for Sale {
    const NAME: &'static str = "sale";
    type State = Shop;
    type Answer = Checkout;

    fn subject(&self) -> Option<String> {
        Some(self.order.id.to_string())
    }

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<Checkout>, Failure> {
        let (Shop { orders, stripe, .. }, Self { order, method }) = (shop, self);
        let seat = steps.key("hold");
        if !steps.run("hold", async move |_| orders.hold(seat, order).await).await? {
            return Ok(Outcome::Refused(Checkout::NoSeat));
        }
        // An intent moves no money until it is confirmed, so the undo knows each one that can.
        let create = async move |key| stripe.create_intent(key, order, method).await;
        let Some(intent) = &steps.run("intent", create).await? else {
            return Ok(Outcome::Refused(Checkout::Declined));
        };
        let confirm = async move |key| stripe.confirm(key, order, intent).await;
        let (limit, meanwhile) = match steps.run("confirm", confirm).await? {
            Next::Customer(bank_page) => {
                (shop.time_to_approve, Checkout::Authenticate { bank_page })
            }
            Next::Bank => (BANK_DAYS, Checkout::Processing),
        };
        match steps.wait("paid", limit, async move || stripe.is_paid(intent).await).await? {
            None => Ok(Outcome::Waiting(meanwhile)),
            Some(false) => Ok(Outcome::Refused(Checkout::Declined)),
            Some(true) => {
                steps.run("sell", async move |_| orders.sell(seat).await).await?;
                Ok(Outcome::Finished(Checkout::Paid))
            }
        }
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        let (Shop { orders, stripe, .. }, order) = (shop, &self.order);
        let seat = steps.key("hold");
        steps.run("release", async move |_| orders.release(seat, order).await).await?;

        let intent = match steps.recorded::<Option<String>>("intent").await {
            Some(intent) => intent,
            None => {
                let key = steps.key("intent");
                steps.run("find", async move |_| stripe.find_intent(key).await).await?
            }
        };
        let Some(intent) = &intent else { return Ok(()) };
        // A debit that is under way cannot be cancelled, so let it end first.
        let at_rest = async move || stripe.at_rest(intent).await;
        let Some(()) = steps.wait("at rest", BANK_DAYS, at_rest).await? else { return Ok(()) };

        // The customer may be approving right now. Only Stripe can say which of us is first.
        let cancel = async move |_| stripe.cancel(intent).await;
        if steps.run("cancel", cancel).await? == Cancel::TooLate {
            let refund = async move |key| stripe.refund(key, order, intent).await;
            let refund = &steps.run("refund", refund).await?;
            steps.wait("refunded", BANK_DAYS, async move || stripe.refunded(refund).await).await?;
        }
        Ok(())
    }
}
