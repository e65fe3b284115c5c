//! The `shop` example: in this process, in instances that are killed, and in a browser.

#[path = "../../../shop/orders.rs"]
mod orders;
#[path = "../../../shop/routes.rs"]
mod routes;
#[path = "../../../shop/sale.rs"]
mod sale;
#[path = "../../../shop/signature.rs"]
mod signature;
#[path = "../../../shop/stripe.rs"]
mod stripe;

mod careless;
mod customers;
mod kills;
#[cfg(feature = "servers")]
mod localstripe;
mod mortal;
mod provider_answers;
mod world;

use crate::payments::auth;

#[cfg(feature = "servers")]
#[tokio::test]
async fn a_customer_approves_declines_and_walks_away_in_a_browser() {
    use crate::support::{Running, node};

    let shop = Running::start("shop", &[("TIME_TO_APPROVE", "3600")]).await;
    let hurried = Running::start("shop", &[("TIME_TO_APPROVE", "2")]).await;
    node("shop.test.js", &[("SERVER_URL", &shop.url), ("HURRIED_URL", &hurried.url)]).await;
}
