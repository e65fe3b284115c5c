//! An instance of the shop that dies at one of its writes to the store.
//!
//! It has a runtime of its own, which is dropped there with every task: its requests, its background
//! tries and its renewals. The store's connections belong to the test's runtime, and live on.

use std::{
    future::pending,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::Router;
use idem_runtime::{
    MemoryStore, Store, StoreError,
    store::{
        Admission, Entry, Index, Operations, Put, RecordId, Source, Write,
        operations::{
            Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, OperationId, Position,
            Reply, Save, Stored, Which,
        },
    },
};
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Notify, oneshot},
};

use super::world::{Balancer, call};

/// Each write has two points: just before it is sent, and once it has taken effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    side: &'static str,
    pub call: &'static str,
    /// How many such calls have taken effect before it.
    earlier: usize,
}

#[derive(Default)]
pub struct Fuse {
    blows_at: Option<Point>,
    passed: Mutex<Vec<Point>>,
    ends: Notify,
}

impl Fuse {
    pub fn at(point: Option<Point>) -> Arc<Self> {
        Arc::new(Self { blows_at: point, ..Self::default() })
    }

    pub fn passed(&self) -> Vec<Point> {
        self.passed.lock().clone()
    }

    pub fn has_blown(&self) -> bool {
        self.blows_at.is_some_and(|point| self.passed.lock().contains(&point))
    }

    /// Ends the instance now.
    pub fn cut(&self) {
        self.ends.notify_one();
    }

    async fn pass(&self, side: &'static str, call: &'static str) {
        {
            let mut passed = self.passed.lock();
            let earlier = passed.iter().filter(|it| (it.side, it.call) == ("after", call)).count();
            let point = Point { side, call, earlier };
            if !passed.contains(&point) {
                passed.push(point);
            }
        }
        if self.has_blown() {
            self.cut();
            pending().await
        }
    }
}

/// Starts an instance that lives until `fuse` blows. From then on its requests get `None`.
pub async fn start(fuse: Arc<Fuse>, router: impl FnOnce() -> Router + Send + 'static) -> Balancer {
    let (started, start) = oneshot::channel();
    std::thread::spawn(move || {
        // With this interval, no other task has a turn once the fuse has blown.
        let runtime = Builder::new_current_thread().event_interval(1).enable_all().build().unwrap();
        runtime.block_on(async {
            started.send((Handle::current(), router())).unwrap();
            fuse.ends.notified().await;
        });
    });
    let (runtime, router) = start.await.unwrap();
    Arc::new(move |request| {
        let served = runtime.spawn(call(router.clone(), request));
        Box::pin(async {
            served.await.inspect_err(|error| assert!(error.is_cancelled(), "{error}")).ok()
        })
    })
}

/// One instance's link to a store that several share.
pub struct Link<S> {
    store: Arc<S>,
    fuse: Arc<Fuse>,
    home: Handle,
    /// The index only tells an instance of routes whose sagas it lacks, so each can have its own.
    index: MemoryStore,
}

impl<S: Store> Link<S> {
    /// Call this on the test's runtime.
    pub fn new(store: &Arc<S>, fuse: &Arc<Fuse>) -> Self {
        let (store, fuse) = (Arc::clone(store), Arc::clone(fuse));
        Self { store, fuse, home: Handle::current(), index: MemoryStore::new() }
    }

    fn inner(&self) -> &dyn Operations {
        self.store.operations().unwrap()
    }

    async fn send<F: Future>(&self, call: impl FnOnce() -> F) -> F::Output {
        if self.fuse.has_blown() {
            pending::<()>().await;
        }
        let call = Some(Box::pin(async { call().await }));
        AtHome { home: &self.home, call }.await
    }

    async fn change<T: Effect, F: Future<Output = Result<T, StoreError>>>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> F,
    ) -> F::Output {
        self.fuse.pass("before", name).await;
        let output = self.send(call).await;
        if output.as_ref().is_ok_and(T::has_landed) {
            self.fuse.pass("after", name).await;
        }
        output
    }
}

/// A call of the store. Whatever it opens or spawns goes to the test's runtime, even as it is dropped.
struct AtHome<'a, F> {
    home: &'a Handle,
    call: Option<Pin<Box<F>>>,
}

impl<F: Future> Future for AtHome<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let _home = self.home.enter();
        self.call.as_mut().unwrap().as_mut().poll(context)
    }
}

impl<F> Drop for AtHome<'_, F> {
    fn drop(&mut self) {
        let _home = self.home.enter();
        self.call = None;
    }
}

/// A write that has changed nothing does not count, so that a conflict does not shift the points.
trait Effect {
    fn has_landed(&self) -> bool;
}

impl Effect for Write {
    fn has_landed(&self) -> bool {
        *self == Self::Done
    }
}

impl Effect for bool {
    fn has_landed(&self) -> bool {
        *self
    }
}

impl Effect for Changed {
    fn has_landed(&self) -> bool {
        *self == Self::Done
    }
}

impl Effect for Vec<OperationId> {
    fn has_landed(&self) -> bool {
        !self.is_empty()
    }
}

impl<S: Store> Store for Link<S> {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.change("write", || self.store.write(put)).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.send(|| self.store.read(id, source)).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.change("remove", || self.store.remove(id, prefix)).await
    }

    fn withholds_unstored_responses(&self) -> bool {
        self.store.withholds_unstored_responses()
    }

    fn index(&self) -> Option<&dyn Index> {
        self.index.index()
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }

    fn admission(&self) -> Option<&Admission> {
        self.store.admission()
    }
}

impl<S: Store> Operations for Link<S> {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        Box::pin(self.change("begin", || self.inner().begin(begin)))
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        Box::pin(self.change("append", move || self.inner().append(version, checkpoint)))
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        Box::pin(self.change("save", || self.inner().save(save)))
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        Box::pin(self.change("finish", || self.inner().finish(save, record)))
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        // The hold is shortened as the leases are, since a dead instance's claim must run out.
        let hold = hold.min(Duration::from_secs(1));
        Box::pin(self.change("claim", move || self.inner().claim(queue, limit, hold)))
    }

    // It comes by the clock, and only moves the end of a lease. So it is no point.
    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        Box::pin(self.send(move || self.inner().renew(id, version, lease)))
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        Box::pin(self.send(move || self.inner().load(which, source)))
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        Box::pin(self.send(move || self.inner().next_due(queue)))
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        Box::pin(self.send(move || self.inner().find(among, after, limit)))
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        Box::pin(self.send(move || self.inner().count(list)))
    }
}
