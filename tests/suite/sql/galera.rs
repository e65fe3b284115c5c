//! Two Galera nodes that both take writes, with an instance on each.

use std::time::Duration;

use axum::{Router, extract::State, routing::post};
use futures_util::{StreamExt, future::join_all, stream};
use idem_runtime::{
    Attempt, Idempotency, MySqlStore, Steps, Store, StoreError, idempotent,
    mysql::Tx,
    store::{Put, RecordId, Source, Write},
    testing::check_store,
};
use idem_tests::{Galera, eventually};
use sqlx::{Executor, MySqlPool};

use crate::harness::{Logs, Server, Shop, User, pool_of};

const LONG: Duration = Duration::from_secs(600);

async fn stores(cluster: &Galera) -> [MySqlStore; 2] {
    let stores = cluster.urls().map(|url| MySqlStore::new(pool_of(2, &url)));
    for store in &stores {
        store.migrate().await.unwrap();
        store.check().await.unwrap();
    }
    stores
}

async fn serve(shop: &Shop, store: MySqlStore) -> Server {
    let routes = Router::new()
        .route("/run", post(run_step))
        .route("/commit", post(commit_step))
        .route("/tx", post(in_tx))
        .with_state(shop.clone());
    let idempotency = Idempotency::new(store).store_timeout(Duration::from_secs(30));
    Server::start(routes.merge(shop.routes()).layer(idempotency)).await
}

async fn count_run(shop: &Shop) -> Result<(), ()> {
    shop.handle(&User("ada".into()), &Attempt::for_test("", false), &Default::default()).await;
    Ok(())
}

#[idempotent]
async fn run_step(shop: State<Shop>, _: User, mut steps: Steps) -> Result<(), ()> {
    steps.run("charge", async |_| count_run(&shop).await).await
}

#[idempotent]
async fn commit_step(shop: State<Shop>, _: User, mut steps: Steps) -> Result<(), ()> {
    steps.commit("order", async |_: &mut Tx| count_run(&shop).await).await
}

#[idempotent]
async fn in_tx(shop: State<Shop>, _: User, _tx: Tx) -> Result<(), ()> {
    count_run(&shop).await
}

/// Resends as the engine does.
async fn answered<T>(call: impl AsyncFn() -> Result<T, StoreError>) -> T {
    eventually("the call is answered", async || match call().await {
        Err(StoreError::Busy(_)) => None,
        answer => Some(answer.unwrap()),
    })
    .await
}

fn id(number: u128) -> RecordId {
    RecordId::from_bytes(number.to_be_bytes())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_goes_to_both_nodes_runs_once() {
    let (cluster, shop) = (Galera::start().await, Shop::default());
    let servers = join_all(stores(&cluster).await.map(|store| serve(&shop, store))).await;
    for (path, keys) in [("/orders", 1500), ("/run", 300)] {
        let (before, servers) = (shop.runs(), &servers);
        let to_both = async move |key| {
            let calls = servers.iter().map(|server| server.post(path).key(key).until_answered());
            let replies = join_all(calls).await;
            assert!(replies.iter().all(|reply| reply.status < 300), "{replies:?}");
        };
        stream::iter(0..keys).for_each_concurrent(8, to_both).await;
        assert_eq!(shop.runs() - before, keys, "{path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_keeps_the_contract() {
    let cluster = Galera::start().await;
    let [store, _] = stores(&cluster).await;
    check_store(store).await;
}

#[tokio::test]
async fn what_needs_xa_is_refused_before_it_runs_and_the_log_names_the_cause() {
    let (cluster, shop) = (Galera::start().await, Shop::default());
    for store in stores(&cluster).await {
        let server = serve(&shop, store).await;
        for path in ["/tx", "/commit"] {
            let logs = Logs::capture();
            server.post(path).key(&server.url).await.refused(503, "store_unavailable");
            logs.have(&["ERROR", "Galera", "XA", "`Tx`"]);
            assert!(!logs.text().contains("login"), "{}", logs.text());
        }
    }
    assert_eq!(shop.runs(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sweep_deletes_no_record_that_the_other_node_has_just_written() {
    let cluster = Galera::start().await;
    let [sweeper, writer] = stores(&cluster).await;
    let admin: MySqlPool = pool_of(1, &cluster.urls()[1]);
    let fill = "REPLACE INTO idempotency_records
                SELECT UNHEX(LPAD(HEX(seq), 32, '0')), '2001-01-01', '' FROM seq_1_to_900";
    let record = b"new"[..].into();
    for round in 0..20 {
        eventually("the rows have expired", async || admin.execute(fill).await.ok()).await;
        // The sweep comes to these rows last.
        let claims = async {
            tokio::time::sleep(Duration::from_millis(2 * round)).await;
            for number in 880..900 {
                let written = answered(|| writer.write(Put::new(id(number), &record, LONG))).await;
                assert_eq!(written, Write::Done);
            }
        };
        tokio::join!(answered(|| sweeper.sweep()), claims);
        for number in 880..900 {
            let found = answered(|| sweeper.read(id(number), Source::Primary)).await;
            assert!(found.is_some(), "record {number} is gone in round {round}");
        }
    }
}

#[tokio::test]
async fn a_node_that_lags_does_not_report_a_record_as_absent() {
    let cluster = Galera::start().await;
    let [ahead, behind] = stores(&cluster).await;
    let admin: MySqlPool = pool_of(1, &cluster.urls()[1]);
    admin.execute("FLUSH TABLES WITH READ LOCK").await.unwrap();
    ahead.write(Put::new(id(1), &b"new"[..].into(), LONG)).await.unwrap();
    let catch_up = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        admin.execute("UNLOCK TABLES").await.unwrap();
    };
    let (found, ()) = tokio::join!(answered(|| behind.read(id(1), Source::Primary)), catch_up);
    assert!(found.is_some());
}
