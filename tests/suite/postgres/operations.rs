//! Operations on PostgreSQL: locks, shared commits, and what a call reads.

use std::{fmt::Debug, sync::Arc, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    PostgresStore, Store, StoreError,
    store::{
        Begun, Commit, Committed, Source,
        operations::{Among, Begin, Changed, Next, Which},
    },
    testing::{
        check_store,
        probe::{FENCE, HOUR, Known, Probe, beginning, checkpoints, new_key, record, state},
    },
};
use idem_tests::{Link, Postgres, Proxy, eventually};
use sqlx::{AssertSqlSafe, PgPool, Transaction};

use crate::harness::pool_of;

const DUE: Next = Next::Due { queue: 1, after: Duration::ZERO };
const LEASED: Next = Next::Leased { queue: 1, lease: HOUR };
const DELETED: Next = Next::Deleted { after: Duration::ZERO };

/// An operation with a checkpoint, a tag and a subject.
pub fn beginning_with(next: Next) -> Begin {
    let mut begin = beginning(state());
    (begin.state.next, begin.state.tags) = (next, Some(vec![7]));
    (begin.checkpoints, begin.subject) = (checkpoints(0, &[b"value"]), Some(new_key()));
    begin
}

#[track_caller]
fn assert_busy<T: Debug>(result: Result<T, StoreError>) {
    assert!(matches!(result, Err(StoreError::Busy(_))), "{result:?}");
}

struct Database {
    admin: PgPool,
    store: PostgresStore,
    probe: Probe<PostgresStore>,
}

impl Database {
    async fn open() -> Self {
        Self::at(&Postgres::shared_database().await).await
    }

    async fn at(url: &str) -> Self {
        let admin: PgPool = pool_of(4, url);
        PostgresStore::new(admin.clone()).migrate().await.unwrap();
        let store = PostgresStore::new(admin.clone());
        Self { admin, probe: Probe::of(&Arc::new(store.clone())).unwrap(), store }
    }

    async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.admin).await.unwrap();
    }

    async fn number(&self, sql: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&self.admin).await.unwrap()
    }

    async fn left_open(&self, sql: &str) -> Transaction<'_, sqlx::Postgres> {
        let mut transaction = self.admin.begin().await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).await.unwrap();
        transaction
    }

    /// How many operations, checkpoints and tags there are.
    async fn rows(&self) -> Vec<i64> {
        let count =
            async |table| self.number(&format!("SELECT count(*) FROM idempotency_{table}")).await;
        join_all(["operations", "checkpoints", "tags"].map(count)).await
    }

    async fn start_many(&self, count: usize, next: Next) -> Vec<Known> {
        join_all((0..count).map(|_| self.probe.start(beginning_with(next)))).await
    }

    /// Adds operations that each have a checkpoint and the tag 7. `n` counts them in the expressions.
    async fn fill(&self, count: u32, queue: &str, due_at: &str, list: &str) {
        self.run(&format!(
            "WITH added AS (
                INSERT INTO idempotency_operations
                SELECT lpad(to_hex(nextval('ids')), 32, '0')::uuid, 1, false, false, 0,
                       date_trunc('ms', clock_timestamp()), {due_at}, {queue}, {list}, NULL, '', '', '', NULL, ''
                FROM generate_series(1, {count}) AS n RETURNING key_id, began_at
            ), steps AS (INSERT INTO idempotency_checkpoints SELECT key_id, 1, 0, 'v' FROM added)
            INSERT INTO idempotency_tags SELECT key_id, 1, 7, began_at FROM added"
        ))
        .await;
    }

    /// Prepares [`fill`](Self::fill) and [`rows_read`](Self::rows_read).
    async fn count_reads(&self) {
        self.run(
            "CREATE SEQUENCE ids;
             CREATE FUNCTION publish() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_stat_force_next_flush(); RETURN NULL; END';
             CREATE TRIGGER publish AFTER DELETE ON idempotency_records EXECUTE FUNCTION publish()",
        )
        .await;
        for table in ["operations", "checkpoints", "tags"] {
            let alter = "SET (autovacuum_enabled = false), SET UNLOGGED";
            self.run(&format!("ALTER TABLE idempotency_{table} {alter}")).await;
        }
    }

    /// How many rows and index entries `calls` read. They must be made one at a time, so that they
    /// share a session. Only that session can publish its counts, and a removal makes it do so.
    async fn rows_read(&self, calls: impl Future) -> i64 {
        let total = async || {
            self.store.remove(new_key(), b"").await.unwrap();
            self.store.read(new_key(), Source::Any).await.unwrap();
            let sum = "SELECT (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)::bigint
                            + (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)::bigint";
            self.number(sum).await
        };
        let before = total().await;
        calls.await;
        total().await - before
    }
}

#[tokio::test]
async fn a_finished_operation_is_its_answer_and_one_row_that_an_admin_can_read() {
    let database = Database::open().await;
    let known = database.probe.start(beginning(state())).await;
    for position in 0..3 {
        assert_eq!(database.probe.append(known, position, b"value").await, Changed::Done);
    }
    assert_eq!(database.rows().await, [1, 3, 0]);
    let mut end = state();
    (end.description.stage, end.description.ending) = ("ended", Some("finished"));
    end.description.route = "POST /\"\u{1f4b3}\\\0".into();
    end.next = Next::Deleted { after: HOUR };
    database.probe.end(known.saving(end)).await;

    assert_eq!(database.rows().await, [1, 0, 0]);
    assert_eq!(database.number("SELECT count(*) FROM idempotency_records").await, 1);
    let query = "SELECT namespace, route, stage FROM idempotency_operations
                 WHERE ending = 'finished' AND began_at <= now() AND due_at > now()";
    let row: (String, String, String) =
        sqlx::query_as(query).fetch_one(&database.admin).await.unwrap();
    assert_eq!(row, ("the contract's".into(), "POST /\"\u{1f4b3}\\ ".into(), "ended".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_contract_holds_in_a_serializable_database_that_is_not_in_utf_8() {
    let postgres = Postgres::start().await;
    let admin: PgPool = pool_of(1, &postgres.url());
    for sql in [
        "CREATE DATABASE old ENCODING 'LATIN1' TEMPLATE template0",
        "ALTER DATABASE old SET default_transaction_isolation = serializable",
    ] {
        sqlx::raw_sql(sql).execute(&admin).await.unwrap();
    }
    let database = Database::at(&postgres.url().replace("/postgres?", "/old?")).await;
    let mut begin = beginning(state());
    begin.state.description.namespace = "\u{1f4b3}".into();
    database.probe.start(begin).await;
    check_store(database.store).await;
}

#[tokio::test]
async fn a_sweep_takes_all_of_each_operation_whose_time_has_come_and_waits_for_none() {
    let database = Database::open().await;
    let gone = database.start_many(1010, DELETED).await;
    for next in [Next::Idle, DUE, LEASED, Next::Deleted { after: HOUR }] {
        database.probe.start(beginning_with(next)).await;
    }
    let mut successor = beginning_with(Next::Idle);
    (successor.id, successor.replaces) = (gone[1].id, Some("marker".into()));
    successor.id.number += 1;
    let successor = database.probe.start(successor).await;

    let lock = format!(
        "SELECT FROM idempotency_operations WHERE key_id = '{}' FOR UPDATE",
        gone[0].id.key
    );
    let locker = database.left_open(&lock).await;
    assert_eq!(database.store.sweep().await.unwrap(), 1009);
    assert_eq!(database.rows().await, [6; 3]);
    locker.rollback().await.unwrap();
    assert_eq!(database.store.sweep().await.unwrap(), 1);
    assert_eq!(database.rows().await, [5; 3]);
    assert_eq!(database.probe.loaded(successor).await.checkpoints, ["value"]);
}

#[tokio::test]
async fn concurrent_changes_share_commits() {
    // Writes go alone while the server is slow, as it may be for a moment on a busy machine.
    eventually("200 changes of each kind share a few commits", async || {
        let database = Database::open().await;
        let commits = async |table| {
            let count = format!("SELECT count(DISTINCT xmin::text) FROM idempotency_{table}");
            database.number(&count).await
        };
        let all = database.start_many(200, LEASED).await;
        let of_begins = commits("operations").await;
        let appends = all.iter().map(|known| database.probe.append(*known, 1, b"two"));
        assert_eq!(join_all(appends).await, [Changed::Done; 200]);
        let of_appends = commits("checkpoints WHERE position = 1").await;
        join_all(all.iter().map(|known| database.probe.end(known.saving(state())))).await;
        (of_begins.max(of_appends).max(commits("operations").await) < 20).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_large_change_shares_its_commit_with_no_other() {
    let database = Database::open().await;
    let (probe, large) = (&database.probe, vec![1; 100_000]);
    let commits = async |table| {
        let count = format!("SELECT count(DISTINCT xmin::text) FROM idempotency_{table}");
        database.number(&count).await
    };
    let all = database.start_many(20, LEASED).await;
    join_all(all.iter().map(|known| probe.append(*known, 1, &large))).await;
    assert_eq!(commits("checkpoints WHERE position = 1").await, 20);

    let save = async |known: Known| {
        let mut save = known.saving(state());
        save.state.body = large[..].into();
        probe.change(save).await
    };
    let all = join_all(all.into_iter().map(save)).await;
    assert_eq!(commits("operations").await, 20);

    let answer = record(&large);
    let finish = async |known: Known| probe.finish(&known.saving(state()), &answer).await;
    assert_eq!(join_all(all.into_iter().map(finish)).await, [Changed::Done; 20]);
    assert_eq!(commits("records").await, 20);
}

#[tokio::test]
async fn a_locked_row_holds_up_only_its_own_operation() {
    let database = Database::open().await;
    let (probe, operations) = (&database.probe, database.probe.operations());
    let locked = database.start_many(10, DUE).await;
    let mut ended = beginning(state());
    (ended.subject, ended.state.holds_subject) = (Some(new_key()), false);
    probe.start(ended.clone()).await;
    let locker = database.left_open("SELECT FROM idempotency_operations FOR UPDATE").await;

    let stuck = join_all(locked.iter().map(async |known| {
        assert_busy(operations.append(known.version, known.checkpoint(1, b"two")).await);
        assert_busy(operations.renew(known.id, known.version, HOUR).await);
        assert_busy(operations.save(known.adding(1, &[FENCE])).await);
        assert_busy(operations.finish(known.saving(state()), record(b"answer")).await);
        let mut next = beginning(state());
        next.subject = ended.subject;
        assert_busy(operations.begin(next).await);
        assert_eq!(probe.loaded(*known).await.checkpoints, ["value"]);
    }));
    let (_, others) = tokio::join!(stuck, database.start_many(50, DUE));
    let mut others: Vec<_> = others.iter().map(|known| known.id).collect();
    others.sort();
    assert_eq!(probe.claim(1, 100, HOUR).await, others);
    locker.rollback().await.unwrap();
    assert_eq!(probe.claim(1, 100, HOUR).await.len(), 10);

    let locker = database.left_open("SELECT FROM idempotency_records FOR UPDATE").await;
    let before = probe.snapshot(locked[0].id).await;
    assert_busy(operations.finish(locked[0].adding(1, &[FENCE]), record(b"answer")).await);
    assert_eq!(probe.snapshot(locked[0].id).await, before);
    locker.rollback().await.unwrap();
    probe.end(locked[0].adding(1, &[FENCE])).await;
}

#[tokio::test]
async fn a_checkpoint_that_is_not_yet_committed_holds_up_only_its_own_position() {
    let database = Database::open().await;
    let (probe, operations) = (&database.probe, database.probe.operations());
    let all = database.start_many(50, LEASED).await;
    let (stuck, others) = (all[25], all[..25].iter().chain(&all[26..]));
    let insert =
        format!("INSERT INTO idempotency_checkpoints VALUES ('{}', 1, 1, 'two')", stuck.id.key);
    let step = database.left_open(&insert).await;

    let mut saves: Vec<_> = others.map(|known| known.adding(1, &[FENCE])).collect();
    let rest = saves.split_off(25);
    let change_all = |saves: Vec<_>| join_all(saves.into_iter().map(|save| probe.change(save)));
    let fence = operations.save(stuck.adding(1, &[FENCE]));
    assert_busy(tokio::join!(biased; change_all(saves), fence, change_all(rest)).1);
    assert_busy(operations.append(stuck.version, stuck.checkpoint(1, b"other")).await);
    assert_eq!(probe.renew(stuck, HOUR).await, Changed::Done);

    step.commit().await.unwrap();
    let before = probe.snapshot(stuck.id).await;
    assert_eq!(probe.save(&stuck.adding(1, &[FENCE, b"three"])).await, Changed::Conflict);
    assert_eq!(probe.snapshot(stuck.id).await, before);
}

#[tokio::test]
async fn a_commit_step_is_rejected_by_a_fence_and_never_touches_its_operation() {
    let database = Database::open().await;
    let known = database.probe.start(beginning(state())).await;
    database.probe.change(known.adding(0, &[FENCE])).await;
    let _locker = database.left_open("LOCK idempotency_operations").await;
    let commit = async |position| {
        let begun = database.store.transactions().unwrap().begin(None, HOUR).await;
        let Ok(Begun::Open(transaction)) = begun else { panic!("it did not begin") };
        let what = Committed::Checkpoint(known.checkpoint(position, b"step"));
        transaction.commit(Some(Commit::for_test(what))).await
    };
    let refused = commit(0).await;
    assert!(matches!(refused, Err(StoreError::Rejected(_))), "{refused:?}");
    commit(1).await.unwrap();
}

#[tokio::test]
async fn a_renewal_passes_its_own_append_and_changes_that_are_stuck() {
    let database = Database::open().await;
    let (probe, operations) = (&database.probe, database.probe.operations());
    let all = database.start_many(10, LEASED).await;
    // A deferred trigger holds up each commit, as a slow disk would.
    let hold_up = "
        CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER hold_up AFTER INSERT ON idempotency_checkpoints
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hold_up()";
    database.run(hold_up).await;
    let locker = database.left_open("SELECT pg_advisory_xact_lock(1)").await;
    let large = vec![1; 100_000];
    let stuck = join_all(all.iter().map(|known| probe.append(*known, 1, &large)));
    let renew = async {
        let waiting = "SELECT count(*) FROM pg_stat_activity
                       WHERE datname = current_database() AND wait_event = 'advisory'";
        eventually("three wait", async || (database.number(waiting).await == 3).then_some(()))
            .await;
        for known in &all {
            assert_eq!(
                operations.renew(known.id, known.version, HOUR).await.unwrap(),
                Changed::Done
            );
        }
        locker.rollback().await.unwrap();
    };
    assert_eq!(tokio::join!(stuck, renew).0, [Changed::Done; 10]);
}

#[tokio::test]
async fn an_open_snapshot_does_not_make_each_look_read_the_dead_entries() {
    let database = Database::open().await;
    database.count_reads().await;
    database.fill(12_000, "1", "now() - interval '1 hour' + n * interval '10 ms'", "NULL").await;
    let snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1";
    let _snapshot = database.left_open(snapshot).await;
    let probe = &database.probe;
    let drain = async {
        for _ in 0..120 {
            assert_eq!(probe.claim(1, 100, HOUR).await.len(), 100);
        }
    };
    // Looks that each began at the start of the queue would read 1,400,000 and 2,400,000.
    let read = database.rows_read(drain).await;
    assert!((12_000..200_000).contains(&read), "{read}");
    let look = async {
        for _ in 0..100 {
            assert!(!probe.next_due(1).await.unwrap().after.is_zero());
        }
    };
    let read = database.rows_read(look).await;
    assert!(read < 100_000, "{read}");

    // This stands for a write whose commit took a minute.
    database.fill(1, "1", "now() - interval '1 minute'", "NULL").await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(301)).await;
    tokio::time::resume();
    assert_eq!(probe.claim(1, 100, HOUR).await.len(), 1);
}

#[tokio::test]
async fn a_slow_look_at_a_whole_queue_is_not_soon_repeated() {
    let url = Postgres::shared_database().await;
    let link = Proxy::to(reqwest::Url::parse(&url).unwrap().port().unwrap()).await;
    let database = Database::at(&link.reroute(&url)).await;
    database.count_reads().await;
    database.fill(2000, "1", "now() - interval '1 hour'", "NULL").await;
    let snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1";
    let _snapshot = database.left_open(snapshot).await;
    let put_off = "UPDATE idempotency_operations SET due_at = now() + interval '1 day';
                   SELECT pg_stat_force_next_flush()";
    database.run(put_off).await;
    let look = async |speed| {
        link.set(speed);
        database.probe.next_due(1).await.unwrap();
        link.set(Link::Open);
    };
    let read = database.rows_read(look(Link::Slow(Duration::from_millis(300)))).await;
    assert!(read >= 2000, "{read}");

    // After a quick look, the next full one would be due by then.
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(11)).await;
    tokio::time::resume();
    let read = database.rows_read(look(Link::Open)).await;
    assert!(read < 2000, "{read}");
}

/// The first plans are made while the tables are small, as in a new deployment.
#[tokio::test]
async fn a_call_reads_as_little_among_a_million_operations_as_among_a_thousand() {
    let postgres = Postgres::start().await;
    let database = Database::at(&postgres.url()).await;
    database.count_reads().await;
    let probe = &database.probe;
    let use_all = async || {
        for _ in 0..10 {
            let begin = beginning_with(DUE);
            let known = probe.start(begin.clone()).await;
            assert_eq!(probe.append(known, 1, b"two").await, Changed::Done);
            assert!(probe.next_due(1).await.is_some());
            assert_eq!(probe.claim(1, 5, HOUR).await.len(), 5);
            assert_eq!(probe.renew(known, HOUR).await, Changed::Done);
            let subject = Which::Subject(begin.subject.unwrap());
            for which in [Which::Id(known.id), Which::Key(known.id.key), subject] {
                assert_eq!(probe.id_of(which).await, Some(known.id));
            }
            for among in [Among::List(1), Among::Tag(7)] {
                let first = probe.find(among, None, 5).await;
                assert_eq!(probe.find(among, Some(first[4].position), 5).await.len(), 5);
            }
            let mut end = state();
            (end.next, end.tags) = (DELETED, Some(vec![8]));
            probe.end(known.saving(end)).await;
        }
    };
    let fill = |count| {
        let due_at =
            "now() + interval '1 day' * CASE n % 2 WHEN 0 THEN -1 ELSE 1 END + n * interval '1 ms'";
        database.fill(
            count,
            "CASE n % 2 WHEN 0 THEN 1 END",
            due_at,
            "CASE n % 10 WHEN 0 THEN 1 END",
        )
    };
    fill(1000).await;
    let small = database.rows_read(use_all()).await;
    fill(999_000).await;
    let large = database.rows_read(use_all()).await;
    assert!(small > 0 && large < 2000, "{small} {large}");
    database.run("VACUUM ANALYZE").await;
    let analyzed = database.rows_read(use_all()).await;
    assert!(analyzed < 2000, "{analyzed}");
    let sweep = async {
        for _ in 0..10 {
            database.start_many(1, DELETED).await;
            assert!(database.store.sweep().await.unwrap() > 0);
        }
    };
    let swept = database.rows_read(sweep).await;
    assert!(swept < 2000, "{swept}");
    let count = async {
        for _ in 0..10 {
            assert_eq!(probe.count(1).await, 100_000);
        }
    };
    let counted = database.rows_read(count).await;
    assert!(counted < 1_100_000, "{counted}");
}
