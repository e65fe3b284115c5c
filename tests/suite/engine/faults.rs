//! Stores that fail, links that drop and instances that die.

use std::{process::Command, time::Duration};

use idem_runtime::{Idempotency, PostgresStore, RedisStore, Store, store::Write};
use idem_tests::{Link, Postgres, Process, Redis, eventually, free_port};
use tokio::time::sleep;

use super::scripted::{Fault, Scripted};
use crate::harness::{Backend, Logs, Server, Shop, pool};

/// How a running record starts, and so the mark of a claim on the wire.
const CLAIM: &[u8] = b"\x02r";
/// The same for a stored response.
const ANSWER: &[u8] = b"\x02a";

on_remote_stores! {
    a_killed_instance_holds_its_keys_until_the_lease_ends,
    a_late_owner_leaves_its_successor_alone,
    a_response_is_delivered_now_and_stored_when_the_link_returns,
    a_write_whose_reply_is_lost_is_recognized,
    a_claim_that_lands_after_its_503_is_taken_back,
    a_claim_that_is_stalled_on_the_wire_leaves_its_key_free,
    a_slow_claim_does_not_start_on_a_spent_lease,
    a_dead_store_refuses_or_runs_as_asked,
}

async fn a_killed_instance_holds_its_keys_until_the_lease_ends(backend: Backend) {
    let ledger = tempfile::NamedTempFile::new().unwrap();
    let start = async || {
        let port = free_port();
        let mut command = Command::new(env!("CARGO_BIN_EXE_torture"));
        command.args(["serve", &port.to_string(), &backend.url]).arg(ledger.path());
        (Process::listening(&mut command, port).await, Server::at(port))
    };
    let ((doomed, first), (_survivor, second)) = (start().await, start().await);
    let call = |server: &Server, path| server.post(path).with("x-operation", 1);
    for path in ["/retry", "/refuse"] {
        tokio::spawn(call(&first, path).with("x-work-ms", 60_000).send());
    }
    let runs = || std::fs::read_to_string(&ledger).unwrap().matches('\n').count();
    eventually("both handlers run", async || (runs() == 2).then_some(())).await;
    drop(doomed);

    call(&second, "/retry").await.refused(409, "in_progress");
    call(&second, "/retry").until_answered().await.ran(201);
    call(&second, "/refuse").until_answered().await.refused(424, "outcome_unknown");
    assert_eq!(runs(), 3);
}

async fn a_late_owner_leaves_its_successor_alone(backend: Backend) {
    let logs = Logs::capture();
    let (idempotency, link) = backend.behind_proxy().await;
    let (a, b) = (backend.shop.serve(idempotency.clone()).await, backend.serve().await);
    let late =
        [201, 500].map(|status| a.post("/leased").key(status).status(status).act("hold").spawn());
    backend.shop.started(2).await;
    link.set(Link::Cut);
    let mut successors = Vec::new();
    for key in [201, 500] {
        successors.push(b.post("/leased").key(key).until_answered().await.ran(201));
    }
    link.set(Link::Open);
    backend.shop.open_gate();
    for ((late, key), successor) in late.into_iter().zip([201, 500]).zip(successors) {
        late.await.unwrap().ran(key);
        idempotency.drain().await;
        a.post("/leased").key(key).await.replays(&successor);
    }
    logs.have(&["ERROR", "lease was lost"]);
}

async fn a_response_is_delivered_now_and_stored_when_the_link_returns(backend: Backend) {
    // With the shorter timeout the write is still owed when the response leaves.
    for (key, timeout, outage) in [(1, 2000, 300), (2, 400, 1000)] {
        let (idempotency, link) = backend.behind_proxy().await;
        let idempotency = idempotency.store_timeout(Duration::from_millis(timeout));
        let shop = Shop::default();
        let server = shop.serve(idempotency.clone()).await;
        // The claim may time out too. A 503 after the handler would lead to a replay, which `ran` refuses.
        let first = server.post("/orders").key(key).act("hold").until_answered();
        let cut = async {
            shop.started(1).await;
            link.set(Link::Cut);
            shop.open_gate();
            sleep(Duration::from_millis(outage)).await;
            link.set(Link::Open);
        };
        let first = tokio::join!(first, cut).0.ran(201);
        assert_eq!(shop.runs(), 1);
        idempotency.drain().await;
        backend.serve().await.post("/orders").key(key).await.replays(&first);
    }
}

async fn a_write_whose_reply_is_lost_is_recognized(backend: Backend) {
    let logs = Logs::capture();
    let (idempotency, link) = backend.behind_proxy().await;
    let server = backend.shop.serve(idempotency).await;
    for (key, marker) in [CLAIM, ANSWER].into_iter().enumerate() {
        link.lose_reply_to(marker);
        let first = server.post("/orders").key(key).await.ran(201);
        assert_eq!(first.json()["is_retry"], false);
        server.post("/orders").key(key).await.replays(&first);
        assert_eq!(link.lost_replies(), key + 1);
    }
    assert!(!logs.text().contains("ERROR"), "{}", logs.text());
}

async fn a_claim_that_lands_after_its_503_is_taken_back(backend: Backend) {
    async fn check(store: impl Store, backend: &Backend) {
        // The claim is held here and not in a proxy, so that the test can see it land.
        let store = Scripted::around(store);
        let idempotency = Idempotency::new(store.clone()).store_timeout(Duration::from_millis(500));
        let server = backend.shop.serve(idempotency.clone()).await;
        store.on_claims(Fault::Hold);
        server.post("/orders").await.refused(503, "store_unavailable");
        // The first withdrawal finds nothing to take back.
        idempotency.drain().await;
        store.heal();
        assert_eq!(store.deliver_held().await, [Write::Done]);

        let order = super::operations::operation("/orders");
        let is_absent = async || (idempotency.inspect(&order).await == Ok(None)).then_some(());
        eventually("the claim is withdrawn", is_absent).await;
        // The handler never started, so the key is not even bound to that request.
        let other = server.post("/orders").body(r#"{"sku":"jam","quantity":1}"#);
        assert_eq!(other.until_answered().await.ran(201).json()["is_retry"], false);
    }
    if backend.url.starts_with("redis") {
        check(RedisStore::connect(&backend.url).await.unwrap(), &backend).await;
    } else if backend.url.starts_with("mysql") {
        let store = idem_runtime::MySqlStore::new(crate::harness::pool_of(2, &backend.url));
        store.migrate().await.unwrap();
        check(store, &backend).await;
    } else {
        let store = PostgresStore::new(pool(&backend.url));
        store.migrate().await.unwrap();
        check(store, &backend).await;
    }
}

async fn a_claim_that_is_stalled_on_the_wire_leaves_its_key_free(backend: Backend) {
    let (idempotency, link) = backend.behind_proxy().await;
    // The two share their connections, and a login may take longer than the short timeout.
    let patient = idempotency.clone().store_timeout(Duration::from_secs(30));
    let patient = backend.shop.serve(patient).await;
    let server = backend.shop.serve(idempotency.store_timeout(Duration::from_millis(500))).await;
    patient.post("/careful").key("warm").await.ran(201);
    link.stall_before(CLAIM);
    server.post("/careful").await.refused(503, "store_unavailable");
    // Past the lease, when a claim that stayed would count as a crash.
    sleep(Duration::from_millis(1200)).await;
    link.set(Link::Open);
    let other = server.post("/careful").body(r#"{"sku":"jam","quantity":1}"#);
    let ran = async || Some(other.clone().await).filter(|reply| reply.status == 201);
    assert_eq!(eventually("the key is free", ran).await.json()["is_retry"], false);
}

async fn a_slow_claim_does_not_start_on_a_spent_lease(backend: Backend) {
    let (idempotency, link) = backend.behind_proxy().await;
    let slow = backend.shop.serve(idempotency.store_timeout(Duration::from_secs(60))).await;
    let other = backend.serve().await;
    slow.post("/leased").key("warm").await.ran(201);

    link.stall_after(CLAIM);
    let late = slow.post("/leased").spawn();
    let (watcher, claim) = (backend.idempotency().await, super::operations::operation("/leased"));
    eventually("the claim lands", async || watcher.inspect(&claim).await.unwrap()).await;
    other.post("/leased").until_answered().await.ran(201);
    link.set(Link::Open);
    late.await.unwrap().refused(409, "in_progress");
    assert_eq!(backend.shop.runs(), 2);
}

async fn a_dead_store_refuses_or_runs_as_asked(backend: Backend) {
    let logs = Logs::capture();
    let (idempotency, link) = backend.behind_proxy().await;
    let server = backend.shop.serve(idempotency.store_timeout(Duration::from_millis(200))).await;
    link.set(Link::Cut);
    server.post("/orders").await.refused(503, "store_unavailable");
    assert_eq!(backend.shop.runs(), 0);
    server.post("/available").await.ran(201);
    logs.have(&["WARN", "runs unprotected"]);
    server.post("/optional").keyless().await.ran(201);
}

/// Nothing is timed here. The 503s come while the store is stopped, so by the timeout alone, and
/// the request that follows its return by a second must succeed.
async fn ride_out_a_stop(idempotency: Idempotency, store: &Process) {
    let shop = Shop::default();
    let server = shop.serve(idempotency).await;
    let before = server.post("/orders").key("before").await.ran(201);
    store.freeze();
    for _ in 0..5 {
        server.post("/orders").await.refused(503, "store_unavailable");
    }
    store.thaw();
    assert_eq!(shop.runs(), 1);
    sleep(Duration::from_secs(1)).await;
    server.post("/orders").await.ran(201);
    server.post("/orders").key("before").await.replays(&before);
}

#[tokio::test]
async fn redis_is_stopped_for_ten_seconds() {
    let redis = Redis::start().await;
    ride_out_a_stop(Idempotency::connect(&redis.url()).await.unwrap(), redis.process()).await;
}

#[tokio::test]
async fn postgres_is_stopped_for_ten_seconds() {
    let postgres = Postgres::start().await;
    let store = PostgresStore::new(pool(&postgres.url()));
    store.migrate().await.unwrap();
    ride_out_a_stop(Idempotency::new(store), postgres.process()).await;
}
