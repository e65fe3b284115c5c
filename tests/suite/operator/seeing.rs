//! Labels, the details of one operation, the list and the overview.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use futures_util::future::join;
use idem_runtime::{
    AnyTx, Idempotency, KeyState, Keyring, OnceError, Operation, Scope,
    operations::{Filter, Stage},
};
use idem_tests::eventually;

use super::app::{App, Mood, PAY, RENT};
use crate::harness::{Backend, Kind, Logs};

on_every_store!(
    an_operation_shows_its_steps_and_its_last_failure,
    the_list_is_paged_and_filtered_and_the_overview_counts_it,
    labels_are_sealed_when_values_are,
);

async fn an_operation_shows_its_steps_and_its_last_failure(backend: Backend) {
    let (app, start) = (App::on(&backend).await, SystemTime::now() - Duration::from_millis(1));
    app.provider.set(Mood::HalfUp);
    let id = app.stuck(PAY, "1042").await.summary.id;

    // Another instance, which has no saga, is given the id from a log.
    let by_id = Operation::with_id(id.to_string().parse().unwrap());
    let it = backend.idempotency().await.examine(&by_id).await.unwrap().unwrap();
    assert_eq!(
        (&*it.summary.route, it.summary.state, it.summary.stage),
        ("saga pay", KeyState::Released, Stage::Forward)
    );
    assert_eq!(
        (&*it.summary.labels["order"], &*it.summary.labels["customer"]),
        ("1042", "label-of-ada")
    );
    assert_eq!(it.summary.deadline, Duration::from_hours(3));
    assert!((start..=SystemTime::now()).contains(&it.summary.began_at));
    assert!(it.summary.next_try_in.unwrap() <= Duration::from_millis(1250), "{it:?}");
    assert!(
        it.summary.has_saga
            && it.summary.has_call_in_doubt
            && !it.summary.is_answered
            && it.summary.age.as_secs() < 600
    );
    assert_eq!(it.value.as_deref(), Some(r#""value-of-ada""#));

    let steps: Vec<_> =
        it.steps.iter().map(|it| (&*it.name, it.json.as_deref().unwrap())).collect();
    assert_eq!(steps, [("order", r#""value-of-ada""#), ("charge", r#""charge-1""#)]);
    let failure = it.summary.last_failure.clone().unwrap();
    assert_eq!(failure.step.as_deref(), Some("receipt"));
    assert_eq!(failure.status, Some(StatusCode::SERVICE_UNAVAILABLE));
    assert_eq!(failure.message.as_deref(), Some("The provider is down."));
    assert!([it.steps[0].at, it.steps[1].at, failure.at].is_sorted());
    assert!(!format!("{it:?}").contains("value-of-ada"));

    app.provider.set(Mood::Hangs);
    let retry = app.order(PAY, "1042").spawn();
    assert_eq!(
        app.until(PAY, "1042", |it| it.summary.state == KeyState::Running)
            .await
            .summary
            .next_try_in,
        None
    );
    app.provider.set(Mood::Up);
    retry.await.unwrap().ran(200);
    assert_eq!(app.examine(PAY, "1042").await, None);

    app.provider.set(Mood::Down);
    let it = app.stuck(RENT, "1043").await;
    assert_eq!(
        (&*it.summary.route, it.summary.has_saga, it.summary.next_try_in),
        ("POST /rent", false, None)
    );
    let failure = it.summary.last_failure.clone().unwrap();
    assert_eq!(failure.status, Some(StatusCode::BAD_GATEWAY));
    assert_eq!(failure.message.as_deref(), Some("The provider is down."));
}

/// The order numbers on all the pages, of two operations each.
async fn orders(idempotency: &Idempotency, filter: Filter) -> Vec<String> {
    let (mut filter, mut orders) = (filter.limit(2), Vec::new());
    loop {
        let page = idempotency.list(&filter).await.unwrap();
        assert!(page.operations.len() <= 2);
        orders.extend(page.operations.iter().map(|it| it.labels["order"].clone()));
        let Some(next) = page.next else { return orders };
        filter = filter.after(next.to_string().parse().unwrap());
    }
}

/// Operations that begin within one millisecond of the store's clock are listed in any order.
async fn next_millisecond() {
    tokio::time::sleep(std::time::Duration::from_millis(2)).await;
}

async fn the_list_is_paged_and_filtered_and_the_overview_counts_it(backend: Backend) {
    let app = App::on(&backend).await;
    let empty = app.idempotency.overview().await.unwrap();
    assert_eq!((empty.counts, empty.oldest), (vec![], None));
    let oldest = app.stuck(PAY, "A1").await;
    for (path, order) in [(PAY, "A2"), (PAY, "A3"), (RENT, "B1")] {
        next_millisecond().await;
        app.stuck(path, order).await;
    }
    next_millisecond().await;
    app.parked("P1").await;
    app.parked("P2").await;
    app.provider.set(Mood::Up);
    app.order(PAY, "paid").await.ran(200);

    let viewer = backend.idempotency().await;
    let expected = [
        ("POST /rent", Stage::Parked, 2),
        ("POST /rent", Stage::Forward, 1),
        ("saga pay", Stage::Forward, 3),
    ];
    let overview = eventually("the counts settle", async || {
        let overview = viewer.overview().await.unwrap();
        let counts = overview.counts.iter().map(|it| (&*it.route, it.stage, it.count));
        counts.eq(expected).then_some(overview)
    })
    .await;
    assert_eq!(overview.oldest.unwrap().id, oldest.summary.id);
    assert_eq!(viewer.routes().await.unwrap(), ["POST /rent", "saga pay"]);

    let all = Filter::default;
    let kinds: String = orders(&viewer, all()).await.iter().map(|order| &order[..1]).collect();
    assert_eq!(kinds, "AAABPP");
    let cases = [
        (all(), "A1 A2 A3 B1 P1 P2"),
        (all().stage(Stage::Parked), "P1 P2"),
        (all().route("saga pay"), "A1 A2 A3"),
        (all().route("post /rent"), "B1 P1 P2"),
        (all().route("POST /rent").stage(Stage::Forward), "B1"),
        (all().label("label-of-ada"), "A1 A2 A3 B1 P1 P2"),
        (all().label(" a2 "), "A2"),
        (all().label("Order=P2"), "P2"),
        (all().label("order = P2"), "P2"),
        (all().label("order P2"), "P2"),
        (all().label("orderP2"), ""),
        (all().label("customer=P2"), ""),
        (all().label("A"), ""),
        (all().label("paid"), ""),
        (all().route("POST /other"), ""),
    ];
    for (filter, expected) in cases {
        let mut found = orders(&viewer, filter.clone()).await;
        found.sort();
        assert_eq!(found.join(" "), expected, "{filter:?}");
    }
    assert!(orders(&viewer.namespace("other"), all()).await.is_empty());
}

async fn labels_are_sealed_when_values_are(backend: Backend) {
    let app = App::with(backend.idempotency().await.encryption(Keyring::new([7; 32]))).await;
    let stuck = app.stuck(PAY, "1042").await;
    app.operator().resolve(stuck.summary.seen, "charge", "charge-by-hand").await.unwrap();
    assert_eq!(orders(&app.idempotency, Filter::default().label("label-of-ada")).await, ["1042"]);
    for text in ["label-of-ada", "value-of-ada", "The provider is down", "Ticket 7", "by-hand"] {
        assert!(!backend.holds(text).await, "{text}");
    }
    let keyless = backend.idempotency().await;
    assert_eq!(keyless.overview().await.unwrap().counts[0].count, 1);
    assert!(orders(&keyless, Filter::default()).await.is_empty());
}

async fn a_running_transaction_shows<Tx: AnyTx>(kind: Kind) {
    let backend = Backend::start(kind).await;
    let (worker, viewer) = (backend.idempotency().await, backend.idempotency().await);
    let state = move |key: u8| {
        let (viewer, import) = (viewer.clone(), Operation::once(Scope::global(), "import", key));
        async move { viewer.inspect(&import).await.unwrap().map(|it| it.state) }
    };
    let meanwhile = join(state(1), state(2));
    let work = worker.once("import", 1).run_with_tx(async |_tx: Tx| {
        assert_eq!(meanwhile.await, (Some(KeyState::Running), None));
        Err::<(), _>("The disk is full.")
    });
    assert!(matches!(work.await, Err(OnceError::Failed(_))));
    assert_eq!(state(1).await, None);
}

#[tokio::test]
async fn another_instance_sees_a_running_transaction() {
    a_running_transaction_shows::<idem_runtime::Tx>(Kind::Postgres).await;
    a_running_transaction_shows::<idem_runtime::mysql::Tx>(Kind::MySql).await;
    a_running_transaction_shows::<idem_runtime::sqlite::Tx>(Kind::Sqlite).await;
}

#[tokio::test]
async fn a_label_past_the_limits_is_left_out_and_logged() {
    let (logs, idempotency) = (Logs::capture(), Idempotency::default());
    let work = idempotency.once("import", 1).run_with_steps(async |mut steps| {
        steps.label(&"n".repeat(65), "long name");
        steps.label("long value", "v".repeat(257));
        steps.label(&"n".repeat(64), "v".repeat(256));
        (1..=8).for_each(|number| steps.label(&number.to_string(), "first"));
        steps.label("1", "second");
        steps.run("copy", async |_| Err::<(), _>("The disk is full.")).await
    });
    work.await.unwrap_err();
    let import = Operation::once(Scope::global(), "import", 1);
    let it = idempotency.examine(&import).await.unwrap().unwrap();
    assert_eq!(
        it.summary.labels.keys().cloned().collect::<String>(),
        format!("1234567{}", "n".repeat(64))
    );
    assert_eq!((&*it.summary.route, &*it.summary.labels["1"]), ("once import", "second"));
    assert_eq!(logs.text().matches("left out a label").count(), 3);
}

#[tokio::test]
async fn each_step_has_a_span_that_says_whether_it_ran() {
    let backend = Backend::start(Kind::Memory).await;
    let (logs, app) = (Logs::capture(), App::on(&backend).await);
    app.stuck(PAY, "1042").await;
    logs.have(&[r#"step{name="order" outcome="ran"}"#]);
    assert!(!logs.text().contains(r#"outcome="replayed""#));
    app.stuck(PAY, "1042").await;
    logs.have(&[r#"step{name="order" outcome="replayed"}"#]);
    logs.have(&[r#"step{name="charge" outcome="ran"}"#]);
}
