//! What a sale makes of a provider that has trouble.

use futures_util::future::join_all;
use idem_runtime::{Operation, testing::pass_deadline};

use super::{
    sale::Sale,
    world::{APPROVAL, VISA, Visit, books},
};

/// A sale whose undo will find that the customer has approved.
async fn cancelled_too_late(refunds: &'static str) -> Visit {
    let visit = Visit::new().await;
    visit.world.tell_provider("refunds", refunds).await;
    visit.world.tell_provider("cancellations", "fail").await;
    visit.pay("k", APPROVAL).await;
    assert_eq!(visit.ask("/cancel").await["state"], "undoing");
    assert!(visit.world.decide(visit.order.id, true).await);
    visit
}

async fn end_its_time(visit: &Visit) {
    let sale = visit.app.idempotency.subject::<Sale>(visit.order.id).status().await.unwrap();
    pass_deadline(&visit.app.idempotency, &Operation::with_id(sale.unwrap().id)).await;
}

#[tokio::test]
async fn a_stored_500_that_hides_an_effect_finishes_the_sale() {
    let test = async |kind| {
        let visit = Visit::new().await;
        visit.world.tell_provider(kind, "break-late").await;
        visit.pay("k", VISA).await;
        assert_eq!(visit.until("paid").await, books(Some("sold"), &["succeeded"]), "{kind}");
    };
    // The intent is found only once the search has caught up.
    join_all(["intents", "confirmations"].map(test)).await;
}

#[tokio::test]
async fn a_stored_500_without_an_effect_frees_the_seat() {
    let visit = Visit::new().await;
    visit.world.tell_provider("confirmations", "break-early").await;
    assert_eq!(visit.pay("k", VISA).await.0, 402);
    assert_eq!(visit.until("unpaid").await, books(None, &["canceled"]));

    let visit = Visit::new().await;
    visit.world.tell_provider("intents", "break-early").await;
    assert_eq!(visit.pay("k", VISA).await.0, 503);
    end_its_time(&visit).await;
    assert_eq!(visit.until("unpaid").await, books(None, &[]));
}

#[tokio::test]
async fn a_confirmation_that_is_never_answered_is_refunded_at_the_deadline() {
    let visit = Visit::new().await;
    visit.world.tell_provider("webhooks", "never").await;
    visit.world.tell_provider("confirmations", "hang").await;
    assert_eq!(visit.pay("k", VISA).await.0, 503);
    end_its_time(&visit).await;
    assert_eq!(visit.until("unpaid").await, books(None, &["refund succeeded"]));
}

#[tokio::test]
async fn an_undo_ends_only_once_its_refund_has_succeeded() {
    let visit = cancelled_too_late("defer").await;
    visit.until_books(None, &["refund pending"]).await;
    assert_eq!(visit.ask("/check").await["state"], "undoing");
    visit.world.tell_provider("refunds", "work").await;
    assert_eq!(visit.until("unpaid").await, books(None, &["refund succeeded"]));
}

#[tokio::test]
async fn a_stored_500_ends_an_undo_only_if_the_refund_was_made() {
    let visit = cancelled_too_late("break-late").await;
    assert_eq!(visit.until("unpaid").await, books(None, &["refund succeeded"]));

    let visit = cancelled_too_late("break-early").await;
    assert_eq!(visit.ask("/check").await["state"], "undoing");
    end_its_time(&visit).await;
    assert_eq!(visit.until("with_staff").await, books(None, &["succeeded"]));
}

#[tokio::test]
async fn a_payment_that_staff_have_refunded_counts_as_refunded() {
    let visit = Visit::new().await;
    assert_eq!(visit.pay("k", VISA).await.0, 200);
    let refund = || visit.app.shop.stripe.refund(uuid::Uuid::new_v4(), &visit.order, "pi_1");
    assert_eq!(refund().await.unwrap(), "re_1");
    assert_eq!(refund().await.unwrap(), "re_1");
}
