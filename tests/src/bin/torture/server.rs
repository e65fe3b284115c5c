//! One server. Every handler that starts appends a line to the ledger.

use std::{fs::File, io::Write, path::Path, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use idem_runtime::{Attempt, Idempotency, Tx, idempotent};
use serde::{Deserialize, Serialize};
use tokio::{net::TcpListener, time::sleep};

/// One start of a handler: its line in the ledger, and its response.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: i64,
    pub operation: u32,
    pub server: u16,
    pub started: Duration,
    pub is_retry: bool,
}

#[derive(Clone)]
struct App {
    port: u16,
    ledger: Arc<File>,
}

type Created = (StatusCode, Json<Run>);

pub async fn serve(port: u16, store: &str, ledger: &Path) -> ! {
    if std::env::var_os("RUST_LOG").is_some() {
        // This reads the variable.
        tracing_subscriber::fmt::init();
    }
    // A fault may hit the link while this server starts.
    let connect = async || Idempotency::connect(store).await.ok();
    let idempotency = idem_tests::eventually("the store opens", connect).await;
    let ledger = Arc::new(File::options().append(true).open(ledger).unwrap());
    let routes = Router::new()
        .route("/retry", post(retry))
        .route("/refuse", post(refuse))
        .route("/tx", post(transact))
        .layer(idempotency.store_timeout(Duration::from_millis(500)))
        .with_state(App { port, ledger });
    axum::serve(TcpListener::bind(("127.0.0.1", port)).await.unwrap(), routes).await.unwrap();
    unreachable!("axum serves for ever")
}

async fn work(app: &App, attempt: &Attempt, headers: &HeaderMap) -> Created {
    let number = |name| headers.get(name).map_or(0, |n| n.to_str().unwrap().parse().unwrap());
    let run = Run {
        id: rand::random(),
        operation: number("x-operation"),
        server: app.port,
        started: crate::now(),
        is_retry: attempt.is_retry(),
    };
    // One write, so that lines from several processes stay whole.
    (&*app.ledger).write_all((serde_json::to_string(&run).unwrap() + "\n").as_bytes()).unwrap();
    sleep(Duration::from_millis(number("x-work-ms").into())).await;
    (StatusCode::CREATED, Json(run))
}

#[idempotent(scope = headers["x-user"].as_bytes(), lease = "1s")]
async fn retry(app: State<App>, attempt: Attempt, headers: HeaderMap) -> Created {
    work(&app, &attempt, &headers).await
}

#[idempotent(scope = headers["x-user"].as_bytes(), lease = "1s", on_crash = "refuse")]
async fn refuse(app: State<App>, attempt: Attempt, headers: HeaderMap) -> Created {
    work(&app, &attempt, &headers).await
}

#[idempotent(scope = headers["x-user"].as_bytes(), lease = "1s")]
async fn transact(
    app: State<App>,
    attempt: Attempt,
    headers: HeaderMap,
    mut tx: Tx,
) -> Result<Created, StatusCode> {
    let (status, run) = work(&app, &attempt, &headers).await;
    let insert = sqlx::query("INSERT INTO ledger VALUES ($1)").bind(run.id);
    insert.execute(&mut *tx).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok((status, run))
}
