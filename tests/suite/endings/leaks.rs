//! What the store alone gives away, and how much it can be made to hold.

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, Request},
    response::{AppendHeaders, IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Attempt, Idempotency, Operation, Scope, Steps, idempotent};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::{
    MINUTE,
    app::{App, request, send},
    sagas,
    spy::Spy,
};
use crate::harness::{Backend, User};

on_every_store! {
    a_replayed_cookie_is_sealed_in_the_store,
    headers_count_towards_the_limit_on_a_response,
}

const COOKIE: &str = "session=0123456789abcdef";

/// For the user `continues`, the response first goes into the operation's log.
#[idempotent(preset = "form", key = String::from("K"))]
async fn login(user: User, steps: Steps) -> impl IntoResponse {
    if user.0 == "continues" {
        sagas::start(steps, "continue").await.unwrap();
    }
    ([("set-cookie", COOKIE)], "welcome")
}

#[idempotent]
async fn bloated(_: User) -> impl IntoResponse {
    AppendHeaders(vec![("x-padding", "x".repeat(1 << 20)); 20])
}

fn routes(idempotency: &Idempotency) -> Router {
    let routes = Router::new().route("/login", post(login)).route("/bloated", post(bloated));
    routes.layer(idempotency.clone())
}

async fn stored(backend: &Backend, idempotency: &Idempotency, path: &str) -> Vec<u8> {
    let operation = Operation::request(Scope::user("ada"), "POST".parse().unwrap(), path, "K");
    backend.raw(idempotency.record_id(&operation).unwrap(), None).await.unwrap()
}

async fn a_replayed_cookie_is_sealed_in_the_store(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let log_in = || send(&routes(&idempotency), request("ada", "/login", ""));
    let first = log_in().await.ran(200);
    assert_eq!(log_in().await.replays(&first).headers["set-cookie"], COOKIE);
    let record = stored(&backend, &idempotency, "/login").await;
    let record = String::from_utf8_lossy(&record);
    assert!(record.contains("welcome") && !record.contains("0123456789"), "{record}");
}

#[tokio::test]
async fn a_cookie_is_sealed_in_the_log_of_work_that_goes_on() {
    let store = Spy::default();
    let shop = App::default().instance(store.idempotency()).then("502").start();
    let router = routes(&shop.idempotency);
    let log_in = || send(&router, request("continues", "/login", ""));
    let first = log_in().await.ran(200);
    assert_eq!(log_in().await.replays(&first).headers["set-cookie"], COOKIE);
    assert!(store.has_seen("welcome") && !store.has_seen("0123456789"));
}

async fn headers_count_towards_the_limit_on_a_response(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let fetch = || send(&routes(&idempotency), request("ada", "/bloated", ""));
    assert_eq!(fetch().await.ran(200).headers.get_all("x-padding").iter().count(), 20);
    fetch().await.refused(410, "response_not_stored");
    assert!(stored(&backend, &idempotency, "/bloated").await.len() < 100);
}

/// The hash of `docs/format.md`, for parts of less than 128 bytes.
fn hash(parts: &[&[u8]]) -> [u8; 16] {
    let mut digest = Sha256::new();
    for part in parts {
        digest.update([part.len() as u8]);
        digest.update(part);
    }
    *digest.finalize().first_chunk().unwrap()
}

#[tokio::test(start_paused = true)]
async fn no_record_status_or_entry_lets_a_guess_at_a_password_be_tested() {
    #[idempotent(fingerprint = "hunter2".to_owned())]
    async fn plain(_: User, attempt: Attempt) -> String {
        attempt.downstream_key("a").simple().to_string()
    }

    #[idempotent(fingerprint = "hunter2".to_owned(), deadline = "1s")]
    async fn stepped(app: State<App>, _: User, steps: Steps, headers: HeaderMap) -> Response {
        app.follow(steps, headers["x-plan"].to_str().unwrap()).await
    }

    let (app, store) = (App::default(), Spy::default());
    let shop = app.instance(store.idempotency()).then("502").start();
    let router = Router::new()
        .route("/plain", post(plain))
        .route("/stepped", post(stepped).with_state(app.clone()))
        .route("/saga", post(stepped).with_state(app.with_sagas()))
        .layer(shop.idempotency.clone());
    let post = |path, key: &str, plan| {
        let request = Request::post(path).header("x-user", "ada").header("x-plan", plan);
        send(&router, request.header("idempotency-key", key).body(Body::empty()).unwrap())
    };
    let id = |path, key: &str| {
        let operation = Operation::request(Scope::user("ada"), "POST".parse().unwrap(), path, key);
        *shop.idempotency.record_id(&operation).unwrap().as_bytes()
    };

    // All that follows from the right guess and from what the store has. A plain handler's
    // downstream key comes from the same two, which shows that this test computes them right.
    let guess = hash(&[b"value", br#""hunter2""#]);
    let with_id = |id: [u8; 16]| hash(&[b"attempt", &id, &guess]);
    let downstream = post("/plain", "the first key", "").await.body;
    let expected = hash(&[&with_id(id("/plain", "the first key")), b"a"]);
    assert!(downstream.starts_with(hex::encode(&expected[..6]).as_bytes()));

    let mut derived = vec![guess, with_id(id("/plain", "the first key"))];
    let by_handler = ["charge", "charge 502", "charge 429", "502"].map(|plan| ("/stepped", plan));
    let by_saga =
        ["charge", "charge 502", "charge 403", "charge continue"].map(|plan| ("/saga", plan));
    for (path, plan) in by_handler.into_iter().chain(by_saga) {
        let key = format!("a key for {plan}");
        post(path, &key, plan).await;
        post(path, &key, plan).await;
        derived.push(with_id(id(path, &key)));
    }
    sleep(MINUTE).await;
    assert_eq!(app.alerts().len(), 3);
    for value in derived {
        let number = u128::from_be_bytes(value);
        assert!(!store.has_seen(value) && !store.has_seen(number.to_string()));
        assert!(!store.has_seen(format!("{number:x}")));
    }
    assert!(
        !store.has_seen("hunter2") && !store.has_seen("key for") && !store.has_seen("first key")
    );
}
