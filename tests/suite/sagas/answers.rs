//! What a client is told, and that no status steers a saga.

use axum::http::StatusCode;
use idem_runtime::{
    Idempotency, Tx, mysql,
    operations::{Cause, Ending, Stage},
    sqlite,
    testing::{fail_each_step, pass_deadline},
};
use tokio::time::sleep;

use super::{
    HOUR, MINUTE, SECOND,
    bank::{Act, Bank},
    shop::*,
};
use crate::harness::{Backend, Kind, Logs};

on_every_store!(
    the_receipt_follows_only_a_success,
    a_refusal_is_replayed_while_its_undo_runs_and_after,
    an_undo_at_the_deadline_never_looks_like_a_success,
    each_method_has_step_names_of_its_own,
    a_failure_of_any_step_leaves_the_books_balanced,
);

async fn the_receipt_follows_only_a_success(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, CAREFUL);
    bank.set("charge", Act::Gives(503));
    bank.set("receipt", Act::Gives(500));
    shop.pay().await.refused(503, "try_again");
    bank.called("charge", 2).await;
    assert_eq!(bank.calls("receipt"), []);

    // Recovery finishes `run`, so no handler has made a response yet.
    bank.set("charge", Act::Works);
    bank.called("receipt", 1).await;
    let during = shop.pay().await;
    assert_eq!((during.status, &during.body[..], during.is_replay()), (201, &b"paid"[..], true));
    bank.set("receipt", Act::Works);
    assert_eq!(shop.ending().await, (Ending::Finished, None));
    shop.pay().await.replays(&during);
    assert_eq!(bank.effects(), "charge ship receipt");
}

async fn a_refusal_is_replayed_while_its_undo_runs_and_after(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, SELLS_OUT);
    bank.set("refund", Act::Gives(429));
    let first = shop.pay().await.ran(409);
    bank.called("refund", 2).await;
    shop.pay().await.replays(&first);
    bank.set("refund", Act::Works);
    assert_eq!(shop.ending().await, (Ending::Undone, Some(Cause::Refused)));
    shop.pay().await.replays(&first);
    assert_eq!(bank.effects(), "charge refund");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_without_a_client_is_not_logged_as_a_success() {
    let (logs, bank) = (Logs::capture(), Bank::default());
    let shop = Shop::open(Idempotency::default(), &bank, SELLS_OUT);
    bank.set("charge", Act::Gives(500));
    bank.set("refund", Act::Gives(500));
    shop.pay().await.refused(503, "try_again");
    bank.set("charge", Act::Works);
    bank.called("refund", 1).await;
    logs.have(&["a saga's try without a client has ended in a refusal"]);
    assert!(!logs.text().contains("has succeeded"), "{}", logs.text());
}

async fn an_undo_at_the_deadline_never_looks_like_a_success(backend: Backend) {
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, CAREFUL);
    bank.set("ship", Act::Gives(500));
    shop.pay().await.refused(503, "try_again");
    pass_deadline(&shop.idempotency, &payment()).await;
    assert_eq!(shop.ending().await, (Ending::Undone, Some(Cause::Deadline)));
    bank.set("ship", Act::Works);
    shop.pay().await.refused(410, "undone");
    assert_eq!(bank.effects(), "charge refund");
}

async fn each_method_has_step_names_of_its_own(backend: Backend) {
    let code = Code {
        run: method!(|bank, steps| {
            steps.run("seat", async move |key| bank.call("hold", key).await).await?;
            Ok(PAID)
        }),
        then: method!(|bank, steps| {
            steps.run("seat", async move |key| bank.call("mail", key).await).await?;
            Err("The printer is down.".into())
        }),
        undo: method!(|bank, steps| {
            steps.run("seat", async move |key| bank.call("free", key).await).await?;
            assert_eq!(steps.recorded::<String>("seat").await.unwrap(), "hold");
            Ok(())
        }),
        ..CAREFUL
    };
    let bank = Bank::default();
    let shop = Shop::open(backend.idempotency().await, &bank, code);
    shop.pay().await.ran(201);
    shop.failure("printer").await;
    shop.mend(async |operator, seen| operator.undo(seen).await).await;
    assert_eq!(shop.ending().await, (Ending::Undone, Some(Cause::Operator)));
    assert_eq!(bank.effects(), "hold mail free");
    assert_eq!(shop.inspect().await.steps, ["seat", "then/seat", "undo/seat"]);
    shop.pay().await.refused(410, "undone");
}

async fn a_failure_of_any_step_leaves_the_books_balanced(backend: Backend) {
    let mut books = Vec::new();
    let failures = fail_each_step(async |failing| {
        let (bank, namespace) = (Bank::default(), books.len().to_string());
        let shop = Shop::open(backend.idempotency().await.namespace(namespace), &bank, CAREFUL);
        let status = failing.send(&shop.router, request("/pay")).await.status().as_u16();
        books.push(format!("{failing}: {status} {}", bank.effects()));
    });
    assert_eq!(failures.await, 6);
    let expected = [
        r#""charge" fails before it starts: 410 "#,
        r#""charge" fails after its closure has returned: 410 charge refund"#,
        r#""ship" fails before it starts: 410 charge refund"#,
        r#""ship" fails after its closure has returned: 410 charge ship refund"#,
        r#""then/receipt" fails before it starts: 201 charge ship receipt"#,
        r#""then/receipt" fails after its closure has returned: 201 charge ship receipt"#,
        "no failure: 201 charge ship receipt",
    ];
    assert_eq!(books, expected);
}

macro_rules! a_first_refused_transaction_undoes_nothing {
    ($($store:ident: $kind:ident, $tx:ty;)+) => {
        mod a_first_refused_transaction_undoes_nothing {
            use super::*;
            $(
                #[tokio::test]
                async fn $store() {
                    let code = Code {
                        run: method!(|_, steps| {
                            let hold = async |_: &mut $tx| Ok::<_, StatusCode>(Err::<(), _>("taken".to_owned()));
                            Ok(if steps.try_commit("hold", hold).await?.is_ok() { PAID } else { SOLD_OUT })
                        }),
                        undo: method!(|bank, steps| Ok(step(bank, steps, "free").await.map(drop)?)),
                        ..CAREFUL
                    };
                    let (backend, bank) = (Backend::start(Kind::$kind).await, Bank::default());
                    let shop = Shop::open(backend.idempotency().await, &bank, code);
                    let first = shop.pay().await.ran(409);
                    assert_eq!(shop.ending().await, (Ending::Undone, Some(Cause::Refused)));
                    shop.pay().await.replays(&first);
                    assert_eq!(bank.effects(), "");
                }
            )+
        }
    };
}

a_first_refused_transaction_undoes_nothing! {
    postgres: Postgres, Tx;
    mysql: MySql, mysql::Tx;
    sqlite: Sqlite, sqlite::Tx;
}

#[tokio::test(start_paused = true)]
async fn a_handler_cannot_make_a_failure_look_final() {
    let handlers: [Handler; 3] = [
        handler!(|_, steps| -> Result<Checkout, StatusCode> {
            steps.start(Sale::default()).await.or(Err(StatusCode::BAD_REQUEST))
        }),
        handler!(|_, steps| -> Result<Checkout, String> {
            steps.start(Sale::default()).await.map_err(|error| error.to_string())
        }),
        handler!(|_, steps| -> Checkout {
            steps.start(Sale::default()).await.unwrap_or(Checkout::SoldOut)
        }),
    ];
    for handler in handlers {
        let bank = Bank::default();
        let shop = Shop::open(Idempotency::default(), &bank, Code { handler, ..CAREFUL });
        bank.set("ship", Act::Gives(409));
        shop.pay().await.refused(503, "try_again");
        bank.set("ship", Act::Works);
        shop.pay().await.ran(201);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_gets_the_answer_whatever_status_the_handler_gave_it() {
    // The bank's last call stands for a query that the handler makes after its saga.
    let handler: Handler = handler!(|bank, steps| -> Result<Checkout, StatusCode> {
        let answer = steps.start(Sale::default()).await.unwrap();
        bank.call("query", uuid::Uuid::nil()).await.map(|_| answer)
    });
    for status in [500, 429, 400, 401, 404] {
        let bank = Bank::default();
        let shop = Shop::open(Idempotency::default(), &bank, Code { handler, ..CAREFUL });
        bank.set("query", Act::Gives(status));
        shop.pay().await.ran(status);
        sleep(MINUTE).await;
        assert_eq!(shop.ending().await.0, Ending::Finished);
        // A client would not retry a 5xx that is marked as a replay.
        let failed = shop.pay().await;
        assert_eq!((failed.status, failed.is_replay()), (status, status < 500));
        bank.set("query", Act::Works);
        let rendered = shop.pay().await;
        assert_eq!((rendered.status, rendered.is_replay()), (201, true));
        shop.pay().await.replays(&rendered);
        assert_eq!((bank.calls("charge").len(), bank.calls("query").len()), (1, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_check_before_the_start_cannot_turn_a_retry_away_from_its_saga() {
    let handler: Handler = handler!(|bank, steps| -> Result<Checkout, StatusCode> {
        if bank.effects().contains("charge") {
            return Err(StatusCode::NOT_FOUND);
        }
        Ok(steps.start(Sale::default()).await.unwrap_or(Checkout::SoldOut))
    });
    let (bank, logs) = (Bank::default(), Logs::capture());
    let shop = Shop::open(Idempotency::default(), &bank, Code { handler, ..CAREFUL });
    bank.set("ship", Act::Gives(500));
    shop.pay().await.refused(503, "try_again");
    shop.pay().await.refused(503, "try_again");
    bank.set("ship", Act::Works);
    sleep(MINUTE).await;
    assert_eq!(shop.pay().await.refused(410, "response_not_stored").json()["original_status"], 200);
    logs.have(&["ERROR", "let the handler reach `Steps::start`"]);
    assert_eq!(bank.effects(), "charge ship receipt");
}

#[tokio::test(start_paused = true)]
async fn each_method_has_the_whole_deadline_from_its_own_start() {
    for (code, failing, stage) in
        [(CAREFUL, "receipt", Stage::Continuing), (SELLS_OUT, "refund", Stage::Undoing)]
    {
        let bank = Bank::default();
        let shop = Shop::open(Idempotency::default(), &bank, code);
        bank.set("charge", Act::Gives(500));
        bank.set(failing, Act::Gives(500));
        shop.pay().await.refused(503, "try_again");
        sleep(3 * HOUR - MINUTE).await;
        bank.set("charge", Act::Works);
        shop.retry().await;
        sleep(3 * HOUR - MINUTE).await;
        assert_eq!(shop.unfinished().await.unwrap().summary.stage, stage);
        sleep(2 * MINUTE).await;
        assert_eq!(shop.parked().await.summary.resumes_as, stage);
    }
}

#[tokio::test(start_paused = true)]
async fn work_after_the_answer_does_not_wait_for_recoverys_turns() {
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, CAREFUL);
    bank.set("receipt", Act::Hangs);
    for order in 0..100 {
        let once = shop.idempotency.once("sale", order);
        assert_eq!(
            once.run_with_steps(|steps| steps.start(Sale::default())).await,
            Ok(Checkout::Paid)
        );
    }
    sleep(std::time::Duration::from_millis(1)).await;
    assert_eq!(bank.calls("receipt").len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_fault_before_the_start_is_no_lasting_answer_to_a_saga_that_has_ended() {
    let handler: Handler = handler!(|bank, steps| -> Result<Checkout, StatusCode> {
        bank.call("query", uuid::Uuid::nil()).await?;
        Ok(steps.start(Sale::default()).await.unwrap_or(Checkout::SoldOut))
    });
    let bank = Bank::default();
    let shop = Shop::open(Idempotency::default(), &bank, Code { handler, ..CAREFUL });
    bank.set("ship", Act::Gives(500));
    shop.pay().await.refused(503, "try_again");
    bank.set("ship", Act::Works);
    shop.ending().await;
    bank.set("query", Act::Gives(502));
    shop.pay().await.ran(502);
    bank.set("query", Act::Works);
    assert_eq!(shop.pay().await.status, 201);
}

/// SQLite has one writer, so there the undo would wait for the transaction.
#[tokio::test]
async fn a_transaction_that_an_undo_has_stopped_is_no_fault_of_the_store() {
    let run: Work<_> = method!(|bank, steps| {
        step(bank, steps, "charge").await?;
        let book = async move |_: &mut Tx| {
            bank.call("book", uuid::Uuid::nil()).await?;
            while bank.calls("go on").is_empty() {
                sleep(SECOND / 100).await;
            }
            Ok::<_, StatusCode>(())
        };
        steps.commit("ledger", book).await?;
        Ok(PAID)
    });
    let (backend, bank) = (Backend::start(Kind::Postgres).await, Bank::default());
    let shop = Shop::open(backend.idempotency().await, &bank, Code { run, ..CAREFUL });
    let undo = async {
        bank.called("book", 1).await;
        shop.mend(async |operator, seen| operator.undo(seen).await).await;
        bank.call("go on", uuid::Uuid::max()).await.unwrap();
    };
    tokio::join!(shop.pay(), undo).0.refused(409, "in_progress");
    assert_eq!(shop.ending().await, (Ending::Undone, Some(Cause::Operator)));
}
