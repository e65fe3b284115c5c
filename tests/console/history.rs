//! Operations that have ended.

use std::time::Duration;

use axum::http::Response;
use idem_tests::eventually;
use serde_json::json;

use crate::shop::{CARD, Shop, operation};

async fn an_ended_order_is_found_with_how_it_ended_and_who_acted(shop: Shop) {
    let (_, undone, closed) = (shop.stuck("1").await, shop.stuck("2").await, shop.stuck("3").await);
    let operator = shop.idempotency.operator("bob", "Ticket 7");
    operator.undo(undone.summary.seen).await.unwrap();
    operator.close(closed.summary.seen, Response::new("settled")).await.unwrap();
    shop.ended("/pay", "2").await;
    shop.finish("1").await;
    let cases: [(_, _, &[_]); 3] = [
        (
            "1",
            "Finished",
            &[
                "order</code> was",
                "No answer on 1",
                "grace</b> resumed",
                "charge</code> was",
                "It has finished<",
            ],
        ),
        (
            "2",
            "Undone",
            &[
                "order</code> was",
                "bob</b> had it undone",
                "undo/refund</code> was",
                "It was undone<",
            ],
        ),
        (
            "3",
            "Closed",
            &["order</code> was", "bob</b> closed it", "Ticket 7", "An operator has closed it<"],
        ),
    ];
    for (order, ending, timeline) in cases {
        let list = shop.get(&format!("/console/operations?q={order}")).send().await;
        let list = list.shows(200, &[&format!(">{ending}</span>"), " ago"]).lacks("Resume all");
        let page = shop.click(&list, &format!("order {order}")).await.lacks(CARD);
        let page =
            page.shows(200, &[&format!(">{ending}</span>"), "Ended</dt>"]).shows(200, timeline);
        assert!(timeline.iter().map(|text| page.text.find(text)).is_sorted(), "{}", page.main());

        let ids = async |query: &str| {
            let list = shop.get(&format!("/console/api/operations?{query}")).send().await.json();
            list["operations"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["subject"].clone())
                .collect::<Vec<_>>()
        };
        let subject = json!(format!("cart-{order}"));
        assert!(ids(&format!("q={order}")).await.is_empty());
        assert_eq!(ids(&format!("q=cart-{order}&stage=any")).await, std::slice::from_ref(&subject));
        assert_eq!(ids(&format!("stage={ending}")).await, [subject]);
    }
}

async fn each_operation_of_a_key_keeps_its_page_after_the_key_has_expired(shop: Shop) {
    let shop = shop.another(|it| it.default_ttl(Duration::from_millis(200))).await;
    let first = shop.stuck("1042").await;
    shop.idempotency.operator("bob", "The first").undo(first.summary.seen).await.unwrap();
    let key = operation("/pay", "1042");
    let has_expired =
        async || shop.idempotency.inspect(&key).await.unwrap().is_none().then_some(());
    eventually("the key has expired", has_expired).await;
    let by_id = shop.get(&format!("/console/operations?q={}", first.summary.id)).send().await;
    shop.follow(by_id).await.shows(200, &["The first", "no longer has its response"]);

    shop.stuck("1042").await;
    let list = shop.get("/console/operations?q=1042&stage=ended").send().await;
    let page = shop.click(&list, "order 1042").await.shows(200, &["Undone", "The first"]);
    assert_eq!(shop.click(&page, "JSON").await.json()["ending"], "undone");
}

on_every_store!(
    an_ended_order_is_found_with_how_it_ended_and_who_acted,
    each_operation_of_a_key_keeps_its_page_after_the_key_has_expired,
);
