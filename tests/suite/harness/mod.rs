mod backend;
mod client;
mod files;
mod logs;
pub mod operations;
mod shop;

pub use self::{
    backend::{Backend, Certificates, Kind, pool, pool_of},
    client::{Call, Reply, Server},
    files::files_in,
    logs::Logs,
    shop::{Shop, User},
};

/// Makes a test on each named store from each `async fn(Backend)`.
macro_rules! on_stores {
    ($stores:tt $($test:ident),+ $(,)?) => { $(on_stores!(@one $stores $test);)+ };
    (@one [$($store:ident: $kind:ident),+] $test:ident) => {
        mod $test {$(
            #[tokio::test]
            async fn $store() {
                super::$test(crate::harness::Backend::start(crate::harness::Kind::$kind).await).await;
            }
        )+}
    };
}

macro_rules! on_every_store {
    ($($tests:tt)+) => {
        on_stores!(
            [memory: Memory, redis: Redis, postgres: Postgres, mysql: MySql, sqlite: Sqlite]
            $($tests)+
        );
    };
}

macro_rules! on_remote_stores {
    ($($tests:tt)+) => { on_stores!([redis: Redis, postgres: Postgres, mysql: MySql] $($tests)+); };
}
