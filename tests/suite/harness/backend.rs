use std::{sync::Arc, time::Duration};

use idem_runtime::{
    Idempotency, MemoryStore, MySqlStore, PostgresStore, RedisStore, SqliteStore, Store,
    store::{Condition, Put, RecordId, Source, Write},
};
use idem_tests::{MySql, Postgres, Proxy, Redis};
use sqlx::{Database, PgPool, Pool, pool::PoolOptions};
use tempfile::TempDir;

use super::{Server, Shop};

#[derive(Clone, Copy)]
pub enum Kind {
    Memory,
    Redis,
    Postgres,
    MySql,
    Sqlite,
}

/// An empty store, and the shop that its instances share.
pub struct Backend {
    pub shop: Shop,
    pub url: String,
    kind: Kind,
    memory: MemoryStore,
    _redis: Option<Redis>,
    _files: TempDir,
}

/// A pool of two, which is all that the store may need.
pub fn pool(url: &str) -> PgPool {
    pool_of(2, url)
}

pub fn pool_of<DB: Database>(size: u32, url: &str) -> Pool<DB> {
    PoolOptions::new().max_connections(size).connect_lazy(url).unwrap()
}

impl Backend {
    pub async fn start(kind: Kind) -> Self {
        let files = TempDir::new().unwrap();
        let (url, redis) = match kind {
            Kind::Memory => (String::new(), None),
            Kind::Redis => {
                let redis = Redis::start().await;
                (redis.url(), Some(redis))
            }
            Kind::Postgres => (Postgres::shared_database().await, None),
            Kind::MySql => (MySql::shared_database().await, None),
            Kind::Sqlite => (format!("sqlite://{}/idem.db?mode=rwc", files.path().display()), None),
        };
        Self {
            shop: Shop::default(),
            url,
            kind,
            memory: MemoryStore::new(),
            _redis: redis,
            _files: files,
        }
    }

    /// A new instance's view of the store. It waits for a server that a busy machine holds up.
    pub async fn idempotency(&self) -> Idempotency {
        self.connect(&self.url).await.store_timeout(Duration::from_secs(30))
    }

    pub async fn serve(&self) -> Server {
        self.shop.serve(self.idempotency().await).await
    }

    /// A view of the store through a link that the test can break. It has the default timeout.
    pub async fn behind_proxy(&self) -> (Idempotency, Proxy) {
        let port = reqwest::Url::parse(&self.url).unwrap().port().unwrap();
        let proxy = Proxy::to(port).await;
        (self.connect(&proxy.reroute(&self.url)).await, proxy)
    }

    async fn connect(&self, url: &str) -> Idempotency {
        match self.kind {
            Kind::Memory => Idempotency::new(self.memory.clone()),
            Kind::Redis => Idempotency::connect(url).await.unwrap(),
            Kind::Postgres => {
                let store = PostgresStore::new(pool(url));
                store.migrate().await.unwrap();
                Idempotency::new(store)
            }
            Kind::MySql => {
                let store = MySqlStore::new(pool_of(2, url));
                store.migrate().await.unwrap();
                Idempotency::new(store)
            }
            Kind::Sqlite => {
                let store = SqliteStore::new(pool_of(2, url));
                store.migrate().await.unwrap();
                Idempotency::new(store)
            }
        }
    }

    /// Whether any record in the store, or the last operation under its key, has `text` in the clear.
    pub async fn holds(&self, text: &str) -> bool {
        async fn on(store: impl Store, text: &str) -> bool {
            let mut cursor = None;
            loop {
                let page = store.index().unwrap().records(cursor).await.unwrap();
                for (id, _) in page.heads {
                    let entry = store.read(id, Source::Any).await.unwrap();
                    let load = store
                        .operations()
                        .unwrap()
                        .load(idem_runtime::store::operations::Which::Key(id), Source::Any);
                    let operation = load.await.unwrap().into_iter();
                    let parts =
                        operation.flat_map(|it| it.checkpoints.into_iter().chain([it.stored.body]));
                    let mut held = parts.chain(entry.map(|it| it.record));
                    if held.any(|bytes| String::from_utf8_lossy(&bytes).contains(text)) {
                        return true;
                    }
                }
                let Some(next) = page.next else { return false };
                cursor = Some(next);
            }
        }
        match self.kind {
            Kind::Memory => on(self.memory.clone(), text).await,
            Kind::Redis => on(RedisStore::connect(&self.url).await.unwrap(), text).await,
            Kind::Postgres => on(PostgresStore::new(pool(&self.url)), text).await,
            Kind::MySql => on(MySqlStore::new(pool_of(2, &self.url)), text).await,
            Kind::Sqlite => on(SqliteStore::new(pool_of(2, &self.url)), text).await,
        }
    }

    /// Removes a record, as a store that loses it does.
    pub async fn lose(&self, id: RecordId) {
        let removed = match self.kind {
            Kind::Memory => self.memory.remove(id, &[]).await,
            Kind::Redis => RedisStore::connect(&self.url).await.unwrap().remove(id, &[]).await,
            Kind::Postgres => PostgresStore::new(pool(&self.url)).remove(id, &[]).await,
            Kind::MySql => MySqlStore::new(pool_of(2, &self.url)).remove(id, &[]).await,
            Kind::Sqlite => SqliteStore::new(pool_of(2, &self.url)).remove(id, &[]).await,
        };
        assert!(removed.unwrap());
    }

    /// The stored bytes, after they are replaced with `planted` if that is given.
    pub async fn raw(&self, id: RecordId, planted: Option<&[u8]>) -> Option<Vec<u8>> {
        async fn on(store: impl Store, id: RecordId, planted: Option<&[u8]>) -> Option<Vec<u8>> {
            if let Some(record) = planted.map(Arc::from) {
                let put = Put::new(id, &record, Duration::from_secs(60));
                let written = store.write(put.condition(Condition::AbsentOrPrefix(b""))).await;
                assert_eq!(written.unwrap(), Write::Done);
            }
            store.read(id, Source::Any).await.unwrap().map(|entry| entry.record.into())
        }
        match self.kind {
            Kind::Memory => on(self.memory.clone(), id, planted).await,
            Kind::Redis => on(RedisStore::connect(&self.url).await.unwrap(), id, planted).await,
            Kind::Postgres => on(PostgresStore::new(pool(&self.url)), id, planted).await,
            Kind::MySql => on(MySqlStore::new(pool_of(2, &self.url)), id, planted).await,
            Kind::Sqlite => on(SqliteStore::new(pool_of(2, &self.url)), id, planted).await,
        }
    }
}

/// A private authority, and a certificate from it for 127.0.0.1, as `ca`, `cert` and `key`.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let subject = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()]);
        let cert = subject.unwrap().signed_by(&key, &authority).unwrap();

        let files = Self(TempDir::new().unwrap());
        for (name, pem) in
            [("ca", authority.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())]
        {
            std::fs::write(files.path(name), pem).unwrap();
        }
        files
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}
