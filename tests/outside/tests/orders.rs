use axum::{
    body::{Body, to_bytes},
    http::Request,
};
use outside::{User, shop};
use tower::ServiceExt;

#[tokio::test]
async fn an_order_that_is_sent_twice_is_taken_once() {
    let shop = shop();
    let copies =
        [(1, false, "order 1 of tea"), (1, true, "order 1 of tea"), (2, false, "order 2 of tea")];
    for (user, replayed, answer) in copies {
        let request = Request::post("/orders")
            .header("content-type", "application/json")
            .header("idempotency-key", "K")
            .extension(User(user))
            .body(Body::from("\"tea\""));
        let response = shop.clone().oneshot(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 201);
        assert_eq!(response.headers().contains_key("idempotent-replayed"), replayed);
        assert_eq!(to_bytes(response.into_body(), 100).await.unwrap(), answer);
    }
}

#[tokio::test]
async fn the_console_serves_its_first_page() {
    let request = Request::get("/console").extension(User(1)).body(Body::empty());
    let response = shop().oneshot(request.unwrap()).await.unwrap();
    let page = to_bytes(response.into_body(), 1 << 20).await.unwrap();
    assert!(String::from_utf8_lossy(&page).contains("The store is ready"));
}
