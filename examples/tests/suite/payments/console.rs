use std::time::Duration;

use idem_tests::eventually;

use super::cart;
use crate::support::{Running, node};

#[tokio::test]
async fn an_operator_settles_stuck_payments_in_a_browser() {
    let shop = Running::start("payments", &[("DEADLINE", "10")]).await;
    node("console.test.js", &[("SERVER_URL", &shop.url)]).await;
}

#[tokio::test]
async fn an_operator_resumes_all_that_an_outage_has_parked() {
    let shop = Running::start("payments", &[("DEADLINE", "10")]).await;
    node("console-outage.test.js", &[("SERVER_URL", &shop.url)]).await;
}

#[tokio::test]
async fn an_operator_resolves_the_step_that_a_crash_has_cut_off() {
    let shop = Running::start("payments", &[("DEADLINE", "10")]).await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let request = client.post(format!("{}/payments", shop.url)).bearer_auth("alice");
    let request = request.header("idempotency-key", "k1").json(&cart("tea", "tok_visa"));
    // The shop may die before it answers, or after.
    let _ = request.header("x-crash", "before-receipt-is-recorded").send().await;
    eventually("the shop dies", async || client.get(&shop.url).send().await.err()).await;
    // It stays down past the deadline, or it would finish the payment by itself.
    tokio::time::sleep(Duration::from_secs(11)).await;
    let shop = shop.crash_and_restart().await;
    node("console-crash.test.js", &[("SERVER_URL", &shop.url)]).await;
}
