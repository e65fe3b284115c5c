//! What the engine does around a transaction, on a store that lends them from memory.

use std::{any::Any, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::Response,
    routing::post,
};
use futures_util::future::BoxFuture;
use idem_runtime::{
    Attempt, Idempotency, OnceError, Refusal, Store, StoreError, TxOf, idempotent,
    store::{
        Begun, Commit, Committed, Condition, Entry, Hold, Put, RecordId, Source, Transaction,
        TransactionalStore, Write,
    },
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::sleep,
};

use crate::{
    engine::scripted::{DOWN, Fault, Scripted},
    harness::{Logs, Server, Shop, User},
    steps::app::call,
};

type Tx = TxOf<()>;

const CHANGED: &str = r#"{"sku":"jam","quantity":1}"#;

/// It has one lock for all keys.
#[derive(Clone)]
struct Lending {
    records: Scripted,
    lock: Arc<Mutex<()>>,
}

struct Open {
    records: Scripted,
    /// A transaction that is only dropped keeps its lock, as it does until its connection closes.
    lock: Option<OwnedMutexGuard<()>>,
    /// No handler here writes, so there is no connection to lend.
    handle: (),
}

fn lending() -> (Scripted, Idempotency) {
    let (records, _) = Scripted::new();
    (records.clone(), Idempotency::new(Lending { records, lock: Arc::default() }))
}

impl Store for Lending {
    async fn write(&self, put: Put<'_>) -> Result<Write, StoreError> {
        self.records.write(put).await
    }

    async fn read(&self, id: RecordId, source: Source) -> Result<Option<Entry>, StoreError> {
        self.records.read(id, source).await
    }

    async fn remove(&self, id: RecordId, prefix: &[u8]) -> Result<bool, StoreError> {
        self.records.remove(id, prefix).await
    }

    fn transactions(&self) -> Option<&dyn TransactionalStore> {
        Some(self)
    }
}

impl TransactionalStore for Lending {
    fn begin(&self, hold: Option<Hold>, _: Duration) -> BoxFuture<'_, Result<Begun, StoreError>> {
        Box::pin(async move {
            let Hold { id, replaces, .. } = hold.expect("every request here has a key");
            let Ok(lock) = Arc::clone(&self.lock).try_lock_owned() else {
                return Ok(Begun::Locked);
            };
            Ok(match self.read(id, Source::Primary).await? {
                Some(entry) if Some(&entry.record) != replaces.as_ref() => Begun::Found(entry),
                _ => Begun::Open(Box::new(Open {
                    records: self.records.clone(),
                    lock: Some(lock),
                    handle: (),
                })),
            })
        })
    }
}

impl Transaction for Open {
    fn handle(&self) -> &dyn Any {
        &self.handle
    }

    fn handle_mut(&mut self) -> &mut dyn Any {
        &mut self.handle
    }

    fn commit(
        mut self: Box<Self>,
        record: Option<Commit>,
    ) -> BoxFuture<'static, Result<(), StoreError>> {
        Box::pin(async move {
            let _lock = self.lock.take();
            let Committed::Record { id, record, lifetime, replaces } = record.unwrap().what else {
                panic!("no test here has steps")
            };
            let condition =
                replaces.as_deref().map_or(Condition::Absent, Condition::AbsentOrPrefix);
            self.records.write(Put::new(id, &record, lifetime).condition(condition)).await.map(drop)
        })
    }

    fn rollback(mut self: Box<Self>) -> BoxFuture<'static, Result<(), StoreError>> {
        Box::pin(async move {
            self.lock = None;
            Ok(())
        })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        std::mem::forget(self.lock.take());
    }
}

#[idempotent]
async fn orders(
    shop: State<Shop>,
    user: User,
    attempt: Attempt,
    headers: HeaderMap,
    _: Tx,
) -> Response {
    shop.handle(&user, &attempt, &headers).await
}

#[idempotent(correction = "allow")]
async fn invalid(_: User, _: Tx) -> StatusCode {
    StatusCode::BAD_REQUEST
}

async fn serve(shop: &Shop, idempotency: Idempotency) -> Server {
    let routes = Router::new().route("/orders", post(orders)).route("/invalid", post(invalid));
    Server::start(routes.with_state(shop.clone()).layer(idempotency)).await
}

#[tokio::test]
async fn the_key_is_free_by_the_time_that_a_failure_or_a_panic_is_seen() {
    let server = serve(&Shop::default(), lending().1).await;
    server.post("/orders").status(502).await.ran(502);
    server.post("/orders").act("panic").send().await.unwrap_err();
    server.post("/orders").await.ran(201);
}

#[tokio::test]
async fn a_failure_without_an_attempt_leaves_the_key_to_a_changed_request() {
    let (_, idempotency) = lending();
    let once = |request| idempotency.once("work", 1).fingerprint(request);
    once(1).run_with_tx(async |_: Tx| Err::<u8, _>(())).await.unwrap_err();
    assert_eq!(once(2).run_with_tx(async |_: Tx| Ok::<_, ()>(2)).await, Ok(2));

    let server = serve(&Shop::default(), idempotency).await;
    server.post("/invalid").await.ran(400);
    server.post("/invalid").body(CHANGED).await.ran(400);
}

#[tokio::test]
async fn a_first_try_is_no_retry_although_the_reply_to_its_binding_was_lost() {
    let (records, idempotency) = lending();
    records.on_next(b'f', [Fault::LoseReply]);
    let server = serve(&Shop::default(), idempotency).await;
    assert_eq!(server.post("/orders").await.ran(201).json()["is_retry"], false);
    assert_eq!(records.sent(b'f').len(), 2);
}

#[tokio::test(start_paused = true)]
async fn two_overlapping_copies_that_both_fail_cleanly_leave_the_key_open_to_correction() {
    #[idempotent(correction = "allow")]
    async fn declines(_: User, _: Attempt, _: Tx) -> StatusCode {
        StatusCode::PAYMENT_REQUIRED
    }

    let (records, idempotency) = lending();
    let router = Router::new().route("/", post(declines)).layer(idempotency);
    // The second copy runs while the first waits to send its binding again.
    records.on_next(b'f', [Fault::LoseReply]);
    let (first, second) = tokio::join!(call(&router, "/", &[]), call(&router, "/", &[]));
    assert_eq!((first.0, second.0), (402, 402));
    assert_eq!(call(&router, "/?card=other", &[]).await.0, 402);
}

#[tokio::test]
async fn a_bound_key_refuses_a_changed_request_while_its_handler_runs() {
    let shop = Shop::default();
    let server = serve(&shop, lending().1).await;
    let first = server.post("/orders").act("hold").spawn();
    shop.started(1).await;
    server.post("/orders").body(CHANGED).await.refused(422, "key_reused");
    shop.open_gate();
    first.await.unwrap().ran(201);
}

#[tokio::test(start_paused = true)]
async fn a_key_stays_bound_for_its_ttl_after_a_slow_failure() {
    #[idempotent(ttl = "1m")]
    async fn fails(_: User, _: Attempt, _: Tx) -> StatusCode {
        sleep(Duration::from_secs(20)).await;
        StatusCode::BAD_GATEWAY
    }

    let router = Router::new().route("/", post(fails)).layer(lending().1);
    assert_eq!(call(&router, "/", &[]).await.0, 502);
    sleep(Duration::from_secs(59)).await;
    assert_eq!(call(&router, "/?card=other", &[]).await.0, 422);
}

#[tokio::test(start_paused = true)]
async fn a_failed_commit_is_blamed_on_the_lease_only_if_it_came_after_it() {
    for (seconds, is_blamed) in [(29, false), (31, true)] {
        let (logs, (records, idempotency)) = (Logs::capture(), lending());
        records.on_outcomes(DOWN);
        let work = idempotency.once("work", 1).run_with_tx(async move |_: Tx| {
            sleep(Duration::from_secs(seconds)).await;
            Ok::<_, ()>(())
        });
        assert_eq!(work.await, Err(OnceError::Refused(Refusal::StoreUnavailable)));
        assert_eq!(logs.text().contains("raise `lease`"), is_blamed, "{}", logs.text());
    }
}

#[tokio::test]
async fn a_logged_tx_shows_only_its_name() {
    let work =
        lending().1.once("work", 1).run_with_tx(async |tx: Tx| Ok::<_, ()>(format!("{tx:?}")));
    assert_eq!(work.await.unwrap(), "Tx { .. }");
}
