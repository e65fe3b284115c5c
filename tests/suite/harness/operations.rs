//! Lets a store that wraps another see every call for operations in two methods.

use std::{sync::Arc, time::Duration};

use idem_runtime::store::{
    Operations, Source,
    operations::{
        Among, Begin, Changed, Checkpoint, Due, KeyRecord, Loaded, Next, OperationId, Position,
        Reply, Save, State, Stored, Which,
    },
};

#[derive(Clone)]
pub enum OperationWrite {
    Begin(Begin),
    Append(u64, Checkpoint),
    Renew(OperationId, u64, Duration),
    Save(Save),
    Finish(Save, KeyRecord),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OperationRead {
    Load(Which),
    NextDue(u64),
    Claim { queue: u64, limit: usize },
    Find,
}

impl OperationWrite {
    pub fn deliver(self, store: &dyn Operations) -> Reply<'_, Changed> {
        match self {
            Self::Begin(begin) => store.begin(begin),
            Self::Append(version, checkpoint) => store.append(version, checkpoint),
            Self::Renew(id, version, lease) => store.renew(id, version, lease),
            Self::Save(save) => store.save(save),
            Self::Finish(save, record) => store.finish(save, record),
        }
    }

    pub fn id(&self) -> OperationId {
        match self {
            Self::Begin(Begin { id, .. })
            | Self::Append(_, Checkpoint { id, .. })
            | Self::Renew(id, ..)
            | Self::Save(Save { id, .. })
            | Self::Finish(Save { id, .. }, _) => *id,
        }
    }

    pub fn state(&self) -> Option<&State> {
        match self {
            Self::Begin(Begin { state, .. })
            | Self::Save(Save { state, .. })
            | Self::Finish(Save { state, .. }, _) => Some(state),
            Self::Append(..) | Self::Renew(..) => None,
        }
    }

    /// Whether it takes a lease or renews one.
    pub fn is_lease(&self) -> bool {
        let is_leased = |state: &State| matches!(state.next, Next::Leased { .. });
        matches!(self, Self::Renew(..)) || self.state().is_some_and(is_leased)
    }

    /// All the bytes that it stores. The first tell most about it.
    pub fn parts(&self) -> Vec<Arc<[u8]>> {
        let (first, checkpoints) = match self {
            Self::Begin(it) => (Some(&it.record.record), &it.checkpoints.bodies[..]),
            Self::Append(_, checkpoint) => (Some(&checkpoint.body), &[][..]),
            Self::Renew(..) => (None, &[][..]),
            Self::Save(it) => (None, &it.checkpoints.bodies[..]),
            Self::Finish(it, key) => (Some(&key.record), &it.checkpoints.bodies[..]),
        };
        first
            .into_iter()
            .chain(self.state().map(|it| &it.body))
            .chain(checkpoints)
            .cloned()
            .collect()
    }
}

pub trait Intercept: Send + Sync {
    fn inner(&self) -> &dyn Operations;

    fn write(&self, write: OperationWrite) -> Reply<'_, Changed>;

    fn before_read(&self, read: OperationRead) -> Reply<'_, ()>;

    fn after_load(&self, _loaded: &mut Loaded) {}
}

pub struct Intercepted<I>(pub I);

impl<I: Intercept> Intercepted<I> {
    fn read<'a, T: 'a>(
        &'a self,
        read: OperationRead,
        call: impl FnOnce(&'a dyn Operations) -> Reply<'a, T> + Send + 'a,
    ) -> Reply<'a, T> {
        Box::pin(async move {
            self.0.before_read(read).await?;
            call(self.0.inner()).await
        })
    }
}

impl<I: Intercept> Operations for Intercepted<I> {
    fn begin(&self, begin: Begin) -> Reply<'_, Changed> {
        self.0.write(OperationWrite::Begin(begin))
    }

    fn append(&self, version: u64, checkpoint: Checkpoint) -> Reply<'_, Changed> {
        self.0.write(OperationWrite::Append(version, checkpoint))
    }

    fn renew(&self, id: OperationId, version: u64, lease: Duration) -> Reply<'_, Changed> {
        self.0.write(OperationWrite::Renew(id, version, lease))
    }

    fn save(&self, save: Save) -> Reply<'_, Changed> {
        self.0.write(OperationWrite::Save(save))
    }

    fn finish(&self, save: Save, record: KeyRecord) -> Reply<'_, Changed> {
        self.0.write(OperationWrite::Finish(save, record))
    }

    fn load(&self, which: Which, source: Source) -> Reply<'_, Option<Loaded>> {
        Box::pin(async move {
            let mut loaded =
                self.read(OperationRead::Load(which), move |it| it.load(which, source)).await?;
            loaded.iter_mut().for_each(|loaded| self.0.after_load(loaded));
            Ok(loaded)
        })
    }

    fn next_due(&self, queue: u64) -> Reply<'_, Option<Due>> {
        self.read(OperationRead::NextDue(queue), move |it| it.next_due(queue))
    }

    fn claim(&self, queue: u64, limit: usize, hold: Duration) -> Reply<'_, Vec<OperationId>> {
        self.read(OperationRead::Claim { queue, limit }, move |it| it.claim(queue, limit, hold))
    }

    fn find(&self, among: Among, after: Option<Position>, limit: usize) -> Reply<'_, Vec<Stored>> {
        self.read(OperationRead::Find, move |it| it.find(among, after, limit))
    }

    fn count(&self, list: u64) -> Reply<'_, u64> {
        self.read(OperationRead::Find, move |it| it.count(list))
    }
}
