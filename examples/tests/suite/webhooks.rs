use serde_json::json;

use crate::support::{Running, node};

#[tokio::test]
async fn deliveries_that_the_reference_library_signs_are_handled_once() {
    let secret = "whsec_YSBzZWNyZXQgZm9yIHRoaXMgdGVzdCBvbmx5";
    let receiver = Running::start("webhooks", &[("WEBHOOK_SECRET", secret)]).await;
    assert!(!receiver.printed().contains("webhook-signature"));
    node("webhooks.test.js", &[("SERVER_URL", &receiver.url), ("WEBHOOK_SECRET", secret)]).await;
}

#[tokio::test]
async fn the_printed_lines_make_two_events_and_one_receipt_when_pasted_twice() {
    let receiver = Running::start("webhooks", &[]).await;
    receiver.try_printed_lines().await;
    let replies = receiver.try_printed_lines().await;
    assert!(replies[..2].iter().all(|reply| reply.status == 204 && reply.replayed), "{replies:?}");
    let events = ["payment succeeded: inv_1", "invoice paid: inv_1"];
    assert_eq!(replies[2].json(), json!({ "events": events, "receipts": ["inv_1"] }));
}
