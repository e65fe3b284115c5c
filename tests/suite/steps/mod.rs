//! `Steps`: what is recorded, and what a retry gets.

pub mod app;
mod commit;
mod faults;
mod leases;
mod misuse;
mod recovery;
mod surveys;

use std::time::Duration;

use axum::{Router, http::StatusCode, routing::post};
use idem_runtime::{
    Attempt, Idempotency, KeyState, Keyring, MemoryStore, Refusal, Steps, Store, idempotent,
};
use serde_json::json;
use tokio::time::sleep;

use self::app::{App, call};
use crate::{
    engine::{
        operations::operation,
        scripted::{Fault, Scripted},
    },
    harness::{Backend, Server, User},
};

on_every_store! {
    a_retry_skips_the_steps_that_finished,
    a_deploy_can_add_and_reorder_steps_if_it_first_asks_for_the_earlier_ones,
    the_steps_go_on_when_the_client_hangs_up,
    inspect_lists_the_steps_and_forget_removes_them,
    a_thousand_sealed_steps_resume,
}

async fn a_retry_skips_the_steps_that_finished(backend: Backend) {
    let app = App::default();
    let one = app.serve(backend.idempotency().await).await;
    let other = app.serve(backend.idempotency().await).await;
    one.post("/orders").with("x-fail", "b").await.ran(502);
    other.post("/orders").body("other").await.refused(422, "key_reused");
    other.post("/orders").with("x-panic", "c").send().await.unwrap_err();
    let finished = one.post("/orders").await.ran(200);
    assert_eq!((finished.json(), &*app.ran()), (json!(["a1", "b3", "c5"]), "a b b c c"));
    other.post("/orders").await.replays(&finished);

    other.post("/orders").user("bob").await.ran(200);
    let keys = app.keys("b");
    assert!(keys[0] == keys[1] && keys[1] != keys[2] && keys[0] != app.keys("a")[0]);
}

async fn a_deploy_can_add_and_reorder_steps_if_it_first_asks_for_the_earlier_ones(
    backend: Backend,
) {
    let app = App::default();
    let server = app.serve(backend.idempotency().await).await;
    server.post("/orders").with("x-fail", "c").await.ran(502);
    server.post("/orders").with("x-steps", "new b c a").await.refused(500, "misconfigured");
    assert_eq!(app.ran(), "a b c");
    let finished = server.post("/orders").with("x-steps", "?a ?b ?c new b c a").await.ran(200);
    assert_eq!(finished.json(), json!(["new4", "b2", "c5", "a1"]));
}

async fn the_steps_go_on_when_the_client_hangs_up(backend: Backend) {
    let app = App::default();
    let server = app.serve(backend.idempotency().await).await;
    let client = server.post("/patient").with("x-hold", "b").spawn();
    app.has_run("a b").await;
    client.abort();
    let waiter = server.post("/patient").spawn();
    app.open_gate();
    assert!(waiter.await.unwrap().is_replay());
    assert_eq!(app.ran(), "a b c");
}

async fn inspect_lists_the_steps_and_forget_removes_them(backend: Backend) {
    let (app, admin) = (App::default(), backend.idempotency().await);
    let (server, order) = (app.serve(backend.idempotency().await).await, operation("/orders"));
    let inspect = async || admin.inspect(&order).await.unwrap().unwrap();
    server.post("/orders").with("x-fail", "c").await.ran(502);
    assert_eq!(inspect().await.steps, ["a", "b"]);
    assert_eq!(admin.forget(&order, KeyState::Released).await, Err(Refusal::Unfinished));
    assert_eq!(server.post("/orders").await.ran(200).json(), json!(["a1", "b2", "c4"]));
    let finished = inspect().await;
    assert_eq!(finished.steps, ["a", "b", "c"]);
    assert!(admin.forget(&order, finished.state).await.unwrap());
    assert_eq!(server.post("/orders").with("x-steps", "b").await.ran(200).json(), json!(["b5"]));
    assert_eq!(inspect().await.steps, ["b"]);
}

async fn a_thousand_sealed_steps_resume(backend: Backend) {
    let app = App::default();
    let server = app.serve(backend.idempotency().await.encryption(Keyring::new([1; 32]))).await;
    let names = (0..=1000).map(|at| format!("s{at}")).collect::<Vec<_>>().join(" ");
    let order = server.post("/orders").with("x-steps", &names);
    order.clone().with("x-fail", "s1000").await.ran(502);
    let without_the_key = app.serve(backend.idempotency().await).await;
    without_the_key.post("/orders").with("x-steps", &names).await.refused(503, "store_unavailable");
    assert_eq!(order.await.ran(200).json()[999], "s9991000");
    assert_eq!(app.ran(), format!("{names} s1000"));
}

#[tokio::test]
async fn a_key_whose_steps_have_begun_is_not_open_to_correction() {
    let server = App::default().serve(Idempotency::default()).await;
    for step in ["a", "b"] {
        let failing = server.post("/form").key(step).with("x-fail", step).status(429);
        failing.clone().await.ran(429);
        failing.body("other").await.refused(422, "key_reused");
    }
}

#[tokio::test]
async fn a_steps_key_is_the_attempts_for_its_name() {
    #[idempotent(key = "derived")]
    async fn both(_: User, attempt: Attempt, mut steps: Steps) -> String {
        let is_same = async |key| Ok::<_, ()>(key == attempt.downstream_key("a"));
        format!("{:?}", steps.run("a", is_same).await)
    }

    let router = Router::new().route("/derived", post(both)).layer(Idempotency::default());
    for headers in [&[][..], &[("idempotency-key", "K")]] {
        assert_eq!(call(&router, "/derived", headers).await.1, "Ok(true)");
    }
}

#[tokio::test(start_paused = true)]
async fn a_derived_key_gives_one_downstream_key_for_each_operation() {
    let app = App::default();
    let router = app.routes().layer(Idempotency::default());
    assert_eq!(call(&router, "/derived", &[("x-fail", "a")]).await.0, 502);
    // The wall clock passes into the next window, while the store's stands still.
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(call(&router, "/derived", &[]).await.0, 200);
    sleep(Duration::from_millis(1100)).await;
    assert_eq!(call(&router, "/derived", &[]).await.0, 200);
    let keys = app.keys("a");
    assert!(keys.len() == 3 && keys[0] == keys[1] && keys[1] != keys[2], "{keys:?}");
}

async fn live_records(store: &MemoryStore) -> usize {
    let (mut count, mut cursor) = (0, None);
    loop {
        let page = store.index().unwrap().records(cursor).await.unwrap();
        count += page.heads.len();
        cursor = page.next;
        if cursor.is_none() {
            return count;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn steps_last_as_long_as_their_key_and_no_longer() {
    let (app, store) = (App::default(), MemoryStore::new());
    let idempotency = Idempotency::new(store.clone()).detached_timeout(Duration::from_secs(1));
    let router = app.routes().layer(idempotency);
    // Retries, and then one slow step, keep the key alive for far longer than its `ttl`.
    for _ in 0..1000 {
        assert_eq!(call(&router, "/brief", &[("x-fail", "b")]).await.0, 502);
        sleep(Duration::from_millis(900)).await;
    }
    let slow = call(&router, "/brief", &[("x-hold", "b"), ("x-fail", "c")]);
    let open = async {
        sleep(Duration::from_secs(900)).await;
        app.open_gate();
    };
    assert_eq!(tokio::join!(slow, open).0.0, 502);
    assert_eq!(call(&router, "/brief", &[]).await.1, r#"["a1","b1002","c1004"]"#);

    sleep(Duration::from_millis(1100)).await;
    assert_eq!(call(&router, "/brief", &[]).await.1, r#"["a1005","b1006","c1007"]"#);
    sleep(Duration::from_secs(130)).await;
    // The history stays for a week.
    assert_eq!((live_records(&store).await, store.used_bytes() > 0), (0, true));
    sleep(Duration::from_hours(7 * 24)).await;
    assert_eq!(store.used_bytes(), 0);
}

#[tokio::test]
async fn a_step_costs_one_write_and_retries_do_not_grow() {
    let (app, (store, idempotency)) = (App::default(), Scripted::new());
    let router = app.routes().layer(idempotency.clone());
    let cost = async |headers: &[(&str, &str)]| {
        let before = store.writes_of(0);
        call(&router, "/orders", headers).await;
        idempotency.drain().await;
        store.writes_of(0) - before
    };
    let names = (0..101).map(|at| format!("s{at}")).collect::<Vec<_>>().join(" ");
    let one = cost(&[("idempotency-key", "1"), ("x-steps", "a")]).await;
    assert_eq!(cost(&[("idempotency-key", "2"), ("x-steps", &names)]).await, one + 100);
    assert!(
        store.sent(b'K').len() > 100 && store.sent(b'K').iter().all(|step| step.record.len() < 100),
        "none repeats another"
    );

    let mut retries = Vec::new();
    for _ in 0..20 {
        retries.push(cost(&[("x-fail", "c")]).await);
    }
    assert_eq!(retries[2], retries[19]);
}

#[tokio::test]
async fn values_are_sealed_when_responses_are() {
    for is_sealed in [false, true] {
        let (store, written) = (Scripted::around(MemoryStore::new()), App::default());
        let noting = written.clone();
        store.on_writes(move |sent| {
            noting.step(&String::from_utf8_lossy(&sent.record), Default::default());
            Fault::None
        });
        let keyring = is_sealed.then(|| Keyring::new([1; 32]));
        let idempotency =
            keyring.into_iter().fold(Idempotency::new(store), Idempotency::encryption);
        let router = App::default().routes().layer(idempotency);
        call(&router, "/orders", &[("x-steps", "secret b"), ("x-fail", "b")]).await;
        assert_eq!(written.ran().contains("secret"), !is_sealed);
    }
}

#[tokio::test]
async fn a_key_whose_steps_have_not_begun_is_open_to_correction() {
    #[idempotent(correction = "allow")]
    async fn invalid(_: User, _: Steps) -> StatusCode {
        StatusCode::BAD_REQUEST
    }

    let router = Router::new().route("/", post(invalid)).layer(Idempotency::default());
    let server = Server::start(router).await;
    server.post("/").await.ran(400);
    server.post("/").body("other").await.ran(400);
}

#[tokio::test]
async fn the_routes_keep_applies_to_a_handler_with_steps_unless_one_has_no_value() {
    let server = App::default().serve(Idempotency::default()).await;
    server.post("/keeping").with("x-fail", "b").await.ran(502);
    let failed = server.post("/keeping").with("x-steps", "a b 502").await.ran(502);
    server.post("/keeping").await.replays(&failed);
}

#[tokio::test]
async fn logged_extractors_show_no_key_and_no_value() {
    #[idempotent]
    async fn logs(_: User, attempt: Attempt, mut steps: Steps) -> Result<String, ()> {
        steps.run("a", async |_| Ok::<_, ()>("secret".to_owned())).await?;
        Ok(format!("{attempt:?} {steps:?}"))
    }

    let router = Router::new().route("/", post(logs)).layer(Idempotency::default());
    let logged = call(&router, "/", &[]).await.1;
    assert_eq!(logged, "Attempt { is_retry: Some(false), .. } Steps { .. }");
}
