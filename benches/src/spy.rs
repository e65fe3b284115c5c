//! A store that notes what the engine does with its index.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use idem_runtime::{
    Store, StoreError,
    store::{
        Admission, Bytes, Entry, Index, Page, Put, RecordId, RecordPage, Scheduled, Source, Window,
        Write,
    },
};

pub struct Spy<S> {
    pub store: S,
    pub notes: Arc<Mutex<Notes>>,
}

/// An entry, and how soon it was due.
type Listed = (Arc<[u8]>, Duration);

#[derive(Default)]
pub struct Notes {
    /// The entries that are in the index, with how long after their `put` each is due.
    pub entries: HashMap<(u64, u64), Listed>,
    /// How long each search of a list for what is due has taken.
    pub looks: Vec<Duration>,
}

type Call<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

impl<S: Store> Spy<S> {
    fn inner(&self) -> &dyn Index {
        self.store.index().unwrap()
    }
}

impl<S: Store> Store for Spy<S> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.store.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.store.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.store.remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }

    fn admission(&self) -> Option<&Admission> {
        self.store.admission()
    }
}

impl<S: Store> Index for Spy<S> {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>, due_in: Duration) -> Call<'_, ()> {
        self.notes.lock().unwrap().entries.insert((list, key), (Arc::clone(&entry), due_in));
        self.inner().put(list, key, entry, due_in)
    }

    fn delete(&self, list: u64, key: u64) -> Call<'_, ()> {
        self.notes.lock().unwrap().entries.remove(&(list, key));
        self.inner().delete(list, key)
    }

    fn by_time(&self, list: u64, window: Window) -> Call<'_, Vec<Scheduled>> {
        Box::pin(async move {
            let start = Instant::now();
            let found = self.inner().by_time(list, window).await;
            if window.only_due {
                self.notes.lock().unwrap().looks.push(start.elapsed());
            }
            found
        })
    }

    fn scan(&self, list: u64, cursor: u64) -> Call<'_, Page> {
        self.inner().scan(list, cursor)
    }

    fn count(&self, list: u64) -> Call<'_, u64> {
        self.inner().count(list)
    }

    fn records(&self, cursor: Option<Bytes>) -> Call<'_, RecordPage> {
        self.inner().records(cursor)
    }
}
