use crate::support::{Running, node};

#[tokio::test]
async fn an_operator_settles_stuck_payments_in_a_browser() {
    let shop = Running::start("payments", &[("DEADLINE", "10")]).await;
    node("console.test.js", &[("SERVER_URL", &shop.url)]).await;
}
