//! A connection that refuses or delays the steps that a test chooses.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use idem_runtime::{RedisOptions, RedisStore, store::operations::OperationId};
use idem_tests::Redis;
use redis::{
    Arg, Cmd, Pipeline, RedisFuture, RedisResult, Value, aio::ConnectionLike, cluster_routing::Slot,
};

use super::middle_of;

pub enum Fault {
    Refuse,
    Delay(Duration),
}

/// A command on its way to the server.
pub struct Command<'a>(Vec<&'a [u8]>);

impl Command<'_> {
    pub fn is(&self, step: &str) -> bool {
        self.0.windows(2).any(|pair| pair == [b"step", step.as_bytes()])
    }

    pub fn is_about(&self, id: OperationId) -> bool {
        self.0.iter().any(|argument| argument.starts_with(id.key.as_bytes()))
    }

    /// Whether it goes to this part of the index.
    pub fn goes_to(&self, part: u16) -> bool {
        self.0.get(3).is_some_and(|key| Slot::for_key(key) == middle_of(part))
    }
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Counts the event if it has happened, and says whether it has.
    pub fn count(&self, has_happened: bool) -> bool {
        self.0.fetch_add(has_happened.into(), Relaxed);
        has_happened
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

type Rule = dyn Fn(&Command) -> Option<Fault> + Send + Sync;

#[derive(Clone)]
struct Faulty<C> {
    connection: C,
    rule: Arc<Rule>,
}

/// A store that takes its steps one by one, as on a cluster, and asks `rule` about each.
pub async fn faulty(
    redis: &Redis,
    replicas: u16,
    rule: impl Fn(&Command) -> Option<Fault> + Send + Sync + 'static,
) -> RedisStore {
    let connection = Faulty { connection: redis.connection().await.unwrap(), rule: Arc::new(rule) };
    let options = RedisOptions::default().replicas(replicas);
    RedisStore::from_connection_with(connection, options).await.unwrap()
}

pub async fn refusing(
    redis: &Redis,
    is_refused: impl Fn(&Command) -> bool + Send + Sync + 'static,
) -> RedisStore {
    faulty(redis, 0, move |command| is_refused(command).then_some(Fault::Refuse)).await
}

async fn apply(rule: &Rule, command: &Cmd) -> RedisResult<()> {
    let bytes = |argument| if let Arg::Simple(bytes) = argument { Some(bytes) } else { None };
    let fault = rule(&Command(command.args_iter().filter_map(bytes).collect()));
    match fault {
        Some(Fault::Refuse) => return Err(io::Error::other("the shard is down").into()),
        Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
        None => {}
    }
    Ok(())
}

impl<C: ConnectionLike + Send> ConnectionLike for Faulty<C> {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async move {
            apply(&*self.rule, command).await?;
            self.connection.req_packed_command(command).await
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(async move {
            for command in Vec::from_iter(pipeline.cmd_iter()) {
                apply(&*self.rule, command).await?;
            }
            self.connection.req_packed_commands(pipeline, offset, count).await
        })
    }

    fn get_db(&self) -> i64 {
        self.connection.get_db()
    }
}
