//! Operations behind SQLite's one write lock.

#[path = "tables.rs"]
mod tables;

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use idem_runtime::{
    SqliteStore, StoreError,
    store::operations::{Among, Changed, Next},
    testing::probe::{HOUR, state},
};
use idem_tests::eventually;
use sqlx::SqlitePool;
use tempfile::TempDir;
use tokio::time::sleep;

use super::{DROP_NEW_TABLES, DUE, assert_busy, beginning_with, probe};

const LEASES: &str = "idem.db-idem/operations";

struct Database {
    url: String,
    admin: SqlitePool,
    files: TempDir,
}

impl Database {
    async fn open() -> Self {
        let files = TempDir::new().unwrap();
        let url = format!("sqlite://{}/idem.db?mode=rwc", files.path().display());
        let database = Self { admin: SqlitePool::connect_lazy(&url).unwrap(), url, files };
        database.store().migrate().await.unwrap();
        database
    }

    fn store(&self) -> SqliteStore {
        SqliteStore::new(SqlitePool::connect_lazy(&self.url).unwrap())
    }

    async fn run(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(&self.admin).await.unwrap();
    }

    fn lease_files(&self) -> usize {
        fs::read_dir(self.files.path().join(LEASES)).unwrap().count()
    }
}

#[tokio::test]
async fn a_lease_holds_for_every_process_while_its_renewal_waits() {
    let database = Database::open().await;
    let (owner, other) = (probe(database.store()), probe(database.store()));
    let lease = Duration::from_secs(1);
    let known = owner.start(beginning_with(Next::Leased { queue: 1, lease })).await;
    let waiting = owner.start(beginning_with(Next::Due { queue: 1, after: lease })).await;
    let import = database.admin.begin_with("BEGIN IMMEDIATE").await.unwrap();
    assert_busy(owner.operations().renew(known.id, known.version, HOUR).await);
    assert_eq!(owner.renew(waiting.stale(), HOUR).await, Changed::Conflict);
    sleep(lease).await;

    // None of these reads needs the lock.
    assert!(other.loaded(known).await.stored.is_leased);
    let found = other.find(Among::Tag(7), None, 9).await;
    assert_eq!(found.len(), 2);
    assert!(found.iter().all(|it| it.is_leased == (it.position.id == known.id)));
    assert_eq!(other.next_due(1).await.unwrap().after, Duration::ZERO);
    assert_eq!(other.count(1).await, 0);
    import.rollback().await.unwrap();

    database.store().sweep().await.unwrap();
    assert_eq!(other.claim(1, 1, 2 * HOUR).await, [waiting.id]);
    assert_eq!(other.claim(1, 9, HOUR).await, []);
    assert!((HOUR / 2..=HOUR).contains(&other.next_due(1).await.unwrap().after));
    assert_eq!(owner.append(known, 1, b"next").await, Changed::Done);
    assert_eq!(other.save(&known.taking_over()).await, Changed::Conflict);

    // The extension ends with the version that it was for.
    let mut released = state();
    released.next = DUE;
    let known = other.change(known.saving(released)).await;
    owner.change(known.taking_over()).await;
    assert_eq!(database.lease_files(), 0);
}

#[tokio::test]
async fn a_resend_needs_no_lock_and_leaves_the_lease_of_a_waiting_renewal() {
    let database = Database::open().await;
    let owner = probe(database.store());
    let mut save = owner.start(beginning_with(DUE)).await.saving(state());
    save.state.next = DUE;
    let known = owner.change(save.clone()).await;
    let import = database.admin.begin_with("BEGIN IMMEDIATE").await.unwrap();
    assert_busy(owner.operations().renew(known.id, known.version, HOUR).await);
    assert_eq!(owner.save(&save).await, Changed::Done);
    assert_busy(owner.operations().save(known.saving(state())).await);
    import.rollback().await.unwrap();

    assert_eq!(owner.save(&save).await, Changed::Done);
    assert_eq!(database.lease_files(), 1);
    assert!(owner.loaded(known).await.stored.is_leased);
}

#[tokio::test]
async fn the_extension_of_an_owner_that_died_runs_out_and_is_removed() {
    let database = Database::open().await;
    let path = |name| database.files.path().join(name);
    fs::set_permissions(path("idem.db"), PermissionsExt::from_mode(0o660)).unwrap();
    let (owner, other) = (probe(database.store()), probe(database.store()));
    let known = owner.start(beginning_with(DUE)).await;
    let import = database.admin.begin_with("BEGIN IMMEDIATE").await.unwrap();
    assert_busy(owner.operations().renew(known.id, known.version, Duration::from_secs(1)).await);
    import.rollback().await.unwrap();
    assert_eq!(database.lease_files(), 1);
    // Whoever may write the database must be able to remove the file.
    assert_eq!(fs::metadata(path(LEASES)).unwrap().permissions().mode() & 0o777, 0o770);

    eventually("it is claimed", async || other.claim(1, 1, HOUR).await.pop()).await;
    other.change(known.taking_over()).await;
    eventually("its file is gone", async || {
        other.loaded(known).await;
        (database.lease_files() == 0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_read_only_file_answers_no_write() {
    let database = Database::open().await;
    let known = probe(database.store()).start(beginning_with(DUE)).await;
    let url = database.url.replace("=rwc", "=ro");
    let reader = probe(SqliteStore::new(SqlitePool::connect_lazy(&url).unwrap()));
    reader.loaded(known).await;
    for known in [known, known.stale()] {
        let saved = reader.operations().save(known.saving(state())).await;
        assert!(matches!(saved, Err(StoreError::ReadOnly(_))), "{saved:?}");
    }
    let claimed = reader.operations().claim(2, 1, HOUR).await;
    assert!(matches!(claimed, Err(StoreError::ReadOnly(_))), "{claimed:?}");
}

#[tokio::test]
async fn a_read_only_file_of_an_earlier_release_still_opens() {
    let database = Database::open().await;
    database.run(DROP_NEW_TABLES).await;
    let url = database.url.replace("=rwc", "=ro");
    SqliteStore::new(SqlitePool::connect_lazy(&url).unwrap()).migrate().await.unwrap();
}
