use std::{collections::HashSet, fs, path::PathBuf};

use futures_util::future::join_all;
use idem_runtime::client::{FileJournal, Journal, JournalError};
use tempfile::TempDir;

/// Format 1, which every later release must read. `sha256sum` gave both hashes.
const NAME: &str = "a43065beb94174f18c2774127949e802b5db609eaa504db86bcae1f38564c511.key";
const KEY: &str = "0b8f6c1e-5d0a-4c59-9f3b-2a7e41d6c830";
const ENTRY: &str = r#"idem-journal 1
operation "payout 7"
key 0b8f6c1e-5d0a-4c59-9f3b-2a7e41d6c830
sha256 df0858fca354088fc1181bc6ec811df6775ad21f724d77ec9b8b2728038750d7
"#;

async fn journal() -> (FileJournal, TempDir) {
    let directory = TempDir::new().unwrap();
    (FileJournal::open(&directory).await.unwrap(), directory)
}

fn files(directory: &TempDir) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|file| file.unwrap().path()).collect()
}

#[tokio::test]
async fn format_1_is_read_and_written() {
    let (journal, directory) = journal().await;
    let path = directory.path().join(NAME);
    let key = journal.key("payout 7").await.unwrap();
    let (lines, _) = ENTRY.split_once("sha256").unwrap();
    assert!(fs::read_to_string(&path).unwrap().starts_with(&lines.replace(KEY, key.as_str())));

    fs::write(&path, ENTRY).unwrap();
    assert_eq!(journal.key("payout 7").await.unwrap().as_str(), KEY);
    assert!(include_str!("../../../docs/clients.md").contains(ENTRY));
}

#[tokio::test]
async fn an_operation_keeps_its_key_until_it_is_settled() {
    let parent = TempDir::new().unwrap();
    let open = async || FileJournal::open(parent.path().join("not/there/yet")).await.unwrap();
    let journal = open().await;
    let (first, other) = (journal.key("a").await.unwrap(), journal.key("b").await.unwrap());
    assert_ne!(first, other);
    assert_eq!(open().await.key("a").await.unwrap(), first);

    journal.settle("a").await.unwrap();
    journal.settle("a").await.unwrap();
    assert_ne!(journal.key("a").await.unwrap(), first);
    assert_eq!(journal.key("b").await.unwrap(), other);
}

#[tokio::test]
async fn callers_that_race_get_one_key_and_leave_one_file() {
    let (journal, directory) = journal().await;
    for operation in (0..50).map(|number| number.to_string()) {
        let keys = join_all((0..8).map(|_| journal.key(&operation))).await;
        assert_eq!(keys.into_iter().map(Result::unwrap).collect::<HashSet<_>>().len(), 1);
    }
    assert_eq!(files(&directory).len(), 50);
}

#[tokio::test]
async fn any_changed_bit_or_length_is_an_error_until_the_entry_is_settled() {
    let (journal, directory) = journal().await;
    let path = directory.path().join(NAME);
    let cut = (0..ENTRY.len()).map(|length| ENTRY.as_bytes()[..length].to_vec());
    let flipped = (0..ENTRY.len() * 8).map(|bit| {
        let mut bytes = ENTRY.as_bytes().to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    for damaged in cut.chain(flipped).chain([ENTRY.repeat(2).into_bytes()]) {
        fs::write(&path, &damaged).unwrap();
        let error = journal.key("payout 7").await.unwrap_err();
        assert!(error.to_string().contains(NAME), "{error}");
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
    journal.settle("payout 7").await.unwrap();
    assert_ne!(journal.key("payout 7").await.unwrap().as_str(), KEY);
}

#[tokio::test]
async fn another_operations_entry_and_a_later_format_are_refused() {
    let (journal, directory) = journal().await;
    journal.key("payout 8").await.unwrap();
    let path = files(&directory).remove(0);
    fs::write(&path, ENTRY).unwrap();
    assert!(matches!(journal.key("payout 8").await, Err(JournalError::Damaged { .. })));

    fs::write(&path, b"idem-journal 2\n\xff").unwrap();
    let later = journal.key("payout 8").await;
    assert!(matches!(later, Err(JournalError::UnknownVersion { version: 2, .. })));
}

#[tokio::test]
async fn any_text_is_an_id_of_its_own_inside_the_directory() {
    let (journal, directory) = journal().await;
    let ids = ["a", "A", "a ", "../a", "a/b", "a\0", "x\nkey y", "\"", "né", &"x".repeat(10_000)];
    for id in ids {
        assert_eq!(journal.key(id).await.unwrap(), journal.key(id).await.unwrap());
    }
    assert_eq!(files(&directory).len(), ids.len());
    assert!(matches!(journal.key(" ").await, Err(JournalError::EmptyOperation)));
}

#[tokio::test]
async fn a_directory_that_is_gone_or_is_a_file_is_an_error() {
    let (journal, directory) = journal().await;
    journal.key("a").await.unwrap();
    let file = files(&directory).remove(0);
    assert!(matches!(FileJournal::open(file).await, Err(JournalError::Io { .. })));

    directory.close().unwrap();
    assert!(matches!(journal.key("a").await, Err(JournalError::Io { .. })));
}
