//! An `Err` ends the try and a refusal is final, so no operation takes two branches.

use std::{future::pending, io};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::{StreamExt, stream};
use idem_runtime::{
    Idempotency, Keyring, Steps, idempotent, operations::Stage, testing::crash_at_each_point,
};
use idem_tests::AllUnfinished;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::{
    HOUR, MINUTE, SECOND, SOON,
    app::{Act, App, request, send},
    on_sql_stores, sagas,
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
    let before = app.instance(backend.idempotency().await).saga().start();
    // It leaves all that follows a response to the next deploy, whose `run` would charge.
    before.idempotency.drain().await;
    let mut refusals = Vec::new();
    for (path, plan) in [("/orders", "+order 403"), ("/form", "+order 409")] {
        refusals.push((path, before.send_as("ada", path, plan).await));
    }
    for path in ["/orders", "/form"] {
        before.send_as("failed", path, "+order 502").await.refused(503, "try_again");
    }
    let shop = app.instance(backend.idempotency().await).run("=order charge").start();
    shop.settles().await;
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
async fn a_sagas_refusal_is_final_and_a_handlers_4xx_is_unless_its_client_comes_back() {
    for (route, is_saga) in ROUTES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let app = App::default();
        let setup = app.instance(Idempotency::default()).route(route);
        let shop = if is_saga { setup.undo("=order cancel") } else { setup }.start();
        for status in [400, 401, 402, 403, 404, 408, 409, 410, 422, 423, 424, 425, 429, 451] {
            for keep in ["", "always", "never"] {
                let user = format!("{route} {is_saga} {status} {keep}.");
                let plan = format!("order {keep} {status}");
                let first = shop.send_as(&user, route, &plan).await.ran(status);
                sleep(2 * MINUTE).await;
                let retry = shop.send_as(&user, route, "order ship").await;
                let is_failure = ["/only_2xx", "/hook"].contains(&route) && keep != "always";
                let comes_back = is_failure || [408, 425, 429].contains(&status);
                let effects = if comes_back && !is_saga {
                    retry.ran(200);
                    "order ship"
                } else {
                    retry.replays(&first);
                    if is_saga { "order cancel" } else { "order" }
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
    let shop = app.instance(Idempotency::default()).start();
    shop.send("403").await.ran(403);
    let invalid = shop.send("400").await.ran(400);
    shop.send("order").await.replays(&invalid);

    let shop = app.instance(Idempotency::default()).undo("cancel").start();
    let forbidden = shop.send("403").await.ran(403);
    shop.send("order").await.replays(&forbidden);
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
    async fn streamed(_: User, steps: Steps, headers: HeaderMap) -> impl IntoResponse {
        let planned = sagas::start(steps, headers["x-plan"].to_str().unwrap()).await.unwrap();
        let slowly = stream::once(sleep(SOON)).map(|()| io::Result::Ok("no"));
        (StatusCode::from_u16(planned.status).unwrap(), Body::from_stream(slowly))
    }

    for status in [403, 409] {
        let app = App::default();
        app.set("cancel", Act::Hangs);
        let shop = app.instance(Idempotency::default()).route("/streamed").undo("cancel").start();
        let router = Router::new().route("/streamed", post(streamed));
        let order = request("ada", "/streamed", &format!("order {status}"));
        let head = router.layer(shop.idempotency.clone()).oneshot(order).await.unwrap();
        assert_eq!((head.status().as_u16(), shop.stage().await), (status, Some(Stage::Undoing)));
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_goes_on_once_the_clients_retry_has_crashed() {
    let app = App::default();
    let shop = app.instance(Idempotency::default()).saga().start();
    shop.send("order stumble charge ship").await.refused(503, "try_again");
    app.set("charge", Act::Panics);
    tokio::spawn(shop.send("order charge")).await.unwrap_err();
    app.set("charge", Act::Works);
    sleep(2 * MINUTE).await;
    assert_eq!(app.effects(), "order charge ship");
}
