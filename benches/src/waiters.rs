//! What duplicates cost Redis while they wait for one slow handler.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use axum::{Router, body::Body, http::Request, routing::post};
use futures_util::future::join_all;
use idem_runtime::{Idempotency, idempotent};
use idem_tests::Redis;
use tokio::time::sleep;
use tower::ServiceExt;

use crate::{sample::heading, server::field};

const WORK: Duration = Duration::from_secs(3);

static RUNS: AtomicU32 = AtomicU32::new(0);

#[idempotent(scope = "global", wait = "10s")]
async fn slow() {
    RUNS.fetch_add(1, Relaxed);
    sleep(WORK).await;
}

pub async fn run() {
    let redis = Redis::start().await;
    let idempotency = Idempotency::connect(&redis.url()).await.unwrap();
    let router = Router::new().route("/", post(slow)).layer(idempotency);
    let commands = async || {
        field(&redis.run::<String>("INFO stats").await.unwrap(), "total_commands_processed:")
    };
    heading(&["Waiters", "Commands on arrival", "In a second of waiting", "Last answer, ms late"]);
    for waiters in [1, 100, 1000, 10_000] {
        let (before, started) = (commands().await, Instant::now());
        let copy = |_| {
            let request = Request::post("/").header("idempotency-key", waiters);
            tokio::spawn(router.clone().oneshot(request.body(Body::empty()).unwrap()))
        };
        let copies: Vec<_> = (0..=waiters).map(copy).collect();
        sleep(Duration::from_secs(1)).await;
        let arrived = commands().await;
        sleep(Duration::from_secs(1)).await;
        let waiting = commands().await - arrived;
        for response in join_all(copies).await {
            assert_eq!(response.unwrap().unwrap().status(), 200);
        }
        let late = (started.elapsed() - WORK).as_millis();
        assert_eq!(RUNS.swap(0, Relaxed), 1);
        println!("| {waiters} | {} | {waiting} | {late} |", arrived - before);
    }
}
