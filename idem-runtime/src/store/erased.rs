use futures_util::future::BoxFuture;

use super::{
    Admission, Entry, Index, Operations, Put, RecordId, Source, Store, StoreError,
    TransactionalStore, Write,
};

type Reply<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// [`Store`] as a trait object, so that neither the engine nor a handler is generic over it.
pub(crate) trait ErasedStore: Send + Sync {
    fn write<'a>(&'a self, put: Put<'a>) -> Reply<'a, Write>;

    fn read(&self, id: RecordId, source: Source) -> Reply<'_, Option<Entry>>;

    fn remove<'a>(&'a self, id: RecordId, prefix: &'a [u8]) -> Reply<'a, bool>;

    fn withholds_unstored_responses(&self) -> bool;

    fn transactions(&self) -> Option<&dyn TransactionalStore>;

    fn index(&self) -> Option<&dyn Index>;

    fn operations(&self) -> Option<&dyn Operations>;

    fn admission(&self) -> Option<&Admission>;
}

impl<S: Store> ErasedStore for S {
    fn write<'a>(&'a self, put: Put<'a>) -> Reply<'a, Write> {
        Box::pin(Store::write(self, put))
    }

    fn read(&self, id: RecordId, source: Source) -> Reply<'_, Option<Entry>> {
        Box::pin(Store::read(self, id, source))
    }

    fn remove<'a>(&'a self, id: RecordId, prefix: &'a [u8]) -> Reply<'a, bool> {
        Box::pin(Store::remove(self, id, prefix))
    }

    fn withholds_unstored_responses(&self) -> bool {
        Store::withholds_unstored_responses(self)
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        Store::transactions(self)
    }

    fn index(&self) -> Option<&dyn Index> {
        Store::index(self)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Store::operations(self)
    }

    fn admission(&self) -> Option<&Admission> {
        Store::admission(self)
    }
}
