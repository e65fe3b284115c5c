//! A store that counts the engine's calls, other than the polls that an idle instance makes too.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use idem_runtime::{
    Store, StoreError,
    store::{
        Admission, Bytes, Entry, Index, Page, Put, RecordId, RecordPage, Scheduled, Source, Window,
        Write,
    },
};

type Reply<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub struct Spy<S> {
    store: S,
    pub calls: Arc<AtomicU32>,
}

impl<S> Spy<S> {
    pub fn on(store: S) -> Self {
        Self { store, calls: Arc::default() }
    }

    fn counted(&self) -> &S {
        self.calls.fetch_add(1, Relaxed);
        &self.store
    }
}

impl<S: Store> Store for Spy<S> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.counted().write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.counted().read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.counted().remove(id, prefix).await
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }

    fn admission(&self) -> Option<&Admission> {
        self.store.admission()
    }
}

impl<S: Store> Index for Spy<S> {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>, due_in: Duration) -> Reply<'_, ()> {
        self.counted().index().unwrap().put(list, key, entry, due_in)
    }

    fn delete(&self, list: u64, key: u64) -> Reply<'_, ()> {
        self.counted().index().unwrap().delete(list, key)
    }

    fn scan(&self, list: u64, cursor: u64) -> Reply<'_, Page> {
        self.store.index().unwrap().scan(list, cursor)
    }

    fn by_time(&self, list: u64, window: Window) -> Reply<'_, Vec<Scheduled>> {
        self.store.index().unwrap().by_time(list, window)
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.store.index().unwrap().count(list)
    }

    fn records(&self, cursor: Option<Bytes>) -> Reply<'_, RecordPage> {
        self.counted().index().unwrap().records(cursor)
    }
}
