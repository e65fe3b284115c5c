//! An empty store of each kind.

use std::time::Duration;

use idem_runtime::{Idempotency, MemoryStore, MySqlStore, PostgresStore, SqliteStore};
use idem_tests::{MySql, Postgres, Redis};
use sqlx::{Database, Pool, pool::PoolOptions};
use tempfile::TempDir;

pub enum Kind {
    Memory,
    Redis,
    Postgres,
    MySql,
    Sqlite,
}

pub enum Store {
    Memory(MemoryStore),
    Redis(Box<Redis>),
    Postgres(String),
    MySql(String),
    Sqlite(TempDir),
}

fn pool<DB: Database>(url: &str) -> Pool<DB> {
    PoolOptions::new().max_connections(2).connect_lazy(url).unwrap()
}

impl Store {
    pub async fn start(kind: Kind) -> Self {
        match kind {
            Kind::Memory => Self::Memory(MemoryStore::new()),
            Kind::Redis => Self::Redis(Box::new(Redis::start().await)),
            Kind::Postgres => Self::Postgres(Postgres::shared_database().await),
            Kind::MySql => Self::MySql(MySql::shared_database().await),
            Kind::Sqlite => Self::Sqlite(TempDir::new().unwrap()),
        }
    }

    /// A new instance's view of it. It waits for a server that a busy machine holds up.
    pub async fn connect(&self) -> Idempotency {
        macro_rules! migrated {
            ($store:ident, $url:expr) => {{
                let store = $store::new(pool($url));
                store.migrate().await.unwrap();
                Idempotency::new(store)
            }};
        }
        let idempotency = match self {
            Self::Memory(store) => Idempotency::new(store.clone()),
            Self::Redis(redis) => Idempotency::connect(&redis.url()).await.unwrap(),
            Self::Postgres(url) => migrated!(PostgresStore, url),
            Self::MySql(url) => migrated!(MySqlStore, url),
            Self::Sqlite(files) => {
                migrated!(
                    SqliteStore,
                    &format!("sqlite://{}/idem.db?mode=rwc", files.path().display())
                )
            }
        };
        idempotency.store_timeout(Duration::from_secs(30))
    }
}
