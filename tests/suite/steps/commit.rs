//! `Steps::commit`: a step's writes and its checkpoint in one transaction.

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, Request, StatusCode},
    routing::post,
};
use idem_runtime::{
    Idempotency, Isolation, PostgresStore, Steps, Tx, idempotent, testing::crash_at_each_point,
};
use idem_tests::{AllUnfinished, Link, Proxy, eventually};
use sqlx::postgres::PgPoolOptions;

use super::app::App;
use crate::{
    harness::{Server, User},
    transactions::bank::Bank,
};

/// Writes a row, calls a service, and writes another row.
#[idempotent]
async fn pay(
    State(app): State<App>,
    _: User,
    mut steps: Steps,
    headers: HeaderMap,
) -> Result<(), StatusCode> {
    let is = |header, name: &str| headers.get(header).is_some_and(|value| value == name);
    let insert = async |tx: &mut Tx, name: &str| {
        sqlx::query("INSERT INTO ledger VALUES (NULL)").execute(&mut **tx).await.unwrap();
        app.step(name, Default::default());
        if is("x-hold", name) {
            app.pass_gate().await;
        }
        if is("x-fail", name) { Err(StatusCode::BAD_GATEWAY) } else { Ok(()) }
    };
    steps.commit("order", async |tx: &mut Tx| insert(tx, "order").await).await?;
    let charge = async |key| {
        app.step("charge", key);
        if is("x-hold", "charge") {
            app.pass_gate().await;
        }
        Ok::<_, StatusCode>(())
    };
    steps.run("charge", charge).await?;
    steps.commit("paid", async |tx: &mut Tx| insert(tx, "paid").await).await
}

fn routes(app: &App, idempotency: Idempotency) -> Router {
    Router::new().route("/pay", post(pay)).with_state(app.clone()).layer(idempotency)
}

#[tokio::test]
async fn each_commit_counts_once_at_each_crash_point_and_level() {
    for level in [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable] {
        let bank = Bank::open(Some(level)).await;
        let router = routes(&App::default(), bank.instance(&bank.url));
        let mut payments = 0;
        let points = crash_at_each_point(async |crash| {
            payments += 1;
            let request = Request::post("/pay").header("x-user", "ada");
            let request = request.header("idempotency-key", payments).body(()).unwrap();
            assert_eq!(crash.send(&router, request).await.status(), 200, "{crash}");
            assert_eq!(bank.entries().await, 2 * payments, "{crash}");
        });
        assert_eq!(points.await, 6);
    }
}

#[tokio::test]
async fn an_error_undoes_its_own_step_and_no_other() {
    let (bank, app) = (Bank::open(None).await, App::default());
    let server = Server::start(routes(&app, bank.instance(&bank.url))).await;
    server.post("/pay").with("x-fail", "paid").await.ran(502);
    assert_eq!(bank.entries().await, 1);
    server.post("/pay").await.ran(200);
    assert_eq!((bank.entries().await, &*app.ran()), (2, "order charge paid paid"));
}

#[tokio::test]
async fn no_connection_is_held_between_steps() {
    let (bank, app) = (Bank::open(None).await, App::default());
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy(&bank.url).unwrap();
    let server = Server::start(routes(&app, Idempotency::new(PostgresStore::new(pool)))).await;
    let waiting = server.post("/pay").with("x-hold", "charge").spawn();
    app.has_run("order charge").await;
    server.post("/pay").key("other").await.ran(200);
    app.open_gate();
    waiting.await.unwrap().ran(200);
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_is_not_repeated() {
    let (bank, app) = (Bank::open(None).await, App::default());
    let link = Proxy::to(reqwest::Url::parse(&bank.url).unwrap().port().unwrap()).await;
    let server = Server::start(routes(&app, bank.instance(&link.reroute(&bank.url)))).await;
    link.lose_reply_to(b"COMMIT AND CHAIN");
    server.post("/pay").await.refused(503, "store_unavailable");
    link.set(Link::Open);
    server.post("/pay").await.ran(200);
    assert_eq!((bank.entries().await, &*app.ran()), (2, "order charge paid"));
}

#[tokio::test]
async fn an_open_transaction_of_a_late_owner_commits_nothing() {
    let (bank, app) = (Bank::open(None).await, App::default());
    let late = Server::start(routes(&app, bank.instance(&bank.url))).await;
    let other = Server::start(routes(&app, bank.instance(&bank.url))).await;
    let overtaken = late.post("/pay").with("x-hold", "paid").spawn();
    app.has_run("order charge paid").await;
    // The lease is made to end by the store's clock, as if its renewals had been lost.
    let lapse = "UPDATE idempotency_operations SET due_at = due_at - interval '1 minute'";
    let take_over = async || {
        sqlx::query(lapse).execute(&bank.pool).await.unwrap();
        Some(other.post("/pay").await).filter(|reply| reply.status != 409)
    };
    eventually("the key is taken over", take_over).await.ran(200);
    app.open_gate();
    overtaken.await.unwrap().refused(503, "store_unavailable");
    assert_eq!(bank.entries().await, 2);
}

#[tokio::test]
async fn an_operation_that_committed_nothing_is_left_for_its_client() {
    let (bank, app) = (Bank::open(None).await, App::default());
    let idempotency = bank.instance(&bank.url);
    let router = routes(&app, idempotency.clone());
    let server = Server::start(router).await;
    let failing = server.post("/pay").with("x-hold", "order").with("x-fail", "order").spawn();
    app.has_run("order").await;
    assert_eq!(idempotency.unfinished().await.unwrap().len(), 1);
    app.open_gate();
    failing.await.unwrap().ran(502);
    let is_done = async || idempotency.unfinished().await.ok().filter(Vec::is_empty);
    eventually("nothing is unfinished", is_done).await;
    server.post("/pay").until_answered().await.ran(200);
    assert_eq!(app.ran(), "order order charge paid");
}
