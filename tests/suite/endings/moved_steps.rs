//! A `Steps` that a careless handler has moved into a task stops once the handler has ended.

use axum::{Router, extract::State, http::HeaderMap, routing::post};
use idem_runtime::{Steps, idempotent};
use tokio::time::{sleep, timeout};

use super::{
    SECOND, SOON,
    app::{App, request, send},
    faulty::Faulty,
};
use crate::harness::User;

/// It charges, and ships as its plan says. A task comes to that step just before the handler ends.
#[idempotent]
async fn careless(State(app): State<App>, _: User, mut steps: Steps, headers: HeaderMap) {
    app.each_word(&mut steps, "charge").await.unwrap();
    if headers["x-plan"] == "in place" {
        app.follow(steps, "ship").await;
        return;
    }
    tokio::spawn(async move {
        // After such a pause, a step renews the lease before it starts.
        sleep(SECOND).await;
        app.follow(steps, "ship").await;
    });
    sleep(SECOND + SOON).await;
}

async fn only_the_retry_ships(store: &Faulty) {
    let app = App::default();
    let router = Router::new().route("/", post(careless)).with_state(app.clone());
    let router = router.layer(store.idempotency());
    assert_eq!(send(&router, request("ada", "/", "in a task")).await.status, 500);
    sleep(SECOND).await;
    assert_eq!(app.effects(), "charge");
    let retry = send(&router, request("ada", "/", "in place"));
    timeout(SOON, retry).await.unwrap().ran(200);
    assert_eq!((app.calls("charge"), app.calls("ship")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_lands_after_the_release_does_not_take_the_operation_back() {
    let store = Faulty::default();
    store.faults().renew_delay = Some(2 * SOON);
    only_the_retry_ships(&store).await;
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_renewal_is_answered_after_the_release_does_not_start() {
    let store = Faulty::default();
    store.faults().renew_reply_delay = Some(2 * SOON);
    only_the_retry_ships(&store).await;
}
