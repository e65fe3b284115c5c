//! Work that is not a request.

use std::time::Duration;

use axum::{Router, routing::post};
use idem_runtime::{
    Idempotency, KeyState, OnCrash, OnceError, Operation, Refusal, Scope, idempotent,
};
use tokio::sync::oneshot;

use crate::harness::{Backend, Server};

on_every_store! {
    a_value_is_replayed_and_an_error_releases_the_key,
    each_refusal_has_its_own_error,
    work_outlives_its_caller,
}

async fn gives<T>(value: T) -> Result<T, &'static str> {
    Ok(value)
}

async fn a_value_is_replayed_and_an_error_releases_the_key(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let mail = || idempotency.once("mail", 7);
    let bounced = mail().run(async { Err::<(u8, bool), _>("bounced") }).await;
    assert_eq!(bounced, Err(OnceError::Failed("bounced")));
    assert_eq!(mail().run_with(|attempt| gives((1, attempt.is_retry()))).await, Ok((1, true)));
    assert_eq!(mail().run(gives((2, false))).await, Ok((1, true)));

    assert_eq!(mail().scope(Scope::user("ada")).run(gives(3)).await, Ok(3));
    assert_eq!(idempotency.once("text", 7).run(gives(4)).await, Ok(4));
    assert_eq!(idempotency.once("mail", 8).run(gives(5)).await, Ok(5));
}

async fn each_refusal_has_its_own_error(backend: Backend) {
    let idempotency = backend.idempotency().await.max_response_bytes(10);
    let once = |key: &str| idempotency.once("job", key).on_crash(OnCrash::Refuse);
    let refusal = async |once: idem_runtime::Once| match once.run(gives(0)).await {
        Err(OnceError::Refused(refusal)) => refusal,
        other => panic!("{other:?}"),
    };
    assert!(matches!(refusal(once("")).await, Refusal::KeyMissing { .. }));
    assert_eq!(refusal(once("k").scope(Scope::user(""))).await, Refusal::ScopeMissing);

    once("bound").fingerprint(1).run(gives(1)).await.unwrap();
    assert_eq!(refusal(once("bound").fingerprint(2)).await, Refusal::KeyReused);
    once("large").run(gives(u64::MAX)).await.unwrap();
    once("retyped").run(gives(true)).await.unwrap();
    for key in ["large", "retyped"] {
        assert!(matches!(refusal(once(key)).await, Refusal::ResponseNotStored { .. }));
    }

    let ((started, has_started), (crash, crashes)) = (oneshot::channel(), oneshot::channel::<()>());
    let doomed = tokio::spawn(once("doomed").run::<(), ()>(async {
        started.send(()).unwrap();
        std::panic::resume_unwind(Box::new(crashes.await))
    }));
    has_started.await.unwrap();
    assert_eq!(refusal(once("doomed")).await, Refusal::InProgress);
    drop(crash);
    assert!(doomed.await.unwrap_err().is_panic());
    assert_eq!(refusal(once("doomed")).await, Refusal::OutcomeUnknown);
    let named = Operation::once(Scope::global(), "job", "doomed");
    assert_eq!(idempotency.forget(&named, KeyState::Crashed).await, Ok(true));
}

async fn work_outlives_its_caller(backend: Backend) {
    let idempotency = backend.idempotency().await;
    let ((started, has_started), (finish, finished)) = (oneshot::channel(), oneshot::channel());
    let caller = tokio::spawn(idempotency.once("job", 1).run(async {
        started.send(()).unwrap();
        finished.await
    }));
    has_started.await.unwrap();
    caller.abort();
    caller.await.unwrap_err();
    finish.send(1).unwrap();
    idempotency.drain().await;
    assert_eq!(idempotency.once("job", 1).run(gives(2)).await, Ok(1));
}

#[tokio::test]
async fn a_passing_refusal_that_a_handler_returns_is_not_stored() {
    #[idempotent(scope = "global", keep = "all")]
    async fn relay() -> Refusal {
        Refusal::InProgress
    }

    let routes = Router::new().route("/", post(relay)).layer(Idempotency::default());
    let server = Server::start(routes).await;
    for _ in 0..2 {
        assert!(!server.post("/").await.refused(409, "in_progress").is_replay());
    }
}

#[tokio::test]
async fn work_that_never_idles_keeps_its_lease() {
    let idempotency = Idempotency::default();
    let once = || idempotency.once("job", 1).lease(Duration::from_secs(1));
    let (finish, mut finished) = oneshot::channel::<()>();
    let busy = tokio::spawn(once().run(async move {
        while finished.try_recv().is_err() {
            tokio::task::coop::consume_budget().await;
        }
        gives(1).await
    }));
    tokio::time::sleep(Duration::from_millis(1500)).await;
    let copy = once().run(gives(2)).await;
    finish.send(()).unwrap();
    assert_eq!((copy, busy.await.unwrap()), (Err(Refusal::InProgress.into()), Ok(1)));
}
