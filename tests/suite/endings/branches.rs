//! An `Err` ends the try and a refusal is final, so no operation takes two branches.

use std::{convert::Infallible, future::pending, io};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::{StreamExt, stream};
use idem_runtime::{
    Idempotency, Keyring, Steps, idempotent, operations::Stage, testing::crash_at_each_point,
};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::{
    HOUR, MINUTE, SECOND, SOON,
    app::{Act, App, request, send},
    on_sql_stores,
};
use crate::harness::{Backend, Logs, User};

on_every_store! {
    a_step_after_an_err_stops_the_handler_before_it_has_an_effect,
    no_crash_lets_a_careless_handler_take_both_branches,
    a_recorded_failure_takes_the_same_branch_after_each_crash,
    recovery_never_goes_on_after_a_refusal,
}

on_sql_stores!(a_commit_whose_value_does_not_read_back_is_rolled_back);

async fn a_step_after_an_err_stops_the_handler_before_it_has_an_effect(backend: Backend) {
    let (app, logs) = (App::on(&backend).await, Logs::capture());
    let shop = app.instance(backend.idempotency().await).start();
    let cases = [
        ("charge ship/refund +paid", "charge ship"),
        ("charge +ship/refund +paid", "charge"),
        ("charge ship/+refund +paid", "charge ship"),
    ];
    for (user, (plan, effects)) in cases.into_iter().enumerate() {
        let send = || shop.send_as(&user.to_string(), "/orders", plan);
        app.set("ship", Act::Fails);
        send().await.refused(500, "misconfigured");
        app.set("ship", Act::Works);
        send().await.ran(200);
        assert_eq!((app.calls("refund"), &*app.take_effects()), (0, effects), "{plan}");
    }
    app.has_rows(4).await;
    logs.have(&["ERROR", r#""refund""#, r#""ship""#, "nested `Result`", "try_commit"]);
}

async fn no_crash_lets_a_careless_handler_take_both_branches(backend: Backend) {
    let (app, sealed) = (App::on(&backend).await, Keyring::new([1; 32]));
    let shop = app.instance(backend.idempotency().await.encryption(sealed)).start();
    let (plan, mut users) = ("+order charge ship/refund +paid", 0);
    let points = crash_at_each_point(async |crash| {
        users += 1;
        app.set("ship", Act::Fails);
        crash.interrupt(&shop.router, request(&users.to_string(), "/orders", plan)).await;
        app.set("ship", Act::Works);
        shop.send_as(&users.to_string(), "/orders", plan).await.ran(200);
        assert_eq!(app.take_effects(), "charge ship", "{crash}");
    });
    assert_eq!(points.await, 4);
    app.has_rows(2 * users).await;
}

async fn a_recorded_failure_takes_the_same_branch_after_each_crash(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).start();
    let (plan, mut users, mut shipped) = ("charge +stock!refund ship", 0, 0);
    let points = crash_at_each_point(async |crash| {
        users += 1;
        app.set("stock", Act::Fails);
        crash.interrupt(&shop.router, request(&users.to_string(), "/orders", plan)).await;
        // The item is back by the time of the retry. Only a try that had not seen it gone gets it.
        app.set("stock", Act::Works);
        app.sql("DELETE FROM taken").await;
        let status = shop.send_as(&users.to_string(), "/orders", plan).await.status;
        let expected = if users <= 3 { (200, "charge ship") } else { (409, "charge refund") };
        assert_eq!((status, &*app.take_effects()), expected, "{crash}");
        if status == 200 {
            shipped += 1;
        } else {
            app.sql("INSERT INTO taken VALUES (1)").await;
        }
    });
    assert_eq!(points.await, 6);
    app.has_rows(shipped).await;
}

async fn recovery_never_goes_on_after_a_refusal(backend: Backend) {
    let app = App::on(&backend).await;
    let setup = app.instance(backend.idempotency().await).recover(SOON, "=order charge");
    let shop = setup.route("/form").recover(SOON, "=order charge").start();
    let mut refusals = Vec::new();
    for (path, plan) in [("/orders", "+order 403"), ("/form", "+order 409")] {
        refusals.push((path, shop.send_as("ada", path, plan).await));
        shop.send_as("told to wait", path, "+order 429").await.ran(429);
    }
    // These two fail last, so recovery has passed over the others by the time that it has them.
    for path in ["/orders", "/form"] {
        shop.send_as("failed", path, "+order 502").await.ran(502);
    }
    app.called("charge", 2).await;
    shop.idempotency.drain().await;
    for (path, refusal) in refusals {
        shop.send_as("ada", path, "+order charge").await.replays(&refusal);
    }
    assert_eq!(app.effects(), "charge charge");
}

async fn a_commit_whose_value_does_not_read_back_is_rolled_back(backend: Backend) {
    let app = App::on(&backend).await;
    let shop = app.instance(backend.idempotency().await).start();
    app.set("order", Act::GivesNan);
    shop.send("+order").await.refused(500, "misconfigured");
    app.has_rows(0).await;
    app.set("order", Act::Works);
    shop.send("+order").await.ran(200);
    app.has_rows(1).await;
}

const ROUTES: [&str; 6] = ["/orders", "/success", "/only_2xx", "/all", "/form", "/hook"];

#[tokio::test(start_paused = true)]
async fn each_4xx_is_final_or_waits_for_the_client_whatever_keep_says() {
    for (route, has_undo) in ROUTES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let app = App::default();
        let setup = app.instance(Idempotency::default()).route(route).recover(MINUTE, "charge");
        let shop = if has_undo { setup.undo("=order cancel") } else { setup }.start();
        for status in [400, 401, 402, 403, 404, 408, 409, 410, 422, 423, 424, 425, 429, 451] {
            for keep in ["", "always", "never"] {
                let user = format!("{route} {has_undo} {status} {keep}.");
                let plan = format!("order {keep} {status}");
                let first = shop.send_as(&user, route, &plan).await.ran(status);
                sleep(2 * MINUTE).await;
                assert_eq!(app.calls("charge"), 0, "{user}");
                let retry = shop.send_as(&user, route, "order ship").await;
                let effects = if [408, 425, 429].contains(&status) {
                    retry.ran(200);
                    "order ship"
                } else {
                    retry.replays(&first);
                    if has_undo { "order cancel" } else { "order" }
                };
                assert_eq!(app.take_effects(), effects, "{user}");
            }
        }
        assert_eq!(shop.idempotency.unfinished().await.unwrap(), []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_4xx_before_any_step_is_left_to_keep_and_undoes_nothing() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).undo("cancel").start();
    shop.send("403").await.ran(403);
    let invalid = shop.send("400").await.ran(400);
    shop.send("order").await.replays(&invalid);
    sleep(HOUR).await;
    assert_eq!(app.effects(), "");
}

#[tokio::test(start_paused = true)]
async fn a_step_may_be_called_again_after_its_err_and_no_other_after_its_timeout() {
    #[idempotent]
    async fn impatient(State(app): State<App>, user: User, mut steps: Steps) -> Response {
        let _ = steps.run("charge", async |_| Err::<(), _>(())).await;
        let _ =
            timeout(SECOND, steps.run("charge", async |_| pending::<Result<(), ()>>().await)).await;
        app.follow(steps, &user.0).await
    }

    let app = App::default();
    let router = Router::new().route("/", post(impatient)).with_state(app.clone());
    let router = router.layer(Idempotency::default());
    send(&router, request("fallback", "/", "")).await.refused(500, "misconfigured");
    send(&router, request("charge ship", "/", "")).await.ran(200);
    assert_eq!(app.effects(), "charge ship");
}

#[tokio::test(start_paused = true)]
async fn a_streamed_refusal_is_recorded_before_its_status_leaves() {
    #[idempotent(stream = "60s")]
    async fn streamed(_: User, mut steps: Steps) -> impl IntoResponse {
        let _ = steps.run("order", async |_| Ok::<_, Infallible>(())).await;
        let slowly = stream::once(sleep(SOON)).map(|()| io::Result::Ok("no"));
        (StatusCode::FORBIDDEN, Body::from_stream(slowly))
    }

    let app = App::default();
    app.set("cancel", Act::Hangs);
    let shop = app.instance(Idempotency::default()).route("/streamed").undo("cancel").start();
    let router = Router::new().route("/streamed", post(streamed)).layer(shop.idempotency.clone());
    let head = router.oneshot(request("ada", "/streamed", "")).await.unwrap();
    assert_eq!((head.status().as_u16(), shop.stage().await), (403, Some(Stage::Undoing)));
}

#[tokio::test(start_paused = true)]
async fn recovery_goes_on_once_the_retry_that_a_429_asked_for_has_crashed() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).recover(MINUTE, "ship").start();
    shop.send("order 429").await.ran(429);
    app.set("charge", Act::Panics);
    tokio::spawn(shop.send("order charge")).await.unwrap_err();
    sleep(2 * MINUTE).await;
    assert_eq!(app.effects(), "order charge ship");
}
