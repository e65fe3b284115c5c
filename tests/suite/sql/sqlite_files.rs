//! The directory of lock files beside a SQLite database.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    time::Duration,
};

use idem_runtime::{
    Idempotency, SqliteStore, Store,
    sqlite::Tx,
    store::{RecordId, TransactionalStore},
};
use tempfile::TempDir;

use crate::harness::pool_of;

struct Files {
    url: String,
    database: PathBuf,
    locks: PathBuf,
    _directory: TempDir,
}

impl Files {
    /// Only root can give a file away, so for another user these tests show only the modes.
    fn of_another_user(mode: u32) -> Self {
        let directory = TempDir::new().unwrap();
        let [database, locks] = ["idem.db", "idem.db-idem"].map(|it| directory.path().join(it));
        File::create(&database).unwrap().set_permissions(PermissionsExt::from_mode(mode)).unwrap();
        if rustix::process::geteuid().is_root() {
            chown(&database, Some(4321), Some(8765)).unwrap();
        }
        Self {
            url: format!("sqlite://{}", database.display()),
            database,
            locks,
            _directory: directory,
        }
    }
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|file| file.unwrap().path()).collect()
}

fn owner(path: &Path) -> (u32, u32) {
    fs::metadata(path).map(|file| (file.uid(), file.gid())).unwrap()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[tokio::test]
async fn the_directory_and_its_files_take_the_owner_and_the_mode_of_the_database() {
    for (of_files, of_directory) in [(0o660, 0o770), (0o600, 0o700)] {
        let files = Files::of_another_user(of_files);
        let idempotency = Idempotency::connect(&files.url).await.unwrap();
        assert_eq!(
            (owner(&files.locks), mode(&files.locks)),
            (owner(&files.database), of_directory)
        );
        let locks = files.locks.clone();
        let look = async move |_: Tx| {
            let found = files_in(&locks).into_iter().map(|file| (owner(&file), mode(&file)));
            Ok::<_, ()>(found.collect::<Vec<_>>())
        };
        let found = idempotency.once("look", 1).run_with_tx(look).await.unwrap();
        assert_eq!(found, [(owner(&files.database), of_files); 2]);
    }
}

#[tokio::test]
async fn a_directory_that_is_there_already_ends_up_with_the_owner_of_the_database() {
    let files = Files::of_another_user(0o600);
    fs::create_dir(&files.locks).unwrap();
    File::create(files.locks.join("turnstile")).unwrap();
    Idempotency::connect(&files.url).await.unwrap();
    for path in files_in(&files.locks).iter().chain([&files.locks]) {
        assert_eq!(owner(path), owner(&files.database), "{path:?}");
    }
}

#[tokio::test]
async fn a_start_and_a_sweep_remove_the_files_of_a_dead_process_and_no_others() {
    let files = Files::of_another_user(0o600);
    fs::create_dir(&files.locks).unwrap();
    let [dead, alive] = [1, 2].map(|byte| RecordId::from_bytes([byte; 16]));
    let create = |name: String| File::create(files.locks.join(name)).unwrap();
    let held = create(format!("{alive}.lock"));
    held.lock().unwrap();
    let leave_files = || {
        create(format!("{dead}.lock"));
        let lease = create(format!("{dead}.1000.lease"));
        lease.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(2)).unwrap();
    };
    let are_left = || {
        files_in(&files.locks).iter().any(|file| file.to_string_lossy().contains(&dead.to_string()))
    };

    leave_files();
    let store = SqliteStore::new(pool_of(1, &files.url));
    store.migrate().await.unwrap();
    assert!(!are_left());
    leave_files();
    store.sweep().await.unwrap();
    assert!(!are_left());
    let transactions: &dyn TransactionalStore = store.transactions().unwrap();
    assert!(transactions.is_held(alive).await.unwrap());
}
