//! The outbox of `docs/transactions.md`.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use axum::Json;
use idem_runtime::{Failure, Outcome, Refusal, Saga, Steps, idempotent, sqlite::Tx};
use serde::{Deserialize, Serialize};
use sqlx::SqliteConnection;
use uuid::Uuid;

#[derive(Serialize, Deserialize)]
struct NewOrder {
    item: String,
}

impl Saga for NewOrder {
    const NAME: &'static str = "new order";
    type State = Broker;
    type Answer = i64;

    async fn run(&self, _: &Broker, steps: &mut Steps) -> Result<Outcome<i64>, Failure> {
        let insert = async move |tx: &mut Tx| insert_order(tx, self).await;
        Ok(Outcome::Finished(steps.commit("order", insert).await?))
    }

    async fn then(&self, broker: &Broker, steps: &mut Steps) -> Result<(), Failure> {
        let id = steps.recorded::<i64>("order").await.ok_or("It has no order.")?;
        Ok(steps.run("publish", async move |key| broker.publish(key, id).await).await?)
    }

    async fn undo(&self, _: &Broker, steps: &mut Steps) -> Result<(), Failure> {
        let Some(id) = steps.recorded::<i64>("order").await else { return Ok(()) };
        Ok(steps.commit("cancel", async move |tx: &mut Tx| cancel_order(tx, id).await).await?)
    }
}

#[idempotent(scope = "global")]
async fn place_order(steps: Steps, Json(order): Json<NewOrder>) -> Result<Json<i64>, Refusal> {
    steps.start(order).await.map(Json)
}

async fn insert_order(db: &mut SqliteConnection, order: &NewOrder) -> sqlx::Result<i64> {
    let insert = sqlx::query("INSERT INTO orders (item) VALUES (?)");
    Ok(insert.bind(order.item.clone()).execute(db).await?.last_insert_rowid())
}

async fn cancel_order(db: &mut SqliteConnection, id: i64) -> sqlx::Result<()> {
    sqlx::query("DELETE FROM orders WHERE id = ?").bind(id).execute(db).await.map(drop)
}

/// Notes the id and the order of each message that it takes.
#[derive(Clone, Default)]
struct Broker {
    messages: Arc<Mutex<Vec<(Uuid, i64)>>>,
    is_down: Arc<AtomicBool>,
    has_refused: Arc<AtomicBool>,
}

impl Broker {
    async fn publish(&self, message_id: Uuid, order: i64) -> io::Result<()> {
        if self.is_down.load(SeqCst) {
            self.has_refused.store(true, SeqCst);
            return Err(io::Error::other("the broker is down"));
        }
        self.messages.lock().unwrap().push((message_id, order));
        Ok(())
    }
}

mod tests {
    use axum::{Router, body::Body, http::Request, routing::post};
    use idem_runtime::{
        Idempotency, SqliteStore,
        testing::{TestSteps, crash_at_each_point, fail_each_step},
    };
    use idem_tests::eventually;
    use sqlx::{Executor, Sqlite, SqlitePool};
    use tower::ServiceExt;

    use super::*;
    use crate::harness::{Backend, Kind, pool_of};

    struct Shop {
        router: Router,
        idempotency: Idempotency,
        pool: SqlitePool,
        broker: Broker,
        _backend: Backend,
    }

    impl Shop {
        async fn open() -> Self {
            let (backend, broker) = (Backend::start(Kind::Sqlite).await, Broker::default());
            let pool = pool_of::<Sqlite>(2, &backend.url);
            pool.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)").await.unwrap();
            let store = SqliteStore::new(pool.clone());
            store.migrate().await.unwrap();
            let idempotency = Idempotency::new(store).saga::<NewOrder>(broker.clone());
            let router = Router::new().route("/", post(place_order)).layer(idempotency.clone());
            Self { router, idempotency, pool, broker, _backend: backend }
        }

        /// The orders in the table, and those that a consumer hears of if it skips a repeated id.
        async fn books(&self) -> (Vec<i64>, Vec<i64>) {
            let select = sqlx::query_scalar("SELECT id FROM orders");
            let orders: Vec<i64> = select.fetch_all(&self.pool).await.unwrap();
            let mut messages = self.broker.messages.lock().unwrap().clone();
            messages.dedup();
            (orders, messages.into_iter().map(|(_, order)| order).collect())
        }

        async fn wait_for_a_message(&self) {
            let first = async || self.broker.messages.lock().unwrap().first().copied();
            eventually("a message is published", first).await;
        }
    }

    fn request() -> Request<Body> {
        let request = Request::post("/").header("content-type", "application/json");
        request.header("idempotency-key", "1").body(Body::from(r#"{"item":"tea"}"#)).unwrap()
    }

    #[tokio::test]
    async fn an_order_is_published_wherever_it_crashes_although_its_client_never_retries() {
        let points = crash_at_each_point(async |crash| {
            let shop = Shop::open().await;
            crash.interrupt(&shop.router, request()).await;
            shop.wait_for_a_message().await;
            assert_eq!(shop.books().await, (vec![1], vec![1]), "{crash}");
        });
        assert_eq!(points.await, 2 * ["order", "publish"].len());
    }

    #[tokio::test]
    async fn an_order_that_does_not_commit_is_not_published() {
        let failures = fail_each_step(async |failing| {
            let shop = Shop::open().await;
            let status = failing.send(&shop.router, request()).await.status().as_u16();
            let has_no_order = failing.to_string().starts_with(r#""order""#);
            let (expected, ids) = if has_no_order { (410, vec![]) } else { (200, vec![1_i64]) };
            assert_eq!((status, shop.books().await), (expected, (ids.clone(), ids)), "{failing}");
        });
        assert_eq!(failures.await, 2 * ["order", "publish"].len());
    }

    #[tokio::test]
    async fn a_broker_that_is_down_delays_the_message_and_not_the_client() {
        let shop = Shop::open().await;
        shop.broker.is_down.store(true, SeqCst);
        assert_eq!(shop.router.clone().oneshot(request()).await.unwrap().status(), 200);
        let has_refused = async || shop.broker.has_refused.load(SeqCst).then_some(());
        eventually("the broker has refused the message", has_refused).await;

        shop.broker.is_down.store(false, SeqCst);
        shop.wait_for_a_message().await;
        assert_eq!(shop.books().await, (vec![1], vec![1]));
    }

    #[tokio::test]
    async fn the_undo_cancels_an_order_that_has_committed() {
        let shop = Shop::open().await;
        shop.pool.execute("INSERT INTO orders VALUES (1, 'tea'), (2, 'jam')").await.unwrap();
        let steps = TestSteps::on(&shop.idempotency).with("order", 1);
        steps.undo(NewOrder { item: "tea".into() }, shop.broker.clone()).await.unwrap();
        assert_eq!(shop.books().await.0, [2]);
    }
}
