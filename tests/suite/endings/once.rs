//! `once`, with and without steps.

use std::{future::ready, time::Duration};

use idem_runtime::{Idempotency, OnceError, Refusal, Steps, Tx, sqlite};
use idem_tests::{AllUnfinished, eventually};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{
    DAY, HOUR, MINUTE, SECOND,
    app::{Act, App},
    sagas,
};
use crate::harness::{Backend, Logs};

on_every_store! {
    numbers_come_back_the_same_under_a_long_key,
    finished_work_whose_value_is_lost_says_that_it_is_done,
    work_with_steps_is_finished_undone_or_parked,
}

on_stores!([postgres: Postgres, sqlite: Sqlite] a_deferred_constraint_is_a_lasting_error);

type Outcome = Result<Value, OnceError<String>>;

async fn run(idempotency: &Idempotency, key: &str, value: Value) -> Outcome {
    idempotency.once("job", key).run(ready(Ok(value))).await
}

/// Follows `plan` in a saga, unless the job is `retried`, `stuck` or `slow`.
async fn deliver(
    (app, idempotency): (&App, &Idempotency),
    (name, deadline): (&'static str, Duration),
    plan: &'static str,
) -> Result<u16, OnceError<String>> {
    let (app, once) = (app.clone(), idempotency.once(name, "message").deadline(deadline));
    once.run_with_steps(move |steps| async move {
        if !["retried", "stuck", "slow"].contains(&name) {
            return Ok(sagas::start(steps, plan).await.map_err(|it| it.to_string())?.status);
        }
        let status = app.follow(steps, plan).await.status();
        if status.is_success() { Ok(status.as_u16()) } else { Err(status.to_string()) }
    })
    .await
}

async fn numbers_come_back_the_same_under_a_long_key(backend: Backend) {
    let (idempotency, key) = (backend.idempotency().await, "/a/long/path".repeat(25));
    let prices = json!((1..=1000).map(|cents| f64::from(cents) / 10.0 * 1.19).collect::<Vec<_>>());
    for value in [prices.clone(), json!("another run")] {
        assert_eq!(run(&idempotency, &key, value).await.as_ref(), Ok(&prices));
    }
    let value = prices.clone();
    let step = async |mut steps: Steps| steps.run("a", async |_| Ok::<_, String>(value)).await;
    assert_eq!(idempotency.once("steps", key).run_with_steps(step).await, Ok(prices));
}

async fn finished_work_whose_value_is_lost_says_that_it_is_done(backend: Backend) {
    let idempotency = backend.idempotency().await;
    for (key, value) in [("large", json!("x".repeat(1_200_000))), ("retyped", json!("text"))] {
        run(&idempotency, key, value).await.unwrap();
        let again = idempotency.once("job", key).run(ready(Ok::<u8, String>(1))).await;
        assert!(matches!(again, Err(OnceError::Refused(Refusal::ResponseNotStored { .. }))));
    }
}

async fn work_with_steps_is_finished_undone_or_parked(backend: Backend) {
    let app = App::on(&backend).await;
    let idempotency =
        app.instance(backend.idempotency().await).undo("charge?refund").start().idempotency;
    let refused = |refusal| Err(OnceError::Refused(refusal));
    let cases = [
        (("retried", DAY), "charge 502", Ok(200), "charge ship"),
        (("recovered", DAY), "charge stumble +paid 201", Ok(201), "charge"),
        (("refused", DAY), "charge 409", Ok(409), "charge refund"),
        (("late", 5 * SECOND), "charge 502", refused(Refusal::Undone), "charge refund"),
        (("stuck", SECOND), "charge 502", refused(Refusal::Parked), "charge"),
    ];
    for (job, plan, outcome, effects) in cases {
        let first = deliver((&app, &idempotency), job, plan).await;
        assert_eq!(first.is_ok(), job.0 == "refused", "{job:?}: {first:?}");
        let has_ended = async || {
            let unfinished = idempotency.unfinished().await.unwrap();
            let is_parked = |it: &idem_runtime::Unfinished| it.summary.stage.as_str() == "parked";
            (job.0 == "retried" || unfinished.iter().all(is_parked)).then_some(())
        };
        eventually(job.0, has_ended).await;
        assert_eq!(deliver((&app, &idempotency), job, "charge ship").await, outcome, "{job:?}");
        assert_eq!(app.take_effects(), effects, "{job:?}");
    }
    app.has_rows(1).await;
}

async fn a_deferred_constraint_is_a_lasting_error(backend: Backend) {
    const ORPHAN: &str = "INSERT INTO parts VALUES (7)";
    let (app, idempotency) = (App::on(&backend).await, backend.idempotency().await);
    app.sql("CREATE TABLE parts (item INT REFERENCES taken DEFERRABLE INITIALLY DEFERRED)").await;
    let logs = Logs::capture();
    for _ in 0..2 {
        let once = idempotency.once("job", "K");
        let outcome = if backend.url.starts_with("sqlite") {
            once.run_with_tx(async |mut tx: sqlite::Tx| {
                sqlx::query(ORPHAN).execute(&mut *tx).await.map(drop)
            })
            .await
        } else {
            once.run_with_tx(async |mut tx: Tx| {
                sqlx::query(ORPHAN).execute(&mut *tx).await.map(drop)
            })
            .await
        };
        let Err(OnceError::Refused(refusal)) = outcome else { panic!("{outcome:?}") };
        assert_eq!((&refusal, refusal.is_temporary()), (&Refusal::WritesRejected, false));
    }
    assert!(logs.text().to_lowercase().contains("foreign key"), "{}", logs.text());
    assert_eq!(app.sql("SELECT item FROM parts").await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn work_outlasts_detached_timeout_after_its_caller_has_left() {
    let (app, idempotency) = (App::default(), Idempotency::default().detached_timeout(MINUTE));
    let slow = idempotency.once("job", "K").run(async {
        sleep(HOUR).await;
        Ok::<_, String>(json!("first"))
    });
    timeout(SECOND, slow).await.unwrap_err();
    app.set("charge", Act::Hangs);
    timeout(SECOND, deliver((&app, &idempotency), ("slow", DAY), "charge ship")).await.unwrap_err();
    sleep(HOUR).await;
    app.set("charge", Act::Works);
    app.called("ship", 1).await;
    assert_eq!(run(&idempotency, "K", json!("second")).await, Ok(json!("first")));
}
