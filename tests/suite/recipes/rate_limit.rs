//! The rate limit that `docs/operations.md` links to.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Response},
};
use governor::DefaultKeyedRateLimiter;

#[derive(Clone)]
struct UserId(String);

async fn limit_rate(
    State(limiter): State<Arc<DefaultKeyedRateLimiter<String>>>,
    Extension(UserId(user)): Extension<UserId>,
    request: Request,
    next: Next,
) -> Response {
    match limiter.check_key(&user) {
        Ok(()) => next.run(request).await,
        Err(_) => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
    }
}

mod tests {
    use axum::middleware::{from_fn_with_state, map_request};
    use governor::{Quota, RateLimiter};
    use idem_runtime::{Idempotency, MemoryStore};

    use super::*;
    use crate::harness::{Server, Shop};

    async fn sign_in(mut request: Request) -> Request {
        let user = UserId(request.headers()["x-user"].to_str().unwrap().to_owned());
        request.extensions_mut().insert(user);
        request
    }

    /// Lets one caller send a hundred keys to a small store, and returns what another gets then.
    async fn status_after_a_flood(allowed: u32) -> u16 {
        let limiter = Arc::new(RateLimiter::keyed(Quota::per_hour(allowed.try_into().unwrap())));
        let app =
            Shop::default().routes().layer(Idempotency::new(MemoryStore::with_capacity(8000)));
        let app = app.layer(from_fn_with_state(limiter, limit_rate)).layer(map_request(sign_in));
        let server = Server::start(app).await;
        for key in 0..100 {
            let reply = server.post("/orders").key(key).await;
            assert_eq!(reply.status == 429, key >= allowed);
        }
        server.post("/orders").user("grace").await.status
    }

    #[tokio::test]
    async fn a_rate_limit_keeps_one_caller_from_filling_the_store() {
        assert_eq!(status_after_a_flood(100).await, 503);
        assert_eq!(status_after_a_flood(5).await, 201);
    }
}
