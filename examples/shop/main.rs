//! A shop whose payments wait for the customer or the bank: `cargo run --example shop`.
//!
//! It keeps its files in the current directory, under names that start with `shop`. `PORT` sets the
//! port, `IDEM_STORE` another store, and `TIME_TO_APPROVE` the seconds that a customer has at the bank.
//! `STORE_TIMEOUT` sets the seconds that a call of the store may take.

#[path = "../checkout/auth.rs"]
mod auth;
mod orders;
mod routes;
mod sale;
mod signature;
#[path = "../payments/staff.rs"]
mod staff;
mod stripe;

use std::{num::NonZeroU16, path::Path, time::Duration};

use anyhow::Context;
use axum::{http::header::CONTENT_TYPE, response::Html, routing::get};
use idem_examples::{
    Server, setting,
    stand_in::{SETTLE_TIME, StandIn, WEBHOOK_SECRET},
    store_timeout,
};
use idem_runtime::Idempotency;
use sqlx::SqlitePool;

use crate::{orders::Orders, routes::App, sale::Shop, stripe::Stripe};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let seconds = setting("TIME_TO_APPROVE")?.unwrap_or_else(|| "60".into());
    let seconds: NonZeroU16 = seconds.parse().with_context(|| {
        format!("TIME_TO_APPROVE is from 1 to 65535 seconds, unlike {seconds:?}")
    })?;
    let server = Server::bind(3006).await?;
    let url = &server.url;

    let stand_in = StandIn::open(Path::new("shop-provider.db"), Duration::from_hours(24)).await?;
    let stand_in = stand_in.for_site(format!("{url}/provider"), format!("{url}/webhooks/stripe"));
    let shop = Shop {
        orders: Orders::open(SqlitePool::connect("sqlite://shop.db?mode=rwc").await?, 100).await?,
        stripe: Stripe {
            client: Stripe::client()?,
            url: stand_in.start().await?,
            secret_key: "sk_test_shop".into(),
            return_to: Some(url.clone()),
        },
        time_to_approve: Duration::from_secs(seconds.get().into()),
    };
    let store = setting("IDEM_STORE")?.unwrap_or_else(|| "sqlite://shop-keys.db".into());
    let idempotency = (Idempotency::connect(&store).await?)
        .default_lease(Duration::from_secs(5))
        .store_timeout(store_timeout()?)
        .settle_time(SETTLE_TIME)
        .on_parked(|_| tracing::error!("a sale needs a person: see /console"));
    let app = App::new(idempotency, shop, WEBHOOK_SECRET);

    let script = ([(CONTENT_TYPE, "text/javascript")], include_str!("page/page.js"));
    let router = (app.router())
        .route("/", get(Html(include_str!("page/index.html"))))
        .route("/page.js", get(script))
        .nest_service("/console", idem_console::router(app.idempotency.clone(), staff::authorize))
        .nest("/staff", staff::sign_in())
        .nest("/provider", stand_in.controls());
    println!(
        "Open {url} in a browser, and buy a ticket.

At the bank you can approve, decline or walk away, and you have {seconds} seconds. Try two tabs on one
order, or kill this process while you are at the bank and start it again.

The console is at {url}/console.
"
    );
    server.run(router, &app.idempotency).await
}
