//! One call of a step of the scripts, with its keys and its arguments.

use std::{
    borrow::Cow,
    fmt::Display,
    sync::{LazyLock, atomic::Ordering::Relaxed},
};

use redis::{FromRedisValue, RedisWrite, ToRedisArgs, Value};

use super::names::{self, Part};
use crate::store::{
    Source,
    operations::OperationId,
    redis::{
        LARGEST_SMALL_RECORD, RedisStore, batch::Reply, errors::Failure, node::Lane, parse,
        scripts::Lua,
    },
};

const READS: &str = concat!(
    include_str!("lua/common.lua"),
    include_str!("lua/operation.lua"),
    include_str!("lua/index.lua"),
    include_str!("lua/reads.lua"),
);
const WRITES: &str = concat!(
    include_str!("lua/common.lua"),
    include_str!("lua/operation.lua"),
    include_str!("lua/index.lua"),
    include_str!("lua/verbs.lua"),
    include_str!("lua/writes.lua"),
);

static READ: LazyLock<Lua> = LazyLock::new(|| Lua::new("no-writes", READS));
static READ_PRIMARY: LazyLock<Lua> = LazyLock::new(|| Lua::new("allow-oom", READS));
static WRITE: LazyLock<Lua> = LazyLock::new(|| Lua::new("allow-oom", WRITES));

/// Unless it is sent at once, a call lists every key that it touches, and they are in one slot.
#[derive(Clone, Default)]
pub(super) struct Call<'a> {
    keys: Vec<Vec<u8>>,
    arguments: Vec<(&'static str, Cow<'a, [u8]>)>,
}

impl<'a> Call<'a> {
    pub(super) fn new(step: &'static str) -> Self {
        Self::default().step(step)
    }

    /// A call on the hash that has this operation.
    pub(super) fn on(step: &'static str, id: OperationId) -> Self {
        Self::new(step).keys([names::operations(id.key)]).id(id)
    }

    /// A later argument takes the place of an earlier one of the same name.
    pub(super) fn step(self, step: &'static str) -> Self {
        self.bytes("step", step.as_bytes())
    }

    pub(super) fn id(self, id: OperationId) -> Self {
        self.bytes("id", names::encode(id))
    }

    pub(super) fn keys(mut self, keys: impl IntoIterator<Item: Into<Vec<u8>>>) -> Self {
        self.keys.extend(keys.into_iter().map(Into::into));
        self
    }

    pub(super) fn bytes(mut self, name: &'static str, value: impl Into<Cow<'a, [u8]>>) -> Self {
        self.arguments.push((name, value.into()));
        self
    }

    pub(super) fn text(self, name: &'static str, value: impl Display) -> Self {
        self.bytes(name, value.to_string().into_bytes())
    }

    pub(super) fn optional(self, name: &'static str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |call, value| call.text(name, value))
    }

    pub(super) fn flag(self, name: &'static str, is_set: bool) -> Self {
        self.optional(name, is_set.then_some(""))
    }

    pub(super) async fn read<T: FromRedisValue>(
        self,
        store: &RedisStore,
        source: Source,
    ) -> Result<T, Failure> {
        parse(self.run(store, reader(source), Lane::Plain).await?)
    }

    pub(super) async fn write(self, store: &RedisStore, lane: Lane) -> Result<Reply, Failure> {
        self.run(store, &WRITE, self.lane(lane)).await
    }

    /// Reads keys of any slots. `None` means that the caller must take the steps one by one.
    pub(super) async fn read_at_once<T: FromRedisValue>(
        self,
        store: &RedisStore,
        source: Source,
    ) -> Result<Option<T>, Failure> {
        self.run_at_once(store, reader(source), Lane::Plain).await?.map(parse).transpose()
    }

    /// As [`read_at_once`](Self::read_at_once), for a write.
    pub(super) async fn write_at_once(
        self,
        store: &RedisStore,
        lane: Lane,
    ) -> Result<Option<Reply>, Failure> {
        self.run_at_once(store, &WRITE, self.lane(lane)).await
    }

    /// Adds keys that make a service refuse the call whole, if it has been split into shards.
    pub(super) fn in_any_slots(self) -> Self {
        self.keys(Part::keys_in_two_slots())
    }

    async fn run_at_once(
        &self,
        store: &RedisStore,
        lua: &Lua,
        lane: Lane,
    ) -> Result<Option<Reply>, Failure> {
        if !store.merges.load(Relaxed) {
            return Ok(None);
        }
        match self.run(store, lua, lane).await {
            Err(failure) if failure.code() == Some("CROSSSLOT") => {
                store.merges.store(false, Relaxed);
                Ok(None)
            }
            reply => Ok(Some(reply?).filter(|reply| reply.value != Value::Nil)),
        }
    }

    async fn run(&self, store: &RedisStore, lua: &Lua, lane: Lane) -> Result<Reply, Failure> {
        let keys: Vec<&[u8]> = self.keys.iter().map(Vec::as_slice).collect();
        let size = self.size() + keys.iter().map(|key| key.len()).sum::<usize>();
        store.run(lua, &keys, lane, size, self).await
    }

    fn size(&self) -> usize {
        self.arguments.iter().map(|(name, value)| name.len() + value.len()).sum()
    }

    fn lane(&self, if_small: Lane) -> Lane {
        if self.size() > LARGEST_SMALL_RECORD { Lane::Bulk } else { if_small }
    }
}

fn reader(source: Source) -> &'static Lua {
    match source {
        Source::Any => &READ,
        Source::Primary => &READ_PRIMARY,
    }
}

impl ToRedisArgs for Call<'_> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        for (name, value) in &self.arguments {
            out.write_arg(name.as_bytes());
            out.write_arg(value);
        }
    }
}
