//! Handlers that do a part of the work that a store needs, and protect nothing.

use std::sync::{Arc, Mutex};

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{FromRequest, Request, State},
    http::{HeaderMap, HeaderValue, header::CONTENT_TYPE},
    response::IntoResponse,
};
use hashbrown::HashMap;
use idem_runtime::PostgresStore;
use redis::aio::ConnectionManager;
use sha2::{Digest, Sha256};
use sqlx::{PgPool, types::Uuid};

use crate::shop::{BODY_BYTES, Created, NewOrder, User, create_order, insert};

type Id = [u8; 16];
type Map = Arc<[Mutex<HashMap<Id, Box<[u8]>>>]>;

/// A record has this many bytes before its body.
const HEAD: usize = 20;

fn id(user: &User, headers: &HeaderMap) -> Id {
    let hash = Sha256::new().chain_update(&user.0).chain_update(&headers["idempotency-key"]);
    *hash.finalize().first_chunk().unwrap()
}

pub fn map() -> Map {
    (0..1024).map(|_| Mutex::default()).collect()
}

/// Hashes the key and the raw body, and puts the response in a map. It makes no claim.
pub async fn hash_and_keep(map: Extension<Map>, user: User, request: Request) -> impl IntoResponse {
    let id = id(&user, request.headers());
    let body = Bytes::from_request(request, &()).await.unwrap();
    let fingerprint = Sha256::digest(&body);
    let (status, Json(order)) = create_order(user, Json::from_bytes(&body).unwrap()).await;
    let response = serde_json::to_vec(&order).unwrap();
    let shard = &map[usize::from(u16::from_le_bytes([id[0], id[1]])) % map.len()];
    shard.lock().unwrap().insert(id, [&fingerprint[..HEAD], &response].concat().into());
    (status, [(CONTENT_TYPE, HeaderValue::from_static("application/json"))], response)
}

pub async fn trips<const TRIPS: usize>(
    State(mut redis): State<ConnectionManager>,
    user: User,
    order: Json<NewOrder>,
) -> Created {
    for _ in 0..TRIPS {
        redis::cmd("PING").exec_async(&mut redis).await.unwrap();
    }
    create_order(user, order).await
}

pub async fn pool(url: &str) -> PgPool {
    let pool = PgPool::connect(url).await.unwrap();
    sqlx::raw_sql(PostgresStore::SCHEMA).execute(&pool).await.unwrap();
    pool
}

/// Looks for a record and inserts one, with no lock, savepoint or timeout.
pub async fn read_and_insert(
    pool: State<PgPool>,
    headers: HeaderMap,
    user: User,
    order: Json<NewOrder>,
) -> Created {
    const READ: &str = "SELECT record FROM idempotency_records WHERE id = $1";
    const INSERT: &str = "INSERT INTO idempotency_records VALUES ($1, now() + interval '1 day', $2)
        ON CONFLICT DO NOTHING";
    let id = Uuid::from_bytes(id(&user, &headers));
    let mut transaction = pool.begin().await.unwrap();
    sqlx::query(READ).bind(id).fetch_optional(&mut *transaction).await.unwrap();
    let created = insert(&mut transaction, create_order(user, order).await).await;
    let record = sqlx::query(INSERT).bind(id).bind([0_u8; HEAD + BODY_BYTES]);
    record.execute(&mut *transaction).await.unwrap();
    transaction.commit().await.unwrap();
    created
}
