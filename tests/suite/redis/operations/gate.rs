//! A connection that stalls between two steps of a call, and can send them all again.

use std::sync::{Arc, Mutex};

use idem_runtime::{RedisOptions, RedisStore};
use redis::{Cmd, Pipeline, RedisFuture, Value, aio::ConnectionLike};
use tokio::sync::{Notify, Semaphore};

#[derive(Clone)]
pub struct Gate<C> {
    connection: C,
    /// One for each command that may still pass. It is closed to let them all pass.
    passes: Arc<Semaphore>,
    reached: Arc<Notify>,
    sent: Arc<Mutex<Vec<Cmd>>>,
}

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Gate<C> {
    /// A store whose first `steps` commands pass.
    pub async fn after(steps: usize, connection: &C) -> (Self, RedisStore) {
        let (passes, (reached, sent)) = (Arc::new(Semaphore::new(1000)), Default::default());
        let gate = Self { connection: connection.clone(), passes, reached, sent };
        let options = RedisOptions::default().replicas(0);
        let store = RedisStore::from_connection_with(gate.clone(), options).await.unwrap();
        gate.passes.forget_permits(usize::MAX);
        gate.passes.add_permits(steps);
        gate.sent.lock().unwrap().clear();
        (gate, store)
    }

    /// Runs `call` until it stalls, and says whether it did.
    pub async fn stalls(&self, call: impl Future) -> bool {
        tokio::select! {
            () = self.reached.notified() => true,
            _ = call => false,
        }
    }

    pub fn open(&self) {
        self.passes.close();
    }

    /// Sends each command a second time.
    pub async fn repeat(&self) {
        let sent = self.sent.lock().unwrap().clone();
        for command in sent {
            let _ = self.connection.clone().req_packed_command(&command).await;
        }
    }
}

impl<C: ConnectionLike + Send> ConnectionLike for Gate<C> {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async move {
            if self.passes.forget_permits(1) == 0 && !self.passes.is_closed() {
                self.reached.notify_one();
                let _ = self.passes.acquire().await;
            }
            self.sent.lock().unwrap().push(command.clone());
            self.connection.req_packed_command(command).await
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.connection.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.connection.get_db()
    }
}
