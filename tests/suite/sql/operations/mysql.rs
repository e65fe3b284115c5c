//! Operations among InnoDB's locks, on links that die, and in large tables.

#[path = "tables.rs"]
mod tables;

use std::{pin::pin, time::Duration};

use futures_util::future::join_all;
use idem_runtime::{
    Idempotency, MySqlStore,
    store::operations::{Among, Changed, Next},
    testing::{
        check_store,
        probe::{HOUR, Known, beginning, new_key, record, state},
    },
};
use idem_tests::{MySql, Proxy, eventually};
use sqlx::{AssertSqlSafe, MySqlPool, Transaction};

use super::{DELETED, DROP_NEW_TABLES, DUE, LEASED, assert_busy, beginning_with, probe};

struct Database {
    url: String,
    admin: MySqlPool,
}

fn store_at(url: &str) -> MySqlStore {
    MySqlStore::new(MySqlPool::connect_lazy(url).unwrap())
}

impl Database {
    async fn open() -> Self {
        Self::at(MySql::shared_database().await).await
    }

    async fn at(url: String) -> Self {
        store_at(&url).migrate().await.unwrap();
        Self { admin: MySqlPool::connect_lazy(&url).unwrap(), url }
    }

    fn store(&self) -> MySqlStore {
        store_at(&self.url)
    }

    async fn run(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(&self.admin).await.unwrap();
    }

    async fn number(&self, sql: &'static str) -> i64 {
        sqlx::query_scalar(sql).fetch_one(&self.admin).await.unwrap()
    }

    async fn lock(&self, rows: impl IntoIterator<Item = String>) -> Transaction<'_, sqlx::MySql> {
        let mut transaction = self.admin.begin().await.unwrap();
        for row in rows {
            let lock = AssertSqlSafe(format!("SELECT * FROM {row} FOR UPDATE"));
            sqlx::raw_sql(lock).execute(&mut *transaction).await.unwrap();
        }
        transaction
    }

    /// The sum of the server's counters whose names match.
    async fn status(&self, pattern: &str) -> u64 {
        let show = format!("SHOW GLOBAL STATUS WHERE Variable_name REGEXP '^({pattern})$'");
        let all: Vec<(String, String)> =
            sqlx::query_as(AssertSqlSafe(show)).fetch_all(&self.admin).await.unwrap();
        all.iter().map(|(_, count)| count.parse::<u64>().unwrap()).sum()
    }

    /// How many rows and index entries the server has read in order.
    async fn rows_scanned(&self) -> u64 {
        self.status("Handler_read_(next|prev|rnd_next)").await
    }
}

fn row_of(known: Known) -> String {
    format!("idempotency_operations WHERE key_id = X'{}' AND number = 1", known.id.key)
}

#[tokio::test]
async fn a_locked_row_holds_up_only_its_own_operation() {
    let database = Database::open().await;
    let probe = probe(database.store());
    let all =
        join_all([DUE, DUE, DELETED, DELETED].map(|it| probe.start(beginning_with(it)))).await;
    let (locked, free) = (all[0], all[1]);
    let lock = database.lock([locked, all[2]].map(row_of)).await;

    let operations = probe.operations();
    assert_busy(operations.append(locked.version, locked.checkpoint(1, b"next")).await);
    assert_busy(operations.renew(locked.id, locked.version, HOUR).await);
    assert_busy(operations.save(locked.saving(state())).await);
    assert_busy(operations.finish(locked.saving(state()), record(b"answer")).await);
    assert_eq!(operations.save(locked.stale().saving(state())).await.unwrap(), Changed::Conflict);
    assert_eq!(probe.loaded(locked).await.checkpoints, ["value"]);
    assert_eq!(operations.claim(1, 1, HOUR).await.unwrap(), [free.id]);
    assert_eq!(database.store().sweep().await.unwrap(), 1);
    probe.end(free.saving(state())).await;

    lock.rollback().await.unwrap();
    assert_eq!(probe.claim(1, 9, HOUR).await, [locked.id]);
    assert_eq!(database.store().sweep().await.unwrap(), 1);
}

#[tokio::test]
async fn a_link_that_dies_leaves_no_row_locked() {
    let server = MySql::start().await;
    let (database, proxy) = (Database::at(server.url()).await, Proxy::to(server.port).await);
    let (direct, cut_off) =
        (probe(database.store()), probe(store_at(&proxy.reroute(&server.url()))));
    let known = direct.start(beginning_with(LEASED)).await;
    let save = known.saving(state());
    proxy.stall_after(b"FOR UPDATE");
    let finish = cut_off.operations().finish(save.clone(), record(b"answer"));
    let is_done = eventually("the whole write has committed", async || {
        (direct.loaded(known).await.stored.version == save.state.version).then_some(())
    });
    tokio::select! {
        answer = finish => panic!("{answer:?}"),
        () = is_done => {}
    }
    let known = direct.end(Known { version: save.state.version, ..known }.saving(state())).await;

    // This script fails at the record, when it has locked the operation. Its rollback never arrives.
    let proxy = Proxy::to(server.port).await;
    let cut_off = probe(store_at(&proxy.reroute(&server.url())));
    let _lock =
        database.lock([format!("idempotency_records WHERE id = X'{}'", known.id.key)]).await;
    let updates = database.status("Com_update").await;
    proxy.stall_before(b"ROLLBACK");
    let save = known.saving(state());
    tokio::spawn(async move { cut_off.operations().finish(save, record(b"other")).await });
    let has_locked = async || (database.status("Com_update").await > updates).then_some(());
    eventually("the script has locked the operation", has_locked).await;
    direct.change(known.saving(state())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unrelated_operations_meet_at_no_lock_and_subjects_do_not_deadlock() {
    let server = MySql::start().await;
    let database = Database::at(server.url()).await;
    let probes = [(); 4].map(|()| probe(database.store()));
    let pay = async |at: usize| {
        let operations = probes[at % 4].operations();
        for _ in 0..25 {
            let (begin, mut end) = (beginning_with(LEASED), state());
            let known = Known::of(&begin);
            (end.tags, end.next) = (Some(vec![7, 8]), Next::Deleted { after: HOUR });
            let answers = [
                operations.begin(begin).await,
                operations.append(known.version, known.checkpoint(1, b"next")).await,
                operations.renew(known.id, known.version, HOUR).await,
                operations.finish(known.saving(end), record(b"answer")).await,
            ];
            assert_eq!(answers.map(Result::unwrap), [Changed::Done; 4]);
        }
    };
    join_all((0..12).map(pay)).await;

    let reuse_subject = async |at: usize| {
        let subject = new_key();
        for _ in 0..40 {
            let mut begin = beginning(state());
            (begin.subject, begin.state.holds_subject) = (Some(subject), false);
            probes[at % 4].start(begin).await;
        }
    };
    join_all((0..12).map(reuse_subject)).await;
    let deadlocks =
        "SELECT count FROM information_schema.innodb_metrics WHERE name = 'lock_deadlocks'";
    assert_eq!(database.number(deadlocks).await, 0);
}

#[tokio::test]
async fn no_script_has_stored_bytes_in_its_text() {
    let server = MySql::start().await;
    let database = Database::at(server.url()).await;
    database.run("SET GLOBAL log_output = 'TABLE', GLOBAL general_log = 1").await;
    let (probe, mut begin) = (probe(database.store()), beginning(state()));
    (begin.state.body, begin.record) = (b"secret"[..].into(), record(b"secret"));
    let known = probe.start(begin).await;
    assert_eq!(probe.append(known, 0, b"secret").await, Changed::Done);
    assert_eq!(
        probe.finish(&known.adding(1, &[b"secret"]), &record(b"secret")).await,
        Changed::Done
    );

    let scripts =
        "SELECT CAST(argument AS BINARY) FROM mysql.general_log WHERE command_type = 'Query'";
    let scripts: Vec<Vec<u8>> =
        sqlx::query_scalar(scripts).fetch_all(&database.admin).await.unwrap();
    let scripts = String::from_utf8_lossy(&scripts.concat()).to_lowercase();
    assert!(scripts.contains("insert into idempotency_checkpoints"), "{scripts}");
    assert!(!scripts.contains("secret") && !scripts.contains("736563726574"), "{scripts}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_who_cannot_create_tables_starts_on_an_earlier_schema_and_uses_the_new_one() {
    let server = MySql::start().await;
    let database = Database::at(server.url()).await;
    database.run("CREATE USER app; GRANT SELECT, INSERT, UPDATE, DELETE ON idem.* TO app").await;
    database.run(DROP_NEW_TABLES).await;
    let url = server.url().replace("root@", "app@");
    Idempotency::connect(&url).await.unwrap();
    database.run("GRANT CREATE ON idem.* TO app; SET GLOBAL read_only = 1").await;
    store_at(&url).migrate().await.unwrap();
    database.run("REVOKE CREATE ON idem.* FROM app; SET GLOBAL read_only = 0").await;

    database.run(MySqlStore::SCHEMA).await;
    Idempotency::connect(&url).await.unwrap();
    check_store(store_at(&url)).await;
    assert!(store_at(&url).sweep().await.unwrap() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_replays_statements_has_the_same_operations() {
    let (primary, replica) = MySql::with_replica().await;
    let database = Database::at(primary.url()).await;
    check_store(database.store()).await;
    let probe = probe(database.store());
    join_all([DUE, DUE, DELETED].map(|next| probe.start(beginning_with(next)))).await;
    database.store().sweep().await.unwrap();
    assert_eq!(probe.claim(1, 1, HOUR).await.len(), 1);

    let copy = MySqlPool::connect_lazy(&replica.url()).unwrap();
    let sums = async |pool| -> Option<Vec<(String, u64)>> {
        let sums =
            "CHECKSUM TABLE idempotency_operations, idempotency_checkpoints, idempotency_tags";
        let rows = sqlx::raw_sql(sums).fetch_all(pool).await.ok()?;
        let sum = |row| Some((sqlx::Row::get(row, 0), sqlx::Row::try_get_unchecked(row, 1).ok()?));
        rows.iter().map(sum).collect()
    };
    let expected = sums(&database.admin).await.unwrap();
    eventually("it has caught up", async || sums(&copy).await.filter(|it| *it == expected)).await;
}

/// The first send is visible while it waits, and a failover would still lose it.
#[tokio::test]
async fn a_second_send_waits_for_a_semisynchronous_replica_as_the_first_does() {
    let (primary, _replica) = MySql::with_replica().await;
    let database = Database::at(primary.url()).await;
    let probe = probe(database.store());
    let known = probe.start(beginning_with(LEASED)).await;
    let mut semisync = "rpl_semi_sync_master";
    if database.number("SELECT CAST(version() LIKE '%MariaDB%' AS SIGNED)").await == 0 {
        database.run("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'").await;
        semisync = "rpl_semi_sync_source";
    }
    let set = async |setting| primary.run(&format!("SET GLOBAL {semisync}_{setting}")).await;
    // The replica has not turned this on, so it acknowledges nothing.
    for setting in ["wait_point = AFTER_COMMIT", "timeout = 600000", "enabled = ON"] {
        set(setting).await;
    }

    let save = known.saving(state());
    let second = async {
        eventually("the first send is visible", async || {
            (probe.loaded(known).await.stored.version == save.state.version).then_some(())
        })
        .await;
        probe.save(&save).await
    };
    // MySQL keeps a commit behind the one that waits for the replica.
    let waiting = "SELECT count(*) FROM information_schema.processlist
                   WHERE state LIKE 'Waiting for semi-sync ACK%' OR state = 'waiting for handler commit'";
    let both_wait = eventually("both sends wait for the replica", async || {
        (database.number(waiting).await == 2).then_some(())
    });
    let (mut first, mut second) = (pin!(probe.save(&save)), pin!(second));
    tokio::select! {
        answer = &mut first => panic!("the first send has not waited: {answer:?}"),
        answer = &mut second => panic!("the second send has not waited: {answer:?}"),
        () = both_wait => {}
    }
    set("enabled = OFF").await;
    assert_eq!(tokio::join!(first, second), (Changed::Done, Changed::Done));
}

/// A hundred thousand operations in list 1 and queue 1, each with tag 7. Half of them are due. Another
/// 2,500 are to be deleted.
const FILL: &str = "
    CREATE TABLE digits (digit int); INSERT INTO digits VALUES (0),(1),(2),(3),(4),(5),(6),(7),(8),(9);
    INSERT INTO idempotency_operations (key_id, number, namespace, route, stage, began_at, due_at, queue,
                                        has_lease, list, holds_subject, version, body)
    SELECT UNHEX(LPAD(n, 32, '0')), 1, '', '', '', UTC_TIMESTAMP() - INTERVAL n SECOND,
           UTC_TIMESTAMP() + INTERVAL n % 100000 - 50000 SECOND, IF(n < 100000, 1, NULL), 0,
           IF(n < 100000, 1, NULL), 0, n, REPEAT('x', 200)
    FROM (SELECT a.digit + 10 * b.digit + 100 * c.digit + 1000 * d.digit + 10000 * e.digit
                 + 100000 * f.digit AS n
          FROM digits a, digits b, digits c, digits d, digits e, digits f WHERE f.digit < 2) AS numbers
    WHERE n < 102500 ORDER BY n;
    INSERT INTO idempotency_tags SELECT key_id, number, 7, began_at FROM idempotency_operations";

#[tokio::test]
async fn a_call_reads_only_the_rows_that_it_gives() {
    let server = MySql::start().await;
    let database = Database::at(server.url()).await;
    database.run(FILL).await;
    let probe = probe(database.store());
    assert_eq!(probe.count(1).await, 100_000);
    let mut middle = probe.find(Among::List(1), None, 1).await[0].position;
    middle.began_at += 50_000_000;

    let before = database.rows_scanned().await;
    for (among, after) in [Among::List(1), Among::Tag(7)]
        .into_iter()
        .flat_map(|among| [(among, None), (among, Some(middle))])
    {
        assert_eq!(probe.find(among, after, 50).await.len(), 50);
    }
    assert_eq!(probe.count(2).await, 0);
    assert_eq!(probe.next_due(1).await.unwrap().after, Duration::ZERO);
    assert_eq!(probe.claim(1, 50, HOUR).await.len(), 50);
    let mut begin = beginning_with(LEASED);
    begin.subject = Some(new_key());
    probe.loaded(probe.end(probe.start(begin).await.saving(state())).await).await;
    let after_calls = database.rows_scanned().await;
    assert!(after_calls - before < 2000, "{}", after_calls - before);

    assert_eq!(database.store().sweep().await.unwrap(), 2500);
    let scanned = database.rows_scanned().await - after_calls;
    assert!(scanned < 10 * 2500, "{scanned}");
}

/// Counts the pages that each sweep reads, while a snapshot keeps every deleted row in them.
#[tokio::test]
async fn a_sweep_does_not_go_back_over_the_operations_that_it_has_deleted() {
    let server = MySql::start().await;
    let database = Database::at(server.url()).await;
    let pages = async || database.status("Innodb_buffer_pool_read_requests").await;
    let mut costs = Vec::new();
    for thousands in [2, 30] {
        let fill = format!(
            "INSERT INTO idempotency_operations (key_id, number, namespace, route, stage, began_at,
                                                 due_at, has_lease, holds_subject, version, body)
             WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
             SELECT UNHEX(MD5(CONCAT_WS(' ', {thousands}, a.i, b.i))), 1, '', '', '', '2000-01-01',
                    '2001-01-01' - INTERVAL {thousands} DAY + INTERVAL 1000 * b.i + a.i SECOND,
                    0, 0, 0, ''
             FROM n AS a JOIN n AS b ON b.i <= {thousands}"
        );
        sqlx::raw_sql(AssertSqlSafe(fill)).execute(&database.admin).await.unwrap();
        let snapshot = "START TRANSACTION WITH CONSISTENT SNAPSHOT";
        let snapshot = database.admin.begin_with(snapshot).await.unwrap();
        let before = pages().await;
        assert_eq!(database.store().sweep().await.unwrap(), thousands * 1000);
        costs.push((pages().await - before) / thousands);
        snapshot.rollback().await.unwrap();
    }
    assert!(costs[0] > 0 && costs[1] < 2 * costs[0], "pages for a thousand rows: {costs:?}");
}
