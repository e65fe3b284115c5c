//! The checkout example takes orders through each kind of Redis failover.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use idem_tests::{Deployment, Failover, Redis, eventually, free_port};

use crate::support::{Running, USUAL_TIMEOUT, count};

const ALICE: &str = "Authorization: Bearer alice";

/// Retries as a client would, on each instance in turn, and returns the order.
async fn order(shops: &[Running], key: usize) -> String {
    let (key, mut shops) = (format!("Idempotency-Key: {key}"), shops.iter().cycle().skip(key % 2));
    let answered = async || {
        let cart = r#"{"product_id":"prod_123","quantity":2}"#;
        let reply = shops.next()?.post("/api/orders", &[ALICE, &key], cart).await;
        if [409, 503].contains(&reply.status) {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            return None;
        }
        Some(reply)
    };
    let reply = eventually("the order is answered", answered).await;
    assert_eq!(reply.status, 201, "{reply:?}");
    reply.body
}

async fn each_order_is_taken_once(mut servers: Deployment, url: &str) {
    let start = async || Running::start("checkout", &[("IDEM_STORE", url), USUAL_TIMEOUT]).await;
    let shops = [start().await, start().await];
    let (next, is_over, orders) = (Cell::new(0), Cell::new(false), RefCell::new(Vec::new()));
    let customer = async || {
        while !is_over.get() {
            let key = next.replace(next.get() + 1);
            let order = order(&shops, key).await;
            orders.borrow_mut().push((key, order));
        }
    };
    let operator = async {
        for how in [Failover::Planned, Failover::Kill, Failover::Freeze] {
            servers.fail_over(0, how).await;
            servers.repair().await;
            let enough = next.get() + 8;
            eventually("orders are taken", async || (next.get() > enough).then_some(())).await;
        }
        is_over.set(true);
    };
    tokio::join!(join_all((0..4).map(|_| customer())), operator);

    for (key, first) in orders.take() {
        assert_eq!(order(&shops, key).await, first);
    }
    let lists = join_all(shops.iter().map(|shop| shop.get("/api/orders", ALICE))).await;
    assert_eq!(lists.iter().map(count).sum::<usize>(), next.get());
}

#[tokio::test]
async fn under_sentinel_of_which_the_first_is_stale() {
    let (servers, stale) = (Deployment::sentinel().await, Redis::sentinel_of(free_port()).await);
    let ports = [&stale, &servers.sentinels[0], &servers.sentinels[1]].map(|server| server.port);
    let hosts = ports.map(|port| format!("127.0.0.1:{port}")).join(",");
    each_order_is_taken_once(servers, &format!("redis+sentinel://{hosts}/shop")).await;
}

#[tokio::test]
async fn in_a_cluster() {
    let cluster = Deployment::cluster().await;
    let url = cluster.url();
    each_order_is_taken_once(cluster, &url).await;
}
