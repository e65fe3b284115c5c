//! A server that `scripts/check-release` builds on each release. The suite builds the other files here
//! on today's library, and runs the two side by side.

mod plain;
#[cfg(feature = "sagas")]
mod saga;
#[cfg(feature = "steps")]
mod steps;

#[tokio::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [address, url, setup, provider] = &arguments[..] else {
        panic!("usage: peer ADDRESS STORE SETUP PROVIDER");
    };
    let shop = plain::Shop::new(url, provider, "old");
    let (idempotency, routes) = (plain::connect(url, setup).await, plain::routes());
    #[cfg(feature = "steps")]
    let (idempotency, routes) =
        (steps::with_secret(idempotency, setup), routes.merge(steps::routes()));
    #[cfg(feature = "sagas")]
    let (idempotency, routes) =
        (idempotency.saga::<saga::Payment>(shop.clone()), routes.merge(saga::routes()));
    let listener = tokio::net::TcpListener::bind(address).await.unwrap();
    axum::serve(listener, routes.layer(idempotency).with_state(shop)).await.unwrap();
}
