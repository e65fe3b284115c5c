//! The console as a browser and a script see it, on every built-in store.

/// Makes a test on each store from each `async fn(Shop)`.
macro_rules! on_every_store {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            on_every_store!(@each $test: memory Memory, redis Redis, postgres Postgres, mysql MySql, sqlite Sqlite);
        }
    )+};
    (@each $test:ident: $($store:ident $kind:ident),+) => {$(
        #[tokio::test]
        async fn $store() {
            super::$test(crate::shop::Shop::on(crate::stores::Kind::$kind).await).await;
        }
    )+};
}

mod api;
mod guards;
mod history;
mod many;
mod pages;
mod resolving;
mod shop;
mod stores;
mod verbs;
