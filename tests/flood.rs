//! Far more claims than a pool can serve in time, each sent again as soon as it is refused.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{Idempotency, PostgresStore};
use idem_tests::{Link, Postgres, Proxy, eventually};
use sqlx::postgres::PgPoolOptions;

#[tokio::test]
async fn a_flood_of_retries_gets_through() {
    let postgres = Postgres::start().await;
    let link = Proxy::to(postgres.port).await;
    let pool = PgPoolOptions::new().max_connections(2).connect_lazy(&link.reroute(&postgres.url()));
    let store = PostgresStore::new(pool.unwrap());
    store.migrate().await.unwrap();
    link.set(Link::Slow(Duration::from_millis(1)));

    let idempotency = Idempotency::new(store).store_timeout(Duration::from_millis(500));
    let client = async |key: u64| {
        tokio::time::sleep(Duration::from_millis(key)).await;
        let call = || idempotency.once("flood", key).run(async move { Ok::<_, ()>(key) });
        eventually("the claim is served", async || call().await.ok()).await
    };
    assert_eq!(join_all((0..500).map(client)).await, Vec::from_iter(0..500));
}
