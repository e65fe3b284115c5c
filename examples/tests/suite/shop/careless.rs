//! Sagas as someone in a hurry writes them. `docs/waiting.md` says what each mistake comes to.

use std::time::Duration;

use axum::{Json, Router, routing::post};
use idem_runtime::{
    Failure, Idempotency, Operation, Outcome, Refusal, Saga, SagaState, Steps, idempotent,
    testing::pass_deadline,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    orders::Order,
    sale::{Checkout, Sale, Shop},
    world::{APPROVAL, Books, HOUR, VISA, Visit, World, books, call, pay},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Mistake {
    /// It goes on to its next step after `None`.
    IgnoresNone,
    FinishesAfterNone,
    RefusesAfterNone,
    /// It returns `Waiting`, and has no `wait`.
    NeverAsks,
}

#[derive(Serialize, Deserialize)]
struct Hurried {
    sale: Sale,
    mistake: Mistake,
}

impl Saga for Hurried {
    const NAME: &'static str = "hurried";
    type State = Shop;
    type Answer = Checkout;

    fn subject(&self) -> Option<String> {
        self.sale.subject()
    }

    async fn run(&self, shop: &Shop, steps: &mut Steps) -> Result<Outcome<Checkout>, Failure> {
        let (Shop { orders, stripe, .. }, Sale { order, method }) = (shop, &self.sale);
        let seat = steps.key("hold");
        steps.run("hold", async move |_| orders.hold(seat, order).await).await?;
        let create = async move |key| stripe.create_intent(key, order, method).await;
        let intent = &steps.run("intent", create).await?.ok_or("It has no intent.")?;
        steps.run("confirm", async move |key| stripe.confirm(key, order, intent).await).await?;
        if self.mistake == Mistake::NeverAsks {
            return Ok(Outcome::Waiting(Checkout::Processing));
        }
        let check = async move || stripe.is_paid(intent).await;
        let paid = steps.wait("paid", HOUR, check).await?;
        match (paid, self.mistake) {
            (None, Mistake::FinishesAfterNone) => Ok(Outcome::Finished(Checkout::Paid)),
            (None, Mistake::RefusesAfterNone) | (Some(false), _) => {
                Ok(Outcome::Refused(Checkout::Declined))
            }
            (None, Mistake::IgnoresNone) | (Some(true), _) => {
                steps.run("sell", async move |_| orders.sell(seat).await).await?;
                Ok(Outcome::Finished(Checkout::Paid))
            }
            (None, _) => Ok(Outcome::Waiting(Checkout::Processing)),
        }
    }

    async fn undo(&self, shop: &Shop, steps: &mut Steps) -> Result<(), Failure> {
        self.sale.undo(shop, steps).await
    }
}

#[idempotent(scope = "global")]
async fn start(steps: Steps, Json(saga): Json<Hurried>) -> Result<Checkout, Refusal> {
    steps.start(saga).await
}

/// A payment that stands at the bank's page.
struct Tried {
    world: World,
    order: Order,
    idempotency: Idempotency,
    /// What its client was told.
    status: u16,
}

impl Tried {
    async fn with(mistake: Mistake) -> Self {
        let world = World::with_seats(1).await;
        let order = world.orders.create("alice").await.unwrap();
        let idempotency = Idempotency::default().saga::<Hurried>(world.shop(order.id, HOUR));
        let idempotency = idempotency.settle_time(Duration::ZERO);
        let router = Router::new().route("/orders/{id}/pay", post(start));
        let saga = json!({ "sale": { "order": order, "method": APPROVAL }, "mistake": mistake });
        let request = pay(order.id, "k", APPROVAL).map(|_| saga.to_string().into());
        let (status, _) = call(router.layer(idempotency.clone()), request).await;
        Self { world, order, idempotency, status }
    }

    async fn run_out_of_time(&self) {
        let sale = self.idempotency.subject::<Hurried>(self.order.id).status().await.unwrap();
        pass_deadline(&self.idempotency, &Operation::with_id(sale.unwrap().id)).await;
    }

    async fn end(&self) -> (SagaState, Books) {
        let sale = self.idempotency.subject::<Hurried>(self.order.id).wait(Duration::from_mins(1));
        (sale.wake().await.unwrap().unwrap().state, self.world.books(&self.order).await)
    }
}

#[tokio::test]
async fn no_step_follows_an_ignored_none() {
    let tried = Tried::with(Mistake::IgnoresNone).await;
    assert_eq!(tried.status, 500);
    assert_eq!(tried.world.books(&tried.order).await, books(Some("held"), &["requires_action"]));
    tried.run_out_of_time().await;
    assert_eq!(tried.end().await, (SagaState::Undone, books(None, &["canceled"])));
}

#[tokio::test]
async fn a_success_after_none_is_not_sent_and_the_bank_decides_the_end() {
    for (approves, end) in [
        (true, (SagaState::Finished, books(Some("sold"), &["succeeded"]))),
        (false, (SagaState::Undone, books(None, &["canceled"]))),
    ] {
        let tried = Tried::with(Mistake::FinishesAfterNone).await;
        assert_eq!(tried.status, 503);
        tried.world.decide(tried.order.id, approves).await;
        assert_eq!(tried.end().await, end);
    }
    let tried = Tried::with(Mistake::FinishesAfterNone).await;
    tried.run_out_of_time().await;
    assert_eq!(tried.end().await.0, SagaState::Undone);
}

#[tokio::test]
async fn a_refusal_after_none_is_undone() {
    let tried = Tried::with(Mistake::RefusesAfterNone).await;
    assert_eq!(tried.status, 402);
    assert_eq!(tried.end().await, (SagaState::Undone, books(None, &["canceled"])));
}

#[tokio::test]
async fn waiting_without_a_wait_fails_and_is_parked() {
    let tried = Tried::with(Mistake::NeverAsks).await;
    assert_eq!(tried.status, 503);
    tried.run_out_of_time().await;
    assert_eq!(tried.end().await.0, SagaState::Parked);
}

#[tokio::test]
async fn a_new_key_straight_after_a_cancel_has_no_effect_until_the_undo_has_ended() {
    let visit = Visit::new().await;
    visit.world.tell_provider("cancellations", "fail").await;
    visit.pay("first", APPROVAL).await;
    visit.app.idempotency.subject::<Sale>(visit.order.id).cancel().await.unwrap();
    assert_eq!(visit.pay("second", VISA).await.1["error"], "idempotency_subject_taken");
    assert!(visit.world.decide(visit.order.id, true).await);
    assert_eq!(visit.until("unpaid").await, books(None, &["refund succeeded"]));
    assert_eq!(visit.pay("second", VISA).await.0, 200);
    assert_eq!(visit.until("paid").await, books(Some("sold"), &["refund succeeded", "succeeded"]));
}
