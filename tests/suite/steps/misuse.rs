//! Each misuse of steps gives 500 and a log that names it, and runs no step again.

use std::collections::HashMap;

use axum::{Router, extract::State, http::HeaderMap, routing::post};
use idem_runtime::{Idempotency, Steps, Tx, idempotent};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::app::{App, call};
use crate::harness::{Logs, User};

#[derive(Serialize, Deserialize, Default)]
struct Partial {
    #[serde(skip)]
    unrecorded: u32,
}

async fn give<T: Serialize + DeserializeOwned>(app: &App, steps: &mut Steps, value: T) -> T {
    let step = async |key| {
        app.step("odd", key);
        Ok::<_, ()>(value)
    };
    steps.run("odd", step).await.unwrap()
}

#[idempotent]
async fn odd(State(app): State<App>, _: User, mut steps: Steps, headers: HeaderMap) -> String {
    let (app, steps) = (&app, &mut steps);
    match headers["idempotency-key"].to_str().unwrap() {
        "no-encoding" => give(app, steps, HashMap::from([((1, 2), 3)])).await.len().to_string(),
        "no-decoding" => give(app, steps, f64::NAN).await.to_string(),
        "partial" => give(app, steps, Partial { unrecorded: 7 }).await.unrecorded.to_string(),
        size => give(app, steps, "x".repeat(size.parse().unwrap())).await.len().to_string(),
    }
}

fn odd_routes(app: &App) -> Router {
    Router::new().route("/", post(odd)).with_state(app.clone()).layer(Idempotency::default())
}

#[tokio::test]
async fn a_value_that_cannot_be_recorded_never_runs_its_step_again() {
    for (key, cause) in [
        ("no-encoding", "key must be a string"),
        ("no-decoding", "does not read as `f64`"),
        ("4194303", "past the limit of 4 MiB"),
    ] {
        let (logs, app) = (Logs::capture(), App::default());
        let router = odd_routes(&app);
        for _ in 0..2 {
            assert_eq!(call(&router, "/", &[("idempotency-key", key)]).await.0, 500);
        }
        logs.have(&["ERROR", r#"the step "odd""#, cause]);
        assert_eq!(app.ran(), "odd");
    }
}

#[tokio::test]
async fn the_first_run_sees_what_a_retry_would_up_to_the_limit() {
    let router = odd_routes(&App::default());
    assert_eq!(call(&router, "/", &[("idempotency-key", "partial")]).await.1, "0");
    assert_eq!(call(&router, "/", &[("idempotency-key", "4194302")]).await.1, "4194302");
}

#[tokio::test]
async fn a_name_or_a_count_that_breaks_a_rule_stops_before_its_step() {
    let most = (0..10_000).map(|at| format!("s{at}")).collect::<Vec<_>>().join(" ");
    let long = "n".repeat(256);
    for (allowed, last, cause) in [
        ("a b", "a", r#""a" is used twice"#),
        ("a", &long, "more than 255 bytes"),
        (&most, "extra", r#""extra" is past the limit of 10,000 steps"#),
    ] {
        let (logs, app) = (Logs::capture(), App::default());
        let (router, names) =
            (app.routes().layer(Idempotency::default()), [allowed, last].join(" "));
        for _ in 0..2 {
            assert_eq!(call(&router, "/orders", &[("x-steps", &names)]).await.0, 500);
        }
        logs.have(&["ERROR", cause]);
        assert!(app.ran() == allowed);
    }
}

#[tokio::test]
async fn each_misconfiguration_names_its_fix() {
    #[idempotent]
    async fn with_tx(_: User, _: Steps, _: Tx) {}

    #[idempotent]
    async fn twice(_: User, _: Steps, _: Steps) {}

    #[idempotent]
    async fn kept(_: User, steps: Steps) {
        tokio::spawn(async move { (std::future::pending::<()>().await, steps) });
    }

    #[idempotent]
    async fn commits(_: User, mut steps: Steps) -> Result<(), ()> {
        steps.commit("a", async |_: &mut Tx| Ok(())).await
    }

    let (logs, app) = (Logs::capture(), App::default());
    let router = app
        .routes()
        .route("/tx", post(with_tx))
        .route("/twice", post(twice))
        .route("/kept", post(kept))
        .route("/commits", post(commits))
        .route("/plain", post(async |_: Steps| {}))
        .layer(Idempotency::default());
    for (path, fix) in [
        ("/careful", "remove `on_crash"),
        ("/available", "remove `on_store_error"),
        ("/tx", "write through `Steps::commit`"),
        ("/twice", "extracted twice"),
        ("/kept", "past the handler's end"),
        ("/commits", "needs PostgreSQL, MySQL or SQLite"),
        ("/plain", "add `#[idempotent]`"),
    ] {
        assert_eq!(call(&router, path, &[]).await.0, 500, "{path}");
        logs.have(&["ERROR", fix]);
    }
    assert_eq!(app.ran(), "");
}

#[tokio::test]
async fn a_name_may_have_255_bytes() {
    let router = App::default().routes().layer(Idempotency::default());
    assert_eq!(call(&router, "/orders", &[("x-steps", &"n".repeat(255))]).await.0, 200);
}
