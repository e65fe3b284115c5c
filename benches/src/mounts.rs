//! The handler, bare and behind each contender.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Idempotency, MemoryStore, Tx, idempotent};
use idempotency_kit::{IdempotencyExecutor, IdempotencyKey, IdempotencyStore};
use idempotent::{middleware::IdempotencyLayer, valkey::ValkeyStore};
use sqlx::PgPool;
use tower::layer::util::Identity;

use crate::{
    floors,
    other_sql::{mysql, sqlite},
    shop::{Created, NewOrder, User, create_order, insert},
    steps,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mount {
    Bare,
    /// Behind a layer that does nothing, which shows what axum charges for any layer.
    EmptyLayer,
    Idem,
    /// With a `ttl` of ten seconds.
    IdemBrief,
    IdemTx,
    /// With three `run` steps.
    IdemSteps,
    /// Without its URL's `replicas=0`, so that it waits for the replica.
    IdemReplicated,
    Dbos,
    Idempotent,
    IdempotencyKit,
    HashAndKeep,
    OneTrip,
    TwoTrips,
    BareTransaction,
    ReadAndInsert,
}

impl Mount {
    pub fn is_protected(self) -> bool {
        use Mount::*;
        !matches!(
            self,
            Bare | EmptyLayer | HashAndKeep | OneTrip | TwoTrips | BareTransaction | ReadAndInsert
        )
    }

    /// `store` is a URL, or empty for memory. Memory stores get room for every key of a run.
    pub async fn router(self, store: &str) -> Router {
        let idem = async || match store {
            "" => Idempotency::new(MemoryStore::with_capacity(4 << 30)),
            url => Idempotency::connect(url).await.unwrap(),
        };
        let redis =
            async || redis::Client::open(store).unwrap().get_connection_manager().await.unwrap();
        let route = match (self, store) {
            (Self::Bare, _) => post(create_order),
            (Self::EmptyLayer, _) => post(create_order).layer(Identity::new()),
            (Self::Idem, _) => post(protected).layer(idem().await),
            (Self::IdemBrief, _) => post(protected_briefly).layer(idem().await),
            (Self::IdemReplicated, url) => post(protected)
                .layer(Idempotency::connect(url.trim_end_matches("?replicas=0")).await.unwrap()),
            (Self::IdemSteps, _) => post(steps::with_idem).layer(idem().await),
            (Self::Dbos, url) => steps::with_dbos(url).await,
            (Self::IdemTx, url) if url.starts_with("mysql") => {
                post(mysql::protected).layer(idem().await)
            }
            (Self::IdemTx, url) if url.starts_with("sqlite") => {
                post(sqlite::protected).layer(idem().await)
            }
            (Self::IdemTx, _) => post(protected_transaction).layer(idem().await),
            (Self::Idempotent, "") => {
                let store = idempotent::memory::MemoryStore::builder().try_build().unwrap();
                post(create_order).layer(IdempotencyLayer::new(store).scope(User::of))
            }
            (Self::Idempotent, url) => {
                let store = ValkeyStore::with_url(url).try_build().await.unwrap();
                post(create_order).layer(IdempotencyLayer::new(store).scope(User::of))
            }
            (Self::IdempotencyKit, "") => {
                let store = idempotency_kit::MemoryStore::with_capacity(usize::MAX);
                post(behind_kit).with_state(Arc::new(store))
            }
            (Self::IdempotencyKit, url) => {
                let client = redis_for_kit::Client::open(url).unwrap();
                let connection = client.get_connection_manager().await.unwrap();
                post(behind_kit).with_state(Arc::new(idempotency_kit::RedisStore::new(connection)))
            }
            (Self::HashAndKeep, _) => post(floors::hash_and_keep).layer(Extension(floors::map())),
            (Self::OneTrip, _) => post(floors::trips::<1>).with_state(redis().await),
            (Self::TwoTrips, _) => post(floors::trips::<2>).with_state(redis().await),
            (Self::BareTransaction, url) if url.starts_with("mysql") => {
                post(mysql::bare).with_state(sqlx::Pool::connect(url).await.unwrap())
            }
            // With more connections, the writers would starve each other in SQLite's busy handler.
            (Self::BareTransaction, url) if url.starts_with("sqlite") => {
                let pool = sqlx::pool::PoolOptions::new().max_connections(1);
                post(sqlite::bare).with_state(pool.connect(url).await.unwrap())
            }
            (Self::BareTransaction, url) => {
                post(bare_transaction).with_state(PgPool::connect(url).await.unwrap())
            }
            (Self::ReadAndInsert, url) => {
                post(floors::read_and_insert).with_state(floors::pool(url).await)
            }
        };
        Router::new().route("/orders", route)
    }
}

#[idempotent]
async fn protected(user: User, order: Json<NewOrder>) -> Created {
    create_order(user, order).await
}

#[idempotent(ttl = "10s")]
async fn protected_briefly(user: User, order: Json<NewOrder>) -> Created {
    create_order(user, order).await
}

#[idempotent]
async fn protected_transaction(mut tx: Tx, user: User, order: Json<NewOrder>) -> Created {
    insert(&mut tx, create_order(user, order).await).await
}

async fn bare_transaction(pool: State<PgPool>, user: User, order: Json<NewOrder>) -> Created {
    let mut transaction = pool.begin().await.unwrap();
    let created = insert(&mut transaction, create_order(user, order).await).await;
    transaction.commit().await.unwrap();
    created
}

/// The kit has no HTTP layer. It keeps the body alone, and does not compare requests.
async fn behind_kit<S: IdempotencyStore>(
    State(store): State<Arc<S>>,
    headers: HeaderMap,
    user: User,
    order: Json<NewOrder>,
) -> Response {
    let key = [user.0.as_bytes(), headers["idempotency-key"].as_bytes()].join(&b' ');
    let key = IdempotencyKey::derive("orders", &key).unwrap();
    let run = async || {
        let (_, Json(order)) = create_order(user, order).await;
        Ok::<_, Infallible>(serde_json::to_vec(&order).unwrap())
    };
    match IdempotencyExecutor::execute(&*store, &key, Duration::from_secs(86_400), run).await {
        Ok(body) => {
            (StatusCode::CREATED, [(CONTENT_TYPE, "application/json")], body).into_response()
        }
        Err(_) => StatusCode::CONFLICT.into_response(),
    }
}
