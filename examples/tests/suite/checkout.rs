use axum::{Router, extract::Path, routing::post};
use futures_util::future::join_all;
use idem_tests::{Redis, eventually};
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::{mpsc, oneshot},
};

use crate::support::{Reply, Running, USUAL_TIMEOUT, count, example, node, output, serve};

const ALICE: &str = "Authorization: Bearer alice";
const KEY: &str = "Idempotency-Key: k1";
const ORDER: &str = r#"{"product_id":"prod_123","quantity":2}"#;

async fn order(shop: &Running) -> Reply {
    shop.post("/api/orders", &[ALICE, KEY], ORDER).await
}

/// Sends 50 copies at once, and gives the body of the one that ran.
async fn storm(shops: &[Running]) -> String {
    let replies = join_all(shops.iter().cycle().take(50).map(order)).await;
    let (ran, others): (Vec<_>, Vec<_>) =
        replies.into_iter().partition(|reply| reply.status == 201 && !reply.replayed);
    let [ran] = &ran[..] else { panic!("not one copy ran: {ran:?}") };
    for other in others {
        match other.status {
            409 => assert_eq!(other.json()["error"], "idempotency_in_progress"),
            status => assert_eq!((status, &other.body), (201, &ran.body)),
        }
    }
    for shop in shops {
        assert_eq!(shop.get("/api/orders", ALICE).await, serde_json::json!([ran.json()]));
    }
    ran.body.clone()
}

async fn claimed(redis: &Redis) {
    let claimed = async || redis.run::<u32>("DBSIZE").await.ok().filter(|keys| *keys > 0);
    eventually("the key is claimed", claimed).await;
}

#[tokio::test]
async fn fifty_copies_make_one_order_which_outlives_a_kill() {
    let shops = [Running::start("checkout", &[]).await];
    let body = storm(&shops).await;
    let [shop] = shops;
    let shop = shop.crash_and_restart().await;
    let later = order(&shop).await;
    assert_eq!((later.status, later.replayed, &later.body), (201, true, &body));
    assert_eq!(shop.get("/api/orders", ALICE).await, serde_json::json!([later.json()]));
}

#[tokio::test]
async fn a_store_that_lost_its_record_still_makes_no_second_order() {
    let shop = Running::start("checkout", &[("IDEM_STORE", "memory://")]).await;
    let first = order(&shop).await;
    let shop = shop.crash_and_restart().await;
    let again = order(&shop).await;
    assert_eq!((again.status, again.replayed, again.body), (201, false, first.body));
    assert_eq!(count(&shop.get("/api/orders", ALICE).await), 1);
}

#[tokio::test]
async fn two_instances_on_one_store_make_one_order_and_replay_it_after_both_restart() {
    let redis = Redis::start().await;
    for store in [redis.url(), String::new()] {
        let files = tempfile::tempdir().unwrap();
        let file = files.path().join("orders.db").display().to_string();
        let settings = [("IDEM_STORE", &*store), ("ORDERS_FILE", &*file)];
        let start = || Running::start("checkout", &settings);
        let shops = [start().await, start().await];
        let body = storm(&shops).await;

        let [first, second] = shops;
        assert!(first.process.terminate().await.success());
        assert!(second.process.interrupt().await.success());

        for shop in [start().await, start().await] {
            let later = order(&shop).await;
            assert_eq!((later.status, later.replayed, &later.body), (201, true, &body));
            assert_eq!(shop.get("/api/orders", ALICE).await, serde_json::json!([later.json()]));
        }
    }
}

#[tokio::test]
async fn either_signal_lets_an_order_whose_client_has_left_finish() {
    for ctrl_c in [false, true] {
        let redis = Redis::start().await;
        let start = async || Running::start("checkout", &[("IDEM_STORE", &redis.url())]).await;
        let shop = start().await;
        let mut client = TcpStream::connect(("127.0.0.1", shop.port)).await.unwrap();
        let request = format!(
            "POST /api/orders HTTP/1.1\r\nHost: shop\r\n{ALICE}\r\n{KEY}\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{ORDER}",
            ORDER.len()
        );
        client.write_all(request.as_bytes()).await.unwrap();
        claimed(&redis).await;
        // Redis answers this copy after the first one's claim, whose handler has then started.
        order(&shop).await;
        drop(client);

        let ended = match ctrl_c {
            true => shop.process.interrupt().await,
            false => shop.process.terminate().await,
        };
        assert!(ended.success());
        let retry = order(&start().await).await;
        assert_eq!((retry.status, retry.replayed), (201, true));
    }
}

#[tokio::test]
async fn the_printed_lines_make_one_order_when_pasted_twice() {
    let shop = Running::start("checkout", &[]).await;
    let (first, second) = (shop.try_printed_lines().await, shop.try_printed_lines().await);
    assert_eq!((first[0].status, first[0].replayed, second[0].replayed), (201, false, true));
    assert_eq!(second[1].json(), serde_json::json!([first[0].json()]));
}

#[tokio::test]
async fn users_have_their_own_keys_and_orders() {
    let shop = Running::start("checkout", &[]).await;
    let alices = order(&shop).await;
    let bobs = shop.post("/api/orders", &["Authorization: Bearer bob", KEY], ORDER).await;
    assert_eq!((bobs.status, bobs.replayed), (201, false));
    let listed = shop.get("/api/orders", "authorization: bEARER   alice").await;
    assert_eq!(listed, serde_json::json!([alices.json()]));
}

#[tokio::test]
async fn a_bad_request_is_told_its_fault_and_makes_no_order() {
    let shop = Running::start("checkout", &[]).await;
    let long = format!(r#"{{"product_id":"{}","quantity":1}}"#, "x".repeat(101));
    for (headers, body, status, cause) in [
        (&[KEY][..], ORDER, 401, "Bearer"),
        (&["Authorization: Bearer ", KEY], ORDER, 401, "Bearer"),
        (&[ALICE], ORDER, 400, "Idempotency-Key"),
        (&[ALICE, KEY], r#"{"product_id":"prod_123","quantity":0}"#, 422, "quantity"),
        (&[ALICE, KEY], r#"{"product_id":" ","quantity":1}"#, 422, "product_id"),
        (&[ALICE, "Idempotency-Key: k2"], &long, 422, "100 characters"),
    ] {
        let reply = shop.post("/api/orders", headers, body).await;
        assert!(reply.status == status && reply.body.contains(cause), "{reply:?}");
    }
    assert_eq!(count(&shop.get("/api/orders", ALICE).await), 0);
}

#[tokio::test]
async fn a_bad_setting_stops_the_start_and_is_named() {
    let files = tempfile::tempdir().unwrap();
    for (name, value, cause) in [
        ("PORT", "eighty", "PORT"),
        ("STORE_TIMEOUT", "0", "STORE_TIMEOUT"),
        ("IDEM_STORE", "files://", "redis://"),
        ("ORDERS_FILE", "missing/orders.db", "ORDERS_FILE"),
    ] {
        let mut command = example("checkout");
        command.current_dir(&files).env("PORT", "0").env(name, value);
        let ended = output(command).await;
        assert!(!ended.status.success());
        assert!(String::from_utf8_lossy(&ended.stderr).contains(cause), "{ended:?}");
    }
}

#[tokio::test]
async fn the_page_works_in_chromium() {
    let shop = Running::start("checkout", &[]).await;
    node("checkout.test.js", &[("SERVER_URL", &shop.url)]).await;
}

#[tokio::test]
async fn the_page_tells_the_truth_through_outages() {
    let mut redis = Redis::start().await;
    let files = tempfile::tempdir().unwrap();
    let file = files.path().join("orders.db").display().to_string();
    let settings = [("IDEM_STORE", &*redis.url()), ("ORDERS_FILE", &*file), USUAL_TIMEOUT];
    let mut shop = Running::start("checkout", &settings).await;
    let (url, orders) = (shop.url.clone(), sqlx::SqlitePool::connect(&file).await.unwrap());
    let mut stall = None;
    let (sender, mut faults) = mpsc::unbounded_channel();
    let ask = async move |Path(fault): Path<String>| {
        let (done, finished) = oneshot::channel();
        sender.send((fault, done)).unwrap();
        finished.await.unwrap()
    };
    let port = serve(Router::new().route("/{fault}", post(ask))).await;
    let cause_faults = async {
        while let Some((fault, done)) = faults.recv().await {
            match &*fault {
                "stop-redis" => redis.kill(),
                "start-redis" => redis.restart().await,
                "stall-charges" => {
                    redis.run::<()>("FLUSHALL").await.unwrap();
                    stall = Some(orders.begin_with("BEGIN IMMEDIATE").await.unwrap());
                }
                "restart-shop-in-mid-charge" => {
                    claimed(&redis).await;
                    shop = shop.crash_and_restart().await;
                    stall.take().unwrap().rollback().await.unwrap();
                }
                "restart-shop" => shop = shop.crash_and_restart().await,
                _ => panic!("no such fault: {fault}"),
            }
            done.send(()).unwrap();
        }
    };
    let settings = [("SERVER_URL", &*url), ("FAULTS_URL", &format!("http://127.0.0.1:{port}"))];
    tokio::select! {
        () = node("checkout-outages.test.js", &settings) => {}
        () = cause_faults => unreachable!("the router keeps the sender"),
    }
}
