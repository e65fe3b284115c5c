//! A connection that commands are sent on: one that the store has opened, or the app's own.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use redis::{Cmd, Pipeline, RedisResult, Value, aio::ConnectionLike};

/// Clones share the connection.
pub(super) type Connection = Arc<dyn Exchange>;

pub(super) trait Exchange: Send + Sync {
    fn command(&self, command: Cmd) -> BoxFuture<'static, RedisResult<Value>>;

    fn pipeline(&self, pipeline: Pipeline) -> BoxFuture<'static, RedisResult<Vec<Value>>>;
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Exchange for C {
    fn command(&self, command: Cmd) -> BoxFuture<'static, RedisResult<Value>> {
        let mut connection = self.clone();
        Box::pin(async move { connection.req_packed_command(&command).await })
    }

    fn pipeline(&self, pipeline: Pipeline) -> BoxFuture<'static, RedisResult<Vec<Value>>> {
        let mut connection = self.clone();
        Box::pin(async move { connection.req_packed_commands(&pipeline, 0, pipeline.len()).await })
    }
}
