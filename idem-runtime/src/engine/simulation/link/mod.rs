//! One process's way to the database, which loses, delays, repeats and rejects calls and replies.

mod operations;

use std::{any::Any, future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    Time,
    database::{Began, Database},
    history::{Effect, Trouble, Written},
    plan::{Dice, LARGE, LEASE, NEVER, QUIET_FROM, STORE_TIMEOUT},
    world::{State, World, key_of},
};
use crate::{
    identity::RecordId,
    store::{
        Admission, Begun, Commit, Committed, Condition, Entry, Hold, Index, Operations, Page,
        Priority, Put, RecordPage, Source, Store, StoreError, Transaction, TransactionalStore,
        Write,
    },
};

/// The longest that a call without a fault takes each way.
pub(super) const LATENCY: Time = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Unreachable,
    Denied,
    Rejected,
    /// Only large records are rejected.
    TooLarge,
    /// Reads go on.
    ReadOnly,
    /// As `ReadOnly`, and reads show the records as they were this long ago.
    Standby(Time),
    /// Only writes for new keys are refused.
    Full,
    /// With `resets`, the caller hears of it at once.
    LostCall {
        resets: bool,
    },
    LostReply {
        resets: bool,
    },
    /// The call arrives this much later, even if its caller has given up.
    LateCall(Time),
    LateReply(Time),
    /// The call arrives twice, and the caller gets the second reply.
    Resent,
    /// A second copy of the call arrives this much later, unknown to the caller.
    Echoed(Time),
}

impl Fate {
    pub(super) fn random(dice: &mut Dice) -> Self {
        let delay = dice.pick(&[40, STORE_TIMEOUT - 100, STORE_TIMEOUT + 100, LEASE + 1_500]);
        let resets = dice.percent(50);
        let refusals = [Self::Denied, Self::Rejected, Self::ReadOnly, Self::Full];
        let refusal = dice.pick(&refusals);
        dice.pick(&[
            refusal,
            refusal,
            Self::Standby(delay),
            Self::Unreachable,
            Self::TooLarge,
            Self::LostCall { resets },
            Self::LostReply { resets },
            Self::LateCall(delay),
            Self::LateReply(delay),
            Self::Resent,
            Self::Echoed(delay),
        ])
    }

    fn strikes(self, call: Call) -> bool {
        match self {
            Self::TooLarge => matches!(call, Call::Write { is_large: true, .. }),
            Self::Full => matches!(call, Call::Write { is_new: true, .. }),
            Self::ReadOnly => call != Call::Read,
            Self::Resent | Self::Echoed(_) => call != Call::Transaction,
            _ => true,
        }
    }

    /// How much later than it was sent a call with this fate may take effect or be answered.
    pub(super) fn delay(self) -> Time {
        match self {
            Self::LateCall(delay) | Self::LateReply(delay) | Self::Echoed(delay) => delay,
            _ => 0,
        }
    }

    /// Whether a call with this fate can take effect while its caller is told otherwise.
    pub(super) fn leaves_doubt(self) -> bool {
        use Fate::*;
        matches!(self, LostCall { .. } | LostReply { .. } | LateCall(_) | LateReply(_))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Read,
    PrimaryRead,
    Remove,
    Write { is_new: bool, is_large: bool },
    Transaction,
}

impl Call {
    fn reading(source: Source) -> Self {
        if source == Source::Any { Self::Read } else { Self::PrimaryRead }
    }
}

#[derive(Clone)]
pub(super) struct Link {
    pub(super) world: Arc<World>,
    pub(super) process: usize,
}

/// Notes when the caller of a troubled call stopped waiting for it.
struct Waiting<'a>(&'a World, usize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.with(|state| state.history.troubles[self.1].until = state.now);
    }
}

impl Link {
    /// `apply` is the call's effect on the database. Only steps make calls that name no `key`.
    async fn call<T: Send + 'static>(
        &self,
        key: Option<usize>,
        call: Call,
        apply: impl Fn(&mut State) -> Result<T, StoreError> + Send + Sync + 'static,
    ) -> Result<T, StoreError> {
        let Self { world, process } = self;
        world.awake(*process).await;
        let (fate, latency) = world.with(|state| {
            let fate = world.fate(state, *process).filter(|fate| fate.strikes(call));
            // A freeze must be able to fall between a call and its reply.
            let freeze = &world.plan.processes[*process].freeze;
            let meets_freeze = (state.now..state.now + 2 * LATENCY).contains(&freeze.start);
            (fate, if meets_freeze { LATENCY } else { state.dice.pick(&[0, 0, LATENCY]) })
        });
        let _waiting = fate.map(|fate| {
            world.with(|state| {
                let trouble =
                    Trouble { process: *process, key, from: state.now, until: NEVER, fate };
                state.history.troubles.push(trouble);
                Waiting(world, state.history.troubles.len() - 1)
            })
        });
        world.sleep(latency).await;
        let reply = match fate {
            None => world.with(apply),
            Some(fate) => Box::pin(self.suffer(fate, call, Arc::new(apply))).await,
        };
        world.sleep(latency).await;
        world.awake(*process).await;
        reply
    }

    async fn suffer<T: Send + 'static>(
        &self,
        fate: Fate,
        call: Call,
        apply: Arc<impl Fn(&mut State) -> Result<T, StoreError> + Send + Sync + 'static>,
    ) -> Result<T, StoreError> {
        let world = &self.world;
        let later = |delay| {
            let (world, apply) = (Arc::clone(world), Arc::clone(&apply));
            tokio::spawn(async move {
                world.sleep(delay).await;
                world.with(&*apply)
            })
        };
        let lost = async |resets: bool| match resets {
            true => Err(StoreError::Interrupted("reset".into())),
            false => pending().await,
        };
        match fate {
            Fate::Unreachable => Err(StoreError::Unreachable("down".into())),
            Fate::Denied => Err(StoreError::Denied("wrong password".into())),
            Fate::Rejected | Fate::TooLarge => Err(StoreError::Rejected("no".into())),
            Fate::Standby(lag) if call == Call::Read => world.with(|state| {
                state.database.lag = Some(lag);
                let reply = apply(state);
                state.database.lag = None;
                reply
            }),
            Fate::ReadOnly | Fate::Standby(_) => Err(StoreError::ReadOnly("a standby".into())),
            Fate::Full => Err(StoreError::Full),
            Fate::LostCall { resets } => lost(resets).await,
            Fate::LostReply { resets } => {
                let _reply = world.with(&*apply);
                lost(resets).await
            }
            Fate::LateCall(delay) => later(delay).await.unwrap(),
            Fate::LateReply(delay) => {
                let reply = world.with(&*apply);
                world.sleep(delay).await;
                reply
            }
            Fate::Resent => world.with(|state| apply(state).and_then(|_| apply(state))),
            Fate::Echoed(delay) => {
                later(delay);
                world.with(&*apply)
            }
        }
    }
}

impl Store for Link {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        let Put { id, record, lifetime, condition, priority, .. } = put;
        let call =
            Call::Write { is_new: priority == Priority::New, is_large: record.len() >= LARGE };
        self.world.watch_answer(id, record);
        // A copy, so that only the engine keeps the original alive.
        let (record, replaces) =
            (Bytes::copy_from_slice(record), condition.prefix().map(Vec::from));
        let allows_absent = condition.allows_absent();
        let write = move |state: &mut State| {
            let condition = match (replaces.as_deref(), allows_absent) {
                (None, _) => Condition::Absent,
                (Some(prefix), true) => Condition::AbsentOrPrefix(prefix),
                (Some(prefix), false) => Condition::Prefix(prefix),
            };
            let reply = state.database.write(state.now, id, &record, lifetime, condition);
            if reply == Write::Done {
                note_write(state, id, &record);
            }
            Ok(reply)
        };
        self.call(key_of(id), call, write).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        let call = Call::reading(source);
        self.call(key_of(id), call, move |state| Ok(state.database.read(state.now, id))).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        let prefix = Vec::from(prefix);
        let remove = move |state: &mut State| Ok(state.database.remove(state.now, id, &prefix));
        self.call(key_of(id), Call::Remove, remove).await
    }

    fn withholds_unstored_responses(&self) -> bool {
        self.world.plan.withholds
    }

    fn admission(&self) -> Option<&Admission> {
        self.world.admissions[self.process].as_ref()
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        Some(self)
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }

    /// The looks of a dead process would time out in turns, and so keep its engine alive for good.
    fn operations(&self) -> Option<&dyn Operations> {
        let is_dead = self.world.plan.processes[self.process].life.end != NEVER;
        if is_dead && self.world.now() >= QUIET_FROM { None } else { Some(self) }
    }
}

fn note_write(State { history, now, .. }: &mut State, id: RecordId, record: &[u8]) {
    history.writes.extend(key_of(id).map(|key| Written { at: *now, key, kind: record[1].into() }));
}

impl Link {
    /// Most looks find nothing to do. Those meet no faults, which would only lengthen the history.
    async fn look<T: Send + 'static>(
        &self,
        read: impl Fn(&mut State) -> T + Send + Sync + 'static,
        is_of_interest: fn(&T) -> bool,
    ) -> Result<T, StoreError> {
        self.world.awake(self.process).await;
        match self.world.with(&read) {
            found if !is_of_interest(&found) => Ok(found),
            _ => self.call(None, Call::Read, move |state| Ok(read(state))).await,
        }
    }
}

impl Index for Link {
    fn put(&self, list: u64, key: u64, entry: Arc<[u8]>) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(self.call(None, Call::Write { is_new: false, is_large: false }, move |state| {
            state.database.index.insert((list, key), Bytes::copy_from_slice(&entry));
            Ok(())
        }))
    }

    fn delete(&self, _: u64, _: u64) -> BoxFuture<'_, Result<(), StoreError>> {
        unreachable!("no schedule erases a caller, or has what an earlier release stored")
    }

    fn scan(&self, list: u64, _cursor: u64) -> BoxFuture<'_, Result<Page, StoreError>> {
        let scan = move |state: &mut State| {
            let entries = state.database.index.range((list, 0)..=(list, u64::MAX));
            Page::new(entries.map(|(_, entry)| entry.clone()).collect(), None)
        };
        Box::pin(self.look(scan, |page| !page.entries.is_empty()))
    }

    fn records(&self, _: Option<Bytes>) -> BoxFuture<'_, Result<RecordPage, StoreError>> {
        unreachable!("no schedule erases a caller")
    }
}

impl TransactionalStore for Link {
    fn begin(
        &self,
        hold: Option<Hold>,
        lease: Duration,
    ) -> BoxFuture<'_, Result<Begun, StoreError>> {
        let (link, key) = (self.clone(), hold.as_ref().and_then(|hold| key_of(hold.id)));
        Box::pin(self.call(key, Call::Transaction, move |state| {
            Ok(match state.database.begin(state.now, hold.as_ref(), lease) {
                Began::Open(number) => {
                    let (link, effects) = (link.clone(), Effects::default());
                    Begun::Open(Box::new(Connection { link, key, number, effects }))
                }
                Began::Locked => Begun::Locked,
                Began::Found(entry) => Begun::Found(entry),
            })
        }))
    }
}

/// What a handler has written in its transaction. `Tx` derefs through the box.
pub(super) type Effects = Box<Vec<Effect>>;

struct Connection {
    link: Link,
    key: Option<usize>,
    number: usize,
    effects: Effects,
}

impl Transaction for Connection {
    fn handle(&self) -> &dyn Any {
        &self.effects
    }

    fn handle_mut(&mut self) -> &mut dyn Any {
        &mut self.effects
    }

    fn commit(
        self: Box<Self>,
        record: Option<Commit>,
    ) -> BoxFuture<'static, Result<(), StoreError>> {
        let (link, key) = (self.link.clone(), self.key);
        // The connection travels with the call, so a commit that arrives late still counts.
        let connection = self;
        let commit = move |state: &mut State| {
            let commit = |database: &mut Database, now| {
                database.commit(now, connection.number, record.as_ref())
            };
            match record.as_ref().map(|commit| &commit.what) {
                Some(Committed::Checkpoint(it)) => {
                    connection.link.world.noting(state, it.id, commit)?
                }
                Some(Committed::Record { id, record, .. }) => {
                    commit(&mut state.database, state.now)?;
                    note_write(state, *id, record);
                }
                None => commit(&mut state.database, state.now)?,
            }
            if !record.as_ref().is_some_and(|record| record.undo_writes) {
                state.history.effects.extend(connection.effects.iter());
            }
            Ok(())
        };
        Box::pin(async move { link.call(key, Call::Transaction, commit).await })
    }

    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), StoreError>> {
        let number = self.number;
        let roll_back = move |state: &mut State| {
            state.database.roll_back(number);
            Ok(())
        };
        Box::pin(async move { self.link.call(self.key, Call::Transaction, roll_back).await })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.link.world.close(self.link.process, self.number);
    }
}
