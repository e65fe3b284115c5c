//! A request that has done nothing leaves with its client.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Extension, Router,
    body::{Body, Bytes},
    extract::Request,
    http::StatusCode,
    routing::post,
};
use futures_util::{FutureExt, future::poll_immediate};
use idem_runtime::{Attempt, Idempotency, OnCrash, Steps, idempotent, store::Admission};
use idem_tests::eventually;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tower::ServiceExt;

use super::scripted::{Fault, Scripted, answer};
use crate::harness::{Backend, Kind, Shop, User, pool_of};

const SECOND: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(30);

/// Counts the handlers that have got to their effect, and holds them there.
#[derive(Clone)]
struct Effects(Arc<(AtomicUsize, Semaphore)>);

impl Effects {
    fn held() -> Self {
        Self(Arc::new((0.into(), Semaphore::new(0))))
    }

    async fn have_one(&self) {
        self.0.0.fetch_add(1, SeqCst);
        drop(self.0.1.acquire().await);
    }

    fn count(&self) -> usize {
        self.0.0.load(SeqCst)
    }

    fn let_go(&self) {
        self.0.1.close();
    }
}

fn request(path: &str, user: &str, key: Option<usize>, body: Bytes) -> Request {
    let request = Request::post(path).header("x-user", user);
    let request = key.into_iter().fold(request, |it, key| it.header("idempotency-key", key));
    request.body(Body::from(body)).unwrap()
}

async fn status(app: Router, request: Request) -> StatusCode {
    app.oneshot(request).await.unwrap().status()
}

macro_rules! on_database {
    ($name:ident: $kind:ident, $store:ident, $tx:ty) => {
        mod $name {
            use super::*;

            #[idempotent(key = "optional")]
            async fn transaction(effects: Extension<Effects>, _: User, _tx: $tx, _body: Bytes) {
                effects.have_one().await;
            }

            #[idempotent]
            async fn binding(effects: Extension<Effects>, _: User, _: Attempt, _tx: $tx, _: Bytes) {
                effects.have_one().await;
            }

            #[idempotent(key = "optional")]
            async fn stepped(effects: Extension<Effects>, _: User, mut steps: Steps, _: Bytes) {
                let order = async |_: &mut $tx| effects.have_one().map(Ok::<_, ()>).await;
                steps.commit("order", order).await.unwrap();
            }

            async fn calls_once(
                Extension(effects): Extension<Effects>,
                idempotency: Extension<Idempotency>,
                body: Bytes,
            ) {
                let once = idempotency.once("work", rand::random::<u64>());
                let work = async move |_tx: $tx| {
                    effects.have_one().await;
                    Ok::<_, ()>(body.len())
                };
                once.run_with_tx(work).await.unwrap();
            }

            #[idempotent]
            async fn nested(
                effects: Extension<Effects>,
                idempotency: Extension<Idempotency>,
                _: User,
                reached: Extension<Arc<Semaphore>>,
            ) {
                reached.add_permits(1);
                let work = async move |mut steps: Steps| {
                    let order = async |_: &mut $tx| effects.have_one().map(Ok::<_, String>).await;
                    steps.commit("order", order).await
                };
                idempotency.once("inner", 1).run_with_steps(work).await.unwrap();
            }

            /// Its one transaction is taken, by a handler that is held.
            pub(super) async fn busy_app() -> App {
                let (backend, effects) = (Backend::start(Kind::$kind).await, Effects::held());
                let store = idem_runtime::$store::new(pool_of(1, &backend.url));
                store.migrate().await.unwrap();
                let idempotency = Idempotency::new(store);
                let router = Router::new()
                    .route("/transaction", post(transaction))
                    .route("/binding", post(binding))
                    .route("/stepped", post(stepped))
                    .route("/once", post(calls_once))
                    .route("/nested", post(nested))
                    .layer(Extension(effects.clone()))
                    .layer(Extension(idempotency.clone()))
                    .layer(idempotency.clone());
                let first = request("/transaction", "first", Some(0), Bytes::new());
                tokio::spawn(status(router.clone(), first));
                eventually("it is held", async || (effects.count() == 1).then_some(())).await;
                App { router, idempotency, effects, _backend: backend }
            }
        }
    };
}

on_database!(postgres: Postgres, PostgresStore, idem_runtime::Tx);
on_database!(mysql: MySql, MySqlStore, idem_runtime::mysql::Tx);
on_database!(sqlite: Sqlite, SqliteStore, idem_runtime::sqlite::Tx);

struct App {
    router: Router,
    idempotency: Idempotency,
    effects: Effects,
    _backend: Backend,
}

macro_rules! on_each_database {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            on_each_database!(@one $test: postgres mysql sqlite);
        }
    )+};
    (@one $test:ident: $($database:ident)+) => {$(
        #[tokio::test]
        async fn $database() {
            super::$test(super::$database::busy_app().await).await;
        }
    )+};
}

on_each_database!(
    requests_that_wait_for_a_transaction_leave_and_free_their_bodies,
    a_call_of_once_stays_in_the_queue_for_a_handler_that_has_started,
    a_full_queue_of_bytes_turns_away_the_caller_who_has_the_most,
);

async fn requests_that_wait_for_a_transaction_leave_and_free_their_bodies(app: App) {
    let kinds = [
        ("/transaction", true),
        ("/transaction", false),
        ("/binding", true),
        ("/stepped", true),
        ("/stepped", false),
        ("/once", false),
    ];
    let body = Bytes::from(vec![b'x'; 1000]);
    let of = |key: usize| {
        let (path, has_key) = kinds[key % kinds.len()];
        request(path, "ada", has_key.then_some(key), body.clone())
    };
    let mut clients: JoinSet<_> = (0..400).map(|key| status(app.router.clone(), of(key))).collect();
    // Wherever they have got to by then, none may go on.
    sleep(SECOND).await;
    clients.shutdown().await;
    eventually("the bodies are freed", async || body.is_unique().then_some(())).await;

    app.effects.let_go();
    app.idempotency.drain().await;
    assert_eq!(app.effects.count(), 1);
    for key in 0..2 * kinds.len() {
        assert_eq!(status(app.router.clone(), of(key)).await, 200, "{key}");
    }
    assert_eq!(app.effects.count(), 1 + 2 * kinds.len());
}

async fn a_call_of_once_stays_in_the_queue_for_a_handler_that_has_started(app: App) {
    let reached = Arc::new(Semaphore::new(0));
    let router = app.router.clone().layer(Extension(Arc::clone(&reached)));
    // On SQLite, the claim waits for the one writer too.
    let client = status(router, request("/nested", "ada", Some(1), Bytes::new()));
    let client = tokio::spawn(client);
    if timeout(SECOND, reached.acquire()).await.is_err() {
        app.effects.let_go();
        drop(reached.acquire().await);
    }
    client.abort();
    sleep(SECOND / 4).await;
    app.effects.let_go();
    app.idempotency.drain().await;
    assert_eq!(app.effects.count(), 2);
}

async fn a_full_queue_of_bytes_turns_away_the_caller_who_has_the_most(app: App) {
    let body = Bytes::from(vec![b'x'; 2 << 20]);
    let send =
        |user, key, body| status(app.router.clone(), request("/transaction", user, key, body));
    let mut light: JoinSet<_> = (0..200).map(|_| send("bob", None, "x".into())).collect();
    // 128 of these fill the queue. The first few are buffered for their fingerprints.
    let mut heavy: JoinSet<_> =
        (0..140).map(|key| send("ada", Some(key).filter(|_| key < 4), body.clone())).collect();
    for _ in 0..13 {
        let refused = timeout(PATIENCE / 2, heavy.join_next()).await.expect("none was turned away");
        assert_eq!(refused.unwrap().unwrap(), 503);
    }
    app.effects.let_go();
    light.extend([send("bob", None, body)]);
    assert_eq!(light.join_all().await, [StatusCode::OK; 201]);
    assert!(heavy.join_all().await.iter().filter(|status| **status == 200).count() >= 126);
}

on_every_store!(a_claim_in_flight_is_released_and_is_no_crash);

async fn a_claim_in_flight_is_released_and_is_no_crash(backend: Backend) {
    let idempotency = backend.idempotency().await;
    for key in 0..20 {
        let once = || idempotency.once("work", key).on_crash(OnCrash::Refuse);
        let runs = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&runs);
        let first = once().run_with(move |_| {
            counted.fetch_add(1, SeqCst);
            async { Ok::<_, ()>(None::<bool>) }
        });
        first.now_or_never();
        // A store that answers within one poll gives the client no time to leave.
        let has_started = runs.load(SeqCst) > 0;
        idempotency.drain().await;
        let retry = once().run_with(async |attempt| Ok::<_, ()>(Some(attempt.is_retry()))).await;
        assert_eq!(retry, Ok((!has_started).then_some(false)), "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_is_answered_after_its_client_has_left_costs_one_more_call() {
    for path in ["/careful", "/available", "/baked", "/streamed"] {
        let ((store, idempotency), shop) = (Scripted::new(), Shop::default());
        let app = shop.routes().layer(idempotency.cookie_layer());
        let order = || {
            let mut order = request(path, "ada", Some(1), r#"{"sku":"tea","quantity":1}"#.into());
            order.headers_mut().insert("content-type", "application/json".parse().unwrap());
            status(app.clone(), order)
        };
        store.on_claims(Fault::DelayReply(100));
        timeout(SECOND / 20, order()).await.unwrap_err();
        sleep(60 * SECOND).await;
        assert_eq!((shop.runs(), store.removals()), (0, 1), "{path}");
        assert_eq!(order().await, 201, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_lands_long_after_its_client_has_left_is_withdrawn() {
    let (store, idempotency) = Scripted::new();
    let once = || idempotency.once("work", 1).on_crash(OnCrash::Refuse);
    store.on_claims(Fault::Hold);
    timeout(SECOND, answer(once(), "first")).await.unwrap_err();
    sleep(5 * SECOND).await;
    store.heal();
    assert_eq!(store.deliver_held().await.len(), 1);
    sleep(60 * SECOND).await;
    assert_eq!(answer(once(), "second").await, Ok("second".into()));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_for_its_first_call_leaves_without_one() {
    let (store, idempotency) = Scripted::new();
    store.queue_with(Admission::new(1, 1, PATIENCE));
    store.on_claims(Fault::DelayReply(1500));
    let in_front = tokio::spawn(answer(idempotency.once("work", 0), "done"));
    sleep(SECOND / 10).await;
    timeout(SECOND, answer(idempotency.once("work", 1), "done")).await.unwrap_err();
    in_front.await.unwrap().unwrap();
    assert_eq!(poll_immediate(idempotency.drain()).await, Some(()));
    assert_eq!((store.sent(b'r').len(), store.removals()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn work_with_steps_does_not_start_if_its_caller_leaves_just_after_the_claim() {
    let ((store, idempotency), effects) = (Scripted::new(), Effects::held());
    effects.let_go();
    let call = || {
        let effects = effects.clone();
        let work = async move |_: Steps| effects.have_one().map(Ok::<_, String>).await;
        idempotency.once("work", 1).run_with_steps(work)
    };
    // A retry reads its key's earlier operations before its work starts.
    let fail = async |_: Steps| Err::<(), _>("not yet");
    idempotency.once("work", 1).run_with_steps(fail).await.unwrap_err();
    store.delay_reads(SECOND);
    timeout(SECOND / 2, call()).await.unwrap_err();
    idempotency.drain().await;
    assert_eq!(effects.count(), 0);
    assert_eq!((call().await, effects.count()), (Ok(()), 1));
}
