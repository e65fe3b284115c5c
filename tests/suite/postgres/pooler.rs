//! PostgreSQL behind PgBouncer.

use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, PostgresStore,
    testing::{check_store, check_transactions},
};
use idem_tests::{PgBouncer, Postgres};

use crate::{
    harness::{Logs, Shop, pool},
    redis::server::failure,
    transactions::bank::Bank,
};

/// Transaction pooling, or session pooling on a release that is too old for that.
pub async fn supported(url: &str, size: usize) -> PgBouncer {
    let mode = match PgBouncer::tracks_prepared_statements() {
        true => "pool_mode = transaction\nmax_prepared_statements = 100",
        false => "pool_mode = session",
    };
    PgBouncer::start(url, &format!("{mode}\ndefault_pool_size = {size}")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_keeps_both_contracts() {
    let bank = Bank::open(None).await;
    let pooler = supported(&bank.url, 10).await;
    let store = PostgresStore::new(pool(&pooler.url));
    store.check().await.unwrap();
    check_store(store.clone()).await;
    let insert = async |tx: &mut idem_runtime::Tx| {
        sqlx::query("INSERT INTO ledger VALUES (NULL)").execute(&mut **tx).await.unwrap();
    };
    check_transactions(store, insert, async || bank.entries().await).await;
}

#[tokio::test]
async fn start_up_fails_every_time_if_prepared_statements_are_lost() {
    let url = Postgres::shared_database().await;
    let untracked = match PgBouncer::tracks_prepared_statements() {
        true => "max_prepared_statements = 0",
        false => "",
    };
    for settings in ["default_pool_size = 1", "", "server_round_robin = 1\nmin_pool_size = 3"] {
        let settings = format!("pool_mode = transaction\n{untracked}\n{settings}");
        for cache in ["", "&statement-cache-capacity=0"] {
            let pooler = PgBouncer::start(&url, &settings).await;
            for _ in 0..3 {
                let message = failure(&format!("{}{cache}", pooler.url)).await;
                assert!(message.contains("max_prepared_statements"), "{settings}: {message}");
            }
        }
    }
}

#[tokio::test]
async fn a_login_that_the_pooler_refuses_is_no_outage() {
    let (logs, shop, url) = (Logs::capture(), Shop::default(), Postgres::shared_database().await);
    let first = shop.serve(Idempotency::connect(&url).await.unwrap()).await;
    first.post("/available").await.ran(201);
    let pooler = supported(&url, 4).await;
    let store = PostgresStore::new(pool(&pooler.url.replace("idem@", "stranger@")));
    let server = shop.serve(Idempotency::new(store)).await;
    server.post("/available").await.refused(503, "store_unavailable");
    logs.have(&["refused the login"]);
    assert_eq!(shop.runs(), 1);
}

/// The pooler's pool holds the store's transactions and its own connections, as the manual says.
#[tokio::test]
async fn slow_transactions_cost_no_replay_and_no_lease_in_a_pool_of_four() {
    let (bank, plain) = (Bank::open(None).await, Shop::default());
    let pooler = supported(&bank.url, 4).await;
    let store = PostgresStore::new(pool(&pooler.url)).max_transactions(2).own_connections(2);
    let idempotency = Idempotency::new(store);
    let (server, with_tx) =
        (plain.serve(idempotency.clone()).await, bank.serve_on(idempotency).await);
    let first = with_tx.post("/orders").await.ran(201);
    let leased = server.post("/leased").act("hold").spawn();
    let slow = [1, 2, 3, 4].map(|key| with_tx.post("/orders").key(key).act("hold").spawn());
    plain.started(1).await;
    bank.shop.started(3).await;

    tokio::time::sleep(Duration::from_secs(2)).await;
    with_tx.post("/orders").await.replays(&first);
    plain.serve(bank.instance(&bank.url)).await.post("/leased").await.refused(409, "in_progress");
    plain.open_gate();
    bank.shop.open_gate();
    for reply in join_all(slow.into_iter().chain([leased])).await {
        reply.unwrap().ran(201);
    }
}
