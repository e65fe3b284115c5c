//! One connection to one server: it is opened on first use, and replaced when it goes bad.
//!
//! - A link holds at most [`WINDOW`] bytes, queued or in flight. Further callers wait in line and
//!   have built no command yet, so one that leaves costs nothing.
//! - Only the oldest batch in flight is timed, from the moment that the one before it was answered.
//!   So a connection that is making progress is kept, however long its queue.
//! - But a connection that is busy with replies that nobody waits for is replaced. Their retries would
//!   queue behind them and time out in turn, for ever.
//! - A link sends a command once at most. Resending is up to the engine.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesOrdered};
use parking_lot::Mutex;
use redis::{Cmd, RedisResult, Value};
use tokio::{
    sync::{Notify, Semaphore, mpsc, oneshot},
    task::yield_now,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    address::{Address, Endpoint},
    batch::{self, BRIEF_WAIT, Batch, Caller, Job, Packing, Queue, REPLICA_TIMEOUT, Reply},
    connection::Connection,
    dial,
    errors::Failure,
};
use crate::background::{Backoff, Singleton};

const WINDOW: u32 = 2 << 20;
/// A batch is given the time to travel at this many bytes a second, before the limits below count.
const SLOWEST_RATE: f64 = 250_000.0;
/// A connection is dead when a batch has waited this long and its callers have given up.
const STALL: Duration = Duration::from_millis(500);
/// It is also dead after this long if they have not. The limit grows while no batch is answered,
/// so that a large reply on a slow network gets through in the end.
const SILENCE: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(80));
const REDIAL: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));

/// What the links to one server share.
pub(super) struct Server {
    pub(super) address: Arc<Address>,
    pub(super) endpoint: Endpoint,
    /// How many of its replicas must have a write, by the last count.
    pub(super) counted_replicas: AtomicU16,
    /// Set when too few of them confirm a write.
    pub(super) is_short: AtomicBool,
    /// Cancelled when another server has taken its place.
    pub(super) retired: CancellationToken,
    /// Counts the signs of a failover, such as a batch that it refused as a replica. Each makes all
    /// its links connect again, since the same name may now lead to the new primary.
    pub(super) demotions: AtomicUsize,
    /// Asks the router to look at the topology again.
    pub(super) trouble: Arc<Notify>,
}

impl Server {
    /// How many replicas must have a write now.
    pub(super) fn replicas(&self) -> u16 {
        self.address.options.replicas.unwrap_or_else(|| self.counted_replicas.load(Relaxed))
    }

    /// How long one `WAIT` may block a connection.
    pub(super) fn longest_wait(&self) -> Duration {
        if self.address.lent.is_some() { BRIEF_WAIT } else { REPLICA_TIMEOUT }
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let Self { address, endpoint, .. } = self;
        Ok(match &address.lent {
            Some(connection) => Arc::clone(connection),
            None => {
                Arc::new(dial::open(address, endpoint, &address.login, address.database).await?)
            }
        })
    }
}

/// What a link does about replicas.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Replication {
    Ignore,
    /// While there are replicas, each batch ends in `WAIT`. That blocks the connection, so no batch
    /// is sent behind it.
    Wait,
    /// The same, and after a `WAIT` falls short, commands are refused until the replicas are back.
    WaitOrRefuse,
}

pub(super) struct Link {
    server: Arc<Server>,
    replication: Replication,
    window: Arc<Semaphore>,
    queue: Mutex<mpsc::UnboundedSender<Job>>,
    task: Singleton,
    connections: Arc<AtomicUsize>,
}

impl Link {
    pub(super) fn new(server: Arc<Server>, replication: Replication) -> Self {
        Self {
            server,
            replication,
            window: Arc::new(Semaphore::new(WINDOW as usize)),
            queue: Mutex::new(mpsc::unbounded_channel().0),
            task: Singleton::new("redis_connection"),
            connections: Arc::default(),
        }
    }

    /// How many connections it has opened so far.
    pub(super) fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// Sends a command of about `size` bytes.
    pub(super) async fn send(
        &self,
        size: usize,
        packing: Packing,
        command: impl FnOnce() -> Cmd,
    ) -> Result<Reply, Failure> {
        let closed = || Failure::not_sent("the connection has been closed");
        let share = u32::try_from(size).unwrap_or(WINDOW).min(WINDOW);
        let bytes =
            Arc::clone(&self.window).acquire_many_owned(share).await.map_err(|_| closed())?;
        let (reply, replied) = oneshot::channel();
        if !self.enqueue(Job { command: command(), caller: Caller { reply, packing, bytes } }) {
            return Err(closed());
        }
        replied.await.map_err(|_| Failure::lost("the connection was dropped"))?
    }

    /// The task ends with its runtime. The next caller then starts another on its own.
    fn enqueue(&self, job: Job) -> bool {
        let mut queue = self.queue.lock();
        if queue.is_closed() && !self.server.retired.is_cancelled() {
            self.task.ensure(|| {
                let (sender, receiver) = mpsc::unbounded_channel();
                *queue = sender;
                let (server, replication) = (Arc::clone(&self.server), self.replication);
                let (queue, connections) = (Queue::new(receiver), Arc::clone(&self.connections));
                Driver { server, replication, queue, silence: SILENCE, connections }.run()
            });
        }
        queue.send(job).is_ok()
    }
}

/// The task behind a link.
struct Driver {
    server: Arc<Server>,
    replication: Replication,
    queue: Queue,
    silence: Backoff,
    connections: Arc<AtomicUsize>,
}

impl Driver {
    async fn run(mut self) {
        let retired = self.server.retired.clone();
        retired.run_until_cancelled(self.connect_and_serve()).await;
        self.queue.fail_all(&Failure::not_sent("the server is no longer the primary"));
    }

    async fn connect_and_serve(&mut self) {
        let mut redial = REDIAL;
        while self.queue.ready().await {
            match self.server.connect().await {
                Ok(connection) => {
                    self.connections.fetch_add(1, Relaxed);
                    redial = REDIAL;
                    self.serve(connection).await;
                    self.server.trouble.notify_one();
                }
                Err(error) => {
                    self.queue.fail_all(&Failure::NotSent(error));
                    self.server.trouble.notify_one();
                    sleep(redial.pause()).await;
                }
            }
        }
    }

    /// Returns when the connection has gone bad, or the link was dropped.
    async fn serve(&mut self, connection: Connection) {
        let demotions = self.server.demotions.load(Relaxed);
        let (mut sent, mut answers) = (VecDeque::<Batch>::new(), FuturesOrdered::new());
        let (mut oldest_since, mut silence) = (Instant::now(), self.silence.pause());
        loop {
            // Batches in flight are seen to their end, or their refusals would turn into doubts.
            let demoted = self.server.demotions.load(Relaxed) != demotions;
            if demoted && sent.is_empty() {
                return;
            }
            let may_send = !demoted && sent.back().is_none_or(|batch| batch.replicas == 0);
            tokio::select! {
                biased;
                Some(answer) = answers.next() => {
                    let Some(batch) = sent.pop_front() else { return };
                    let values: Vec<Value> = match answer {
                        Ok(values) => values,
                        Err(error) => return batch.fail(&Failure::Sent(error)),
                    };
                    if batch.is_abandoned() && batch.sent_at.elapsed() > STALL && !sent.is_empty() {
                        return self.queue.note_stall();
                    }
                    self.queue.note_answer();
                    self.silence = SILENCE;
                    (oldest_since, silence) = (Instant::now(), self.silence.pause());
                    if values.iter().any(is_from_replica) {
                        self.server.demotions.fetch_add(1, Relaxed);
                    }
                    if !batch.answer(values) {
                        self.server.is_short.store(true, Relaxed);
                        if self.replication == Replication::WaitOrRefuse
                            && !self.refuse_until_replicated(&connection, demotions, silence).await
                        {
                            return;
                        }
                    }
                }
                () = stalled(sent.front_mut(), oldest_since, silence) => {
                    return self.queue.note_stall();
                }
                open = self.queue.ready(), if may_send => {
                    if !open {
                        return;
                    }
                    // Requests that are ready to run get to add their commands. No timer is involved.
                    yield_now().await;
                    let (replicas, wait) = (self.replicas(), self.server.longest_wait());
                    if self.server.demotions.load(Relaxed) == demotions
                        && let Some((pipeline, batch)) = self.queue.take_batch(replicas, wait)
                    {
                        if sent.is_empty() {
                            oldest_since = Instant::now();
                        }
                        sent.push_back(batch);
                        answers.push_back(connection.pipeline(pipeline));
                    }
                }
            }
        }
    }

    fn replicas(&self) -> u16 {
        if self.replication == Replication::Ignore { 0 } else { self.server.replicas() }
    }

    /// Repeats `WAIT` until enough replicas answer it, or fewer are needed, and refuses commands at
    /// once in the meantime. Says whether the connection is still of use.
    async fn refuse_until_replicated(
        &mut self,
        connection: &Connection,
        demotions: usize,
        silence: Duration,
    ) -> bool {
        let server = Arc::clone(&self.server);
        let mut replicated = pin!(async {
            while server.demotions.load(Relaxed) == demotions {
                let wait = batch::wait_for(server.replicas(), server.longest_wait());
                match timeout(silence, connection.command(wait)).await {
                    Ok(Ok(Value::Int(count))) if count < server.replicas().into() => {}
                    answer => return matches!(answer, Ok(Ok(Value::Int(_)))),
                }
                server.is_short.store(true, Relaxed);
                // This leaves a lent connection to the app for most of the time.
                sleep(REPLICA_TIMEOUT - server.longest_wait()).await;
            }
            false
        });
        loop {
            tokio::select! {
                biased;
                sound = &mut replicated => return sound,
                open = self.queue.ready() => match open {
                    true => self.queue.fail_all(&Failure::TooFewReplicas),
                    false => return false,
                },
            }
        }
    }
}

/// Returns once `batch`, the oldest in flight `since` then, shows the connection to be dead.
async fn stalled(batch: Option<&mut Batch>, since: Instant, silence: Duration) {
    let Some(batch) = batch else { return std::future::pending().await };
    let travel = Duration::from_secs_f64(batch.bytes as f64 / SLOWEST_RATE);
    let due = since + travel + if batch.replicas > 0 { REPLICA_TIMEOUT } else { Duration::ZERO };
    sleep_until(due + STALL).await;
    let _ = timeout_at(due + silence, batch.abandoned()).await;
}

fn is_from_replica(value: &Value) -> bool {
    matches!(
        value,
        Value::ServerError(error) if matches!(error.code(), "READONLY" | "MASTERDOWN" | "REDIRECT")
    )
}
