//! The Redis store: one key for each record, so every call is atomic and needs only one node.
//!
//! A command passes from the `router`, which knows the primary of each key, through that `node` to
//! one of its `link`s, which sends it in a `batch`. A batch of writes then waits for the `replicas`.

mod address;
mod batch;
mod census;
mod checks;
mod cluster;
mod connection;
mod dial;
mod errors;
mod index;
mod link;
mod merge;
mod node;
mod operations;
mod options;
mod replicas;
mod router;
mod scan;
mod scripts;
mod sentinel;
mod shard;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use redis::{Cmd, FromRedisValue, RedisError, ToRedisArgs, Value, aio::ConnectionLike};
use tokio::sync::Semaphore;

pub use self::options::RedisOptions;
use self::{
    address::Address,
    batch::Reply,
    errors::Failure,
    node::{Lane, Request},
    router::Router,
    scripts::{Lua, READ, READ_PRIMARY, REMOVE, REWRITE, WRITE, WRITE_IF_ROOM},
};
use super::{
    Admission, Condition, Entry, Index, Operations, Priority, Put, Source, Store, StoreError, Write,
};
use crate::{
    background::Singleton,
    identity::RecordId,
    record::millis,
    store::connect_error::{self, ConnectError},
};

const PREFIX: &[u8; 12] = b"idempotency:";
/// A larger record travels on a connection of its own, so that claims do not wait behind it.
const LARGEST_SMALL_RECORD: usize = 8 << 10;
/// About how many bytes a command has beside its record.
const COMMAND_BYTES: usize = 128;
/// How many calls an overloaded cluster gets at once from one instance. Without a limit, they would all time
/// out, and their retries would keep it overloaded.
const LEAST_CALLS: usize = 24;

/// A store in Redis 7 or later, or in Valkey. Clones share their connections.
///
/// A first request costs two round trips and a replay one. Each write also waits for the replicas
/// that could take over from the primary, so that a failover loses no record.
#[derive(Clone)]
pub struct RedisStore {
    router: Arc<Router>,
    /// One script may write to several keys. The checks at start-up find out.
    merges: Arc<AtomicBool>,
    sweeper: Arc<Singleton>,
    limits: Arc<Limits>,
}

/// These apply only where a script cannot reach every key, so that one call takes several commands.
struct Limits {
    admission: Admission,
    /// One for each read that listings may have under way.
    listing_turns: Semaphore,
}

impl RedisStore {
    /// Connects, and checks that the server is recent enough and lets this user keep records.
    ///
    /// | Deployment | URL |
    /// |---|---|
    /// | One server | `redis://[user:password@]host[:port][/db]` |
    /// | Sentinel | `redis+sentinel://[user:password@]host[:port],host[:port]/service[/db]` |
    /// | Cluster | `redis+cluster://[user:password@]host[:port],host[:port]` |
    ///
    /// A handler starts, and its response leaves, only once every replica that could take over has
    /// its record. `?replicas=N` waits for that many instead, and `0` for none. The query also takes
    /// `sentinel_username` and `sentinel_password`.
    ///
    /// With the `tls` or `tls-ring` feature, `rediss` in place of `redis` uses TLS. The query may
    /// give PEM files as `cacert`, `cert` and `key`, and `#insecure` at the end skips verifying the
    /// server. Unless the process has a rustls provider, the first TLS connection installs
    /// aws-lc-rs, or ring with `tls-ring` alone.
    ///
    /// It fails if the server shows a `maxmemory` and a policy that evicts, since a handler whose
    /// record is evicted runs again. `?allow_eviction=true` accepts that.
    pub async fn connect(url: &str) -> Result<Self, ConnectError> {
        let address = Address::parse(url).map_err(|cause| ConnectError::new("Redis", &cause))?;
        if address.tls.as_ref().is_some_and(|tls| tls.insecure) {
            tracing::warn!(
                "the Redis URL ends in #insecure, so the server's certificate is not verified; \
                 give its authority as cacert instead"
            );
        }
        Self::open(address).await
    }

    /// Uses a connection that the app already has, after the checks of [`connect`](Self::connect).
    ///
    /// Reconnecting is then up to that connection, and lease renewals share it with large
    /// responses. Writes wait for the replicas on it too, which holds up the app's own commands. It
    /// fails for a cluster's client, unless [`RedisOptions::replicas`] turns that wait off. The
    /// `ConnectionManager` of redis-rs stays on a primary that was demoted, so prefer `connect`
    /// where failovers happen.
    pub async fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Result<Self, ConnectError> {
        Self::from_connection_with(connection, RedisOptions::default()).await
    }

    /// As [`from_connection`](Self::from_connection), with the settings that a URL has in its query.
    pub async fn from_connection_with(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
        options: RedisOptions,
    ) -> Result<Self, ConnectError> {
        Self::open(Address::of_connection(Arc::new(connection), options)).await
    }

    async fn open(address: Address) -> Result<Self, ConnectError> {
        let router = connect_error::in_time("Redis", Router::connect(address)).await?;
        let sweeper = Arc::new(Singleton::new("redis_sweep"));
        let limits = Arc::new(Limits {
            admission: Admission::elastic(LEAST_CALLS),
            listing_turns: Semaphore::new(operations::MOST_LISTING_READS),
        });
        Self { router: Arc::new(router), merges: Arc::default(), sweeper, limits }.checked().await
    }

    async fn send(&self, key: &[u8], request: Request<'_>) -> Result<Reply, Failure> {
        let reply = self.router.send(key, &request).await?;
        Ok(Reply { value: reply.value.extract_error()?, ..reply })
    }

    /// Sends a small command that waits for no replica to the primary of `key`.
    async fn ask(&self, key: &[u8], question: Cmd) -> Result<Reply, Failure> {
        let command = &|| question.clone();
        self.send(key, Request { lane: Lane::Plain, size: COMMAND_BYTES, command }).await
    }

    /// Runs a script on one key or more. Its `arguments` have about `size` bytes.
    async fn run(
        &self,
        lua: &Lua,
        keys: &[&[u8]],
        mut lane: Lane,
        size: usize,
        arguments: impl ToRedisArgs + Send + Sync,
    ) -> Result<Reply, Failure> {
        let size = size + COMMAND_BYTES;
        // A large record is not risked on a server that may have forgotten the script.
        let mut by_hash = lane != Lane::Bulk;
        loop {
            let (verb, script) =
                if by_hash { ("EVALSHA", &*lua.hash) } else { ("EVAL", &*lua.source) };
            let command = &|| {
                let mut command = Cmd::with_capacity(8, size + script.len());
                command.arg(verb).arg(script).arg(keys.len()).arg(keys).arg(&arguments);
                command
            };
            match self.send(keys[0], Request { lane, size, command }).await {
                Err(failure) if by_hash && failure.code() == Some("NOSCRIPT") => by_hash = false,
                // A service that looks like one server has been split into shards since start-up.
                Err(failure) if lane == Lane::Merged && failure.code() == Some("CROSSSLOT") => {
                    self.merges.store(false, Relaxed);
                }
                reply => return reply,
            }
            if lane == Lane::Merged {
                lane = Lane::Small;
            }
        }
    }

    /// Replies as [`WRITE`] does, by the cheapest command that does its work.
    async fn send_write(&self, put: Put<'_>, lane: Lane) -> Result<Reply, Failure> {
        let (key, record, lifetime) = (key(put.id), &**put.record, millis(put.lifetime));
        let is_new = put.priority == Priority::New;
        if is_new && put.condition == Condition::Absent {
            let size = record.len() + COMMAND_BYTES;
            let command = &|| {
                let mut set = Cmd::with_capacity(7, size);
                set.arg("SET").arg(&key).arg(record).arg("NX").arg("GET").arg("PX").arg(lifetime);
                set
            };
            return self.send(&key, Request { lane, size, command }).await;
        }
        let lua: &Lua = if is_new { &WRITE_IF_ROOM } else { &WRITE };
        let (kind, prefix) = scripts::condition(put.condition);
        let size = prefix.len() + record.len();
        self.run(lua, &[&key], lane, size, (kind, prefix, record, lifetime)).await
    }

    /// Waits until the replicas have a `record` that an earlier send of the same write left.
    async fn confirm(&self, id: RecordId, lane: Lane, record: &[u8]) -> Result<(), Failure> {
        let lane = if lane == Lane::Merged { Lane::Small } else { lane };
        match self.run(&REWRITE, &[&key(id)], lane, record.len(), record).await {
            Ok(Reply { value: Value::Int(1), confirmed: true }) => Ok(()),
            // Even a refusal leaves that record on the primary.
            _ => Err(Failure::Unconfirmed),
        }
    }
}

/// The id stays binary: as text it would push every key into a larger allocation.
fn key(id: RecordId) -> [u8; 28] {
    let mut key = [0; 28];
    let (prefix, rest) = key.split_at_mut(PREFIX.len());
    prefix.copy_from_slice(PREFIX);
    rest.copy_from_slice(id.as_bytes());
    key
}

fn parse<T: FromRedisValue>(reply: Reply) -> Result<T, Failure> {
    Ok(T::from_redis_value(reply.value).map_err(RedisError::from)?)
}

impl Store for RedisStore {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        let lane = match put.priority {
            _ if put.record.len() > LARGEST_SMALL_RECORD => Lane::Bulk,
            Priority::New => Lane::Claim,
            Priority::Renewal => Lane::Renewal,
            _ if self.merges.load(Relaxed) => Lane::Merged,
            _ => Lane::Small,
        };
        let found = match self.send_write(put, lane).await {
            Ok(reply @ Reply { value: Value::Nil, .. }) => {
                reply.confirmed()?;
                return Ok(Write::Done);
            }
            Ok(Reply { value: Value::Int(0), .. }) => None,
            Ok(reply) => Some(Bytes::from(parse::<Vec<u8>>(reply)?)),
            // A full server refuses a write before it looks at the key, but replays must go on.
            Err(full) if full.code() == Some("OOM") => {
                let live = Box::pin(self.read(put.id, Source::Primary)).await?.map(|it| it.record);
                if put.condition.is_met_by(live.as_deref()) {
                    return Err(StoreError::Full);
                }
                live
            }
            Err(failure) => return Err(failure.into()),
        };
        // The engine takes its own bytes for success.
        if self.router.waits_for_replicas() && found.as_deref() == Some(&**put.record) {
            Box::pin(self.confirm(put.id, lane, put.record)).await?;
        }
        Ok(found.map_or(Write::Missing, Write::Blocked))
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        let lua: &Lua = match source {
            Source::Any => &READ,
            Source::Primary => &READ_PRIMARY,
        };
        let held: Option<(Vec<u8>, i64)> =
            parse(self.run(lua, &[&key(id)], Lane::Plain, 0, None::<u8>).await?)?;
        // -1 is a key that someone made permanent. Its lease then never ends.
        let remaining =
            |millis: i64| millis.try_into().map_or(Duration::MAX, Duration::from_millis);
        Ok(held.map(|(record, millis)| Entry::new(record, remaining(millis))))
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        let reply = self.run(&REMOVE, &[&key(id)], Lane::Small, prefix.len(), prefix).await?;
        Ok(parse(reply.confirmed()?)?)
    }

    fn withholds_unstored_responses(&self) -> bool {
        self.router.waits_for_replicas()
    }

    fn admission(&self) -> Option<&Admission> {
        (!self.merges.load(Relaxed)).then_some(&self.limits.admission)
    }

    fn index(&self) -> Option<&dyn Index> {
        Some(self)
    }

    fn operations(&self) -> Option<&dyn Operations> {
        Some(self)
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
