//! The handler, bare and behind each contender.

use std::{convert::Infallible, hint::black_box, sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{FromRequest, Request, State},
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Idempotency, MemoryStore, Tx, idempotent};
use idempotency_kit::{IdempotencyExecutor, IdempotencyKey, IdempotencyStore};
use idempotent::{middleware::IdempotencyLayer, valkey::ValkeyStore};
use redis::aio::ConnectionManager;
use sha2::{Digest, Sha256};
use sqlx::{PgConnection, PgPool};

use crate::shop::{Created, NewOrder, User, create_order};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mount {
    Bare,
    Idem,
    /// With a `ttl` of ten seconds.
    IdemBrief,
    IdemTx,
    Idempotent,
    IdempotencyKit,
    /// A layer and the two hashes, with no store.
    HashesOnly,
    OneTrip,
    TwoTrips,
    BareTransaction,
}

impl Mount {
    pub fn is_protected(self) -> bool {
        use Mount::*;
        !matches!(self, Bare | HashesOnly | OneTrip | TwoTrips | BareTransaction)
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
            (Self::Idem, _) => post(protected).layer(idem().await),
            (Self::IdemBrief, _) => post(protected_briefly).layer(idem().await),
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
            (Self::HashesOnly, _) => post(after_hashes).layer(Extension(Arc::new(()))),
            (Self::OneTrip, _) => post(after_trips::<1>).with_state(redis().await),
            (Self::TwoTrips, _) => post(after_trips::<2>).with_state(redis().await),
            (Self::BareTransaction, url) => {
                post(bare_transaction).with_state(PgPool::connect(url).await.unwrap())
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

pub const ORDERS_TABLE: &str = "CREATE TABLE orders (id text PRIMARY KEY)";

async fn insert(connection: &mut PgConnection, created: Created) -> Created {
    let insert = sqlx::query("INSERT INTO orders VALUES ($1)").bind(&created.1.id);
    insert.execute(connection).await.unwrap();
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

/// The least that any engine with Idem's ids and fingerprints must do: it hashes as many bytes.
async fn after_hashes(user: User, request: Request) -> Created {
    let id = Sha256::new().chain_update("\0\x04user\x0b\"\"\x04POST\x07/orders\x26\"\"");
    black_box(
        id.chain_update(&user.0).chain_update(&request.headers()["idempotency-key"]).finalize(),
    );
    let body = Bytes::from_request(request, &()).await.unwrap();
    let fingerprint =
        Sha256::new().chain_update(b"\x07request\0\x10application/json\x04json\xc8\x01");
    black_box(fingerprint.chain_update(&body).finalize());
    create_order(user, Json::from_bytes(&body).unwrap()).await
}

async fn after_trips<const TRIPS: usize>(
    State(mut redis): State<ConnectionManager>,
    user: User,
    order: Json<NewOrder>,
) -> Created {
    for _ in 0..TRIPS {
        redis::cmd("PING").exec_async(&mut redis).await.unwrap();
    }
    create_order(user, order).await
}
