//! Sends the commands of concurrent requests as one pipeline, and replaces a bad connection.
//!
//! A round trip costs both sides far more in system calls than a command does in work. redis-rs
//! would flush nearly every command alone, since tokio runs the task that was woken last first.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{
    Cmd, Pipeline, RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection},
};
use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::sleep,
};

use super::{Failure, address::Address, dial::Dialer};

const LARGEST_BATCH: usize = 256;
/// A connection counts as dead when a batch has waited this long and its callers have given up.
const STALL: Duration = Duration::from_millis(500);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);

type Reply = oneshot::Sender<Result<Value, Failure>>;
type Queue = mpsc::UnboundedReceiver<(Cmd, Reply)>;

/// The queue is bounded by the requests in flight: a command whose caller has left is dropped.
#[derive(Clone)]
pub(super) struct Batcher(mpsc::UnboundedSender<(Cmd, Reply)>);

impl Batcher {
    pub(super) async fn connect(address: Address) -> RedisResult<Self> {
        let mut dialer = Dialer::new(address);
        let mut connection = dialer.connect().await?;
        let (sender, mut queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut batch = Vec::new();
            loop {
                tokio::select! {
                    () = serve(connection, &mut queue, &mut batch) => {}
                    () = dialer.primary_moved() => {}
                }
                let Some(next) = redial(&mut dialer, &mut queue, &mut batch).await else { return };
                connection = next;
            }
        });
        Ok(Self(sender))
    }

    pub(super) async fn send(&self, command: Cmd) -> Result<Value, Failure> {
        let lost = |what| redis::RedisError::from(io::Error::other(what));
        let (reply, replied) = oneshot::channel();
        let queued = self.0.send((command, reply));
        queued.map_err(|_| Failure::NotSent(lost("the runtime that connected has shut down")))?;
        replied.await.map_err(|_| lost("the connection was dropped"))?
    }
}

/// Returns when the connection has gone bad, or the store was dropped.
async fn serve(
    connection: MultiplexedConnection,
    queue: &mut Queue,
    batch: &mut Vec<(Cmd, Reply)>,
) {
    let mut in_flight = FuturesUnordered::new();
    loop {
        if !batch.is_empty() {
            // Requests that are ready to run get to add their commands. No timer is involved.
            yield_now().await;
            let room = LARGEST_BATCH.saturating_sub(batch.len());
            batch.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(room));
            in_flight.push(exchange(connection.clone(), std::mem::take(batch)));
        }
        tokio::select! {
            biased;
            Some(sound) = in_flight.next() => if !sound { return },
            received = queue.recv_many(batch, LARGEST_BATCH) => if received == 0 { return },
        }
    }
}

/// Says whether the connection is still sound.
async fn exchange(mut connection: MultiplexedConnection, batch: Vec<(Cmd, Reply)>) -> bool {
    let mut pipeline = Pipeline::with_capacity(batch.len());
    let mut replies = Vec::with_capacity(batch.len());
    for (command, reply) in batch.into_iter().filter(|(_, reply)| !reply.is_closed()) {
        pipeline.add_command(command);
        replies.push(reply);
    }
    let count = replies.len();
    if count == 0 {
        return true;
    }
    let stalled = async {
        sleep(STALL).await;
        for reply in &mut replies {
            reply.closed().await;
        }
    };
    let answered = tokio::select! {
        biased;
        answered = connection.req_packed_commands(&pipeline, 0, count) => answered,
        () = stalled => return false,
    };
    match answered {
        Ok(values) => {
            let sound = !values.iter().any(is_from_replica);
            for (reply, value) in replies.into_iter().zip(values) {
                let _ = reply.send(Ok(value));
            }
            sound
        }
        Err(error) => {
            fail(replies, &Failure::Sent(error));
            false
        }
    }
}

/// After a failover, the same address or the sentinels may lead to the new primary.
fn is_from_replica(value: &Value) -> bool {
    matches!(value, Value::ServerError(error) if matches!(error.code(), "READONLY" | "MASTERDOWN"))
}

/// Connects again once there is something to send. `None` if the store was dropped.
async fn redial(
    dialer: &mut Dialer,
    queue: &mut Queue,
    batch: &mut Vec<(Cmd, Reply)>,
) -> Option<MultiplexedConnection> {
    loop {
        if batch.is_empty() {
            batch.push(queue.recv().await?);
        }
        match dialer.connect().await {
            Ok(connection) => return Some(connection),
            Err(error) => {
                batch.extend(std::iter::from_fn(|| queue.try_recv().ok()));
                fail(batch.drain(..).map(|(_, reply)| reply), &Failure::NotSent(error));
                sleep(REDIAL_PAUSE).await;
            }
        }
    }
}

fn fail(replies: impl IntoIterator<Item = Reply>, failure: &Failure) {
    for reply in replies {
        let _ = reply.send(Err(failure.clone()));
    }
}
