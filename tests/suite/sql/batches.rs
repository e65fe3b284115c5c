//! Concurrent writes share commits, and nothing else.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use idem_runtime::{
    MySqlStore, PostgresStore, SqliteStore, Store, StoreError,
    store::{Condition, Put, RecordId, Source, Write},
};
use idem_tests::{MySql, Postgres, eventually};
use sqlx::{MySqlPool, PgPool, postgres::PgPoolOptions, sqlite::SqlitePoolOptions};

use crate::harness::{Backend, Kind, pool_of};

const LONG: Duration = Duration::from_secs(600);

fn id(number: u8) -> RecordId {
    RecordId::from_bytes([number; 16])
}

/// Resends as the engine does, since on a busy machine a write may wait too long for its lock.
async fn write(
    store: &impl Store,
    number: u8,
    record: &[u8],
    replaces: Option<&[u8]>,
) -> Result<Write, StoreError> {
    eventually("the write is answered", async || {
        let (record, condition) =
            (record.into(), replaces.map_or(Condition::Absent, Condition::AbsentOrPrefix));
        match store.write(Put::new(id(number), &record, LONG).condition(condition)).await {
            Err(StoreError::Busy(_)) => None,
            answer => Some(answer),
        }
    })
    .await
}

async fn postgres(connections: u32) -> (PostgresStore, PgPool) {
    let url = Postgres::shared_database().await;
    let store = PostgresStore::new(pool_of(connections, &url));
    store.migrate().await.unwrap();
    (store, pool_of(2, &url))
}

/// Replays, takeovers, blocked takeovers and new keys at once, with an id that comes twice.
async fn each_write_gets_its_own_answer(store: &impl Store) {
    let old = |number| [b'o', number];
    for written in join_all((0..60).map(async |at| write(store, at, &old(at), None).await)).await {
        assert_eq!(written.unwrap(), Write::Done);
    }
    let writes = (0..80).map(async |at| {
        let replaces =
            [None, Some(&old(at)[..]), Some(&b"x"[..])][usize::from(at % 3)].map(Vec::from);
        let record = vec![b'n'; usize::from(at)];
        let written = write(store, at, &record, replaces.as_deref()).await.unwrap();
        let stored = eventually("it is read", async || store.read(id(at), Source::Any).await.ok())
            .await
            .unwrap()
            .record;
        match at >= 60 || at % 3 == 1 {
            true => assert_eq!((written, stored), (Write::Done, record.into())),
            false => {
                assert_eq!((written, &*stored), (Write::Blocked(stored.clone()), &old(at)[..]))
            }
        }
    });
    let twins = [b"a", b"b"].map(|record| write(store, 200, record, None));
    let (_, twins) = tokio::join!(join_all(writes), join_all(twins));
    assert_eq!(twins.iter().filter(|twin| matches!(twin, Ok(Write::Done))).count(), 1);
}

/// The table must refuse a record of 1,000 bytes.
async fn a_rejected_row_fails_alone(store: &impl Store) {
    let size = |at| if at == 220 { 1000 } else { 10 };
    let writes = (210..230).map(async |at| (at, write(store, at, &vec![1; size(at)], None).await));
    for (at, written) in join_all(writes).await {
        match at {
            220 => assert!(matches!(written, Err(StoreError::Rejected(_))), "{written:?}"),
            _ => assert_eq!(written.unwrap(), Write::Done),
        }
    }
}

#[tokio::test]
async fn postgres_shares_commits() {
    let (store, pool) = postgres(4).await;
    let count = "WITH gone AS (DELETE FROM idempotency_records RETURNING xmin::text AS commit)
                 SELECT count(DISTINCT commit) FROM gone";
    // Writes go alone while the server is slow, as it may be for a moment on a busy machine.
    eventually("81 rows share a few commits", async || {
        each_write_gets_its_own_answer(&store).await;
        let commits: i64 = sqlx::query_scalar(count).fetch_one(&pool).await.unwrap();
        (commits < 10).then_some(())
    })
    .await;

    let limit = "ALTER TABLE idempotency_records ADD CHECK (length(record) < 1000)";
    sqlx::raw_sql(limit).execute(&pool).await.unwrap();
    a_rejected_row_fails_alone(&store).await;
}

#[tokio::test]
async fn postgres_shares_commits_when_a_connection_is_slow_to_come() {
    let url = Postgres::shared_database().await;
    let slow = PgPoolOptions::new().after_connect(|_, _| {
        Box::pin(async {
            tokio::time::sleep(Duration::from_millis(150)).await;
            Ok(())
        })
    });
    let (slow, pool) = (slow.connect_lazy(&url).unwrap(), pool_of::<sqlx::Postgres>(1, &url));
    PostgresStore::new(pool.clone()).migrate().await.unwrap();
    let count = "WITH gone AS (DELETE FROM idempotency_records RETURNING xmin::text AS commit)
                 SELECT count(*) - count(DISTINCT commit) FROM gone";
    eventually("two rows share a commit", async || {
        let store = PostgresStore::new(slow.clone());
        let writes = (0..20).map(async |at| {
            tokio::time::sleep(Duration::from_millis(10) * u32::from(at)).await;
            store.write(Put::new(id(at), &b"new"[..].into(), LONG)).await
        });
        join_all(writes).await;
        let saved: i64 = sqlx::query_scalar(count).fetch_one(&pool).await.unwrap();
        (saved > 0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn mysql_shares_commits() {
    let server = MySql::start().await;
    let pool: MySqlPool = pool_of(2, &server.url());
    let store = MySqlStore::new(pool.clone());
    store.migrate().await.unwrap();
    let count = async |status: &'static str| {
        let (_, count): (String, String) = sqlx::query_as(status).fetch_one(&pool).await.unwrap();
        count.parse::<u32>().unwrap()
    };
    let statements = async || {
        count("SHOW GLOBAL STATUS LIKE 'Com_insert'").await
            + count("SHOW GLOBAL STATUS LIKE 'Com_update'").await
    };
    // The twins may spoil a batch, whose writes then go alone.
    eventually("101 writes share a few statements", async || {
        sqlx::raw_sql("DELETE FROM idempotency_records").execute(&pool).await.unwrap();
        let before = statements().await;
        each_write_gets_its_own_answer(&store).await;
        (statements().await - before < 20).then_some(())
    })
    .await;

    let limit = "ALTER TABLE idempotency_records ADD CHECK (length(record) < 1000)";
    sqlx::raw_sql(limit).execute(&pool).await.unwrap();
    a_rejected_row_fails_alone(&store).await;
}

#[tokio::test]
async fn on_mysql_a_locked_row_holds_up_no_other_write() {
    let pool: MySqlPool = pool_of(2, &MySql::shared_database().await);
    let store = MySqlStore::new(pool.clone());
    store.migrate().await.unwrap();
    write(&store, 10, b"old", None).await.unwrap();
    let mut locker = pool.begin().await.unwrap();
    let lock = sqlx::query("SELECT id FROM idempotency_records WHERE id = ? FOR UPDATE");
    lock.bind(&id(10).as_bytes()[..]).execute(&mut *locker).await.unwrap();

    let (others, done) = (20, AtomicUsize::new(0));
    let writes = join_all((0..=others).map(async |at| {
        assert_eq!(write(&store, at, b"new", Some(b"old")).await.unwrap(), Write::Done);
        done.fetch_add(1, Relaxed);
    }));
    let unlock = async {
        let are_done = async || (done.load(Relaxed) == usize::from(others)).then_some(());
        eventually("the other writes are done", are_done).await;
        locker.rollback().await.unwrap();
    };
    tokio::join!(writes, unlock);
}

/// Two instances replace the same records in opposite orders.
async fn one_of_two_crossing_writes_wins(stores: [impl Store; 2]) {
    for round in 0..20 {
        let (old, new) = ([round], [round + 1]);
        let up = join_all((0..50).map(|at| write(&stores[0], at, &new, Some(&old))));
        let down = join_all((0..50).rev().map(|at| write(&stores[1], at, &new, Some(&old))));
        let (up, down) = tokio::join!(up, down);
        for (one, other) in up.into_iter().zip(down.into_iter().rev()) {
            assert_ne!(one.unwrap() == Write::Done, other.unwrap() == Write::Done);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_batches_that_cross_have_one_winner_for_each_row() {
    let url = MySql::shared_database().await;
    let stores = [(); 2].map(|()| MySqlStore::new(pool_of(4, &url)));
    stores[0].migrate().await.unwrap();
    one_of_two_crossing_writes_wins(stores).await;
}

#[tokio::test]
async fn sqlite_shares_commits() {
    let (backend, commits) = (Backend::start(Kind::Sqlite).await, Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&commits);
    let options = SqlitePoolOptions::new().after_connect(move |connection, _| {
        let commits = Arc::clone(&counter);
        Box::pin(async move {
            let count = move || commits.fetch_add(1, Relaxed) < usize::MAX;
            connection.lock_handle().await.map(|mut handle| handle.set_commit_hook(count))
        })
    });
    let pool = options.connect_lazy(&backend.url).unwrap();
    let store = SqliteStore::new(pool.clone());
    store.migrate().await.unwrap();
    each_write_gets_its_own_answer(&store).await;
    assert!((2..30).contains(&commits.load(Relaxed)), "{commits:?}");

    let limit = "ALTER TABLE idempotency_records ADD unused int CHECK (length(record) < 1000)";
    sqlx::raw_sql(limit).execute(&pool).await.unwrap();
    a_rejected_row_fails_alone(&store).await;
}

/// Such a row cannot be skipped, so this is what the statements' own timeouts are for.
#[tokio::test]
async fn on_postgres_an_uncommitted_insert_holds_up_no_other_write() {
    let (store, pool) = postgres(2).await;
    let mut inserter = pool.begin().await.unwrap();
    let insert = "INSERT INTO idempotency_records VALUES (encode($1, 'hex')::uuid, now(), '')";
    sqlx::query(insert).bind(&id(10).as_bytes()[..]).execute(&mut *inserter).await.unwrap();

    let record = b"new"[..].into();
    let writes = join_all((0..20).map(async |at| match at {
        10 => {
            let written = store.write(Put::new(id(at), &record, LONG)).await;
            assert!(matches!(written, Err(StoreError::Busy(_))), "{written:?}");
        }
        _ => assert_eq!(write(&store, at, b"new", None).await.unwrap(), Write::Done),
    }));
    tokio::time::timeout(Duration::from_secs(30), writes).await.unwrap();
    inserter.rollback().await.unwrap();
    assert_eq!(write(&store, 10, b"new", None).await.unwrap(), Write::Done);
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_that_cross_do_not_deadlock() {
    let postgres = Postgres::start().await;
    let stores = [(); 2].map(|()| PostgresStore::new(pool_of(4, &postgres.url())));
    stores[0].migrate().await.unwrap();
    one_of_two_crossing_writes_wins(stores).await;
    let others = "SELECT WHERE (SELECT count(*) FROM pg_stat_activity WHERE usename = 'idem' AND datname IS NOT NULL) = 1";
    let admin: PgPool = pool_of(1, &postgres.url());
    // A session reports its counts as it ends.
    eventually("the sessions end", async || {
        sqlx::query(others).fetch_optional(&admin).await.unwrap()
    })
    .await;
    let count = sqlx::query_scalar("SELECT sum(deadlocks)::bigint FROM pg_stat_database");
    assert_eq!(count.fetch_one(&admin).await.ok(), Some(0_i64));
}
