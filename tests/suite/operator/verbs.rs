//! Resume, undo, resolve and close.

use std::time::Duration;

use axum::http::Response;
use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, KeyState,
    operations::{Filter, MendError, Operator, Seen, Stage},
};
use serde_json::json;

use super::app::{App, Mood, PAY, RENT, operation};
use crate::harness::{Backend, Kind, Logs};

on_every_store!(
    resume_gives_a_parked_operation_a_new_deadline_and_goes_on_record,
    undo_runs_the_sagas_undo_and_nothing_goes_forward,
    a_resolved_value_can_be_given_again_until_it_is_used,
    close_gives_a_late_retry_its_response,
    a_verb_acts_only_on_the_state_that_was_seen,
    of_many_operators_and_a_retry_only_one_decides,
);

const VERBS: [&str; 4] = ["resume", "undo", "resolve", "close"];

async fn act(operator: &Operator, verb: &str, seen: Seen) -> Result<(), MendError> {
    match verb {
        "resume" => operator.resume(seen).await,
        "undo" => operator.undo(seen).await,
        "resolve" => operator.resolve(seen, "charge", "by-hand").await,
        _ => operator.close(seen, Response::new("closed")).await,
    }
}

async fn resume_gives_a_parked_operation_a_new_deadline_and_goes_on_record(backend: Backend) {
    let (logs, app) = (Logs::capture(), App::on(&backend).await);
    let parked = app.parked("1042").await;
    app.order(RENT, "1042").await.refused(424, "parked");
    let app = app.with_rent_as_saga(&backend).await;
    let seen = app.examine(RENT, "1042").await.unwrap().summary.seen;
    app.operator().resume(seen.to_string().parse().unwrap()).await.unwrap();
    let tried = |it: &idem_runtime::Unfinished| {
        it.summary.recoveries == 1 && it.summary.state != KeyState::Running
    };
    let resumed = app.until(RENT, "1042", tried).await;
    assert_eq!(resumed.summary.stage, Stage::Forward);
    assert!(resumed.summary.deadline >= parked.summary.deadline + Duration::from_hours(3));
    let note = resumed.interventions.last().unwrap();
    assert_eq!((&*note.operator, &*note.verb, &*note.reason), ("grace", "resume", "Ticket 7"));
    assert!(note.at >= resumed.summary.began_at && note.at.elapsed().is_ok());
    logs.have(&[&resumed.summary.id.to_string(), "grace", "resume", "Ticket 7"]);

    app.operator().resume(resumed.summary.seen).await.unwrap();
    let failed_again = |it: &idem_runtime::Unfinished| {
        it.summary.last_failure != resumed.summary.last_failure
            && it.summary.state != KeyState::Running
    };
    let resumed = app.until(RENT, "1042", failed_again).await;
    assert_eq!(resumed.summary.recoveries, 1, "the back-off starts again");

    app.provider.set(Mood::Up);
    app.operator().resume(resumed.summary.seen).await.unwrap();
    assert_eq!(app.outcome(RENT, "1042").await.body, "charge-1 for response-of-ada");
    assert_eq!(app.provider.done(), "charge receipt");
    let ended = app.idempotency.inspect(&operation(RENT, "1042")).await.unwrap().unwrap();
    assert_eq!(ended.interventions.iter().filter(|it| it.verb == "resume").count(), 3);
}

async fn undo_runs_the_sagas_undo_and_nothing_goes_forward(backend: Backend) {
    let app = App::on(&backend).await;
    let (stuck, without_undo) = (app.stuck(PAY, "1042").await, app.stuck(RENT, "1043").await);
    app.provider.set(Mood::Up);
    app.operator().undo(stuck.summary.seen).await.unwrap();
    app.order(PAY, "1042").await.refused(409, "in_progress");
    let _worker = app.worker(&backend).await;
    app.order(PAY, "1042").until_answered().await.refused(410, "undone");
    assert_eq!(app.provider.done(), "refund");

    let refused = app.operator().undo(without_undo.summary.seen).await.unwrap_err();
    assert!(refused.to_string().contains("no undo"), "{refused}");
}

async fn a_resolved_value_can_be_given_again_until_it_is_used(backend: Backend) {
    let app = App::on(&backend).await;
    let seen = async || app.examine(PAY, "1042").await.unwrap().summary.seen;
    let is_fixed = |result| matches!(result, Err(MendError::Invalid(why)) if why.contains("cannot be changed"));
    app.stuck(PAY, "1042").await;
    assert!(is_fixed(app.operator().resolve(seen().await, "order", "another").await));

    let unfit = app.operator().resolve(seen().await, "charge", &7).await;
    assert!(matches!(unfit, Err(MendError::DoesNotFit(_))), "{unfit:?}");
    let without_saga = backend.idempotency().await.operator("grace", "Ticket 7");
    without_saga.resolve(seen().await, "charge", &7).await.unwrap();
    app.order(PAY, "1042").await.refused(500, "misconfigured");
    let unread = app.examine(PAY, "1042").await.unwrap();
    assert!(unread.steps[1].is_resolved);
    assert!(unread.summary.last_failure.clone().unwrap().message.unwrap().contains("\"charge\""));

    app.operator().resolve(seen().await, "charge", "by-hand").await.unwrap();
    let used = app.stuck(PAY, "1042").await;
    assert_eq!((used.steps.len(), used.steps[1].is_resolved), (2, false));
    assert!(is_fixed(app.operator().resolve(seen().await, "charge", "another").await));

    app.provider.set(Mood::Up);
    assert_eq!(app.order(PAY, "1042").await.ran(200).body, "by-hand for response-of-ada");
    assert_eq!(app.provider.done(), "receipt");
}

async fn close_gives_a_late_retry_its_response(backend: Backend) {
    let app = App::on(&backend).await;
    let parked = app.parked("1042").await;
    app.provider.set(Mood::Up);
    let response = Response::builder().status(201).header("location", "/orders/1042");
    let response = response.header("set-cookie", "session=staff").body("by hand").unwrap();
    // An operator's tool has none of the app's sagas.
    let tool = backend.idempotency().await;
    tool.operator("grace", "Ticket 7").close(parked.summary.seen, response).await.unwrap();

    let retry = app.outcome(RENT, "1042").await;
    assert_eq!((retry.status, &*retry.body), (201, &b"by hand"[..]));
    assert_eq!(retry.headers["location"], "/orders/1042");
    assert!(!retry.headers.contains_key("set-cookie"));
    app.order(RENT, "1042").body("another order").await.refused(422, "key_reused");
    assert_eq!(app.provider.done(), "");
    let ended = tool.inspect(&operation(RENT, "1042")).await.unwrap().unwrap();
    assert_eq!(ended.interventions.last().unwrap().verb, "close");
}

async fn a_verb_acts_only_on_the_state_that_was_seen(backend: Backend) {
    let app = App::on(&backend).await;
    let all_give = async |seen, error: MendError| {
        for verb in VERBS {
            assert_eq!(act(&app.operator(), verb, seen).await, Err(error.clone()), "{verb}");
        }
    };
    // Neither a retry nor a try that is running keeps an undo off.
    let all_but_undo_give = async |seen, error: MendError| {
        for verb in VERBS.into_iter().filter(|verb| *verb != "undo") {
            assert_eq!(act(&app.operator(), verb, seen).await, Err(error.clone()), "{verb}");
        }
    };
    let before_a_retry = app.stuck(PAY, "1042").await.summary.seen;
    let before_a_verb = app.stuck(PAY, "1042").await.summary.seen;
    all_but_undo_give(before_a_retry, MendError::Changed).await;
    app.operator().resolve(before_a_verb, "charge", "by-hand").await.unwrap();
    all_give(before_a_verb, MendError::Changed).await;

    app.provider.set(Mood::Hangs);
    app.operator().resume(app.examine(PAY, "1042").await.unwrap().summary.seen).await.unwrap();
    let _worker = app.worker(&backend).await;
    let recovering =
        app.until(PAY, "1042", |it| it.summary.state == KeyState::Running).await.summary.seen;
    all_but_undo_give(recovering, MendError::Running).await;

    app.provider.set(Mood::Up);
    assert_eq!(app.outcome(PAY, "1042").await.status, 200);
    all_give(recovering, MendError::Changed).await;
    let ended = app.idempotency.inspect(&operation(PAY, "1042")).await.unwrap().unwrap();
    let verbs: Vec<_> = ended.interventions.iter().map(|it| &*it.verb).collect();
    assert_eq!((verbs, &*app.provider.done()), (vec!["resolve charge", "resume"], "receipt"));
}

async fn of_many_operators_and_a_retry_only_one_decides(backend: Backend) {
    let (app, tool) = (App::on(&backend).await, backend.idempotency().await);
    let operators = [app.operator(), tool.operator("alan", "Ticket 8")];
    for (order, has_retry) in [("1", false), ("2", true), ("3", true)] {
        app.provider.set(Mood::Down);
        let (seen, before) = (app.stuck(PAY, order).await.summary.seen, app.provider.done());
        app.provider.set(Mood::Up);
        let retry = has_retry.then(|| app.order(PAY, order).spawn());
        let clicks = ["undo", "close", "undo", "close"].into_iter().flat_map(|verb| {
            operators.iter().map(move |it| async move { act(it, verb, seen).await.map(|()| verb) })
        });
        let (won, lost): (Vec<_>, Vec<_>) =
            join_all(clicks).await.into_iter().partition(Result::is_ok);
        assert!(
            lost.iter().all(|it| matches!(it, Err(MendError::Changed | MendError::Running))),
            "{lost:?}"
        );
        join_all(retry).await;

        let expected = match won[..] {
            [] if has_retry => ("charge-1 for response-of-ada", "charge receipt"),
            [Ok("undo")] => ("idempotency_undone", "refund"),
            [Ok("close")] => ("closed", ""),
            _ => panic!("{won:?}"),
        };
        let worker = app.worker(&backend).await;
        let outcome = app.outcome(PAY, order).await;
        worker.drain().await;
        match outcome.status {
            410 => assert_eq!(outcome.json()["error"], expected.0),
            _ => assert_eq!(outcome.body, expected.0),
        }
        assert_eq!(app.provider.done()[before.len()..].trim(), expected.1);
    }
}

#[tokio::test]
async fn a_verb_needs_a_name_and_a_reason() {
    let app = App::on(&Backend::start(Kind::Memory).await).await;
    let (seen, long) = (app.stuck(PAY, "1042").await.summary.seen, "x".repeat(2001));
    for (name, reason) in [(" ", "why"), ("grace", "\n"), (&long[..256], "why"), ("grace", &long)] {
        for verb in VERBS {
            let result = act(&app.idempotency.operator(name, reason), verb, seen).await;
            assert!(matches!(result, Err(MendError::Invalid(_))), "{result:?}");
        }
    }
    assert_eq!(app.examine(PAY, "1042").await.unwrap().summary.seen, seen);
}

#[tokio::test]
async fn a_verb_past_a_limit_is_refused_and_one_at_the_limit_works() {
    const VALUE_BYTES: usize = 4 << 20;
    let app = App::with(Idempotency::default().max_response_bytes(100)).await;
    let operator = app.operator();
    let refuses = |result, cause| match result {
        Err(MendError::Invalid(why)) => assert!(why.contains(cause), "{why}"),
        other => panic!("{cause}: {other:?}"),
    };
    let json_of = |bytes| "x".repeat(bytes - r#""""#.len());
    let response =
        |status, bytes| Response::builder().status(status).body("x".repeat(bytes)).unwrap();

    // Without a saga there is no dry run, which would refuse the longest name too.
    let seen = app.stuck(RENT, "1042").await.summary.seen;
    refuses(operator.resolve(seen, "", &1).await, "1 to 255 bytes");
    refuses(operator.resolve(seen, &"x".repeat(256), &1).await, "1 to 255 bytes");
    refuses(operator.resolve(seen, "charge", &json_of(VALUE_BYTES + 1)).await, "4 MiB");
    refuses(operator.close(seen, response(103, 0)).await, "200 or more");
    refuses(operator.close(seen, response(200, 101)).await, "max_response_bytes");

    operator.resolve(seen, &"x".repeat(255), &json_of(VALUE_BYTES)).await.unwrap();
    let seen = app.examine(RENT, "1042").await.unwrap().summary.seen;
    operator.close(seen, response(200, 100)).await.unwrap();
    assert_eq!(app.outcome(RENT, "1042").await.body.len(), 100);
}

async fn resume_all_parked(idempotency: &Idempotency) -> Result<(), Box<dyn std::error::Error>> {
    for payment in idempotency.list(&Filter::default().stage(Stage::Parked)).await?.operations {
        idempotency.operator("grace", "The provider is back.").resume(payment.seen).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_loop_over_the_list_resumes_every_parked_operation() {
    let backend = Backend::start(Kind::Memory).await;
    let app = App::on(&backend).await;
    for order in ["1", "2"] {
        app.parked(order).await;
    }
    let app = app.with_rent_as_saga(&backend).await;
    app.provider.set(Mood::Up);
    resume_all_parked(&app.idempotency).await.unwrap();
    for order in ["1", "2"] {
        assert_eq!(app.outcome(RENT, order).await.status, 200);
    }
}

#[tokio::test]
async fn a_value_is_refused_for_its_depth_and_not_for_its_width() {
    let app = App::with(Idempotency::default()).await;
    let nested = |depth| (0..depth).fold(json!(1), |value, _| json!([value]));
    let seen = app.stuck(RENT, "1042").await.summary.seen;
    let refused = app.operator().resolve(seen, "charge", &nested(101)).await;
    assert!(matches!(refused, Err(MendError::Invalid(why)) if why.contains("100 levels")));
    app.operator().resolve(seen, "charge", &[nested(99), nested(99)]).await.unwrap();
    let seen = app.examine(RENT, "1042").await.unwrap().summary.seen;
    app.operator().resolve(seen, "charge", &vec![json!({}); 200]).await.unwrap();
}
