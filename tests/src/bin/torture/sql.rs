//! What differs between the SQL databases. A transaction leaves its mark in the table `ledger`.

macro_rules! database {
    ($name:ident, $store:ident, $tx:ty, $driver:ty, $insert:literal) => {
        pub mod $name {
            use std::sync::Arc;

            use axum::{Router, http::StatusCode, routing::post};
            use idem_runtime::{Attempt, Idempotency, Steps, idempotent, $store};
            use sqlx::Pool;

            use crate::{
                ledger::Writer,
                observed::Observed,
                sagas,
                server::{Created, Opened, Order},
                steps::{Database, Outcome, Shop},
            };

            type Tx = $tx;

            pub async fn prepare(url: &str) {
                let pool = Pool::<$driver>::connect(url).await.unwrap();
                sqlx::query("CREATE TABLE ledger (mark bigint)").execute(&pool).await.unwrap();
                pool.close().await;
            }

            pub async fn committed(url: &str) -> Vec<i64> {
                let pool = Pool::<$driver>::connect(url).await.unwrap();
                sqlx::query_scalar("SELECT mark FROM ledger").fetch_all(&pool).await.unwrap()
            }

            pub async fn open(
                url: &str,
                ledger: &Arc<Writer>,
                shop: Option<&Shop>,
            ) -> Option<Opened> {
                let store = $store::new(Pool::<$driver>::connect_lazy(url).unwrap());
                store.migrate().await.ok()?;
                let idempotency = Idempotency::new(Observed(store, Arc::clone(ledger)));
                let routes = Router::new().route("/tx", post(transact));
                Some(sagas::add::<This>((idempotency, routes), shop))
            }

            async fn mark(tx: &mut Tx, mark: i64) -> Result<(), StatusCode> {
                let inserted = sqlx::query($insert).bind(mark).execute(&mut **tx).await;
                inserted.map(drop).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
            }

            #[idempotent(scope = order.user(), lease = "1s")]
            async fn transact(
                order: Order,
                attempt: Attempt,
                mut tx: Tx,
            ) -> Result<Created, StatusCode> {
                let (status, receipt) = order.work(&attempt).await;
                mark(&mut tx, receipt.run.id).await?;
                Ok((status, receipt))
            }

            struct This;

            impl Database for This {
                async fn commit(
                    steps: &mut Steps,
                    name: &str,
                    execute: impl FnOnce() -> Outcome + Send,
                ) -> Result<Outcome, StatusCode> {
                    let step = async move |tx: &mut Tx| {
                        let outcome = execute();
                        let (Ok(value) | Err(value)) = outcome;
                        mark(tx, value.execution).await.map(|()| outcome)
                    };
                    steps.try_commit(name, step).await
                }
            }
        }
    };
}

database!(
    postgres,
    PostgresStore,
    idem_runtime::Tx,
    sqlx::Postgres,
    "INSERT INTO ledger VALUES ($1)"
);
database!(mysql, MySqlStore, idem_runtime::mysql::Tx, sqlx::MySql, "INSERT INTO ledger VALUES (?)");
database!(
    sqlite,
    SqliteStore,
    idem_runtime::sqlite::Tx,
    sqlx::Sqlite,
    "INSERT INTO ledger VALUES (?)"
);
