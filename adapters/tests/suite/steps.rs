//! `Steps::commit` with each driver's `Tx`.

use axum::{Extension, Router, http::Request, routing::post};
use idem_runtime::{Steps, idempotent, testing::crash_at_each_point};

use crate::{
    bank::{Bank, INSERT},
    drivers::{Pool, Step},
};

/// Two steps commit a row each. The one between them writes a row too, and records a failure.
#[idempotent(scope = "global")]
async fn transfer<P: Pool>(Extension(insert): Extension<Step>, mut steps: Steps) {
    for (name, result) in [("debit", Ok(())), ("bonus", Err(())), ("credit", Ok(()))] {
        let insert = insert.clone();
        let step = async move |tx: &mut P::Tx| {
            assert!(P::perform(tx, &insert).await);
            Ok::<Result<(), ()>, ()>(result)
        };
        assert_eq!(steps.try_commit(name, step).await, Ok(result));
    }
}

pub async fn a_step_commits_once_wherever_its_handler_crashes<P: Pool>(bank: Bank) {
    let app = bank.app::<P>();
    let routes = Router::new().route("/", post(transfer::<P>)).layer(app.idempotency);
    let points = crash_at_each_point(async |crash| {
        let before = bank.entries().await;
        let request = Request::post("/").header("idempotency-key", before);
        let request = request.extension(Step::Sql(INSERT)).body(()).unwrap();
        assert_eq!(crash.send(&routes, request).await.status(), 200, "{crash}");
        assert_eq!(bank.entries().await, before + 2, "{crash}");
    });
    assert_eq!(points.await, 6);
}
