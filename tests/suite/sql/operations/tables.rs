//! The tables, on each database whose module includes this one.

use futures_util::{StreamExt, future::join_all, stream};
use idem_runtime::{
    Idempotency, StoreError,
    store::operations::{Among, Next},
    testing::probe::{HOUR, beginning, state},
};
use sqlx::AssertSqlSafe;

use super::{
    super::{DELETED, DROP_NEW_TABLES, DUE, LEASED, beginning_with, probe},
    Database,
};

/// How many operations, checkpoints and tags there are.
async fn rows(database: &Database) -> [i64; 3] {
    let mut rows = [0; 3];
    for (count, table) in rows.iter_mut().zip(["operations", "checkpoints", "tags"]) {
        let query = AssertSqlSafe(format!("SELECT count(*) FROM idempotency_{table}"));
        *count = sqlx::query_scalar(query).fetch_one(&database.admin).await.unwrap();
    }
    rows
}

#[tokio::test]
async fn a_finished_operation_is_one_row_that_an_admin_can_read() {
    let database = Database::open().await;
    let probe = probe(database.store());
    let known = probe.start(beginning(state())).await;
    for position in 0..3 {
        let _ = probe.append(known, position, b"value").await;
    }
    assert_eq!(rows(&database).await, [1, 3, 0]);
    let mut end = state();
    (end.description.stage, end.description.ending) = ("ended", Some("finished"));
    (end.description.route, end.next) = ("POST /\u{1f4b3}".into(), Next::Deleted { after: HOUR });
    probe.end(known.saving(end)).await;

    assert_eq!(rows(&database).await, [1, 0, 0]);
    let query = "SELECT namespace, route, stage FROM idempotency_operations
                 WHERE ending = 'finished' AND began_at < due_at";
    let row: (String, String, String) =
        sqlx::query_as(query).fetch_one(&database.admin).await.unwrap();
    assert_eq!(row, ("the contract's".into(), "POST /\u{1f4b3}".into(), "ended".into()));
}

#[tokio::test]
async fn a_sweep_deletes_all_of_each_operation_whose_time_has_come_and_no_other() {
    let database = Database::open().await;
    let probe = probe(database.store());
    let kept = [Next::Idle, DUE, LEASED, Next::Deleted { after: HOUR }];
    let all = stream::iter([DELETED; 1010].into_iter().chain(kept));
    let begun: Vec<_> = all.map(|it| probe.start(beginning_with(it))).buffered(16).collect().await;
    tokio::time::sleep(std::time::Duration::from_millis(5)).await;

    database.store().sweep().await.unwrap();
    assert_eq!(rows(&database).await, [4; 3]);
    let left = probe.ids_among(Among::Tag(7)).await;
    assert!(begun[1010..].iter().all(|known| left.contains(&known.id)));
}

#[tokio::test]
async fn an_earlier_schema_serves_records_until_a_migration_adds_the_rest() {
    let database = Database::open().await;
    database.run(DROP_NEW_TABLES).await;
    let (store, begin) = (database.store(), beginning_with(DUE));
    store.check().await.unwrap();
    store.sweep().await.unwrap();
    let (idempotency, probe) = (Idempotency::new(store.clone()), probe(store));
    let once = async |value: u8| {
        idempotency.once("count", 1).run(async move { Ok::<_, String>(value) }).await.unwrap()
    };
    assert_eq!(once(1).await, 1);
    let refused = probe.operations().begin(begin.clone()).await;
    let Err(StoreError::Rejected(cause)) = refused else { panic!("{refused:?}") };
    assert!(["::migrate", "::SCHEMA"].iter().all(|fix| cause.to_string().contains(fix)), "{cause}");

    join_all((0..4).map(async |_| database.store().migrate().await.unwrap())).await;
    probe.start(begin).await;
    assert_eq!(once(2).await, 1);
}
