//! What the releases stored still counts. `scripts/check-release --write` has each release's own
//! code write its file in `tests/released`.

#[path = "../../released/app.rs"]
mod app;
mod fourth;
mod overlap;
#[path = "../../released/payments.rs"]
pub mod payments;
#[path = "../../released/saga.rs"]
mod saga;
pub mod sagas;
#[path = "../../released/sales.rs"]
mod sales;
pub mod site;
mod steps;
mod takeover;

use std::{sync::Arc, time::Duration};

use idem_runtime::{
    Idempotency,
    client::{FileJournal, Journal},
};
use idem_tests::AllUnfinished;
use serde_json::{Map, Value, json};

use self::{
    app::{App, Build, Case},
    fourth::{
        a_key_gets_other_downstream_keys_after_its_ttl,
        a_saga_keeps_its_owner_and_the_pause_that_it_asked_for,
        a_saga_that_has_ended_is_replayed_inspected_erased_and_forgotten,
        a_saga_whose_key_is_lost_is_parked_with_its_steps,
        each_saga_goes_on_by_itself_unless_it_is_parked,
        past_its_deadline_a_saga_is_undone_with_its_old_keys,
    },
    payments::Kind,
    site::Site,
    steps::{
        a_retry_resumes_an_unfinished_payment, answers_replay_and_open_keys_take_a_correction,
        recovery_resumes_an_unfinished_payment, unfinished_payments_are_listed_and_keep_their_keys,
        without_a_saga_a_retry_resumes_all_that_recovery_has_not_begun,
    },
    takeover::{
        a_retry_goes_on_in_the_saga, a_saga_ends_each_sale_without_its_client,
        past_its_deadline_a_saga_undoes_a_sale_by_its_key,
        without_a_saga_each_sale_is_parked_and_can_be_taken_over_later,
        without_a_saga_each_sale_waits_for_one,
    },
};

const FIRST: &str = include_str!("../../released/4bd1617.json");
pub const SECOND: &str = include_str!("../../released/4a2913d.json");
const THIRD: &str = include_str!("../../released/87d5b05.json");
const FOURTH: &str = include_str!("../../released/5ecb7d0.json");

fn written(release: &str, part: &str) -> Value {
    serde_json::from_str::<Value>(release).unwrap()[part].take()
}

/// Long enough for the running record's lease to be over.
const LATER: Duration = Duration::from_secs(3 * 3600);

fn app(idempotency: Idempotency) -> App {
    App::new(idempotency, Build { is_release: false, hanging: Arc::default() })
}

fn has_header(response: &Value, line: &str) -> bool {
    response["headers"].as_array().unwrap().contains(&json!(line))
}

#[track_caller]
fn assert_refused(response: &Value, status: u16, words: &str) {
    assert_eq!(response["status"], status, "{response}");
    assert!(response["body"].as_str().unwrap().contains(words), "{response}");
}

async fn every_record_counts(app: &App, first: &Map<String, Value>, more: &[Case]) {
    for case in [&app::ANSWERED, more].concat() {
        let mut expected = first[case.0].clone();
        let headers = expected["headers"].as_array_mut().unwrap();
        headers.push(json!("idempotent-replayed: true"));
        headers.sort_by_key(Value::to_string);
        assert_eq!(app.send(case).await, expected, "{}", case.0);
    }
    for case in app::UNSTORED {
        assert_refused(&app.send(case).await, 410, "/exports/1");
    }
    assert_refused(&app.send(app::CRASHED).await, 424, "outcome_unknown");
    assert_refused(&app.send(app::RUNNING).await, 409, "in_progress");
    assert_eq!(app.once("from today").await.unwrap().0, "from the release");

    let (path, media_type, _) = app::RELEASED;
    assert_refused(&app.send((path, media_type, "{}")).await, 422, "key_reused");
    let retry = app.send(app::RELEASED).await;
    assert!(has_header(&retry, "is-retry: true"), "{retry}");
    assert_eq!(retry["body"], first[path]["body"], "the downstream key must stay the same");
}

async fn check(release: &str, kind: Kind) {
    let site = Site::new(release, kind).await;
    let first = site.written["responses"].as_object().unwrap();
    let more: &[Case] = if kind == Kind::Postgres { &[app::COMMITTED] } else { &[] };
    let plain = site.connect().await;
    for app in [plain.clone(), plain.fingerprint_secret([9; 32])].map(app) {
        site.plant(Duration::ZERO).await;
        every_record_counts(&app, first, more).await;
        site.plant(LATER).await;
        assert_eq!(app.send(app::RUNNING).await["body"], "true", "a lapsed lease is taken over");
    }
}

#[tokio::test]
async fn the_first_releases_records_count_on_redis() {
    check(FIRST, Kind::Redis).await;
}

#[tokio::test]
async fn the_first_releases_records_count_on_postgres() {
    check(FIRST, Kind::Postgres).await;
}

#[tokio::test]
async fn the_first_releases_postgres_schema_takes_steps_once_it_is_migrated() {
    let idempotency = Site::new(FIRST, Kind::Postgres).await.connect().await;
    let app = crate::steps::app::App::default();
    let server = app.serve(idempotency.clone()).await;
    server.post("/orders").with("x-fail", "b").await.ran(502);
    assert_eq!(idempotency.unfinished().await.unwrap().len(), 1);
    server.post("/orders").await.ran(200);
    assert_eq!(app.ran(), "a b b c");
}

#[tokio::test]
async fn each_releases_journal_gives_the_same_key() {
    for release in [FIRST, SECOND, THIRD, FOURTH] {
        let (directory, journal) = (tempfile::tempdir().unwrap(), written(release, "journal"));
        for (name, text) in journal["files"].as_object().unwrap() {
            std::fs::write(directory.path().join(name), text.as_str().unwrap()).unwrap();
        }
        let opened = FileJournal::open(directory.path()).await.unwrap();
        assert_eq!(opened.key(app::OPERATION).await.unwrap().as_str(), journal["key"]);
    }
}

async fn the_second_releases_records_count(kind: Kind) {
    check(SECOND, kind).await;
}

async fn the_third_releases_records_count(kind: Kind) {
    check(THIRD, kind).await;
}

async fn the_fourth_releases_records_count(kind: Kind) {
    check(FOURTH, kind).await;
}

macro_rules! on_every_store {
    ($($test:ident)+) => {$(
        mod $test {
            on_every_store!($test: redis Redis, postgres Postgres, mysql MySql, sqlite Sqlite);
        }
    )+};
    ($test:ident: $($store:ident $kind:ident),+) => {$(
        #[tokio::test]
        async fn $store() {
            super::$test(super::Kind::$kind).await;
        }
    )+};
}

on_every_store! {
    the_second_releases_records_count
    answers_replay_and_open_keys_take_a_correction
    unfinished_payments_are_listed_and_keep_their_keys
    a_retry_resumes_an_unfinished_payment
    without_a_saga_a_retry_resumes_all_that_recovery_has_not_begun
    recovery_resumes_an_unfinished_payment
    the_third_releases_records_count
    a_saga_ends_each_sale_without_its_client
    a_retry_goes_on_in_the_saga
    past_its_deadline_a_saga_undoes_a_sale_by_its_key
    without_a_saga_each_sale_waits_for_one
    without_a_saga_each_sale_is_parked_and_can_be_taken_over_later
    the_fourth_releases_records_count
    each_saga_goes_on_by_itself_unless_it_is_parked
    a_saga_keeps_its_owner_and_the_pause_that_it_asked_for
    past_its_deadline_a_saga_is_undone_with_its_old_keys
    a_saga_that_has_ended_is_replayed_inspected_erased_and_forgotten
    a_key_gets_other_downstream_keys_after_its_ttl
    a_saga_whose_key_is_lost_is_parked_with_its_steps
}
